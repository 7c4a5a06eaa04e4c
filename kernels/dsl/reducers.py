"""What each reduction keeps of a block of elements, and how two such states merge.

Everything here is traced code on vectors with one lane for each result. No state is ever empty.
"""

import math
import operator
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from .blocks import Block, Spot, Vecs, when
from .math import at_least, at_most, log, polynomial, sqrt
from .simd import Vec, constant, fma, in_turn, where

_WIDE = np.dtype("float64")


def _zeros(count: int, dtype: DTypeLike = _WIDE) -> list[Vec]:
    return [constant(0, dtype) for _ in range(count)]


def _finite(x: Vec) -> Vec:
    return abs(x) < math.inf


def _two_sum(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Return the rounded sum and its exact rounding error."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _add_pairs(a: Vecs, b: Vecs) -> list[Vec]:
    """Add numbers that are each held as a leading part and a correction."""
    total, lost = _two_sum(a[0], b[0])
    return [total, a[1] + b[1] + lost]


def _add_square(x: Vec, total: Vec, correction: Vec) -> list[Vec]:
    """Add x * x. The correction is exact except when the total more than doubles, which is rare."""
    grown = fma(x, x, total)
    return [grown, correction + fma(x, x, total - grown)]


def _rounded(leading: Vec, correction: Vec) -> Vec:
    return where(_finite(leading), leading + correction, leading)


def _unit(block: Block) -> Vec:
    """Return a power of two near the largest magnitude. Dividing by it keeps squares in range."""
    (largest,) = block.fold(_zeros(1), lambda x, spot, most: [at_least(most, abs(x))], at_least)
    bounded = at_most(at_least(largest, 2.0**-1022), 2.0**1022)
    return (bounded.view("int64") & (0x7FF << 52)).view(_WIDE)


def _inverse(unit: Vec) -> Vec:
    return ((2046 << 52) - unit.view("int64")).view(_WIDE)


def exp_below_zero(x: Vec) -> Vec:
    """Return exp(x) for x at most 0, or NaN, within 5e-7 in float32. Results below the normal range are 0."""
    info = np.finfo(x.dtype)
    rounder = 1.5 * 2.0**info.nmant + (info.maxexp - 1)  # leaves the biased exponent in the low bits
    shifted = fma(x, 1 / math.log(2), rounder)
    n, reduced = shifted - rounder, x
    for part in _LN2[x.dtype.itemsize]:
        reduced = fma(n, -part, reduced)
    series = polynomial(reduced, _EXP[x.dtype.itemsize])
    power = (shifted.view(f"i{x.dtype.itemsize}") << info.nmant).view(x.dtype)
    return where(x < math.log(info.smallest_normal), 0.0, series * power)


def _exp_series(degree: int) -> list[float]:
    """Return Taylor's series of exp, economised to `degree` over the range that the reduction leaves."""
    tail = np.polynomial.Polynomial([1 / math.factorial(i) for i in range(1, 20)])
    short = tail.convert(domain=[-0.3467, 0.3467], kind=np.polynomial.Chebyshev).truncate(degree)
    return [1.0, *map(float, short.convert(kind=np.polynomial.Polynomial).coef.real)]


_EXP = {4: _exp_series(5), 8: _exp_series(11)}
_LN2 = {4: (math.log(2),), 8: (math.log(2), 2.3190468138462996e-17)}


class Reducer:
    """One reduction of elements of `dtype`. A state is a vector for each of `fields`."""

    field_counts = 1, 1  # for other elements, and for float64
    has_busy_adders = False  # they convert too, as on Zen, so a multiply-add by 1 is the quicker sum
    breadth = 2  # of `Rows`

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.double = dtype == _WIDE  # no wider type can absorb the rounding errors or the range
        self.fields = [_WIDE if dtype.kind == "f" else dtype] * self.field_counts[self.double]

    def summarise(self, block: Block, place: Vec, place_step: Vec) -> Vecs:
        """Return the state of a block, whose element number i has the position `place + i * place_step`."""
        raise NotImplementedError

    def merge(self, a: Vecs, b: Vecs) -> Vecs:
        """Return the state of the elements of both."""
        raise NotImplementedError

    def finish(self, state: Vecs, divisor: Vec, root: Vec) -> Vecs:
        """Return the results."""
        return state


class Sum(Reducer):
    """Integers wrap in 64 bits. Floats add up in float64, with a correction if they are float64 already."""

    field_counts = 1, 2

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.breadth = 4 if dtype == np.float32 else 2  # eight registers keep two adders busy

    def summarise(self, block: Block, place: Vec, place_step: Vec) -> Vecs:
        def include(x: Vec, spot: Spot, *state: Vec) -> Vecs:
            if not self.double:
                x = x.astype(state[0].dtype)
                # Where the sums are few, each waits for the last, and an addition takes less long.
                are_few = x.lanes * block.abreast < 16
                return [state[0] + x if one is None or are_few else fma(x, one, state[0])]
            total, lost = _two_sum(state[0], x)
            return [total, state[1] + lost]

        one = in_turn(constant(1, _WIDE)) if self.has_busy_adders and self.dtype == np.float32 else None
        return block.fold(_zeros(len(self.fields), self.fields[0]), include, operator.add)

    def merge(self, a: Vecs, b: Vecs) -> Vecs:
        return _add_pairs(a, b) if self.double else [a[0] + b[0]]

    def finish(self, state: Vecs, divisor: Vec, root: Vec) -> Vecs:
        """Return the sum over `divisor`, and for float64 the sum's rounding error."""
        total = _rounded(*state) if self.double else state[0]
        result = when(divisor != 1, lambda x: [x / divisor], [total]) if self.dtype.kind == "f" else [total]
        return [*result, state[0] - total + state[1]] if self.double else result


class Product(Reducer):
    """Integers wrap in 64 bits. Floats multiply in float64."""

    def summarise(self, block: Block, place: Vec, place_step: Vec) -> Vecs:
        wide = self.fields[0]
        return block.fold([constant(1, wide)], lambda x, spot, total: [total * x.astype(wide)], operator.mul)

    def merge(self, a: Vecs, b: Vecs) -> Vecs:
        return [a[0] * b[0]]


class Extreme(Reducer):
    """The largest or smallest element. A NaN beats everything."""

    def __init__(self, dtype: np.dtype, largest: bool) -> None:
        super().__init__(dtype)
        self.fields = [dtype]
        self.beats = operator.gt if largest else operator.lt
        limits = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        self.worst = limits[0] if largest else limits[1]

    def better(self, a: Vec, b: Vec) -> Vec:
        return where(b != b, b, where(self.beats(b, a), b, a))

    def summarise(self, block: Block, place: Vec, place_step: Vec) -> Vecs:
        def include(x: Vec, spot: Spot, best: Vec, nan: Vec) -> Vecs:
            # NaNs are tracked separately, so that no comparison waits for the one before it.
            return [where(self.beats(x, best), x, best), where(x != x, x, nan)]

        return [self.better(*block.fold([constant(self.worst, self.dtype)] * 2, include, self.better))]

    def merge(self, a: Vecs, b: Vecs) -> Vecs:
        return [self.better(a[0], b[0])]


class Position(Extreme):
    """The extreme and its lowest position. Blocks may come in any order."""

    def __init__(self, dtype: np.dtype, largest: bool) -> None:
        super().__init__(dtype, largest)
        self.fields = [dtype, np.dtype("int64")]

    def summarise(self, block: Block, place: Vec, place_step: Vec) -> Vecs:
        def find(x: Vec, spot: Spot, best: Vec, lowest: Vec) -> Vecs:
            return [where((x == best) | (x != x), at_most(lowest, spot.index), lowest)]

        (best,) = super().summarise(block, place, place_step)
        (index,) = block.fold([constant(2**31 - 1, "int32")], find, at_most, best)
        return [best, index.astype("int64") * place_step + place]

    def merge(self, a: Vecs, b: Vecs) -> Vecs:
        def wins(one: Vec, other: Vec) -> Vec:
            return self.beats(one, other) | ((one != one) & (other == other))

        takes = wins(b[0], a[0]) | (~wins(a[0], b[0]) & (b[1] < a[1]))
        return [where(takes, new, old) for old, new in zip(a, b, strict=True)]

    def finish(self, state: Vecs, divisor: Vec, root: Vec) -> Vecs:
        return state[1:]


class Moments(Reducer):
    """Count, mean, the mean's correction and the sum of squared deviations, merged by Chan's rule.

    For float64 the squares have a correction too. The last field is then a power of two, the unit, by which
    the elements are divided so that their squares stay in range.
    """

    field_counts = 4, 6

    def summarise(self, block: Block, place: Vec, place_step: Vec) -> Vecs:
        def deviation(x: Vec, centre: Vec, scale: Vec) -> Vec:
            return fma(x, scale, -centre) if self.double else x.astype(_WIDE) - centre

        def one_power(x: Vec, spot: Spot, centre: Vec, scale: Vec, total: Vec) -> Vecs:
            return [total + deviation(x, centre, scale)]

        def two_powers(x: Vec, spot: Spot, centre: Vec, scale: Vec, total: Vec, *squares: Vec) -> Vecs:
            d = deviation(x, centre, scale)
            return [total + d, *(_add_square(d, *squares) if self.double else [fma(d, d, *squares)])]

        # About any one element, cancellation costs at most a factor of the block's size: float32 has that
        # to spare. float64 goes over the block again, while it is cached, about the mean itself.
        count = block.size.astype(_WIDE)
        unit = _unit(block) if self.double else constant(1, _WIDE, block.lanes)
        scale, share = _inverse(unit), 1 / count
        centre = block.first().astype(_WIDE) * scale
        centre = where(_finite(centre), centre, 0.0)
        if self.double:
            (total,) = block.fold(_zeros(1), one_power, operator.add, centre, scale)
            centre = where(_finite(total), fma(total, share, centre), 0.0)
        total, squares, *low = block.fold(_zeros(2 + self.double), two_powers, operator.add, centre, scale)
        offset = total * share
        counts, means = count.splat(block.lanes), _two_sum(centre, offset)
        state = [counts, *means, at_least(fma(-offset, total, squares), 0)]
        return [*state, *low, unit] if self.double else state

    def _in_unit(self, state: Vecs, unit: Vec) -> Vecs:
        count, mean, mean_low, squares, squares_low, own = state
        ratio = own * _inverse(unit)
        means = [where(_finite(mean), mean * ratio, mean), mean_low * ratio]
        return [count, *means, squares * ratio * ratio, squares_low * ratio * ratio, unit]

    def merge(self, a: Vecs, b: Vecs) -> Vecs:
        if self.double:
            unit = at_least(a[5], b[5])
            a, b = self._in_unit(a, unit), self._in_unit(b, unit)
        count = a[0] + b[0]
        delta = (b[1] - a[1]) + (b[2] - a[2])
        move = delta * (b[0] / count)
        mean, lost = _two_sum(a[1], move)
        means = [where(_finite(delta), mean, a[1] + b[1]), a[2] + lost]
        gained = fma(delta * move, a[0], b[3])
        if self.double:
            return [count, *means, *_add_pairs(a[3:5], [gained, b[4]]), a[5]]
        return [count, *means, a[3] + gained]

    def finish(self, state: Vecs, divisor: Vec, root: Vec) -> Vecs:
        """Return the variance or its root, the mean, and the mean's rounding error.

        For float64, the variance in the state's unit and that unit follow: they are always in range.
        """
        unit = state[5] if self.double else constant(1, _WIDE, state[0].lanes)
        variance = (state[3] + state[4] if self.double else state[3]) / divisor
        (spread,) = when(root, lambda _: [sqrt(variance)], [variance * unit])
        mean = _rounded(state[1], state[2])
        results = [spread * unit, mean * unit, (state[1] - mean + state[2]) * unit]
        return [*results, variance, unit] if self.double else results


class Length(Reducer):
    """The Euclidean norm. For float64: the sum of squares, its correction, and the unit of the elements."""

    field_counts = 1, 3

    def summarise(self, block: Block, place: Vec, place_step: Vec) -> Vecs:
        def include(x: Vec, spot: Spot, scale: Vec, *squares: Vec) -> Vecs:
            wide = x.astype(_WIDE)
            return _add_square(wide * scale, *squares) if self.double else [fma(wide, wide, *squares)]

        unit = _unit(block) if self.double else constant(1, _WIDE, block.lanes)
        squares = block.fold(_zeros(1 + self.double), include, operator.add, _inverse(unit))
        return [*squares, unit] if self.double else squares

    def merge(self, a: Vecs, b: Vecs) -> Vecs:
        if not self.double:
            return [a[0] + b[0]]
        unit = at_least(a[2], b[2])

        def in_unit(state: Vecs) -> Vecs:
            ratio = state[2] * _inverse(unit)
            return [where(_finite(part), part * ratio * ratio, part) for part in state[:2]]

        return [*_add_pairs(in_unit(a), in_unit(b)), unit]

    def finish(self, state: Vecs, divisor: Vec, root: Vec) -> Vecs:
        return [sqrt(_rounded(*state[:2])) * state[2] if self.double else sqrt(state[0])]


class Exponentials(Reducer):
    """The largest element, and the sum of exp(x - largest). A NaN shows in the sum."""

    field_counts = 2, 2

    @staticmethod
    def _weight(x: Vec, peak: Vec) -> Vec:
        return exp_below_zero(where(x == peak, 0.0, x - peak))  # an infinite peak weighs 1 too

    def summarise(self, block: Block, place: Vec, place_step: Vec) -> Vecs:
        def include(x: Vec, spot: Spot, peak: Vec, total: Vec) -> Vecs:
            return [total + self._weight(x, peak).astype(_WIDE)]

        peak = highest(block)
        return [peak.astype(_WIDE), *block.fold(_zeros(1), include, operator.add, peak)]

    def merge(self, a: Vecs, b: Vecs) -> Vecs:
        rises = b[0] > a[0]
        peak = where(rises, b[0], a[0])
        factor = self._weight(where(rises, a[0], b[0]), peak)
        return [peak, fma(where(rises, a[1], b[1]), factor, where(rises, b[1], a[1]))]

    def finish(self, state: Vecs, divisor: Vec, root: Vec) -> Vecs:
        """Return logsumexp, and for softmax the peak, the sum's inverse and its logarithm."""
        peak, total = state
        logarithm = log(total.astype(self.dtype)).astype(_WIDE)
        poison = peak - peak  # softmax is NaN throughout a row whose peak is infinite
        return [peak + logarithm, peak, 1 / total + poison, logarithm + poison]


def highest(block: Block) -> Vec:
    """Return each result's largest float, passing over NaNs."""
    start = constant(-math.inf, block.dtype)
    return block.fold([start], lambda x, spot, peak: [at_least(peak, x)], at_least)[0]


REDUCERS: dict[str, Callable[[np.dtype], Reducer]] = {
    "sum": Sum,
    "prod": Product,
    "max": lambda dtype: Extreme(dtype, True),
    "min": lambda dtype: Extreme(dtype, False),
    "argmax": lambda dtype: Position(dtype, True),
    "argmin": lambda dtype: Position(dtype, False),
    "moments": Moments,
    "length": Length,
    "exponentials": Exponentials,
}
