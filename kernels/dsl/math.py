"""The vocabulary of scalar expressions, on vectors.

float32 exp, log, tanh, erf, sin and cos are polynomials that stay in the vector unit, as are the functions
of `float64.py`; docs/operators.md states their errors. Everything else calls the C library lane by lane.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import float64
from .library import libm, patched
from .simd import Vec, branch, constant, fma, intrinsic, where

sqrt = functools.partial(intrinsic, "sqrt")
floor = functools.partial(intrinsic, "floor")
ceil = functools.partial(intrinsic, "ceil")
trunc = functools.partial(intrinsic, "trunc")
rint = functools.partial(intrinsic, "rint")
copysign = functools.partial(intrinsic, "copysign")


def _for_float32(function: Callable[[Vec], Vec]) -> Callable[[Vec], Vec]:
    wide = _for_float64(function.__name__, getattr(float64, function.__name__, None))
    return lambda x: function(x) if x.dtype == np.float32 else wide(x)


def _for_float64(name: str, function: Callable[..., Vec] | None) -> Callable[..., Vec]:
    """Use `function` on vectors of float64, and the C library's `name` on all else, as on a GPU's scalars."""
    return lambda *x: function(*x) if function and x[0].lanes and x[0].dtype == np.float64 else libm(name, *x)


tan = _for_float64("tan", float64.tan)
arcsin = _for_float64("asin", float64.arcsin)
arccos = _for_float64("acos", float64.arccos)
arctan = _for_float64("atan", float64.arctan)
arctan2 = _for_float64("atan2", float64.arctan2)
_any_power = _for_float64("pow", float64.power)


def power(a: Vec, b: Vec, is_scalar: bool = False) -> Vec:
    """Return `a ** b`. Squares, roots and reciprocals are one operation, which is rounded correctly.

    As in NumPy, a scalar exponent of 0.5 means `sqrt`, which differs from C's `pow` at -0 and -inf.
    """
    plain: dict[float, Callable[[], Vec]] = {
        2: lambda: a * a,
        0.5: lambda: sqrt(a) if is_scalar else where(a == -math.inf, math.inf, sqrt(a) + 0.0),
        -1: lambda: 1 / a,
    }
    if a.lanes:
        others = (b != 2) & (b != 0.5) & (b != -1)
        result = branch(others.bits() != 0, lambda: _any_power(a, b), lambda: a)
    else:
        result = _any_power(a, b)
    for exponent, compute in plain.items():
        result = patched(result, b == exponent, compute)
    return result


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """Evaluate by Horner's rule; the constant term comes first."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = fma(x, result, coefficient)
    return result


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Return the coefficients of the Chebyshev interpolant, which is close to the best polynomial."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def _fit_tail(terms: int) -> list[float]:
    """Return the polynomial p that brings `0.5 / (1 + t * p(t)) ** 8` nearest to the normal tail past t."""
    t = np.linspace(0.01, 6, 600)
    root = np.vectorize(math.erfc)(t / 2**0.5) ** (-1 / 8)
    return np.polynomial.polynomial.polyfit(t, (root - 1) / t, terms - 1, w=t * root**-9).tolist()


_LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in the low bits
_EXP = [1.0, 1.0, *_fit(lambda r: (math.expm1(r) - r) / r**2, -0.3467, 0.3466, 4)]
_LOG = _fit(lambda f: (math.log1p(f) - f + f * f / 2) / f**3, 0.5**0.5 - 1, 2**0.5 - 1, 7)
_TANH = _fit(lambda s: (math.tanh(s**0.5) / s**0.5 - 1) / s, 0, 0.625**2, 4)
_ERF = _fit(lambda s: math.erf(s**0.5) / s**0.5 - 1, 0, 1, 6)
_LOG_ERFC = _fit(lambda t: math.log(math.erfc(t + 1)), 0, 3, 8)
_TAIL = _fit_tail(8)
_SIN = _fit(lambda s: (math.sin(s**0.5) / s**0.5 - 1) / s, 0, (math.pi / 2) ** 2, 4)


