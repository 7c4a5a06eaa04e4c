"""Ops that rearrange elements. Most are views, and cost nothing."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import (
    UNKNOWN,
    Axes,
    NotKnown,
    Plain,
    Shape,
    T,
    apply,
    as_scalar,
    as_shape,
    constant_like,
    define,
)
from treadle.graph.checks import broadcast, expect_shape, integer, one_axis, promoted, some_axes
from treadle.graph.registry import F
from treadle.graph.sizes import Symbolic, array_of_sizes, from_sizes
from treadle.lowering import Lowering, View
from treadle.lowering.layout import ceil_div, reshaped_order, reshaped_strides

__all__ = [
    "broadcast_to", "concatenate", "copy", "expand_dims", "flatten", "flip", "full_like", "moveaxis",
    "ones_like", "ravel", "repeat", "reshape", "shape", "split", "squeeze", "stack", "swapaxes", "tile",
    "transpose", "zeros_like",
]  # fmt: skip

Sizes = int | Sequence[int]


def index_along(axis: int, part: slice | np.ndarray) -> tuple[Any, ...]:
    """Return the index that takes `part` of one axis, counted from the front."""
    return (*[slice(None)] * axis, part)


def filled(like: T, shape: Sequence[int], value: float = 0) -> T:
    """Return a constant of `like`'s dtype that takes no memory."""
    return constant_like(like, from_sizes(np.broadcast_to, shape, like.dtype.type(value), tuple(shape)))


def number_like(like: T, number: float) -> T | float:
    """Return a number that may follow from sizes as an operand for float `like`, without pinning it."""
    if not isinstance(number, Symbolic):
        return float(number)
    return constant_like(like, from_sizes(as_scalar, (), number * 1.0, like.dtype))


def slice_range(size: int, part: slice) -> tuple[int, int, int]:
    """Return the first position, the count and the step that a slice takes of an axis, as `range` would."""
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def position(index: int | None, default: int) -> int:
        if index is None:
            return default
        return (index + size if index + size >= lowest else lowest) if index < 0 else min(index, highest)

    start = position(part.start, lowest if step > 0 else highest)
    distance = position(part.stop, highest if step > 0 else lowest) - start
    return start, max(ceil_div(distance if step > 0 else -distance, abs(step)), 0), step


def dtype_attribute(dtype: DTypeLike | None) -> str | None:
    """Return an optional dtype as a node stores it: by name."""
    return None if dtype is None else np.dtype(dtype).name


def _pass_gradient(g: T, y: T, x: T, **_: object) -> T:
    """Hand the gradient on. Differentiation itself sums it over any axes that were broadcast."""
    return g


def _sizes(shape: Sizes, what: str, lowest: int) -> Shape:
    given = shape if isinstance(shape, tuple) else (shape,)
    return tuple(size if size is UNKNOWN else integer(size, what, lowest) for size in given)


def _lower_reshape(lowering: Lowering, x: View, **_: object) -> View:
    shape = lowering.types[0].shape
    if (strides := reshaped_strides(x.shape, x.strides, shape)) is not None:
        return x.restride(shape, strides)
    result = lowering.output(order=reshaped_order(x.shape, x.strides, shape))
    strides = reshaped_strides(shape, result.strides, x.shape)
    assert strides is not None  # the order was chosen so that there are some
    lowering.copy(x, result.restride(x.shape, strides))
    return result


def _reshaping(rule: Callable[..., Shape]) -> Callable[[F], F]:
    """Define an op that keeps the elements in order, from its shape rule alone."""
    return define(
        shape=rule,
        reference=lambda x, **attrs: np.reshape(x, rule(np.shape(x), **attrs)),
        lower=_lower_reshape,
        gradient=lambda g, y, x, **_: g.reshape(x.shape),
        view=True,
    )


