"""Slicing, gathering and padding."""

import functools
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from treadle.graph import UNKNOWN, Part, Plain, Shape, T, Tensor, apply, define, get
from treadle.graph.checks import broadcast, expect_rank, expect_shape, integer, one_axis
from treadle.graph.sizes import current, from_sizes, is_surely, larger, smaller
from treadle.graph.types import as_size
from treadle.kernels import CORES, Kernel, target
from treadle.kernels.arguments.gather import Gather, Scatter
from treadle.lowering import Formula, Lowering, View
from treadle.lowering.layout import ceil_div
from treadle.lowering.products.packed import packed_form, take_rows

from .shapes import broadcast_to, filled, index_along, ravel, slice_range

__all__ = ["getitem", "pad", "take", "take_along_axis"]

_TILE = 2**15  # elements

_IndexItem = int | Literal["..."] | tuple[int | None, ...] | None
Index = tuple[_IndexItem, ...]  # a basic index as an attribute; `encode_index` makes one


def encode_index(key: object) -> Index:
    """Return a basic index as an attribute: integers, None, "..." and (start, stop, step) triples."""

    def encode(item: object) -> _IndexItem:
        if isinstance(item, slice):
            return tuple(n if n is None else as_size(n) for n in (item.start, item.stop, item.step))
        if item is None or item is ...:
            return None if item is None else "..."
        if isinstance(item, bool | np.bool_) or not hasattr(item, "__index__"):
            raise IndexError(
                f"expected integers, slices, None, ... or one integer array as an index, got {item!r}"
            )
        return as_size(item)

    return tuple(map(encode, key if isinstance(key, tuple) else (key,)))


def decode_index(index: Index) -> tuple[int | slice | EllipsisType | None, ...]:
    """Return the index that `encode_index` was given."""
    return tuple(slice(*i) if isinstance(i, tuple) else ... if i == "..." else i for i in index)


def _select(shape: Shape, strides: Shape, index: Index) -> tuple[list[int], list[int], int]:
    """Return the shape, strides and offset that a basic index leaves."""
    items: list[Any] = list(decode_index(index))
    used = sum(item is not None and item is not ... for item in items)
    if used > len(shape) or items.count(...) > 1:
        raise IndexError(f"expected at most {len(shape)} indices and one ..., got {tuple(items)}")
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [slice(None)] * (len(shape) - used)
    sizes, steps, offset, axis = [], [], 0, 0
    for item in items:
        if item is None:
            sizes.append(1)
            steps.append(0)
            continue
        size, stride = shape[axis], strides[axis]
        if isinstance(item, slice):
            start, count, step = slice_range(0 if size is UNKNOWN else size, item)
            sizes.append(UNKNOWN if size is UNKNOWN else count)
            steps.append(stride * step if step != 1 and count > 1 else stride)
            offset += start * stride
        elif integer(item, "an index") >= size or item < -size:
            raise IndexError(f"index {item} is out of range for axis {axis} of size {size}")
        else:
            offset += (item + size if item < 0 else item) * stride
        axis += 1
    return sizes, steps, offset


def _getitem_gradient_shape(g: Shape, shape: Shape, index: Index) -> Shape:
    if _select(shape, (0,) * len(shape), index)[0] != list(g):
        raise ValueError(f"expected values that fill index {index} of shape {shape}, got {g}")
    return shape


def _getitem_gradient_reference(g: np.ndarray, shape: Shape, index: Index) -> np.ndarray:
    result = np.zeros(shape, g.dtype)
    result[decode_index(index)] = g
    return result


def _lower_getitem_gradient(lowering: Lowering, g: View, shape: Shape, index: Index) -> View:
    zero = lowering.constant(0, g.dtype)
    result = lowering.copy(zero, lowering.output(order=lowering.natural_order(shape, [g])))
    lowering.copy(g, result[decode_index(index)])
    return result


