"""Elementary functions on vectors of float64. docs/operators.md states their errors.

Each reduces its argument to a short interval and evaluates a polynomial there. Where one rounding would
cost too much, a number is carried as a pair: its rounded value, and the small rest. Lanes that a reduction
cannot take, such as huge angles, go to the C library, and a lane's own value alone decides that.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from .library import libm, patched
from .simd import Vec, constant, fma, intrinsic, where

Pair = tuple[Vec, Vec]
Series = Callable[[int], Fraction]  # the coefficient of each power

_TERMS = 32  # of a series: on the intervals here, the rest is far below float64's precision
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_TINY = 2.0**-1022  # the smallest normal number
_SIGN = -(2**63)
_exact_fma = functools.partial(intrinsic, "fma")  # rounded once on every processor, which `fma` is not


def _arctan_series(k: int) -> Fraction:
    return Fraction((-1) ** k, 2 * k + 1)


@functools.cache
def _tanh_series(k: int) -> Fraction:
    """Return the coefficient of x ** (2k + 1), which follows from tanh' = 1 - tanh ** 2."""
    square = sum(_tanh_series(i) * _tanh_series(k - 1 - i) for i in range(k))
    return Fraction((k == 0) - square, 2 * k + 1)


def _split(number: Fraction, *widths: int) -> list[float]:
    """Return floats that add up to a number: one with each count of significant bits, and the rest."""
    parts = []
    for width in widths:
        scale = Fraction(2) ** (width - math.frexp(number)[1])
        parts.append(float(round(number * scale) / scale))
        number -= Fraction(parts[-1])
    return [*parts, float(number)]


# The leading parts are short, so that their products with a count of octaves or quadrants are exact.
_LN2 = _split(sum((Fraction(2, (2 * k + 1) * 3 ** (2 * k + 1)) for k in range(40)), Fraction()), 42)
_PI = 4 * sum((_arctan_series(k) / n ** (2 * k + 1) for k in range(70) for n in (2, 3)), Fraction())
_HALF_PI, _QUARTER_PI = _split(_PI / 2, 33, 33), _split(_PI / 4, 50)
_TWO_THIRDS = _split(Fraction(2, 3), 53)


def _fitted(series: Series, low: float, high: float, degree: int) -> Callable[[Vec], Vec]:
    """Return a polynomial that is close to the best for a power series on an interval.

    It is Chebyshev's economisation, in exact arithmetic: each term above `degree` is cancelled by a
    multiple of the interval's Chebyshev polynomial.
    """

    @functools.cache
    def coefficients() -> list[float]:
        a, b = (Fraction(end).limit_denominator(4096) for end in (low, high))
        line = np.array([(a + b) / (a - b), 2 / (b - a)])
        basis = [np.array([Fraction(1)]), line]
        while len(basis) < _TERMS:
            basis.append(2 * np.convolve(line, basis[-1]) - np.append(basis[-2], [0, 0]))
        terms = np.array([series(k) for k in range(_TERMS)])
        for chebyshev in basis[:degree:-1]:
            terms = (terms - chebyshev * (terms[-1] / chebyshev[-1]))[:-1]
        return [*map(float, terms)]

    def evaluate(x: Vec) -> Vec:
        """Estrin's scheme has short chains. The constant comes last, so that one rounding is of its size."""
        first, *terms = (constant(number, x.dtype, x.lanes) for number in coefficients())
        step = x
        while len(terms) > 1:
            pairs = [fma(step, b, a) for a, b in zip(terms[::2], terms[1::2], strict=False)]
            terms, step = pairs + terms[2 * len(pairs) :], step * step
        return fma(x, terms[0], first)

    return evaluate


# What is left of each function after its first terms. All but the first take the argument's square.
_EXP = _fitted(lambda k: Fraction(1, math.factorial(k + 2)), -0.347, 0.347, 10)
_LOG = _fitted(lambda k: Fraction(2, 2 * k + 3), 0, 0.0295, 6)
_LONG_LOG = _fitted(lambda k: Fraction(2, 2 * k + 5), 0, 0.0295, 7)
_TANH = _fitted(lambda k: _tanh_series(k + 1), 0, 0.625**2, 11)
_SIN = _fitted(lambda k: Fraction(-((-1) ** k), math.factorial(2 * k + 3)), 0, 0.617, 6)
_COS = _fitted(lambda k: Fraction((-1) ** k, math.factorial(2 * k + 4)), 0, 0.617, 5)
_ARCTAN = _fitted(lambda k: _arctan_series(k + 1), 0, 0.25, 12)
_ARCSIN = _fitted(lambda k: Fraction(math.comb(2 * k + 2, k + 1), 4 ** (k + 1) * (2 * k + 3)), 0, 0.25, 12)


