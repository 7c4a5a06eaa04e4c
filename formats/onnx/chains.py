"""A sequence while a model is read: a chain of links, each of which holds some of its tensors.

A link is one tensor, the parts of a tensor, or any number of packed ones (`ops/compat/onnx_sequences.py`).
What the file fixes about positions is settled here, and so makes no node.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, apply, value_of
from treadle.graph.evaluation import folded
from treadle.graph.types import MAX_RANK
from treadle.ops import functions as f
from treadle.ops.compat.onnx_sequences import sequence_index

from ..expressions import cast, constant, typed
from ..refusals import Misfit
from .narrow import holder_of

INDEX = np.dtype(np.int64)


def made(op: str, dtype: DTypeLike, *operands: Expression, **attrs: object) -> Expression:
    """Apply an op whose result has this dtype."""
    return typed(apply(op, *operands, name=None, **attrs), dtype)


def _count(rows: Expression) -> Expression:
    return typed(f.shape(rows), INDEX)[0]


def _starts(sizes: Expression) -> Expression:
    """Return where each part starts, and then where the last one ends."""
    return f.cumsum(f.concatenate([constant([0], INDEX), sizes]), 0)


class Join(NamedTuple):
    """The attributes of a ConcatFromSequence."""

    axis: int
    new_axis: bool


@dataclass(eq=False)
class Packed:
    """Tensors of any shapes: all their elements, and the table of their shapes.

    Attributes:
        last: The last of them, if a loop carries that apart.
    """

    elements: Expression
    table: Expression
    last: Expression | None = None

    @functools.cached_property
    def starts(self) -> Expression:
        """Where each tensor's elements start, and then how many there are."""
        return _starts(f.prod(abs(self.table), 1))

    def place(self, position: Expression, is_insertion: bool = False) -> tuple[Expression, Expression]:
        """Return the row of the table at a position, having checked that, and the first element there."""
        index = made("sequence_place", INDEX, position, _count(self.table), is_insertion=is_insertion)
        return index, f.take(self.starts, index, 0)


@dataclass(eq=False)
class Joined:
    """What a loop has appended, if only a ConcatFromSequence reads it. The loop has joined it already.

    Attributes:
        rows: The result, with the joined axis first.
        items: Has a row for each tensor.
    """

    rows: Expression
    items: Expression


class Parts:
    """The parts of an axis. Without `keepdims` they are its slices."""

    def __init__(self, x: Expression, split: object, axis: int, keepdims: bool) -> None:
        self.x, self.axis, self.keepdims = x, axis, keepdims
        self.sizes, self.common = (typed(y, INDEX) for y in apply("part_sizes", x, split=split, axis=axis))
        self.starts = _starts(self.sizes)[:-1]
        self._dense = f.copy(x)  # or a loop that gathers from a transposed `x` would copy it in each round

    def at(self, position: Expression) -> Expression:
        """Return a part: a view if the file fixes the position. Equal parts have a shape at any position."""
        x, axis = self.x, self.axis
        if fixed_number(position) is not None:
            start, size = (f.take(y, position, 0)[None] for y in (self.starts, self.sizes))
            part = made("slice_axes", x.dtype, x, starts=start, stops=start + size, axes=(axis,), steps=None)
            return part if self.keepdims else f.squeeze(part, axis)
        if not self.keepdims:
            return f.take(self._dense, position, axis)
        size = made("part_size", INDEX, self.sizes, position, common=self.common)
        return made("stretch", x.dtype, self._dense, f.take(self.starts, position, 0), count=size, axis=axis)


Link = Expression | Parts | Packed | Joined


def fixed_number(x: Expression) -> int | None:
    """Return the one number in a tensor, if it follows from constants."""
    data = folded(value_of(x)).data
    return None if data is None or np.size(data) != 1 else int(np.asarray(data).item())


def _packed(link: Link) -> Packed:
    if isinstance(link, Expression):
        return Packed(typed(link.ravel(), link.dtype), made("shape_row", INDEX, link))
    if isinstance(link, Parts):
        elements, table = apply("pack_parts", link.x, link.sizes, axis=link.axis, keepdims=link.keepdims)
        return Packed(typed(elements, link.x.dtype), typed(table, INDEX))
    assert isinstance(link, Packed)
    return link


def as_joined(link: Link, join: Join) -> Joined:
    """Return a link's share of the result of a ConcatFromSequence."""
    if isinstance(link, Joined):
        return link
    if isinstance(link, Expression):
        return Joined(link[None] if join.new_axis else f.moveaxis(link, join.axis, 0), constant([True]))
    if isinstance(link, Parts) and (join == Join(link.axis, False) if link.keepdims else join.new_axis):
        return Joined(f.moveaxis(link.x, link.axis, 0), link.sizes)
    link, attrs = _packed(link), join._asdict()
    row = made("joined_row", INDEX, link.table, **attrs)
    rows = made("packed_rows", link.elements.dtype, link.elements, link.table, row=row, **attrs)
    return Joined(rows, link.table)


def _items(link: Parts | Packed | Joined) -> Expression:
    return link.sizes if isinstance(link, Parts) else link.table if isinstance(link, Packed) else link.items