def at_most(x: Vec, limit: Vec | float) -> Vec:
    """Return the smaller, keeping a NaN in `x`. This is one instruction."""
    return where(x > limit, limit, x)


def at_least(x: Vec, limit: Vec | float) -> Vec:
    """Return the larger, keeping a NaN in `x`. This is one instruction."""
    return where(x < limit, limit, x)


def _exp_reduction(x: Vec) -> tuple[Vec, Vec]:
    """Return n and a small r with exp(x) = 2**n * exp(r)."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    reduced = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return shifted.view("int32") - int(np.float32(_ROUNDER).view(np.int32)), reduced


def _power_of_two(n: Vec) -> Vec:
    return ((n + 127) << 23).view("float32")


def _exp_normal(x: Vec) -> Vec:
    """Return exp(x) for float32 x between -87 and 88."""
    n, reduced = _exp_reduction(x)
    return polynomial(reduced, _EXP) * _power_of_two(n)


@_for_float32
def exp(x: Vec) -> Vec:
    # Underflowing arithmetic is slow on some processors, so lanes that end as 0 are computed as exp(0).
    vanishes = x < -104.0
    n, reduced = _exp_reduction(at_most(where(vanishes, 0.0, x), 89.0))
    half = n >> 1  # two factors reach both infinity and the subnormals
    return where(vanishes, 0.0, polynomial(reduced, _EXP) * _power_of_two(half) * _power_of_two(n - half))


@_for_float32
def log(x: Vec) -> Vec:
    subnormal = x < 2.0**-126
    root_half = int(np.float32(0.5**0.5).view(np.int32))
    bits = where(subnormal, x * 2.0**23, x).view("int32") - root_half
    exponent = (bits >> 23).astype("float32")
    exponent = where(subnormal, exponent - 23, exponent)
    f = ((bits & 0x7FFFFF) + root_half).view("float32") - 1
    small = fma(f * f, fma(f, polynomial(f, _LOG), -0.5), exponent * _LN2_LOW)
    result = fma(exponent, _LN2_HIGH, f + small)
    special = where(x < 0, math.nan, where(x == 0, -math.inf, x))
    return where((x > 0) & (x < math.inf), result, special)


@_for_float32
def tanh(x: Vec) -> Vec:
    size, square = abs(x), x * x
    near = fma(size * square, polynomial(square, _TANH), size)
    far = 1 - 2 / (_exp_normal(2 * at_most(size, 10.0)) + 1)
    return copysign(where(size < 0.625, near, far), x)


@_for_float32
def erf(x: Vec) -> Vec:
    size = abs(x)
    near = fma(size, polynomial(x * x, _ERF), size)
    far = 1 - _exp_normal(polynomial(at_most(size, 4.0) - 1, _LOG_ERFC))
    return copysign(where(size < 1, near, far), x)


def normal_cdf(x: Vec) -> Vec:
    """Return `(1 + erf(x / sqrt(2))) / 2`. In float32, one curve for the tail is half the work of `erf`."""
    if x.dtype != np.float32:
        return 0.5 * (1 + erf(x * 0.5**0.5))
    size = abs(x)
    excess = size * polynomial(size, _TAIL)
    for _ in range(3):  # squares `1 + excess`, which would round more if it were held so
        excess = fma(excess, excess, excess + excess)
    tail = 0.5 / (1 + excess)
    return where(x < 0, tail, 1 - tail)


def _sine(name: str, x: Vec, phase: float) -> Vec:
    """Return sin(x + phase * pi). The reduction is in float64, which is exact enough below 2**20."""
    if x.dtype != np.float32 or not x.lanes:
        return _for_float64(name, getattr(float64, name))(x)

    def moderate() -> Vec:
        wide = x.astype("float64")
        shifted = fma(wide, 1 / math.pi, phase) + 1.5 * 2**52
        turns = shifted - 1.5 * 2**52 - phase
        high = float(np.float32(math.pi))
        r = fma(turns, high - math.pi - math.sin(math.pi), fma(turns, -high, wide)).astype("float32")
        result = fma(r * r * r, polynomial(r * r, _SIN), r)
        result = (result.view("int32") ^ (shifted.view("int64").astype("int32") << 31)).view("float32")
        return result if phase else where(x == 0, x, result)

    large = ~(abs(x) < 2.0**20)
    return branch(large.bits() == 0, moderate, lambda: where(large, libm(name, x), moderate()))


def sin(x: Vec) -> Vec:
    return _sine("sin", x, 0.0)


def cos(x: Vec) -> Vec:
    return _sine("cos", x, 0.5)


def sigmoid(x: Vec) -> Vec:
    """Return 1 / (1 + exp(-x)). In float32 the longest chain of dependent steps sets the speed."""
    size = abs(x)
    if x.dtype != np.float32:
        small = exp(-size)
        return where(x < 0, small, 1.0) / (1 + small)
    n, reduced = _exp_reduction(-at_most(size, 104.0))
    square = reduced * reduced
    low, middle, high = (polynomial(reduced, _EXP[i:j]) for i, j in [(0, 2), (2, 4), (4, 7)])
    p = fma(square, fma(square, high, middle), low)
    # Both terms of the quotient are 2**64 times too large, so that one factor reaches the subnormals.
    scale = where(size > 104.0, 0.0, _power_of_two(n + 64))
    return where(x < 0, p * scale, 2.0**64) / fma(p, scale, 2.0**64)


def maximum(a: Vec, b: Vec) -> Vec:
    return where((a > b) | (a != a), a, b)


def minimum(a: Vec, b: Vec) -> Vec:
    return where((a < b) | (a != a), a, b)


def _safe_divisor(a: Vec, b: Vec) -> Vec:
    """Replace by 1 the divisors on which the processor would trap."""
    traps = b == 0
    if a.dtype.kind == "i":
        traps = traps | ((b == -1) & (a == np.iinfo(a.dtype).min))
    return where(traps, 1, b)


def fmod(a: Vec, b: Vec) -> Vec:
    return libm("fmod", a, b) if a.dtype.kind == "f" else a % _safe_divisor(a, b)


def _wrong_sign(rest: Vec, b: Vec) -> Vec:
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def remainder(a: Vec, b: Vec) -> Vec:
    rest = fmod(a, b)
    rest = where(_wrong_sign(rest, b), rest + b, rest)
    return where(rest == 0, copysign(0.0, b), rest) if a.dtype.kind == "f" else rest


def floor_divide(a: Vec, b: Vec) -> Vec:
    rest = fmod(a, b)
    borrow = _wrong_sign(rest, b).astype(a.dtype)
    if a.dtype.kind != "f":
        return where(b == 0, 0, a // _safe_divisor(a, b) - borrow)
    quotient = (a - rest) / b - borrow
    return where(b == 0, a / b, where(quotient == 0, copysign(0.0, a / b), rint(quotient)))


def shift_left(a: Vec, b: Vec) -> Vec:
    bits = 8 * a.dtype.itemsize
    return where((b >= 0) & (b < bits), a << (b & (bits - 1)), 0)


def shift_right(a: Vec, b: Vec) -> Vec:
    last = 8 * a.dtype.itemsize - 1
    return where((b >= 0) & (b <= last), a >> (b & last), (a >> last) >> 1)


def sign(a: Vec) -> Vec:
    one = constant(1, a.dtype)
    return where(a > 0, one, where(a < 0, -one, where(a == 0, 0, a)))


VOCABULARY = {name: item for name, item in globals().items() if name.islower() and name[0] != "_"}
VOCABULARY.update(inf=math.inf, nan=math.nan)
