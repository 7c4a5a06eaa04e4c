"""What all engines share: the one lock, a task's states, and what each thread is doing."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._engine import Engine
    from ._profile import Profile
    from ._task import Task
    from ._threaded import ThreadedEngine
    from ._var import Var

# Guards every variable, task and queue. There is one for the process, as variables belong to no engine.
# It is an RLock because that knows its owner: see `Engine._admit` for who may find itself inside it.
LOCK: Any = threading.RLock()

# A task only moves forward through these.
NEW, WAITING, READY, RUNNING, ENDED = range(5)


class ThreadState:
    """One thread's part in the engines. Only that thread changes it."""

    __slots__ = ("borrowed", "deferred", "depth", "engines", "pool", "scopes", "task")

    def __init__(self) -> None:
        self.task: Task | None = None  # the innermost task running here
        self.depth = 0  # waits in progress that are running other tasks on this stack
        self.pool: ThreadedEngine | None = None  # the engine whose worker this is
        self.deferred: list[tuple[float, int, Task]] = []  # a heap of naive tasks that this thread readied
        self.engines: list[Engine] = []  # the `with engine:` blocks open here
        self.borrowed: list[Engine] = []  # those of other threads' blocks that it has been a guest of
        self.scopes = 0  # the trio scopes open here


class _OnFirstUse:
    # Not an __init__: a finalizer can break in on that, and would find no state.
    def __get__(self, local: object, owner: object) -> ThreadState:
        return vars(local).setdefault("me", ThreadState())


class _Local(threading.local):
    me = _OnFirstUse()


LOCAL = _Local()

recording: Profile | None = None

# Coroutine tasks share a thread, so they are told apart by context.
COROUTINE: ContextVar[Task | None] = ContextVar("treadle_task", default=None)


def current_task() -> Task | None:
    """Return the task whose code is running: this thread's, or else the enclosing scope coroutine."""
    task = LOCAL.me.task or COROUTINE.get()
    return task if task is not None and task._state == RUNNING else None


def is_free(me: ThreadState) -> bool:
    """Return whether no task depends on this thread: it is no worker, is in no task and has no scope."""
    return me.task is None and me.pool is None and not me.scopes and current_task() is None


def is_inner() -> bool:
    """Return whether this thread is running a task as part of another, whose variables it then holds too."""
    task = LOCAL.me.task
    return task is not None and task._caller is not None


def held() -> dict[Var, str]:
    """Return `holds` for every variable that the running task declared."""
    found: dict[Var, str] = {}
    task = current_task()
    while task is not None:
        found = dict.fromkeys(task._reads, "read") | dict.fromkeys(task._writes, "write") | found
        task = task._caller
    return found


def holds(var: Var) -> str | None:
    """Return "write" or "read" if the running task declared `var` so, otherwise None."""
    task = current_task()
    while task is not None:
        if var in task._writes:
            return "write"
        if var in task._reads:
            return "read"
        task = task._caller
    return None
