"""Ops that rearrange elements. Most are views, and cost nothing."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import UNKNOWN, NotKnown, Shape, apply, as_shape, constant_like, define
from treadle.graph.checks import broadcast, expect_shape, integer, one_axis, promoted, some_axes
from treadle.lowering.layout import reshaped_order, reshaped_strides

__all__ = [
    "broadcast_to", "concatenate", "copy", "expand_dims", "flatten", "flip", "full_like", "moveaxis",
    "ones_like", "ravel", "repeat", "reshape", "shape", "split", "squeeze", "stack", "swapaxes", "tile",
    "transpose", "zeros_like",
]  # fmt: skip


def _sizes(shape: Any, what: str, lowest: int) -> Shape:
    given = shape if isinstance(shape, tuple) else (shape,)
    return tuple(size if size is UNKNOWN else integer(size, what, lowest) for size in given)


def _lower_reshape(lowering: Any, x: Any, **attrs: Any) -> Any:
    shape = lowering.types[0].shape
    if (strides := reshaped_strides(x.shape, x.strides, shape)) is not None:
        return x.restride(shape, strides)
    result = lowering.output(order=reshaped_order(x.shape, x.strides, shape))
    lowering.copy(x, result.restride(x.shape, reshaped_strides(shape, result.strides, x.shape)))
    return result


def _reshaping(rule: Any) -> Any:
    """Define an op that keeps the elements in order, from its shape rule alone."""
    return define(
        shape=rule,
        reference=lambda x, **attrs: np.reshape(x, rule(np.shape(x), **attrs)),
        lower=_lower_reshape,
        view=True,
    )


def _reshape_shape(x: Shape, shape: Any) -> Shape:
    sizes = _sizes(shape, "each size", -1)
    total, stated = math.prod(x), math.prod(size for size in sizes if size is UNKNOWN or size != -1)
    if sizes.count(-1) > 1:
        raise ValueError(f"expected at most one size of -1, got {sizes}")
    if (stated == 0 or total % stated != 0) if -1 in sizes else stated != total:
        raise ValueError(f"expected a shape with {total} elements, got {sizes}")
    return tuple(total // stated if size == -1 else size for size in sizes)


@_reshaping(_reshape_shape)
def reshape(x: Any, shape: Any, *, name: str | None = None) -> Any:
    """Give `x` a new shape. One size may be -1."""
    return apply("reshape", x, shape=shape, name=name)


def ravel(x: Any, *, name: str | None = None) -> Any:
    """Return the elements in one dimension."""
    return reshape(x, -1, name=name)


def _flatten_shape(x: Shape, start: int) -> Shape:
    start = len(x) if start == len(x) else one_axis(start, len(x))
    return (*x[:start], math.prod(x[start:]))


@_reshaping(_flatten_shape)
def flatten(x: Any, start: int = 1, *, name: str | None = None) -> Any:
    """Join the axes from `start` on. By default, each item of a batch becomes a vector."""
    return apply("flatten", x, start=start, name=name)


def _squeeze_shape(x: Shape, axis: Any) -> Shape:
    if axis is None and any(size is UNKNOWN for size in x):
        raise NotKnown
    axes = [i for i, size in enumerate(x) if size == 1] if axis is None else some_axes(axis, len(x))
    if any(x[i] != 1 for i in axes):
        raise ValueError(f"expected size 1 on axis {axis}, got shape {x}")
    return tuple(size for i, size in enumerate(x) if i not in axes)


@_reshaping(_squeeze_shape)
def squeeze(x: Any, axis: Any = None, *, name: str | None = None) -> Any:
    """Remove axes of size 1."""
    return apply("squeeze", x, axis=axis, name=name)


def _expand_shape(x: Shape, axis: Any) -> Shape:
    added = axis if isinstance(axis, tuple) else (axis,)
    axes, sizes = some_axes(added, len(x) + len(added)), iter(x)
    return tuple(1 if i in axes else next(sizes) for i in range(len(x) + len(axes)))


@_reshaping(_expand_shape)
def expand_dims(x: Any, axis: Any, *, name: str | None = None) -> Any:
    """Insert axes of size 1."""
    return apply("expand_dims", x, axis=axis, name=name)


def _permuting(permutation: Any) -> Any:
    """Define an op that reorders axes, from the order that it gives an operand of some rank."""

    def reorder(items: Sequence[int], **attrs: Any) -> Shape:
        return tuple(items[axis] for axis in permutation(len(items), **attrs))

    return define(
        shape=reorder,
        reference=lambda x, **attrs: np.transpose(x, permutation(np.ndim(x), **attrs)),
        lower=lambda lowering, x, **attrs: x.restride(reorder(x.shape, **attrs), reorder(x.strides, **attrs)),
        view=True,
    )


def _transposed(rank: int, axes: Any) -> Sequence[int]:
    order = some_axes(axes, rank)
    if len(order) != rank:
        raise ValueError(f"expected an order for all {rank} axes, got {axes}")
    return order[::-1] if axes is None else order


@_permuting(_transposed)
def transpose(x: Any, axes: Any = None, *, name: str | None = None) -> Any:
    """Reorder the axes; by default, reverse them."""
    return apply("transpose", x, axes=axes, name=name)


def _swapped(rank: int, axis1: int, axis2: int) -> Sequence[int]:
    first, second = one_axis(axis1, rank), one_axis(axis2, rank)
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


@_permuting(_swapped)
def swapaxes(x: Any, axis1: int, axis2: int, *, name: str | None = None) -> Any:
    """Exchange two axes."""
    return apply("swapaxes", x, axis1=axis1, axis2=axis2, name=name)


def _moved(rank: int, source: Any, destination: Any) -> Sequence[int]:
    sources, places = some_axes(source, rank), some_axes(destination, rank)
    if len(sources) != len(places):
        raise ValueError(f"expected as many destinations as sources, got {destination} for {source}")
    others = (axis for axis in range(rank) if axis not in sources)
    return [sources[places.index(axis)] if axis in places else next(others) for axis in range(rank)]


@_permuting(_moved)
def moveaxis(x: Any, source: Any, destination: Any, *, name: str | None = None) -> Any:
    """Move axes to new positions."""
    return apply("moveaxis", x, source=source, destination=destination, name=name)


def _broadcast_shape(x: Shape, shape: Any) -> Shape:
    sizes = _sizes(shape, "each size", 0)
    expect_shape("a broadcast", broadcast(x, sizes), sizes)
    return sizes


@define(
    shape=_broadcast_shape,
    reference=np.broadcast_to,
    lower=lambda lowering, x, shape: x.spread(lowering.types[0].shape),
    view=True,
)
def broadcast_to(x: Any, shape: Any, *, name: str | None = None) -> Any:
    """Repeat `x` along new or unit axes."""
    return apply("broadcast_to", x, shape=shape, name=name)


def _flip_shape(x: Shape, axis: Any) -> Shape:
    some_axes(axis, len(x))
    return x


def _lower_flip(lowering: Any, x: Any, axis: Any) -> Any:
    axes = some_axes(axis, len(x.shape))
    strides = [-stride if i in axes else stride for i, stride in enumerate(x.strides)]
    return x.restride(x.shape, strides, sum((x.shape[i] - 1) * x.strides[i] for i in axes))


@define(shape=_flip_shape, reference=np.flip, lower=_lower_flip, view=True)
def flip(x: Any, axis: Any = None, *, name: str | None = None) -> Any:
    """Reverse the order of the elements along axes."""
    return apply("flip", x, axis=axis, name=name)


@define(reference=np.copy, lower=lambda lowering, x: lowering.copy(x, lowering.output()))
def copy(x: Any, *, name: str | None = None) -> Any:
    """Return the same elements in new, C-ordered memory."""
    return apply("copy", x, name=name)


def _concatenate_shape(*shapes: Shape, axis: int) -> Shape:
    if not shapes:
        raise ValueError("expected at least one tensor")
    first, along = shapes[0], one_axis(axis, len(shapes[0]))
    for shape in shapes:
        expect_shape("every tensor to be", shape, (*first[:along], UNKNOWN, *first[along + 1 :]))
    return (*first[:along], sum(shape[along] for shape in shapes), *first[along + 1 :])


def _lower_concatenate(lowering: Any, *views: Any, axis: int) -> Any:
    if (result := lowering.concatenation_slot("concatenate")) is None:
        result = lowering.output(order=lowering.natural_order(lowering.types[0].shape, views))
    along, start = axis % result.ndim, 0
    for view in views:
        if not view.same_elements(goal := result.narrow(along, start, view.shape[along])):
            lowering.copy(view, goal)
        start += view.shape[along]
    return result


@define(
    shape=_concatenate_shape,
    dtype=promoted,
    reference=lambda *arrays, axis: np.concatenate(arrays, axis),
    lower=_lower_concatenate,
)
def concatenate(arrays: Sequence[Any], axis: int | None = 0, *, name: str | None = None) -> Any:
    """Join tensors along an existing axis."""
    if axis is None:
        return concatenate([ravel(x) for x in arrays], name=name)
    return apply("concatenate", *arrays, axis=axis, name=name)


def stack(arrays: Sequence[Any], axis: int = 0, *, name: str | None = None) -> Any:
    """Join tensors along a new axis."""
    return concatenate([expand_dims(x, axis) for x in arrays], axis, name=name)


def _split_count(indices_or_sections: Any, axis: int) -> int:
    if isinstance(indices_or_sections, tuple):
        return len(indices_or_sections) + 1
    if integer(indices_or_sections, "the number of sections", 1) > 2**16:
        raise ValueError(f"expected at most 65536 sections, got {indices_or_sections}")
    return indices_or_sections


def _split_ranges(size: int, sections: Any) -> list[tuple[int, int]]:
    if not isinstance(sections, tuple):
        if size % sections != 0:
            raise ValueError(f"expected an axis that divides into {sections} sections, got size {size}")
        return [(i * size // sections, size // sections) for i in range(sections)]
    if size is UNKNOWN:
        return [(0, UNKNOWN)] * (len(sections) + 1)
    edges = [0, *(integer(edge, "each index") for edge in sections), size]
    return [(span.start, len(span)) for span in (range(size)[a:b] for a, b in itertools.pairwise(edges))]


def _split_shape(x: Shape, indices_or_sections: Any, axis: int) -> list[Shape]:
    along = one_axis(axis, len(x))
    return [(*x[:along], size, *x[along + 1 :]) for _, size in _split_ranges(x[along], indices_or_sections)]


def _lower_split(lowering: Any, x: Any, indices_or_sections: Any, axis: int) -> Any:
    return [x.narrow(axis % x.ndim, *span) for span in _split_ranges(x.shape[axis], indices_or_sections)]


@define(
    shape=_split_shape,
    dtype=lambda x, **attrs: [x] * _split_count(**attrs),
    outputs=_split_count,
    reference=np.split,
    lower=_lower_split,
    view=True,
)
def split(x: Any, indices_or_sections: Any, axis: int = 0, *, name: str | None = None) -> Any:
    """Cut `x` into equal sections, or at the given indices."""
    return apply("split", x, indices_or_sections=indices_or_sections, axis=axis, name=name)


def _tile_plan(x: Shape, reps: Any) -> tuple[Shape, Shape]:
    counts = _sizes(reps, "each count", 0)
    rank = max(len(x), len(counts))
    return (1,) * (rank - len(x)) + x, (1,) * (rank - len(counts)) + counts


def _lower_tile(lowering: Any, x: Any, reps: Any) -> Any:
    shape, counts = _tile_plan(x.shape, reps)
    sizes = [n for pair in zip(counts, shape, strict=True) for n in pair]
    strides = [n for stride in x.spread(shape).strides for n in (0, stride)]
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    return lowering.dense(x.restride([sizes[i] for i in kept], [strides[i] for i in kept])).reshape(
        lowering.types[0].shape
    )


@define(
    shape=lambda x, reps: tuple(a * b for a, b in zip(*_tile_plan(x, reps), strict=True)),
    reference=np.tile,
    lower=_lower_tile,
)
def tile(x: Any, reps: Any, *, name: str | None = None) -> Any:
    """Repeat the whole of `x` along each axis."""
    return apply("tile", x, reps=reps, name=name)


def _repeat_shape(x: Shape, repeats: int, axis: int) -> Shape:
    along = one_axis(axis, len(x))
    return (*x[:along], x[along] * integer(repeats, "repeats", 0), *x[along + 1 :])


def _lower_repeat(lowering: Any, x: Any, repeats: int, axis: int) -> Any:
    result = lowering.output(order=x.order)
    after = axis % x.ndim + 1
    shape, step = (*x.shape[:after], repeats, *x.shape[after:]), result.strides[axis]
    goal = result.restride(
        shape, (*result.strides[: after - 1], step * repeats, step, *result.strides[after:])
    )
    lowering.copy(x.restride(shape, (*x.strides[:after], 0, *x.strides[after:])), goal)
    return result


@define(shape=_repeat_shape, reference=np.repeat, lower=_lower_repeat)
def repeat(x: Any, repeats: int, axis: int | None = None, *, name: str | None = None) -> Any:
    """Repeat each element `repeats` times."""
    return apply("repeat", ravel(x) if axis is None else x, repeats=repeats, axis=axis or 0, name=name)


@define(expand=lambda x: constant_like(x, np.array(as_shape(x.shape), np.int64)))
def shape(x: Any, *, name: str | None = None) -> Any:
    """Return the sizes of `x` as int64. In a graph they are constants from bind on."""
    return apply("shape", x, name=name)


@define(
    expand=lambda x, fill_value, dtype: broadcast_to(
        constant_like(x, np.full((), fill_value, dtype or x.dtype)), x.shape
    ).copy()
)
def full_like(x: Any, fill_value: float, dtype: Any = None, *, name: str | None = None) -> Any:
    """Return `fill_value` in the shape and dtype of `x`."""
    return apply(
        "full_like",
        x,
        fill_value=fill_value,
        dtype=None if dtype is None else np.dtype(dtype).name,
        name=name,
    )


def zeros_like(x: Any, dtype: Any = None, *, name: str | None = None) -> Any:
    """Return zeros in the shape and dtype of `x`."""
    return full_like(x, 0, dtype, name=name)


def ones_like(x: Any, dtype: Any = None, *, name: str | None = None) -> Any:
    """Return ones in the shape and dtype of `x`."""
    return full_like(x, 1, dtype, name=name)
