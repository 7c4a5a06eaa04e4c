"""Dtypes, sizes and numbers as translations handle them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from treadle.graph import (
    Expression,
    TensorType,
    Value,
    apply,
    is_number,
    merge_shapes,
    op_of,
    settings_of,
    value_of,
)
from treadle.graph.rules import result_dtypes
from treadle.ops import functions as f
from treadle.ops.named_sizes.composites import SIZE

from ..expressions import constant
from .table import Unsupported

Int = int | Expression  # a SymInt
Scalar = float | Expression  # a number of any kind, or a scalar that stands for one
Slot = Expression | None

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DTYPES: dict[torch.dtype, np.dtype] = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
_NUMBERS = {
    **dict.fromkeys((bool, torch.SymBool), np.dtype(bool)),
    **dict.fromkeys((int, torch.SymInt), np.dtype(np.int64)),
    **dict.fromkeys((float, torch.SymFloat), np.dtype(np.float64)),
}


# Types


def type_of(example: Any) -> TensorType:
    """Return the type of a tensor or a number of torch's, with None for each symbolic size."""
    if not isinstance(example, torch.Tensor):
        if type(example) not in _NUMBERS:
            raise Unsupported(f"a value of type {type(example).__name__}")
        return TensorType(_NUMBERS[type(example)], ())
    if example.dtype not in DTYPES:
        raise Unsupported(f"tensors of {example.dtype}")
    if example.device.type != "cpu":
        raise Unsupported(f"tensors on {example.device}")
    if example.layout != torch.strided or example.is_nested:
        raise Unsupported("sparse or nested tensors")
    sizes = (size if type(size) is int else size.node.maybe_as_int() for size in example.shape)
    return TensorType(DTYPES[example.dtype], tuple(sizes))


def _dtype_of(value: Value) -> np.dtype:
    """Return a value's dtype. Composite ops state theirs only at bind, so it is worked out here."""
    if value.dtype is None and (node := value.node):
        operands = node.inputs[: len(node.inputs) - len(settings_of(node))]
        given = [x.data if is_number(x) else _dtype_of(x) for x in operands]
        value.type = TensorType(result_dtypes(op_of(node), given, node.attrs)[value.index], value.shape)
    return value.dtype


def cast(x: Scalar, dtype: DTypeLike) -> Expression:
    """Return a tensor or a number in `dtype`, adding no node if it has that already."""
    if not isinstance(x, Expression):
        return constant(x, dtype)
    return x if _dtype_of(value_of(x)) == dtype else x.astype(dtype)


def wide(dtype: np.dtype) -> np.dtype:
    """Return the dtype that torch computes a result of `dtype` in."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def stated(x: Expression, shape: Sequence[Int | None]) -> Expression:
    """Tell a new node's result the shape that it will have, since its op may only know that at bind."""
    value = value_of(x)
    if value.node is not None:
        sizes = tuple(size if type(size) is int and size >= 0 else None for size in shape)
        value.type = TensorType(_dtype_of(value), merge_shapes(value.shape, sizes))
    return x


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """Return a copy of a tensor's elements."""
    type_of(tensor)
    with torch.utils._python_dispatch._disable_current_modes():  # a compiler calls this among fake tensors
        return np.array(tensor.numpy(force=True), order="C")


# Sizes


def size_of(x: Expression, axis: int) -> Int:
    """Return one size of `x`."""
    return x.shape[axis] if x.shape[axis] is not None else stated(f.shape(x), [x.ndim])[axis]


def sizes_of(x: Expression) -> list[Int]:
    """Return all the sizes of `x`."""
    return [size_of(x, axis) for axis in range(x.ndim)]


def product(sizes: Sequence[Int]) -> Int:
    """Return the product of sizes."""
    return functools.reduce(operator.mul, sizes) if sizes else 1


def is_fixed(*sizes: object) -> bool:
    """Return whether none of these numbers is symbolic."""
    return not any(isinstance(size, Expression) for size in sizes)


