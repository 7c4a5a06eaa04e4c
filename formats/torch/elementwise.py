"""ATen's elementwise ops.

Operands are converted to the dtype that torch's promotion gives, so that NumPy's never has a say. That is the
result's dtype, except in comparisons. float16 is then widened, and a Python number is never rounded to it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from treadle.graph import Expression
from treadle.ops import functions as f

from ..expressions import elu
from .table import Call, Unsupported, translates
from .values import DTYPES, Scalar, cast, equals, example, is_fixed, wide

_EXAMPLES = {torch.SymBool: True, torch.SymInt: 1, torch.SymFloat: 1.0}


def operand(x: Scalar, dtype: np.dtype) -> Expression:
    """Return an operand of an op whose operands promote to `dtype`."""
    is_number = not isinstance(x, Expression) or not x.ndim
    return cast(x if is_number else cast(x, dtype), wide(dtype))


def promoting(names: str, function: Callable[..., Expression]) -> None:
    """Enter ops whose positional arguments are all operands."""

    def translation(*operands: Scalar, call: Call) -> Expression:
        return function(*[operand(x, call.dtype) for x in operands])

    translates(names)(translation)


def compared_as(call: Call) -> np.dtype:
    """Return the dtype in which an op compares its first two operands."""
    return DTYPES[torch.result_type(*[_EXAMPLES.get(type(x), x) for x in map(example, call.node.args[:2])])]


def _comparing(name: str, function: Callable[..., Expression]) -> None:
    def translation(a: Scalar, b: Scalar, *, call: Call) -> Expression:
        dtype = compared_as(call)
        return function(cast(a, dtype), cast(b, dtype))

    translates(f"{name}.Tensor {name}.Scalar")(translation)


def _unless_integers(function: Callable[[Expression], Expression]) -> Callable[[Expression], Expression]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _sign(x: Expression) -> Expression:
    """Unlike NumPy's, this sign of NaN is 0."""
    return x if x.dtype.kind == "b" else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


_SAME = "cos cosh erf exp exp2 expm1 log log10 log1p log2 reciprocal relu sigmoid sin sinh sqrt tan tanh"
for _name in f"{_SAME} maximum minimum hypot logaddexp".split():
    promoting(_name, getattr(f, _name))
for _name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "atan2"):
    promoting(_name, getattr(f, f"arc{_name[1:]}"))
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor", "remainder"):
    promoting(f"{_name}.Tensor {_name}.Scalar {_name}.Scalar_Tensor", getattr(f, _name))
for _name in ("left_shift", "right_shift"):
    _forms = f"bitwise_{_name}.Tensor bitwise_{_name}.Tensor_Scalar bitwise_{_name}.Scalar_Tensor"
    promoting(f"{_forms} __{_name[0]}shift__.Tensor __{_name[0]}shift__.Scalar", getattr(f, _name))
for _name in ("ceil", "floor", "trunc"):
    promoting(_name, _unless_integers(getattr(f, _name)))
promoting("round", _unless_integers(f.rint))
promoting("abs", f.absolute)
promoting("neg", f.negative)
promoting("sign sgn", _sign)
promoting("bitwise_not", f.invert)
promoting("rsqrt", lambda x: 1 / f.sqrt(x))
promoting("mul.Tensor mul.Scalar", f.multiply)
promoting("div.Tensor div.Scalar true_divide.Tensor", f.divide)
promoting("floor_divide floor_divide.Scalar", f.floor_divide)
promoting("fmod.Tensor fmod.Scalar", f.fmod)
promoting("copysign.Tensor copysign.Scalar", f.copysign)
promoting("fmax", lambda a, b: f.where((a > b) | f.isnan(b), a, b))
promoting("fmin", lambda a, b: f.where((a < b) | f.isnan(b), a, b))
promoting("clamp_min clamp_min.Tensor", f.maximum)
promoting("clamp_max clamp_max.Tensor", f.minimum)
promoting("hardtanh", f.clip)
promoting("leaky_relu", f.leaky_relu)
promoting("_prelu_kernel", f.leaky_relu)
promoting("silu", lambda x: x * f.sigmoid(x))
promoting("hardsigmoid", lambda x: f.clip(x + 3, 0, 6) / 6)
promoting("hardswish", lambda x: x * f.clip(x + 3, 0, 6) / 6)
promoting("threshold", lambda x, threshold, value: f.where(x <= threshold, value, x))

_COMPARISONS = {"eq": f.equal, "ne": f.not_equal, "lt": f.less, "le": f.less_equal, "gt": f.greater}
for _name, _function in (_COMPARISONS | {"ge": f.greater_equal}).items():
    _comparing(_name, _function)