@define(shape=_getitem_gradient_shape, reference=_getitem_gradient_reference, lower=_lower_getitem_gradient)
def getitem_gradient(g: T, shape: Shape, index: Index) -> T:
    """Return zeros of `shape` with `g` at an encoded basic index."""
    return apply("getitem_gradient", g, shape=shape, index=index)


@define(
    shape=lambda x, index: _select(x, (0,) * len(x), index)[0],
    reference=lambda x, index: np.asarray(x)[decode_index(index)],
    lower=lambda lowering, x, index: x.restride(*_select(x.shape, x.strides, index)),
    gradient=lambda g, y, x, index: Part(("slice", index), [g]),
    view=True,
)
def getitem(x: T | Plain, index: Any, *, name: str | None = None) -> T:
    """Return `x[index]`, for integers, slices, None and `...`, or for an integer array alone."""
    is_array = isinstance(index, list | Tensor) or (isinstance(index, np.ndarray) and index.ndim > 0)
    if is_array:
        return take(x, index, axis=0, name=name)
    return apply("getitem", x, index=encode_index(index), name=name)


def _indexed_dtype(x: np.dtype, indices: np.dtype, **attrs: object) -> np.dtype:
    if indices.kind not in "iu":
        raise TypeError(f"expected integer indices, got {indices}")
    return x


def check_range(lowest: int, size: int, what: str, indices: np.ndarray) -> None:
    """Raise IndexError for the first of `indices` that is below `lowest` or not below `size`."""
    lowest, size = current((lowest, size))
    wrong = indices[(indices < lowest) | (indices >= size)]
    if wrong.size:
        raise IndexError(f"{what} {wrong.flat[0]} is out of range for an axis of size {size}")


def _raw(dtype: np.dtype) -> str:
    """Return the unsigned dtype of this size. Gathering only moves bits, so one kernel serves each size."""
    return f"uint{8 * dtype.itemsize}"


def as_int64(lowering: Lowering, indices: View, order: Sequence[int] | None = None) -> View:
    if indices.dtype == np.uint64:  # the largest must stay out of range, not wrap round into it
        indices = apply("minimum", indices, 2**62)
    return lowering.dense(indices, order, np.int64)


def _emit_gather(
    lowering: Lowering, kernel: Kernel, args: Gather, result: View, cost: float, indices: View, what: str
) -> None:
    """If one of `indices` is out of range, the step raises an IndexError that calls it `what`."""
    explain = functools.partial(check_range, args.lowest, args.size, what)
    tiles = ceil_div(args.rows, args.tile_rows)
    lowering.step(kernel, args, [result], tiles=tiles, cost=cost, explain=explain, about=[indices])


def _take_shape(x: Shape, indices: Shape, axis: int) -> Shape:
    along = one_axis(axis, len(x))
    return (*x[:along], *indices, *x[along + 1 :])


