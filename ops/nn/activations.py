"""Activation functions."""

import math
from typing import Any

import numpy as np

from treadle.graph import apply

from ..elementwise import _common, _erf, _floats, _in_float64, elementwise

__all__ = ["gelu", "leaky_relu", "relu", "sigmoid", "softplus"]


@elementwise(lambda x: np.maximum(x, x.dtype.type(0)), "at_least(a, 0)", _common)
def relu(x: Any, *, name: str | None = None) -> Any:
    """Return `maximum(x, 0)`."""
    return apply("relu", x, name=name)


@elementwise(_in_float64(lambda x, slope: np.where(x < 0, x * slope, x)), "where(a < 0, a * b, a)", _floats)
def leaky_relu(x: Any, slope: Any = 0.01, *, name: str | None = None) -> Any:
    """Multiply the negative entries by `slope`, which may be a tensor (PReLU)."""
    return apply("leaky_relu", x, slope, name=name)


@elementwise(_in_float64(lambda x: np.exp(-np.logaddexp(0, -x))), "sigmoid(a)", _floats)
def sigmoid(x: Any, *, name: str | None = None) -> Any:
    """Return `1 / (1 + exp(-x))`."""
    return apply("sigmoid", x, name=name)


@elementwise(
    _in_float64(lambda x: np.logaddexp(0, x)), "at_least(a, 0) + libm('log1p', exp(-abs(a)))", _floats
)
def softplus(x: Any, *, name: str | None = None) -> Any:
    """Return `log(1 + exp(x))`."""
    return apply("softplus", x, name=name)


_GELU = {
    "none": "0.5 * a * (1 + erf(a * 0.7071067811865476))",
    "tanh": "a * sigmoid(a * fma(a * a, 0.07135481627260025, 1.5957691216057308))",
}


def _gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


def _gelu_dtype(x: np.dtype, approximate: str) -> np.dtype:
    if approximate not in _GELU:
        raise ValueError(f"expected approximate to be 'none' or 'tanh', got {approximate!r}")
    return _floats(x)[0]


@elementwise(_in_float64(_gelu), lambda dtype, approximate: _GELU[approximate], _floats, _gelu_dtype)
def gelu(x: Any, approximate: str = "none", *, name: str | None = None) -> Any:
    """Return `x` times the normal distribution function of `x`, or its "tanh" approximation."""
    return apply("gelu", x, approximate=approximate, name=name)
