"""Polynomials with integer coefficients, which are the normal form of a size.

A polynomial maps each monomial to its coefficient, which is never 0. A monomial is the sorted numbers of its
unknowns, so `{(0, 1): 384, (): 1}` is `384 * x0 * x1 + 1`.
"""

import math
from collections.abc import Callable

Monomial = tuple[int, ...]
Terms = dict[Monomial, int]


def add(first: Terms, second: Terms, factor: int = 1) -> Terms:
    """Return `first + factor * second`."""
    total = dict(first)
    for monomial, coefficient in second.items():
        if result := total.pop(monomial, 0) + factor * coefficient:
            total[monomial] = result
    return total


def multiply(first: Terms, second: Terms) -> Terms:
    """Return the product."""
    total: Terms = {}
    for left, a in first.items():
        for right, b in second.items():
            monomial = tuple(sorted(left + right)) if left and right else left or right
            if result := total.pop(monomial, 0) + a * b:
                total[monomial] = result
    return total


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for unknown in factors:
        if unknown not in rest:
            return None
        rest.remove(unknown)
    return tuple(rest)


def _rank(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def divide(dividend: Terms, divisor: Terms) -> Terms | None:
    """Return the quotient if the division leaves nothing over."""
    leading, quotient = max(divisor, key=_rank), {}
    while dividend:
        highest = max(dividend, key=_rank)
        factor, left = divmod(dividend[highest], divisor[leading])
        if left or (monomial := _without(highest, leading)) is None:
            return None
        quotient[monomial] = factor
        dividend = add(dividend, multiply({monomial: factor}, divisor), -1)
    return quotient


def split(terms: Terms, divisor: int) -> tuple[Terms, Terms]:
    """Return `whole` and `rest` such that `terms = divisor * whole + rest`, with few terms in `rest`."""
    whole = {m: c // divisor for m, c in terms.items() if not (m and c % divisor) and c // divisor}
    return whole, add(terms, whole, -divisor)


def reduced(terms: Terms, is_positive: Callable[[int], bool]) -> Terms:
    """Return a polynomial of the same sign, without the positive factors that all its terms share."""
    for unknown in next(iter(terms)):
        if is_positive(unknown) and all(unknown in monomial for monomial in terms):
            terms = divide(terms, {(unknown,): 1}) or terms
    common = math.gcd(*terms.values())
    return {monomial: coefficient // common for monomial, coefficient in terms.items()}


def bounds(terms: Terms, of_unknown: Callable[[int], tuple[int, int]]) -> tuple[int, int]:
    """Return an interval that holds the value, given one for each unknown."""
    lowest = highest = 0
    for monomial, coefficient in terms.items():
        low = high = coefficient
        for unknown in monomial:
            least, most = of_unknown(unknown)
            if least >= 0:  # as for nearly all sizes
                low, high = low * (most if low < 0 else least), high * (least if high < 0 else most)
            else:
                corners = low * least, low * most, high * least, high * most
                low, high = min(corners), max(corners)
        lowest, highest = lowest + low, highest + high
    return lowest, highest


def spell(terms: Terms, name: Callable[[int], str]) -> str:
    """Return the polynomial as Python."""
    text = ""
    for monomial, coefficient in sorted(terms.items(), key=lambda term: (term[1] < 0, -len(term[0]))):
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + [*map(name, monomial)]
        text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
    return text.removeprefix(" + ").strip() or "0"
