"""Sizes and guards as text, in terms of the inputs' names."""

import operator
import textwrap
from typing import Any

from . import polynomial
from .regime import Guard
from .size import Algebra, Function, Real, Size
from .values import Values, numbers_in, peek

_SIGNS: dict[Any, str] = {operator.floordiv: "//", operator.mod: "%", operator.truediv: "/"}
_SIGNS |= {operator.add: "+", operator.sub: "-", operator.mul: "*"}
_LONGEST = 100  # characters on one side of a guard
_DEEPEST = 2  # calls inside each other that are written out


def spell(number: Any, depth: int = 0) -> str:
    """Return a number as Python."""
    if type(number) is Real:
        return _call(number.function, number.args, depth)
    return _polynomial(number.regime, number.terms, depth) if type(number) is Size else str(peek(number))


def _polynomial(regime: Algebra, terms: polynomial.Terms, depth: int = 0) -> str:
    def atom(number: int) -> str:
        function, args, _, name = regime.atoms[number]
        return name if function is None else _call(function, args, depth)

    return polynomial.spell(terms, atom)


def _call(function: Function, args: tuple[Any, ...], depth: int) -> str:
    if depth > _DEEPEST:
        return "..."
    if function in _SIGNS:
        left, right = (f"({text})" if " " in text else text for text in (spell(x, depth + 1) for x in args))
        return f"({left} {_SIGNS[function]} {right})"
    shown = args if all(isinstance(arg, int | float) for arg in args) else numbers_in(args)
    return (
        f"{getattr(function, '__name__', 'f').strip('_<>')}({', '.join(spell(x, depth + 1) for x in shown)})"
    )


def spell_guard(guard: Guard) -> str:
    """Return a guard as a comparison, with its unknowns on the left, and what asked for it."""
    terms, relation = guard.size.terms, guard.relation
    if all(coefficient < 0 for monomial, coefficient in terms.items() if monomial):
        terms, relation = polynomial.add({}, terms, -1), relation.replace(">", "<")
    left = {monomial: coefficient for monomial, coefficient in terms.items() if monomial and coefficient > 0}
    first, second = (_polynomial(guard.size.regime, side) for side in (left, polynomial.add(left, terms, -1)))
    first, second = (textwrap.shorten(text, _LONGEST, placeholder=" ...") for text in (first, second))
    cause = f" [{'pinned' if guard.is_pin else 'asked'} by {guard.site}]" if guard.site else ""
    return f"{first} {relation} {second}{cause}"


def spell_failure(guard: Guard, values: Values) -> str:
    """Say that a guard does not hold, with the values of the inputs that it depends on."""
    atoms, seen, stack, inputs = values.regime.atoms, set[int](), list[Any]([guard.size]), {}
    while stack:
        number = stack.pop()
        if type(number) is Real:
            stack += numbers_in(number.args)
            continue
        for atom in {atom for monomial in number.terms for atom in monomial} - seen:
            seen.add(atom)
            function, args, _, name = atoms[atom]
            stack += numbers_in(args)
            if function is None:
                inputs[args[0]] = f"{name} = {values.inputs[args[0]]}"
    return f"{spell_guard(guard)} does not hold for {', '.join(inputs[key] for key in sorted(inputs))}"
