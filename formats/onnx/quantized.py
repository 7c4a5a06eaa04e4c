"""ONNX's quantised operators. Integer products are made in float64, which holds them exactly."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, apply
from treadle.graph.op import Attrs
from treadle.ops import functions as f

from ..expressions import Slot, cast, typed
from ..loaded import ModelFileError
from .layers import conv, window_of
from .narrow import E8M0, FORMATS, Typed, converted, element_of, held, holder_of, tagged
from .table import translates


def _aligned(values: Expression, x: Expression, dtype: DTypeLike, axis: int, block: int = 0) -> Expression:
    if values.shape != ():
        values = typed(apply("align_with", values, x, axis=axis, block=block), values.dtype)
    return cast(values, dtype)


def _saturated(x: Expression, zero: Slot, dtype: np.dtype, saturate: bool = True) -> Typed:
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
    zero = None if zero is None else _aligned(zero, x, wide, axis, block_size)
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
) -> Typed:
    y = _centred(x, zero, np.float32, axis, block_size) * _aligned(scale, x, np.float32, axis, block_size)
    return converted(typed(y, np.float32), _precision(output_dtype, dtypes[1]))


def _per_row(values: Expression) -> Expression:
    return cast(values if values.shape == () else apply("vector_as_column", values), np.float64)


def _product(a: Expression, b: Expression, a_zero: Slot, b_zero: Slot) -> Expression:
    left, right = cast(a, np.float64), cast(b, np.float64)
    left = left if a_zero is None else left - _per_row(a_zero)
    return left @ (right if b_zero is None else right - cast(b_zero, np.float64))


def _wrapped(total: Expression) -> Expression:
    """Return an exact sum as an int32 accumulator would hold it."""
    return cast(cast(total, np.int64), np.int32)


@translates("MatMulInteger")
def matmul_integer(a: Expression, b: Expression, a_zero: Slot = None, b_zero: Slot = None) -> Expression:
    return _wrapped(_product(a, b, a_zero, b_zero))


@translates("QLinearMatMul")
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
    scale = _per_row(a_scale) * cast(b_scale, np.float64) / cast(y_scale, np.float64)
    return _saturated(typed(_product(a, b, a_zero, b_zero) * scale, np.float64), y_zero, dtypes[-1])


def _convolution(
    x: Expression, weight: Expression, x_zero: Slot, w_zero: Slot, bias: Slot, attrs: Attrs
) -> Expression:
    bias = None if bias is None else cast(bias, np.float64)
    return conv(_centred(x, x_zero, np.float64, 1), _centred(weight, w_zero, np.float64, 0), bias, **attrs)


@translates("ConvInteger", attributes_of=[conv, window_of])
def conv_integer(
    x: Expression, weight: Expression, x_zero: Slot = None, w_zero: Slot = None, **attrs: Any
) -> Expression:
    return _wrapped(_convolution(x, weight, x_zero, w_zero, None, attrs))


@translates("QLinearConv", attributes_of=[conv, window_of])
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
    y = _convolution(x, weight, x_zero, w_zero, bias, attrs)
    scale = _aligned(w_scale, y, np.float64, 1) * x_scale / y_scale
    return _saturated(y * scale, y_zero, y_zero.dtype)
