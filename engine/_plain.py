"""The short way that plain tasks take through a threaded engine.

A variable is plain while it has only ever been a token, with no error, no parts and no memory behind it. A
task is plain if a user has pushed it on such variables with no priority. It stops being so if it is cancelled
or waited for, if it or a task before it fails, or if it gets a follower that is no plain task of its engine.

Such a task needs little of what `_admit`, `place`, `execute` and `end` do. That little is written out here,
since each call would add a thirtieth to its cost. The graph is the same, so those can take over at any point.
"""

from collections import deque
from inspect import CO_COROUTINE
from sys import _getframe
from types import FunctionType
from typing import Any

from treadle.host.handlers import covering_loops

from ._arguments import Items, check_task
from ._engine import BATCH, OWED, Engine
from ._errors import record
from ._order import link
from ._records import (
    ENDED,
    LOCK,
    NEW,
    NO_BLOCKERS,
    NOTICED,
    READY,
    RUNNING,
    WAITING,
    Action,
    BaseTask,
    Recorder,
    TaskHeap,
    ThreadState,
    Var,
    next_number,
    nothing,
)
from ._running import execute
from ._task import Task

_acquire, _release, _is_locked_here = LOCK.acquire, LOCK.release, LOCK._is_owned  # `with` takes twice as long
_NO_PRIORITY = 0
_FEW = 8  # followers that are kept in a tuple, which does not count towards the next garbage collection


class QueueingEngine(Engine):
    """An engine with a queue of ready tasks. `ThreadedEngine` adds the workers, and describes the fields."""

    _queue: deque[BaseTask]
    _ranked: TaskHeap
    _awake: int
    _helping: int

    def _call_workers(self) -> None:
        """Under LOCK, see that a worker will come for each ready task, as far as there are any."""
        raise NotImplementedError

    @covering_loops
    def push(
        self, fn: Action, reads: Items = (), writes: Items = (), priority: float = 0, name: str | None = None
    ) -> Task:
        if (
            priority is not _NO_PRIORITY
            or (type(reads) is not list and type(reads) is not tuple)
            or (type(writes) is not list and type(writes) is not tuple)
            or _is_locked_here()
        ):
            return super().push(fn, reads, writes, priority, name)
        if type(fn) is not FunctionType or name is not None or fn.__code__.co_flags & CO_COROUTINE:
            check_task(fn, priority, name)
        read: Any = tuple(reads) if reads else ()
        written: Any = tuple(writes)
        try:
            frame = _getframe(1)
        except ValueError:  # C has called this, as atexit does
            return super().push(fn, reads, writes, priority, name)
        blockers: dict[BaseTask, None]
        task = None
        try:
            _acquire()
            for var in read + written if read else written:
                if type(var) is not Var or not var._is_plain:
                    break
            else:
                if len(self._pending) < self.max_pending and not (self._closed or self._guests or OWED):
                    number = next_number()
                    task = Task()
                    # No call and no loop until it is whole, so no interrupt.
                    task._engine = self
                    task._fn = fn
                    task._name = name
                    task._reads = read
                    task._writes = written
                    task._is_plain = True
                    task._number = number
                    task._code = frame.f_code
                    task._offset = frame.f_lasti
                    task._followers = task._wakers = task._result = task._failure = None
                    task._state = NEW
                    task._blockers = blockers = {}
                    for var in written:
                        if var._readers:
                            blockers |= var._readers
                            var._readers = {}
                        elif var._writer is not None and var._writer is not task:
                            blockers[var._writer] = None
                        var._writer = task
                    if read:
                        for var in read:
                            if (writer := var._writer) is not task:
                                var._readers[task] = None
                                if writer is not None:
                                    blockers[writer] = None
                    self._pending[task] = None
                    if not blockers:
                        task._blockers = NO_BLOCKERS
                        self._queue.append(task)
                        if self._awake < self.workers or self._helping:
                            self._call_workers()
                        task._state = READY
                    elif Recorder.active is None:
                        for blocker in blockers:
                            if blocker._engine is not self:
                                blocker._is_plain = False
                            if (followers := blocker._followers) is None:
                                blocker._followers = (task,)
                            elif len(followers) == _FEW:
                                blocker._followers = [*followers, task]
                            else:
                                blocker._followers += (task,)  # type: ignore[operator]  # a list too
                        task._state = WAITING
                    else:
                        link(task)
        except BaseException:
            if task is not None:
                link(task)
            raise
        finally:
            try:  # noqa: SIM105
                _release()
            except RuntimeError:  # Ctrl-C has ended the wait for the lock
                pass
        if task is None:
            return super().push(fn, reads, writes, priority, name)
        if not number % BATCH:
            self._make_way()
        return task

    @covering_loops
    def _run_from(self, task: BaseTask, me: ThreadState) -> BaseTask | None:
        """On a worker, which Ctrl-C never strikes, run a claimed task, and more while they are plain.

        Return the last, for the caller to end unless it has ended, or else None.
        """
        queue, ranked, pending, deferred = self._queue, self._ranked, self._pending, me.deferred
        while task._is_plain and Recorder.active is None:
            me.task = task
            try:
                task._result = task._fn()
            except BaseException as error:
                task._failure = record(task, error)
                task._is_plain = False
            task._fn = nothing  # first: a finalizer that this sets off still counts as in the task
            me.task = None
            if not _acquire(False):
                return task
            try:
                if not task._is_plain or self._wakers or ranked or deferred or NOTICED:
                    return task
                if self._awake > self.workers:  # a replaced worker has come back
                    return task
                if task._reads:
                    for var in task._reads:
                        var._readers.pop(task, None)
                for var in task._writes:
                    if var._ended_by != task._number:
                        var._ended_by = task._number
                        var._version += 1
                    if var._writer is task:
                        var._writer = None
                if task._followers is not None:
                    for follower in task._followers:
                        del follower._blockers[task]  # each is listed once, since no `link` has listed it
                        if not follower._blockers:
                            queue.append(follower)
                            follower._state = READY
                    task._followers = follower = None  # type: ignore[assignment]
                del pending[task]
                self._completed += 1
                task._reads = task._writes = ()
                task._state = ENDED
                if not queue:
                    return task
                task = queue.popleft()
                if queue and (self._awake < self.workers or self._helping):
                    self._call_workers()
                if task._state != READY:  # it was cancelled, or claimed by a waiter
                    return None
                task._state = RUNNING
            finally:
                _release()
        return task if execute(task, me) else None
