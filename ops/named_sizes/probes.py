"""Following named sizes through an op's own shape rule, which knows nothing of names."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from treadle.graph import UNKNOWN, NotKnown, Op
from treadle.graph.names import Formula, Term, unnamed
from treadle.graph.op import Attrs

from ..user import UserOp

Terms = tuple[Term, ...]


def broadcast_term(a: Term, b: Term) -> Term:
    """Return the size that two sizes broadcast to. Of two different names, either may turn out to be 1."""
    if a == b or b == 1 or (isinstance(b, Formula) and b.is_capped(a)):
        return a
    if a == 1 or (isinstance(a, Formula) and a.is_capped(b)):
        return b
    return a if isinstance(a, int) else b if isinstance(b, int) else unnamed()


def _arithmetic(compute: Callable[[Any, Any], Term]) -> Callable[["_Probe", object], object]:
    def method(self: "_Probe", other: object) -> object:
        if isinstance(other, _Probe):
            return _Probe(compute(self.term, other.term), (*self.sources, *other.sources))
        return _Probe(compute(self.term, other), self.sources) if type(other) is int else UNKNOWN

    return method


class _Probe:
    """An open size that acts as UNKNOWN does, and carries a formula.

    Its comparisons are guesses. A rule that asked for an order may have taken the wrong
    branch, so what it computed from those sizes loses its formula. Equality is a check, or a broadcast.
    """

    def __init__(self, term: Term, sources: Sequence["_Probe"] | None = None) -> None:
        self.term = term
        self.is_computed = sources is not None
        self.sources = (self,) if sources is None else sources  # the operands' sizes that it follows from
        self.was_ordered = False
        self.fed_an_order = False

    @property
    def is_sure(self) -> bool:
        return not (any(s.fed_an_order for s in self.sources) if self.is_computed else self.was_ordered)

    def _order(self, other: object = None) -> bool:
        for probe in (self, other):
            if isinstance(probe, _Probe):
                probe.was_ordered = True
                for source in probe.sources:
                    source.fed_an_order = True
        return False

    def _meet(self, other: object) -> bool:
        if isinstance(other, _Probe):
            self.term = other.term = broadcast_term(self.term, other.term)
        return False

    def _differs(self, other: object) -> bool:
        """Deny being 1, so that a broadcast goes on to compare this size with the other operand's."""
        return (type(other) is int and other == 1) or self._meet(other)

    def _refuse(self) -> NoReturn:
        raise NotKnown

    def __neg__(self) -> "_Probe":
        return _Probe(-self.term, self.sources)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(lambda a, b: b - a)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(lambda a, b: b // a)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(lambda a, b: b % a)
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _order
    __eq__, __ne__ = _meet, _differs
    __index__ = __int__ = __float__ = _refuse
    __hash__ = object.__hash__


def probed(op: Op, shapes: Sequence[Terms], attrs: Attrs) -> list[list["Term | None"]] | None:
    """Return the formulas that an op's shape rule gives its results, with None where it tells nothing.

    The rule has accepted these shapes with UNKNOWN for the open sizes, so any failure is the probes' own.
    """

    def term_of(size: object) -> "Term | None":
        if not isinstance(size, _Probe) or not size.is_sure:
            return None
        return None if size.is_computed and isinstance(op, UserOp) else size.term  # it may branch on anything

    probes = [tuple(_Probe(n) if isinstance(n, Formula) else n for n in shape) for shape in shapes]
    try:
        return [[term_of(size) for size in shape] for shape in op.results(op.shape(*probes, **attrs))]
    except Exception:
        return None
