"""Gradients of reductions, scans and the ops that normalise rows."""

import math
from typing import Any

import numpy as np

from treadle.graph import apply, define, set_gradient
from treadle.graph.checks import some_axes

from . import functions as f


def _kept(reduced: Any, x: Any, axis: Any) -> Any:
    """Return a reduction's result, or its gradient, with the reduced axes as size 1."""
    axes = some_axes(axis, x.ndim)
    return reduced.reshape([1 if i in axes else size for i, size in enumerate(x.shape)])


def _count(x: Any, axis: Any) -> int:
    return math.prod(x.shape[i] for i in some_axes(axis, x.ndim))


@set_gradient("sum")
def _sum(g: Any, y: Any, x: Any, axis: Any, **attrs: Any) -> Any:
    return f.broadcast_to(_kept(g, x, axis), x.shape)


@set_gradient("mean")
def _mean(g: Any, y: Any, x: Any, axis: Any, **attrs: Any) -> Any:
    return _sum(g / float(_count(x, axis)), y, x, axis)


@set_gradient("prod")
def _prod(g: Any, y: Any, x: Any, axis: Any, **attrs: Any) -> Any:
    """The product of the others, found without dividing by a zero."""
    zero = x == 0
    safe = f.where(zero, 1, x)
    others_zero = zero.sum(axis=axis, keepdims=True) > zero
    return f.where(others_zero, 0, _kept(g, x, axis) * safe.prod(axis=axis, keepdims=True) / safe)


def _extreme(g: Any, y: Any, x: Any, axis: Any, **attrs: Any) -> Any:
    """Ties share the gradient equally."""
    wins = (x == _kept(y, x, axis)).astype(g.dtype)
    return wins * (_kept(g, x, axis) / wins.sum(axis=axis, keepdims=True))


set_gradient("min")(_extreme)
set_gradient("max")(_extreme)


@set_gradient("var")
def _var(g: Any, y: Any, x: Any, axis: Any, correction: float, **attrs: Any) -> Any:
    degrees = float(max(_count(x, axis) - correction, 0))
    return (x - x.mean(axis=axis, keepdims=True)) * (2 * _kept(g, x, axis) / degrees)


set_gradient("std")(lambda g, y, x, **attrs: _var(f.where(y == 0, 0, g / (2 * y)), y, x, **attrs))
set_gradient("var_mean")(lambda g, y, x, **attrs: _var(g[0], y, x, **attrs) + _mean(g[1], y, x, **attrs))
set_gradient("logsumexp")(lambda g, y, x, axis, **attrs: _kept(g, x, axis) * f.softmax(x, axis))


def _singular(x: np.ndarray, ord: Any, axes: Any) -> np.ndarray:
    left, _, right = np.linalg.svd(np.moveaxis(x.astype(np.float64), axes, (-2, -1)), full_matrices=False)
    chosen = slice(None) if ord == "nuc" else slice(1) if ord == 2 else slice(-1, None)
    return np.moveaxis(left[..., chosen] @ right[..., chosen, :], (-2, -1), axes)


@define(reference=_singular)
def singular_norm_gradient(x: Any, ord: Any, axes: Any) -> Any:
    """Return the gradient of the largest (2), smallest (-2) or summed ("nuc") singular values."""
    return apply("singular_norm_gradient", x, ord=ord, axes=axes)


@set_gradient("norm")
def _norm(g: Any, y: Any, x: Any, ord: Any, axis: Any, keepdims: bool) -> Any:
    axes, g, y = some_axes(axis, x.ndim), _kept(g, x, axis), _kept(y, x, axis)
    if ord in (None, "fro", "f") or (ord == 2 and len(axes) != 2):
        return x * f.where(y == 0, 0, g / y)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        return g * singular_norm_gradient(x, ord, axes)
    if len(axes) == 2:  # the largest or smallest sum of a column (1) or of a row (inf)
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        sums = abs(x).sum(axis=summed, keepdims=True)
        best = (f.max if ord > 0 else f.min)(sums, axis=compared, keepdims=True)
        return f.sign(x) * _extreme(g, best, sums, compared)
    if math.isinf(ord):
        return f.sign(x) * _extreme(g, y, abs(x), axes)
    return None if ord == 0 else f.where(x == 0, 0, g * f.sign(x) * (abs(x) / y) ** float(ord - 1))


@set_gradient("cumsum")
def _cumsum(g: Any, y: Any, x: Any, axis: int, **attrs: Any) -> Any:
    return f.flip(f.cumsum(f.flip(g, axis), axis), axis)


@set_gradient("cumprod")
def _cumprod(g: Any, y: Any, x: Any, axis: int) -> Any:
    """Before the first zero, divide it out of the products. At it, multiply without it. After it, nothing."""
    zeros = f.cumsum(x == 0, axis)
    first = (x == 0) & (zeros == 1)
    without = f.cumprod(f.where(first, 1, x), axis)
    return f.where(
        zeros == 0, _cumsum(g * y, y, x, axis) / x, f.where(first, _cumsum(g * without, y, x, axis), 0)
    )


def _cofactors(x: np.ndarray) -> np.ndarray:
    """From the singular values, so that a singular matrix has its gradient too."""
    left, values, right = np.linalg.svd(x.astype(np.float64))
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    return (
        (np.linalg.det(left) * np.linalg.det(right))[..., None, None] * (left * others[..., None, :]) @ right
    )


@define(reference=_cofactors)
def det_gradient(x: Any) -> Any:
    """Return the cofactors of square matrices."""
    return apply("det_gradient", x)


set_gradient("det")(lambda g, y, x: g[..., None, None] * det_gradient(x))
set_gradient("softmax")(lambda g, y, x, axis: y * (g - (g * y).sum(axis=axis, keepdims=True)))
set_gradient("log_softmax")(lambda g, y, x, axis: g - f.exp(y) * g.sum(axis=axis, keepdims=True))


@set_gradient("layer_norm")
def _layer_norm(g: Any, y: Any, x: Any, gamma: Any, beta: Any = None, *, eps: float) -> Any:
    over = {"axis": tuple(range(x.ndim - gamma.ndim, x.ndim)), "keepdims": True}
    variance, mean = f.var_mean(x, **over)  # type: ignore[arg-type]
    scale = 1 / f.sqrt(variance + float(eps))
    unit, scaled = (x - mean) * scale, g * gamma
    return (scaled - scaled.mean(**over) - unit * (scaled * unit).mean(**over)) * scale, g * unit, g


@set_gradient("cross_entropy")
def _cross_entropy(g: Any, y: Any, logits: Any, labels: Any) -> Any:
    chosen = labels[..., None] == np.arange(logits.shape[-1])
    return (f.softmax(logits) - chosen) * (g / float(labels.size)), None
