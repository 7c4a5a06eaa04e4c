"""Shapes whose open sizes have names."""

from collections.abc import Iterable
from typing import Any, Self

from .formula import Formula, Term, unnamed


class NamedShape(tuple[int | None, ...]):
    """A shape with None for each open size, as any other, which also knows those sizes' names.

    It equals the plain shape, and the spelling with names too: `(None, 3)` and `("batch", 3)`.

    Attributes:
        terms: Each size, as a number or a formula.
        promised: The names are a user's, so sizes of one name are equal. Otherwise they are a file's labels.
        contents: For a value that is made of sizes, its elements as nested tuples of terms; otherwise None.
    """

    terms: tuple[Term, ...]
    promised: bool
    contents: Any

    def __new__(
        cls, sizes: Iterable["Term | str | None"], promised: bool = True, contents: object = None
    ) -> Self:
        terms = tuple(
            unnamed() if n is None else Formula.named(n) if isinstance(n, str) else n for n in sizes
        )
        shape = super().__new__(cls, [None if isinstance(term, Formula) else term for term in terms])
        shape.terms, shape.promised, shape.contents = terms, promised, contents
        return shape

    @property
    def names(self) -> tuple[str | None, ...]:
        """Each axis's name, or None. A size that is computed has a name such as "batch * length"."""
        return tuple(term.name if isinstance(term, Formula) else None for term in self.terms)

    def _spelt(self) -> tuple[int | str | None, ...]:
        return tuple(name or size for name, size in zip(self.names, self, strict=True))

    def __eq__(self, other: object) -> bool:
        same = tuple.__eq__(self, other)
        return self._spelt() == other if same is False and type(other) is not NamedShape else same

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __reduce__(self) -> tuple[object, ...]:
        return NamedShape, (self.terms, self.promised, self.contents)

    def __repr__(self) -> str:
        return repr(self._spelt())


def is_promised(shape: object) -> bool:
    """Return whether a shape follows from sizes that a user has named."""
    return type(shape) is NamedShape and shape.promised


def names_of(shape: tuple[int | None, ...] | None) -> tuple[str | None, ...]:
    """Return the name of each axis of any shape, or None for one that has none."""
    return shape.names if isinstance(shape, NamedShape) else (None,) * len(shape or ())


def with_names_of(sizes: tuple[int | None, ...], *shapes: object) -> tuple[int | None, ...]:
    """Return `sizes` with the names that shapes of the same rank have for the open ones.

    A user's names are not mixed with a file's labels, and go before them.
    """
    named = [shape for shape in shapes if isinstance(shape, NamedShape)]
    if not named or None not in sizes:
        return sizes
    named = [shape for shape in named if shape.promised] or named

    def term(axis: int) -> Formula | None:
        found = [term for shape in named if isinstance(term := shape.terms[axis], Formula)]
        return min(found, key=lambda formula: formula.name is None, default=None)

    return NamedShape([term(axis) if n is None else n for axis, n in enumerate(sizes)], named[0].promised)
