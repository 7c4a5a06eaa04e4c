"""ONNX's quantised operators. Integer products are made in float64, which holds them exactly."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, apply
from treadle.graph.op import Attrs
from treadle.ops import functions as f

from ..expressions import Slot, cast, typed
from ..loaded import ModelFileError
from .layers import conv, window_of
from .table import dtype_of, translates


def _aligned(values: Expression, x: Expression, dtype: DTypeLike, axis: int, block: int = 0) -> Expression:
    if values.shape != ():
        values = typed(apply("align_with", values, x, axis=axis, block=block), values.dtype)
    return cast(values, dtype)


def _saturated(x: Expression, zero: Slot, dtype: np.dtype) -> Expression:
    rounded = f.rint(x) if zero is None else f.rint(x) + zero
    return cast(f.clip(rounded, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


# `saturate` bears only on float8, which is refused.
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
) -> Expression:
    dtype = dtype_of(output_dtype) if output_dtype else np.dtype(np.uint8) if zero is None else zero.dtype
    if dtype.kind not in "iu" or (zero is not None and zero.dtype != dtype):
        raise ModelFileError(f"expected an integer output_dtype that the zero point has too, got {dtype}")
    working = dtype_of(precision) if precision else scale.dtype
    ratio = cast(x, working) / _aligned(scale, x, working, axis, block_size)
    wide = np.promote_types(working, np.float32)
    zero = None if zero is None else _aligned(zero, x, wide, axis, block_size)
    return _saturated(ratio if working == wide else cast(ratio, wide), zero, dtype)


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
) -> Expression:
    y = _centred(x, zero, np.float32, axis, block_size) * _aligned(scale, x, np.float32, axis, block_size)
    return cast(typed(y, np.float32), dtype_of(output_dtype) if output_dtype else scale.dtype)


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
) -> Expression:
    scale = _per_row(a_scale) * cast(b_scale, np.float64) / cast(y_scale, np.float64)
    return _saturated(_product(a, b, a_zero, b_zero) * scale, y_zero, y_zero.dtype)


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
) -> Expression:
    y = _convolution(x, weight, x_zero, w_zero, bias, attrs)
    scale = _aligned(w_scale, y, np.float64, 1) * x_scale / y_scale
    return _saturated(y * scale, y_zero, y_zero.dtype)
