"""The contract that both engines keep. They differ only in who runs a ready task."""

from __future__ import annotations

import _thread
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from sys import _getframe
from types import FrameType, TracebackType
from typing import Any, Self, TypeVar

from . import _backlog, _blocks
from ._arguments import check_task, positive
from ._backlog import MAX_PENDING_BYTES, Backlog
from ._calls import adopt, await_in_turn, count_writes, run_in_turn
from ._errors import INSIDE_TREADLE, MAX_LISTED, NOTICED, DeadlockError, raise_together, take_unseen
from ._order import place, upstream
from ._recovery import Recovery, raise_notices
from ._running import hand_over, nothing
from ._state import COROUTINE, LOCAL, LOCK, RUNNING, ThreadState, current_task, held, holds, is_free
from ._task import Done, Housekeeping, PinnedTask, Task, Work, name_of
from ._var import Var, accesses, as_var
from ._waiting import Wakers, checkpoint, deadline_of, sleep, suspend, timed_out, wait

T = TypeVar("T")
Vars = tuple[Var, ...]

MAX_PENDING = 2048
BATCH = 400  # pushes after which a pusher lets the workers have the GIL

ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()  # for fork and exit
# While the process exits, the tasks that it waits for: those pending then, and those that they push. Not
# all tasks, or a daemon thread that keeps pushing would keep it from ever ending.
OWED: dict[Task, None] = {}


@dataclass(frozen=True)
class Statistics:
    """An engine's task counts at one moment."""

    pending: int  # pushed and not ended, running ones included
    running: int
    completed: int  # ended without an error
    failed: int  # raised, were skipped or were cancelled


