"""What batch norm and dropout do in training, and the ops that go with it."""

import dataclasses
import functools
from typing import Any

import numpy as np

from treadle.graph import add_op, apply, define, get, set_gradient, value_of
from treadle.graph.checks import expect_shape, some_axes, working

from .. import functions as f
from ..elementwise import lower_elementwise
from .layers import batch_norm_with, draws


def _assign_shape(state: Any, value: Any) -> Any:
    expect_shape("a value", value, state)
    return value


def _assign(state: np.ndarray, value: np.ndarray) -> np.ndarray:
    np.copyto(state, value)
    return value


def _lower_assign(lowering: Any, state: Any, value: Any) -> Any:
    lowering.copy(value, state)
    return value


@define(
    shape=_assign_shape,
    dtype=lambda state, value: value,
    reference=_assign,
    lower=_lower_assign,
    mutates=(0,),
)
def assign(state: Any, value: Any) -> Any:
    """Overwrite a variable with `value`, and return `value`."""
    return apply("assign", state, value)


def _other_axes(x: Any) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _sums(g: Any, x: Any, mean: Any, var: Any, eps: float) -> tuple[Any, Any, Any, Any]:
    """Return the deviations, the reciprocal of their spread, and the gradients of gamma and beta."""
    mean, var = (s.reshape(1, -1, *[1] * (x.ndim - 2)) for s in (mean, var))
    scale, over = 1 / f.sqrt(var + float(eps)), {"axis": _other_axes(x), "keepdims": True}
    return mean, scale, (g * (x - mean)).sum(**over) * scale, g.sum(**over)


@set_gradient("batch_norm")
def _given_statistics(
    g: Any, y: Any, x: Any, gamma: Any, beta: Any, mean: Any, var: Any, eps: float, **training: Any
) -> Any:
    _, scale, for_gamma, for_beta = _sums(g, x, mean, var, eps)
    gain = gamma.reshape(scale.shape) * scale
    return g * gain, *(
        s.ravel() for s in (for_gamma, for_beta, -for_beta * gain, -0.5 * for_gamma * gain * scale)
    )


def _own_statistics(
    g: Any, y: Any, x: Any, gamma: Any, beta: Any, mean: Any, var: Any, eps: float, **training: Any
) -> Any:
    """The statistics are those of `x`, so their share is in its gradient already."""
    mean, scale, for_gamma, for_beta = _sums(g, x, mean, var, eps)
    gain, count = gamma.reshape(scale.shape) * scale, float(x.size // x.shape[1])
    # Written so that it shares no value of the data's size with the sums, and each can be one loop.
    for_x = (g - for_beta / count + (mean - x) * (for_gamma * scale / count)) * gain
    return for_x, for_gamma.ravel(), for_beta.ravel(), None, None


add_op(
    dataclasses.replace(
        get("batch_norm"),
        name="batch_norm_training",
        lower=functools.partial(lower_elementwise, "batch_norm_training"),
        gradient=_own_statistics,
        aux=(),
    )
)


def _batch_norm(
    x: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    var: Any,
    eps: float,
    momentum: float,
    name: str,
    running: str = "unbiased",
) -> Any:
    """Normalise by the batch's statistics, and move the running ones towards them."""
    computed = any(value_of(s).node is not None for s in (mean, var))  # then they are not running ones
    if computed or running == "frozen":
        return [batch_norm_with(x, gamma, beta, mean, var, eps, momentum, running, name=name)]
    count = x.size // max(x.shape[1], 1)
    degrees = count - (running == "unbiased")
    if degrees < 1:
        raise ValueError(
            f"batch_norm (node {name!r}) needs more than one value a channel to train, got {x.shape}"
        )
    batch_var, batch_mean = f.var_mean(x, axis=_other_axes(x), dtype=working(x.dtype))
    y = apply(
        "batch_norm_training", x, gamma, beta, batch_mean, batch_var, eps=eps, momentum=momentum, name=name
    )
    dtype = np.result_type(*[operand.dtype for operand in (x, gamma, beta, mean, var)])
    pairs = (mean, batch_mean), (var, batch_var * (count / degrees))
    updates = [
        assign(old, old + (new - old) * float(momentum)) for old, new in pairs if value_of(old).is_variable
    ]
    return [y if y.dtype == dtype else y.astype(dtype), *updates]


def _dropout(x: Any, p: float, name: str, axes: Any = ()) -> Any:
    if p == 0:
        return [x]
    shared = some_axes(axes, x.ndim)
    kept = draws(x, tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))) >= float(p)
    return [f.where(kept, x * (1 / (1 - p) if p < 1 else 0.0), 0, name=name)]


get("batch_norm").training = _batch_norm
get("dropout").training = _dropout
