"""Activation functions."""

import math

import numpy as np

from treadle.graph import Plain, Shape, T, apply
from treadle.graph.checks import broadcast, expect_shape, one_axis

from ..elementwise import (
    absolute,
    common_dtypes,
    elementwise,
    erf_reference,
    exp,
    float_dtypes,
    in_float64,
    where,
)

__all__ = ["gelu", "leaky_relu", "prelu", "relu", "sigmoid", "softplus"]


@elementwise(
    lambda x: np.maximum(x, x.dtype.type(0)),
    "at_least(a, 0)",
    common_dtypes,
    gradient=lambda g, y, x: where(y > 0, g, 0),  # by the result, which the next layer keeps anyway
)
def relu(x: T | Plain, *, name: str | None = None) -> T:
    """Return `maximum(x, 0)`."""
    return apply("relu", x, name=name)


@elementwise(
    in_float64(lambda x, slope: np.where(x < 0, x * slope, x)),
    "where(a < 0, a * b, a)",
    float_dtypes,
    gradient=lambda g, y, x, slope: (where(x > 0, g, g * slope), where(x > 0, 0, g * x)),
)
def leaky_relu(x: T | Plain, slope: T | Plain = 0.01, *, name: str | None = None) -> T:
    """Multiply the negative entries by `slope`, which may be a tensor."""
    return apply("leaky_relu", x, slope, name=name)


def _lined_up(slope: Shape, rank: int, axis: int) -> Shape:
    """Return the shape that puts the slopes' last axis on `axis` of a tensor of `rank`."""
    if not 0 < len(slope) < rank:
        return slope
    shape = (*slope, *[1] * (rank - 1 - one_axis(axis, rank)))
    if len(shape) > rank:
        raise ValueError(f"expected slopes with no more axes than lie up to axis {axis}, got shape {slope}")
    return shape


def _prelu_shape(x: Shape, slope: Shape, axis: int) -> Shape:
    one_axis(axis, max(len(x), 2))  # a vector has no channels, but takes the default
    lined_up = _lined_up(slope, len(x), axis)
    if len(lined_up) > len(slope):
        expect_shape("slopes that keep a result", broadcast(x, lined_up), x)
    return broadcast(x, lined_up)


def _prelu_gradient(g: T, y: T, x: T, slope: T, axis: int) -> tuple[T, T]:
    shape, for_slope = _lined_up(slope.shape, x.ndim, axis), where(x > 0, 0, g * x)
    later = tuple(range(slope.ndim - len(shape), 0))
    return where(x > 0, g, g * slope.reshape(shape)), for_slope.sum(axis=later) if later else for_slope


@elementwise(
    lambda x, slope, axis: np.where(x < 0, x * slope.reshape(_lined_up(slope.shape, x.ndim, axis)), x),
    {"iuf": "where(a < 0, a * b, a)"},
    common_dtypes,
    shape=_prelu_shape,
    arrange=lambda lowering, rank, slope, axis: [slope.reshape(_lined_up(slope.shape, rank, axis))],
    parameters=lambda x, slope, axis: {1: (x[axis if abs(axis) < len(x) else 0],)} if slope is None else {},
    gradient=_prelu_gradient,
)
def prelu(x: T | Plain, slope: T | Plain, axis: int = 1, *, name: str | None = None) -> T:
    """Multiply the negative entries by a learned `slope` for each index of `axis`, the channels by default.

    A `slope` of lower rank than `x` has its last axis on `axis`. Any other broadcasts as it is.
    """
    return apply("prelu", x, slope, axis=axis, name=name)


@elementwise(
    in_float64(lambda x: np.exp(-np.logaddexp(0, -x))),
    "sigmoid(a)",
    float_dtypes,
    gradient=lambda g, y, x: g * y * (1 - y),
)
def sigmoid(x: T | Plain, *, name: str | None = None) -> T:
    """Return `1 / (1 + exp(-x))`."""
    return apply("sigmoid", x, name=name)


@elementwise(
    in_float64(lambda x: np.logaddexp(0, x)),
    "at_least(a, 0) + libm('log1p', exp(-abs(a)))",
    float_dtypes,
    gradient=lambda g, y, x: g * sigmoid(x),
)
def softplus(x: T | Plain, *, name: str | None = None) -> T:
    """Return `log(1 + exp(x))`."""
    return apply("softplus", x, name=name)


_GELU = {
    "none": "a * normal_cdf(a)",
    "tanh": "a * sigmoid(a * fma(a * a, 0.07135481627260025, 1.5957691216057308))",
}


def _gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf_reference(x / math.sqrt(2)))


def _gelu_dtype(x: np.dtype, approximate: str) -> np.dtype:
    if approximate not in _GELU:
        raise ValueError(f"expected approximate to be 'none' or 'tanh', got {approximate!r}")
    return float_dtypes(x)[0]


def _gelu_gradient(g: T, y: T, x: T, approximate: str) -> T:
    if approximate == "none":
        # The distribution function is `y / x`, which costs far less than computing it again.
        slope = y / x + x * exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
        return where(absolute(x) < float(np.finfo(y.dtype).eps), g * 0.5, g * slope)
    scale = math.sqrt(8 / math.pi)
    gate = sigmoid(scale * x * (1 + 0.044715 * x * x))
    return g * gate * (1 + x * (1 - gate) * scale * (1 + 3 * 0.044715 * x * x))


@elementwise(
    in_float64(_gelu),
    lambda dtype, approximate: _GELU[approximate],
    float_dtypes,
    _gelu_dtype,
    gradient=_gelu_gradient,
)
def gelu(x: T | Plain, approximate: str = "none", *, name: str | None = None) -> T:
    """Return `x` times the normal distribution function of `x`, or its "tanh" approximation."""
    return apply("gelu", x, approximate=approximate, name=name)
