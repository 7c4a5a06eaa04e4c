"""Patterns over a graph's values, matched by backtracking.

A pattern is a function of a value and a match so far that yields each way of extending the match. Every
pattern looks at a bounded number of nodes, so a search costs the same in a graph of any size.
For example, `op("subtract", x, reduction("mean", x))` with `x = anything("x")` matches a centred tensor.
`substitution.py` replaces what patterns match.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .ir import Node, Value, is_deferred, is_number

_TOLERANCE = {2: 1e-3, 4: 1e-6, 8: 1e-14}  # relative, by item size: a constant's last digit may differ
_MAX_PRODUCT = 6  # nodes in one product
_PLAIN_REDUCTION = frozenset({"axis", "keepdims", "dtype", "correction"})
_POWERS = {"multiply": (1, 1), "divide": (1, -1), "reciprocal": (-1,), "square": (2,), "sqrt": (0.5,)}


class Match(NamedTuple):
    """The nodes matched so far, and what the names in the pattern stand for."""

    nodes: frozenset[Node]
    names: Mapping[str, Any]

    @property
    def operands(self) -> list[Value]:
        """The values that have names."""
        return [meaning for meaning in self.names.values() if isinstance(meaning, Value)]

    def taking(self, *nodes: Node) -> "Match":
        """Return the match with `nodes` added."""
        return Match(self.nodes.union(nodes), self.names)

    def naming(self, name: str, meaning: object) -> Iterator["Match"]:
        """Yield the match with `name` settled, unless that stands for something else already."""
        if self.names.get(name, meaning) == meaning:
            yield Match(self.nodes, {**self.names, name: meaning})


Pattern = Callable[[Value, Match], Iterator[Match]]

EMPTY = Match(frozenset(), {})


def _scalar(value: Value) -> float | None:
    if value.data is None or is_number(value):
        return None if value.data is None else float(value.data)
    return float(value.data.item()) if value.data.size == 1 else None


def _logarithm(value: Value) -> float | None:
    scalar = _scalar(value)
    return math.log(scalar) if scalar is not None and 0 < scalar < math.inf else None


def _agrees(logarithm: float | None, wanted: float, value: Value) -> bool:
    if logarithm is None or value.dtype is None or value.dtype.kind != "f":
        return False
    return abs(logarithm - math.log(wanted)) <= _TOLERANCE[value.dtype.itemsize]


def anything(name: str) -> Pattern:
    """Match any value, but the same one wherever `name` occurs."""
    return lambda value, match: match.naming(name, value)


def any_number(name: str) -> Pattern:
    """Match a constant of one element, and give `name` to the number."""
    return lambda value, match: iter(()) if _scalar(value) is None else match.naming(name, _scalar(value))


def number(wanted: float) -> Pattern:
    """Match a constant that is `wanted` to its dtype's precision."""

    def search(value: Value, match: Match) -> Iterator[Match]:
        if _agrees(_logarithm(value), wanted, value) if wanted else _scalar(value) == 0:
            yield match

    return search


def either(*patterns: Pattern) -> Pattern:
    """Match each of several spellings in turn."""
    return lambda value, match: (found for pattern in patterns for found in pattern(value, match))


def flagged(name: str, pattern: Pattern) -> Pattern:
    """Match `pattern`, and let `name` stand for True, which tells this spelling from the others."""
    return lambda value, match: (done for found in pattern(value, match) for done in found.naming(name, True))


def _each(patterns: Sequence[Pattern], values: Sequence[Value], match: Match) -> Iterator[Match]:
    for found in patterns[0](values[0], match):
        yield from _each(patterns[1:], values[1:], found) if patterns[1:] else [found]


def op(name: str, *operands: Pattern) -> Pattern:
    """Match an op on its first operands, which for `add` and `maximum` may come in either order."""

    def search(value: Value, match: Match) -> Iterator[Match]:
        if (node := value.node) is not None and node.op == name:
            yield from _each(operands, node.inputs, match.taking(node))
            if name in ("add", "maximum"):
                yield from _each(operands, node.inputs[::-1], match.taking(node))

    return search


