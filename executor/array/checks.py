"""Checking NumPy arrays on their way in."""

import contextlib

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treadle.graph import as_dtype, as_shape
from treadle.graph.types import DTYPES, MAX_RANK

ARRAY_DTYPES = frozenset([*DTYPES, np.dtype("complex64"), np.dtype("complex128")])


def is_real(dtype: DTypeLike) -> bool:
    """Return whether a dtype is not complex."""
    return np.dtype(dtype).kind != "c"


def is_supported(array: np.ndarray | np.generic) -> bool:
    """Return whether an NDArray can hold this memory as it is."""
    return array.dtype in ARRAY_DTYPES and array.ndim <= MAX_RANK


def _array_dtype(dtype: DTypeLike) -> np.dtype:
    """As `as_dtype`, which is for graphs and kernels, with the complex dtypes too."""
    given = np.dtype(dtype)
    return given.newbyteorder("=") if given.kind == "c" and given.itemsize <= 16 else as_dtype(given)


def checked(data: ArrayLike, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
    """Return `data` as an array of a dtype and rank that Treadle supports.

    The narrow types of ml_dtypes, such as bfloat16 and int4, are widened exactly.
    """
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("expected a plain array, got a masked one: fill or drop the masked entries first")
    if not hasattr(data, "_var") and hasattr(data, "__cuda_array_interface__"):
        raise TypeError("expected an array on the host, got one on the GPU: pass those to a run")
    array = np.asarray(data) if dtype is None else np.asarray(data, _array_dtype(dtype))
    as_shape(array.shape)
    if array.dtype.type.__module__ == "ml_dtypes":
        holders = (wide for wide in (np.uint8, np.int8, np.float32) if np.can_cast(array.dtype, wide))
        array = array.astype(next(holders, array.dtype))
    return np.array(array, _array_dtype(array.dtype), copy=copy)


def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `array` in `dtype`. Floats may be rounded, but nothing else may be lost."""
    if array.dtype == dtype:
        return array
    integers = array.dtype.kind in "iu" and dtype.kind in "iu"
    if not integers and not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"expected {dtype}, got {array.dtype}")
    with contextlib.suppress(FloatingPointError), np.errstate(over="raise"):
        if not (integers and array.size) or _fit(array, np.iinfo(dtype)):
            return array.astype(dtype)
    raise TypeError(f"expected {dtype}, got {array.dtype} with values that do not fit it")


def _fit(integers: np.ndarray, limits: np.iinfo) -> bool:
    return limits.min <= int(integers.min()) and int(integers.max()) <= limits.max


def snapshot(array: np.ndarray) -> np.ndarray:
    """Return a copy in which broadcast axes stay broadcast."""
    if 0 not in array.strides:
        return array.copy(order="K")
    distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    return np.broadcast_to(distinct.copy(order="K"), array.shape)
