"""ATen's ops that make, rearrange and pad tensors. Layout is left to lowering, so copies add no node."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from treadle.graph import Expression, apply, apply_like
from treadle.ops import functions as f

from ..expressions import constant
from .products import product_in_shape
from .table import Call, Unsupported, translates
from .values import (
    Int,
    Scalar,
    along,
    are_same,
    cast,
    counting,
    equals,
    example,
    fixed,
    is_fixed,
    on_axis,
    reshaped,
    setting,
    size_of,
    sizes_of,
    spread,
    spread_like,
    stated,
    wide,
)

_END = 2**62  # torch writes the end of an axis as the largest int64


@translates("alias alias_copy clone detach lift_fresh lift_fresh_copy _to_copy prims::convert_element_type")
def _same(x: Expression, *dtype: torch.dtype) -> Expression:
    return x


def _keeps_shape(call: Call, position: int = 0) -> bool:
    return are_same(example(call.node.args[position]).shape, example(call.node).shape)


@translates("copy")
def _copy(x: Expression, source: Scalar, non_blocking: bool, *, call: Call) -> Expression:
    values = cast(source, x.dtype)
    return values if values.ndim and _keeps_shape(call, 1) else spread_like(values, x)


# Views


@translates("view view_copy _unsafe_view reshape")
def _view(x: Expression, sizes: Sequence[Int], *, call: Call) -> Expression:
    if _keeps_shape(call):
        return x
    whole = product_in_shape(call, sizes)
    return reshaped(x, sizes) if whole is None else whole


@translates("view.dtype")
def _reinterpret(x: Expression, dtype: torch.dtype, *, call: Call) -> Expression:
    if call.dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("a view as elements of another size")
    return apply("bitcast", x, dtype=call.dtype.name)


@translates("expand")
def _expand(x: Expression, sizes: Sequence[Int], *, call: Call) -> Expression:
    if _keeps_shape(call):
        return x
    return spread(x, [size_of(x, i - len(sizes)) if equals(n, -1) else n for i, n in enumerate(sizes)])


@translates("permute permute_copy")
def _permute(x: Expression, dims: Sequence[int]) -> Expression:
    order = [dim % x.ndim for dim in dims]
    return x if order == sorted(order) else f.transpose(x, order)


@translates("transpose.int t")
def _transpose(x: Expression, first: int = 0, second: int = -1) -> Expression:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(x, order)


@translates("unsqueeze")
def _unsqueeze(x: Expression, dim: int) -> Expression:
    return f.expand_dims(x, dim)


@translates("squeeze squeeze.dim squeeze.dims")
def _squeeze(x: Expression, dims: int | Sequence[int] | None = None, *, call: Call) -> Expression:
    """Axes of another size than 1 stay. torch has assumed that a size which may change is not 1."""
    named = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    shape = example(call.node.args[0]).shape
    axes = [dim for dim in named if x.ndim and statically_known_true(shape[dim] == 1)]
    return f.squeeze(x, axes) if axes else x


@translates("select.int")
def _select(x: Expression, dim: int, index: Int) -> Expression:
    return along(x, dim, index)


def bounds(start: Int | None, end: Int | None, step: Int) -> tuple[Int | None, Int | None, Int | None]:
    """Return the parts of a slice, with None for each that is as by default."""
    is_open = isinstance(end, int) and end >= _END
    return None if equals(start, 0) else start, None if is_open else end, None if equals(step, 1) else step


@translates("slice.Tensor")
def _slice(
    x: Expression, dim: int, start: Int | None, end: Int | None, step: Int, *, call: Call
) -> Expression:
    part = bounds(start, end, step)
    return x if all(number is None for number in part) else along(x, dim, part)


@translates("split_with_sizes unsafe_split_with_sizes")
def _split_with_sizes(x: Expression, sizes: Sequence[Int], dim: int) -> list[Expression]:
    edges = list(itertools.accumulate(sizes, initial=0))
    return [along(x, dim, (start, end, None)) for start, end in itertools.pairwise(edges)]


@translates("split.Tensor unsafe_split.Tensor")
def _split(x: Expression, size: Int, dim: int, *, call: Call) -> list[Expression]:
    return _split_with_sizes(x, [size] * len(example(call.node)), dim)


@translates("unbind.int")
def _unbind(x: Expression, dim: int, *, call: Call) -> list[Expression]:
    return [along(x, dim, index) for index in range(len(example(call.node)))]


@translates("flip")
def _flip(x: Expression, dims: Sequence[int]) -> Expression:
    return f.flip(x, tuple(dims)) if dims and x.ndim else x


@translates("diagonal")
def _diagonal(x: Expression, offset: int, first: int, second: int) -> Expression:
    matrices = f.moveaxis(x, (first, second), (-2, -1))
    matrices = along(matrices, -1 if offset >= 0 else -2, (abs(offset), None, None))
    *batch, rows, columns = sizes_of(matrices)
    count = min(rows, columns) if is_fixed(rows, columns) else f.minimum(rows, columns)  # type: ignore[type-var]
    return along(reshaped(matrices, [*batch, rows * columns]), -1, (0, count * (columns + 1), columns + 1))


@translates("unfold")
def _windows(x: Expression, dim: int, size: int, step: int) -> Expression:
    if not x.ndim:
        return x.reshape(1)[:size]
    starts = counting(size_of(x, dim) - size + 1, step=step)
    return f.moveaxis(f.take(x, starts[:, None] + counting(size), dim), dim % x.ndim + 1, -1)


@translates("as_strided")
def _as_strided(
    x: Expression, sizes: Sequence[Int], strides: Sequence[Int], offset: Int | None, *, call: Call
) -> Expression:
    """The elements are gathered, which is right only if `x` fills its whole storage."""
    source = example(call.node.args[0])
    fills = statically_known_true(source.untyped_storage().nbytes() == source.numel() * source.element_size())
    order = next((order for order in _memory_orders(x.ndim) if _is_dense(source, order)), None)
    if not fills or order is None:
        raise Unsupported("a view into storage that its operand does not fill")
    places = cast(0 if offset is None else offset, np.int64)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        places = places + on_axis(counting(size) * stride, axis, len(sizes))
    return f.take(_permute(x, order).ravel(), places, 0)


def _memory_orders(rank: int) -> Sequence[Sequence[int]]:
    return list(itertools.permutations(range(rank))) if rank <= 5 else [range(rank)]


def _is_dense(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    step = 1
    for axis in reversed(order):
        if not (are_same([tensor.shape[axis]], [1]) or are_same([tensor.stride(axis)], [step])):
            return False
        step = step * tensor.shape[axis]
    return True


# Joining and padding


@translates("cat")
def _concatenate(parts: Sequence[Expression], dim: int, *, call: Call) -> Expression:
    """An empty vector may stand among tensors of any rank."""
    kept = [cast(x, call.dtype) for x in parts if x.shape != (0,)] or [parts[0]]
    return f.concatenate(kept, dim) if len(kept) > 1 else kept[0]


@translates("stack")
def _stack(parts: Sequence[Expression], dim: int, *, call: Call) -> Expression:
    return f.stack([cast(x, call.dtype) for x in parts], dim)


@translates("repeat")
def _repeat(x: Expression, counts: Sequence[Int]) -> Expression:
    return f.tile(x, setting(counts)) if counts else x


def _padded(x: Expression, amounts: Sequence[Int], mode: str, value: float = 0) -> Expression:
    """torch lists the amounts before and after each axis, from the last axis back."""
    axes = tuple(range(x.ndim - 1, x.ndim - 1 - len(amounts) // 2, -1))
    if all(equals(amount, 0) for amount in amounts):
        return x
    pads = setting([*amounts[::2], *amounts[1::2]])
    return apply("pad_or_crop", x, pads=pads, axes=axes, mode=mode, value=value)


@translates("constant_pad_nd")
def _pad_with(x: Expression, amounts: Sequence[Int], value: Scalar) -> Expression:
    (number,) = fixed([value], "a value")  # type: ignore[list-item]
    return _padded(x, amounts, "constant", np.asarray(number).astype(x.dtype).item())


def _extending(name: str, mode: str) -> None:
    def translation(x: Expression, amounts: Sequence[Int]) -> Expression:
        """A negative amount cuts the axis only after its other end has been extended."""
        if all(isinstance(amount, int) and amount >= 0 for amount in amounts):
            return _padded(x, amounts, mode)
        more = [max(n, 0) if isinstance(n, int) else f.maximum(n, 0) for n in amounts]
        extended = stated(_padded(x, more, mode), [None] * x.ndim)
        return _padded(extended, [n - m for n, m in zip(amounts, more, strict=True)], "constant")

    translates(f"{name}_pad1d {name}_pad2d {name}_pad3d")(translation)


_extending("reflection", "reflect")
_extending("replication", "edge")
translates("tril")(lambda x, k: apply("triangle", x, k=k, upper=False))
translates("triu")(lambda x, k: apply("triangle", x, k=k, upper=True))


# New tensors. Those that torch leaves unset hold zeros.


def _filling(names: str, fill: Callable[..., Expression]) -> None:
    """Enter ops by a function of a scalar's constructor and their arguments."""
    translates(names)(lambda *arguments, call: fill(lambda value: cast(value, call.dtype), *arguments))


