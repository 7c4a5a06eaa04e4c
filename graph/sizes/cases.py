"""Sizes that have no values, for finding what a rule does at every size."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from . import polynomial
from .polynomial import Terms
from .regime import Regime
from .size import Atom, Function, Size

_SAMPLE = 8  # a SizedArray needs some value for its dtype. No answer comes from it.


class NeedsValue(Exception):
    """A rule used a size in another way than arithmetic and comparison."""


class Case(Regime):
    """A regime whose comparisons get set answers, where their bounds do not settle them.

    Running a rule in a case with no answers, then in its `others` and in theirs, takes it down every path
    that any sizes could. It may take some that none could.

    Attributes:
        answers: In the order of asking. After those that were given, sizes are large and equalities hold.
        needed_value: NeedsValue was raised, though something may have caught it.
    """

    has_values = False

    def __init__(self, answers: Sequence[bool] = ()) -> None:
        super().__init__([])
        self.answers, self.needed_value = list(answers), False
        self._given = len(answers)
        self._asked: dict[object, bool] = {}
        self._ranges: dict[object, tuple[float, float]] = {}

    def unknown(self, low: int, high: int) -> Size:
        """Return a new integer from `low` to `high`."""
        return self._new_atom(Atom(None, (), max(low, min(_SAMPLE, high))), low, high)

    def others(self) -> list[list[bool]]:
        """Return the answers of the cases that part from this one after those that it was given."""
        return [[*self.answers[:i], not self.answers[i]] for i in range(self._given, len(self.answers))]

    def _answer(self, question: object, usual: bool) -> bool:
        if question not in self._asked:
            self.answers += [usual] * (len(self._asked) == len(self.answers))
            self._asked[question] = self.answers[len(self._asked)]
        return self._asked[question]

    def _holds(self, terms: Terms, relation: Function) -> bool:
        if relation is operator.eq:  # at the end of its range, a "no" makes the question an inequality
            is_inside = 0 not in polynomial.bounds(terms, self._bounds.__getitem__)
            return is_inside and self._answer(frozenset(terms.items()), True)
        # It is `scale * part + constant`. Keeping a range for the part rules out contradictory answers.
        scale = math.gcd(*[factor for monomial, factor in terms.items() if monomial])
        if terms[max(terms)] < 0:
            return not self._holds(polynomial.add({(): -1}, terms, -1), relation)
        part = frozenset((monomial, factor // scale) for monomial, factor in terms.items() if monomial)
        (low, high), least = self._ranges.get(part, (-math.inf, math.inf)), -(terms.get((), 0) // scale)
        if low < least <= high:
            low, high = (least, high) if self._answer((part, least), True) else (low, least - 1)
            self._ranges[part] = low, high
        return low >= least

    def _guard(self, terms: Terms, relation: str, is_pin: bool = False) -> None:
        pass

    def _find_meaning(self, number: int) -> Terms | None:
        return super()._find_meaning(number) if number in self._solved else None

    def pin(self, number: Any) -> Any:
        if type(number := self.resolved(number)) in (int, float):
            return number
        self.needed_value = True
        raise NeedsValue

    def spell(self, number: Any, spec: str) -> str:
        return "?"