class Engine:
    """Runs functions in an order that gives the same results as running them in the order pushed."""

    workers = 1

    def __init__(self, max_pending: int = MAX_PENDING, max_pending_bytes: int = MAX_PENDING_BYTES) -> None:
        self.max_pending = positive("max_pending", max_pending)
        self.max_pending_bytes = positive("max_pending_bytes", max_pending_bytes)
        self._pending: dict[Task, None] = {}
        self._backlog = Backlog(self._pending)
        self._calls: dict[Task, None] = {}  # the `_call`s running on threads that are not workers
        self._wakers: Wakers | None = None  # of those who wait for room
        self._completed = self._failed = 0
        self._closed = False
        self._closer: ThreadState | None = None
        self._lent = False  # whether `get()` has given it to a thread that did not choose it
        self._guests: set[ThreadState] = set()
        with LOCK:
            ENGINES.add(self)

    # Pushing

    def new_var(self, name: str | None = None) -> Var:
        """Return a new variable, at version 0."""
        return Var(name)

    def push(
        self,
        fn: Callable[[], object],
        reads: Iterable[Any] = (),
        writes: Iterable[Any] = (),
        priority: float = 0,
        name: str | None = None,
    ) -> Task:
        """Have `fn()` run after the earlier writes to `reads`, and the earlier reads and writes of `writes`.

        Among ready tasks a higher priority goes first. Waits while `max_pending` tasks are pending, or while
        they keep `max_pending_bytes` of new arrays alive. Never raises `fn`'s error.
        """
        check_task(fn, priority, name)
        reads, writes = accesses(reads, writes)
        return self._admit(Task(self, fn, reads, writes, name, (), priority))

    def push_async(
        self,
        fn: Callable[[Done], object],
        reads: Iterable[Any] = (),
        writes: Iterable[Any] = (),
        priority: float = 0,
        name: str | None = None,
    ) -> Task:
        """Like `push`, but run `fn(done)`; the task ends when any thread calls `done()` or `done(error)`."""
        check_task(fn, priority, name)
        reads, writes = accesses(reads, writes)
        task = Task(self, nothing, reads, writes, name or name_of(fn), (), priority)
        task._fn = partial(Done(task)._start, fn)
        return self._admit(task)

    def new_operator(
        self,
        fn: Callable[[], object],
        reads: Iterable[Any] = (),
        writes: Iterable[Any] = (),
        priority: float = 0,
        name: str | None = None,
    ) -> Operator:
        """Check `push`'s arguments once, and return an operator whose `push()` can be called often."""
        check_task(fn, priority, name)
        return Operator(self, fn, *accesses(reads, writes), priority, name)

    def reset_var(self, var: Any) -> Task:
        """Clear the variable's error, after the tasks already pushed on it."""
        _, writes = accesses((), (var,))
        return self._admit(Housekeeping(self, nothing, (), writes, "reset_var", writes))

    def delete_var(self, var: Any, on_delete: Callable[[], object] | None = None) -> Task:
        """Refuse new tasks on the variable, and call `on_delete()` after its last, even if it has failed."""
        fn = nothing if on_delete is None else on_delete
        check_task(fn, 0, None)
        _, writes = accesses((), (var,))
        task = self._admit(Housekeeping(self, fn, (), writes, "delete_var", writes))
        writes[0]._deleted = True
        return task

    def _submit(
        self,
        fn: Callable[[], object],
        reads: Vars,
        writes: Vars,
        name: str | None,
        overwrites: Vars = (),
        recovery: Recovery | None = None,
        brief: bool = False,
    ) -> Task:
        """`push` for the layers above. Inside a task that holds any of the variables, it runs at once.

        Args:
            overwrites: The writes that `fn` wholly replaces, so that their earlier failure does not skip it.
            recovery: What survives an error.
            brief: It takes less time than waking a worker, so it runs here and now if it can.
        """
        if (LOCAL.me.task or COROUTINE.get()) and _meets_held(reads + writes):
            inner = PinnedTask(self, fn, reads, writes, name, overwrites, 0, recovery)
            _note_origin(inner)
            return self._run_pinned(inner, reads_values=False)
        task = Work(self, fn, reads, writes, name, overwrites, 0, recovery)
        return self._admit_brief(task) if brief else self._admit(task)

    def _admit_brief(self, task: Task) -> Task:
        return self._admit(task)

    def _admit(self, task: Task) -> Task:
        """Wait for room, and place the task."""
        if task._code is None:
            _note_origin(task)
        if LOCK._is_owned():
            # A finalizer or signal handler broke in on this thread, and the graph may be half updated.
            _thread.start_new_thread(self._admit, (task,))
            return task
        if not task._number % BATCH:
            self._make_way()
        if _backlog.last_made > self._backlog.horizon and type(task) in (Task, Work):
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
            sleep(self, self._has_room)
        task._engine = self._successor()
        return task._engine._admit(task)

    def _place(self, task: Task) -> None:
        """Under LOCK, place a task that needs no room."""
        while task._engine._closed:
            task._engine = task._engine._successor()
        if task._engine._guests:
            task._engine._note_guest(task)
        place(task)

    def _note_guest(self, task: Task) -> None:
        me = LOCAL.me
        task._guest = me.task._guest if me.task is not None else me if me in self._guests else None

    def _successor(self) -> Engine:
        """Return the engine that takes a push in the place of this closed one.

        A thread that was lent the engine cannot know when it closes, so it goes on with its next default.
        """
        from ._default import get  # which makes engines

        if not self._lent or LOCAL.me is self._closer or (successor := get())._closed:
            raise self._closed_error()
        return successor

    def _has_room(self) -> bool:
        return len(self._pending) < self.max_pending

    async def _room(self, variables: Vars = ()) -> None:
        """Suspend until a push on `variables` would not wait. Push straight after, with no await between."""
        await checkpoint()
        await self._backlog.admit_async(variables, self.max_pending_bytes)
        if current_task() is None:
            await suspend(self, self._has_room)

    def _call(self, fn: Callable[[], T], reads: Vars, writes: Vars, name: str, overwrites: Vars = ()) -> T:
        """Run `fn` as a task on this thread, when its turn comes, and return its result or raise its error.

        Inside another task, the variables that that one holds are the call's to use already.
        """
        task = PinnedTask(self, fn, reads, writes, name, overwrites, 0, _sparing(writes))
        self._run_pinned(task, reads_values=True)
        if task._failure is not None:
            raise task._failure.see()
        return task._result

    def _run_pinned(self, task: PinnedTask, reads_values: bool) -> Task:
        me = LOCAL.me
        task._pinned = True
        task._caller = task._host = None
        if not (me.task or COROUTINE.get()) or (caller := current_task()) is None:
            run_in_turn(task, me, reads_values)
        else:
            written = adopt(task, caller)
            run_in_turn(task, me, reads_values)
            count_writes(task, written)
        return task

    async def _call_async(
        self, fn: Callable[[], T], reads: Vars, writes: Vars, name: str, overwrites: Vars = ()
    ) -> T:
        """As `_call`, but `fn` runs wherever the engine runs tasks. Await `_room()` first."""
        task = PinnedTask(self, fn, reads, writes, name, overwrites, 0, _sparing(writes))
        task._caller = task._host = None
        caller = current_task()
        if caller is None or not _meets_held(reads + writes):
            await self._admit(task)
        else:
            written = adopt(task, caller)
            self._admit(task)
            await await_in_turn(task)
            count_writes(task, written)
        raise_notices(var for var in reads if NOTICED and not holds(var))
        return task._outcome()

    # Waiting

    def wait_for_var(self, var: Any, timeout: float | None = None) -> None:
        """Wait for the writes pushed so far to the variable, and raise its error if it has failed."""
        var, deadline = as_var(var), deadline_of(timeout)
        writer = last_writer(var)
        if writer is not None and not wait(writer, writer._has_ended, deadline):
            with LOCK:
                raise timed_out(timeout, repr(var), upstream(writer))
        if writer is not None:
            writer._outcome()
        raise_notices([var])

    def _wait_for_ops(self, var: Var) -> None:
        """As `wait_for_var`, and also wait for the ops that read the variable, so that it may be written."""
        self.wait_for_var(var)
        with LOCK:
            readers = [task for task in var._readers if type(task) is Work]
        for task in readers:
            with suppress(DeadlockError):  # it comes after the running task
                wait(task, task._has_ended)

    def wait_for_all(self, timeout: float | None = None) -> None:
        """Wait until no task is pending, then raise the earliest error that nobody has seen.

        Any other unseen errors are listed in its notes, and all count as seen from then on.
        """
        if not self._drain(deadline_of(timeout)):
            with LOCK:
                raise timed_out(timeout, "all tasks", self._pending)
        self._raise_unseen()

    def _last_pending(self, everywhere: bool = True) -> Task | None:
        """Return a task that a wait for all must wait for: here, or wherever else a guest has pushed."""
        waiter, me = current_task(), LOCAL.me
        if waiter is not None and waiter._engine is self:
            raise DeadlockError(f"task {waiter._describe()} would wait forever for all tasks: it is one")
        with LOCK:
            for engine in [self, *_blocks.stand_ins(self)] if everywhere and waiter is None else [self]:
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
        me, home = LOCAL.me, _blocks.default if _blocks.stand_ins(self) else self
        raise_together(take_unseen(lambda task: task._engine is home or task._guest is me))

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

    def _answers_for(self, task: Task) -> bool:
        return task._engine is self and task._guest in (None, LOCAL.me)

    def _shut_down(self) -> None:
        while not self._closed:
            self._drain(everywhere=False)
            with LOCK:
                self._closed, self._closer = not self._pending, LOCAL.me
        self._stop_workers()

    def _cancel_pending(self, guests_too: bool = False) -> None:
        with LOCK:
            tasks = [task for task in self._pending if type(task) in (Task, Work)]
        for task in reversed(tasks):  # the last first, so that no cancellation lets another task start
            if guests_too or self._answers_for(task):
                task.cancel()

    def _closed_error(self) -> RuntimeError:
        return RuntimeError(f"this {type(self).__name__} is closed; was it used after its `with` block?")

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

    # What each kind of engine decides

    def _enqueue(self, task: Task) -> None:
        """Under LOCK, mark a task ready and see that some thread will run it. Must be safe to repeat."""
        raise NotImplementedError("use NaiveEngine or ThreadedEngine")

    def _make_way(self) -> None:
        """Give workers that are waiting for the GIL a chance to take it."""

    def _may_run_on(self, thread: ThreadState) -> bool:
        """Return whether a thread that is waiting for one of this engine's tasks may run it itself."""
        return True

    def _invite(self, fn: Callable[[], object], count: int) -> int:
        """Ask up to `count` workers that have no task to call `fn()` once each. Return how many."""
        return 0

    def _stop_workers(self) -> None:
        """End the threads of an engine that has closed."""

    def _forget_workers(self) -> None:
        """Start afresh in a forked child, where the other threads do not exist."""


