"""The dependency graph: how a task takes its place on its variables, and how it leaves.

A reader follows the last write pushed before it. A writer follows the reads since that write, or the write
itself if there are none. Only unfinished tasks are in the graph, so it holds nothing of a finished one.
Tasks that stand in a line (see `_plain`) are not in it yet: whoever looks at it first calls `link_line`.

Everything here runs under LOCK. Ctrl-C can strike the main thread at any call or loop in these functions,
so each step is safe to repeat, and an interrupted function runs again before the lock is let go.
"""

from itertools import chain

from treadle.host.handlers import covering_loops

from ._parts import follow_overlaps, leave_parts, overlapping, whole_of
from ._records import (
    ENDED,
    HELD_BACK,
    LINES,
    NEW,
    NOTICED,
    READY,
    WAITING,
    BaseEngine,
    BaseTask,
    Recorder,
    StandIn,
    Var,
    Vars,
)
from ._recovery import pass_on_errors


def place(task: BaseTask) -> None:
    """Give a new task its place, after what the layers above have to do first with its memory."""
    if LINES:
        link_line()
    for var in task._reads + task._writes:
        var._idle = False  # first, so that nothing happens to it without LOCK from here on
    if task._check is not None:
        task._check()
    if task._writes and (HELD_BACK.recent or HELD_BACK.by_variable):
        HELD_BACK.place_before(task._engine, task._writes, task._passes)
    task._check = task._passes = None
    link(task)


@covering_loops
def link(task: BaseTask, retry: bool = True) -> None:
    """Put a new task behind the unfinished tasks that it conflicts with, and release it if there are none."""
    try:
        blockers = task._blockers or {}
        for var in task._writes:
            if var._stand_in is not None:
                var._stand_in.close()
            if var._parts is not None:
                task._blockers = blockers
                var = follow_overlaps(task, var, True, blockers)
            if var._readers:
                blockers.update(var._readers)
                task._blockers = blockers
                var._readers = {}
            elif var._writer is not None and var._writer is not task:
                blockers[var._writer] = None
                task._blockers = blockers
            var._writer = task
        for var in task._reads:
            if var._parts is not None:
                task._blockers = blockers
                var = follow_overlaps(task, var, False, blockers)
            writer = var._writer
            if writer is not task:  # which would make it a write
                if writer is not None:
                    blockers[writer] = None
                var._readers[task] = None
        task._engine._pending[task] = None
        if blockers:
            task._blockers = blockers
            for blocker in blockers:
                if blocker._followers is None:
                    blocker._followers = [task]
                else:
                    blocker._followers.append(task)
            task._state = WAITING
            if (recorder := Recorder.active) is not None:
                recorder.waits[task._number] = {each._number: each.name for each in blockers}
        elif task._pinned:
            task._state = READY
        elif task._state == NEW:
            task._engine._enqueue(task)
    except BaseException:
        if retry:
            link(task, retry=False)
        raise


@covering_loops
def link_line(retry: bool = True) -> None:
    """Give the tasks that stand in a line their places. The first may be running, and then has no blocker."""
    try:
        while LINES:
            line = LINES[0]
            while line:
                link(line[0])
                del line[0]
            del LINES[0]
    except BaseException:
        if retry:
            link_line(retry=False)
        raise


