"""Gradients of ops that move elements: each moves the gradient back."""

import itertools
import math
from typing import Any

import numpy as np

from treadle.graph import apply, constant_like, define, get, set_gradient
from treadle.graph.checks import one_axis

from . import functions as f
from .indexing import decode_index, pad_widths

for _name in ("reshape", "flatten", "squeeze", "expand_dims"):
    set_gradient(_name)(lambda g, y, x, **attrs: g.reshape(x.shape))
for _name in ("copy", "broadcast_to", "dropout"):
    set_gradient(_name)(lambda g, y, x, **attrs: g)
set_gradient("flip")(lambda g, y, x, axis: f.flip(g, axis))
set_gradient("split")(lambda g, y, x, indices_or_sections, axis: _unsplit(g, x, indices_or_sections, axis))


def _unpermute(op: str) -> Any:
    def rule(g: Any, y: Any, x: Any, **attrs: Any) -> Any:
        order = get(op).shape(tuple(range(x.ndim)), **attrs)
        return g.transpose(np.argsort(order).astype(int))

    return rule


for _name in ("transpose", "swapaxes", "moveaxis"):
    set_gradient(_name)(_unpermute(_name))


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """Return the index that takes `part` of one axis, counted from the front."""
    return (*[slice(None)] * axis, part)


@set_gradient("concatenate")
def _concatenate(g: Any, y: Any, *pieces: Any, axis: int) -> Any:
    edges = itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0)
    return [g[along(axis % g.ndim, slice(*span))] for span in itertools.pairwise(edges)]


def _unsplit(g: Any, x: Any, sections: Any, axis: int) -> Any:
    if sum(piece.shape[axis] for piece in g) == x.shape[axis]:
        return f.concatenate(g, axis)
    # Indices out of order make pieces that overlap.
    indices = np.concatenate(np.split(np.arange(x.shape[axis]), sections))
    return _added_at(f.concatenate(g, axis), indices, x, axis)


@set_gradient("tile")
def _tile(g: Any, y: Any, x: Any, reps: Any) -> Any:
    for axis, size in enumerate((1,) * (g.ndim - x.ndim) + x.shape):
        if g.shape[axis] != size:
            g = g.reshape((*g.shape[:axis], g.shape[axis] // size, size, *g.shape[axis + 1 :])).sum(axis=axis)
    return g.reshape(x.shape)


@set_gradient("repeat")
def _repeat(g: Any, y: Any, x: Any, repeats: int, axis: int) -> Any:
    after = axis % x.ndim + 1
    return g.reshape((*x.shape[:after], repeats, *x.shape[after:])).sum(axis=after)


def _placed_shape(g: Any, shape: Any, index: Any) -> Any:
    if get("getitem").shape(shape, index=index) != list(g):
        raise ValueError(f"expected values that fill index {index} of shape {shape}, got {g}")
    return shape


def _lower_placed(lowering: Any, g: Any, shape: Any, index: Any) -> Any:
    result = lowering.copy(
        lowering.constant(0, g.dtype), lowering.output(order=lowering.natural_order(shape, [g]))
    )
    lowering.copy(g, result[decode_index(index)])
    return result


def _placed(g: np.ndarray, shape: Any, index: Any) -> np.ndarray:
    result = np.zeros(shape, g.dtype)
    result[decode_index(index)] = g
    return result


@define(shape=_placed_shape, reference=_placed, lower=_lower_placed)
def getitem_gradient(g: Any, shape: Any, index: Any) -> Any:
    """Return zeros of `shape` with `g` at an encoded basic index."""
    return apply("getitem_gradient", g, shape=shape, index=index)


set_gradient("getitem")(lambda g, y, x, index: getitem_gradient(g, x.shape, index))


def _add_rows(g: np.ndarray, indices: np.ndarray, shape: Any, axis: int) -> np.ndarray:
    result = np.zeros(shape, g.dtype)
    np.add.at(result, along(axis, indices.astype(np.int64)), g)
    return result


@define(shape=lambda g, indices, shape, axis: shape, reference=_add_rows)
def take_gradient(g: Any, indices: Any, shape: Any, axis: int) -> Any:
    """Return zeros of `shape` with slices of `g` added at `indices` of an axis."""
    return apply("take_gradient", g, indices, shape=shape, axis=one_axis(axis, len(shape)))


def _added_at(g: Any, indices: Any, x: Any, axis: int) -> Any:
    return take_gradient(g, indices, x.shape, axis)


set_gradient("take")(lambda g, y, x, indices, axis: (_added_at(g, indices, x, axis), None))


def filled(like: Any, shape: Any, value: float = 0) -> Any:
    """Return a constant of `like`'s dtype that takes no memory."""
    return constant_like(like, np.broadcast_to(like.dtype.type(value), shape))


def scattered(g: Any, indices: Any, size: int, axis: int) -> Any:
    """Return the gradient of `take_along_axis` from an axis of `size`."""
    shape = list(g.shape)
    shape[axis] = size
    indices = f.broadcast_to(indices, g.shape)
    return apply("scatter_along_axis", filled(g, shape), indices, g, axis=axis, reduction="add")


@set_gradient("take_along_axis")
def _take_along_axis(g: Any, y: Any, x: Any, indices: Any, axis: int) -> Any:
    axis, size = axis % x.ndim, x.shape[axis]
    lines = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if all(i == axis or lines[i] == g.shape[i] for i in range(x.ndim)):
        return scattered(g, indices, size, axis), None
    # `x` was broadcast. Adding at flat positions spares a gradient for each of its repeats.
    inner = math.prod(x.shape[axis + 1 :])
    starts = np.add.outer(np.arange(math.prod(x.shape[:axis])) * size * inner, np.arange(inner))
    places = indices.astype(np.int64) % size * inner + starts.reshape(lines)
    return take_gradient(g, places, (math.prod(x.shape),), 0).reshape(x.shape), None


set_gradient("topk")(lambda g, y, x, axis, **attrs: scattered(g[0], y[1], x.shape[axis], axis))


@set_gradient("gather_tuples")
def _gather_tuples(g: Any, y: Any, x: Any, indices: Any, batch_axes: int) -> Any:
    places = np.moveaxis(np.indices(indices.shape[:-1])[:batch_axes], 0, -1)
    whole = f.concatenate([places.astype(np.int64), indices.astype(np.int64)], -1)
    return apply("scatter_tuples", filled(g, x.shape), whole, g, reduction="add"), None


@set_gradient("pad")
def _pad(g: Any, y: Any, x: Any, pad_width: Any, mode: Any, constant_values: float) -> Any:
    for axis, (size, pair) in enumerate(zip(x.shape, pad_widths(pad_width, x.ndim), strict=True)):
        if mode == "constant":
            g = g[along(axis, slice(pair[0], pair[0] + size))]
        elif sum(pair):
            shape = (*g.shape[:axis], size, *g.shape[axis + 1 :])
            g = take_gradient(g, np.pad(np.arange(size), pair, mode), shape, axis)
    return g
