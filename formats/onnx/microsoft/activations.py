"""ONNX Runtime's GELUs."""

from treadle.graph import Expression
from treadle.ops import functions as f

from ...expressions import Slot
from .declaring import operator


@operator("Gelu", "X")
def gelu(x: Expression) -> Expression:
    return f.gelu(x)


@operator("BiasGelu", "A B", widens=True)
def bias_gelu(x: Expression, bias: Expression) -> Expression:
    return f.gelu(x + bias)


@operator("FastGelu", "X bias?", widens=True)
def fast_gelu(x: Expression, bias: Slot = None) -> Expression:
    return f.gelu(x if bias is None else x + bias, approximate="tanh")


@operator("QuickGelu", "X", widens=True)
def quick_gelu(x: Expression, *, alpha: float = 1.702) -> Expression:
    return x * f.sigmoid(x if alpha == 1 else x * alpha)