@covering_loops
def end(task: BaseTask, retry: bool = True) -> None:
    """Take a task out of the graph: leave its outcome on what it wrote, and release what waited for it."""
    try:
        if task._state == ENDED:
            return
        failure = task._failure
        if failure is not None or NOTICED:
            pass_on_errors(task)
        for var in task._reads:
            var._readers.pop(task, None)
            if var._parts is not None:
                leave_parts(task, var, False)
        for var in task._writes:
            if var._ended_by != task._number:
                var._ended_by = task._number
                var._version += task._version_step
            if failure is None:
                var._failure = None
            if var._writer is task:
                var._writer = None
            if var._parts is not None:
                leave_parts(task, var, True)
        if task._followers:
            for follower in task._followers:
                blockers = follower._blockers
                blockers.pop(task, None)
                if not blockers and follower._state == WAITING:
                    if follower._pinned:
                        wake(follower)
                        follower._state = READY
                    else:
                        follower._engine._enqueue(follower)
            task._followers = None
        engine = task._engine
        if task._wakers:
            wake(task)
        if engine._wakers and len(engine._pending) <= engine.max_pending:
            wake(engine)
        # No call and no loop from here on, so no interrupt.
        del engine._pending[task]
        if failure is None:
            engine._completed += 1
        else:
            engine._failed += 1
        task._state = ENDED
        task._reads = task._writes = ()
        if task._overwrites:
            task._overwrites = ()
        if task._recovery is not None and task._caller is None:
            task._recovery = None  # kept only for a caller to apply to the variables that it holds
    except BaseException:
        if retry:
            end(task, retry=False)
        raise


def wake(awaited: BaseTask | BaseEngine) -> None:
    """Tell waiters to look again. They look under LOCK, so this may come before the change that they see."""
    for waker in awaited._wakers or ():
        waker()
    awaited._wakers = None


def add_wait(waiter: BaseTask, task: BaseTask) -> None:
    """Record that a running task is waiting for another, until that is popped from its `_blockers`."""
    if not waiter._blockers:
        waiter._blockers = {}
    waiter._blockers[task] = None


def upstream(task: BaseTask) -> list[BaseTask]:
    """Return `task` and every unfinished task that must end before it can, in push order."""
    link_line()
    found = {task}
    stack = [task]
    while stack:
        for blocker in stack.pop()._blockers:
            if blocker not in found and blocker._state != ENDED:
                found.add(blocker)
                stack.append(blocker)
    return sorted(found, key=lambda each: each._number)


def writers_of(var: Var) -> list[BaseTask]:
    """Under LOCK, return the last pending writes to any memory of a variable."""
    link_line()
    return [other._writer for other in overlapping(var) if other._writer is not None]


def readers_of(var: Var) -> list[BaseTask]:
    """Under LOCK, return the pending reads that came after those."""
    link_line()
    if var._stand_in is not None:
        var._stand_in.close()
    return [task for other in overlapping(var) for task in other._readers]


def is_unused(var: Var) -> bool:
    """Under LOCK, return whether a whole variable has no pending task and no error."""
    if var._stand_in is not None:
        var._stand_in.close()
    return is_readable(var) and not (var._readers or (var._parts and var._parts.listed))


def is_readable(var: Var) -> bool:
    """Under LOCK, return whether a whole variable has no pending write and no error."""
    if LINES:
        link_line()
    if var._parts is not None and (var._parts.failed or writers_of(var)):
        return False
    return var._writer is None and var._failure is None and not var._notices


class Reads(tuple[Var, ...]):
    """Variables that `call` is given to read again and again. While none is written, they cost as one."""

    _stand_in: StandIn | None = None
    _obstacle: Var | None = None

    def _condensed(self) -> Vars:
        """Under LOCK, return the reads to place a task with: a stand-in for these if there can be one."""
        if self._stand_in is None or not self._stand_in.is_open:
            # Whichever was in the way last time is the likeliest to be so again.
            self._obstacle = next(filter(_is_unsettled, chain([self._obstacle or self[0]], self)), None)
            if self._obstacle is not None:
                return self
            self._stand_in = self[0]._stand_in
            if not (self._stand_in and self._stand_in.is_open and set(self._stand_in.members) == set(self)):
                self._stand_in = new = StandIn(tuple(self), tuple({*map(whole_of, self)}))
                for var in new.wholes:
                    if var._stand_in is not None:
                        var._stand_in.close()
                    var._idle, var._is_plain, var._stand_in = False, False, new
                new.is_open = True
        return (self._stand_in,)


def _is_unsettled(var: Var) -> bool:
    return not is_readable(whole_of(var))
