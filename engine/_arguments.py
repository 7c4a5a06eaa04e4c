"""Checks of what callers pass to an engine."""

from collections.abc import Iterable
from inspect import CO_COROUTINE
from numbers import Integral, Real
from types import FunctionType
from typing import Any

from ._records import Var, Vars

Items = Iterable[object]  # variables, or arrays that stand for theirs

_SEQUENCES = (tuple, list)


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


def as_var(item: object) -> Var:
    """Return `item` if it is a variable, or else the variable that it stands for: an array's `_var`."""
    var = item if type(item) is Var else getattr(item, "_var", item)
    if not isinstance(var, Var):
        raise TypeError(
            f"expected a variable from new_var() or an NDArray, got {type(item).__name__}"
            + ("; wrap a NumPy array with treadle.asarray" if hasattr(item, "__array_interface__") else "")
        )
    return var


def _variables(items: Items, argument: str) -> Vars:
    # An array is iterable too, but its rows are not what the caller meant.
    if type(items) not in _SEQUENCES and (hasattr(items, "_var") or not isinstance(items, Iterable)):
        raise TypeError(f"{argument} must be a list of variables or arrays, got {type(items).__name__}")
    found = tuple(map(as_var, items))
    for var in found:
        if var._deleted:
            raise ValueError(f"{argument} lists {var!r}, which has been deleted")
    return found


def accesses(reads: Items, writes: Items) -> tuple[Vars, Vars]:
    """Check a task's lists and return them as variables. Repeats can stay: the graph counts each once."""
    if type(reads) in _SEQUENCES and type(writes) in _SEQUENCES:
        read: Any = tuple(reads)
        written: Any = tuple(writes)
        for item in read + written:
            if type(item) is not Var or item._deleted:
                break
        else:
            return read, written
    return _variables(reads, "reads"), _variables(writes, "writes")
