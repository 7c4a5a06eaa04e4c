"""Keeping dtypes known while a reader builds a graph: its translations rely on every one."""

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, TensorType, value_of


def typed(x: Expression, dtype: DTypeLike) -> Expression:
    """State the dtype of a new node's result, where its op would only tell at bind."""
    if x.dtype is None:
        value_of(x).type = TensorType(np.dtype(dtype), x.shape)
    return x


def cast(x: Expression, dtype: DTypeLike) -> Expression:
    """Return `x` in `dtype`, adding no node if it has that already."""
    known = x.dtype is not None and x.dtype == dtype
    return x if known else typed(x.astype(dtype), dtype)


def widened(x: Expression) -> Expression:
    """Return `x` in float32 if it is float16."""
    return cast(x, np.float32) if x.dtype == np.float16 else x
