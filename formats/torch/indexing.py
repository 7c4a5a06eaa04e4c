"""ATen's gathers and scatters."""

import functools
from collections.abc import Sequence

import numpy as np

from treadle.graph import Expression, apply
from treadle.ops import functions as f
from treadle.ops.selection import indices_of

from ..expressions import constant
from .shapes import bounds
from .table import Call, Unsupported, translates
from .values import (
    Int,
    Scalar,
    Slot,
    along,
    are_same,
    cast,
    counting,
    example,
    on_axis,
    reshaped,
    size_of,
    sizes_of,
    spread,
    spread_like,
    stated,
    wide,
    with_an_axis,
)

_REDUCTIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}
_BELOW_ANY_AXIS = -(2**63)


def from_the_start(indices: Expression) -> Expression:
    """Return indices of which a negative one is an error, where our ops would count it from the end."""
    indices = cast(indices, np.int64)
    return f.where(indices < 0, _BELOW_ANY_AXIS, indices)


# Gathers


@translates("embedding")
def _embedding(table: Expression, indices: Expression, *for_gradient: object) -> Expression:
    return f.take(table, from_the_start(indices), 0)


@translates("index_select")
def _index_select(x: Expression, dim: int, indices: Expression) -> Expression:
    return f.take(with_an_axis(x), from_the_start(with_an_axis(indices)), dim)


@translates("take")
def _take(x: Expression, indices: Expression) -> Expression:
    return f.take(x.ravel(), indices, 0)


@translates("gather")
def _gather(x: Expression, dim: int, indices: Expression) -> Expression:
    if 0 in indices.shape:
        return spread_like(constant(0, x.dtype), indices)
    return apply("gather_elements", with_an_axis(x), from_the_start(with_an_axis(indices)), axis=dim)


@translates("nonzero")
def _nonzero(x: Expression) -> Expression:
    return _true_places(with_an_axis(x)).T[:, : x.ndim]


def _true_places(mask: Expression) -> Expression:
    return stated(indices_of(mask), [mask.ndim, None])


@translates("masked_select")
def _masked_select(x: Expression, mask: Expression) -> Expression:
    both = f.where(mask, x, x)
    return f.take(spread_like(x, both).ravel(), _true_places(spread_like(mask, both).ravel())[0], 0)


def _by_axis(indices: Sequence[Slot]) -> dict[int, Expression]:
    """Return the integers that index each axis. A mask stands for those of its true elements."""
    flat: list[Slot] = []
    for index in indices:
        if index is None or index.dtype not in (np.bool_, np.uint8):
            flat.append(None if index is None else cast(index, np.int64))
        elif not index.ndim:
            raise Unsupported("a mask that is a scalar")
        else:
            places = _true_places(index)
            flat += [places[axis] for axis in range(index.ndim)]
    return {axis: index for axis, index in enumerate(flat) if index is not None}


def _tuples(indices: dict[int, Expression]) -> Expression:
    """Return indices broadcast together, and side by side on a last axis."""
    together = functools.reduce(f.add, indices.values())
    return f.stack([spread_like(x, together) if len(indices) > 1 else x for x in indices.values()], -1)


def _place_of(axes: Sequence[int]) -> int:
    """Return where the indices' axes go: in the place of those that they index, if these are neighbours."""
    return axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _is_grid(indices: dict[int, Expression]) -> bool:
    """Return whether neighbouring axes have indices that each vary along one axis of their own, in order."""
    count = len(indices)
    shapes = [(1,) * (count - x.ndim) + x.shape for x in indices.values()]
    return (
        max(indices) - min(indices) == count - 1
        and max(x.ndim for x in indices.values()) == count
        and all(size == 1 for i, shape in enumerate(shapes) for j, size in enumerate(shape) if i != j)
    )


