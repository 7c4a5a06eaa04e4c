"""A program's memory at any sizes. What stays fixed is an order: which piece lies above which.

Offsets follow from it by a running maximum. Pieces that are live together are always ordered, so every order
is safe at all sizes; it only stops being tight, and then another is made.
"""

import bisect
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.graph.sizes import Size, peek
from treadle.kernels.arguments import sizing as at
from treadle.lowering import ALIGNMENT, Buffer
from treadle.lowering.layout import ceil_div
from treadle.lowering.placement import Span, extent, lower_bound, place, prolonged

from .memory_plan import MemoryPlan, Placement
from .schedule import Lifetime
from .tape import Block, Code, Tape

_DRIFT = 1.25  # of the lower bound: past this, pieces are placed again
_ORDERS = 8  # that are kept


class _Order(NamedTuple):
    fields: list[int]  # of the instructions that fill in the offsets, the ends and the extent
    allowed: float  # the most that the extent may come to, over the lower bound


def _in_whole_lines(nbytes: int) -> int:
    return max(ceil_div(nbytes, ALIGNMENT), 1) * ALIGNMENT


def _neighbours(lifetimes: Sequence[Span], offsets: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield (below, above) pairs, such that a chain of them joins any two pieces that are live together."""
    live: list[tuple[int, int]] = []
    ending: list[tuple[int, int]] = []
    for piece, life in enumerate(lifetimes):
        while ending and ending[0][0] < life.start:
            gone = heapq.heappop(ending)[1]
            del live[bisect.bisect_left(live, (offsets[gone], gone))]
        position = bisect.bisect_left(live, (offsets[piece], piece))
        if position:
            yield live[position - 1][1], piece
        if position < len(live):
            yield piece, live[position][1]
        live.insert(position, (offsets[piece], piece))
        heapq.heappush(ending, (life.end, piece))


class Arena:
    """The pieces of one arena, the host's or the device's, as cells of a tape.

    Attributes:
        offsets: The cell of the first piece's offset. The others follow, and so it is with `ends`.
        extent: The cell of the arena's size.
        cell_of: The cell of each buffer's offset.
    """

    def __init__(
        self, tape: Tape, lifetimes: Sequence[Lifetime], buffers: Sequence[Buffer], is_roomy: bool
    ) -> None:
        """A program `is_roomy` if it mostly needs far less than at its peak, as in training."""
        self.lifetimes, self._is_roomy = lifetimes, is_roomy
        self._pieces = [[buffers[index] for index in life.buffers] for life in lifetimes]
        self._zero, self._one = tape.zero, tape.one
        self._sizes = [self._rounded(tape, piece[0].high) for piece in self._pieces]
        self.offsets, self.ends = (tape.reserve([0] * len(lifetimes)) for _ in range(2))
        self.extent = tape.reserve([0])
        self.cell_of = {b: cell for cell, piece in enumerate(self._pieces, self.offsets) for b in piece}
        self._others: list[tuple[Code, float]] = []  # for the sizes at which the first order is loose
        if not lifetimes:
            return
        sizes = [_in_whole_lines(peek(piece[0].high)) for piece in self._pieces]
        first = self._place(sizes)
        tape.fields += first.fields
        if any(type(piece[0].high) is Size for piece in self._pieces):
            self._bound = self._lower_bound(tape)
            most = tape.emit(at.FLOAT_MULTIPLY, tape.emit(at.TO_FLOAT, self._bound), tape.cell(first.allowed))
            spare = tape.emit(at.MULTIPLY_ADD, self.extent, tape.cell(-1), tape.emit(at.TRUNCATE, most))
            tape.stop(self._arrange_otherwise, at.IS_NOT_NEGATIVE, spare)

    @staticmethod
    def _rounded(tape: Tape, nbytes: int) -> int:
        if type(nbytes) is not Size:
            return tape.cell(_in_whole_lines(nbytes))
        more = tape.emit(at.MULTIPLY_ADD, tape.cell(nbytes), tape.one, tape.cell(ALIGNMENT - 1))
        lines = tape.emit(at.MAX, tape.emit(at.DIVIDE, more, tape.cell(ALIGNMENT)), tape.one)
        return tape.emit(at.MULTIPLY_ADD, lines, tape.cell(ALIGNMENT), tape.zero)

    def _lower_bound(self, tape: Tape) -> int:
        """Return the cell with the most bytes that are live at once. Fixed sizes are summed here and now."""
        changes = [(life.start, 1, piece) for piece, life in enumerate(self.lifetimes)]
        changes += [(life.end + 1, -1, piece) for piece, life in enumerate(self.lifetimes)]
        varying = peak = tape.zero
        fixed, most = 0, None  # the most of those at a rise since the varying ones last changed

        def with_peak() -> int:
            if most is None:
                return peak
            live = tape.emit(at.MULTIPLY_ADD, varying, tape.one, tape.cell(most)) if most else varying
            return tape.emit(at.MAX, peak, live)

        for _, sign, piece in sorted(changes):
            if type(nbytes := self._pieces[piece][0].high) is Size:
                peak, most = with_peak(), None
                varying = tape.emit(at.MULTIPLY_ADD, self._sizes[piece], tape.cell(sign), varying)
            else:
                fixed += sign * _in_whole_lines(nbytes)
            most = max(most or 0, fixed) if sign > 0 else most
        return with_peak()

    def _arrange_otherwise(self, block: Block) -> None:
        cells = block.cells
        for code, allowed in self._others:
            if not code.run(block.address) and cells[self.extent] <= allowed * cells[self._bound]:
                return
        fields, allowed = self._place([cells[cell] for cell in self._sizes])
        if (code := Code(fields)).run(block.address):
            raise OverflowError
        self._others = [(code, allowed), *self._others[: _ORDERS - 1]]

    def _place(self, sizes: list[int]) -> _Order:
        spans = prolonged(self.lifetimes, sizes) if self._is_roomy else self.lifetimes
        offsets = place(spans, sizes)
        below: list[list[int]] = [[] for _ in sizes]
        for lower, upper in _neighbours(spans, offsets):
            below[upper].append(self.ends + lower)
        fields: list[int] = []
        top, covered = self._zero, {cell for cells in below for cell in cells}
        for piece in sorted(range(len(sizes)), key=offsets.__getitem__):
            offset, end = self.offsets + piece, self.ends + piece
            highest, *others = below[piece] or [self._zero]
            for cell in others or [highest]:
                fields += at.MAX, offset, highest, cell, 0
                highest = offset
            fields += at.MULTIPLY_ADD, end, self._sizes[piece], self._one, offset
            if end not in covered:
                fields += at.MAX, self.extent, top, end, 0
                top = self.extent
        # Where even a fresh placement is loose, making another for each shape would gain nothing.
        reached = extent(offsets, sizes) / lower_bound(self.lifetimes, sizes)
        return _Order(fields, _DRIFT if reached <= _DRIFT else 1.05 * reached)

    def plan(self, block: Sequence[int]) -> MemoryPlan:
        """Return the plan for the sizes that a block has."""
        sizes, offsets = [block[cell] for cell in self._sizes], block[self.offsets : self.ends]
        pieces = zip(self._pieces, offsets, sizes, self.lifetimes, strict=True)
        return MemoryPlan(
            arena_bytes=block[self.extent],
            lower_bound_bytes=lower_bound(self.lifetimes, sizes),
            unshared_bytes=sum(size * len(piece) for size, piece in zip(sizes, self._pieces, strict=True)),
            buffers=tuple(
                Placement(piece[0].origin, offset, size, life.start, life.end, tuple(b.origin for b in piece))
                for piece, offset, size, life in pieces
            ),
        )
