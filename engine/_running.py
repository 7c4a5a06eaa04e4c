"""Running a task's function, on a worker or on whichever thread is at hand."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError
from heapq import heappop
from time import perf_counter_ns
from typing import TYPE_CHECKING

from . import _state
from ._errors import Failure, record
from ._order import end
from ._recovery import after_raising
from ._state import ENDED, LOCAL, LOCK, NEW, READY, RUNNING, ThreadState

if TYPE_CHECKING:
    from ._task import Task

STILL_OPEN = object()  # what a function returns if somebody else is to end its task


def must_skip(task: Task) -> bool:
    """Return whether a claimed task is cancelled or touches a failed variable, whose error it then takes."""
    if task._failure is not None:
        return True
    for var in task._writes:
        if var._failure is not None and var not in task._overwrites:
            task._failure = var._failure
            return True
    for var in task._reads:
        if var._failure is not None:
            task._failure = var._failure
            return True
    return False


def execute(task: Task, me: ThreadState) -> bool:
    """Run a claimed task's function outside the lock, and return whether the task is now to be ended."""
    outer = me.task
    profile = None
    try:
        me.task = task
        if must_skip(task):
            return True
        if _state.recording is not None:
            name = task.name
            start = perf_counter_ns()
            profile = _state.recording
        result = task._fn()
        if result is STILL_OPEN:
            return False
        task._result = result
    except BaseException as error:
        if is_ctrl_c(error):
            raise
        task._recovery = after_raising(task._recovery)
        task._failure = record(task, error)
    finally:
        # The function's references go first: a finalizer that they set off still counts as in the task.
        task._fn = nothing
        me.task = outer
        if profile is not None:
            profile._record(name, start, perf_counter_ns(), threading.get_ident(), "task")
    return True


def nothing() -> None:
    """Take the place of a function that has run or never will."""


def is_ctrl_c(error: BaseException) -> bool:
    """Return whether `error` is meant for the program, not for the task that it happened to strike."""
    return isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()


def run_here(task: Task, me: ThreadState) -> None:
    """Run and end `task` on this thread, if it is ready and no other thread claims it first."""
    claimed = False
    try:
        with LOCK:
            if task._state != READY:
                return
            task._state = RUNNING
            claimed = True
        if execute(task, me):
            with LOCK:
                end(task)
    except BaseException:
        if claimed:
            abandon(task)
        raise


def abandon(task: Task) -> None:
    """Give up a task that this thread was to run, wherever an interrupt left it."""
    task._fn = nothing
    with LOCK:
        if task._state == RUNNING:
            # What it writes may be half done.
            if task._failure is None:
                task._recovery = None
                task._failure = Failure(CancelledError(f"task {task._describe()} was interrupted"))
            end(task)
        elif task._state not in (NEW, ENDED):
            # It keeps its place, so that its followers still come after its blockers, and passes as a no-op.
            task._pinned = False
            task._overwrites = ()
            if task._state == READY:
                must_skip(task)
                end(task)


def run_deferred(me: ThreadState) -> None:
    """Run the naive tasks that this thread has readied, unless it is inside a task: they come after that."""
    if me.task is not None:
        return
    while me.deferred:
        task = me.deferred[0][-1]
        if task._state == READY:
            run_here(task, me)
        else:
            heappop(me.deferred)


def hand_over(me: ThreadState) -> None:
    """Give this thread's deferred tasks to a short-lived thread, because this one cannot run them now."""
    if any(entry[-1]._state == READY for entry in me.deferred):
        threading.Thread(
            target=_stand_in, args=(me.deferred[:],), name="treadle-stand-in", daemon=True
        ).start()
    me.deferred.clear()


def _stand_in(deferred: list[tuple[float, int, Task]]) -> None:
    me = LOCAL.me
    me.deferred = deferred
    run_deferred(me)