def equals(number: Scalar | None, wanted: float) -> bool:
    """Return whether a number is fixed, and has this value."""
    return not isinstance(number, Expression) and number == wanted


def setting(sizes: Sequence[Int]) -> Any:
    """Return integers as an attribute: a tuple, or a vector that is worked out at bind."""
    if is_fixed(*sizes):
        return tuple(sizes)
    parts = [f.expand_dims(n, 0) if isinstance(n, Expression) else constant([n], np.int64) for n in sizes]
    return f.concatenate(parts) if len(parts) > 1 else parts[0]


def fixed(sizes: Sequence[Int], what: str) -> Any:
    """Return integers that must not be symbolic."""
    if not is_fixed(*sizes):
        raise Unsupported(f"{what} that may change")
    return tuple(sizes)


def example(argument: Any) -> Any:
    """Return the fake tensor or the number that torch traced an argument with."""
    return argument.meta["val"] if isinstance(argument, Node) else argument


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether two shapes of torch's are equal at all sizes."""
    return len(first) == len(second) and all(map(statically_known_true, map(operator.eq, first, second)))


# Shapes


def reshaped(x: Expression, sizes: Sequence[Int]) -> Expression:
    """Return `x` in a shape, of which one size may be -1."""
    given = [size for size in sizes if not isinstance(size, Expression)]
    if len(given) == len(sizes) - 1 and all(size > 0 for size in given):  # the open size follows
        sizes = [-1 if isinstance(size, Expression) else size for size in sizes]
    if is_fixed(*sizes) and x.shape is not None and tuple(sizes) == x.shape:
        return x
    return stated(f.reshape(x, setting(sizes)), sizes)


def spread(x: Expression, sizes: Sequence[Int]) -> Expression:
    """Return `x` broadcast to a shape."""
    if is_fixed(*sizes) and x.shape is not None and tuple(sizes) == x.shape:
        return x
    return stated(f.broadcast_to(x, setting(sizes)), sizes)


def spread_like(x: Expression, like: Expression) -> Expression:
    """Return `x` broadcast to the shape of another tensor, which is not computed for that."""
    return (
        stated(apply("broadcast_to", x, shape=f.shape(like)), like.shape)
        if None in like.shape
        else spread(x, like.shape)
    )


def with_an_axis(x: Expression) -> Expression:
    """Return a scalar as a vector, since torch lets axis 0 or -1 of a scalar be named."""
    return x if x.ndim else x.reshape(1)


def on_axis(vector: Expression, axis: int, rank: int) -> Expression:
    """Return a vector shaped to broadcast along one of `rank` axes."""
    after = rank - 1 - axis % rank
    return f.expand_dims(vector, tuple(range(1, 1 + after))) if after else vector


def counting(stop: Scalar, start: Scalar = 0, step: Scalar = 1, dtype: DTypeLike = np.int64) -> Expression:
    """Return the numbers from `start` towards `stop`."""
    limits: dict[str, Any] = {"start": start, "stop": stop, "step": step}
    return stated(apply("progression", constant(0), **limits, dtype=np.dtype(dtype).name), [None])


def along(x: Expression, axis: int, part: Int | tuple[Int | None, Int | None, Int | None]) -> Expression:
    """Return `x` at an index, or at a (start, stop, step), of one axis."""
    axis %= x.ndim
    numbers = part if isinstance(part, tuple) else (part,)
    marked = tuple(SIZE if isinstance(number, Expression) else number for number in numbers)
    index = (*[(None, None, None)] * axis, marked if isinstance(part, tuple) else marked[0])
    if is_fixed(*numbers):
        return apply("getitem", x, index=index)
    sizes = setting([number for number in numbers if isinstance(number, Expression)])
    shape = [*x.shape[:axis], *[None] * isinstance(part, tuple), *x.shape[axis + 1 :]]
    return stated(apply("getitem_at", x, index=index, sizes=sizes), shape)