def _reshape_shape(x: Shape, shape: Sizes) -> Shape:
    sizes = _sizes(shape, "each size", -1)
    total, stated = math.prod(x), math.prod(size for size in sizes if size is UNKNOWN or size != -1)
    if sizes.count(-1) > 1:
        raise ValueError(f"expected at most one size of -1, got {sizes}")
    if (stated == 0 or total % stated != 0) if -1 in sizes else stated != total:
        raise ValueError(f"expected a shape with {total} elements, got {sizes}")
    return tuple(total // stated if size == -1 else size for size in sizes)


@_reshaping(_reshape_shape)
def reshape(x: T | Plain, shape: Sizes, *, name: str | None = None) -> T:
    """Give `x` a new shape. One size may be -1."""
    return apply("reshape", x, shape=shape, name=name)


def ravel(x: T | Plain, *, name: str | None = None) -> T:
    """Return the elements in one dimension."""
    return reshape(x, -1, name=name)


def _flatten_shape(x: Shape, start: int) -> Shape:
    start = len(x) if start == len(x) else one_axis(start, len(x))
    return (*x[:start], math.prod(x[start:]))


@_reshaping(_flatten_shape)
def flatten(x: T | Plain, start: int = 1, *, name: str | None = None) -> T:
    """Join the axes from `start` on. By default, each item of a batch becomes a vector."""
    return apply("flatten", x, start=start, name=name)


def _squeeze_shape(x: Shape, axis: Axes) -> Shape:
    if axis is None and any(size is UNKNOWN for size in x):
        raise NotKnown
    axes = [i for i, size in enumerate(x) if size == 1] if axis is None else some_axes(axis, len(x))
    if any(x[i] != 1 for i in axes):
        raise ValueError(f"expected size 1 on axis {axis}, got shape {x}")
    return tuple(size for i, size in enumerate(x) if i not in axes)


@_reshaping(_squeeze_shape)
def squeeze(x: T | Plain, axis: Axes = None, *, name: str | None = None) -> T:
    """Remove axes of size 1."""
    return apply("squeeze", x, axis=axis, name=name)


def _expand_shape(x: Shape, axis: Axes) -> Shape:
    added = axis if isinstance(axis, tuple) else (axis,)
    axes, sizes = some_axes(added, len(x) + len(added)), iter(x)
    return tuple(1 if i in axes else next(sizes) for i in range(len(x) + len(axes)))


@_reshaping(_expand_shape)
def expand_dims(x: T | Plain, axis: int | Sequence[int], *, name: str | None = None) -> T:
    """Insert axes of size 1."""
    return apply("expand_dims", x, axis=axis, name=name)


def _permuting(permutation: Callable[..., Sequence[int]]) -> Callable[[F], F]:
    """Define an op that reorders axes, from the order that it gives an operand of some rank."""

    def reorder(items: Sequence[int], **attrs: object) -> Shape:
        return tuple(items[axis] for axis in permutation(len(items), **attrs))

    return define(
        shape=reorder,
        reference=lambda x, **attrs: np.transpose(x, permutation(np.ndim(x), **attrs)),
        lower=lambda lowering, x, **attrs: x.restride(reorder(x.shape, **attrs), reorder(x.strides, **attrs)),
        gradient=lambda g, y, x, **attrs: g.transpose(np.argsort(permutation(x.ndim, **attrs)).astype(int)),
        view=True,
    )


def _transposed(rank: int, axes: Axes) -> Sequence[int]:
    order = some_axes(axes, rank)
    if len(order) != rank:
        raise ValueError(f"expected an order for all {rank} axes, got {axes}")
    return order[::-1] if axes is None else order


@_permuting(_transposed)
def transpose(x: T | Plain, axes: Axes = None, *, name: str | None = None) -> T:
    """Reorder the axes; by default, reverse them."""
    return apply("transpose", x, axes=axes, name=name)


def _swapped(rank: int, axis1: int, axis2: int) -> Sequence[int]:
    first, second = one_axis(axis1, rank), one_axis(axis2, rank)
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


@_permuting(_swapped)
def swapaxes(x: T | Plain, axis1: int, axis2: int, *, name: str | None = None) -> T:
    """Exchange two axes."""
    return apply("swapaxes", x, axis1=axis1, axis2=axis2, name=name)


def _moved(rank: int, source: Axes, destination: Axes) -> Sequence[int]:
    sources, places = some_axes(source, rank), some_axes(destination, rank)
    if len(sources) != len(places):
        raise ValueError(f"expected as many destinations as sources, got {destination} for {source}")
    others = (axis for axis in range(rank) if axis not in sources)
    return [sources[places.index(axis)] if axis in places else next(others) for axis in range(rank)]


@_permuting(_moved)
def moveaxis(
    x: T | Plain, source: int | Sequence[int], destination: int | Sequence[int], *, name: str | None = None
) -> T:
    """Move axes to new positions."""
    return apply("moveaxis", x, source=source, destination=destination, name=name)


def _broadcast_shape(x: Shape, shape: Sizes) -> Shape:
    sizes = _sizes(shape, "each size", 0)
    expect_shape("a broadcast", broadcast(x, sizes), sizes)
    return sizes


@define(
    shape=_broadcast_shape,
    reference=np.broadcast_to,
    lower=lambda lowering, x, shape: x.spread(lowering.types[0].shape),
    gradient=_pass_gradient,
    view=True,
)
def broadcast_to(x: T | Plain, shape: Sizes, *, name: str | None = None) -> T:
    """Repeat `x` along new or unit axes."""
    return apply("broadcast_to", x, shape=shape, name=name)


def _flip_shape(x: Shape, axis: Axes) -> Shape:
    some_axes(axis, len(x))
    return x


def _lower_flip(lowering: Lowering, x: View, axis: Axes) -> View:
    axes = some_axes(axis, len(x.shape))
    strides = [-stride if i in axes else stride for i, stride in enumerate(x.strides)]
    return x.restride(x.shape, strides, sum((x.shape[i] - 1) * x.strides[i] for i in axes))


def _flip_gradient(g: T, y: T, x: T, axis: Axes) -> T:
    return flip(g, axis)


@define(shape=_flip_shape, reference=np.flip, lower=_lower_flip, gradient=_flip_gradient, view=True)
def flip(x: T | Plain, axis: Axes = None, *, name: str | None = None) -> T:
    """Reverse the order of the elements along axes."""
    return apply("flip", x, axis=axis, name=name)


@define(
    reference=np.copy, lower=lambda lowering, x: lowering.copy(x, lowering.output()), gradient=_pass_gradient
)
def copy(x: T | Plain, *, name: str | None = None) -> T:
    """Return the same elements in new, C-ordered memory."""
    return apply("copy", x, name=name)


def _concatenate_shape(*shapes: Shape, axis: int) -> Shape:
    if not shapes:
        raise ValueError("expected at least one tensor")
    first, along = shapes[0], one_axis(axis, len(shapes[0]))
    for shape in shapes:
        expect_shape("every tensor to be", shape, (*first[:along], UNKNOWN, *first[along + 1 :]))
    return (*first[:along], sum(shape[along] for shape in shapes), *first[along + 1 :])


def _lower_concatenate(lowering: Lowering, *views: View, axis: int) -> View:
    if (result := lowering.concatenation_slot("concatenate")) is None:
        result = lowering.output(order=lowering.natural_order(lowering.types[0].shape, views))
    along, start = axis % result.ndim, 0
    for view in views:
        if not view.same_elements(goal := result.narrow(along, start, view.shape[along])):
            lowering.copy(view, goal)
        start += view.shape[along]
    return result


def _concatenate_gradient(g: T, y: T, *pieces: T, axis: int) -> list[T]:
    edges = itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0)
    return [g[index_along(axis % g.ndim, slice(*span))] for span in itertools.pairwise(edges)]


