"""Build graphs: `Variable`, `Group`, and every op as a function that adds a node."""

from typing import Any as _Any

import numpy as _np

from treadle.graph import apply as _apply
from treadle.graph import apply_like as _apply_like
from treadle.graph import as_dtype as _as_dtype
from treadle.graph import constant as _constant
from treadle.ops import functions as _functions
from treadle.ops.functions import *  # noqa: F403
from treadle.ops.user import offer_user_ops as _offer_user_ops

from . import _indexing, _sizes
from ._control import cond as cond
from ._control import scan as scan
from ._control import while_loop as while_loop
from ._symbol import Group as Group
from ._symbol import Symbol as Symbol
from ._symbol import Variable as Variable


def constant(data: _Any, dtype: _Any = None) -> Symbol:
    """Return a symbol that holds a copy of `data`."""
    return Symbol([_constant(_np.array(data, dtype))])


def full(shape: _Any, fill_value: _Any, dtype: _Any = "float32") -> Symbol:
    """Return a symbol of one value in every place."""
    if isinstance(fill_value, _sizes.OpenSize):
        return _functions.broadcast_to(_functions.astype(fill_value, dtype), shape)  # type: ignore[return-value]
    return _functions.broadcast_to(constant(fill_value, _as_dtype(dtype)), shape)


def zeros(shape: _Any, dtype: _Any = "float32") -> Symbol:
    """Return a symbol of zeros."""
    return full(shape, 0, dtype)


def ones(shape: _Any, dtype: _Any = "float32") -> Symbol:
    """Return a symbol of ones."""
    return full(shape, 1, dtype)


def getitem(x: _Any, index: _Any, *, name: str | None = None) -> Symbol:  # type: ignore[no-redef]
    """Return `x[index]`, for integers, scalar symbols, slices, None and `...`, an integer array or a mask."""
    return _indexing.indexed(x, index, name)


def arange(
    start: _Any, stop: _Any = None, step: _Any = 1, dtype: _Any = None, *, name: str | None = None
) -> Symbol:
    """As `numpy.arange`, for numbers or scalar symbols. It gives int64, or float32 if any is a float."""
    limits = dict(
        zip(("start", "stop", "step"), (0, start, step) if stop is None else (start, stop, step), strict=True)
    )
    if dtype is None:
        kinds = [getattr(x, "dtype", type(x)) for x in limits.values()]
        dtype = "float32" if "f" in [_np.dtype(k).kind for k in kinds if k is not None] else "int64"
    return _apply("progression", constant(0), **limits, dtype=_as_dtype(dtype).name, name=name)


def _source(op: str, name: str | None, dtype: _Any, **attrs: _Any) -> Symbol:
    """Add a node that has no operand to say that it belongs to a graph."""
    return _apply_like(constant(0), op, name, **attrs, dtype=_np.dtype(dtype).name)


def uniform(  # type: ignore[no-redef]
    low: _Any = 0.0, high: _Any = 1.0, size: _Any = None, dtype: _Any = "float32", *, name: str | None = None
) -> Symbol:
    """Draw numbers evenly from `low` up to, but not including, `high`. Each run draws afresh."""
    return _source("uniform", name, dtype, low=low, high=high, size=size)


def normal(  # type: ignore[no-redef]
    loc: _Any = 0.0, scale: _Any = 1.0, size: _Any = None, dtype: _Any = "float32", *, name: str | None = None
) -> Symbol:
    """Draw normal numbers of mean `loc` and standard deviation `scale`. Each run draws afresh."""
    return _source("normal", name, dtype, loc=loc, scale=scale, size=size)


_offer_user_ops(globals())