def _sum(large: Vec | float, small: Vec) -> Pair:
    """Return a sum and its rounding error. `large` may also be 0."""
    total = large + small
    return total, (large - total) + small


def _product(a: Vec, b: Vec | float) -> Pair:
    """Return a product and its rounding error."""
    product = a * b
    return product, _exact_fma(a, b, -product)


def _flipped(x: Vec, bits: Vec) -> Vec:
    """Return `x`, negated where the highest of `bits` is set."""
    return (x.view("int64") ^ (bits.view("int64") & _SIGN)).view("float64")


def _scaled(x: Vec, shifted: Vec) -> Vec:
    """Return `x * 2**n`, given `n + _ROUNDER`, if that is a normal number."""
    return (x.view("int64") + (shifted.view("int64") << 52)).view("float64")


def _exp_parts(x: Vec, rest: Vec | None = None) -> Pair:
    """Return y near 1 and `n + _ROUNDER`, with exp(x + rest) = y * 2**n."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    high, low = fma(n, -_LN2[0], x), n * -_LN2[1] if rest is None else fma(n, -_LN2[1], rest)
    r, (head, error) = high + low, _sum(1.0, high)
    return head + fma(r * r, _EXP(r), error + low), shifted


def exp(x: Vec) -> Vec:
    y, shifted = _exp_parts(x)

    def extreme() -> Vec:
        """Scale in two steps, of which the second overflows or rounds to a subnormal."""
        shift = where(x < 0, constant(-64, x.dtype), 64.0)
        far = _scaled(y, shifted - shift) * where(x < 0, constant(2.0**-64, x.dtype), 2.0**64)
        return where(abs(x) < 746.0, far, where(x < 0, 0.0, x + math.inf))

    return patched(_scaled(y, shifted), ~(abs(x) < 708.0), extreme)


def _octaves(x: Vec) -> Pair:
    """Return n and f with x = 2**n * (1 + f), where 1 + f is within a factor of sqrt(2) of 1."""
    root_half, one, integers = (int(np.float64(n).view(np.uint64)) for n in (0.5**0.5, 1, 2**52))
    bits = x.view("uint64") + (one - root_half)
    n = ((bits >> 52) | integers).view("float64") - (2.0**52 + 1023)
    return n, ((bits & (2**52 - 1)) + root_half).view("float64") - 1


def _is_normal(x: Vec) -> Vec:
    return (x >= _TINY) & (x < math.inf)


def _log(n: Vec, f: Vec) -> Vec:
    """With s = f / (2 + f), log(1 + f) is 2 artanh(s), whose first term 2s equals f - sf."""
    s = f / (2 + f)
    square = s * s
    return fma(n, _LN2[0], f + fma(s, fma(square, _LOG(square), -f), n * _LN2[1]))


def log(x: Vec) -> Vec:
    def unusual() -> Vec:
        n, f = _octaves(x * 2.0**52)
        special = where(x < 0, math.nan, where(x == 0, -math.inf, x))
        return where((x > 0) & (x < _TINY), _log(n - 52, f), special)

    return patched(_log(*_octaves(x)), ~_is_normal(x), unusual)


def _long_log(x: Vec) -> Pair:
    """Return the logarithm of a normal number to about 64 bits. The series' first two terms are pairs."""
    n, f = _octaves(x)
    inverse = 1 / (2 + f)
    s = f * inverse
    s_rest = _exact_fma(-s, f, f - (s + s)) * inverse
    square, square_rest = _product(s, s)
    cube, cube_rest = _product(square, s)
    term, term_rest = _product(cube, _TWO_THIRDS[0])
    term_rest = fma(fma(square_rest, s, cube_rest), _TWO_THIRDS[0], fma(cube, _TWO_THIRDS[1], term_rest))
    first, first_rest = _sum(n * _LN2[0], s + s)
    head, head_rest = _sum(first, term)
    slope = fma(fma(square, square, square), 2, 2)
    rest = fma(s_rest, slope, term_rest) + (fma(n, _LN2[1], first_rest) + head_rest)
    return _sum(head, fma(cube * square, _LONG_LOG(square), rest))


def power(a: Vec, b: Vec) -> Vec:
    high, low = _long_log(abs(a))
    exponent, rest = _product(b, high)
    vanishes = (a == 0) & (b > 0)
    size = where(vanishes, 0.0, _scaled(*_exp_parts(exponent, fma(b, low, rest))))

    def signed() -> Vec:
        is_whole, is_even = (intrinsic("rint", y) == y for y in (b, b * 0.5))
        return where(is_whole, where(is_even, size, -size), where(vanishes, size, math.nan))

    usual = (_is_normal(abs(a)) & (abs(exponent) < 708.0)) | vanishes
    return patched(patched(size, a.view("int64") < 0, signed), ~usual, lambda: libm("pow", a, b))


