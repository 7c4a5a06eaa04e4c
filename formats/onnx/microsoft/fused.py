"""ONNX Runtime's products and convolutions with a transpose, a scale or an activation fused in."""

import inspect
from collections.abc import Callable
from typing import Any

from treadle.graph import Expression, Shape
from treadle.ops import functions as f

from ...expressions import Slot, elu, typed
from ...loaded import ModelFileError
from ..layers import conv, window_of
from ..math import gemm, hard_sigmoid, hard_swish, selu
from ..table import choice
from .declaring import operator

# Each takes its parameters in the order of `activation_params`, and by their names in ONNX's own operator.
_ACTIVATIONS: dict[str, Callable[..., Expression]] = {
    "": lambda x: x,
    "Clip": lambda x, low, high: f.clip(x, low, high),
    "Elu": lambda x, alpha=1.0: elu(x, alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: hard_sigmoid(x, alpha=alpha, beta=beta),
    "HardSwish": lambda x: hard_swish(x),
    "LeakyRelu": lambda x, alpha=0.01: f.leaky_relu(x, alpha),
    "Relu": lambda x: f.relu(x),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: selu(x, alpha=alpha, gamma=gamma),
    "Sigmoid": lambda x: f.sigmoid(x),
    "Softplus": lambda x: f.softplus(x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Tanh": lambda x: f.tanh(x),
    "ThresholdedRelu": lambda x, alpha=1.0: f.where(x > alpha, x, 0),
}


def _activated(x: Expression, activation: str, *in_order: float, **by_name: float | None) -> Expression:
    function = choice("activation", activation, _ACTIVATIONS)
    given = {name: value for name, value in by_name.items() if value is not None}
    try:
        inspect.signature(function).bind(x, *in_order, **given)
    except TypeError:
        raise ModelFileError(f"the activation {activation!r} cannot take {in_order or given}") from None
    return function(x, *in_order, **given)


def _transposed(x: Expression, matrices: int, batch: int) -> Expression:
    x = f.moveaxis(x, 0, -2) if batch else x
    return f.swapaxes(x, -1, -2) if matrices and (x.shape is None or x.ndim > 1) else x


@operator("TransposeMatMul", "A B", widens=True)
@operator("FusedMatMul", "A B", widens=True)
def fused_matmul(
    a: Expression,
    b: Expression,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Expression:
    y = _transposed(a, transA, transBatchA) @ _transposed(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


@operator("FusedGemm", "A B C?", widens=True)
def fused_gemm(
    a: Expression,
    b: Expression,
    c: Slot = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Expression:
    y = typed(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB), a.dtype)
    return _activated(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@operator("FusedConv", "X W B? Z?", attributes_of=[window_of], widens=True)
def fused_conv(
    x: Expression,
    weight: Expression,
    bias: Slot = None,
    residual: Slot = None,
    *,
    group: int = 1,
    kernel_shape: Shape = (),
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **attrs: Any,
) -> Expression:
    y = typed(conv(x, weight, bias, group=group, kernel_shape=kernel_shape, **attrs), x.dtype)
    return _activated(y if residual is None else y + residual, activation, *activation_params)
