"""The dependency graph: how a task takes its place on its variables, and how it leaves.

A reader follows the last write pushed before it. A writer follows the reads since that write, or the write
itself if there are none. Only unfinished tasks are in the graph, so it holds nothing of a finished one.

Everything here runs under LOCK. Ctrl-C can strike the main thread at any call or loop in these functions,
so each step is safe to repeat, and an interrupted function runs again before the lock is let go.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ._state import ENDED, NEW, READY, WAITING

if TYPE_CHECKING:
    from ._task import Task


def place(task: Task, retry: bool = True) -> None:
    """Put a new task behind the unfinished tasks that it conflicts with, and release it if there are none."""
    try:
        blockers = task._blockers
        for var in task._reads:
            writer = var._writer
            if writer is not None:
                blockers[writer] = None
                writer._followers.append(task)
            var._readers[task] = None
        for var in task._writes:
            if var._readers:
                for reader in var._readers:
                    blockers[reader] = None
                    reader._followers.append(task)
                var._readers = {}
            elif (writer := var._writer) is not None and writer is not task:
                blockers[writer] = None
                writer._followers.append(task)
            var._writer = task
        task._engine._pending[task] = None
        if blockers:
            task._state = WAITING
        elif task._pinned:
            task._state = READY
        elif task._state == NEW:
            task._engine._enqueue(task)
    except BaseException:
        if retry:
            place(task, retry=False)
        raise


def end(task: Task, retry: bool = True) -> None:
    """Take a task out of the graph: leave its outcome on what it wrote, and release what waited for it."""
    try:
        if task._state == ENDED:
            return
        failure = task._failure
        for var in task._reads:
            var._readers.pop(task, None)
        for var in task._writes:
            if var._ended_by != task._number:
                var._ended_by = task._number
                var._version += task._version_step
            var._failure = failure
            if var._writer is task:
                var._writer = None
        for follower in task._followers:
            blockers = follower._blockers
            blockers.pop(task, None)
            if not blockers and follower._state == WAITING:
                if follower._pinned:
                    wake(follower._wakers)
                    follower._state = READY
                else:
                    follower._engine._enqueue(follower)
        engine = task._engine
        if task._wakers:
            wake(task._wakers)
        if engine._room_wakers and len(engine._pending) <= engine.max_pending:
            wake(engine._room_wakers)
        # No call and no loop from here on, so no interrupt.
        del engine._pending[task]
        if failure is None:
            engine._completed += 1
        else:
            engine._failed += 1
        task._state = ENDED
        task._reads = task._writes = task._overwrites = task._followers = ()  # type: ignore[assignment]
    except BaseException:
        if retry:
            end(task, retry=False)
        raise


def wake(wakers: dict[Callable[[], object], None]) -> None:
    """Tell waiters to look again. They look under LOCK, so this may come before the change that they see."""
    for waker in wakers:
        waker()
    wakers.clear()


def upstream(task: Task) -> list[Task]:
    """Return `task` and every unfinished task that must end before it can, in push order."""
    found = {task}
    stack = [task]
    while stack:
        for blocker in stack.pop()._blockers:
            if blocker not in found and blocker._state != ENDED:
                found.add(blocker)
                stack.append(blocker)
    return sorted(found, key=lambda each: each._number)
