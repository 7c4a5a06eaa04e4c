"""Waiting, by blocking a thread or by suspending a coroutine, and refusing waits that cannot end."""

import sys
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from treadle.host.handlers import covering_loops
from treadle.host.waiting import acquire_until

from ._errors import MAX_LISTED, DeadlockError
from ._order import add_wait, end, upstream
from ._records import LOCK, READY, RUNNING, Action, BaseEngine, BaseTask, Var
from ._running import execute, hand_over, run_deferred, run_here
from ._state import INTERRUPTS, LOCAL, current_task, is_free

Condition = Callable[[], bool]

MAX_DEPTH = 16  # waits that may run tasks on one stack; past it a fresh thread's stack takes over


def deadline_of(timeout: float | None) -> float | None:
    """Turn seconds from now into a time on the monotonic clock."""
    if timeout is None:
        return None
    if not isinstance(timeout, int | float) and not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds or None, got {type(timeout).__name__}")
    if timeout != timeout:
        raise ValueError("timeout must be a number of seconds or None, got nan")
    return None if timeout >= threading.TIMEOUT_MAX else time.monotonic() + float(timeout)


def _listen(awaited: BaseTask | BaseEngine, waker: Action) -> None:
    if awaited._wakers is None:
        awaited._wakers = {}
    awaited._wakers[waker] = None


def _stop_listening(awaited: BaseTask | BaseEngine, waker: Action) -> None:
    if awaited._wakers is not None:
        awaited._wakers.pop(waker, None)


@covering_loops
def sleep(awaited: BaseTask | BaseEngine, until: Condition, deadline: float | None = None) -> bool:
    """Block until the condition holds, looking at each `wake(awaited)`. Return False at the deadline."""
    # Not a SimpleQueue: its `get` waits for ever if the timeout runs out at the wrong moment.
    asleep = threading.Lock()  # released to wake this thread

    def waker() -> None:
        if asleep.locked():  # wakers are called under LOCK, so one at a time
            asleep.release()

    try:
        while True:
            with LOCK:
                if until():
                    return True
                asleep.acquire(blocking=False)
                _listen(awaited, waker)
            if not acquire_until(asleep, deadline):
                return until()
    except KeyboardInterrupt:
        INTERRUPTS[0] += 1
        raise
    finally:
        with LOCK:
            _stop_listening(awaited, waker)


async def suspend(awaited: BaseTask | BaseEngine, until: Condition, deadline: float | None = None) -> None:
    """Like `sleep`, for a coroutine. No thread waits: whoever ends the task calls into the event loop."""
    while True:
        with LOCK:
            if until() or (deadline is not None and time.monotonic() >= deadline):
                return
            waker, woken = _loop_event()
            _listen(awaited, waker)
        try:
            await (woken() if deadline is None else _at_most(deadline - time.monotonic(), woken))
        finally:
            with LOCK:
                _stop_listening(awaited, waker)


async def _at_most(seconds: float, woken: Callable[[], Awaitable[object]]) -> None:
    if _in_trio():
        with sys.modules["trio"].move_on_after(max(seconds, 0)):
            await woken()
    else:
        with suppress(TimeoutError):
            await sys.modules["asyncio"].wait_for(woken(), seconds)


def _in_trio() -> bool:
    if "trio" not in sys.modules:
        return False
    try:
        sys.modules["trio"].lowlevel.current_task()
    except RuntimeError:
        return False
    return True


def _loop_event() -> tuple[Callable[[], None], Callable[[], Awaitable[object]]]:
    """Return a function that sets an event of the running loop from any thread, and one that awaits it."""
    if _in_trio():
        trio = sys.modules["trio"]
        event, call_soon = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
    else:
        asyncio = sys.modules["asyncio"]
        event, call_soon = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe

    def waker() -> None:
        with suppress(RuntimeError):  # the loop has closed, and the waiter with it
            call_soon(event.set)

    return waker, event.wait


async def checkpoint() -> None:
    """Let the loop run other tasks and deliver a cancellation, also when there is nothing to wait for."""
    if _in_trio():
        await sys.modules["trio"].lowlevel.checkpoint()
    else:
        import asyncio

        await asyncio.sleep(0)