_filling("scalar_tensor", lambda scalar, value: scalar(value))
_filling("full", lambda scalar, sizes, value: spread(scalar(value), sizes))
_filling("zeros empty.memory_format empty_strided empty_permuted", lambda s, sizes, *_: spread(s(0), sizes))
_filling("ones", lambda scalar, sizes: spread(scalar(1), sizes))
_filling("new_full", lambda scalar, x, sizes, value: spread(scalar(value), sizes))
_filling("new_zeros new_empty new_empty_strided", lambda scalar, x, sizes, *_: spread(scalar(0), sizes))
_filling("new_ones", lambda scalar, x, sizes: spread(scalar(1), sizes))
_filling("full_like fill.Scalar fill.Tensor", lambda scalar, x, value: spread_like(scalar(value), x))
_filling("zeros_like empty_like zero", lambda scalar, x: spread_like(scalar(0), x))
_filling("ones_like", lambda scalar, x: spread_like(scalar(1), x))


@translates("arange.start arange.start_step")
def _range(start: Scalar, stop: Scalar, step: Scalar = 1, *, call: Call) -> Expression:
    if call.dtype.kind != "f" and any(type(number) is float for number in (start, stop, step)):
        raise Unsupported("integers between limits that are floats")
    return counting(stop, start, step, call.dtype)


