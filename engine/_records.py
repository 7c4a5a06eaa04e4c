"""The engine's data: variables, tasks, engines and threads, which refer to one another, and recorded spans.

The other modules hold the logic that works on them, and `Task` and `Engine` add the public methods on top.
"""

from __future__ import annotations

import array
import itertools
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from treadle.host.handlers import RLock

# Guards every variable, task and queue. There is one for the process, as variables belong to no engine.
# It is an RLock because that knows its owner: see `Engine._admit` for who may find itself inside it.
LOCK: Any = RLock()

# A task only moves forward through these.
NEW, WAITING, READY, RUNNING, ENDED = range(5)

next_number = itertools.count().__next__  # numbers tasks in the order of their pushes
Action = Callable[[], object]
Wakers = dict[Action, None]  # an ordered set of callbacks, each of which wakes one waiter
NO_BLOCKERS: dict[BaseTask, None] = {}  # shared, and always empty
LINES: list[deque[BaseTask]] = []  # the one engine's line that may have tasks, if any: see `_plain`


class Failure:
    """One error, shared by the task that raised it and by every variable and task that it reaches."""

    __slots__ = ("_traceback", "error")

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self._traceback = error.__traceback__

    def see(self) -> BaseException:
        """Return the error for raising; from now on it counts as seen."""
        with LOCK:
            NOTICED.pop(self, None)
            UNSEEN.pop(self, None)
        # Each raise lengthens an exception's traceback, so each starts from the original one.
        return self.error.with_traceback(self._traceback)


# The errors that nobody has been given yet, each with its task. The engine does not keep them itself, or they
# would be lost with one that is dropped before exit.
UNSEEN: dict[Failure, BaseTask] = {}
NOTICED: dict[Failure, None] = {}  # those of them that made a variable miss an update: see `_recovery`


class Var:
    """Stands for something that tasks read and write. It holds no data and belongs to no engine.

    Its `name` appears in errors.
    """

    __slots__ = (
        "__weakref__",
        "_deleted",
        "_ended_by",
        "_failure",
        "_idle",
        "_is_plain",
        "_notices",
        "_parts",
        "_readers",
        "_stand_in",
        "_version",
        "_writer",
        "name",
    )

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self._version = 0
        self._writer: BaseTask | None = None  # the last write pushed, until it ends
        self._readers: dict[BaseTask, None] = {}  # the reads pushed after that write, until each ends
        self._ended_by = -1  # the number of the last write that ended
        self._failure: Failure | None = None
        self._notices: tuple[Failure, ...] = ()  # errors that made it miss an update
        self._deleted = False
        self._idle = False  # if so, it has no task and no error; a push clears it, and `are_idle` sets it
        self._is_plain = True  # see `_plain`
        self._parts: Any = None  # once it has parts or is one: see `_parts`
        self._stand_in: StandIn | None = None  # which holds some of its readers

    @property
    def version(self) -> int:
        """The number of writes that have ended, however they ended."""
        return self._version

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name,), (None, {"_version": self._version})  # a copy has none of the tasks

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        failed = "" if self._failure is None else ", failed"
        return f"<Var{name}, version {self._version}{failed}>"


Vars = tuple[Var, ...]


class StandIn(Var):
    """One variable for many that are only being read, such as a model's weights, so that a task costs less.

    It is open only while no member has a writer or an error, and none is `_idle`. Whoever is about to write a
    member, or to look at its readers, closes it first. Everything is then as if it had never been there.
    """

    __slots__ = ("is_open", "members", "wholes")

    def __init__(self, members: Vars, wholes: Vars) -> None:
        Var.__init__(self)
        self.members, self.is_open = members, False
        self.wholes = wholes  # the members, with each part's whole in its place. Readers are queued on these

    def close(self) -> None:
        """Under LOCK, hand its readers over to the members. This is safe to repeat."""
        self.is_open = False
        for task in self._readers:
            if task._state != ENDED:
                task._reads = self.members
                for var in self.wholes:
                    var._readers[task] = None
        self._readers = {}
        for var in self.wholes:
            if var._stand_in is self:
                var._stand_in = None