def _lower_take(lowering: Lowering, x: View, indices: View, axis: int) -> View:
    along = axis % x.ndim
    if along == 0 and (packed := packed_form(lowering, x)):
        explain = functools.partial(check_range, -packed.size, packed.size, "index")
        return take_rows(lowering, packed, as_int64(lowering, indices), explain)
    if indices.ndim != 1 and x.derivation and not x.is_dense() and x.is_dense(x.order):
        # A transposed weight, as where the output layer's is the table of embeddings, is read where it lies.
        taken = take(x, indices.reshaped((indices.size,)), along)
        return lowering.dense(taken).reshaped(lowering.types[0].shape)
    # Along one axis, a dense operand keeps its layout: channels-last images stay so.
    order = x.order if indices.ndim == 1 and x.is_dense(x.order) else None
    x, result = lowering.dense(x, order), lowering.output(order=order)
    inside = range(along + 1, x.ndim) if order is None else order[order.index(along) + 1 :]
    size, inner = x.shape[along], math.prod(x.shape[i] for i in inside)
    rows, tile_rows = result.size // inner, larger(1, _TILE // inner)
    args = Gather(
        x=x, indices=as_int64(lowering, indices), y=result, lowest=-size,
        size=size, count=indices.size, inner=inner, rows=rows, tile_rows=tile_rows,
    )  # fmt: skip
    kernel = Kernel("gather", "take", _raw(x.dtype), target().width // max(x.dtype.itemsize, 4))
    _emit_gather(lowering, kernel, args, result, 2 * rows + 0.15 * result.size, indices, "index")
    return result


def tiles_beside_axis(outer: int, size: int, inner: int) -> tuple[int, int, int]:
    """Cut (outer, size, inner) but for the middle axis. Return a tile's other sizes, and the tile count."""
    # Rows are cut only as far as the cores need, and into whole cache lines.
    parts = larger(1, smaller(CORES // outer, outer * size * inner // _TILE))
    tile_outer, tile_inner = larger(1, _TILE // (size * inner)), 64 * ceil_div(inner, 64 * parts)
    return tile_outer, tile_inner, ceil_div(outer, tile_outer) * ceil_div(inner, tile_inner)


def scatter_into(
    lowering: Lowering, y: View, indices: View, updates: View, axis: int, op: str | None
) -> None:
    """Combine updates with what `indices` name along an axis of the dense `y`, by an elementwise op.

    The updates are as `y` but for that axis. The indices are a vector, or have the updates' shape. With no
    op, the last update of an element replaces it.
    """
    if not updates.size:
        return
    formula = Formula([y, updates])
    if op:
        formula.add(get(op), [0, 1], {}, y.dtype)
    kernel = Kernel("gather", "scatter", y.dtype.name if op else _raw(y.dtype), tuple(formula.instructions))
    outer, size, inner = math.prod(y.shape[:axis]), y.shape[axis], math.prod(y.shape[axis + 1 :])
    count = updates.shape[axis]
    tile_outer, tile_inner, tiles = tiles_beside_axis(outer, count, inner)
    args = Scatter(
        updates=lowering.dense(updates), indices=as_int64(lowering, indices), y=y,
        is_by_element=int(indices.ndim > 1), outer=outer, size=size, count=count, inner=inner,
        tile_outer=tile_outer, tile_inner=tile_inner,
    )  # fmt: skip
    cost = 2 * outer * count + (2 if args.is_by_element else 0.2) * updates.size
    explain = functools.partial(check_range, -size, size, "index")
    lowering.step(kernel, args, [y], tiles=tiles, cost=cost, explain=explain, about=[indices])


def _take_gradient_shape(g: Shape, indices: Shape, shape: Shape, axis: int) -> Shape:
    expect_shape("a gradient", g, _take_shape(shape, indices, axis))
    return shape


def _lower_take_gradient(lowering: Lowering, g: View, indices: View, shape: Shape, axis: int) -> View:
    result, axis = lowering.copy(lowering.constant(0, g.dtype), lowering.output()), axis % len(shape)
    updates = g.reshaped((*shape[:axis], indices.size, *shape[axis + 1 :]))
    scatter_into(lowering, result, indices.reshaped((indices.size,)), updates, axis, "add")
    return result


def _take_gradient_reference(g: np.ndarray, indices: np.ndarray, shape: Shape, axis: int) -> np.ndarray:
    result = np.zeros(shape, g.dtype)
    np.add.at(result, index_along(axis, indices.astype(np.int64)), g)
    return result


@define(shape=_take_gradient_shape, reference=_take_gradient_reference, lower=_lower_take_gradient)
def take_gradient(g: T, indices: T | Plain, shape: Shape, axis: int) -> T:
    """Return zeros of `shape` with slices of `g` added at `indices` of an axis."""
    return apply("take_gradient", g, indices, shape=shape, axis=one_axis(axis, len(shape)))


@define(
    shape=_take_shape,
    dtype=_indexed_dtype,
    reference=np.take,
    lower=_lower_take,
    gradient=lambda g, y, x, indices, axis: (Part(("take", axis % x.ndim, 1), [g, indices]), None),
    expects={1: "int64"},
)
def take(x: T | Plain, indices: T | Plain, axis: int | None = None, *, name: str | None = None) -> T:
    """Gather along an axis, or from the flattened tensor. An index out of range is an IndexError."""
    return apply("take", ravel(x) if axis is None else x, indices, axis=axis or 0, name=name)


def _along_shape(x: Shape, indices: Shape, axis: int) -> Shape:
    expect_rank("indices", indices, len(x))
    along = one_axis(axis, len(x))
    return broadcast((*x[:along], 1, *x[along + 1 :]), indices)


def gather_along(lowering: Lowering, x: View, indices: View, axis: int, lowest: int, what: str) -> View:
    """Emit `take_along_axis`, for indices from `lowest` up. `what` is their name in an error."""
    along, shape = axis % x.ndim, _along_shape(x.shape, indices.shape, axis)
    # Axes that only the indices have join the gathered one in memory, so that `x` is never repeated.
    joined = [i for i in range(x.ndim) if i == along or x.shape[i] != shape[i]]
    before, after = ([i for i in side if i not in joined] for side in (range(along), range(along, x.ndim)))
    order = (*before, *joined, *after)
    result, size = lowering.empty(shape, x.dtype, order), x.shape[along]
    if result.size:
        count, inner = (math.prod(shape[i] for i in axes) for axes in (joined, after))
        args = Gather(
            x=lowering.dense(x), indices=as_int64(lowering, indices.spread(shape), order), y=result,
            lowest=lowest, size=size, count=count, inner=inner,
            rows=result.size // inner, tile_rows=larger(1, _TILE // inner),
        )  # fmt: skip
        kernel = Kernel("gather", "take_along", _raw(x.dtype))
        _emit_gather(lowering, kernel, args, result, 2 * result.size, indices, what)
    return result


def scattered(g: T, indices: T, size: int, axis: int) -> T:
    """Return the gradient of `take_along_axis` from an axis of `size`."""
    shape = list(g.shape)
    shape[axis] = size
    indices = broadcast_to(indices, g.shape)
    return apply("scatter_along_axis", filled(g, shape), indices, g, axis=axis, reduction="add")


def _along_gradient(g: T, y: T, x: T, indices: T, axis: int) -> tuple[Part, None]:
    axis, size = axis % x.ndim, x.shape[axis]
    lines = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if all(i == axis or lines[i] == g.shape[i] for i in range(x.ndim)):
        return Part(("along", axis), [g, indices]), None
    # `x` was broadcast. Adding at flat positions spares a gradient for each of its repeats.
    inner = math.prod(x.shape[axis + 1 :])
    starts = np.add.outer(np.arange(math.prod(x.shape[:axis])) * size * inner, np.arange(inner))
    places = indices.astype(np.int64) % size * inner + starts.reshape(lines)
    return Part(("take", 0, x.ndim), [g, places]), None


@define(
    shape=_along_shape,
    dtype=_indexed_dtype,
    reference=np.take_along_axis,
    lower=lambda lowering, x, indices, axis: gather_along(
        lowering, x, indices, axis, -x.shape[axis], "index"
    ),
    gradient=_along_gradient,
    expects={1: "int64"},
)
def take_along_axis(x: T | Plain, indices: T | Plain, axis: int = -1, *, name: str | None = None) -> T:
    """Gather one element along `axis` for each entry of `indices`."""
    return apply("take_along_axis", x, indices, axis=axis, name=name)


_PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
_PAD_MODES = get_args(_PadMode)


def _as_objects(nested: Any) -> np.ndarray:
    """Return nested sequences as an array of their own items. NumPy's conversion would pin symbolic ones."""
    if isinstance(nested, tuple | list) and nested:
        return np.stack([_as_objects(item) for item in nested])
    return np.fromiter([nested], object).reshape(()) if isinstance(nested, int) else np.asarray(nested)


def pad_widths(pad_width: ArrayLike, rank: int) -> list[tuple[int, int]]:
    """Return a (before, after) pair for each axis, from any form that `numpy.pad` takes."""
    try:
        pairs = np.broadcast_to(_as_objects(pad_width), (rank, 2)).tolist()
    except ValueError:
        raise ValueError(f"expected a (before, after) pair for {rank} axes, got {pad_width!s}") from None
    return [(integer(before, "padding", 0), integer(after, "padding", 0)) for before, after in pairs]


def _pad_shape(x: Shape, pad_width: ArrayLike, mode: str, constant_values: float) -> Shape:
    if mode not in _PAD_MODES:
        raise ValueError(f"expected a mode among {', '.join(_PAD_MODES)}, got {mode!r}")
    if not isinstance(constant_values, int | float):
        raise TypeError(f"expected one number for constant_values, got {constant_values!r}")
    widths = pad_widths(pad_width, len(x))
    if mode != "constant" and any(size == 0 and sum(pair) for size, pair in zip(x, widths, strict=True)):
        raise ValueError(f"expected something to repeat in mode {mode!r}, got shape {x}")
    return tuple(size + sum(pair) for size, pair in zip(x, widths, strict=True))


def _pad_reference(x: np.ndarray, pad_width: ArrayLike, mode: _PadMode, constant_values: float) -> np.ndarray:
    options: dict[str, Any] = {"constant_values": constant_values} if mode == "constant" else {}
    return np.pad(x, pad_widths(pad_width, x.ndim), mode, **options) if x.ndim else x


def pad_into(
    lowering: Lowering, x: View, result: View, widths: Sequence[Sequence[int]], value: float
) -> View:
    """Write `x` into the middle of `result` and `value` round it."""
    fill, middle = lowering.constant(np.asarray(value).astype(result.dtype)), result
    for axis in result.order:
        before, after = widths[axis]
        # A width that varies may be 0 or 1, which would each need a guard. `x` overwrites any excess.
        first, last = (
            larger(n, 2) if type(n) is not int and middle.shape[axis] > 1 else n for n in (before, after)
        )
        lowering.copy(fill, middle.narrow(axis, 0, first))
        lowering.copy(fill, middle.narrow(axis, middle.shape[axis] - last, last))
        middle = middle.narrow(axis, before, x.shape[axis])
    lowering.copy(x, middle)
    return result


def _padded_positions(size: int, pair: tuple[int, int], mode: _PadMode) -> np.ndarray:
    return from_sizes(lambda n, widths: np.pad(np.arange(n), widths, mode), (size + sum(pair),), size, pair)


def _lower_pad(
    lowering: Lowering, x: View, pad_width: ArrayLike, mode: _PadMode, constant_values: float
) -> View:
    widths = pad_widths(pad_width, x.ndim)
    if mode == "constant":
        if all(is_surely(sum(pair), 0) for pair in widths) and x.is_dense(x.order):
            return x.restride(x.shape, x.strides)
        return pad_into(lowering, x, lowering.output(order=x.order), widths, constant_values)
    result = x
    for axis, pair in enumerate(widths):
        if sum(pair):
            result = take(result, _padded_positions(x.shape[axis], pair, mode), axis)
    return x.copy() if result is x else result


def _pad_gradient(g: T, y: T, x: T, pad_width: ArrayLike, mode: _PadMode, constant_values: float) -> T:
    for axis, (size, pair) in enumerate(zip(x.shape, pad_widths(pad_width, x.ndim), strict=True)):
        if mode == "constant":
            g = g[index_along(axis, slice(pair[0], pair[0] + size))]
        elif sum(pair):
            shape = (*g.shape[:axis], size, *g.shape[axis + 1 :])
            g = take_gradient(g, _padded_positions(size, pair, mode), shape, axis)
    return g


@define(shape=_pad_shape, reference=_pad_reference, lower=_lower_pad, gradient=_pad_gradient)
def pad(
    x: T | Plain,
    pad_width: ArrayLike,
    mode: str = "constant",
    constant_values: float = 0,
    *,
    name: str | None = None,
) -> T:
    """Extend each axis, in mode "constant", "edge", "reflect", "symmetric" or "wrap"."""
    return apply("pad", x, pad_width=pad_width, mode=mode, constant_values=constant_values, name=name)
