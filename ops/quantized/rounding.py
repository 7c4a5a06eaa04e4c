"""Rounding floats to small integers with a zero point, in the few instructions that it needs."""

import numpy as np

from treadle.graph import Shape, T, apply
from treadle.graph.checks import broadcast, expect_among

from ..elementwise import elementwise

SMALL_INTEGERS = ("uint8", "int8", "uint16", "int16")

_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in the low bits


def _limits(dtype: str) -> tuple[float, float]:
    expect_among("the dtype", dtype, SMALL_INTEGERS)
    return float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)


def _shape(x: Shape, zero: Shape, dtype: str) -> Shape:
    return broadcast(x, zero)


def _dtype(x: np.dtype, zero: np.dtype, dtype: str) -> str:
    _limits(dtype)
    if x != np.float32 or zero != dtype:
        raise TypeError(f"expected float32 and a zero point of {dtype}, got {x} and {zero}")
    return dtype


def _reference(x: np.ndarray, zero: np.ndarray, dtype: str) -> np.ndarray:
    low, high = _limits(dtype)
    return np.minimum(np.fmax(np.rint(x) + zero, low), high).astype(dtype)


def _scalar(computed: np.dtype, dtype: str) -> str:
    low, high = _limits(dtype)
    return f"(at_most(where(a > {low} - b, a, {low} - b), {high} - b) + {_ROUNDER} + b).view('int32')"


@elementwise(_reference, _scalar, lambda *_: [np.dtype(np.float32)] * 2, _dtype, shape=_shape)
def round_saturating(x: T, zero: T, dtype: str) -> T:
    """Return `rint(x) + zero` in the zero point's `dtype`, or the end of its range. NaN gives the lowest."""
    return apply("round_saturating", x, zero, dtype=dtype)
