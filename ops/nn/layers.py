"""Batch normalisation, dropout, stop_gradient and the loss."""

import functools
from typing import Any

import numpy as np

from treadle.graph import Op, Shape, add_op, apply, apply_like, define, get, no_gradient
from treadle.graph.checks import expect_shape, floating, some_axes, working

from ..elementwise import lower_elementwise
from ..indexing import check_range, gather_along
from ..linalg.products import converted

__all__ = ["batch_norm", "cross_entropy", "dropout", "stop_gradient"]


def _batch_norm_shape(
    x: Shape, *statistics: Shape, eps: float, momentum: float, running: str = "unbiased"
) -> Shape:
    if running not in ("unbiased", "biased", "frozen"):
        raise ValueError(f"expected running statistics that are unbiased, biased or frozen, got {running!r}")
    if len(x) < 2:
        raise ValueError(f"expected data (batch, channels, ...), got shape {x}")
    if not float(eps) >= 0:
        raise ValueError(f"expected eps not to be negative, got {eps}")
    for what, shape in zip(("gamma", "beta", "mean", "var"), statistics, strict=True):
        expect_shape(what, shape, x[1:2])
    return x


def _batch_norm_reference(x: np.ndarray, *statistics: np.ndarray, eps: float, **training: Any) -> np.ndarray:
    gamma, beta, mean, var = (s.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2)) for s in statistics)
    return (x - mean) / np.sqrt(var + eps) * gamma + beta


def _arrange_statistics(lowering: Any, rank: int, *statistics: Any, eps: float, **training: Any) -> list[Any]:
    gamma, beta, mean, var = (s.reshape(-1, *[1] * (rank - 2)) for s in statistics)
    spread = apply("sqrt", converted(var, working(var.dtype)) + float(eps))
    return [mean, lowering.prepared(gamma / spread), beta]


def batch_norm_with(
    x: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    var: Any,
    eps: float = 1e-5,
    momentum: float = 0.1,
    running: str = "unbiased",
    *,
    name: str | None = None,
) -> Any:
    """`batch_norm` with the attribute that only model readers set.

    `running` says what training does with the running statistics: it moves the variance towards the batch's
    "unbiased" or "biased" one, or normalises by them and leaves them "frozen".
    """
    stated: Any = {} if running == "unbiased" else {"running": running}
    return apply("batch_norm", x, gamma, beta, mean, var, eps=eps, momentum=momentum, name=name, **stated)


add_op(
    Op(
        "batch_norm",
        function=batch_norm_with,
        shape=_batch_norm_shape,
        dtype=floating,
        reference=_batch_norm_reference,
        lower=functools.partial(lower_elementwise, "batch_norm"),
        operands=lambda *dtypes: [working(np.result_type(*dtypes))] * len(dtypes),
        scalar=lambda dtype, **attrs: "(a - b) * c + d",
        arrange=_arrange_statistics,
        parameters=lambda x, *statistics, **attrs: dict.fromkeys(range(1, 5), (x[1],)),
        aux=(3, 4),
    )
)


def batch_norm(
    x: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    var: Any,
    eps: float = 1e-5,
    momentum: float = 0.1,
    *,
    name: str | None = None,
) -> Any:
    """Normalise axis 1 by its running `mean` and `var`, which are auxiliary states, then scale and shift."""
    return batch_norm_with(x, gamma, beta, mean, var, eps, momentum, name=name)


def draws(like: Any, shape: Shape) -> Any:
    """Return a symbol of the class of `like` that draws float32 evenly from 0 up to 1."""
    return apply_like(like, "uniform", low=0.0, high=1.0, size=shape, dtype="float32")


def _dropout_shape(x: Shape, p: float, axes: Shape = ()) -> Shape:
    """Model readers may set `axes`, along which all elements are dropped or kept together."""
    some_axes(axes, len(x))
    if not 0 <= p <= 1:
        raise ValueError(f"expected a probability p from 0 to 1, got {p}")
    return x


@define(
    shape=_dropout_shape,
    reference=lambda x, p, axes=(): x,
    lower=lambda lowering, x, p, axes=(): x,
    view=True,
)
def dropout(x: Any, p: float = 0.5, *, name: str | None = None) -> Any:
    """Mark where training drops a share `p` of the elements. In inference, `x` passes unchanged."""
    return apply("dropout", x, p=p, name=name)


@define(
    shape=lambda x: x,
    reference=lambda x: x,
    lower=lambda lowering, x: x,
    gradient=no_gradient,
    view=True,
)
def stop_gradient(x: Any, *, name: str | None = None) -> Any:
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


def _lower_loss(lowering: Any, logits: Any, labels: Any) -> Any:
    wide = converted(logits, working(logits.dtype))
    chosen = gather_along(lowering, wide, labels[..., None], -1, 0, "label")[..., 0]
    return converted((get("logsumexp").function(wide, axis=-1) - chosen).mean(), logits.dtype)  # type: ignore[misc]


@define(
    shape=_loss_shape,
    dtype=_loss_dtype,
    reference=_loss_reference,
    lower=_lower_loss,
    parameters=lambda logits, labels: {1: logits[:-1]},
    expects={1: "int64"},
)
def cross_entropy(logits: Any, labels: Any, *, name: str | None = None) -> Any:
    """Return the mean negative log-probability that `softmax(logits)` gives to the integer `labels`."""
    return apply("cross_entropy", logits, labels, name=name)
