"""What both readers build expressions with. They keep every dtype known, since translations rely on that."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treadle.graph import Expression, TensorType, value_of
from treadle.graph import constant as constant_value
from treadle.ops import functions as f

Slot = Expression | None  # an input or output of a node, which the file may leave out
Unary = Callable[[Expression], Expression]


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


def constant(data: ArrayLike, dtype: DTypeLike | None = None) -> Expression:
    """Return a constant. Numbers that do not fit `dtype` become whatever C makes of them."""
    array = np.asarray(data)
    with np.errstate(all="ignore"):
        return Expression([constant_value(array if dtype is None else array.astype(dtype))])


def scalar_of(x: Expression) -> float | None:
    """Return the number that `x` holds if it is a constant scalar, and otherwise None."""
    return value_of(x).data.item() if value_of(x).data is not None and x.shape == () else None


def elu(x: Expression, alpha: float) -> Expression:
    """Return `x` where it is positive, and otherwise `alpha * (exp(x) - 1)`."""
    # An exponential that overflowed on the side not taken would still make the gradient NaN.
    return f.where(x > 0, x, f.expm1(f.where(x > 0, 0, x)) * alpha)
