"""Build graphs: `Variable`, `Group`, and every op as a function that adds a node."""

from typing import Any as _Any

import numpy as _np

from treadle.graph import as_dtype as _as_dtype
from treadle.ops import functions as _functions
from treadle.ops import registered as _registered
from treadle.ops.functions import *  # noqa: F403

from ._symbol import Group, Symbol, Variable  # noqa: F401


def constant(data: _Any, dtype: _Any = None) -> Symbol:
    """Return a symbol that holds a copy of `data`."""
    return Symbol._constant(_np.array(data, dtype))


def full(shape: _Any, fill_value: _Any, dtype: _Any = "float32") -> Symbol:
    """Return a symbol of one value in every place."""
    return _functions.broadcast_to(constant(fill_value, _as_dtype(dtype)), shape)


def zeros(shape: _Any, dtype: _Any = "float32") -> Symbol:
    """Return a symbol of zeros."""
    return full(shape, 0, dtype)


def ones(shape: _Any, dtype: _Any = "float32") -> Symbol:
    """Return a symbol of ones."""
    return full(shape, 1, dtype)


def __getattr__(name: str) -> _Any:
    if name not in _registered:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _registered[name]
