"""Choices that leave no guard, because they become part of the expression. All take plain numbers too.

Use them for what changes only speed, such as tile sizes. Python's `min`, `max` and `if` leave a guard, so each
outcome gets a lowering of its own; that is right for what changes steps, layouts or the order of a sum.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from .size import Real, Size
from .values import numbers_in, pin

N = TypeVar("N", bound=float)


def _extreme(function: Callable[..., Any], first: Any, second: Any) -> Any:
    if not (parts := numbers_in((first, second))):
        return function(first, second)
    regime = parts[0].regime
    if isinstance(first, float) or isinstance(second, float):
        return regime.real(function, (first, second))
    low, high = regime.bounds(first - second)
    if low >= 0 or high <= 0:
        return first if (low >= 0) == (function is max) else second
    return regime.atom(function, (first, second), *map(function, regime.bounds(first), regime.bounds(second)))


def _remembered(function: Callable[..., Any], first: Any, second: Any) -> Any:
    if type(first) is not Size:
        first, second = second, first
    if type(first) is not Size or type(second) is not int:
        return _extreme(function, first, second)
    if (answer := first.answers.get((function, second))) is None:
        answer = first.answers[function, second] = _extreme(function, first, second)
    return answer


def smaller(first: N, second: N) -> N:
    """Return the smaller of two numbers."""
    return min(first, second) if type(first) is type(second) is int else _remembered(min, first, second)


def larger(first: N, second: N) -> N:
    """Return the larger of two numbers."""
    return max(first, second) if type(first) is type(second) is int else _remembered(max, first, second)


def select(difference: int, negative: int, otherwise: int) -> int:
    """The function of the atoms that `if_less` makes."""
    return negative if difference < 0 else otherwise


def if_less(first: int, second: int, then: int, otherwise: int) -> int:
    """Return the integer `then if first < second else otherwise`."""
    difference: Any = first - second
    if type(difference) is not Size:
        return select(difference, then, otherwise)
    regime = difference.regime
    low, high = regime.bounds(difference)
    if low >= 0 or high < 0 or is_surely(then, otherwise):
        return select(low, then, otherwise)
    (a, b), (c, d) = regime.bounds(then), regime.bounds(otherwise)
    return regime.atom(select, (difference, then, otherwise), min(a, c), max(b, d))


def is_surely(first: int, second: int) -> bool:
    """Return whether two integers are equal at all sizes. False may also mean that it is not known."""
    difference = first - second
    return type(difference) is not Size and difference == 0


def truncated(number: Any) -> int:
    """Return the whole part of a number that is not negative."""
    if type(number) is Real:
        return number.regime.atom(int, (number,), 0, 2**63)
    return number if type(number) is Size else int(number)


def computed(function: Callable[..., int], *args: Any, low: int = -(2**63), high: int = 2**63) -> int:
    """Return the integer `function(*args)`, from `low` to `high`. Python calls it again for each new shape.

    The arguments must be hashable. The function gets them plain, and must depend on nothing else.
    """
    if not (parts := numbers_in(args)):
        return int(function(*args))
    regime = parts[0].regime
    return regime.atom(function, args, low, high) if regime.is_open else int(function(*pin(args)))
