"""Work that its pusher sees through: blocking calls, and what a task does with the variables that it holds.

Pushed in the usual way, an op inside a task would queue behind the task itself and behind everything pushed
since. It runs at once instead, as part of the task, and takes a turn only on the variables that are not held.
"""

from __future__ import annotations

from ._errors import NOTICED, DeadlockError
from ._order import add_wait, end
from ._recovery import raise_notices, recover
from ._running import abandon, execute, hand_over, run_deferred
from ._state import ENDED, LOCK, READY, RUNNING, ThreadState, held
from ._task import PinnedTask, Task
from ._var import Var
from ._waiting import wait, wait_async


def adopt(task: PinnedTask, caller: Task) -> tuple[Var, ...]:
    """Make a new task part of the running one: take out the held variables, and return those written."""
    holdings = held()
    for var in task._writes:
        if holdings.get(var) == "read":
            raise DeadlockError(
                f"{task.name} writes an array that task {caller._describe()}, lists only among its reads; "
                "list it among the writes"
            )
    written = tuple(var for var in task._writes if var in holdings)
    task._reads = tuple(var for var in task._reads if var not in holdings)
    task._writes = tuple(var for var in task._writes if var not in holdings)
    task._caller = caller
    return written


def run_in_turn(task: PinnedTask, me: ThreadState, reads_values: bool) -> None:
    """Place a task, wait for its turn, and run it on this thread."""
    caller, reads = task._caller, task._reads
    try:
        with LOCK:
            task._engine._place(task)
            if caller is not None:
                add_wait(caller, task)
        if task._state != READY:
            wait(task, task._has_turn)
        if NOTICED and reads_values:
            raise_notices(reads)
        task._state = RUNNING  # without the lock: nobody else claims a pinned task
        if me.task is None:
            task._engine._calls[task] = None
        execute(task, me)
        with LOCK:
            end(task)
    except BaseException:
        abandon(task)
        hand_over(me)
        raise
    finally:
        task._engine._calls.pop(task, None)
        if caller is not None:
            with LOCK:
                caller._blockers.pop(task, None)
    if me.deferred:
        run_deferred(me)


async def await_in_turn(task: PinnedTask) -> None:
    """Wait for a placed task that uses a coroutine's variables, which must not be let go while it runs."""
    try:
        await wait_async(task, task._has_ended)
    finally:
        if task._state != ENDED and not task.cancel():
            wait(task, task._has_ended)


def count_writes(task: Task, written: tuple[Var, ...]) -> None:
    """Leave an ended task's outcome on the held variables that it wrote.

    They cannot fail while their holder runs, so an error that would fail them is raised in the holder.
    """
    with LOCK:
        for var in dict.fromkeys(written):
            var._ended_by = task._number
            var._version += 1
        if task._failure is not None and written:
            spared = () if task._recovery is None else recover(task._recovery, task._failure)[1]
            if not set(written).issubset(spared):
                raise task._failure.see()
