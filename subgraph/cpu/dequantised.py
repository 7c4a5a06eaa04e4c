"""Dequantised operands, as in ONNX's QDQ files: two make an integer product, and a weight alone is packed."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treadle.graph import Expression, Node, Op, Value, apply, constant, op_of
from treadle.graph.patterns import Match
from treadle.graph.substitution import Anchor, Substitution
from treadle.lowering.products.packed import dequantised_rows
from treadle.lowering.products.packing import is_worth_packing
from treadle.ops.nn.convolution import is_depthwise
from treadle.ops.quantized.integer_products import BYTES
from treadle.ops.quantized.uses import PRODUCTS, use_of

from ..interface import Rewrite

_CHANNEL_AXES = {"matmul": 1, "linear": 0, "conv1d": 0, "conv2d": 0, "conv3d": 0}  # of each op's weight
_DEEPEST = (2**31 - 1) // 255**2  # terms in a sum that cannot wrap
_LONGEST_PREPARATION = 16  # nodes between a weight and its variables


class _Quantised(NamedTuple):
    """The float32 tensor `(values - zero) * scale`."""

    values: Value
    zero: Value
    scale: Value


def _bytes_behind(value: Value) -> Value | None:
    """Return the 8-bit integers that `value` is converted from, if it is."""
    if (node := value.node) is None or node.op != "astype" or value.dtype != np.float32:
        return None
    return source if (source := node.inputs[0]).type.known and source.dtype in BYTES else None


def _zero_point(value: Value, dtype: np.dtype) -> Value | None:
    """Return a float32 tensor in `dtype`, if that surely holds it."""
    if isinstance(data := value.data, np.ndarray):
        limits = np.iinfo(dtype)
        fits = np.array_equal(data, np.rint(data).clip(limits.min, limits.max))
        return constant(data.astype(dtype)) if fits else None
    source = _bytes_behind(value)
    return source if source is not None and source.dtype == dtype else None


def _quantised(value: Value, axis: int | None) -> _Quantised | None:
    """Return what `value` is dequantised from, if its scale varies along `axis` at most."""
    if (node := value.node) is None or node.op != "multiply":
        return None
    (converted, scale), shift = node.inputs, None
    if converted.node is not None and converted.node.op == "subtract":
        converted, shift = converted.node.inputs
    values = _bytes_behind(converted)
    if values is None or values.shape != value.shape or not scale.type.known or scale.dtype != np.float32:
        return None
    zero = constant(np.zeros((), values.dtype)) if shift is None else _zero_point(shift, values.dtype)
    sizes = enumerate(scale.shape, len(value.shape) - len(scale.shape))
    if zero is None or any(size != 1 for position, size in sizes if position != axis):
        return None
    return _Quantised(values, zero, scale)


def _may_be_parameter(value: Value) -> bool:
    """Whether a value follows from variables by a few cheap ops, and so may be packed ahead of the run."""
    pending = [value]
    for _ in range(_LONGEST_PREPARATION):
        if not (pending := [value for value in pending if value.node is not None]):
            return True
        node = pending.pop().node
        if node is None or not (op_of(node).view or op_of(node).scalar):
            break
        pending += node.inputs
    return False


def _product(value: Value, match: Match) -> Iterator[Match]:
    """Match only the product itself, since others may read its dequantised operands too."""
    if (node := value.node) is None or node.op not in _CHANNEL_AXES:
        return
    if not all(operand.type.known and operand.dtype == np.float32 for operand in (*node.inputs, value)):
        return
    x, weight, *bias = node.inputs
    axis, convolves = _CHANNEL_AXES[node.op], "groups" in node.attrs
    left, right = _quantised(x, None), _quantised(weight, axis)
    if left is None or right is None or not _may_be_parameter(right.values):
        return
    # The kernel for bytes takes neither of these, and float32 is quicker than the other integer kernels.
    if is_depthwise(weight.shape, node.attrs["groups"]) if convolves else len(weight.shape) != 2:
        return
    if math.prod(size for position, size in enumerate(weight.shape) if position != axis) <= _DEEPEST:
        names = {"x": left.values, "x_zero": left.zero, "x_scale": left.scale, "head": node}
        names |= {"weight": right.values, "weight_zero": right.zero, "weight_scale": right.scale}
        yield Match(frozenset([node]), names | ({"bias": bias[0]} if bias else {}))


def _in_integers(
    head: Node,
    x: Expression,
    x_zero: Expression,
    x_scale: Expression,
    weight: Expression,
    weight_zero: Expression,
    weight_scale: Expression,
    name: str,
    bias: Expression | None = None,
) -> Expression:
    if head.op == "linear":
        weight, weight_zero = weight.T, weight_zero.reshape((1, 1, *weight_zero.shape)[-2:]).T
    op = "integer_conv" if "groups" in head.attrs else "integer_matmul"
    sums = apply(op, x, weight, x_zero, weight_zero, name=name, **head.attrs)
    along_channels = (-1, *[1] * (weight.ndim - 2))
    y = sums.astype(np.float32) * (x_scale.reshape(()) * weight_scale.reshape(along_channels))
    return y if bias is None else y + bias.reshape(along_channels)


_ROWS = Op(
    "dequantised_rows",
    dtype=lambda *dtypes: np.float32,
    reference=lambda codes, scales, zeros: (codes.astype(np.float32) - zeros) * scales,
    lower=dequantised_rows,
)


def _weights(value: Value, match: Match) -> Iterator[Match]:
    """Match a product or a look-up whose weights have one scale and one zero for each row, or for all."""
    if (node := value.node) is None or node.op not in (*PRODUCTS, "take") or not (use := use_of(node)):
        return
    source, axis = use.source, int(use.transposed)
    if not source.type.known or len(source.shape) != 2 or not (found := _quantised(source, axis)):
        return
    varies = any(n != 1 for at, n in enumerate(found.zero.shape, 2 - len(found.zero.shape)) if at != axis)
    is_large = is_worth_packing(source.shape[axis], source.shape[1 - axis])
    if is_large and not varies and value.dtype == np.float32 and _may_be_parameter(found.values):
        others = {f"at{i}": x for i, x in enumerate(node.inputs) if i != (node.op != "take")}
        yield Match(frozenset([node]), {"head": node, "axis": axis, **found._asdict(), **others})


def _on_rows(
    head: Node,
    axis: int,
    values: Expression,
    scale: Expression,
    zero: Expression,
    name: str,
    **others: object,
) -> Expression:
    rows = apply(_ROWS, values.T if axis else values, scale.reshape(-1, 1), zero.reshape(-1, 1))
    operands = [*others.values()]
    operands.insert(head.op != "take", rows.T if head.op in ("matmul", "dot") else rows)
    return apply(head.op, *operands, name=name, **head.attrs)


class RecogniseQuantisedProducts(Rewrite):
    """Multiplies the integers that a product's operands are dequantised from, and scales their exact sums.

    Where only the weights are dequantised, the kernel widens them as it reads them.
    """

    name = "quantised_product"
    substitutions = (
        Substitution(_product, _in_integers, lambda match, result: True, Anchor(_product, _CHANNEL_AXES)),
        Substitution(_weights, _on_rows, lambda match, result: True, Anchor(_weights, (*PRODUCTS, "take"))),
    )
