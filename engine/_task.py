"""What users can do with a task, and the kinds of task that the engine makes."""

from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from typing import Any, NoReturn

from ._errors import record
from ._order import end, link_line, upstream, wake
from ._records import (
    ENDED,
    HELD_BACK,
    LOCK,
    NEW,
    NO_BLOCKERS,
    READY,
    RUNNING,
    BaseEngine,
    BaseTask,
    Failure,
    Recovery,
    Vars,
    next_number,
    nothing,
)
from ._running import STILL_OPEN, is_ctrl_c, run_deferred
from ._state import LOCAL
from ._waiting import deadline_of, timed_out, wait, wait_async


class Task(BaseTask):
    """A pushed function. Wait for it with `result()`, or await it."""

    __slots__ = ()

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
            link_line()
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


class _Cancellation(Failure):
    """Remembers which task was cancelled: those that it reaches are only skipped."""

    __slots__ = ("number",)

    def __init__(self, task: Task) -> None:
        super().__init__(CancelledError(f"task {task._describe()}, was cancelled"))
        self.number = task._number


class GeneralTask(Task):
    """A task with room for all that one may need. A bare `Task` is made only by the short way of `_plain`."""

    __slots__ = (
        "_check",
        "_guest",
        "_is_brief",
        "_overwrites",
        "_passes",
        "_pinned",
        "_priority",
        "_recovery",
    )

    def __init__(
        self,
        engine: BaseEngine,
        fn: Callable[[], Any],
        reads: Vars,
        writes: Vars,
        name: str | None,
        overwrites: Vars = (),
        priority: float = 0,
        recovery: Recovery | None = None,
        passes: object = None,
    ) -> None:
        if writes and (HELD_BACK.recent or HELD_BACK.by_variable):
            HELD_BACK.release(engine, writes, passes)
        self._engine, self._fn, self._name = engine, fn, name
        self._reads, self._writes, self._overwrites = reads, writes, overwrites
        self._priority, self._recovery, self._passes = priority, recovery, passes
        self._number, self._state, self._blockers = next_number(), NEW, NO_BLOCKERS
        self._pinned = self._is_brief = False
        self._followers = self._wakers = self._guest = self._check = None
        self._result = self._failure = self._code = None


class Housekeeping(GeneralTask):
    """A reset or a deletion: ordered like a write, but it changes no data, and so no version."""

    __slots__ = ()
    _version_step = 0


class Work(GeneralTask):
    """A task of the layers above, such as an op. Unlike a user's, it never waits for whoever pushed it."""

    __slots__ = ()


class Call(Work):
    """A task whose pusher waits for it, and which may be part of the task that the pusher is in."""

    __slots__ = ("_caller",)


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

    def _start(self, fn: "Callable[[Done], object]") -> object:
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
