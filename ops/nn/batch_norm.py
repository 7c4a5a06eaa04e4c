"""Batch normalisation: by running statistics in inference, and by the batch's own in training."""

from functools import partial
from typing import Any

import numpy as np

from treadle.graph import Expression, Op, Plain, Shape, T, Tensor, add_op, apply, value_of
from treadle.graph.checks import expect_shape, floating, working
from treadle.lowering import Lowering, View

from ..elementwise import isnan, lower_elementwise, sqrt, where
from ..reductions.aggregates import var_mean
from ..shapes import number_like
from ..state import assign

__all__ = ["batch_norm"]


def _shape(x: Shape, *statistics: Shape, eps: float, momentum: float, running: str = "unbiased") -> Shape:
    if running not in ("unbiased", "biased", "frozen"):
        raise ValueError(f"expected running statistics that are unbiased, biased or frozen, got {running!r}")
    if len(x) < 2:
        raise ValueError(f"expected data (batch, channels, ...), got shape {x}")
    if not float(eps) >= 0:
        raise ValueError(f"expected eps not to be negative, got {eps}")
    for what, shape in zip(("gamma", "beta", "mean", "var"), statistics, strict=True):
        expect_shape(what, shape, x[1:2])
    return x


def _reference(x: np.ndarray, *statistics: np.ndarray, eps: float, **_: object) -> np.ndarray:
    gamma, beta, mean, var = (s.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2)) for s in statistics)
    return (x - mean) / np.sqrt(var + eps) * gamma + beta


def _arrange(lowering: Lowering, rank: int, *statistics: View, eps: float, **_: object) -> list[View]:
    gamma, beta, mean, var = (s.reshape(-1, *[1] * (rank - 2)) for s in statistics)
    spread = sqrt(var.astype(working(var.dtype), copy=False) + float(eps))
    return [mean, lowering.prepared(gamma / spread), beta]


def _other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _sums(g: T, x: T, mean: T, var: T, eps: float) -> tuple[T, T, T, T]:
    """Return the mean, the reciprocal of the standard deviation, and the gradients of gamma and beta."""
    mean, var = (s.reshape(1, -1, *[1] * (x.ndim - 2)) for s in (mean, var))
    scale, over = 1 / sqrt(var + float(eps)), {"axis": _other_axes(x), "keepdims": True}
    return mean, scale, (g * (x - mean)).sum(**over) * scale, g.sum(**over)


def _gradient(g: T, y: T, x: T, gamma: T, beta: T, mean: T, var: T, eps: float, **_: object) -> list[T]:
    scale, for_gamma, for_beta = _sums(g, x, mean, var, eps)[1:]
    gain = gamma.reshape(scale.shape) * scale
    vectors = for_gamma, for_beta, -for_beta * gain, -0.5 * for_gamma * gain * scale
    return [g * gain, *(vector.ravel() for vector in vectors)]


def _training_gradient(
    g: T, y: T, x: T, gamma: T, beta: T, mean: T, var: T, eps: float, **_: object
) -> list[T | None]:
    """The statistics are those of `x`, so their share is in its gradient already."""
    mean, scale, for_gamma, for_beta = _sums(g, x, mean, var, eps)
    gain, count = gamma.reshape(scale.shape) * scale, x.size // x.shape[1]
    spread = for_gamma * scale
    # Every value of the data's size follows from the sums and is none of theirs, so all of them are one loop.
    mean = where(isnan(spread), spread, mean)
    for_x = (
        g - for_beta / number_like(for_beta, count) + (mean - x) * (spread / number_like(spread, count))
    ) * gain
    return [for_x, for_gamma.ravel(), for_beta.ravel(), None, None]


def _training(
    x: Expression, *statistics: Expression, eps: float, momentum: float, name: str, running: str = "unbiased"
) -> list[Expression]:
    """Normalise by the batch's statistics, and move the running ones towards them."""
    gamma, beta, mean, var = statistics
    computed = any(value_of(s).node is not None for s in (mean, var))  # then they are not running ones
    if computed or running == "frozen":
        return [batch_norm_with(x, gamma, beta, mean, var, eps, momentum, running, name=name)]
    count = x.size // max(x.shape[1], 1)
    degrees = count - (running == "unbiased")
    if degrees < 1:
        raise ValueError(
            f"batch_norm (node {name!r}) needs more than one value a channel to train, got {x.shape}"
        )
    batch_var, batch_mean = var_mean(x, axis=_other_axes(x), dtype=working(x.dtype))
    y = apply(
        "batch_norm_training", x, gamma, beta, batch_mean, batch_var, eps=eps, momentum=momentum, name=name
    )
    dtype = np.result_type(*[operand.dtype for operand in (x, *statistics)])
    pairs = (mean, batch_mean), (var, batch_var * number_like(batch_var, count / degrees))
    updates = [
        assign(old, old + (new - old) * float(momentum)) for old, new in pairs if value_of(old).is_variable
    ]
    return [y if y.dtype == dtype else y.astype(dtype), *updates]


def batch_norm_with(
    x: T | Plain,
    gamma: T | Plain,
    beta: T | Plain,
    mean: T | Plain,
    var: T | Plain,
    eps: float = 1e-5,
    momentum: float = 0.1,
    running: str = "unbiased",
    *,
    name: str | None = None,
) -> T:
    """`batch_norm` with the attribute that only model readers set.

    `running` says what training does with the running statistics: it moves the variance towards the batch's
    "unbiased" or "biased" one, or normalises by them and leaves them "frozen".
    """
    stated: dict[str, Any] = {} if running == "unbiased" else {"running": running}
    return apply("batch_norm", x, gamma, beta, mean, var, eps=eps, momentum=momentum, name=name, **stated)


_op = partial(
    Op,
    function=batch_norm_with,
    shape=_shape,
    dtype=floating,
    reference=_reference,
    lower=partial(lower_elementwise, "batch_norm"),  # the two ops differ only in how they train
    operands=lambda *dtypes: [working(np.result_type(*dtypes))] * len(dtypes),
    scalar=lambda dtype, **attrs: "(a - b) * c + d",
    arrange=_arrange,
    parameters=lambda x, *statistics, **attrs: dict.fromkeys(range(1, 5), (x[1],)),
)
add_op(_op("batch_norm", gradient=_gradient, training=_training, aux=(3, 4)))
add_op(_op("batch_norm_training", gradient=_training_gradient))


def batch_norm(
    x: T | Plain,
    gamma: T | Plain,
    beta: T | Plain,
    mean: T | Plain,
    var: T | Plain,
    eps: float = 1e-5,
    momentum: float = 0.1,
    *,
    name: str | None = None,
) -> T:
    """Normalise axis 1 by its running `mean` and `var`, which are auxiliary states, then scale and shift."""
    return batch_norm_with(x, gamma, beta, mean, var, eps, momentum, name=name)
