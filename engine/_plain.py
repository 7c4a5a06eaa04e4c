"""The short way that plain tasks take through a threaded engine: standing in a line.

A variable is plain while it has only ever been a token, with no error, no parts and no memory behind it. A
task is plain if a user has pushed it on such variables with no priority.

Tasks that run one after another, in the order of their pushes, need no dependencies. Tasks that keep the GIL
can do no better than that. So plain tasks whose variables have nothing pending in the graph only join a line,
which one worker runs. As soon as a second worker could do something, because the first has let go of the GIL,
or anybody looks at the graph, `link_line` gives them their places, and they go on as any others.

So the tasks in a line are the latest of all, and share no variable with one in the graph. Only the first may
be running, and the others are NEW.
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
from ._order import link, link_line
from ._records import (
    ENDED,
    LINES,
    LOCK,
    NEW,
    NO_BLOCKERS,
    NOTICED,
    RUNNING,
    Action,
    BaseTask,
    Recorder,
    TaskHeap,
    ThreadState,
    Var,
    next_number,
    nothing,
)
from ._task import Task

_acquire, _release, _is_locked_here = LOCK.acquire, LOCK.release, LOCK._is_owned  # `with` takes twice as long
_NO_PRIORITY = 0
_BATCH_IN_LINE = 2 * BATCH  # a task in a line has no blockers for the collector to count


class QueueingEngine(Engine):
    """An engine with a line and a queue of ready tasks. `ThreadedEngine` adds the workers."""

    _line: deque[BaseTask]
    _queue: deque[BaseTask]
    _ranked: TaskHeap
    _awake: int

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
        task, is_in_use = None, Recorder.active is not None  # a profile records what each task follows
        try:
            _acquire()
            if not (line := self._line) and LINES:
                link_line()  # another engine's
            for var in read + written if read else written:
                if type(var) is not Var or not var._is_plain:
                    break
                if var._writer is not None or var._readers:
                    is_in_use = True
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
                    task._number = number
                    task._code = frame.f_code
                    task._offset = frame.f_lasti
                    task._followers = task._wakers = task._result = task._failure = None
                    task._state = NEW
                    task._blockers = NO_BLOCKERS
                    if is_in_use:
                        if line:
                            link_line()
                        link(task)
                    else:
                        self._pending[task] = None
                        if not line:
                            LINES[:] = [line]
                        line.append(task)
                        if len(line) <= 2:  # a longer line calls for no more workers
                            self._call_workers()
        except BaseException:
            if task is not None:  # so the lock is held
                link_line()
                if task._state == NEW:
                    link(task)
            raise
        finally:
            try:  # noqa: SIM105
                _release()
            except RuntimeError:  # Ctrl-C has ended the wait for the lock
                pass
        if task is None:
            return super().push(fn, reads, writes, priority, name)
        if not number % (BATCH if is_in_use else _BATCH_IN_LINE):
            self._make_way()
        return task

    @covering_loops
    def _run_line(self, task: BaseTask, me: ThreadState) -> BaseTask:
        """On a worker, which Ctrl-C never strikes, run the line from its claimed first task.

        Return the last that ran, for the caller to end unless it has ended. This is what `execute` and `end`
        come to for such tasks, written out since each call would add a twentieth to their cost.
        """
        line, queue, ranked = self._line, self._queue, self._ranked
        pending, deferred = self._pending, me.deferred
        while True:
            me.task = task
            try:
                task._result = task._fn()
            except BaseException as error:
                task._failure = record(task, error)
            task._fn = nothing  # first: a finalizer that this sets off still counts as in the task
            me.task = None
            if not _acquire(False):
                return task
            try:
                if not line or line[0] is not task or task._failure is not None or task._wakers:
                    return task
                if self._wakers or queue or ranked or deferred or NOTICED or self._awake > self.workers:
                    return task
                for var in task._writes:
                    if var._ended_by != task._number:
                        var._ended_by = task._number
                        var._version += 1
                del pending[line.popleft()]
                self._completed += 1
                task._reads = task._writes = ()
                task._state = ENDED
                if not line:
                    return task
                task = line[0]
                task._state = RUNNING
            finally:
                _release()

    def _leave_line(self) -> None:
        """Under LOCK, take out the first task, which has run, before `end` ends it."""
        if self._line[0]._failure is None:
            self._line.popleft()
        else:
            link_line()  # the others may meet its error
