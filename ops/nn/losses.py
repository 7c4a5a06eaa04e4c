"""The loss of a classifier, and the op that keeps a loss's gradient from reaching a value."""

import numpy as np

from treadle.graph import Plain, Shape, T, apply, define, no_gradient
from treadle.graph.checks import expect_shape, floating, working
from treadle.lowering import Lowering, View

from ..composite import counting
from ..indexing import check_range, gather_along
from ..reductions.aggregates import logsumexp
from ..shapes import number_like
from .row_norms import softmax

__all__ = ["cross_entropy", "stop_gradient"]


@define(
    shape=lambda x: x, reference=lambda x: x, lower=lambda lowering, x: x, gradient=no_gradient, view=True
)
def stop_gradient(x: T | Plain, *, name: str | None = None) -> T:
    """Return `x` as a value that differentiation takes for a constant."""
    return apply("stop_gradient", x, name=name)


def _loss_shape(logits: Shape, labels: Shape) -> Shape:
    if not logits:
        raise ValueError("expected logits (..., classes), got a scalar")
    expect_shape("labels", labels, logits[:-1])
    return ()


def _loss_dtype(logits: np.dtype, labels: np.dtype) -> np.dtype:
    if labels.kind not in "iu":
        raise TypeError(f"expected integer labels, got {labels}")
    return floating(logits)


def _loss_reference(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    check_range(0, logits.shape[-1], "label", labels)
    wide = logits.astype(np.float64)
    chosen = np.take_along_axis(wide, labels[..., None].astype(np.int64), -1)[..., 0]
    return np.sum(np.logaddexp.reduce(wide, axis=-1) - chosen) / labels.size


def _lower_loss(lowering: Lowering, logits: View, labels: View) -> View:
    wide = logits.astype(working(logits.dtype), copy=False)
    chosen = gather_along(lowering, wide, labels[..., None], -1, 0, "label")[..., 0]
    return (logsumexp(wide, axis=-1) - chosen).mean().astype(logits.dtype, copy=False)


def _loss_gradient(g: T, y: T, logits: T, labels: T) -> tuple[T, None]:
    chosen = labels[..., None] == counting(logits, logits.shape[-1])
    return (softmax(logits) - chosen) * (g / number_like(g, labels.size)), None


@define(
    shape=_loss_shape,
    dtype=_loss_dtype,
    reference=_loss_reference,
    lower=_lower_loss,
    gradient=_loss_gradient,
    parameters=lambda logits, labels: {1: logits[:-1]},
    expects={1: "int64"},
)
def cross_entropy(logits: T | Plain, labels: T | Plain, *, name: str | None = None) -> T:
    """Return the mean negative log-probability that `softmax(logits)` gives to the integer `labels`."""
    return apply("cross_entropy", logits, labels, name=name)