translates("arange")(lambda stop, *, call: _range(0, stop, call=call))


@translates("prims::iota")
def _iota(count: Int, *, start: Int, step: Int, call: Call) -> Expression:
    return counting(start + count * step, start, step, call.dtype)


# Random numbers, which come from our generator and not from torch's


def _uniform(sizes: Sequence[Int], dtype: np.dtype) -> Expression:
    draws = apply_like(constant(0), "uniform", low=0.0, high=1.0, size=setting(sizes), dtype=dtype.name)
    return stated(draws, sizes)


def _normal(sizes: Sequence[Int], dtype: np.dtype) -> Expression:
    return apply_like(constant(0), "normal", loc=0.0, scale=1.0, size=setting(sizes), dtype=dtype.name)


translates("rand", draws=True)(lambda sizes, *, call: _uniform(sizes, call.dtype))
translates("randn", draws=True)(lambda sizes, *, call: _normal(sizes, call.dtype))
translates("rand_like", draws=True)(lambda x, *, call: _uniform(sizes_of(x), call.dtype))
translates("randn_like", draws=True)(lambda x, *, call: _normal(sizes_of(x), call.dtype))
translates("randperm", draws=True)(lambda count: f.argsort(_uniform([count], np.dtype(np.float64))))


@translates("native_dropout", draws=True)
def _dropout(x: Expression, p: float, train: bool | None) -> list[Expression]:
    if train is False:
        return [x, spread_like(constant(True), x)]
    kept = _uniform(sizes_of(x), np.dtype(np.float32)) >= p
    return [cast(x, wide(x.dtype)) * cast(kept, wide(x.dtype)) * (1 / (1 - p) if p < 1 else 0.0), kept]
