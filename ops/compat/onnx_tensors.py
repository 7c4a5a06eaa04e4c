"""ONNX's ways to reshape, index and make tensors. Most become ordinary ops at bind, when shapes are known."""

import itertools
import math
from typing import Any

import numpy as np

from treadle.graph import UNKNOWN, Axes, Op, Shape, T, add_op, apply, as_dtype, get
from treadle.graph.checks import broadcast, expect_rank, expect_shape, integer, one_axis, some_axes
from treadle.graph.sizes import computed
from treadle.graph.types import MAX_ELEMENTS
from treadle.kernels import Kernel
from treadle.kernels.arguments.selection import Progression
from treadle.lowering import Lowering, View
from treadle.lowering.layout import ceil_div

from ..composite import Ints, Number, along, composite, full, integers, number
from ..indexing import pad, take_along_axis
from ..shapes import broadcast_to, expand_dims, split
from .numpy_ops import in_numpy
from .scatter import check_other_axes

# Shapes


@composite()
def reshape_keeping(x: T, shape: Ints) -> T:
    """Reshape, where a size of 0 keeps that of the same axis."""
    sizes = integers(shape, "each size")
    if 0 in sizes[x.ndim :]:
        raise ValueError(f"expected a size of 0 only on the first {x.ndim} axes, got {sizes}")
    return x.reshape(tuple(size or x.shape[axis] for axis, size in enumerate(sizes)))


@composite()
def as_matrix(x: T, axis: int) -> T:
    """Join the axes before `axis`, and those from it on."""
    cut = x.ndim if axis == x.ndim else one_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:cut]), math.prod(x.shape[cut:]))


@composite()
def vector_as_column(x: T) -> T:
    """Stand a vector up, to give one value for each row of a matrix. Leave anything else as it is."""
    return x[:, None] if x.ndim == 1 and x.size > 1 else x


@composite()
def with_channels(x: T) -> T:
    """Make a vector a batch with one channel. Leave anything else as it is."""
    return x[:, None] if x.ndim == 1 else x


@composite()
def shaped_like(x: T, like: T) -> T:
    """Reshape to the shape of `like`, adding no node where `x` has that already."""
    return x if x.shape == like.shape else x.reshape(like.shape)


@composite()
def broadcast_with(x: T, shape: Ints) -> T:
    """Broadcast as an operation with a tensor of `shape` would."""
    return broadcast_to(x, broadcast(x.shape, integers(shape, "each size")))


def _count(count: int, **_: object) -> int:
    if integer(count, "the number of parts", 1) > 2**16:
        raise ValueError(f"expected at most 65536 parts, got {count}")
    return count


@composite(dtype=lambda x, count, **_: [x] * count, outputs=_count)
def split_sizes(x: T, sizes: Ints | None, count: int, axis: int) -> list[T]:
    """Cut an axis into parts of the given sizes. Without any, all are equal but for a shorter last one."""
    total = x.shape[one_axis(axis, x.ndim)]
    if sizes is None:
        sizes = (ceil_div(total, count),) * (count - 1)
        sizes += (total - sum(sizes),)
    sizes = integers(sizes, "each size")
    if len(sizes) != count or sum(sizes) != total or min(sizes) < 0:
        raise ValueError(f"expected {count} sizes that add up to {total}, got {sizes}")
    return list(split(x, tuple(itertools.accumulate(sizes[:-1])), axis))


@composite()
def channels_to_blocks(x: T, size: int, blocks_first: bool) -> T:
    """Spread channels over blocks of pixels. With `blocks_first`, the place in a block varies slowest."""
    expect_rank("images", x.shape, 4)
    batch, channels, height, width = x.shape
    depth = channels // integer(size, "the block size", 1) ** 2
    if blocks_first:
        blocks = x.reshape(batch, size, size, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, size, size, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * size, width * size)


@composite()
def blocks_to_channels(x: T, size: int, blocks_first: bool) -> T:
    """The inverse of `channels_to_blocks`."""
    expect_rank("images", x.shape, 4)
    batch, depth = x.shape[:2]
    height, width = (extent // integer(size, "the block size", 1) for extent in x.shape[2:])
    order = (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4)
    blocks = x.reshape(batch, depth, height, size, width, size).transpose(order)
    return blocks.reshape(batch, depth * size * size, height, width)


@composite()
def pad_or_crop(x: T, pads: Ints, axes: Axes, mode: str, value: Number | tuple[()] | None) -> T:
    """Pad by all the amounts before, then all those after. A negative amount removes elements first."""
    chosen, amounts = some_axes(axes, x.ndim), integers(pads, "each padding")
    if len(amounts) != 2 * len(chosen):
        raise ValueError(f"expected {2 * len(chosen)} paddings, got {amounts}")
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        size = x.shape[axis]
        start, stop = -before if before < 0 else 0, size + after if after < 0 else size
        if size + before + after < 0:
            raise ValueError(f"expected to remove at most {size} elements, got paddings {before} and {after}")
        if start > stop:  # nothing of `x` is left, only a part of the padding
            start, stop, before, after = 0, 0, size + before + after, 0
        x = x if (start, stop) == (0, size) else along(x, axis, slice(start, stop))
        widths[axis] = 0 if before < 0 else before, 0 if after < 0 else after
    fill = 0 if value is None or value == () else number(value, "the value")
    return pad(x, widths, mode, fill)  # even by nothing, since that may hold at some sizes only


# Indexing


def _within(position: int, size: int) -> int:
    return 0 if position < 0 else min(position, size)


def _bounded(start: int, stop: int, step: int, size: int) -> slice:
    if step == 0:
        raise ValueError("expected steps other than 0")
    first, end = (position + size if position < 0 else position for position in (start, stop))
    step = max(-MAX_ELEMENTS, min(step, MAX_ELEMENTS))
    if step > 0:
        return slice(_within(first, size), _within(end, size), step)
    return slice(_within(first, size), None if end < 0 else _within(end, size), step)


@composite()
def slice_axes(x: T, starts: Shape, stops: Shape, axes: Shape | None, steps: Shape | None) -> T:
    """Slice some axes, by default the first ones. Starts and stops beyond an axis are moved to its ends."""
    if not all(isinstance(items, tuple) for items in (starts, stops, steps or ())):
        raise TypeError(f"expected lists of starts, stops and steps, got {starts}, {stops} and {steps}")
    chosen = some_axes(tuple(range(len(starts))) if axes is None else axes, x.ndim)
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(stops) == len(chosen) == len(steps):
        raise ValueError(f"expected as many stops, axes and steps as starts, got {stops}, {axes} and {steps}")
    index = [slice(None)] * x.ndim
    for axis, start, stop, step in zip(chosen, starts, stops, steps, strict=True):
        index[axis] = _bounded(start, stop, step, x.shape[axis])
    return x[tuple(index)]


@composite(expects={1: "int64"})
def gather_elements(x: T, indices: T, axis: int) -> T:
    """As `take_along_axis`, but the indices may be shorter than `x` on the other axes."""
    expect_rank("indices", indices.shape, x.ndim)
    axis = one_axis(axis, x.ndim)
    check_other_axes(x.shape, indices.shape, axis)
    corner = tuple(slice(None if i == axis else count) for i, count in enumerate(indices.shape))
    return take_along_axis(x[corner], indices, axis)


@composite(dtype=lambda indices, **_: np.bool_)
def one_hot(indices: T, depth: Number, axis: int) -> T:
    """Return bools along a new axis, true at each index. One below zero counts from the end."""
    count = integer(int(number(depth, "the depth")), "the depth", 0)
    axis = one_axis(axis, indices.ndim + 1)
    places = range_like(indices, 0, count, 1).reshape(count, *[1] * (indices.ndim - axis))
    return expand_dims(apply("where", indices < 0, indices + count, indices), axis) == places


def _float_range_length(start: float, stop: float, step: float) -> int:
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"expected finite numbers and a step other than 0, got {start}, {stop} and {step}")
    return max(math.ceil((stop - start) / step), 0)


