"""Two-dimensional blocks as traced reductions see them.

A reduction is written once, against `Block`, on vectors that hold one lane for each result. Its subclasses
hide whether the elements of a result lie side by side (`Rows`) or the results do (`Columns`). `loop` and
`when` are the control flow that traced reductions use.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from ..arguments.reductions import ABREAST, FOLD_SCRATCH
from .memory import Memory
from .simd import Vec, builders, constant, first_lanes, keep_rolled, shuffle, smaller, where

Vecs = Sequence[Vec]
Combine = Callable[[Vec, Vec], Vec]
Body = Callable[..., Vecs | None]  # traced code that returns the values it carries on, if any
Given = Callable[[Vec], Vecs]  # returns a row's constants, given its number
Keep = Callable[[Vec, Vecs], None]  # takes a row's number and its totals

AHEAD = 4096  # bytes between a load and its prefetch, when memory is read as one stream
AHEAD_IN_EACH = 512  # and when several rows are read side by side
# One stream leaves most cores waiting for memory, so a row of so many bytes is read in pieces, side by side.
_LONG, _PIECES = 2**15, 4
_NEAR = 256  # bytes ahead in each piece, where there is so little arithmetic that loads are far ahead of it


def _phis(values: Vecs, origin: ir.Block) -> list[Vec]:
    merged = [value.like(builders[-1].phi(value.value.type)) for value in values]
    _arrive(merged, values, origin)
    return merged


def _arrive(phis: Vecs, values: Vecs, origin: ir.Block) -> None:
    for phi, value in zip(phis, values, strict=True):
        phi.value.add_incoming(value.value, origin)


def loop(stop: Vec, step: Vec | int, body: Body, carried: Vecs = ()) -> list[Vec]:
    """Emit `for i in range(0, stop, step): carried = body(i, *carried)`, and return what is carried out."""
    builder = builders[-1]
    origin = builder.block
    head, inside, after = (builder.append_basic_block(name) for name in ("head", "body", "after"))
    builder.branch(head)
    builder.position_at_end(head)
    index, *values = _phis([constant(0, "int64"), *carried], origin)
    builder.cbranch((index < stop).value, inside, after)
    builder.position_at_end(inside)
    updated = [*(body(index, *values) or ())]
    _arrive([index, *values], [index + step, *updated], builder.block)
    keep_rolled(builder.branch(head))  # vectors here are several registers wide already
    builder.position_at_end(after)
    return values


def when(condition: Vec, body: Body, carried: Vecs = ()) -> list[Vec]:
    """Emit `if condition: carried = body(*carried)`, and return what is carried out."""
    builder = builders[-1]
    origin = builder.block
    with builder.if_then(condition.value):
        updated = body(*carried) or ()
        end = builder.block
    merged = _phis(carried, origin)
    _arrive(merged, updated, end)
    return merged


def _halved(totals: Vecs, lanes: int, combine: Combine) -> Vecs:
    while totals and (half := totals[0].lanes // 2) >= lanes:
        totals = [combine(total[:half], total[half:]) for total in totals]
    return totals


def vector_lanes(width: int, dtype: np.dtype) -> int:
    """Return how many elements one step reads: a register of `width` bytes, or two if they have 8 bytes."""
    return width // min(dtype.itemsize, 4)


@dataclass(frozen=True)
class Spot:
    """Where a vector lies in its row. `count` is None unless the row ends inside the vector."""

    row: Vec
    start: Vec
    count: Vec | None
    index: Vec  # for each lane, the int32 number of its element among those of its result


@dataclass(eq=False)
class Block:
    """`size` elements for each of `count` results, where `count` is at most `lanes`.

    Lanes past `count` compute with any values, and must not be stored where they matter.
    """

    dtype: np.dtype
    address: Vec
    row_step: Vec  # bytes
    size: Vec
    count: Vec
    lanes: int

    @property
    def abreast(self) -> int:
        """The number of `step`s in a fold that do not wait for each other."""
        return 1

    def row(self, number: Vec | int) -> Memory:
        return Memory(self.address + self.row_step * number, self.dtype)

    def first(self) -> Vec:
        """Return each result's first element."""
        raise NotImplementedError

    def fold(self, starts: Vecs, step: Callable[..., Vecs], combine: Combine, *given: Vec) -> list[Vec]:
        """Return for each result the totals of `totals = step(x, spot, *given, *totals)` over its elements.

        The scalar `starts` must be neutral for `combine`, which joins totals of different elements.
        """
        raise NotImplementedError


