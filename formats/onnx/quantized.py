"""ONNX's quantised operators."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, Shape, apply
from treadle.ops import functions as f
from treadle.ops.quantized.rounding import SMALL_INTEGERS, round_saturating, uint8_range

from ..expressions import Slot, cast, constant, typed
from ..loaded import ModelFileError
from .layers import check_kernel, window_of
from .narrow import E8M0, FORMATS, Typed, converted, element_of, held, holder_of, tagged
from .table import translates
from .weights import Weights


def _aligned(values: Expression, x: Expression, dtype: DTypeLike, axis: int, block: int = 0) -> Expression:
    if values.shape != ():
        values = typed(apply("align_with", values, x, axis=axis, block=block), values.dtype)
    return cast(values, dtype)


def _saturated(x: Expression, zero: Slot, dtype: np.dtype, saturate: bool = True) -> Typed:
    """Round `x` to a quantised type. The zero point is held as that type is."""
    if x.dtype == np.float32 and dtype.name in SMALL_INTEGERS:
        return typed(round_saturating(x, constant(0, dtype) if zero is None else zero, dtype.name), dtype)
    zero = None if zero is None else cast(zero, x.dtype)
    if holder_of(dtype).kind == "f":
        return converted(x if zero is None else typed(x + zero, x.dtype), dtype, saturate)
    rounded, limits = f.rint(x) if zero is None else f.rint(x) + zero, ml_dtypes.iinfo(dtype)
    return tagged(cast(f.clip(rounded, int(limits.min), int(limits.max)), holder_of(dtype)), dtype)


def _precision(code: int, scale: np.dtype) -> np.dtype:
    """Return the type that an attribute names, or else that of the scale if one can compute in it."""
    return element_of(code) if code else np.dtype(np.float32) if scale == E8M0 else scale


@translates("QuantizeLinear")
def quantize(
    x: Expression,
    scale: Expression,
    zero: Slot = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    dtypes: Sequence[np.dtype],
) -> Typed:
    dtype = element_of(output_dtype) if output_dtype else np.dtype(np.uint8) if zero is None else dtypes[2]
    is_quantised = dtype.kind in "iu" or (dtype in FORMATS and FORMATS[dtype].bits <= 8)
    if not is_quantised or (zero is not None and dtypes[2] != dtype):
        raise ModelFileError(f"expected a quantised output_dtype that the zero point has too, got {dtype}")
    working = _precision(precision, dtypes[1])
    x, scale = (held(converted(operand, working)) for operand in (x, scale))
    ratio = x / _aligned(scale, x, x.dtype, axis, block_size)
    ratio = held(converted(typed(ratio, x.dtype), working)) if working in FORMATS else ratio
    wide = np.promote_types(x.dtype, np.float32)
    zero = None if zero is None else _aligned(zero, x, zero.dtype, axis, block_size)
    return _saturated(cast(ratio, wide), zero, dtype, bool(saturate))


def _centred(x: Expression, zero: Slot, dtype: DTypeLike, axis: int, block: int = 0) -> Expression:
    wide = cast(x, dtype)
    return wide if zero is None else typed(wide - _aligned(zero, x, dtype, axis, block), dtype)


@translates("DequantizeLinear")
def dequantize(
    x: Expression,
    scale: Expression,
    zero: Slot = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    dtypes: Sequence[np.dtype],
    weights: Weights | None = None,
) -> Typed:
    y = _centred(x, zero, np.float32, axis, block_size) * _aligned(scale, x, np.float32, axis, block_size)
    result = converted(typed(y, np.float32), _precision(output_dtype, dtypes[1]))
    bits = FORMATS[dtypes[0]].bits if dtypes[0] in FORMATS else 8
    if weights is not None:
        weights.note_dequantized(result, (x, scale, zero), bits, axis, block_size)
    return result


@translates("DynamicQuantizeLinear")
def dynamic_quantize(x: Expression) -> list[Expression]:
    """Spread 0 and the range of `x` over uint8. Return the bytes, their scale and their zero point."""
    scale, zero = map(typed, uint8_range(x), (np.float32, np.uint8))
    return [held(_saturated(typed(x / scale, np.float32), zero, zero.dtype)), scale, zero]


def _or_zero(zero: Slot, x: Expression) -> Expression:
    return constant(0, x.dtype) if zero is None else zero


def _per_row(values: Expression) -> Expression:
    return values if values.shape == () else typed(apply("vector_as_column", values), values.dtype)


@translates("MatMulInteger")
def matmul_integer(a: Expression, b: Expression, a_zero: Slot = None, b_zero: Slot = None) -> Expression:
    return typed(apply("integer_matmul", a, b, _per_row(_or_zero(a_zero, a)), _or_zero(b_zero, b)), np.int32)


def requantized(sums: Expression, scale: Expression, zero: Slot, dtype: np.dtype) -> Typed:
    """Scale and round a product's sums. As in ONNX Runtime, integer sums are scaled in float32."""
    working = sums.dtype if sums.dtype.kind == "f" else np.float32
    return _saturated(typed(cast(sums, working) * scale, working), zero, dtype)


@translates("QLinearMatMul", widens=True)
def qlinear_matmul(
    a: Expression,
    a_scale: Expression,
    a_zero: Expression,
    b: Expression,
    b_scale: Expression,
    b_zero: Expression,
    y_scale: Expression,
    y_zero: Expression,
    *,
    dtypes: Sequence[np.dtype],
) -> Typed:
    if "f" in (a.dtype.kind, b.dtype.kind):  # float8, whose products float64 holds exactly
        left, right = cast(a, np.float64) - _per_row(a_zero), cast(b, np.float64) - b_zero
        sums = typed(left @ right, np.float64)
    else:
        sums = matmul_integer(a, b, a_zero, b_zero)
    return requantized(sums, _per_row(a_scale) * b_scale / y_scale, y_zero, dtypes[-1])


@translates("ConvInteger", attributes_of=[window_of])
def conv_integer(
    x: Expression,
    weight: Expression,
    x_zero: Slot = None,
    w_zero: Slot = None,
    *,
    group: int,
    kernel_shape: Shape = (),
    **attrs: Any,
) -> Expression:
    check_kernel(weight, kernel_shape)
    x_zero = _aligned(_or_zero(x_zero, x), x, x.dtype, 1)
    w_zero = _aligned(_or_zero(w_zero, weight), weight, weight.dtype, 0)
    return typed(
        apply("integer_conv", x, weight, x_zero, w_zero, groups=group, **window_of(**attrs)), np.int32
    )


@translates("QLinearConv", attributes_of=[conv_integer, window_of])
def qlinear_conv(
    x: Expression,
    x_scale: Expression,
    x_zero: Expression,
    weight: Expression,
    w_scale: Expression,
    w_zero: Expression,
    y_scale: Expression,
    y_zero: Expression,
    bias: Slot = None,
    **attrs: Any,
) -> Typed:
    sums = conv_integer(x, weight, x_zero, w_zero, **attrs)
    scale = x_scale * _aligned(w_scale, sums, np.float32, 1) / y_scale
    if bias is not None:
        sums = typed(sums + _aligned(bias, sums, np.int32, 1), np.int32)
    return requantized(sums, scale, y_zero, y_zero.dtype)
