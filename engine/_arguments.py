"""Checks of what callers pass to an engine."""

from inspect import CO_COROUTINE
from numbers import Integral, Real
from types import FunctionType


def check_task(fn: object, priority: object, name: object, coroutine: bool = False) -> None:
    """Refuse, at the push, arguments that could only fail later on another thread."""
    if type(fn) is FunctionType:
        if fn.__code__.co_flags & CO_COROUTINE and not coroutine:
            raise TypeError(f"{fn.__name__} is an async function; push it in a treadle.aio.open_scope()")
    elif not callable(fn):
        raise TypeError(f"a task must be a function, got {type(fn).__name__}; pass `f`, not `f()`")
    if type(priority) is not int and (not isinstance(priority, Real) or priority != priority):
        raise TypeError(f"priority must be a number, got {priority!r}")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string or None, got {type(name).__name__}")


def positive(argument: str, value: object) -> int:
    """Return `value` if it is a whole number of at least 1."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{argument} must be a whole number, got {value!r}")
    if value < 1:
        raise ValueError(f"{argument} must be at least 1, got {value}")
    return int(value)