class Operator:
    """A function with its reads and writes, checked once to be pushed often."""

    __slots__ = ("_engine", "_fn", "_name", "_priority", "_reads", "_writes")

    def __init__(
        self,
        engine: Engine,
        fn: Callable[[], Any],
        reads: Vars,
        writes: Vars,
        priority: float,
        name: str | None,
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
        task = Task(self._engine, self._fn, self._reads, self._writes, self._name, (), priority)
        return self._engine._admit(task)


def _note_origin(task: Task) -> None:
    """Note on a task the first frame outside Treadle."""
    try:
        frame: FrameType | None = _getframe(3)
    except ValueError:  # pushed straight from C, as by atexit
        return
    while frame is not None:
        if not INSIDE_TREADLE[frame.f_globals.get("__name__")]:
            task._code = frame.f_code
            task._offset = frame.f_lasti
            return
        frame = frame.f_back


def _meets_held(variables: Vars) -> bool:
    return not LOCK._is_owned() and not held().keys().isdisjoint(variables)


def _sparing(writes: Vars) -> Recovery | None:
    """A call raises the error that skips it, so what it would have updated need not fail too."""
    return Recovery(writes, contains=True) if writes else None


def _waits_for_room(task: Task) -> bool:
    # A thread that tasks depend on cannot wait, as the queue may be full of just those. Nor can a deletion:
    # it may come from a finalizer, on any thread at any moment.
    return is_free(LOCAL.me) and type(task) is not Housekeeping


def last_writer(var: Var) -> Task | None:
    """Return the write that a wait on `var` is for. If there is none, raise the variable's error if any."""
    with LOCK:
        # A task that reads the variable has had its writes; any later ones come after the task.
        writer = None if holds(var) == "read" else var._writer
        if writer is None and var._failure is not None:
            raise var._failure.see()
        return writer