def _only_adds_axes(node: Node) -> bool:
    if node.op == "getitem":
        return all(item in (None, "...", (None, None, None)) for item in node.attrs["index"])
    return node.op in ("reshape", "expand_dims")


def reduction(name: str, operand: Pattern, output: int = 0, **attrs: object) -> Pattern:
    """Match a reduction whose result lines up with its operand, by `keepdims` or otherwise.

    All the reductions of a match are over the same axes, which get the name "axes".
    """

    def search(value: Value, match: Match) -> Iterator[Match]:
        reshapes = [value.node] if value.node and _only_adds_axes(value.node) else []
        result = reshapes[0].inputs[0] if reshapes else value
        node = result.node
        if node is None or node.op != name or result.index != output or is_deferred(node):
            return
        if len(node.inputs) != 1 or node.attrs.keys() - _PLAIN_REDUCTION:  # it may skip or add elements
            return
        shape, axis = node.inputs[0].shape, node.attrs["axis"]
        if not shape or value.shape is None or any(node.attrs[key] != attrs[key] for key in attrs):
            return
        listed = range(len(shape)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        axes = tuple(sorted(item % len(shape) for item in listed))
        kept = tuple(1 if i in axes else size for i, size in enumerate(shape))
        if axes and (1,) * (len(shape) - len(value.shape)) + value.shape == kept:
            for found in match.taking(node, *reshapes).naming("axes", axes):
                yield from operand(node.inputs[0], found)

    return search


def _factors(node: Node, power: float) -> list[tuple[Value, float]]:
    """Return the (value, exponent) pairs that multiply to a node's result raised to `power`, if any do."""
    if power % 1:  # the root of a product is not the product of the roots
        return []
    exponents: Sequence[float] = _POWERS.get(node.op, ())
    if node.op == "power" and (exponent := _scalar(node.inputs[1])) and exponent in (2, 3, -1, 0.5, -0.5):
        exponents = (exponent,)
    if any(exponent % 1 and not exponent * power % 1 for exponent in exponents):
        return []  # nor is the square of a root the number itself
    return [(value, exponent * power) for value, exponent in zip(node.inputs, exponents, strict=False)]


def product(
    *factors: Pattern | tuple[Pattern, float], times: float | Callable[[Match], float | None] = 1
) -> Pattern:
    """Match factors, or (factor, exponent) pairs, multiplied with constants that come to `times`.

    Any order and grouping will do, and any of multiply, divide, reciprocal, square, sqrt and power.
    """
    pairs = [factor if isinstance(factor, tuple) else (factor, 1) for factor in factors]

    def assign(
        pending: list[tuple[Value, float]], owed: list[float], scale: float, room: int, match: Match
    ) -> Iterator[tuple[float, Match]]:
        """Take each pending (value, exponent) as a constant, as one of `factors` or as a product to open up.

        `owed` has the exponent that each factor still lacks, `scale` is the logarithm of the constants so
        far, and `room` is how many more nodes may be opened.
        """
        if not pending:
            yield from [] if any(owed) else [(scale, match)]
            return
        (value, power), *rest = pending
        if value.data is not None and (logarithm := _logarithm(value)) is not None:
            yield from assign(rest, owed, scale + power * logarithm, room, match)
            return
        for i, (pattern, _) in enumerate(pairs):
            if power == owed[i] or (not power % 1 and owed[i] / power > 1):
                for found in pattern(value, match):
                    yield from assign(rest, [*owed[:i], owed[i] - power, *owed[i + 1 :]], scale, room, found)
        if room and value.node and (inner := _factors(value.node, power)):
            yield from assign(inner + rest, owed, scale, room - 1, match.taking(value.node))

    def search(value: Value, match: Match) -> Iterator[Match]:
        for scale, found in assign([(value, 1)], [power for _, power in pairs], 0.0, _MAX_PRODUCT, match):
            wanted = times(found) if callable(times) else times
            if wanted and _agrees(scale, wanted, value):
                yield found

    return search