for _name in ("logical_and", "logical_or", "logical_xor"):
    translates(_name)(functools.partial(lambda function, a, b: function(a, b), getattr(f, _name)))
translates("logical_not")(lambda x: f.logical_not(x))
translates("isnan")(lambda x: f.isnan(x))
translates("isinf")(lambda x: f.isinf(x))
translates("signbit")(lambda x: (f.copysign(1, x) if x.dtype.kind == "f" else x) < 0)


def scaled(x: Expression, factor: Scalar) -> Expression:
    """Return `x * factor` in the dtype of `x`, adding no node for a factor of 1."""
    return x if equals(factor, 1) else x * cast(factor, x.dtype)


@translates("add.Tensor add.Scalar")
def _add(a: Scalar, b: Scalar, factor: Scalar = 1, *, alpha: Scalar = 1, call: Call) -> Expression:
    return operand(a, call.dtype) + scaled(scaled(operand(b, call.dtype), factor), alpha)


@translates("sub.Tensor sub.Scalar")
def _subtract(a: Scalar, b: Scalar, factor: Scalar = 1, *, alpha: Scalar = 1, call: Call) -> Expression:
    return operand(a, call.dtype) - scaled(scaled(operand(b, call.dtype), factor), alpha)


@translates("rsub.Tensor rsub.Scalar")
def _subtract_from(a: Scalar, b: Scalar, factor: Scalar = 1, *, alpha: Scalar = 1, call: Call) -> Expression:
    return _subtract(b, a, factor, alpha=alpha, call=call)


@translates("div.Tensor_mode div.Scalar_mode")
def _divide(a: Scalar, b: Scalar, *, rounding_mode: str | None, call: Call) -> Expression:
    x, y = operand(a, call.dtype), operand(b, call.dtype)
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return x // y
    return f.trunc(cast(x / y, call.dtype)) if x.dtype.kind == "f" else (x - f.fmod(x, y)) // y


@translates("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def _power(base: Scalar, exponent: Scalar, *, call: Call) -> Expression:
    x, p = operand(base, call.dtype), operand(exponent, call.dtype)
    if x.dtype.kind == "b":
        return x | ~p
    if equals(exponent, 1):
        return x
    if equals(exponent, 2):
        return f.square(x)
    if x.dtype.kind == "f":
        roots: dict[Any, Callable[[], Expression]] = {
            0.5: lambda: f.sqrt(x),
            -0.5: lambda: 1 / f.sqrt(x),
            -1: lambda: 1 / x,
            -2: lambda: 1 / f.square(x),
        }
        return roots[exponent]() if is_fixed(exponent) and exponent in roots else f.power(x, p)
    # A negative power of an integer is rounded towards zero, where NumPy would refuse it.
    return f.where((p < 0) & (abs(x) != 1), 0, f.power(x, f.where(p < 0, p & 1, p)))


@translates("clamp clamp.Tensor")
def _clamp(x: Expression, low: Scalar | None, high: Scalar | None, *, call: Call) -> Expression:
    limits = [None if limit is None else operand(limit, call.dtype) for limit in (low, high)]
    return f.clip(operand(x, call.dtype), *limits)


@translates("where.self")
def _where(condition: Expression, a: Scalar, b: Scalar, *, call: Call) -> Expression:
    return f.where(cast(condition, bool), cast(a, call.dtype), cast(b, call.dtype))


@translates("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Expression, mask: Expression, value: Scalar) -> Expression:
    return f.where(mask, cast(value, x.dtype), x)


@translates("round.decimals")
def _round_to(x: Expression, *, decimals: int, call: Call) -> Expression:
    if call.dtype.kind != "f":
        raise Unsupported("decimals of integers")
    x, unit = operand(x, call.dtype), math.pow(10, abs(decimals))
    return f.rint(x * unit) / unit if decimals >= 0 else f.rint(x / unit) * unit


@translates("gelu")
def _gelu(x: Expression, *, approximate: str) -> Expression:
    return f.gelu(x, approximate)


@translates("elu")
def _elu(x: Expression, alpha: float, scale: float, input_scale: float, *, call: Call) -> Expression:
    x = operand(x, call.dtype)
    if input_scale == 1:
        return scaled(elu(x, alpha), scale)
    return f.where(x > 0, x * scale, f.expm1(f.minimum(x, 0) * input_scale) * (alpha * scale))


@translates("softplus")
def _softplus(x: Expression, beta: float, threshold: float, *, call: Call) -> Expression:
    x = operand(x, call.dtype)
    steep = scaled(x, beta)
    return f.where(steep > threshold, x, scaled(f.softplus(steep), 1 / beta))
