"""ONNX Runtime's products of 8-bit integers."""

from typing import Any

import numpy as np

from treadle.graph import Expression
from treadle.ops import functions as f

from ...expressions import Slot, cast, typed
from ...loaded import ModelFileError
from ..layers import window_of
from ..narrow import Typed
from ..quantized import conv_integer, dynamic_quantize, matmul_integer, qlinear_conv, requantized
from ..recurrent import lstm
from .declaring import operator
from .qlinear import BYTES, in_channels_first


@operator(
    "MatMulIntegerToFloat",
    "A:TA B:TB a_scale b_scale a_zero_point?:TA b_zero_point?:TB bias?",
    widens=True,
    TA=BYTES,
    TB=BYTES,
    T="float float16",
)
def matmul_to_float(
    a: Expression,
    b: Expression,
    a_scale: Expression,
    b_scale: Expression,
    a_zero: Slot = None,
    b_zero: Slot = None,
    bias: Slot = None,
) -> Expression:
    y = cast(matmul_integer(a, b, a_zero, b_zero), np.float32) * (a_scale * b_scale)
    return typed(y if bias is None else y + bias, np.float32)


@operator("DynamicQuantizeMatMul", "A B:TB b_scale b_zero_point?:TB bias?", TB=BYTES, T="float")
def dynamic_matmul(
    a: Expression, b: Expression, b_scale: Expression, b_zero: Slot = None, bias: Slot = None
) -> Expression:
    quantised, a_scale, a_zero = dynamic_quantize(a)
    return matmul_to_float(quantised, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator(
    "QGemm",
    "A:TA a_scale a_zero_point:TA B:TB b_scale b_zero_point:TB C?:TC y_scale? y_zero_point?:TZ",
    "Y:TY",
    T="float",
    TA=BYTES,
    TB=BYTES,
    TC="int32",
    TZ=BYTES,
    TY=f"float {BYTES}",
)
def qgemm(
    a: Expression,
    a_scale: Expression,
    a_zero: Expression,
    b: Expression,
    b_scale: Expression,
    b_zero: Expression,
    c: Slot = None,
    y_scale: Slot = None,
    y_zero: Slot = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Typed:
    if (y_scale is None) != (y_zero is None):
        raise ModelFileError("expected both y_scale and y_zero_point, or neither")
    a, b = (typed(f.swapaxes(x, 0, 1), x.dtype) if turn else x for x, turn in [(a, transA), (b, transB)])
    sums, scale = matmul_integer(a, b, a_zero, b_zero), alpha * a_scale * b_scale
    sums = sums if c is None else typed(sums + c, np.int32)
    if y_scale is None or y_zero is None:
        return typed(cast(sums, np.float32) * scale, np.float32)
    return requantized(sums, scale / y_scale, y_zero, y_zero.dtype)


@operator(
    "QLinearConv",
    "x:TX x_scale x_zero_point:TX w:TW w_scale w_zero_point:TW y_scale y_zero_point:TY B?:TB",
    "y:TY",
    attributes_of=[conv_integer, window_of],
    T="float",
    TX=BYTES,
    TW=BYTES,
    TY=BYTES,
    TB="int32",
)
def conv(x: Expression, *others: Expression, channels_last: int = 0, group: int = 1, **attrs: Any) -> Typed:
    return in_channels_first(lambda x: qlinear_conv(x, *others, group=group, **attrs), x, channels_last)


@operator(
    "DynamicQuantizeLSTM",
    "X W:Q R:Q B? sequence_lens?:I initial_h? initial_c? P? W_scale W_zero_point:Q R_scale R_zero_point:Q",
    "Y? Y_h? Y_c?",
    T="float",
    Q=BYTES,
    I="int32",
)
def dynamic_lstm(
    x: Expression,
    w: Expression,
    r: Expression,
    *others: Expression,
    direction: str = "forward",
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Expression]:
    """An LSTM on the dequantised weights. ONNX Runtime also rounds its inputs and states to bytes."""
    *inputs, w_scale, w_zero, r_scale, r_zero = others
    per_gate = (1 + (direction == "bidirectional"), -1, 1)

    def dequantised(weight: Expression, scale: Expression, zero: Expression) -> Expression:
        centred = cast(f.swapaxes(weight, 1, 2), np.float32) - cast(zero, np.float32).reshape(per_gate)
        return typed(centred * scale.reshape(per_gate), np.float32)

    return lstm(
        x,
        dequantised(w, w_scale, w_zero),
        dequantised(r, r_scale, r_zero),
        *inputs,
        direction=direction,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )
