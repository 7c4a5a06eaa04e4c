"""The ops behind ONNX's sequences and optionals, which a graph holds as a few ordinary tensors.

Tensors of any shapes are *packed* as one vector of all their elements, and a table with a row for each: its
sizes, then -1 up to the highest rank. Elements are moved only by `take` and views, so gradients pass.
"""

import math
from collections.abc import Sequence

import numpy as np

from treadle.graph import Shape, T, apply, constant_like
from treadle.graph.checks import expect_rank, expect_shape, integer, one_axis
from treadle.graph.sizes import array_of_sizes, from_sizes
from treadle.graph.types import MAX_RANK
from treadle.lowering.layout import ceil_div

from ..composite import Ints, Number, composite, counting, integers, number
from ..elementwise import where
from ..shapes import broadcast_to, concatenate, moveaxis
from .numpy_ops import in_numpy


def _int64(*_: object, **attrs: object) -> type:
    return np.int64


def row_of(shape: Sequence[int]) -> list[int]:
    """Return the row of a table that stands for a shape."""
    return [*shape, *[-1] * (MAX_RANK - len(shape))]


def shape_in(row: Sequence[int]) -> Shape:
    """Return the shape that a row of a table stands for."""
    return tuple(int(size) if isinstance(size, np.integer) else size for size in row if size >= 0)


def _sizes(like: T, sizes: Sequence[int], shape: Shape) -> T:
    return constant_like(like, array_of_sizes(sizes, shape))


# Splitting


def _even_sizes(total: int, size: int) -> np.ndarray:
    return np.minimum(size, total - np.arange(0, total, size))


@composite(dtype=lambda x, **_: [np.int64] * 2, outputs=lambda **_: 2)
def part_sizes(x: T, split: Ints, axis: int) -> list[T]:
    """Return the sizes of the parts of an axis, and the size that all of them have, or else -1.

    `split` lists the sizes, or is that of every part but a shorter last one.
    """
    total = x.shape[one_axis(axis, x.ndim)]
    if not isinstance(split, tuple):
        count = ceil_div(total, integer(split, "the size of a part", 1))
        sizes = constant_like(x, from_sizes(_even_sizes, (count,), total, split))
        return [sizes, _sizes(x, [split if total % split == 0 else -1], ())]
    split = integers(split, "each size")
    if sum(split) != total or any(size < 0 for size in split):
        raise ValueError(f"expected sizes that add up to {total}, got {split}")
    common = split[0] if split and all(size == split[0] for size in split) else -1
    return [_sizes(x, split, (len(split),)), _sizes(x, [common], ())]


@composite(expects={0: "int64", 1: "int64"})
def part_size(sizes: T, position: T, common: int) -> T:
    """Return `sizes[position]`. If they have a `common` value it is a constant, which shapes can follow."""
    return sizes.take(position, 0) if integer(common, "the size") < 0 else _sizes(sizes, [common], ())


@composite(expects={1: "int64"})
def stretch(x: T, start: T, count: int, axis: int) -> T:
    """Return `count` slices along an axis. Their start is an operand, so no plan depends on it."""
    return x.take(start + counting(x, integer(count, "the count", 0)), axis)


@in_numpy(lambda widths, rows, total, **_: (integer(rows, "rows", 0) * integer(total, "total", 0),), _int64)
def block_order(widths: np.ndarray, rows: int, total: int, inverse: bool) -> np.ndarray:
    """Return where each element of matrices set side by side is when they lie in turn, or the `inverse`."""
    if widths.ndim != 1 or widths.sum() != total or ((widths < 0) | (widths > total)).any():
        raise ValueError(f"expected widths that add up to {total}, got {widths}")
    starts = np.repeat(np.cumsum(widths) - widths, widths)
    first_row = np.arange(total) + starts * (rows - 1)
    order = (first_row + np.arange(rows)[:, None] * np.repeat(widths, widths)).ravel()
    return np.argsort(order, kind="stable") if inverse else order


def _reordered(x: T, sizes: T, shape: Shape, axis: int, inverse: bool) -> T:
    """Turn the elements of the parts of a tensor into those of the tensor, or the `inverse`."""
    rows, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if rows == 1 or not math.prod(shape):
        return x
    widths = sizes * _sizes(x, [inner], ())
    return x.take(apply("block_order", widths, rows=rows, total=shape[axis] * inner, inverse=inverse), 0)


# Packing


@composite(dtype=_int64)
def shape_row(x: T) -> T:
    """Return the table of `x` alone."""
    return _sizes(x, row_of(x.shape), (1, MAX_RANK))


@composite(dtype=lambda x, sizes, **_: [x, np.int64], outputs=lambda **_: 2, expects={1: "int64"})
def pack_parts(x: T, sizes: T, axis: int, keepdims: bool) -> list[T]:
    """Return the elements and the table of the parts of an axis. Without `keepdims` they are its slices."""
    expect_rank("sizes", sizes.shape, 1)
    axis, sizes = one_axis(axis, x.ndim), sizes.astype(np.int64, copy=False)
    if not keepdims:
        x = moveaxis(x, axis, 0)
        return [x.ravel(), broadcast_to(_sizes(x, row_of(x.shape[1:]), (MAX_RANK,)), (x.shape[0], MAX_RANK))]
    table = where(np.arange(MAX_RANK) == axis, sizes[:, None], shape_row(x))
    return [_reordered(x.ravel(), sizes, x.shape, axis, True), table]


@composite(expects={1: "int64"})
def unpack(elements: T, start: T, row: Shape) -> T:
    """Return one of the packed tensors."""
    shape = shape_in(integers(row, "each size"))
    return stretch(elements, start, math.prod(shape), 0).reshape(shape)


def sequence_index(position: int, length: int, is_insertion: bool = False) -> int:
    """Return a position in a sequence as counted from its front."""
    if not -length <= position < length + is_insertion:
        raise IndexError(f"position {position} is out of range for a sequence of length {length}")
    return position + length if position < 0 else position


@in_numpy(lambda position, length, **_: (), _int64)
def sequence_place(position: np.ndarray, length: np.ndarray, is_insertion: bool) -> int:
    """As `sequence_index`, in a graph."""
    return sequence_index(position.item(), length.item(), is_insertion)


@composite(dtype=lambda x, rows, start: np.result_type(x, rows), expects={2: "int64"})
def with_rows(x: T, rows: T, start: T) -> T:
    """Insert rows before the one at `start`."""
    both, count = concatenate([x, rows]), _sizes(x, rows.shape[:1], ())
    places, end = counting(x, both.shape[0]), _sizes(x, x.shape[:1], ())
    moved = where(places < start + count, places - start + end, places - count)
    return both.take(where(places < start, places, moved), 0)


@composite(expects={1: "int64"})
def without_rows(x: T, start: T, count: int) -> T:
    """Remove `count` rows from `start` on."""
    expect_shape("the start", start.shape, ())
    places = counting(x, integer(x.shape[0] - integer(count, "the count", 0), "the rows that are left", 0))
    return x.take(where(places < start, places, places + _sizes(x, [count], ())), 0)


# Joining


@in_numpy(lambda table, **_: (MAX_RANK,), _int64)
def joined_row(table: np.ndarray, axis: int, new_axis: bool) -> list[int]:
    """Return the shape of packed tensors once they are concatenated, or stacked along a first axis."""
    if not len(table):
        return row_of([0])
    shape, differs = list(shape_in(table[0])), table != table[0]
    if new_axis:
        shape.insert(0, len(table))
    else:
        axis = one_axis(axis, len(shape))
        shape[axis], differs[:, axis] = table[:, axis].sum(), table[:, axis] < 0
    if differs.any():
        other = shape_in(table[differs.any(1).argmax()])
        but = "" if new_axis else f" but for axis {axis}"
        raise ValueError(f"expected tensors of one shape{but}, got {shape_in(table[0])} and {other}")
    return row_of(shape)


@composite(expects={1: "int64"})
def packed_rows(elements: T, table: T, row: Shape, axis: int, new_axis: bool) -> T:
    """Join packed tensors, whose `joined_row` is given. The joined axis comes first."""
    shape = shape_in(integers(row, "each size"))
    if new_axis or not table.shape[0]:
        return elements.reshape(shape)
    axis = one_axis(axis, len(shape))
    return moveaxis(_reordered(elements, table[:, axis], shape, axis, False).reshape(shape), axis, 0)


@composite()
def join_rows(*pairs: T, axis: int) -> T:
    """Concatenate along the first axis, and move that to `axis`.

    Each tensor is followed by one with a row for each item of the sequence that it holds. One that holds
    none is left out, since it may have any shape.
    """
    if not (filled := [x for x, items in zip(pairs[::2], pairs[1::2], strict=True) if items.shape[0]]):
        raise ValueError("expected a sequence with a tensor to concatenate, got an empty one")
    return moveaxis(concatenate(filled) if filled[1:] else filled[0], 0, axis)


# Checks


@composite()
def same_length(length: T, lengths: Shape) -> T:
    """Return `length`, if the lengths of some sequences agree."""
    if any(other != lengths[0] for other in integers(lengths, "each length")):
        raise ValueError(f"expected sequences of one length, got {lengths}")
    return length


@composite()
def if_present(x: T, present: Number) -> T:
    """Return what an optional holds."""
    if not number(present, "the flag"):
        raise ValueError("expected an optional that holds a value, got an empty one")
    return x