class Later(NamedTuple):
    """What to prefetch with each row of `Columns`."""

    address: Vec  # with the first
    step: Vec  # bytes from there to what goes with the next
    locality: int  # as `Memory.prefetch` has it


@dataclass(eq=False)
class Columns(Block):
    """Each row adds one element to each result. Its own lie side by side, or else `apart` elements apart."""

    later: Later
    apart: Vec | None = None
    masks: bool = False  # whether a load under a mask is cheaper than asking if it needs one

    def _load(self, row: Memory) -> Vec:
        if self.apart is not None:
            return row.gather(constant(0, "int64"), self.apart, self.lanes, self.count)
        if self.masks:
            return row.load_where(0, first_lanes(self.count, self.lanes))
        return row.load(0, self.lanes, self.count)

    def first(self) -> Vec:
        return self._load(self.row(0))

    def fold(self, starts: Vecs, step: Callable[..., Vecs], combine: Combine, *given: Vec) -> list[Vec]:
        def include(number: Vec, *totals: Vec) -> Vecs:
            row, later = self.row(number), Memory(self.later.address + number * self.later.step, "uint8")
            for line in range(0, self.lanes * self.dtype.itemsize, 64):
                later.prefetch(line, self.later.locality)
            spot = Spot(number, constant(0, "int64"), self.count, number.astype("int32").splat(self.lanes))
            return step(self._load(row), spot, *given, *totals)

        return loop(self.size, 1, include, [start.splat(self.lanes) for start in starts])


