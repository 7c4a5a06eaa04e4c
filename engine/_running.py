"""Running a task's function, on a worker or on whichever thread is at hand."""

import _thread
import threading
from concurrent.futures import CancelledError
from functools import partial
from heapq import heappop
from time import perf_counter_ns

from ._errors import record
from ._order import end
from ._parts import failure_of
from ._records import (
    ENDED,
    LOCK,
    NEW,
    READY,
    RUNNING,
    BaseTask,
    Failure,
    Recorder,
    TaskHeap,
    ThreadState,
    nothing,
)
from ._recovery import after_raising, drop_recovery
from ._state import LOCAL

STILL_OPEN = object()  # what a function returns if somebody else is to end its task


def must_skip(task: BaseTask) -> bool:
    """Return whether a claimed task is cancelled or touches a failed variable, whose error it then takes."""
    if task._failure is not None:
        return True
    for var in task._writes + task._reads:
        if var._failure is not None or var._parts is not None:
            is_overwritten = var in task._overwrites and var not in task._reads
            if is_overwritten and not task._version_step:  # a reset, which clears whatever it meets
                continue
            if (failure := failure_of(var, is_overwritten)) is not None:
                task._failure = failure
                return True
    return False


def execute(task: BaseTask, me: ThreadState) -> bool:
    """Run a claimed task's function outside the lock, and return whether the task is now to be ended."""
    outer = me.task
    recorder = None
    try:
        me.task = task
        if must_skip(task):
            return True
        if Recorder.active is not None:
            name = task.name
            start = perf_counter_ns()
            recorder = Recorder.active
        result = task._fn()
        if result is STILL_OPEN:
            return False
        task._result = result
    except BaseException as error:
        if is_ctrl_c(error):
            raise
        if task._recovery is not None:
            task._recovery = after_raising(task._recovery)
        task._failure = record(task, error)
    finally:
        # The function's references go first: a finalizer that they set off still counts as in the task.
        task._fn = nothing
        me.task = outer
        if recorder is not None:
            recorder.record(name, start, perf_counter_ns(), threading.get_ident(), "task", task=task._number)
    return True


def is_ctrl_c(error: BaseException) -> bool:
    """Return whether `error` is meant for the program, not for the task that it happened to strike."""
    return isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()


def run_here(task: BaseTask, me: ThreadState) -> None:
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


class Indivisible(partial[None]):
    """Work that writes in one native call, so that an interrupt finds it either done or not begun."""


def abandon(task: BaseTask, is_indivisible: bool = False) -> None:
    """Give up a task that this thread was to run, wherever an interrupt left it."""
    task._fn = nothing
    with LOCK:
        if task._state == RUNNING:
            if is_indivisible:  # what it writes is as valid as it was
                task._overwrites = ()
                must_skip(task)
            elif task._failure is None:
                drop_recovery(task)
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
    deferred = me.deferred
    while deferred:
        task = deferred[0][-1]
        if task._state == READY:
            run_here(task, me)
        else:
            heappop(deferred)


def hand_over(me: ThreadState) -> None:
    """Give this thread's deferred tasks to a short-lived thread, because this one cannot run them now."""
    if any(entry[-1]._state == READY for entry in me.deferred):
        _thread.start_new_thread(_launch, (me.deferred[:],))
    me.deferred.clear()


def _launch(deferred: TaskHeap) -> None:
    # With no GIL, a Thread is freed by whoever made it. That runs a callback, where a Ctrl-C would be lost.
    try:
        threading.Thread(target=_stand_in, args=(deferred,), name="treadle-stand-in", daemon=True).start()
    except RuntimeError:  # the process has no thread to spare
        _stand_in(deferred)


def _stand_in(deferred: TaskHeap) -> None:
    me = LOCAL.me
    me.deferred = deferred
    run_deferred(me)
