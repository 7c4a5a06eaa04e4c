"""Integers in terms of named sizes, such as `batch * length`, while a graph is being built.

A formula is a polynomial, so that the -1 of `reshape(batch, length, 12, -1)` cancels to a number. What is no
polynomial, such as `length // 2`, is a factor of its own. A formula holds at every size, 0 included.
"""

import collections
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Union

from .quoting import quote

Term = Union[int, "Formula"]

_LONGEST = 120  # characters; a longer formula becomes one unnamed factor, so that no node costs much


@dataclass(frozen=True)
class _Factor:
    """A name, an unnamed integer, or an operation that is no polynomial."""

    key: Hashable  # a name is a string
    text: str = field(compare=False)
    is_unnamed: bool = field(default=False, compare=False)
    is_signed: bool = field(default=False, compare=False)
    limits: "tuple[Term, ...]" = field(default=(), compare=False)  # it is at most each of these


_Product = tuple[_Factor, ...]  # in a fixed order, with repeats for powers


class Formula:
    """A sum of products of factors, which is not a constant. Arithmetic gives an int where it can."""

    __slots__ = ("_products",)

    def __init__(self, products: Mapping[_Product, int]) -> None:
        self._products = products

    @staticmethod
    def named(name: str) -> "Formula":
        """Return the size of this name."""
        return _alone(_Factor(name, quote(name)))

    @property
    def name(self) -> str | None:
        """The name if the formula is only that, else its text; None if any part has no name."""
        factor = self._only_factor()
        if factor is not None and isinstance(factor.key, str):
            return factor.key
        return None if _is_unnamed(self) else _text(self)

    @property
    def is_name(self) -> bool:
        """Whether the formula is one name and nothing else."""
        return (factor := self._only_factor()) is not None and isinstance(factor.key, str)

    def is_capped(self, other: Term) -> bool:
        """Return whether this is `min(other, n)` for a number `n` above 0."""
        factor = self._only_factor()
        if factor is None or not (isinstance(factor.key, tuple) and factor.key[0] == "min"):
            return False
        return factor.limits[0] == other and isinstance(factor.limits[1], int) and factor.limits[1] > 0

    def _only_factor(self) -> _Factor | None:
        (product, count), *others = self._products.items()
        return product[0] if not others and count == 1 and len(product) == 1 else None

    def __add__(self, other: Term) -> Term:
        total = collections.Counter(self._products)
        total.update(_products(other))
        return _term(total)

    def __mul__(self, other: Term) -> Term:
        total = collections.Counter[_Product]()
        for first, a in self._products.items():
            for second, b in _products(other).items():
                total[tuple(sorted(first + second, key=_order))] += a * b
        return _term(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Term) -> Term:
        return self + -other

    def __rsub__(self, other: int) -> Term:
        return -self + other

    def __floordiv__(self, other: Term) -> Term:
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> Term:
        return _quotient(other, self)

    def __mod__(self, other: Term) -> Term:
        if isinstance(other, int) and other > 0:
            limits = (other - 1,) if may_be_negative(self) else (other - 1, self)
            return 0 if _exact(self, other) is not None else _operation("%", self, other, limits)
        return unnamed(signed=True)

    def __rmod__(self, other: int) -> Term:
        return unnamed(signed=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._products == other._products

    def __hash__(self) -> int:
        return hash(frozenset(self._products.items()))

    def __reduce__(self) -> tuple[object, ...]:
        return Formula, (self._products,)

    def __repr__(self) -> str:
        return "?" if _is_unnamed(self) else _text(self)


def unnamed(signed: bool = False) -> Formula:
    """Return an integer that is known to equal only itself, in any process. It prints as `?`."""
    return _alone(_Factor(os.urandom(12), "?", is_unnamed=True, is_signed=signed))


def may_be_negative(term: Term) -> bool:
    """Return False only if `term` is at least 0 at every size."""
    if isinstance(term, int):
        return term < 0
    if any(factor.is_signed for product in term._products for factor in product):
        return True
    for product, count in term._products.items():
        if count < 0:  # try with the most that it can take away
            rest = term - Formula({product: count}) if product else 0
            limits = product[0].limits if len(product) == 1 else ()
            return all(may_be_negative(rest + limit * count) for limit in limits)
    return False


def smaller(a: Term, b: Term) -> Term:
    """Return `min(a, b)`."""
    if not may_be_negative(b - a):
        return a
    if not may_be_negative(a - b):
        return b
    a, b = (b, a) if isinstance(a, int) else (a, b)
    return _operation("min", a, b, (a, b), signed=may_be_negative(a) or may_be_negative(b))


def larger(a: Term, b: Term) -> Term:
    """Return `max(a, b)`."""
    if not may_be_negative(a - b):
        return a
    if not may_be_negative(b - a):
        return b
    a, b = (b, a) if isinstance(a, int) else (a, b)
    return _operation("max", a, b, (), signed=may_be_negative(a) and may_be_negative(b))


def _order(factor: _Factor) -> tuple[str, bytes]:
    return factor.text, factor.key if isinstance(factor.key, bytes) else b""


def _products(term: Term) -> Mapping[_Product, int]:
    return term._products if isinstance(term, Formula) else {(): term}


def _alone(factor: _Factor) -> Formula:
    return Formula({(factor,): 1})


def _term(products: Mapping[_Product, int]) -> Term:
    kept = {product: count for product, count in products.items() if count}
    if not any(kept):
        return kept.get((), 0)
    formula = Formula(kept)
    is_long = sum(len(factor.text) + 3 for product in kept for factor in product) > _LONGEST
    return unnamed(signed=True) if is_long and not formula.is_name else formula


def _exact(a: Term, b: Term) -> "Term | None":
    """Return `a / b` if that is one product, or if `b` is one and divides each of those of `a`."""
    (divisor, by), *others = _products(b).items()
    parts: dict[_Product, int] = {}
    for product, count in _products(a).items():
        left = collections.Counter(product)
        left.subtract(divisor)
        if by and count % by == 0 and min(left.values(), default=0) >= 0:
            parts[tuple(left.elements())] = count // by
    candidates = [_term({product: count}) for product, count in parts.items()] if others else [_term(parts)]
    return next((quotient for quotient in candidates if b != 0 and quotient * b == a), None)


def _quotient(a: Term, b: Term) -> Term:
    if (exact := _exact(a, b)) is not None:
        return exact
    if b == 0 or may_be_negative(a) or may_be_negative(b):
        return unnamed(signed=True)
    return _operation("//", a, b, (a,))


def _operation(kind: str, a: Term, b: Term, limits: tuple[Term, ...], signed: bool = False) -> Formula:
    if kind.isalpha():
        text = f"{kind}({_text(a)}, {_text(b)})"
    else:
        left, right = (_text(x) if isinstance(x, int) else _in_product(x) or f"({_text(x)})" for x in (a, b))
        text = f"{left} {kind} {right}"
    if len(text) > _LONGEST:
        return unnamed(signed)
    return _alone(_Factor((kind, a, b), text, _is_unnamed(a) or _is_unnamed(b), signed, limits))


def _is_unnamed(term: Term) -> bool:
    return any(factor.is_unnamed for product in _products(term) for factor in product)


def _in_product(formula: Formula) -> str | None:
    factor = formula._only_factor()
    return None if factor is None else _bracketed(factor)


def _bracketed(factor: _Factor) -> str:
    is_infix = isinstance(factor.key, tuple) and not factor.key[0].isalpha()
    return f"({factor.text})" if is_infix else factor.text


def _text(term: Term) -> str:
    """Return a term as Python would spell it: what is added first, and the constant last."""
    if isinstance(term, int):
        return str(term)
    pieces = []
    for product, count in term._products.items():
        is_bare = len(product) == 1 and abs(count) == 1 and (count > 0 or max(term._products.values()) > 0)
        factors = [product[0].text] if is_bare else [*map(_bracketed, product)]
        number = [str(abs(count))] if abs(count) != 1 or not product else []
        pieces.append((count < 0, not product, " * ".join(number + factors)))
    text = " ".join(f"{'-' if is_negative else '+'} {body}" for is_negative, _, body in sorted(pieces))
    return text[2:] if text[0] == "+" else f"-{text[2:]}"
