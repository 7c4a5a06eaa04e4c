"""The contract that both engines keep. They differ only in who runs a ready task."""

from __future__ import annotations

import _thread
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from sys import _getframe
from types import FrameType, TracebackType
from typing import Any, Self, TypeVar

from ._arguments import check_task, positive
from ._errors import INSIDE_TREADLE, DeadlockError, take_unseen
from ._order import add_wait, end, place, upstream
from ._running import abandon, execute, hand_over, nothing, run_deferred
from ._state import COROUTINE, LOCAL, LOCK, READY, RUNNING, ThreadState, current_task, holds, is_free
from ._task import Done, Housekeeping, PinnedTask, Task, name_of
from ._var import Var, accesses, as_var
from ._waiting import MAX_LISTED, Wakers, checkpoint, deadline_of, sleep, suspend, timed_out, wait

T = TypeVar("T")
Vars = tuple[Var, ...]

MAX_PENDING = 2048
BATCH = 400  # pushes after which a pusher lets the workers have the GIL

ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()  # for fork and exit
ENTERED: list[tuple[Engine, ThreadState]] = []  # the open `with engine:` blocks of all threads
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

    def __init__(self, max_pending: int = MAX_PENDING) -> None:
        self.max_pending = positive("max_pending", max_pending)
        self._pending: dict[Task, None] = {}
        self._calls: dict[Task, None] = {}  # the `_call`s running on threads that are not workers
        self._wakers: Wakers | None = None  # of those who wait for room
        self._completed = self._failed = 0
        self._closed = False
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

        Among ready tasks a higher priority goes first. Waits while `max_pending` tasks are pending, and never
        raises `fn`'s error.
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
        self, fn: Callable[[], object], reads: Vars, writes: Vars, name: str | None, overwrites: Vars = ()
    ) -> Task:
        """`push` for the layers above, which need no checks.

        `overwrites` are the writes that `fn` wholly replaces, so that their earlier failure does not skip it.
        """
        return self._admit(Task(self, fn, reads, writes, name, overwrites))

    def _submit_brief(
        self, fn: Callable[[], object], reads: Vars, writes: Vars, name: str | None, overwrites: Vars = ()
    ) -> Task:
        """`_submit` for work that takes less time than waking a worker. If it can, it runs here and now."""
        return self._admit(Task(self, fn, reads, writes, name, overwrites))

    def _admit(self, task: Task) -> Task:
        """Note the first frame outside Treadle, wait for room, and place the task."""
        try:
            frame: FrameType | None = _getframe(2)
        except ValueError:  # pushed straight from C, as by atexit
            frame = None
        while frame is not None:
            if not INSIDE_TREADLE[frame.f_globals.get("__name__")]:
                task._code = frame.f_code
                task._offset = frame.f_lasti
                break
            frame = frame.f_back
        if LOCK._is_owned():
            # A finalizer or signal handler broke in on this thread, and the graph may be half updated.
            _thread.start_new_thread(self._admit, (task,))
            return task
        if not task._number % BATCH:
            self._make_way()
        while True:
            with LOCK:
                if self._closed:
                    raise self._closed_error()
                if len(self._pending) < self.max_pending or not _waits_for_room(task):
                    place(task)
                    if OWED and current_task() in OWED:
                        OWED[task] = None
                    return task
            hand_over(LOCAL.me)
            sleep(self, self._has_room)

    def _has_room(self) -> bool:
        return len(self._pending) < self.max_pending

    async def _room(self) -> None:
        """Suspend until a push would not wait. Push straight after, with no await between."""
        await checkpoint()
        if current_task() is None:
            await suspend(self, self._has_room)

    def _call(self, fn: Callable[[], T], reads: Vars, writes: Vars, name: str, overwrites: Vars = ()) -> T:
        """Run `fn` as a task on this thread, when its turn comes, and return its result or raise its error.

        Inside another task, the variables that that one holds are the call's to use already.
        """
        me = LOCAL.me
        caller = me.task or COROUTINE.get()
        if caller is not None:
            reads = tuple(var for var in reads if not holds(var))
            writes = tuple(var for var in writes if holds(var) != "write")
        task = PinnedTask(self, fn, reads, writes, name, overwrites)
        task._pinned = True
        task._caller = caller
        task._host = None
        try:
            with LOCK:
                if self._closed:
                    raise self._closed_error()
                place(task)
                if caller is not None:
                    add_wait(caller, task)
            if task._state != READY:
                wait(task, task._has_turn)
            task._state = RUNNING  # without the lock: nobody else claims a pinned task
            if me.task is None:
                self._calls[task] = None
            execute(task, me)
            with LOCK:
                end(task)
        except BaseException:
            abandon(task)
            hand_over(me)
            raise
        finally:
            self._calls.pop(task, None)
            if caller is not None:
                with LOCK:
                    caller._blockers.pop(task, None)
        if me.deferred:
            run_deferred(me)
        if task._failure is not None:
            raise task._failure.see()
        return task._result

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

    def wait_for_all(self, timeout: float | None = None) -> None:
        """Wait until no task is pending, then raise the earliest error that nobody has seen.

        Any other unseen errors are listed in its notes, and all count as seen from then on.
        """
        if not self._drain(deadline_of(timeout)):
            with LOCK:
                raise timed_out(timeout, "all tasks", self._pending)
        self._raise_unseen()

    def _last_pending(self) -> Task | None:
        waiter = current_task()
        if waiter is not None and waiter._engine is self:
            raise DeadlockError(f"task {waiter._describe()} would wait forever for all tasks: it is one")
        with LOCK:
            return next(reversed(self._pending), None)

    def _drain(self, deadline: float | None = None) -> bool:
        while (task := self._last_pending()) is not None:
            if not wait(task, task._has_ended, deadline):
                return False
        return True

    def _raise_unseen(self) -> None:
        errors = take_unseen(self)
        if not errors:
            return
        first, *others = errors
        for error in others[:MAX_LISTED]:
            where = "".join(f" ({note})" for note in getattr(error, "__notes__", [])[-1:])
            first.add_note(f"also failed: {error!r}{where}")
        if len(others) > MAX_LISTED:
            first.add_note(f"and {len(others) - MAX_LISTED} more tasks failed")
        raise first

    def statistics(self) -> Statistics:
        """Return the task counts."""
        with LOCK:
            running = sum(task._state == RUNNING for task in self._pending)
            return Statistics(len(self._pending), running, self._completed, self._failed)

    # Closing

    def close(self) -> None:
        """Finish the pending tasks, stop the workers, and raise what `wait_for_all` would."""
        self._shut_down()
        self._raise_unseen()

    def _shut_down(self) -> None:
        while not self._closed:
            self._drain()
            with LOCK:
                self._closed = not self._pending
        self._stop_workers()

    def _cancel_pending(self) -> None:
        with LOCK:
            tasks = [task for task in self._pending if type(task) is Task]
        for task in reversed(tasks):  # the last first, so that no cancellation lets another task start
            task.cancel()

    def _closed_error(self) -> RuntimeError:
        return RuntimeError(f"this {type(self).__name__} is closed; was it used after its `with` block?")

    def __enter__(self) -> Self:
        with LOCK:
            if self._closed:
                raise self._closed_error()
            ENTERED.append((self, LOCAL.me))
            LOCAL.me.engines.append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with LOCK:
            blocks = [index for index, (engine, _) in enumerate(ENTERED) if engine is self]
            _, thread = ENTERED.pop(blocks[-1])
            del thread.engines[-1 - thread.engines[::-1].index(self)]
        if len(blocks) > 1:
            return
        if error is None:
            self.close()
            return
        if isinstance(error, KeyboardInterrupt):
            self._cancel_pending()
        self._shut_down()
        for unseen in take_unseen(self)[:MAX_LISTED]:
            error.add_note(f"a task also failed: {unseen!r}")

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
