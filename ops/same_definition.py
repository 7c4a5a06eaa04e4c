"""Whether two definitions are the same, as those from two runs of one notebook cell are."""

import functools
from collections.abc import Sequence
from types import CellType, CodeType, FunctionType

import numpy as np


def _parts(item: object) -> Sequence[object] | None:
    """Return what decides an item's behaviour, or None if only the item itself is sure to behave so."""
    if isinstance(item, FunctionType):
        return item.__code__, id(item.__globals__), item.__defaults__, item.__kwdefaults__, item.__closure__
    if isinstance(item, CodeType):  # without the file and the lines
        return item.co_code, item.co_consts, item.co_names, item.co_varnames, item.co_exceptiontable
    if isinstance(item, CellType):
        return () if item == CellType() else (item.cell_contents,)
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if hasattr(item, "py_func"):  # compiled by numba
        return item.py_func, getattr(item, "targetoptions", None)
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.str, item.shape, item.tobytes()
    if isinstance(item, dict):
        return tuple(item.items())
    return item if isinstance(item, tuple | list) else None


def same_definition(first: object, second: object) -> bool:
    """Whether two functions, or options of an op, have equal code and hold equal values."""
    pending, seen = [(first, second)], {}
    while pending:
        a, b = pair = pending.pop()
        if a is b or (id(a), id(b)) in seen:  # a function may refer to itself
            continue
        seen[id(a), id(b)] = pair  # which keeps both alive, and so their ids unique
        if type(a) is not type(b):
            return False
        if isinstance(a, int | float | complex | str | bytes | range | slice | frozenset | np.dtype):
            if repr(a) != repr(b):  # unlike ==, this tells 0.0 from -0.0
                return False
        elif (parts := _parts(a)) is None or len(parts) != len(others := _parts(b) or ()):
            return False
        else:
            pending += zip(parts, others, strict=True)
    return True
