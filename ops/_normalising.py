"""Ops that rescale each row by a reduction of it: softmax, log_softmax and layer_norm."""

from typing import Any

import numpy as np

from treadle.graph import Shape

from . import _reduce_rules as rules
from ._checks import expect_shape, floating, some_axes
from ._registry import apply, define


def _softmax_shape(x: Shape, axis: Any) -> Shape:
    some_axes(axis, len(x))
    return x


def _softmax_reference(x: np.ndarray, axis: Any) -> np.ndarray:
    weights = np.exp(rules.shifted(x, axis))
    return weights / np.sum(weights, axis, keepdims=True)


def _log_softmax_reference(x: np.ndarray, axis: Any) -> np.ndarray:
    shifted = rules.shifted(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@define(shape=_softmax_shape, dtype=rules.real_dtype, reference=_softmax_reference)
def softmax(x: Any, axis: Any = -1, *, name: str | None = None) -> Any:
    """Return `exp(x) / sum(exp(x), axis)` without overflow."""
    return apply("softmax", x, axis=axis, name=name)


@define(shape=_softmax_shape, dtype=rules.real_dtype, reference=_log_softmax_reference)
def log_softmax(x: Any, axis: Any = -1, *, name: str | None = None) -> Any:
    """Return `x - logsumexp(x, axis)`, accurately at any offset."""
    return apply("log_softmax", x, axis=axis, name=name)


def _layer_norm_shape(x: Shape, gamma: Shape, beta: Shape | None = None, *, eps: float) -> Shape:
    if not 1 <= len(gamma) <= len(x):
        raise ValueError(f"expected gamma to have the last one or more sizes of {x}, got shape {gamma}")
    if not float(eps) >= 0:
        raise ValueError(f"expected eps not to be negative, got {eps}")
    expect_shape("gamma", gamma, x[-len(gamma) :])
    if beta is not None:
        expect_shape("beta", beta, x[-len(gamma) :])
    return x


def _layer_norm_parameters(x: Shape, *given: Any, eps: float) -> dict[int, Any]:
    rank = next((len(shape) for shape in given if shape is not None), 1)
    return dict.fromkeys(range(1, 1 + len(given)), x[-rank:])


def _layer_norm_reference(x: np.ndarray, gamma: np.ndarray, beta: Any = 0, *, eps: float) -> np.ndarray:
    axes = tuple(range(-gamma.ndim, 0))
    wide = x.astype(np.float64)
    deviations = wide - rules.mean(wide, axes, None, True)
    deviations -= rules.mean(deviations, axes, None, True)
    return deviations / np.sqrt(rules.mean(deviations**2, axes, None, True) + eps) * gamma + beta


@define(
    shape=_layer_norm_shape,
    dtype=floating,
    reference=_layer_norm_reference,
    parameters=_layer_norm_parameters,
)
def layer_norm(x: Any, gamma: Any, beta: Any = None, eps: float = 1e-5, *, name: str | None = None) -> Any:
    """Bring the trailing axes that `gamma` has to mean 0 and variance 1, then scale and shift."""
    return apply("layer_norm", x, gamma, beta, eps=eps, name=name)