@translates("index.Tensor _unsafe_index.Tensor")
def _index(x: Expression, given: Sequence[Slot]) -> Expression:
    indices = _by_axis(given)
    axes = list(indices)
    if len(axes) == 1:
        return f.take(x, indices[axes[0]], axes[0])
    if _is_grid(indices):
        for axis in reversed(axes):
            x = f.take(x, indices[axis].ravel(), axis)
        return x
    tuples = _tuples(indices)
    front = f.moveaxis(x, axes, range(len(axes))) if axes[-1] >= len(axes) else x
    found, place, rank = apply("gather_tuples", front, tuples, batch_axes=0), _place_of(axes), tuples.ndim - 1
    return f.moveaxis(found, range(rank), range(place, place + rank)) if place and rank else found


# Scatters


@translates("index_put _unsafe_index_put")
def _index_put(x: Expression, given: Sequence[Slot], values: Expression, accumulate: bool) -> Expression:
    values, mask = cast(values, x.dtype), given[-1]
    is_masked = mask is not None and mask.dtype.kind == "b" and all(index is None for index in given[:-1])
    if mask is not None and is_masked and not values.ndim:  # which needs no count of the true elements
        after = x.ndim - (len(given) - 1) - mask.ndim
        mask = f.expand_dims(mask, range(mask.ndim, mask.ndim + after))
        return f.where(mask, x + values if accumulate else values, x)
    indices = _by_axis(given)
    axes, tuples = list(indices), _tuples(indices)
    place, rank, first = _place_of(axes), tuples.ndim - 1, range(len(axes))
    front = f.moveaxis(x, axes, first) if axes[-1] >= len(axes) else x
    named = apply("gather_tuples", front, tuples, batch_axes=0)
    while values.ndim > named.ndim:
        values = values[0]
    if place and rank:
        own, usual = range(rank), range(place, place + rank)
        values = f.moveaxis(spread_like(values, f.moveaxis(named, own, usual)), usual, own)
    reduction = "add" if accumulate else "none"
    result = apply("scatter_tuples", front, tuples, spread_like(values, named), reduction=reduction)
    return result if front is x else f.moveaxis(result, first, axes)


def _scattered(x: Expression, dim: int, indices: Expression, source: Scalar, reduction: str) -> Expression:
    """The source may be a number, or larger than the indices."""
    if 0 in indices.shape:
        return x
    dtype = x.dtype if reduction == "none" else wide(x.dtype)
    x, indices, updates = with_an_axis(cast(x, dtype)), with_an_axis(indices), cast(source, dtype)
    for axis, size in enumerate(updates.shape):
        if size is None or size != indices.shape[axis]:
            updates = along(updates, axis, (None, size_of(indices, axis), None))
    updates = updates if updates.ndim else spread_like(updates, indices)
    return apply("scatter_along_axis", x, from_the_start(indices), updates, axis=dim, reduction=reduction)


