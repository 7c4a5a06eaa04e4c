"""A regime: the algebra of one lowering's sizes, and the guards on the sizes that it is right for."""

import math
import operator
import os
import sys
from typing import Any, NamedTuple

from . import polynomial
from .polynomial import Terms
from .size import Atom, Function, Real, Size
from .values import Values, identity, numbers_in, peek, running

LARGEST = 2**48  # of an input's sizes and strides
_ANY, _SAFE = 2**63, 2**62

# A comparison as `sign * (first - second) - gap >= 0`
_ORDERINGS = {operator.ge: (1, 0), operator.gt: (1, 1), operator.le: (-1, 0), operator.lt: (-1, 1)}
_PLAIN, _WHOLE = frozenset([int, float]), frozenset([int, Size])
_ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv


class Guard(NamedTuple):
    """A condition that a lowering relies on: `size relation 0`, where the relation is "==", "!=" or ">="."""

    number: int  # in the order of asking
    size: Size
    relation: str
    site: str  # where it was asked for
    is_pin: bool = False


def _terms(size: Any) -> Terms:
    return size.terms if type(size) is Size else {(): size} if size else {}


def _site() -> str:
    """Return the line that is asking about a size, and the node that is being typed or lowered, if any."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((__package__, "numpy")):
        frame = frame.f_back
    line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    # Every pass calls its node `node`. Looking for that here costs nothing for the nodes that leave no guard.
    while frame and frame.f_code.co_name != "lower_openly":
        node = frame.f_locals.get("node") if "node" in frame.f_code.co_varnames else None
        if hasattr(node, "op") and hasattr(node, "name"):
            return f"{node.op} (node {node.name!r}), {line}"  # type: ignore[union-attr]
        frame = frame.f_back
    return line


class Regime:
    """Makes symbolic numbers, and records what is asked of them until it is closed.

    Attributes:
        inputs: The present values of the numbers that each run supplies.
        atoms: The unknowns of the polynomials, each made after those that it depends on.
        guards: In the order of asking. Whatever was worked out after a guard may rely on it.
        only: Set if a size was looked at too late for a guard. The regime has then shrunk to these inputs.
        late_site: Where that happened.
    """

    has_values = True

    def __init__(self, inputs: list[int]) -> None:
        self.is_open = True
        self.inputs = inputs
        self.atoms: list[Atom] = []
        self.guards: list[Guard] = []
        self.only: list[int] | None = None
        self.late_site = ""
        self._bounds: list[tuple[int, int]] = []  # by atom
        self._sizes: dict[object, Size] = {}
        self._made: dict[object, Any] = {}  # atoms and Reals, by their functions and arguments
        self._decided: set[object] = set()
        self._solved: dict[int, Any] = {}  # the atoms that a guard has made equal to earlier ones
        self._resolved: dict[object, Any] = {}

    def close(self) -> None:
        """End the recording."""
        self.is_open = False
        self._forget()

    def _forget(self) -> None:
        self._resolved.clear()
        for number in (*self._sizes.values(), *self._made.values()):
            number.answers.clear()

    # Making numbers

    def input(self, position: int, name: str, equal_to: Any = None) -> Any:
        """Return one of the numbers that each run supplies, which may be held to an earlier size.

        0 and 1 are always pinned: nearly every rule treats them apart, and so need not ask of the others.
        """
        value = self.inputs[position]
        size = self._new_atom(Atom(None, (position,), value, name), -_ANY, _ANY)
        if equal_to is None and not 2 <= value <= LARGEST:
            equal_to = value
        if equal_to is not None:
            difference = self.size_of(polynomial.add(size.terms, _terms(equal_to), -1))
            self.guards.append(Guard(len(self.guards), difference, "==", ""))
            return equal_to
        for terms in (polynomial.add(size.terms, {(): -2}), polynomial.add({(): LARGEST}, size.terms, -1)):
            self.guards.append(Guard(len(self.guards), self.size_of(terms), ">=", ""))
        self._bounds[-1] = 2, LARGEST
        return size

    def size_of(self, terms: Terms) -> Any:
        """Return a polynomial in the atoms."""
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if (size := self._sizes.get(key)) is None:
            value, atoms = 0, self.atoms
            for monomial, term in terms.items():
                for number in monomial:
                    term *= atoms[number].value
                value += term
            size = self._sizes[key] = Size(self, value, terms)
        return size

    def _new_atom(self, atom: Atom, low: int, high: int) -> Size:
        self.atoms.append(atom)
        self._bounds.append((low, high))
        return self.size_of({(len(self.atoms) - 1,): 1})

    def append_atom(self, function: Function, args: tuple[Any, ...]) -> None:
        """Add the next atom of a regime that has been recorded before."""
        self._new_atom(Atom(function, args, int(function(*peek(args)))), -_ANY, _ANY)

    def atom(self, function: Function, args: tuple[Any, ...], low: int = -_ANY, high: int = _ANY) -> Any:
        """Return the integer `function(*args)`, which is known to lie from `low` to `high`."""
        if low == high:
            return low
        if (size := self._made.get(key := (function, identity(args)))) is None:
            atom = Atom(function, args, int(function(*peek(args))))
            size = self._made[key] = self._new_atom(atom, low, high)
        return self.resolved(size)

    def real(self, function: Function, args: tuple[Any, ...]) -> Real:
        """Return the float `function(*args)`."""
        if (real := self._made.get(key := (float, function, identity(args)))) is None:
            real = self._made[key] = Real(self, float(function(*peek(args))), function, args)
        return real

    def bounds(self, size: Any) -> tuple[int, int]:
        """Return an interval that holds an integer wherever the guards so far do."""
        if type(size) is int:
            return size, size
        return polynomial.bounds(_terms(self.resolved(size)), self._bounds.__getitem__)

    # Arithmetic

    def apply(self, function: Function, first: Any, second: Any) -> Any:
        """Apply one of Python's binary operators."""
        if not self.is_open:
            return function(self.pin(first), self.pin(second))
        first, second = self.resolved(first), self.resolved(second)
        left, right = type(first), type(second)
        if left in _PLAIN and right in _PLAIN:
            return function(first, second)
        if function is operator.truediv or left not in _WHOLE or right not in _WHOLE:
            return self._apply_to_floats(function, first, second)
        if function is operator.mul:
            return self.size_of(polynomial.multiply(_terms(first), _terms(second)))
        if function is operator.floordiv or function is operator.mod:
            return self._divide(function, first, second)
        terms = polynomial.add(_terms(first), _terms(second), 1 if function is operator.add else -1)
        if function is operator.add or function is operator.sub:
            return self.size_of(terms)
        if function in _ORDERINGS:
            sign, gap = _ORDERINGS[function]
            return self._is_at_least_zero(polynomial.add(_terms(-gap), terms, sign))
        return self._is_zero(terms) is (function is operator.eq)

    def _apply_to_floats(self, function: Function, first: Any, second: Any) -> Any:
        if function is operator.floordiv or function is operator.mod:
            return function(self.pin(first), self.pin(second))
        if function in _ARITHMETIC:
            return self.real(function, (first, second))
        if {type(first), type(second)} == {Size, float} and function in _ORDERINGS:
            rounds_up = (function in (operator.ge, operator.lt)) == (type(first) is Size)
            whole = math.ceil if rounds_up else math.floor
            if not math.isfinite(second if type(first) is Size else first):
                return function(*peek((first, second)))
            return function(*[whole(n) if type(n) is float else n for n in (first, second)])
        return self.atom(function, (first, second), 0, 1) == 1

    def _divide(self, function: Function, dividend: Any, divisor: Any) -> Any:
        is_quotient = function is operator.floordiv
        if divisor <= 0:
            if divisor == 0:
                raise ZeroDivisionError("integer division or modulo by zero")
            return -dividend // -divisor if is_quotient else -(-dividend % -divisor)
        whole: Terms = {}
        rest = _terms(dividend)
        if type(divisor) is int:
            whole, rest = polynomial.split(rest, divisor)
        elif (quotient := polynomial.divide(rest, _terms(divisor))) is not None:
            whole, rest = quotient, {}
        if not rest:
            return self.size_of(whole) if is_quotient else 0
        (low, high), (least, most) = self.bounds(self.size_of(rest)), self.bounds(divisor)
        least = max(least, 1)
        if low >= 0 and high < least:
            return self.size_of(whole if is_quotient else rest)
        match [term for term in rest.items() if term[1] == -1 and len(term[0]) == 1]:
            case [((number,), _)] if is_quotient and self.atoms[number].function is operator.mod:
                # `(x - x % d) // d` is `x // d`. ONNX's division of integers comes to this.
                x = self.size_of(polynomial.add(rest, {(number,): 1}))
                if identity(self.atoms[number].args) == identity((x, divisor)):
                    return self.size_of(whole) + x // divisor
        if not is_quotient:
            return self.atom(function, (self.size_of(rest), divisor), 0, most - 1)
        if type(divisor) is int:
            rest, divisor = self._lowest_terms(rest, divisor)
        limits = min(low // least, low // most), max(high // least, high // most)
        return self.size_of(whole) + self.atom(function, (self.size_of(rest), divisor), *limits)

    def _lowest_terms(self, terms: Terms, divisor: int) -> tuple[Terms, int]:
        """Return a division with the same floor, so that halving twice and quartering are one atom."""
        common = math.gcd(divisor, *[coefficient for monomial, coefficient in terms.items() if monomial])
        terms, divisor = {m: c // common for m, c in terms.items() if c // common}, divisor // common
        match [term for term in terms.items() if term[0]]:
            case [((number,), 1)] if self.atoms[number].function is operator.floordiv:
                inner, by = self.atoms[number].args
                if type(by) is int:
                    return polynomial.add(inner.terms, _terms(terms.get((), 0) * by)), by * divisor
        return terms, divisor

    # Guards

    def _guard(self, terms: Terms, relation: str, is_pin: bool = False) -> None:
        size = self.size_of(terms)
        if (size.token, relation) not in self._decided:
            self._decided.add((size.token, relation))
            self.guards.append(Guard(len(self.guards), size, relation, _site(), is_pin))

    def _holds(self, terms: Terms, relation: Function) -> bool:
        """Answer how a polynomial compares with 0, where the bounds do not."""
        return relation(self.size_of(terms).value, 0)

    def _is_at_least_zero(self, terms: Terms) -> bool:
        low, high = polynomial.bounds(terms, self._bounds.__getitem__)
        if low >= 0 or high < 0:
            return low >= 0
        holds = self._holds(terms, operator.ge)
        terms = terms if holds else polynomial.add({(): -1}, terms, -1)
        match [term for term in terms.items() if term[0]]:
            case [((number,), factor)]:  # a limit on one atom, which settles later questions
                (low, high), limit = self._bounds[number], terms.get((), 0) // abs(factor)
                self._bounds[number] = (-limit, high) if factor > 0 else (low, limit)
                terms = polynomial.add({(number,): factor // abs(factor)}, _terms(limit))
        if terms.get((), 0) > _SAFE:  # as where a slice ends at the largest int64: asking for less will do
            terms = {**terms, (): _SAFE}
        self._guard(terms, ">=")
        return holds

    def _is_zero(self, terms: Terms, is_pin: bool = False) -> bool:
        if not terms:
            return True
        terms = polynomial.reduced(terms, lambda number: self._bounds[number][0] > 0)
        low, high = polynomial.bounds(terms, self._bounds.__getitem__)
        common = math.gcd(*[coefficient for monomial, coefficient in terms.items() if monomial])
        if low > 0 or high < 0 or terms.get((), 0) % common:
            return False
        if not self._holds(terms, operator.eq):
            if low == 0 or high == 0:  # as an inequality, it tightens the bounds
                return not self._is_at_least_zero(polynomial.add({(): -1}, terms, 1 if low == 0 else -1))
            self._guard(terms, "!=")
            return False
        self._guard(terms, "==", is_pin)
        self._solve(terms)
        return True

    def _solve(self, terms: Terms) -> None:
        """Given that a polynomial is 0, have its last atom stand for the others from now on, if it can."""
        last = max(max(monomial) for monomial in terms if monomial)
        factor = terms.get((last,), 0)
        rest = polynomial.add(terms, {(last,): factor}, -1)
        if abs(factor) == 1 and not any(last in monomial for monomial in rest):
            self._solved[last] = self.size_of(polynomial.add({}, rest, -factor))
            self._forget()

    def resolved(self, number: Any) -> Any:
        """Return a number in terms of the atoms that are still free. That may be a plain one."""
        if type(number) is not Size and type(number) is not Real:
            return number
        if number.regime is not self:
            return number.regime.pin(number)
        if not self._solved or type(number) is Real:
            return number
        if (found := self._resolved.get(number.token)) is None:
            if all(self._meaning(atom) is None for monomial in number.terms for atom in monomial):
                return self._resolved.setdefault(number.token, number)
            total: Terms = {}
            for monomial, coefficient in number.terms.items():
                term: Terms = {(): coefficient}
                for atom in monomial:
                    term = polynomial.multiply(
                        term, {(atom,): 1} if (meaning := self._meaning(atom)) is None else meaning
                    )
                total = polynomial.add(total, term)
            found = self._resolved[number.token] = self.size_of(total)
        return found

    def _meaning(self, number: int) -> Terms | None:
        """Return what an atom has come to stand for, or None if it is still free."""
        if number not in self._resolved:
            self._resolved[number] = self._find_meaning(number)
        return self._resolved[number]

    def _find_meaning(self, number: int) -> Terms | None:
        if number in self._solved:
            return _terms(self.resolved(self._solved[number]))
        function, args, value, _ = self.atoms[number]
        if function is not None and (parts := numbers_in(args)):
            now = [self.resolved(part) for part in parts]
            if all(type(part) is int for part in now):
                return _terms(value)
            is_changed = any(new is not old for new, old in zip(now, parts, strict=True))
            if is_changed and self.is_open and function in (operator.floordiv, operator.mod):
                return _terms(self.apply(function, *args))
        return None

    def pin(self, number: Any) -> Any:
        """Return a number's plain value, and make that a condition of the regime."""
        number = self.resolved(number)
        if type(number) is Real:
            return (
                number.function(*map(self.pin, number.args)) if not self.is_open else self._pin_real(number)
            )
        if type(number) is not Size:
            return number
        if self.is_open:
            self._is_zero(polynomial.add(number.terms, _terms(number.value), -1), is_pin=True)
            return number.value
        values = running.get()
        values = values if values and values.regime is self else Values(self, self.inputs)
        if self.only is None:
            self.late_site, self.only = _site(), list(values.inputs)
        return values.of(number)

    def spell(self, number: Any, spec: str) -> str:
        """Return a number as text, which pins it."""
        return format(self.pin(number), spec)

    def _pin_real(self, real: Real) -> float:
        for part in numbers_in(real.args):
            self.pin(part)
        return real.value
