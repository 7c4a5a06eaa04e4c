"""ONNX's reductions and normalisations, whose axes follow from the rank. At bind they become ordinary ops."""

import math

import numpy as np

from treadle.graph import Axes, T, apply
from treadle.graph.checks import floating, one_axis, some_axes, working
from treadle.graph.tensor import call

from ..composite import Number, along, composite, dtype_of_reduction, full, number
from ..indexing import pad
from ..reductions.rules import real_dtype
from ..shapes import broadcast_to, flatten, flip


def _identity_of(op: str, dtype: np.dtype) -> float:
    if dtype.kind == "f":
        return math.inf if op == "min" else -math.inf
    return op == "min" if dtype.kind == "b" else np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min


def _check_op(op: str, *known: str) -> None:
    if op not in known:
        raise ValueError(f"expected an op among {', '.join(known)}, got {op!r}")


def _reduced_dtype(x: np.dtype, op: str, axes: Axes, none_is_all: bool, **_: object) -> np.dtype | None:
    return x if axes in (None, ()) and not none_is_all else dtype_of_reduction(x, op)


@composite(dtype=_reduced_dtype)
def reduce_axes(x: T, op: str, axes: Axes, keepdims: bool, none_is_all: bool) -> T:
    """Reduce, where no axes may mean all, and the extreme of no elements is the far end of the dtype."""
    _check_op(op, "sum", "prod", "mean", "min", "max", "logsumexp")
    if axes in (None, ()) and not none_is_all:
        return x
    chosen = some_axes(None if axes == () else axes, x.ndim)
    if op in ("min", "max", "logsumexp") and x.size == 0:
        shape = [1 if i in chosen else size for i, size in enumerate(x.shape) if keepdims or i not in chosen]
        return full(x, shape, _identity_of(op, x.dtype))
    return call(op, x, axis=chosen, keepdims=keepdims)


@composite(dtype=dtype_of_reduction)
def global_pool(x: T, op: str) -> T:
    """Reduce every axis after the batch and the channels to size 1."""
    _check_op(op, "sum", "mean", "max")
    return call(op, x, axis=tuple(range(2, x.ndim)), keepdims=True)


@composite()
def accumulate(x: T, op: str, axis: Number, exclusive: bool, reverse: bool) -> T:
    """Running sums or products in the dtype of `x`. An `exclusive` one leaves out the element itself."""
    _check_op(op, "cumsum", "cumprod")
    axis = one_axis(number(axis, "the axis"), x.ndim)
    y = flip(x, axis) if reverse else x
    if exclusive:
        widths = [(int(i == axis), 0) for i in range(x.ndim)]
        y = along(pad(y, widths, constant_values=int(op == "cumprod")), axis, slice(-1))
    y = call(op, y, axis=axis)
    y = y if y.dtype == x.dtype else y.astype(x.dtype)
    return flip(y, axis) if reverse else y


@composite(dtype=real_dtype)
def trailing_softmax(x: T, start: int) -> T:
    """Softmax over all the axes from `start` on."""
    start = one_axis(start, x.ndim)
    if math.prod(x.shape[start + 1 :]) == 1:
        return call("softmax", x, axis=-1 if start == x.ndim - 1 else start)
    return call("softmax", flatten(x, start), axis=-1).reshape(x.shape)


@composite(dtype=floating)
def trailing_norm(x: T, gamma: T, beta: T | None = None, *, start: int, eps: float) -> T:
    """Layer norm over all the axes from `start` on, with a scale and a shift that broadcast."""
    start = one_axis(start, x.ndim)
    inner, beta = x.shape[start:], full(x, (), 0) if beta is None else beta
    if max(gamma.ndim, beta.ndim) > len(inner):
        wide = x.astype(working(x.dtype)) if x.dtype == np.float16 else x
        y = trailing_norm(wide, full(wide, (), 1), start=start, eps=eps) * gamma + beta
        return y if wide is x else y.astype(x.dtype)
    gamma, beta = (
        v if v.shape == (math.prod(inner),) else broadcast_to(v, inner).ravel() for v in (gamma, beta)
    )
    if len(inner) == 1:
        return call("layer_norm", x, gamma, beta, eps=eps)
    return call("layer_norm", flatten(x, start), gamma, beta, eps=eps).reshape(x.shape)


@composite(dtype=floating)
def trailing_rms_norm(x: T, gamma: T, *, start: int, eps: float) -> T:
    """RMS norm over all the axes from `start` on, with a scale that broadcasts."""
    axes = tuple(range(one_axis(start, x.ndim), x.ndim))
    if gamma.shape == x.shape[axes[0] :]:
        return call("rms_norm", x, gamma, axes, eps=eps)
    wide = x.astype(working(floating(x.dtype, gamma.dtype)), copy=False)
    y = call("rms_norm", wide, None, axes, eps=eps) * broadcast_to(gamma, x.shape)
    return y.astype(floating(x.dtype, gamma.dtype), copy=False)


@composite(dtype=lambda x, **_: [real_dtype(x)] * 2, outputs=lambda **_: 2)
def trailing_moments(x: T, start: int, eps: float) -> list[T]:
    """Return the mean and the reciprocal standard deviation that `trailing_norm` uses."""
    axes = tuple(range(one_axis(start, x.ndim), x.ndim))
    return [x.mean(axis=axes, keepdims=True), 1 / apply("sqrt", x.var(axis=axes, keepdims=True) + eps)]
