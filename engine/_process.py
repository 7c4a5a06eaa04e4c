"""What happens to the engines when the process forks or exits."""

import atexit
import os
import sys
import threading
import time
import traceback
from contextlib import suppress

from treadle.host.handlers import covering_loops

from . import _blocks
from ._engine import ENGINES, OWED
from ._errors import MAX_LISTED
from ._order import end, link_line
from ._records import ENDED, LINES, LOCK, NOTICED, READY, RUNNING, UNSEEN, BaseTask, Failure, nothing
from ._recovery import drop_recovery
from ._state import LOCAL
from ._waiting import wait

GRACE = 5.0  # seconds that exit waits for a `done()` which only a daemon thread could still call


def install() -> None:
    """Register the hooks."""
    if hasattr(os, "register_at_fork"):
        # Holding the lock across the fork gives the child a graph that is not half updated.
        os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_after_fork)
    # This hook runs while threads can still be started, and in multiprocessing's children, which skip
    # atexit. The second catches what non-daemon threads push after the main thread has ended.
    with suppress(RuntimeError):  # imported during shutdown
        threading._register_atexit(_finish_pending, 0.0)  # type: ignore[attr-defined]
    atexit.register(_at_exit)


def _after_fork() -> None:
    """Fail what was pending: running it in both processes would repeat its side effects."""
    me = LOCAL.me
    # The task that forked, if any, ends here without an error. It will hardly return in the child, as
    # multiprocessing's do not, and nothing could be waited for until it did.
    own = set()
    while me.task is not None:
        own.add(me.task)
        me.task = me.task._caller
    me.pool = None
    me.deferred.clear()
    UNSEEN.clear()  # they are the parent's to report
    NOTICED.clear()
    LINES.clear()
    _blocks.OPEN[:] = [block for block in _blocks.OPEN if block.opener is me]  # the others would never end
    for engine in ENGINES:
        engine._forget_workers()
        engine._calls.clear()
        engine._wakers = None
    tasks = sorted((task for engine in ENGINES for task in engine._pending), key=lambda task: task._number)
    functions = [task._fn for task in tasks]
    for task in tasks:
        task._wakers = None
        task._state = RUNNING  # so that ending one does not queue the next
        drop_recovery(task)
        if task not in own and task._failure is None:
            message = f"task {task._describe()}, was pending at fork, and runs only in the parent"
            task._failure = Failure(RuntimeError(message))
    for task in tasks:
        task._fn = nothing
        end(task)
    LOCK.release()
    del functions  # only now, as it may set off finalizers


def _can_progress(task: BaseTask) -> bool:
    """Return whether a task is ready, or in its function and not blocked on another task."""
    if task._state == RUNNING:
        return task._fn is not nothing and all(blocker._state == ENDED for blocker in task._blockers)
    return task._state == READY


@covering_loops
def _finish_pending(grace: float) -> list[BaseTask]:
    """Wait for the pending tasks. Return any that are left once none has moved for `grace` seconds."""
    with LOCK:
        engines = list(ENGINES)
        OWED.update((task, None) for engine in engines for task in engine._pending)
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        for engine in engines:
            engine._cancel_pending(guests_too=True)
    moved = time.monotonic()
    while True:
        with LOCK:
            link_line()
            left = [task for task in OWED if task._state != ENDED]
            if len(left) < len(OWED) or any(_can_progress(task) for task in left if task._host is None):
                moved = time.monotonic()
            elif time.monotonic() > moved + grace:
                return left
            OWED.clear()
            OWED.update(dict.fromkeys(left))
        if not left:
            return left
        wait(left[-1], left[-1]._has_ended, time.monotonic() + 0.05)


def _at_exit() -> None:
    for task in _finish_pending(GRACE)[:MAX_LISTED]:
        print(f"treadle: at exit, task {task._describe()}, had not ended", file=sys.stderr)
    errors = [failure.see() for failure in list(UNSEEN)]
    for error in errors[:MAX_LISTED]:
        print("treadle: a task failed and nothing waited for it:", file=sys.stderr)
        traceback.print_exception(error)
    if len(errors) > MAX_LISTED:
        print(f"treadle: and {len(errors) - MAX_LISTED} more tasks failed", file=sys.stderr)
