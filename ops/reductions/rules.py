"""The shape rules, dtype rules and NumPy references that several reductions share.

References compute in float64 and never warn.
"""

import math

import numpy as np

from treadle.graph import Axes, Shape, as_dtype
from treadle.graph.checks import some_axes


def reduced_shape(x: Shape, axis: Axes, keepdims: bool, **_: object) -> Shape:
    """The shape rule of a reduction that has a result for no elements."""
    axes = some_axes(axis, len(x))
    return tuple(1 if i in axes else size for i, size in enumerate(x) if keepdims or i not in axes)


def total_dtype(x: np.dtype, dtype: str | None, **_: object) -> np.dtype:
    """The dtype rule of sums and products: integers widen to 64 bits."""
    if dtype is not None:
        return as_dtype(dtype)
    return np.dtype({"b": "int64", "i": "int64", "u": "uint64"}.get(x.kind, x))


def real_dtype(x: np.dtype, dtype: str | None = None, **_: object) -> np.dtype:
    """The dtype rule of ops whose results are floats: integers give float64."""
    if dtype is None:
        return x if x.kind == "f" else np.dtype("float64")
    if as_dtype(dtype).kind != "f":
        raise TypeError(f"expected float16, float32 or float64 for dtype, got {as_dtype(dtype)}")
    return as_dtype(dtype)


def count(shape: Shape, axis: Axes) -> int:
    """Return how many elements go into each result."""
    return math.prod(shape[i] for i in some_axes(axis, len(shape)))


def accumulator_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which a total of this dtype is accumulated."""
    return np.dtype("float64") if dtype.kind == "f" else dtype


def wide_mean(x: np.ndarray, axis: Axes, keepdims: bool = True) -> np.ndarray:
    """Return the mean in float64. Unlike NumPy's, it does not warn when there are no elements."""
    total = np.sum(x.astype(np.float64, copy=False), axis, keepdims=keepdims)
    return np.asarray(total / np.float64(count(x.shape, axis)))


def deviations(x: np.ndarray, axis: Axes) -> np.ndarray:
    """Return `x` less its mean, in float64. A second pass removes the first mean's rounding error."""
    wide = x.astype(np.float64)
    centred = wide - wide_mean(wide, axis)
    return centred - wide_mean(centred, axis)
