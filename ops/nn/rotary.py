"""Rotary position embedding."""

import math

import numpy as np

from treadle.graph import Plain, Shape, T, apply, define
from treadle.graph.checks import floating, working
from treadle.graph.sizes import larger
from treadle.kernels import Kernel
from treadle.kernels.arguments.rotary import Rotary, RotaryAxis
from treadle.lowering import Lowering, View
from treadle.lowering.layout import ceil_div, merge_axes

from ..shapes import concatenate, stack

__all__ = ["rotary"]

_TILE = 2**13  # elements


def _rotary_shape(x: Shape, cos: Shape, sin: Shape, *, interleaved: bool) -> Shape:
    if interleaved not in (False, True):
        raise TypeError(f"expected True or False for interleaved, got {interleaved!r}")
    for name, table in (("cos", cos), ("sin", sin)):
        pairs = zip(reversed(table[:-1]), reversed(x[:-1]), strict=False)
        if not 1 <= len(table) <= len(x) or any(size != 1 and size != wanted for size, wanted in pairs):
            raise ValueError(f"expected {name} to broadcast to {x} in all but the last axis, got {table}")
    if cos[-1] != sin[-1]:
        raise ValueError(f"expected cos and sin to have one last size, got {cos[-1]} and {sin[-1]}")
    if 2 * cos[-1] > x[-1] and (cos[-1] != x[-1] or x[-1] % 2 != 0):
        raise ValueError(
            f"expected cos and sin to have an entry for each of at most {x[-1] // 2} pairs, "
            f"or for each of an even number of features; got {cos[-1]} for {x[-1]} features"
        )
    return x


def _members(features: int, entries: int, interleaved: bool) -> tuple[slice, slice, int]:
    """Return where the first and the second of each pair lie, and how many features are turned."""
    turned = features if entries == features else 2 * entries
    if interleaved:
        return slice(0, turned, 2), slice(1, turned, 2), turned
    return slice(0, turned // 2), slice(turned // 2, turned), turned


def _rotary_reference(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, *, interleaved: bool) -> np.ndarray:
    first, second, _ = _members(x.shape[-1], cos.shape[-1], interleaved)
    y = x.astype(working(np.result_type(x, cos, sin)))
    a, b = y[..., first].copy(), y[..., second].copy()
    for_a, for_b = (first, second) if cos.shape[-1] == x.shape[-1] else (slice(None), slice(None))
    y[..., first] = a * cos[..., for_a] - b * sin[..., for_a]
    y[..., second] = b * cos[..., for_b] + a * sin[..., for_b]
    return y


def _lower_rotary(lowering: Lowering, x: View, cos: View, sin: View, *, interleaved: bool) -> View:
    dtype, length, entries = working(lowering.types[0].dtype), x.shape[-1], cos.shape[-1]
    if entries == 0:
        return lowering.copy(x, lowering.output())

    def with_adjacent_features(view: View) -> View:
        is_fit = view.dtype == dtype and (view.shape[-1] == 1 or view.strides[-1] == 1)
        return view if is_fit else lowering.dense(view, dtype=dtype)

    x = with_adjacent_features(x)
    cos, sin = (with_adjacent_features(table).spread((*x.shape[:-1], entries)) for table in (cos, sin))
    outer = [axis for axis in lowering.natural_order(x.shape, [x]) or range(x.ndim) if axis != x.ndim - 1]
    y = lowering.empty(x.shape, dtype, [*outer, x.ndim - 1])
    strides = [[view.strides[axis] for axis in outer] for view in (x, cos, sin, y)]
    sizes, steps = merge_axes([x.shape[axis] for axis in outer], strides, for_speed=True)
    axes = [*zip(sizes, *steps, strict=True)][::-1] or [(1, 0, 0, 0, 0)]
    rows, tile_rows, is_by_feature = math.prod(sizes), larger(1, _TILE // length), entries == length
    arguments = Rotary(
        x=x,
        cos=cos,
        sin=sin,
        y=y,
        length=length,
        pairs=entries // 2 if is_by_feature else entries,
        is_by_feature=int(is_by_feature),
        rows=rows,
        tile_rows=tile_rows,
        axes=[RotaryAxis(size=size, x=a, cos=b, sin=c, y=d) for size, a, b, c, d in axes],
    )
    lowering.step(
        Kernel("attention.rotary", "rotate", dtype.name, bool(interleaved)),
        arguments,
        [y],
        tiles=ceil_div(rows, tile_rows),
        cost=rows * (4 + 0.04 * length * dtype.itemsize),
        in_place=[(y, x)],
    )
    return y if dtype == lowering.types[0].dtype else lowering.copy(y, lowering.output(order=y.order))


def _rotary_gradient(g: T, y: T, x: T, cos: T, sin: T, *, interleaved: bool) -> tuple[T, T, T]:
    def joined(a: T, b: T) -> T:
        if interleaved:
            return stack([a, b], -1).reshape(*a.shape[:-1], turned)
        return concatenate([a, b], -1)

    first, second, turned = _members(x.shape[-1], cos.shape[-1], interleaved)
    a, b, for_a, for_b = x[..., first], x[..., second], g[..., first], g[..., second]
    if cos.shape[-1] != x.shape[-1]:
        return rotary(g, cos, -sin, interleaved), for_a * a + for_b * b, for_b * a - for_a * b
    swapped = joined(sin[..., second], sin[..., first])
    return rotary(g, cos, -swapped, interleaved), g * x, g * joined(-b, a)


@define(
    shape=_rotary_shape,
    dtype=floating,
    reference=_rotary_reference,
    lower=_lower_rotary,
    gradient=_rotary_gradient,
)
def rotary(
    x: T | Plain, cos: T | Plain, sin: T | Plain, interleaved: bool = False, *, name: str | None = None
) -> T:
    """Turn each pair `(a, b)` of features on the last axis into `(a * cos - b * sin, b * cos + a * sin)`.

    With `n` entries on the last axis of `cos` and `sin`, the first `2 * n` features are turned and the others
    kept. Feature `i` pairs with `i + n`, or with its neighbour if `interleaved`. The tables may instead have
    an entry for each feature, as in Hugging Face's models. Their other axes broadcast to those of `x`.
    """
    return apply("rotary", x, cos, sin, interleaved=interleaved, name=name)