@contextmanager
@covering_loops
def _waiting_for(task: BaseTask, blocking: bool, timed: bool = False) -> Iterator[list[BaseTask]]:
    """Check that the running code can wait for `task`, and give the tasks that must end first.

    Meanwhile the wait is an edge of the graph, so that a cycle of waits is refused by the one that closes it.
    """
    waiter = current_task()
    me = LOCAL.me
    recorded = None
    try:
        with LOCK:
            needed = upstream(task)
            if waiter in needed:
                target = "itself" if task is waiter else f"{task._describe()}, which must come after it"
                raise DeadlockError(f"task {waiter._describe()} would wait forever for {target}")
            for each in needed:
                if blocking and each._host is me:
                    raise DeadlockError(
                        f"this wait would block the event loop that has to run {each._describe()}; await it"
                    )
            if waiter is not None and not timed and task not in waiter._blockers:
                recorded = waiter
                add_wait(waiter, task)
        yield needed
    finally:
        if recorded is not None:
            with LOCK:
                recorded._blockers.pop(task, None)


@covering_loops
def wait(task: BaseTask, until: Condition, deadline: float | None = None) -> bool:
    """Block until `task` meets the condition. Return False at the deadline."""
    if until():
        return True
    me = LOCAL.me
    if is_free(me):
        hand_over(me)  # anything is here only if Ctrl-C cut `run_deferred` short
        return sleep(task, until, deadline)
    with _waiting_for(task, blocking=True, timed=deadline is not None) as needed:
        # The waiter may run what it needs, but nothing else: other work might wait for the waiter.
        if deadline is None and me.depth < MAX_DEPTH:
            me.depth += 1
            try:
                for each in needed:
                    if not each._pinned and each._engine._may_run_on(me):
                        run_here(each, me)
            finally:
                me.depth -= 1
        del needed[:]  # a long wait must not keep their results alive
        if until():
            return True
        hand_over(me)
        if me.pool is None:
            return sleep(task, until, deadline)
        with me.pool._replaced():
            return sleep(task, until, deadline)


class Repeatable(partial[None]):
    """Work that only fills new memory, so that it can begin again after being cut short."""


def take_over(var: Var) -> None:
    """Run the last write to a variable here, if it is `Repeatable` and only waits for a worker.

    Left to the pool, it would cost wake-ups in a row: of a worker, its helpers and the waiter. This way
    the worker that the push has woken comes as a helper. Ctrl-C gives the task back, and ends only the wait.
    """
    me, task, is_claimed = LOCAL.me, var._writer, False
    if task is None or type(fn := task._fn) is not Repeatable or not is_free(me) or LOCK._is_owned():
        return
    try:
        with LOCK:
            if task._state != READY or task._pinned:
                return
            task._state = RUNNING
            is_claimed = True
            task._engine._withdraw(task)
        execute(task, me)
        with LOCK:
            end(task)
    except BaseException:
        INTERRUPTS[0] += 1
        with LOCK:
            if is_claimed and task._state == RUNNING:
                task._fn = fn
                task._engine._enqueue(task)
        raise
    run_deferred(me)


async def wait_async(task: BaseTask, until: Condition, deadline: float | None = None) -> None:
    """Suspend until `task` meets the condition, or until the deadline."""
    if until():
        await checkpoint()
        return
    hand_over(LOCAL.me)
    if current_task() is None:
        await suspend(task, until, deadline)
    else:
        with _waiting_for(task, blocking=False, timed=deadline is not None):
            await suspend(task, until, deadline)


def timed_out(timeout: float | None, what: str, tasks: Collection[BaseTask]) -> TimeoutError:
    """Make the error of a wait that ran out, naming the tasks that hold it up, running ones first."""
    labels = {RUNNING: "running", READY: "ready"}
    listed = sorted(tasks, key=lambda task: (-task._state, task._number))[:MAX_LISTED]
    lines = [f"timed out after {timeout} s waiting for {what}; still unfinished:"]
    lines += [f"  {labels.get(task._state, 'waiting')}: {task._describe()}" for task in listed]
    if len(tasks) > len(listed):
        lines.append(f"  and {len(tasks) - len(listed)} more")
    return TimeoutError("\n".join(lines))
