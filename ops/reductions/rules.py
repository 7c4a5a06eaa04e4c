"""Type rules and NumPy references of the reductions. References compute in float64 and never warn."""

import math
import numbers
from typing import Any

import numpy as np

from treadle.graph import Shape, as_dtype
from treadle.graph.checks import some_axes

_MATRIX_ORDERS = (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def reduced_shape(x: Shape, axis: Any, keepdims: bool, **attrs: Any) -> Shape:
    """The shape rule of a reduction that has a result for no elements."""
    axes = some_axes(axis, len(x))
    return tuple(1 if i in axes else size for i, size in enumerate(x) if keepdims or i not in axes)


def extreme_shape(x: Shape, axis: Any, keepdims: bool) -> Shape:
    """The shape rule of a reduction that picks one of the elements."""
    if any(x[i] == 0 for i in some_axes(axis, len(x))):
        raise ValueError(f"expected at least one element to choose from along axis {axis}, got shape {x}")
    return reduced_shape(x, axis, keepdims)


def position_shape(x: Shape, axis: Any, keepdims: bool) -> Shape:
    """The shape rule of argmin and argmax."""
    if isinstance(axis, tuple):
        raise TypeError(f"expected one axis or None, got {axis}")
    return extreme_shape(x, axis, keepdims)


def spread_shape(x: Shape, axis: Any, keepdims: bool, correction: Any, **attrs: Any) -> Shape:
    """The shape rule of var and std."""
    if not isinstance(correction, numbers.Real):
        raise TypeError(f"expected a number for correction, got {correction!r}")
    return reduced_shape(x, axis, keepdims)


def is_matrix_norm(rank: int, ord: Any, axis: Any) -> bool:
    """Whether `ord` names a matrix norm here, as it does in NumPy over two axes."""
    return ord is not None and len(some_axes(axis, rank)) == 2


def norm_shape(x: Shape, ord: Any, axis: Any, keepdims: bool) -> Shape:
    """The shape rule of norm."""
    if is_matrix_norm(len(x), ord, axis):
        if ord not in _MATRIX_ORDERS:
            raise ValueError(f"expected ord over two axes to be one of {_MATRIX_ORDERS}, got {ord!r}")
    elif ord is not None and (not isinstance(ord, numbers.Real) or ord != ord):
        raise ValueError(f"expected a number or None for the ord of a vector norm, got {ord!r}")
    picks = ord == -math.inf or (is_matrix_norm(len(x), ord, axis) and ord in (-1, -2))
    return (extreme_shape if picks else reduced_shape)(x, axis, keepdims)


def total_dtype(x: np.dtype, dtype: Any, **attrs: Any) -> np.dtype:
    """The dtype rule of sums and products: integers widen to 64 bits."""
    if dtype is not None:
        return as_dtype(dtype)
    return np.dtype({"b": "int64", "i": "int64", "u": "uint64"}.get(x.kind, x))


def real_dtype(x: np.dtype, dtype: Any = None, **attrs: Any) -> np.dtype:
    """The dtype rule of means and their like: integers give float64."""
    if dtype is None:
        return x if x.kind == "f" else np.dtype("float64")
    if as_dtype(dtype).kind != "f":
        raise TypeError(f"expected float16, float32 or float64 for dtype, got {as_dtype(dtype)}")
    return as_dtype(dtype)


def mean_dtype(x: np.dtype, dtype: Any, **attrs: Any) -> np.dtype:
    """The dtype rule of mean."""
    return real_dtype(x) if dtype is None else as_dtype(dtype)


def count(shape: Shape, axis: Any) -> int:
    """Return how many elements go into each result."""
    return math.prod(shape[i] for i in some_axes(axis, len(shape)))


def widest(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which a total of this dtype is carried."""
    return np.dtype("float64") if dtype.kind == "f" else dtype


def total(ufunc: np.ufunc, x: np.ndarray, axis: Any, dtype: Any, keepdims: bool) -> np.ndarray:
    """The reference of sum and prod."""
    result = total_dtype(x.dtype, dtype)
    return ufunc.reduce(x.astype(result, copy=False), axis, widest(result), keepdims=keepdims)


def mean(x: np.ndarray, axis: Any, dtype: Any, keepdims: bool) -> np.ndarray:
    """The reference of mean."""
    result = mean_dtype(x.dtype, dtype)
    return (total(np.add, x, axis, result, keepdims) / np.float64(count(x.shape, axis))).astype(result)


def var(x: np.ndarray, axis: Any, correction: float, keepdims: bool, dtype: Any = None) -> np.ndarray:
    """The reference of var."""
    wide = x.astype(np.float64)
    deviations = wide - mean(wide, axis, None, True)
    deviations -= mean(deviations, axis, None, True)
    freedom = np.float64(max(count(x.shape, axis) - correction, 0))
    return np.sum(deviations**2, axis, keepdims=keepdims) / freedom


def norm(x: np.ndarray, ord: Any, axis: Any, keepdims: bool) -> np.ndarray:
    """The reference of norm."""
    axes = some_axes(axis, x.ndim)
    if is_matrix_norm(x.ndim, ord, axis):
        return np.linalg.norm(x.astype(np.float64), ord, axes, keepdims)  # type: ignore[arg-type]
    order = 2 if ord is None else ord
    return np.linalg.vector_norm(x.astype(np.float64), axis=axes, keepdims=keepdims, ord=order)


def shifted(x: np.ndarray, axis: Any) -> np.ndarray:
    """Return float64 values whose largest along `axis` is 0."""
    wide = x.astype(np.float64)
    return wide - np.max(wide, axis, keepdims=True, initial=-np.inf)


def logsumexp(x: np.ndarray, axis: Any, keepdims: bool) -> np.ndarray:
    """The reference of logsumexp."""
    wide = x.astype(np.float64)
    peak = np.max(wide, axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    result = np.log(np.sum(np.exp(wide - peak), axis, keepdims=True)) + peak
    return result.reshape(reduced_shape(x.shape, axis, keepdims))