class HeldBack:
    """Work that only reads variables, and that the layer above does not push until it has to.

    That layer keeps the two containers, of which the engine asks only whether they are empty, and sets the
    two functions.
    """

    def __init__(self) -> None:
        self.recent: list[Any] = []
        self.by_variable: dict[Var, Any] = {}
        # Does the work that must come before these writes, or for None before a wait for all the tasks
        self.release: Callable[[Any, Vars | None, object], None]
        # Under LOCK, places any such work that another thread has asked for since
        self.place_before: Callable[[Any, Vars, object], None]


HELD_BACK = HeldBack()
# Compiled code may use idle memory without LOCK, while it has the GIL and both of these words are zero.
GATE = array.array("q", [0, 0])
IN_CALL, IN_PROFILE = range(2)


class Recovery(NamedTuple):
    """What survives when a task does not run to its end.

    Attributes:
        updates: The writes that hold valid values before the task, as opposed to its new results.
        contains: They survive whichever error skips the task, and so do the `updates` of the tasks that the
            error goes on to skip. Without this they survive only an error that another task has contained.
        rolls_back: The task's function leaves them as they were if it raises.
    """

    updates: Vars
    contains: bool = False
    rolls_back: bool = False


class _TaskDefaults:
    """What only some kinds of task change is kept on the class, where it costs the others nothing."""

    if not TYPE_CHECKING:  # a checker would not see that those kinds have the slots
        __slots__ = ()

    _overwrites: Vars = ()  # the writes whose earlier failure does not matter
    _priority: float = 0
    _recovery: Recovery | None = None
    _guest: ThreadState | None = None  # its pusher, if that is a guest: see `_blocks`
    _pinned = False  # if so, its pusher is woken to run it when its turn comes, and no queue sees it
    _check: Callable[[], None] | None = None  # under LOCK, may raise to keep it from its place
    _is_brief = False
    _passes: object = None  # work that is held back, and need not come before it
    _version_step = 1  # what it adds to the version of each variable that it writes
    _caller: BaseTask | None = None  # the task in whose function it was called
    _host: ThreadState | None = None  # the thread of the event loop that runs it


class BaseTask(_TaskDefaults):
    """A function, its place among the other tasks, and its outcome."""

    __slots__ = (
        "__weakref__",
        "_blockers",
        "_code",
        "_engine",
        "_failure",
        "_fn",
        "_followers",
        "_name",
        "_number",
        "_offset",
        "_reads",
        "_result",
        "_state",
        "_wakers",
        "_writes",
    )
    _engine: BaseEngine
    _fn: Callable[[], Any]
    _reads: Vars
    _writes: Vars
    _name: str | None
    _number: int
    _state: int
    _blockers: dict[BaseTask, None]  # what it waits for: to start, or later from its function
    _followers: list[BaseTask] | None
    _wakers: Wakers | None
    _result: Any
    _failure: Failure | None
    _code: CodeType | None  # with `_offset`, where it was pushed
    _offset: int

    @property
    def name(self) -> str:
        """The name given at push, or else the function's while the task still holds that."""
        return self._name or name_of(self._fn)

    def _declared_reads(self) -> Vars:
        reads = self._reads
        return reads[0].members if reads and type(reads[0]) is StandIn else reads

    def _outcome(self) -> Any:
        if self._failure is not None:
            raise self._failure.see()
        return self._result

    def _has_ended(self) -> bool:
        return self._state == ENDED

    def _has_turn(self) -> bool:
        return self._state >= READY

    def _describe(self) -> str:
        origin = "" if self._code is None else f", pushed at {_locate(self._code, self._offset)}"
        return f"{self.name!r}{origin}"


TaskHeap = list[tuple[float, int, BaseTask]]  # by the priority, negated, and then the task's number