def _concatenated(pieces: Sequence[Expression]) -> Expression:
    return f.concatenate(pieces) if pieces[1:] else pieces[0]


@dataclass(eq=False)
class Chain:
    """A sequence of tensors whose element type in ONNX is `dtype`."""

    dtype: np.dtype
    links: tuple[Link, ...] = ()

    @functools.cached_property
    def tensors(self) -> list[Expression] | None:
        """Its tensors, if the file fixes how many there are."""
        found = [link for link in self.links if isinstance(link, Expression)]
        return found if len(found) == len(self.links) else None

    @functools.cached_property
    def packed(self) -> Packed:
        """The whole sequence as one link."""
        links = [*map(_packed, self.links)]
        if not links:
            return Packed(constant([], holder_of(self.dtype)), constant(np.empty((0, MAX_RANK), INDEX)))
        if not links[1:]:
            return links[0]
        return Packed(f.concatenate([x.elements for x in links]), f.concatenate([x.table for x in links]))

    @property
    def back(self) -> Link | None:
        """The last link."""
        return self.links[-1] if self.links else None

    def with_links(self, *links: Link) -> "Chain":
        """Return another sequence of this element type."""
        return Chain(self.dtype, links)

    def for_a_body(self) -> "Chain":
        """Return the chain, having made what a loop would otherwise compute each time that it reads it."""
        if not (len(self.links) == 1 and isinstance(self.links[0], Parts)):
            _ = self.packed.starts
        return self

    def length(self) -> Expression:
        """Return the number of tensors."""
        counts = [_count(_items(link)) for link in self.links if not isinstance(link, Expression)]
        return sum(counts, constant(len(self.links) - len(counts), INDEX))

    def _link_at(self, position: Expression, is_insertion: bool = False) -> int | None:
        """Return the link at a position, if that is fixed and only single tensors lead there."""
        if (number := fixed_number(position)) is None:
            return None
        if self.tensors is not None:
            try:
                return sequence_index(number, len(self.links), is_insertion)
            except IndexError as error:
                raise Misfit(str(error)) from None
        passed = self.links[number:] if number < 0 else self.links[: number + (not is_insertion)]
        if all(isinstance(link, Expression) for link in passed):
            return number + len(self.links) if number < 0 else number
        return None

    def at(self, position: Expression) -> Expression:
        """Return one tensor, as the graph holds it."""
        if (index := self._link_at(position)) is not None and isinstance(x := self.links[index], Expression):
            return x
        if len(self.links) == 1 and isinstance(parts := self.links[0], Parts):
            return parts.at(cast(position, INDEX).reshape(()))
        if isinstance(back := self.back, Packed) and back.last is not None and fixed_number(position) == -1:
            return back.last
        whole = self.packed
        row, start = whole.place(position)
        return made("unpack", whole.elements.dtype, whole.elements, start, row=f.take(whole.table, row, 0))

    def inserted(self, x: Expression, position: Expression | None) -> "Chain":
        """Return the sequence with one more tensor, by default at the back."""
        if position is None:
            return self.with_links(*self.links, x)
        if (index := self._link_at(position, True)) is not None:
            return self.with_links(*self.links[:index], x, *self.links[index:])
        whole, new = self.packed, _packed(x)
        row, start = whole.place(position, True)
        elements = made("with_rows", x.dtype, whole.elements, new.elements, start)
        return self.with_links(Packed(elements, made("with_rows", INDEX, whole.table, new.table, row)))

    def erased(self, position: Expression) -> "Chain":
        """Return the sequence without one tensor."""
        if (index := self._link_at(position)) is not None:
            return self.with_links(*self.links[:index], *self.links[index + 1 :])
        whole = self.packed
        row, start = whole.place(position)
        size = f.take(whole.starts, row + 1, 0) - start
        elements = made("without_rows", whole.elements.dtype, whole.elements, start, count=size)
        return self.with_links(Packed(elements, made("without_rows", INDEX, whole.table, row, count=1)))

    def joined(self, join: Join) -> Expression:
        """Return the tensors concatenated or stacked."""
        if self.tensors:
            return (f.stack if join.new_axis else f.concatenate)(self.tensors, join.axis)
        shares = [as_joined(link, join) for link in self.links]
        if not shares:
            raise Misfit("expected a sequence with a tensor to concatenate, got an empty one")
        pairs = [x for share in shares for x in (share.rows, share.items)]
        return made("join_rows", holder_of(self.dtype), *pairs, axis=join.axis)

    def pieces(self, join: Join | None) -> list[Expression]:
        """Return what a round of a loop gives, so that all the rounds' pieces together make a link."""
        if join is None:
            return [self.packed.elements, self.packed.table]
        shares = [as_joined(link, join) for link in self.links]
        return [_concatenated([x.rows for x in shares]), constant([True] * len(shares))]


def link_of_pieces(first: Expression, second: Expression, join: Join | None) -> Link:
    """Return the link that a loop's concatenated `pieces` are."""
    if join:
        return Joined(first, second)
    # After no round at all, the loop may not know the table's width, nor in a saved model the dtypes.
    return Packed(first.astype(first.dtype), second.astype(INDEX).reshape(-1, MAX_RANK))
