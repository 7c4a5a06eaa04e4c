"""Uniform and normal random numbers."""

import math

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Shape, Tensor, apply, as_dtype, as_shape, define
from treadle.kernels import Kernel
from treadle.kernels.arguments.random import Fill
from treadle.lowering import Lowering, View
from treadle.lowering.layout import ceil_div

from ..shapes import Sizes

__all__ = ["normal", "uniform"]

_TILE = 2**14  # elements


def _fill(lowering: Lowering, out: View, distribution: str, **numbers: float) -> View:
    is_slow = distribution == "normal" and out.dtype == np.float64
    if out.size:
        key, stream = lowering.random_key()
        lowering.step(
            Kernel("philox", "fill", distribution, out.dtype.name),
            Fill(key=key, stream=stream, out=out, size=out.size, tile_size=_TILE, **numbers),
            [out],
            tiles=ceil_div(out.size, _TILE),
            cost=50 + out.size * (4 if is_slow else 0.7),
        )
    return out


def fill_uniform(lowering: Lowering, out: View, low: float = 0.0, high: float = 1.0) -> View:
    """Emit the step that fills a dense view with numbers from `low` up to, but not including, `high`."""
    kind = out.dtype.type
    with np.errstate(all="ignore"):
        lowest = kind(low) if float(kind(low)) >= low else np.nextafter(kind(low), kind(np.inf))
        highest = kind(high) if float(kind(high)) < high else np.nextafter(kind(high), kind(-np.inf))
    if lowest > highest:  # the dtype has no number in the interval
        lowest = highest = kind(low)
    width = float(high) - float(low)
    return _fill(lowering, out, "uniform", offset=low, factor=width, lowest=lowest, highest=highest)


def _float_dtype(dtype: str, **attrs: object) -> np.dtype:
    if np.dtype(dtype).kind != "f" or np.dtype(dtype).itemsize > 8:
        raise ValueError(f"expected a dtype of float16, float32 or float64, got {np.dtype(dtype)}")
    return as_dtype(dtype)


def _sample_shape(size: Sizes | None, dtype: str, **numbers: object) -> Shape:
    largest = float(np.finfo(_float_dtype(dtype)).max)
    for what, number in numbers.items():
        if not isinstance(number, int | float) or not abs(number) <= largest:
            raise ValueError(f"expected {what} to be one number that is finite in {dtype}, got {number!r}")
    shape = () if size is None else as_shape(size)
    if None in shape:
        raise ValueError(f"expected a size of integers, got {size}")
    return shape


def _uniform_shape(low: float, high: float, size: Sizes | None, dtype: str) -> Shape:
    shape = _sample_shape(size, dtype, low=low, high=high)
    if not 0 <= float(high) - float(low) < math.inf:
        raise ValueError(f"expected high - low to be finite and not negative, got low={low} and high={high}")
    return shape


def _normal_shape(loc: float, scale: float, size: Sizes | None, dtype: str) -> Shape:
    shape = _sample_shape(size, dtype, loc=loc, scale=scale)
    if scale < 0:
        raise ValueError(f"expected a scale that is not negative, got {scale}")
    return shape


@define(
    shape=_uniform_shape,
    dtype=_float_dtype,
    lower=lambda lowering, low, high, **attrs: fill_uniform(lowering, lowering.output(), low, high),
    pure=False,
)
def uniform(
    low: float = 0.0,
    high: float = 1.0,
    size: Sizes | None = None,
    dtype: DTypeLike = "float32",
    *,
    name: str | None = None,
) -> Tensor:
    """Draw numbers evenly from `low` up to, but not including, `high`. Each run draws afresh."""
    return apply("uniform", low=low, high=high, size=size, dtype=np.dtype(dtype).name, name=name)


def _lower_normal(lowering: Lowering, loc: float, scale: float, **_: object) -> View:
    return _fill(lowering, lowering.output(), "normal", offset=loc, factor=scale, lowest=0, highest=0)


@define(shape=_normal_shape, dtype=_float_dtype, lower=_lower_normal, pure=False)
def normal(
    loc: float = 0.0,
    scale: float = 1.0,
    size: Sizes | None = None,
    dtype: DTypeLike = "float32",
    *,
    name: str | None = None,
) -> Tensor:
    """Draw normal numbers of mean `loc` and standard deviation `scale`. Each run draws afresh."""
    return apply("normal", loc=loc, scale=scale, size=size, dtype=np.dtype(dtype).name, name=name)