def tanh(x: Vec) -> Vec:
    size, square = abs(x), x * x
    near = fma(size * square, _TANH(square), size)
    far = 1 - 2 / (_scaled(*_exp_parts(where(size < 20.0, size + size, 40.0))) + 1)
    return _flipped(where(size >= 0.625, far, near), x)


def _quadrant(x: Vec) -> tuple[Vec, Pair, Pair, Vec]:
    """Write |x| as n pi / 2 + r. Return bits that end in n, sin(r), cos(r), and where r is not reliable."""
    size = abs(x)
    shifted = fma(size, 2 / math.pi, _ROUNDER)
    n = shifted - _ROUNDER
    r, rest = _sum(fma(n, -_HALF_PI[0], size), n * -_HALF_PI[1])
    r, rest = _sum(r, fma(n, -_HALF_PI[2], rest))
    square = r * r
    head, error = _sum(1.0, square * -0.5)
    sine = r, fma(r * square, _SIN(square), rest * head)
    cosine = head, fma(square * square, _COS(square), fma(-r, rest, error))
    return shifted.view("int64"), sine, cosine, ~((size < 2.0**20) & (abs(r) >= size * 2.0**-60))


def _turned(n: Vec, sine: Pair, cosine: Pair) -> Vec:
    """Return sin(n pi / 2 + r)."""
    return _flipped(where((n << 63) < 0, cosine[0] + cosine[1], sine[0] + sine[1]), n << 62)


def sin(x: Vec) -> Vec:
    n, sine, cosine, hard = _quadrant(x)
    return patched(_flipped(_turned(n, sine, cosine), x), hard, lambda: libm("sin", x))


def cos(x: Vec) -> Vec:
    n, sine, cosine, hard = _quadrant(x)
    return patched(_turned(n + 1, sine, cosine), hard, lambda: libm("cos", x))


def tan(x: Vec) -> Vec:
    n, sine, cosine, hard = _quadrant(x)
    odd, parts = (n << 63) < 0, list(zip(_sum(*sine), _sum(*cosine), strict=True))
    top, top_rest = (where(odd, -c, s) for s, c in parts)
    bottom, bottom_rest = (where(odd, s, c) for s, c in parts)
    inverse = 1 / bottom
    rough = top * inverse
    error = _exact_fma(-rough, bottom, top) + fma(-rough, bottom_rest, top_rest)
    return patched(_flipped(fma(error, inverse, rough), x), hard, lambda: libm("tan", x))


def _angle(eighths: Vec, t: Vec, excess: Vec) -> Vec:
    """Return `eighths * pi / 4 + t * (1 + excess)`."""
    head, error = _sum(eighths * _QUARTER_PI[0], t)
    return head + fma(t, excess, fma(eighths, _QUARTER_PI[1], error))


def arctan2(y: Vec, x: Vec) -> Vec:
    """Measure the angle from the nearest axis or diagonal."""
    steep, left = abs(y) > abs(x), x < 0
    small, large = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    diagonal = small + small > large  # so their difference is exact
    t = where(diagonal, small - large, small) / where(diagonal, small + large, large)
    eighths = where(diagonal, constant(1, x.dtype), 0.0)
    eighths = where(steep, 2 - eighths, eighths)
    square = t * t
    angle = _angle(where(left, 4 - eighths, eighths), where(steep ^ left, -t, t), square * _ARCTAN(square))
    return patched(_flipped(angle, y), ~_is_normal(small + large), lambda: libm("atan2", y, x))


def arctan(x: Vec) -> Vec:
    return arctan2(x, constant(1, x.dtype, x.lanes))


def _arcsin_parts(x: Vec) -> tuple[Vec, Vec, Vec]:
    """Return where |x| > 1/2, and the t and excess of `_angle`: for arccos(|x|) there, else arcsin(|x|)."""
    size = abs(x)
    far = size > 0.5
    square = where(far, fma(size, -0.5, 0.5), x * x)
    return far, where(far, 2 * intrinsic("sqrt", square), size), square * _ARCSIN(square)


def arcsin(x: Vec) -> Vec:
    far, t, excess = _arcsin_parts(x)
    return _flipped(_angle(where(far, constant(2, x.dtype), 0.0), where(far, -t, t), excess), x)


def arccos(x: Vec) -> Vec:
    far, t, excess = _arcsin_parts(x)
    eighths = where(far, where(x < 0, constant(4, x.dtype), 0.0), 2.0)
    return _angle(eighths, _flipped(where(far, t, -t), x), excess)
