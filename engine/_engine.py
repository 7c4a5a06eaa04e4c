"""The contract that both engines keep. They differ only in who runs a ready task."""

from __future__ import annotations

import _thread
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from sys import _getframe
from types import TracebackType
from typing import Any, Self

from treadle.host.handlers import covering_loops

from . import _blocks
from ._arguments import Items, accesses, as_var, check_task, positive
from ._backlog import LAST_MADE, MAX_PENDING_BYTES, Backlog
from ._errors import INSIDE_TREADLE, MAX_LISTED, DeadlockError, note_origin, raise_together, take_unseen
from ._order import link_line, place, upstream, writers_of
from ._parts import failure_of, whole_of
from ._records import (
    HELD_BACK,
    LOCK,
    RUNNING,
    Action,
    BaseEngine,
    BaseTask,
    ThreadState,
    Var,
    Vars,
    name_of,
    nothing,
)
from ._recovery import raise_notices
from ._running import hand_over
from ._state import INTERRUPTS, LOCAL, current_task, holds, is_free
from ._task import Done, GeneralTask, Housekeeping, Task, Work
from ._waiting import deadline_of, sleep, timed_out, wait

MAX_PENDING = 2048
# Pushes after which a pusher lets the workers have the GIL. So many tasks do not yet start the collector.
BATCH = 320
_CANCELLED = Task, GeneralTask, Work  # the kinds of task that Ctrl-C cancels

ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()  # for fork and exit
# While the process exits, the tasks that it waits for: those pending then, and those that they push. Not
# all tasks, or a daemon thread that keeps pushing would keep it from ever ending.
OWED: dict[BaseTask, None] = {}


@dataclass(frozen=True)
class Statistics:
    """An engine's task counts at one moment."""

    pending: int
    """Pushed and not ended, running ones included."""
    running: int
    """Started and not ended."""
    completed: int
    """Ended without an error."""
    failed: int
    """Raised, were skipped or were cancelled."""