def _range_length(start: float, stop: float, step: float, dtype: str) -> tuple[int]:
    if any(item is UNKNOWN for item in (start, stop, step)):
        return (UNKNOWN,)
    if not all(isinstance(item, int | float) for item in (start, stop, step)):
        raise TypeError(f"expected one number for each limit of a range, got {start}, {stop} and {step}")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and step:
        return (max(-((start - stop) // step), 0),)
    return (computed(_float_range_length, start, stop, step, low=0),)


def _lower_progression(
    lowering: Lowering, like: View, start: Any, stop: Any, step: Any, dtype: str
) -> View | None:
    is_whole = isinstance(start, int) and isinstance(step, int)
    if is_whole and not all(-(2**62) < number < 2**62 for number in (start, step)):
        return None
    y = lowering.empty(lowering.types[0].shape, np.int64 if is_whole else np.float64)
    whole, real = ((start, step), (0.0, 0.0)) if is_whole else ((0, 0), (start * 1.0, step * 1.0))
    args = Progression(
        y=y, count=y.size, start=whole[0], step=whole[1], real_start=real[0], real_step=real[1]
    )
    lowering.step(Kernel("selection", "progression", y.dtype.name), args, [y], cost=0.3 * y.size)
    return lowering.dense(y, dtype=dtype)


@in_numpy(
    lambda like, **attrs: _range_length(**attrs), lambda like, dtype, **_: dtype, lower=_lower_progression
)
def progression(like: np.ndarray, start: float, stop: float, step: float, dtype: str) -> np.ndarray:
    """Count from `start` towards `stop`. The operand is not read."""
    return (start + np.arange(*_range_length(start, stop, step, dtype)) * step).astype(dtype)


get("progression").counts, get("progression").hidden = ("start", "stop", "step"), (0,)


@composite()
def range_like(like: T, start: Number, stop: Number, step: Number) -> T:
    """Count from `start` towards `stop` in the dtype of `like`."""
    start, stop, step = number(start, "the start"), number(stop, "the end"), number(step, "the step")
    # The constant operand lets a short range fold at bind, while a long one takes memory only in a run.
    return apply("progression", full(like, (), 0), dtype=like.dtype.name, start=start, stop=stop, step=step)


# Others


def _bitcast_dtype(x: np.dtype, dtype: str) -> np.dtype:
    if as_dtype(dtype).itemsize != x.itemsize:
        raise TypeError(f"expected a dtype of {x.itemsize} bytes, as {x} has, got {dtype}")
    return as_dtype(dtype)


def _bitcast_reference(x: np.ndarray, dtype: str) -> np.ndarray:
    return x.view(np.uint8) != 0 if as_dtype(dtype).kind == "b" else x.view(dtype)


add_op(Op("bitcast", dtype=_bitcast_dtype, reference=_bitcast_reference))


@composite()
def align_with(values: T, x: T, axis: int, block: int) -> T:
    """Shape one value, or one for each index or block of an axis, to broadcast with `x`."""
    if values.size == 1 and (values.ndim <= 1 or not block):
        return values.reshape(())
    axis = one_axis(axis, x.ndim)
    if not block:
        expect_shape("one value for each index", values.shape, (x.shape[axis],))
        return values.reshape(-1, *[1] * (x.ndim - axis - 1))
    blocks = ceil_div(x.shape[axis], integer(block, "the block size", 1))
    expect_shape("one value for each block", values.shape, (*x.shape[:axis], blocks, *x.shape[axis + 1 :]))
    return values.take(np.arange(x.shape[axis]) // block, axis)