class BaseEngine:
    """What tasks and threads need of their engine: its counts, and who runs a ready task."""

    def __init__(self, max_pending: int) -> None:
        self.max_pending = max_pending
        self._pending: dict[BaseTask, None] = {}
        self._calls: dict[BaseTask, None] = {}  # the blocking calls running on threads that are not workers
        self._wakers: Wakers | None = None  # of those who wait for room
        self._completed = self._failed = 0
        self._closed = False
        self._guests: set[ThreadState] = set()  # see `_blocks`

    def _closed_error(self) -> RuntimeError:
        return RuntimeError(f"this {type(self).__name__} is closed; was it used after its `with` block?")

    # What each kind of engine decides

    def _enqueue(self, task: BaseTask) -> None:
        """Under LOCK, mark a task ready and see that some thread will run it. Must be safe to repeat."""
        raise NotImplementedError("use NaiveEngine or ThreadedEngine")

    def _withdraw(self, task: BaseTask) -> None:
        """Under LOCK, free the worker that is coming for a task, to help the thread that has claimed it."""

    def _make_way(self) -> None:
        """Give workers that are waiting for the GIL a chance to take it."""

    def _may_run_on(self, thread: ThreadState) -> bool:
        """Return whether a thread that is waiting for one of this engine's tasks may run it itself."""
        return True

    def _invite(self, fn: Action, count: int) -> int:
        """Ask up to `count` workers that have no task to call `fn()` once each. Return how many."""
        return 0

    def _replaced(self) -> AbstractContextManager[None]:
        """Return a block in which another thread takes the calling worker's place."""
        return nullcontext()

    def _stop_workers(self) -> None:
        """End the threads of an engine that has closed."""

    def _forget_workers(self) -> None:
        """Start afresh in a forked child, where the other threads do not exist."""


class ThreadState:
    """One thread's part in the engines. Only that thread changes it."""

    __slots__ = ("borrowed", "deferred", "depth", "engines", "pool", "scopes", "task")

    def __init__(self) -> None:
        self.task: BaseTask | None = None  # the innermost task running here
        self.depth = 0  # waits in progress that are running other tasks on this stack
        self.pool: BaseEngine | None = None  # the engine whose worker this is
        self.deferred: TaskHeap = []  # the naive tasks that this thread readied
        self.engines: list[BaseEngine] = []  # the `with engine:` blocks open here
        self.borrowed: list[BaseEngine] = []  # those of other threads' blocks that it has been a guest of
        self.scopes = 0  # the trio scopes open here


class Span(NamedTuple):
    """A stretch of one thread's time, in nanoseconds of `time.perf_counter_ns()`."""

    name: str
    start_ns: int
    end_ns: int
    thread_id: int
    category: str  # "task", "step" (inside a task) or "coroutine"
    op: str
    task: int  # its number, if the span is a whole task or coroutine, and otherwise -1


class Recorder:
    """Collects one profile's spans. `Recorder.active` is that of the open profile, or None."""

    active: ClassVar[Recorder | None] = None

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.thread_names: dict[int, str] = {}
        self.waits: dict[int, dict[int, str]] = {}  # by task, the numbers and names of those that it followed

    def record(
        self, name: str, start_ns: int, end_ns: int, thread: int, category: str = "step", op: str = "",
        task: int = -1,
    ) -> None:  # fmt: skip
        """Add a span for the thread with that `threading.get_ident()`. Safe from any thread."""
        if thread not in self.thread_names:
            names = {each.ident: each.name for each in threading.enumerate()}
            self.thread_names[thread] = names.get(thread, f"thread {thread}")
        self.spans.append(Span(name, int(start_ns), int(end_ns), int(thread), category, op or name, task))


def nothing() -> None:
    """Take the place of a function that has run or never will."""


def name_of(fn: object) -> str:
    """Return a name for a task that was given none."""
    while isinstance(fn, partial):
        fn = fn.func
    return "task" if fn is nothing else str(getattr(fn, "__name__", type(fn).__name__))


def _locate(code: CodeType, offset: int) -> str:
    """Format the place of a bytecode offset. A push keeps only these two, since finding the line is slow."""
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(lines, None) or code.co_firstlineno} in {code.co_name}"
