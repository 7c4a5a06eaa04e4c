"""Tasks: a function, its place among the others, and its outcome."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn

from ._errors import Failure, locate, record
from ._order import end, upstream, wake
from ._running import STILL_OPEN, is_ctrl_c, nothing, run_deferred
from ._state import ENDED, LOCAL, LOCK, NEW, READY, RUNNING, ThreadState
from ._waiting import Wakers, deadline_of, timed_out, wait, wait_async

if TYPE_CHECKING:
    from ._engine import Engine
    from ._recovery import Recovery
    from ._var import Var

next_number = itertools.count().__next__
_NO_BLOCKERS: dict[Task, None] = {}  # shared, and always empty


class Task:
    """A pushed function. Wait for it with `result()`, or await it."""

    __slots__ = (
        "__weakref__",
        "_blockers",
        "_code",
        "_engine",
        "_failure",
        "_fn",
        "_followers",
        "_guest",
        "_name",
        "_number",
        "_offset",
        "_overwrites",
        "_pinned",
        "_priority",
        "_reads",
        "_recovery",
        "_result",
        "_state",
        "_wakers",
        "_writes",
    )

    # What only the rarer kinds of task change is kept on the class, where it costs a push nothing.
    _version_step = 1  # what it adds to the version of each variable that it writes
    _caller: Task | None = None  # the task in whose function it was called
    _host: ThreadState | None = None  # the thread of the event loop that runs it
    _offset: int

    def __init__(
        self,
        engine: Engine,
        fn: Callable[[], Any],
        reads: tuple[Var, ...],
        writes: tuple[Var, ...],
        name: str | None,
        overwrites: tuple[Var, ...] = (),
        priority: float = 0,
        recovery: Recovery | None = None,
    ) -> None:
        self._engine = engine
        self._fn = fn
        self._reads = reads
        self._writes = writes
        self._name = name
        self._overwrites = overwrites  # the writes whose earlier failure does not matter
        self._priority = priority
        self._recovery = recovery
        self._guest: ThreadState | None = None  # its pusher, if that is a guest: see `_blocks`
        self._number = next_number()
        self._state = NEW
        self._pinned = False  # whether its pusher is to run it, not the engine
        # Many tasks need none of these three containers, so each is made when it is first needed.
        self._blockers = _NO_BLOCKERS  # what it waits for: to start, or later from its function
        self._followers: list[Task] | None = None
        self._wakers: Wakers | None = None
        self._result: Any = None
        self._failure: Failure | None = None
        self._code: CodeType | None = None  # with `_offset`, where it was pushed

    @property
    def name(self) -> str:
        """The name given at push, or else the function's while the task still holds that."""
        return self._name or name_of(self._fn)

    def done(self) -> bool:
        """Return whether the task has ended or been cancelled."""
        return self._state == ENDED or self.cancelled()

    def cancelled(self) -> bool:
        """Return whether `cancel()` stopped this task."""
        return type(self._failure) is _Cancellation and self._failure.number == self._number

    def cancel(self) -> bool:
        """Stop the task from running, unless it has started. Return whether it is cancelled.

        It keeps its place in the order, and when its turn comes it fails the variables that it would have
        written with `CancelledError`.
        """
        with LOCK:
            if self._state >= RUNNING or self._failure is not None:
                return self.cancelled()
            cancellation = _Cancellation(self)
            wake(self)
            self._failure = cancellation
            fn, self._fn = self._fn, nothing
            if self._state == READY and not self._pinned:
                end(self)
        del fn  # outside the lock, as it may set off finalizers
        run_deferred(LOCAL.me)
        return True

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the task, and return its error or None."""
        if not wait(self, self.done, deadline_of(timeout)):
            with LOCK:
                raise timed_out(timeout, f"task {self.name!r}", upstream(self))
        return None if self._failure is None else self._failure.see()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the task, and return what its function returned or raise its error."""
        self.exception(timeout)
        return self._outcome()

    def __await__(self) -> Generator[Any, None, Any]:
        yield from wait_async(self, self.done).__await__()
        return self._outcome()

    def __repr__(self) -> str:
        if self.done():
            state = "cancelled" if self.cancelled() else "done" if self._failure is None else "failed"
        else:
            state = "running" if self._state == RUNNING else "pending"
        return f"<Task {self._describe()}: {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"task {self.name!r} cannot be copied or pickled; take its result() instead")

    def _outcome(self) -> Any:
        if self._failure is not None:
            raise self._failure.see()
        return self._result

    def _has_ended(self) -> bool:
        return self._state == ENDED

    def _describe(self) -> str:
        origin = "" if self._code is None else f", pushed at {locate(self._code, self._offset)}"
        return f"{self.name!r}{origin}"


def name_of(fn: object) -> str:
    """Return a name for a task that was given none."""
    while isinstance(fn, partial):
        fn = fn.func
    return "task" if fn is nothing else str(getattr(fn, "__name__", type(fn).__name__))


class _Cancellation(Failure):
    """Remembers which task was cancelled: those that it reaches are only skipped."""

    __slots__ = ("number",)

    def __init__(self, task: Task) -> None:
        super().__init__(CancelledError(f"task {task._describe()}, was cancelled"))
        self.number = task._number


class Housekeeping(Task):
    """A reset or a deletion: ordered like a write, but it changes no data, and so no version."""

    __slots__ = ()
    _version_step = 0


class Work(Task):
    """A task of the layers above, such as an op. Unlike a user's, it never waits for whoever pushed it."""

    __slots__ = ()


class PinnedTask(Work):
    """A task that its pusher runs. When its turn comes the pusher is woken, and no queue sees it."""

    __slots__ = ("_caller", "_host")

    def _has_turn(self) -> bool:
        return self._state >= READY


class Done:
    """The callback of `push_async`. Call it once, from any thread: `done()` or `done(error)`."""

    __slots__ = ("_called", "_task")

    def __init__(self, task: Task) -> None:
        self._task = task
        self._called = False

    def __call__(self, error: BaseException | None = None) -> None:
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"done() takes an exception or nothing, got {type(error).__name__}")
        with LOCK:
            if self._called:
                raise RuntimeError(f"done() was called twice for task {self._task._describe()}")
            try:
                self._called = True
                self._finish(error)
            except KeyboardInterrupt:
                self._finish(error)  # nobody will call again
                raise
        run_deferred(LOCAL.me)

    def _start(self, fn: Callable[[Done], object]) -> object:
        try:
            fn(self)
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            self._finish(error)
        return STILL_OPEN

    def _finish(self, error: BaseException | None) -> None:
        task = self._task
        with LOCK:
            # An error that comes after the end is too late for the variables, but is still reported.
            failure = None if error is None else record(task, error)
            if task._state != ENDED:
                task._failure = failure
                end(task)
