"""Rounding floats to small integers with a zero point, and choosing the scale for that from their range."""

import numpy as np

from treadle.graph import Shape, T, apply, define
from treadle.graph.checks import broadcast, expect_among
from treadle.graph.sizes import larger
from treadle.kernels import CORES, Kernel
from treadle.kernels.arguments.byte_products import Extremes, Spread
from treadle.lowering import Lowering, View
from treadle.lowering.layout import ceil_div

from ..elementwise import elementwise

SMALL_INTEGERS = ("uint8", "int8", "uint16", "int16")

_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in the low bits
_TILES, _LEAST_TILE = 2 * CORES, 2**14  # that share the search for a range, and the elements of one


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


def _range_dtypes(x: np.dtype) -> tuple[type, type]:
    if x != np.float32:
        raise TypeError(f"expected float32, got {x}")
    return np.float32, np.uint8


def _range_reference(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray(1 if high == low else (high - low) / 255, np.float32)
    return scale, _reference(-low / scale, np.zeros((), np.uint8), "uint8")


def _lower_range(lowering: Lowering, x: View) -> list[View] | None:
    if not x.size:
        return None
    x, parts = lowering.dense(x, x.order), lowering.empty((_TILES, 2), np.float32)
    tile_count = larger(_LEAST_TILE, ceil_div(x.size, _TILES))
    tiles, args = ceil_div(x.size, tile_count), Extremes(x=x, y=parts, count=x.size, tile_count=tile_count)
    lowering.step(
        Kernel("quantized.dynamic_range", "extremes"), args, [parts], tiles=tiles, cost=0.1 * x.size
    )
    scale, zero = results = [lowering.output(0), lowering.output(1)]
    joined = Spread(x=parts, count=2 * tiles, scale=scale, zero=zero)
    lowering.step(Kernel("quantized.dynamic_range", "spread"), joined, results, cost=20)
    return results


@define(
    shape=lambda x: ((), ()),
    dtype=_range_dtypes,
    reference=_range_reference,
    lower=_lower_range,
    outputs=lambda: 2,
)
def uint8_range(x: T) -> tuple[T, T]:
    """Return the scale and the zero point that spread 0 and the range of `x` over uint8."""
    return apply("uint8_range", x)