@dataclass(eq=False)
class Rows(Block):
    """Each row holds the elements of one result. `lanes` is the number of float64 in a register.

    Rows are summed up together, by a tree that transposes as it goes, which makes short rows cheap.
    """

    scratch: Vec  # the address of `FOLD_SCRATCH` aligned bytes
    in_pieces: bool = False  # whether a long row is read as several streams
    breadth: int = 2  # vectors that are added up side by side

    def first(self) -> Vec:
        result = constant(0, self.dtype, self.lanes)
        for lane in range(self.lanes):
            element = self.row(smaller(self.count - 1, lane))[0]
            position = constant(lane, "int32").value
            result = result.like(builders[-1].insert_element(result.value, element.value, position))
        return result

    def _slots(self, values: Vecs, start: int, lanes: int) -> list[Memory]:
        return [Memory(self.scratch + (start + 8 * lanes * i), v.dtype) for i, v in enumerate(values)]

    def _include(
        self, step: Body, number: Vec, start: Vec, count: Vec | None, given: Vecs, totals: Vecs, lanes: int
    ) -> Vecs:
        """Return a row's totals after one vector, of which only `count` elements may be in the row."""
        spot = Spot(number, start, count, constant(range(lanes), "int32") + start)
        constants = [value.splat(lanes) for value in given]
        updated = step(self.row(number).load(start, lanes, count), spot, *constants, *totals) or ()
        if count is None:
            return updated
        return [where(first_lanes(count, lanes), *pair) for pair in zip(updated, totals, strict=True)]

    def _along(self, number: Vec, starts: Vecs, step: Body, combine: Combine, given: Vecs) -> Vecs:
        """Return one row's totals, still spread over some lanes."""
        row, narrow, item = self.row(number), vector_lanes(8 * self.lanes, self.dtype), self.dtype.itemsize
        broad = self.breadth * narrow

        def include_wide(start: Vec, ahead: Vec | int, totals: Vecs) -> Vecs:
            for line in range(0, broad, 64 // item):
                row.prefetch(start + ahead + line)
            return self._include(step, number, start, None, given, totals, broad)

        def include_narrow(start: Vec, count: Vec | None, *totals: Vec) -> Vecs:
            row.prefetch(start + AHEAD // item)
            return self._include(step, number, start, count, given, totals, narrow)

        def in_turn(piece: Vec, offset: Vec, *totals: Vec) -> Vecs:
            """Take a step in each piece. Near its end, fetch the start of that piece of the next row."""
            near = (_NEAR if self.breadth > 2 else AHEAD // _PIECES) // item
            ahead = where(offset + near < piece, near, near + self.size - piece)
            if self.breadth > 2:  # so brief a step would notice the loop
                for turn in range(_PIECES):
                    totals = (*include_wide(turn * piece + offset, ahead, totals),)
                return totals
            return loop(
                _PIECES * piece, piece, lambda at, *sums: include_wide(at + offset, ahead, sums), totals
            )

        def bulk(*totals: Vec) -> Vecs:
            wide, done = [start.splat(broad) for start in starts], constant(0, "int64")
            if self.in_pieces:
                least = _LONG * self.breadth // 2  # with less arithmetic, the start of each stream tells more
                done = where(self.size < least // item, done, self.size & -broad * _PIECES)
                piece = done >> _PIECES.bit_length() - 1
                wide = loop(piece, broad, functools.partial(in_turn, piece), wide)
            ahead = AHEAD // item
            wide = loop(end - done, broad, lambda at, *sums: include_wide(done + at, ahead, sums), wide)
            return _halved(wide, narrow, combine)

        end, rest = self.size & -broad, self.size & (narrow - 1)
        totals = when(end != 0, bulk, [start.splat(narrow) for start in starts])
        for offset in range(0, broad - narrow, narrow):
            at = end + offset
            totals = when(at + narrow <= self.size, functools.partial(include_narrow, at, None), totals)
        totals = when(rest != 0, functools.partial(include_narrow, self.size - rest, rest), totals)
        return totals

    def _all(self, starts: Vecs, step: Body, combine: Combine, given: Given, keep: Keep) -> None:
        """Find and keep each row's totals."""
        loop(
            self.count,
            1,
            lambda number: keep(number, self._along(number, starts, step, combine, given(number))),
        )

    def fold(self, starts: Vecs, step: Body, combine: Combine, *given: Vec) -> list[Vec]:
        lanes = self.lanes
        constants = self._slots(given, 0, lanes)
        partials = self._slots(starts, FOLD_SCRATCH // 4, lanes * lanes)
        for slot, value in zip(constants, given, strict=True):
            slot.store(0, value)

        def keep(number: Vec, totals: Vecs) -> None:
            for slot, total in zip(partials, _halved(totals, lanes, combine), strict=True):
                slot.store(number * lanes, total)

        self._all(starts, step, combine, lambda number: [slot[number] for slot in constants], keep)
        even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        results = []
        for slot in partials:
            level = [slot.load(number * lanes, lanes) for number in range(lanes)]
            while len(level) > 1:
                pairs = zip(level[::2], level[1::2], strict=True)
                level = [combine(shuffle(a, b, even), shuffle(a, b, odd)) for a, b in pairs]
            results.append(level[0])
        return results

    def each(self, visit: Callable[..., None], *given: Vec) -> None:
        """Call `visit(x, spot, *given)` on every vector of every row."""
        self.fold((), visit, lambda a, b: a, *given)


class Abreast(Rows):
    """Up to `ABREAST` rows that are read side by side. The last one stands in for any that are missing."""

    @property
    def abreast(self) -> int:
        return min(ABREAST, self.lanes)

    def _all(self, starts: Vecs, step: Body, combine: Combine, given: Given, keep: Keep) -> None:
        narrow, item = vector_lanes(8 * self.lanes, self.dtype), self.dtype.itemsize
        numbers = [smaller(self.count - 1, number) for number in range(self.abreast)]
        constants, each = [given(number) for number in numbers], len(starts)

        def include(start: Vec, count: Vec | None, *totals: Vec) -> Vecs:
            updated: list[Vec] = []
            for i, number in enumerate(numbers):
                own = totals[i * each : (i + 1) * each]
                updated += self._include(step, number, start, count, constants[i], own, narrow)
            return updated

        def include_line(start: Vec, *totals: Vec) -> Vecs:
            for number in numbers:
                self.row(number).prefetch(start + AHEAD_IN_EACH // item)
            for offset in range(0, line, narrow):
                totals = (*include(start + offset, None, *totals),)
            return totals

        line = max(narrow, 64 // item)
        bulk = self.size & -line
        totals = loop(bulk, line, include_line, [start.splat(narrow) for start in starts] * self.abreast)
        rest = self.size - bulk
        totals = loop(rest, narrow, lambda at, *sums: include(bulk + at, rest - at, *sums), totals)
        for i, number in enumerate(numbers):
            keep(number, totals[i * each : (i + 1) * each])