class Engine(BaseEngine):
    """Runs functions in an order that gives the same results as running them in the order pushed.

    Attributes:
        workers: The most tasks that run at once.
        max_pending: A push waits while this many tasks are pending.
        max_pending_bytes: An op waits while pending tasks keep more bytes of new arrays alive than this.
    """

    workers = 1
    _has_pool = False

    def __init__(self, max_pending: int = MAX_PENDING, max_pending_bytes: int = MAX_PENDING_BYTES) -> None:
        super().__init__(positive("max_pending", max_pending))
        self.max_pending_bytes = positive("max_pending_bytes", max_pending_bytes)
        self._backlog = Backlog(self._pending)
        self._closer: ThreadState | None = None
        # Once a thread that did not choose this engine has been given it: how to get that thread another.
        self._next_default: Callable[[], Engine] | None = None
        with LOCK:
            ENGINES.add(self)

    # Pushing

    def new_var(self, name: str | None = None) -> Var:
        """Return a new variable, at version 0."""
        return Var(name)

    def push(
        self, fn: Action, reads: Items = (), writes: Items = (), priority: float = 0, name: str | None = None
    ) -> Task:
        """Have `fn()` run after the earlier writes to `reads`, and the earlier reads and writes of `writes`.

        Among ready tasks a higher priority goes first. Waits while `max_pending` tasks are pending, or while
        they keep `max_pending_bytes` of new arrays alive. Never raises `fn`'s error.
        """
        check_task(fn, priority, name)
        reads, writes = accesses(reads, writes)
        return self._admit(GeneralTask(self, fn, reads, writes, name, (), priority))

    def push_async(
        self,
        fn: Callable[[Done], object],
        reads: Items = (),
        writes: Items = (),
        priority: float = 0,
        name: str | None = None,
    ) -> Task:
        """Like `push`, but run `fn(done)`; the task ends when any thread calls `done()` or `done(error)`."""
        check_task(fn, priority, name)
        reads, writes = accesses(reads, writes)
        task = GeneralTask(self, nothing, reads, writes, name or name_of(fn), (), priority)
        task._fn = partial(Done(task)._start, fn)
        return self._admit(task)

    def new_operator(
        self, fn: Action, reads: Items = (), writes: Items = (), priority: float = 0, name: str | None = None
    ) -> Operator:
        """Check `push`'s arguments once, and return an operator whose `push()` can be called often."""
        check_task(fn, priority, name)
        return Operator(self, fn, *accesses(reads, writes), priority, name)

    def reset_var(self, var: object) -> Task:
        """Clear the variable's error, after the tasks already pushed on it."""
        _, writes = accesses((), (var,))
        return self._admit(Housekeeping(self, nothing, (), writes, "reset_var", writes))

    def delete_var(self, var: object, on_delete: Action | None = None) -> Task:
        """Refuse new tasks on the variable, and call `on_delete()` after its last, even if it has failed."""
        fn = nothing if on_delete is None else on_delete
        check_task(fn, 0, None)
        writes = (whole_of(accesses((), (var,))[1][0]),)
        task = self._admit(Housekeeping(self, fn, (), writes, "delete_var", writes))
        writes[0]._deleted, writes[0]._is_plain = True, False
        return task

    def _admit(self, task: Task) -> Task:
        """Note the user's line that pushed the task, wait for room, and place the task."""
        try:  # the usual case of `note_origin`, without the cost of a call
            frame: Any = _getframe(2)
            while INSIDE_TREADLE[frame.f_globals["__name__"]]:
                frame = frame.f_back
            task._code = frame.f_code
            task._offset = frame.f_lasti
        except (ValueError, AttributeError, KeyError):
            note_origin(task)
        if LOCK._is_owned():
            # A finalizer or signal handler broke in on this thread, and the graph may be half updated.
            _thread.start_new_thread(self._admit, (task,))
            return task
        if not task._number % BATCH:
            self._make_way()
        if LAST_MADE[0] > self._backlog.horizon and type(task) in (GeneralTask, Work):
            self._backlog.admit(task._reads + task._writes, self.max_pending_bytes)
        while True:
            with LOCK:
                if self._closed:
                    break
                if len(self._pending) < self.max_pending or not _waits_for_room(task):
                    if self._guests:
                        self._note_guest(task)
                    place(task)
                    if OWED and current_task() in OWED:
                        OWED[task] = None
                    return task
            hand_over(LOCAL.me)
            self._wait_for_room()
        task._engine = successor = self._successor()
        return successor._admit(task)

    def _note_guest(self, task: Task) -> None:
        me = LOCAL.me
        task._guest = me.task._guest if me.task is not None else me if me in self._guests else None

    def _successor(self) -> Engine:
        """Return the engine that takes a push in the place of this closed one.

        A thread that was lent the engine cannot know when it closes, so it goes on with its next default.
        That one may have closed too by the time it is asked.
        """
        if not self._next_default or LOCAL.me is self._closer or (successor := self._next_default()) is self:
            raise self._closed_error()
        return successor

    def _has_room(self) -> bool:
        return len(self._pending) < self.max_pending

    def _wait_for_room(self) -> None:
        sleep(self, self._has_room)

    # Waiting

    def wait_for_var(self, var: object, timeout: float | None = None) -> None:
        """Wait for the writes pushed so far to the variable, and raise its error if it has failed."""
        var, deadline = as_var(var), deadline_of(timeout)
        for writer in (writers := last_writers(var)):
            if not wait(writer, writer._has_ended, deadline):
                with LOCK:
                    raise timed_out(timeout, repr(var), upstream(writer))
        raise_errors(var, writers)

    def wait_for_all(self, timeout: float | None = None) -> None:
        """Wait until no task is pending, then raise the earliest error that nobody has seen.

        Any other unseen errors are listed in its notes, and all count as seen from then on.
        """
        if not self._drain(deadline_of(timeout)):
            with LOCK:
                link_line()  # which tells the ready ones from the waiting
                raise timed_out(timeout, "all tasks", self._pending)
        self._raise_unseen()

    @covering_loops
    def _last_pending(self, everywhere: bool = True) -> BaseTask | None:
        """Return a task that a wait for all must wait for: here, or wherever else a guest has pushed."""
        waiter, me = current_task(), LOCAL.me
        if waiter is not None and waiter._engine is self:
            raise DeadlockError(f"task {waiter._describe()} would wait forever for all tasks: it is one")
        if waiter is None and (HELD_BACK.recent or HELD_BACK.by_variable):
            HELD_BACK.release(self, None, None)
        with LOCK:
            for engine in [self, *_blocks.guest_engines(self)] if everywhere and waiter is None else [self]:
                for task in reversed(engine._pending):
                    if engine is self or engine is _blocks.default or task._guest is me:
                        return task
        return None

    def _drain(self, deadline: float | None = None, everywhere: bool = True) -> bool:
        while (task := self._last_pending(everywhere)) is not None:
            if not wait(task, task._has_ended, deadline):
                return False
        return True

    def _raise_unseen(self) -> None:
        me, owner = LOCAL.me, _blocks.default if _blocks.guest_engines(self) else self
        raise_together(take_unseen(lambda task: task._engine is owner or task._guest is me))

    def statistics(self) -> Statistics:
        """Return the task counts."""
        with LOCK:
            running = sum(task._state == RUNNING for task in self._pending)
            return Statistics(len(self._pending), running, self._completed, self._failed)

    # Closing

    def close(self) -> None:
        """Finish the pending tasks, stop the workers, and raise what `wait_for_all` would."""
        self._shut_down()
        raise_together(take_unseen(self._answers_for))

    def _answers_for(self, task: BaseTask) -> bool:
        return task._engine is self and task._guest in (None, LOCAL.me)

    def _shut_down(self) -> None:
        while not self._closed:
            self._drain(everywhere=False)
            with LOCK:
                self._closed, self._closer = not self._pending, LOCAL.me
        self._stop_workers()

    @covering_loops
    def _cancel_pending(self, guests_too: bool = False) -> None:
        INTERRUPTS[0] += 1
        with LOCK:
            tasks = [
                t for t in self._pending if isinstance(t, Task) and type(t) in _CANCELLED and not t._pinned
            ]
        for task in reversed(tasks):  # the last first, so that no cancellation lets another task start
            if guests_too or self._answers_for(task):
                task.cancel()

    def __enter__(self) -> Self:
        _blocks.open_block(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not _blocks.close_block(self):
            return
        if error is None:
            self.close()
            return
        if isinstance(error, KeyboardInterrupt):
            self._cancel_pending()
        self._shut_down()
        for unseen in take_unseen(self._answers_for)[:MAX_LISTED]:
            error.add_note(f"a task also failed: {unseen!r}")

    def __copy__(self) -> Self:
        return self  # like a module, an engine is shared by the copies of whatever refers to it

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Operator:
    """A function with its reads and writes, checked once to be pushed often."""

    __slots__ = ("_engine", "_fn", "_name", "_priority", "_reads", "_writes")

    def __init__(
        self, engine: Engine, fn: Action, reads: Vars, writes: Vars, priority: float, name: str | None
    ) -> None:
        self._engine, self._fn, self._reads, self._writes = engine, fn, reads, writes
        self._priority, self._name = priority, name

    def push(self, priority: float | None = None) -> Task:
        """Push one run, at the operator's own priority unless told otherwise."""
        if priority is None:
            priority = self._priority
        else:
            check_task(self._fn, priority, None)
        for var in self._reads + self._writes:
            if var._deleted:
                raise ValueError(f"the operator uses {var!r}, which has been deleted")
        task = GeneralTask(self._engine, self._fn, self._reads, self._writes, self._name, (), priority)
        return self._engine._admit(task)


def _waits_for_room(task: Task) -> bool:
    # A thread that tasks depend on cannot wait, as the queue may be full of just those. Nor can a deletion:
    # it may come from a finalizer, on any thread at any moment.
    return is_free(LOCAL.me) and type(task) is not Housekeeping


def last_writers(var: Var) -> list[BaseTask]:
    """Return the writes that a wait on `var` is for. If there is none, raise the variable's error if any."""
    with LOCK:
        # A task that reads the variable has had its writes; any later ones come after the task.
        writers = [] if holds(var) == "read" else writers_of(var)
        if not writers and (failure := failure_of(var)) is not None:
            raise failure.see()
        return writers


def raise_errors(var: Var, writers: list[BaseTask]) -> None:
    """End a wait on a variable, whose writers have ended, by raising any error that they left."""
    if writers and (failure := writers[0]._failure if var._parts is None else failure_of(var)) is not None:
        raise failure.see()
    raise_notices([var])
