"""Dropout, which draws a mask in training and does nothing in inference."""

from treadle.graph import Plain, Shape, T, apply, apply_like, define
from treadle.graph.checks import some_axes

from ..elementwise import where

__all__ = ["dropout"]


def draws(like: T, shape: Shape) -> T:
    """Return a symbol of the class of `like` that draws float32 evenly from 0 up to 1."""
    return apply_like(like, "uniform", low=0.0, high=1.0, size=shape, dtype="float32")


def _dropout_shape(x: Shape, p: float, axes: Shape = ()) -> Shape:
    """Model readers may set `axes`, along which all elements are dropped or kept together."""
    some_axes(axes, len(x))
    if not 0 <= p <= 1:
        raise ValueError(f"expected a probability p from 0 to 1, got {p}")
    return x


def _training(x: T, p: float, name: str, axes: Shape = ()) -> list[T]:
    if p == 0:
        return [x]
    shared = some_axes(axes, x.ndim)
    kept = draws(x, tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))) >= float(p)
    return [where(kept, x * (1 / (1 - p) if p < 1 else 0.0), 0, name=name)]


@define(
    shape=_dropout_shape,
    reference=lambda x, p, axes=(): x,
    lower=lambda lowering, x, p, axes=(): x,
    gradient=lambda g, y, x, **attrs: g,
    training=_training,
    view=True,
)
def dropout(x: T | Plain, p: float = 0.5, *, name: str | None = None) -> T:
    """Mark where training drops a share `p` of the elements. In inference, `x` passes unchanged."""
    return apply("dropout", x, p=p, name=name)
