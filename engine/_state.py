"""Which task is running on this thread, and which variables it holds."""

import threading
from collections.abc import Callable
from contextvars import ContextVar

from ._parts import overlap
from ._records import RUNNING, BaseTask, ThreadState, Var


class _OnFirstUse:
    # Not an __init__: a finalizer can break in on that, and would find no state.
    def __get__(self, local: object, owner: object) -> ThreadState:
        return vars(local).setdefault("me", ThreadState())


class _Local(threading.local):
    me = _OnFirstUse()


LOCAL = _Local()
INTERRUPTS = [0]  # how often Ctrl-C has ended a wait, a block or the program

# Coroutine tasks share a thread, so they are told apart by context.
COROUTINE: ContextVar[BaseTask | None] = ContextVar("treadle_task", default=None)


def current_task() -> BaseTask | None:
    """Return the task whose code is running: this thread's, or else the enclosing scope coroutine."""
    task = LOCAL.me.task or COROUTINE.get()
    return task if task is not None and task._state == RUNNING else None


def is_free(me: ThreadState) -> bool:
    """Return whether no task depends on this thread: it is no worker, is in no task and has no scope."""
    return me.task is None and me.pool is None and not me.scopes and current_task() is None


def holdings() -> Callable[[Var], str | None]:
    """Return `holds` as it is now, in a form that is quick for many variables."""
    found: dict[Var, str] = {}
    task = current_task()
    while task is not None:
        found = dict.fromkeys(task._declared_reads(), "read") | dict.fromkeys(task._writes, "write") | found
        task = task._caller
    return lambda var: found.get(var) if var._parts is None else holds(var)


def holds(var: Var) -> str | None:
    """Return "write" or "read" if the running task declared `var` so, or one that overlaps it."""
    task = current_task()
    while task is not None:
        for mode, declared in ("write", task._writes), ("read", task._declared_reads()):
            if var in declared or (var._parts is not None and any(overlap(var, each) for each in declared)):
                return mode
        task = task._caller
    return None
