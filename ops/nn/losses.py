"""The loss of a classifier, and the op that keeps a loss's gradient from reaching a value."""

from typing import Any

import numpy as np

from treadle.graph import Plain, Shape, T, apply, define, no_gradient
from treadle.graph.checks import expect_shape, floating, integer, working
from treadle.lowering import Lowering, View

from ..composite import counting
from ..elementwise import where
from ..indexing import as_int64, check_range, gather_along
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


def _loss_shape(
    logits: Shape, labels: Shape, ignore_index: int | None = None, reduction: str = "mean"
) -> Shape:
    if not logits:
        raise ValueError("expected logits (..., classes), got a scalar")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"expected 'mean', 'sum' or 'none' for the reduction, got {reduction!r}")
    if ignore_index is not None:
        integer(ignore_index, "ignore_index")
    expect_shape("labels", labels, logits[:-1])
    return logits[:-1] if reduction == "none" else ()


def _loss_dtype(logits: np.dtype, labels: np.dtype, **_: object) -> np.dtype:
    if labels.kind not in "iu":
        raise TypeError(f"expected integer labels, got {labels}")
    return floating(logits)


def _loss_reference(
    logits: np.ndarray, labels: np.ndarray, ignore_index: int | None = None, reduction: str = "mean"
) -> np.ndarray:
    counts = np.full(labels.shape, True) if ignore_index is None else np.asarray(labels != ignore_index)
    check_range(0, logits.shape[-1], "label", labels[counts])
    wide, losses = logits[counts].astype(np.float64), np.zeros(labels.shape)
    chosen = np.take_along_axis(wide, labels[counts][:, None].astype(np.int64), -1)[:, 0]
    losses[counts] = np.logaddexp.reduce(wide, axis=-1) - chosen
    return losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)


def _lower_loss(
    lowering: Lowering, logits: View, labels: View, ignore_index: int | None = None, reduction: str = "mean"
) -> View:
    wide, counts = logits.astype(working(logits.dtype), copy=False), None
    if ignore_index is not None:
        counts = as_int64(lowering, labels) != ignore_index
        labels = where(counts, labels, 0)
    chosen = gather_along(lowering, wide, labels[..., None], -1, 0, "label")[..., 0]
    losses = logsumexp(wide, axis=-1) - chosen
    if counts is not None:
        losses = where(counts, losses, 0)
    if reduction == "sum":
        losses = losses.sum()
    elif reduction == "mean":
        losses = losses.mean() if counts is None else losses.sum() / counts.sum().astype(wide.dtype)
    return losses.astype(logits.dtype, copy=False)


def _loss_gradient(
    g: T, y: T, logits: T, labels: T, ignore_index: int | None = None, reduction: str = "mean"
) -> tuple[T, None]:
    g = g.astype(working(g.dtype), copy=False)  # in which a count cannot overflow
    slopes = softmax(logits) - (labels[..., None] == counting(logits, logits.shape[-1]))
    if ignore_index is None:
        return slopes * (g / number_like(g, labels.size) if reduction == "mean" else g[..., None]), None
    counts = labels.astype(np.int64)[..., None] != ignore_index
    share = g / counts.sum().astype(g.dtype) if reduction == "mean" else g[..., None]
    return where(counts, slopes * share, 0), None


@define(
    shape=_loss_shape,
    dtype=_loss_dtype,
    reference=_loss_reference,
    lower=_lower_loss,
    gradient=_loss_gradient,
    parameters=lambda logits, labels, **_: {1: logits[:-1]},
    expects={1: "int64"},
)
def cross_entropy(
    logits: T | Plain,
    labels: T | Plain,
    ignore_index: int | None = None,
    reduction: str = "mean",
    *,
    name: str | None = None,
) -> T:
    """Return the negative log-probability that `softmax(logits)` gives to the integer `labels`.

    The classes are the last axis. `reduction` is "mean", "sum", or "none" for each example's own loss. An
    example whose label is `ignore_index` has no loss and no gradient, and does not count in the mean.
    """
    # Defaults are left out, so that earlier releases can open the graphs that need nothing else.
    stated: dict[str, Any] = {} if ignore_index is None else {"ignore_index": ignore_index}
    stated |= {} if reduction == "mean" else {"reduction": reduction}
    return apply("cross_entropy", logits, labels, name=name, **stated)
