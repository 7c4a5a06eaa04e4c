"""ONNX Runtime's operators from quantised tensors to quantised ones. Each computes in float32 between."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.graph import Expression, Shape, apply
from treadle.ops import functions as f

from ...expressions import Slot, constant, typed
from ...loaded import ModelFileError
from .. import layers, math, quantized
from ..layers import window_of
from ..narrow import Typed, held
from .declaring import operator

BYTES = "uint8 int8"

_INTEGERS = f"{BYTES} uint16 int16 uint4 int4"
_UNARY = "X X_scale:S X_zero_point? Y_scale:S Y_zero_point?"
_BINARY = "A A_scale:S A_zero_point? B B_scale:S B_zero_point? C_scale:S C_zero_point?"
_TYPES: dict[str, Any] = {"T": BYTES, "S": "float"}


@operator("QuantizeLinear", "x y_scale y_zero_point?:Q", "y:Q", T="float float16", Q=_INTEGERS)
def quantize(*inputs: Expression, axis: int = 1, dtypes: Sequence[np.dtype]) -> Typed:
    return quantized.quantize(*inputs, axis=axis, dtypes=dtypes)


@operator("DequantizeLinear", "x:Q x_scale x_zero_point?:Q", T="float float16", Q=f"{_INTEGERS} int32")
def dequantize(*inputs: Expression, axis: int = 1, dtypes: Sequence[np.dtype]) -> Typed:
    return quantized.dequantize(*inputs, axis=axis, dtypes=dtypes)


def _single(value: Expression) -> Expression:
    """Return a scale or a zero point as a scalar. A file may have it as a vector of one."""
    return value if value.shape == () else typed(value.reshape(()), value.dtype)


def as_floats(x: Expression, scale: Expression, zero: Slot) -> Expression:
    """Dequantise with one scale and one zero point."""
    zero = None if zero is None else _single(zero)
    return held(dequantize(x, _single(scale), *[] if zero is None else [zero], dtypes=[x.dtype, scale.dtype]))


def _like(x: Expression, y: Expression, scale: Expression, zero: Slot) -> Expression:
    """Return the float32 `y` quantised to the type of `x`."""
    zero = constant(0, x.dtype) if zero is None else _single(zero)
    dtypes = [scale.dtype, scale.dtype, x.dtype]
    return held(quantize(typed(y, np.float32), _single(scale), zero, dtypes=dtypes))


def _through(
    function: Callable[[Expression], Expression],
    x: Expression,
    x_scale: Expression,
    x_zero: Slot,
    y_scale: Expression,
    y_zero: Slot = None,
) -> Expression:
    return _like(x, function(as_floats(x, x_scale, x_zero)), y_scale, y_zero)


def in_channels_first(
    function: Callable[[Expression], Typed], x: Expression, channels_last: int
) -> Expression:
    """Apply a function of images, whose channels come first, to an image that may have them last."""
    if not channels_last:
        return held(function(x))
    y = held(function(typed(f.moveaxis(x, -1, 1), x.dtype)))
    return f.moveaxis(y, 1, -1)


def _binary(name: str, function: Callable[[Expression, Expression], Expression]) -> None:
    @operator(name, _BINARY, **_TYPES)
    def translation(
        a: Expression,
        a_scale: Expression,
        a_zero: Slot,
        b: Expression,
        b_scale: Expression,
        b_zero: Slot,
        y_scale: Expression,
        y_zero: Slot = None,
    ) -> Expression:
        return _like(
            a, function(as_floats(a, a_scale, a_zero), as_floats(b, b_scale, b_zero)), y_scale, y_zero
        )


_binary("QLinearAdd", f.add)
_binary("QLinearMul", f.multiply)


@operator("QLinearSigmoid", _UNARY, **_TYPES)
def sigmoid(*inputs: Expression) -> Expression:
    return _through(f.sigmoid, *inputs)


@operator("QLinearLeakyRelu", _UNARY, **_TYPES)
def leaky_relu(*inputs: Expression, alpha: float = 0.01) -> Expression:
    return _through(lambda x: f.leaky_relu(x, alpha), *inputs)


@operator("QLinearSoftmax", _UNARY, **_TYPES)
def softmax(*inputs: Expression, opset: int, axis: int = -1) -> Expression:
    return _through(lambda x: math.softmax(x, axis=axis, version=opset), *inputs)


@operator("QLinearGlobalAveragePool", _UNARY, **_TYPES)
def global_average_pool(*inputs: Expression, channels_last: int = 0) -> Expression:
    def pool(x: Expression) -> Expression:
        return apply("global_pool", x, op="mean")

    return _through(lambda x: in_channels_first(pool, x, channels_last), *inputs)


def _pooling(*, kernel_shape: Shape, ceil_mode: int = 0) -> None:
    """Declare the attributes that a pool has beyond a window's."""


@operator("QLinearAveragePool", _UNARY, attributes_of=[_pooling, window_of], **_TYPES)
def average_pool(
    *inputs: Expression, channels_last: int = 0, count_include_pad: int = 0, **attrs: Any
) -> Expression:
    def pool(x: Expression) -> Expression:
        return layers.average_pool(x, count_include_pad=count_include_pad, **attrs)

    return _through(lambda x: in_channels_first(pool, x, channels_last), *inputs)


@operator("NhwcMaxPool", "x", attributes_of=[_pooling, window_of], T=BYTES)
def max_pool(x: Expression, **attrs: Any) -> Expression:
    return in_channels_first(lambda x: layers.max_pool(x, outputs=1, **attrs)[0], x, True)


@operator(
    "QLinearWhere",
    "condition:B X x_scale:S x_zero_point Y y_scale:S y_zero_point z_scale:S z_zero_point",
    "Z",
    B="bool",
    **_TYPES,
)
def where(condition: Expression, *inputs: Expression) -> Expression:
    return _like(inputs[0], f.where(condition, as_floats(*inputs[:3]), as_floats(*inputs[3:6])), *inputs[6:])


@operator("QLinearConcat", "Y_scale:S Y_zero_point inputs*:V", V=f"{BYTES} float", **_TYPES)
def concat(y_scale: Expression, y_zero: Expression, *inputs: Expression, axis: int) -> Expression:
    expected = [y_zero.dtype, y_scale.dtype, y_zero.dtype]
    if [x.dtype for x in inputs] != expected * (len(inputs) // 3):
        raise ModelFileError(
            f"expected inputs in threes: a tensor of {y_zero.dtype}, its scale and its zero point"
        )
    parts = [as_floats(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return f.concatenate([_like(y_zero, part, y_scale, y_zero) for part in parts], axis)
