"""Gradients of elementwise ops. A rule gets the result's gradient `g`, the result `y` and the operands."""

import math
from typing import Any

from treadle.graph import set_gradient

from . import functions as f


def _share(wins: Any, ties: Any, g: Any) -> Any:
    return f.where(wins, g, f.where(ties, g / 2, 0))


def _gelu(g: Any, y: Any, x: Any, approximate: str) -> Any:
    if approximate == "none":
        return g * (0.5 + 0.5 * f.erf(x * 0.5**0.5) + x * f.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
    scale = math.sqrt(8 / math.pi)
    gate = f.sigmoid(scale * x * (1 + 0.044715 * x * x))
    return g * gate * (1 + x * (1 - gate) * scale * (1 + 3 * 0.044715 * x * x))


def _power(g: Any, y: Any, x: Any, p: Any) -> Any:
    return f.where(p == 0, 0, g * p * x ** (p - 1)), f.where(y == 0, 0, g * y * f.log(x.astype(y.dtype)))


def _clip(g: Any, y: Any, x: Any, low: Any, high: Any) -> Any:
    capped = f.maximum(x, low) > high
    return f.where(y == x, g, 0), f.where((x < low) & ~capped, g, 0), f.where(capped & (y != x), g, 0)


_RULES: dict[str, Any] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -g * y / b),
    "remainder": lambda g, y, a, b: (g, -g * (a // b)),
    "fmod": lambda g, y, a, b: (g, -g * f.rint((a - y) / b)),
    "power": _power,
    "maximum": lambda g, y, a, b: (_share(a > b, a == b, g), _share(a < b, a == b, g)),
    "minimum": lambda g, y, a, b: (_share(a < b, a == b, g), _share(a > b, a == b, g)),
    "arctan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "hypot": lambda g, y, a, b: (f.where(y == 0, 0, g * a / y), f.where(y == 0, 0, g * b / y)),
    "copysign": lambda g, y, a, b: (g * f.sign(a) * f.sign(y), None),
    "logaddexp": lambda g, y, a, b: (g * f.exp(a - y), g * f.exp(b - y)),
    "where": lambda g, y, condition, a, b: (None, f.where(condition, g, 0), f.where(condition, 0, g)),
    "clip": _clip,
    "astype": lambda g, y, x, dtype: g,
    "negative": lambda g, y, x: -g,
    "positive": lambda g, y, x: g,
    "absolute": lambda g, y, x: g * f.sign(x),
    "square": lambda g, y, x: 2 * g * x,
    "reciprocal": lambda g, y, x: -g * y * y,
    "sqrt": lambda g, y, x: g / (2 * y),
    "cbrt": lambda g, y, x: g / (3 * y * y),
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * y * math.log(2),
    "expm1": lambda g, y, x: g * f.exp(x),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * math.log(2)),
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "log1p": lambda g, y, x: g / (1 + x),
    "sin": lambda g, y, x: g * f.cos(x),
    "cos": lambda g, y, x: -g * f.sin(x),
    "tan": lambda g, y, x: g * (1 + y * y),
    "arcsin": lambda g, y, x: g / f.sqrt((1 - x) * (1 + x)),
    "arccos": lambda g, y, x: -g / f.sqrt((1 - x) * (1 + x)),
    "arctan": lambda g, y, x: g / (1 + x * x),
    "sinh": lambda g, y, x: g * f.cosh(x),
    "cosh": lambda g, y, x: g * f.sinh(x),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "arcsinh": lambda g, y, x: g / f.hypot(x, 1),
    "arccosh": lambda g, y, x: g / f.sqrt((x - 1) * (x + 1)),
    "arctanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
    "erf": lambda g, y, x: g * f.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "relu": lambda g, y, x: f.where(y > 0, g, 0),  # by the result, which the next layer keeps anyway
    "leaky_relu": lambda g, y, x, slope: (f.where(x > 0, g, g * slope), f.where(x > 0, 0, g * x)),
    "sigmoid": lambda g, y, x: g * y * (1 - y),
    "softplus": lambda g, y, x: g * f.sigmoid(x),
    "gelu": _gelu,
    # Steps are flat wherever they have a slope at all.
    **dict.fromkeys(["floor", "ceil", "trunc", "rint", "sign", "floor_divide"], lambda *given: (None, None)),
}

for _name, _rule in _RULES.items():
    set_gradient(_name)(_rule)