@define(
    shape=_concatenate_shape,
    dtype=promoted,
    reference=lambda *arrays, axis: np.concatenate(arrays, axis),
    lower=_lower_concatenate,
    gradient=_concatenate_gradient,
)
def concatenate(arrays: Sequence[T | Plain], axis: int | None = 0, *, name: str | None = None) -> T:
    """Join tensors along an existing axis."""
    if axis is None:
        return concatenate([ravel(x) for x in arrays], name=name)
    return apply("concatenate", *arrays, axis=axis, name=name)


def stack(arrays: Sequence[T | Plain], axis: int = 0, *, name: str | None = None) -> T:
    """Join tensors along a new axis."""
    return concatenate([expand_dims(x, axis) for x in arrays], axis, name=name)


def _split_count(indices_or_sections: int | Shape, axis: int) -> int:
    if isinstance(indices_or_sections, tuple):
        return len(indices_or_sections) + 1
    if integer(indices_or_sections, "the number of sections", 1) > 2**16:
        raise ValueError(f"expected at most 65536 sections, got {indices_or_sections}")
    return indices_or_sections


def _split_ranges(size: int, sections: int | Shape) -> list[tuple[int, int]]:
    if not isinstance(sections, tuple):
        if size % sections != 0:
            raise ValueError(f"expected an axis that divides into {sections} sections, got size {size}")
        return [(i * size // sections, size // sections) for i in range(sections)]
    if size is UNKNOWN:
        return [(0, UNKNOWN)] * (len(sections) + 1)
    edges = [0, *(integer(edge, "each index") for edge in sections), size]
    return [slice_range(size, slice(a, b))[:2] for a, b in itertools.pairwise(edges)]


def _split_shape(x: Shape, indices_or_sections: int | Shape, axis: int) -> list[Shape]:
    along = one_axis(axis, len(x))
    return [(*x[:along], size, *x[along + 1 :]) for _, size in _split_ranges(x[along], indices_or_sections)]


def _lower_split(lowering: Lowering, x: View, indices_or_sections: int | Shape, axis: int) -> list[View]:
    return [x.narrow(axis % x.ndim, *span) for span in _split_ranges(x.shape[axis], indices_or_sections)]


def _split_gradient(g: Sequence[T], y: Sequence[T], x: T, indices_or_sections: int | Shape, axis: int) -> T:
    joined = concatenate(g, axis)
    if joined.shape[axis] == x.shape[axis]:
        return joined
    # Indices out of order make pieces that overlap, whose gradients add up.
    indices = np.concatenate(np.split(np.arange(x.shape[axis]), indices_or_sections))
    return apply("take_gradient", joined, indices, shape=x.shape, axis=axis % x.ndim)


@define(
    shape=_split_shape,
    dtype=lambda x, **attrs: [x] * _split_count(**attrs),
    outputs=_split_count,
    reference=np.split,
    lower=_lower_split,
    gradient=_split_gradient,
    view=True,
)
def split(x: T | Plain, indices_or_sections: Sizes, axis: int = 0, *, name: str | None = None) -> Sequence[T]:
    """Cut `x` into equal sections, or at the given indices."""
    return apply("split", x, indices_or_sections=indices_or_sections, axis=axis, name=name)


def _tile_plan(x: Shape, reps: Sizes) -> tuple[Shape, Shape]:
    """Return the operand's shape and the counts of repeats, padded to the same rank."""
    counts = _sizes(reps, "each count", 0)
    rank = max(len(x), len(counts))
    return (1,) * (rank - len(x)) + x, (1,) * (rank - len(counts)) + counts


def _lower_tile(lowering: Lowering, x: View, reps: Sizes) -> View:
    shape, counts = _tile_plan(x.shape, reps)
    sizes = [n for pair in zip(counts, shape, strict=True) for n in pair]
    strides = [n for stride in x.spread(shape).strides for n in (0, stride)]
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    repeated = x.restride([sizes[i] for i in kept], [strides[i] for i in kept])
    return lowering.dense(repeated).reshape(lowering.types[0].shape)


def _tile_gradient(g: T, y: T, x: T, reps: Sizes) -> T:
    for axis, size in enumerate((1,) * (g.ndim - x.ndim) + x.shape):
        if g.shape[axis] != size:
            g = g.reshape((*g.shape[:axis], g.shape[axis] // size, size, *g.shape[axis + 1 :])).sum(axis=axis)
    return g.reshape(x.shape)


@define(
    shape=lambda x, reps: tuple(a * b for a, b in zip(*_tile_plan(x, reps), strict=True)),
    reference=np.tile,
    lower=_lower_tile,
    gradient=_tile_gradient,
)
def tile(x: T | Plain, reps: Sizes, *, name: str | None = None) -> T:
    """Repeat the whole of `x` along each axis."""
    return apply("tile", x, reps=reps, name=name)


def _repeat_shape(x: Shape, repeats: int, axis: int) -> Shape:
    along = one_axis(axis, len(x))
    return (*x[:along], x[along] * integer(repeats, "repeats", 0), *x[along + 1 :])


def _lower_repeat(lowering: Lowering, x: View, repeats: int, axis: int) -> View:
    result = lowering.output(order=x.order)
    after = axis % x.ndim + 1
    shape, step = (*x.shape[:after], repeats, *x.shape[after:]), result.strides[axis]
    strides = (*result.strides[: after - 1], step * repeats, step, *result.strides[after:])
    repeated = x.restride(shape, (*x.strides[:after], 0, *x.strides[after:]))
    lowering.copy(repeated, result.restride(shape, strides))
    return result


def _repeat_gradient(g: T, y: T, x: T, repeats: int, axis: int) -> T:
    after = axis % x.ndim + 1
    return g.reshape((*x.shape[:after], repeats, *x.shape[after:])).sum(axis=after)


@define(shape=_repeat_shape, reference=np.repeat, lower=_lower_repeat, gradient=_repeat_gradient)
def repeat(x: T | Plain, repeats: int, axis: int | None = None, *, name: str | None = None) -> T:
    """Repeat each element `repeats` times."""
    return apply("repeat", ravel(x) if axis is None else x, repeats=repeats, axis=axis or 0, name=name)


def _sizes_of(x: T) -> T:
    if None in (sizes := as_shape(x.shape)):
        raise NotKnown
    return constant_like(x, array_of_sizes(sizes, (len(sizes),)))


@define(expand=_sizes_of, dtype=lambda x: np.int64)
def shape(x: T | Plain, *, name: str | None = None) -> T:
    """Return the sizes of `x` as int64. In a graph they are constants from bind on."""
    return apply("shape", x, name=name)


def _full_like(x: T, fill_value: float, dtype: str | None) -> T:
    return broadcast_to(constant_like(x, np.full((), fill_value, dtype or x.dtype)), x.shape).copy()


@define(expand=_full_like, dtype=lambda x, fill_value, dtype: dtype or x)
def full_like(
    x: T | Plain, fill_value: float, dtype: DTypeLike | None = None, *, name: str | None = None
) -> T:
    """Return `fill_value` in the shape and dtype of `x`."""
    return apply("full_like", x, fill_value=fill_value, dtype=dtype_attribute(dtype), name=name)


def zeros_like(x: T | Plain, dtype: DTypeLike | None = None, *, name: str | None = None) -> T:
    """Return zeros in the shape and dtype of `x`."""
    return full_like(x, 0, dtype, name=name)


def ones_like(x: T | Plain, dtype: DTypeLike | None = None, *, name: str | None = None) -> T:
    """Return ones in the shape and dtype of `x`."""
    return full_like(x, 1, dtype, name=name)
