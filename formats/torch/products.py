"""ATen's matrix products. Tracing takes `linear` apart, and it is put together again here."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from treadle.graph import Expression, value_of
from treadle.ops import functions as f

from .elementwise import scaled
from .table import Call, translates
from .values import Int, Scalar, Slot, are_same, equals, example, reshaped, size_of

_aten = torch.ops.aten
RESHAPES = _aten.view.default, _aten._unsafe_view.default, _aten.reshape.default


def _affine(x: Expression, matrix: Expression, bias: Slot = None) -> Expression:
    """Return `x @ matrix + bias`, as `linear` if the matrix is a transpose."""
    node = value_of(matrix).node
    if matrix.ndim == 2 and node is not None and node.op == "transpose" and node.attrs["axes"] == (1, 0):
        return _linear(x, Expression(node.inputs), bias)
    return x @ matrix if bias is None else x @ matrix + bias


@translates("linear")
def _linear(x: Expression, weight: Expression, bias: Slot) -> Expression:
    if weight.ndim == 2 and (bias is None or (bias.shape == weight.shape[:1] and None not in bias.shape)):
        return f.linear(x, weight, bias)
    return x @ weight.T if bias is None else x @ weight.T + bias


@translates("mm bmm mv dot vdot matmul")
def _multiply(a: Expression, b: Expression) -> Expression:
    return _affine(a, b)


@translates("addmm addmv baddbmm")
def _multiply_and_add(
    bias: Expression, a: Expression, b: Expression, *, beta: Scalar, alpha: Scalar
) -> Expression:
    """With a `beta` of 0, not even a NaN in the bias counts."""
    shift = None if equals(beta, 0) else scaled(bias, beta)
    if equals(alpha, 1):
        return _affine(a, b, shift)
    return scaled(a @ b, alpha) if shift is None else scaled(a @ b, alpha) + shift


@translates("addbmm")
def _add_products(
    bias: Expression, a: Expression, b: Expression, *, beta: Scalar, alpha: Scalar
) -> Expression:
    total = scaled(f.sum(a @ b, 0, dtype=a.dtype), alpha)
    return total if equals(beta, 0) else total + scaled(bias, beta)


def product_in_shape(call: Call, sizes: Sequence[Int]) -> Slot:
    """Translate a view that cuts a product's rows into several axes, as a product of data with those axes.

    Then no reshape stands between the product and what follows it, so the two can be fused.
    """
    source: Node = call.node.args[0]
    shape = example(call.node).shape
    if source.target not in (_aten.mm.default, _aten.addmm.default) or source.kwargs or len(source.users) > 1:
        return None
    *bias, rows, matrix = source.args
    if not are_same(shape[-1:], example(source).shape[-1:]) or any(example(x).ndim > 1 for x in bias):
        return None
    if rows.target in RESHAPES and are_same(
        example(rows.args[0]).shape, (*shape[:-1], example(rows).shape[1])
    ):
        x = call.value(rows.args[0])
    elif are_same(example(rows).shape[1:], [0]):  # a size of -1 would not follow
        return None
    else:
        x = reshaped(call.value(rows), [*sizes[:-1], size_of(call.value(rows), 1)])
    return _affine(x, call.value(matrix), *map(call.value, bias))
