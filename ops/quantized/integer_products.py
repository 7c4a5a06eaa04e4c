"""Exact products of 8-bit integers with zero points. Only model readers and backends make these ops.

The operands are `(left, right, left_zero, right_zero)`. A zero point has its operand's dtype and broadcasts
to it. The results are int32, and wrap.
"""

from typing import Any

import numpy as np

from treadle.graph import Op, Shape, add_op
from treadle.graph.checks import broadcast
from treadle.lowering import Formula, Lowering, View
from treadle.lowering.products import byte_product
from treadle.lowering.products.byte_product import ByteProduct
from treadle.lowering.products.geometry import Geometry
from treadle.lowering.products.matmul import Epilogue, is_stable

from ..compat.onnx_windows import geometry_of
from ..linalg.products import matmul, matmul_shape
from ..nn.convolution import conv_reference, conv_shape, convolve, is_depthwise

BYTES = (np.dtype(np.uint8), np.dtype(np.int8))


def _dtype(*dtypes: np.dtype, **_: object) -> type[np.int32]:
    for operand, zero in zip(dtypes[:2], dtypes[2:], strict=True):
        if operand not in BYTES or zero != operand:
            raise TypeError(
                f"expected uint8 or int8 with a zero point of that dtype, got {operand} and {zero}"
            )
    return np.int32


def _check_zero_point(operand: Shape, zero: Shape) -> None:
    pairs = zip(operand[::-1], broadcast(operand, zero)[::-1], strict=False)
    if len(zero) > len(operand) or any(size != both for size, both in pairs):
        raise ValueError(f"expected a zero point that broadcasts to shape {operand}, got {zero}")


def _wrapped(total: np.ndarray) -> np.ndarray:
    """Return sums that float64 holds exactly as an int32 accumulator would have them."""
    return np.asarray(total).astype(np.int64).astype(np.int32)


def _centred(x: View, zero: View, dtype: type[np.generic]) -> View:
    return x - zero.astype(dtype)


def _packable(x: View, weight: View, x_zero: View, weight_zero: View) -> View | None:
    """Return the weight less its zero point, if the kernel for bytes can take these operands."""
    centred = _centred(weight, weight_zero, np.int16)
    return centred if is_stable(centred) and x_zero.size == 1 and x.size and weight.size else None


def _run(lowering: Lowering, product: ByteProduct) -> View:
    sums = lowering.output()
    return product.emit(lowering, Formula([sums]), sums, [0])[0]


def _matmul_shape(a: Shape, b: Shape, a_zero: Shape, b_zero: Shape) -> Shape:
    _check_zero_point(a, a_zero)
    _check_zero_point(b, b_zero)
    return matmul_shape(a, b)


def _matmul_reference(a: np.ndarray, b: np.ndarray, a_zero: np.ndarray, b_zero: np.ndarray) -> np.ndarray:
    return _wrapped((a.astype(np.float64) - a_zero) @ (b.astype(np.float64) - b_zero))


def _plan_matmul(lowering: Lowering, a: View, b: View, a_zero: View, b_zero: View) -> ByteProduct | None:
    if b.ndim != 2 or (weights := _packable(a, b, a_zero, b_zero)) is None:
        return None
    return byte_product.matrix_product(lowering, a, a_zero.reshaped(()), weights)


def _lower_matmul(lowering: Lowering, a: View, b: View, a_zero: View, b_zero: View) -> View:
    if product := _plan_matmul(lowering, a, b, a_zero, b_zero):
        return _run(lowering, product)
    return matmul(_centred(a, a_zero, np.int32), _centred(b, b_zero, np.int32))


def _window(x: Shape, weight: Shape, attrs: dict[str, Any]) -> Geometry:
    return geometry_of(x, weight[2:], attrs["stride"], attrs["padding"], attrs["dilation"])


def _conv_shape(
    x: Shape, weight: Shape, x_zero: Shape, weight_zero: Shape, *, groups: int, **attrs: Any
) -> Shape:
    _check_zero_point(x, x_zero)
    _check_zero_point(weight, weight_zero)
    attrs["padding"] = _window(x, weight, attrs).padding
    return conv_shape(len(x) - 2, x, weight, groups=groups, **attrs)


def _conv_reference(
    x: np.ndarray, weight: np.ndarray, x_zero: np.ndarray, weight_zero: np.ndarray, **attrs: Any
) -> np.ndarray:
    attrs["padding"] = _window(x.shape, weight.shape, attrs).padding
    left, right = x.astype(np.float64) - x_zero, weight.astype(np.float64) - weight_zero
    return _wrapped(conv_reference(left, right, **attrs))


def _plan_conv(
    lowering: Lowering, x: View, weight: View, x_zero: View, weight_zero: View, *, groups: int, **attrs: Any
) -> ByteProduct | None:
    if is_depthwise(weight.shape, groups) or (weights := _packable(x, weight, x_zero, weight_zero)) is None:
        return None
    geometry = _window(x.shape, weight.shape, attrs)
    return byte_product.convolution(lowering, x, x_zero.reshaped(()), weights, geometry, groups)


def _lower_conv(
    lowering: Lowering, x: View, weight: View, x_zero: View, weight_zero: View, **attrs: Any
) -> View | None:
    if not x.size:
        return None
    if product := _plan_conv(lowering, x, weight, x_zero, weight_zero, **attrs):
        return _run(lowering, product)
    left, right = _centred(x, x_zero, np.int32), _centred(weight, weight_zero, np.int32)
    return convolve(lowering, left, right, Epilogue(), _window(x.shape, weight.shape, attrs), attrs["groups"])


add_op(Op("integer_matmul", _matmul_shape, _dtype, _matmul_reference, _lower_matmul))
# Its attributes are those of `conv_any`. Padding counts as the zero point.
add_op(Op("integer_conv", _conv_shape, _dtype, _conv_reference, _lower_conv))

# By op: `plan(lowering, *views, **attrs)`, which gives None where the kernel for bytes does not serve.
PLANS: dict[str, Any] = {"integer_matmul": _plan_matmul, "integer_conv": _plan_conv}