@translates("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(x: Expression, dim: int, indices: Expression, source: Scalar, *, reduce: str = "") -> Expression:
    return _scattered(x, dim, indices, source, _REDUCTIONS[reduce] if reduce else "none")


@translates("scatter_add")
def _scatter_add(x: Expression, dim: int, indices: Expression, source: Expression) -> Expression:
    return _scattered(x, dim, indices, source, "add")


def _neutral(reduction: str, dtype: np.dtype) -> float:
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max
    return reduction == "min" if dtype.kind == "b" else -np.inf if reduction == "max" else np.inf


@translates("scatter_reduce.two")
def _scatter_reduce(
    x: Expression, dim: int, indices: Expression, source: Expression, how: str, *, include_self: bool
) -> Expression:
    reduction = "add" if how == "mean" else _REDUCTIONS[how]
    start = x if include_self else _scattered(x, dim, indices, _neutral(reduction, x.dtype), "none")
    total = _scattered(start, dim, indices, source, reduction)
    if how != "mean":
        return total
    counts = _scattered(spread_like(constant(int(include_self)), x), dim, indices, 1, "add")
    counts = cast(f.maximum(counts, 1), total.dtype)
    return total / counts if x.dtype.kind == "f" else total // counts


@translates("slice_scatter")
def _slice_scatter(
    x: Expression, source: Expression, dim: int, start: Int | None, end: Int | None, step: Int, *, call: Call
) -> Expression:
    source, part = cast(source, x.dtype), bounds(start, end, step)
    if are_same(*[example(operand).shape for operand in call.node.args[:2]]):
        return source
    if part[2] is not None:
        return _index_put(
            x, [*[None] * (dim % x.ndim), along(counting(size_of(x, dim)), 0, part)], source, False
        )
    before = [] if part[0] is None else [along(x, dim, (None, part[0], None))]
    taken = size_of(source, dim) + (size_of(before[0], dim) if before else 0)
    after = [] if part[1] is None else [along(x, dim, (taken, None, None))]
    return f.concatenate([*before, source, *after], dim)


@translates("select_scatter")
def _select_scatter(x: Expression, source: Expression, dim: int, index: Int) -> Expression:
    places = counting(size_of(x, dim))
    chosen = on_axis(places == along(places, 0, index), dim, x.ndim)
    return f.where(chosen, f.expand_dims(cast(source, x.dtype), dim), x)


@translates("diagonal_scatter")
def _diagonal_scatter(x: Expression, source: Expression, offset: int, first: int, second: int) -> Expression:
    places = counting(size_of(source, -1))
    indices = [*[None] * (x.ndim - 2), places + max(-offset, 0), places + max(offset, 0)]
    result = _index_put(f.moveaxis(x, (first, second), (-2, -1)), indices, source, False)
    return f.moveaxis(result, (-2, -1), (first, second))


@translates("masked_scatter")
def _masked_scatter(x: Expression, mask: Expression, source: Expression) -> Expression:
    """Each true element takes the next of the source. The others read a spare one in front of those."""
    both = f.where(mask, x, x)
    mask = spread_like(mask, both)
    places = reshaped(f.cumsum(mask.ravel(), 0, np.int64), sizes_of(both))
    return f.where(mask, f.take(f.concatenate([constant([0], x.dtype), source.ravel()]), places, 0), x)


@translates("index_reduce")
def _index_reduce(
    x: Expression, dim: int, indices: Expression, source: Expression, how: str, *, include_self: bool
) -> Expression:
    source = with_an_axis(source)
    places = spread_like(on_axis(with_an_axis(indices), dim, source.ndim), source)
    return _scatter_reduce(x, dim, places, source, how, include_self=include_self)


@translates("_embedding_bag _embedding_bag_forward_only")
def _embedding_bags(
    table: Expression, indices: Expression, starts: Expression, by_frequency: bool, mode: int, sparse: bool,
    weights: Slot, has_end: bool, padding: int, *, call: Call,
) -> list[Slot]:  # fmt: skip
    """The mode is 0 for a sum, 1 for a mean and 2 for the largest. Left-out rows go to a spare, last bag."""
    if any(user.users and user.args[1] for user in call.node.users):
        raise Unsupported("the results for its backward pass")
    count, places = size_of(starts, 0) - has_end, counting(size_of(indices, 0))
    marks = _scattered(spread(constant(0), [size_of(indices, 0) + 1]), 0, starts, 1, "add")
    bags = f.take(f.cumsum(marks, 0), places, 0) - 1
    bags = f.where(f.equal(indices, padding), count, bags) if padding >= 0 else bags
    rows = cast(_embedding(table, indices), wide(table.dtype))
    rows = rows if weights is None else rows * weights[:, None]
    blank = spread(constant(0, rows.dtype), [count + 1, size_of(table, 1)])
    totals = _index_reduce(blank, 0, bags, rows, ("sum", "mean", "amax")[mode], include_self=mode == 0)
    return [along(stated(totals, blank.shape), 0, (None, count, None)), None, None, None]
