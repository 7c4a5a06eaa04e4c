"""The index space of a reduction: its axes in the order of memory, and its pieces that fit 32-bit offsets.

Nothing here knows of kernels or devices, so every backend can share it.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from treadle.graph import Shape

from ..layout import merge_axes

OFFSET_LIMIT = 2**31 - 1  # of a piece's element count, and of any offset from its first element
_CARRIED = 2**18  # results whose states are carried from piece to piece at one time
_SHORT = 8  # an axis this short does not fill a vector


class Space(NamedTuple):
    """Loops over several operands: `kept` axes that tell results apart, then those that are reduced.

    Each group has at least one axis, and lists its innermost first. Strides and offsets count elements.
    """

    sizes: Shape
    kept: int
    strides: tuple[Shape, ...]  # by operand
    offsets: Shape  # by operand
    columns: bool  # vectors run along the first kept axis, rather than the first reduced one

    @property
    def results(self) -> int:
        return math.prod(self.sizes[: self.kept])

    @property
    def extent(self) -> int:
        """The number of elements for each result."""
        return math.prod(self.sizes[self.kept :])


class Piece(NamedTuple):
    """Part of a space. Pieces with the same results follow each other, from the `first` to the `last`."""

    space: Space
    first: bool  # no state is carried in
    last: bool  # the results can be finished


def normalise(
    shape: Shape,
    axes: Collection[int],
    strides: Sequence[Shape],
    lead: int = 0,
    in_order: bool = False,
    for_vectors: bool = True,
) -> Space:
    """Return the fewest loops that visit `shape` as operand number `lead` lies in memory.

    With `in_order`, each reduced axis is walked from its start. `for_vectors` lets a long axis lead
    short ones that lie closer in memory.
    """
    offsets = [0] * len(strides)
    steps = [list(operand) for operand in strides]
    for axis, size in enumerate(shape):
        if steps[lead][axis] < 0 and not (in_order and axis in axes):
            for number, operand in enumerate(steps):
                offsets[number] += (size - 1) * operand[axis]
                operand[axis] = -operand[axis]

    def loops(group: list[int]) -> list[tuple[int, list[int]]]:
        group.sort(key=lambda axis: -(abs(steps[lead][axis]) or math.inf))
        sizes, merged = merge_axes([shape[i] for i in group], [[s[i] for i in group] for s in steps])
        found = [(size, [s[i] for s in merged]) for i, size in enumerate(sizes)]
        return found[::-1] or [(1, [0] * len(steps))]

    def distance(loop: tuple[int, list[int]]) -> tuple[float, int]:
        return abs(loop[1][lead]) or math.inf, -loop[0]

    kept = loops([axis for axis in range(len(shape)) if axis not in axes])
    reduced = loops(list(axes))
    columns = distance(kept[0]) < distance(reduced[0])
    along, between = (kept, reduced) if columns else (reduced, kept)
    # The two leading axes make a block. If that is tiny, longer axes lead, first where strides cost nothing.
    for group, enough in ((between, _SHORT), (along, 4 * _SHORT)):
        if for_vectors and len(group) > 1 and kept[0][0] * reduced[0][0] < _SHORT**2:
            longer = next((i for i, (size, _) in enumerate(group) if size >= enough), 0)
            group.insert(0, group.pop(longer))
    sizes, by_axis = zip(*kept, *reduced, strict=True)
    return Space(sizes, len(kept), tuple(zip(*by_axis, strict=True)), tuple(offsets), columns)


def _piece_sizes(space: Space, limit: int) -> list[int]:
    """Halve whichever axis reaches furthest until a piece fits."""
    sizes, axes = list(space.sizes), range(len(space.sizes))

    def halve(axis: int) -> None:
        sizes[axis] = (sizes[axis] + 1) // 2

    for strides in space.strides:
        while sum(reach := [(sizes[i] - 1) * abs(strides[i]) for i in axes]) > limit:
            halve(reach.index(max(reach)))
    while math.prod(sizes) > limit:
        halve(sizes.index(max(sizes)))
    if tuple(sizes[space.kept :]) != space.sizes[space.kept :]:
        while math.prod(sizes[: space.kept]) > _CARRIED:
            halve(max(axis for axis in range(space.kept) if sizes[axis] > 1))
    return sizes


def split(space: Space, limit: int | None = None) -> Iterator[Piece]:
    """Cut a space into pieces whose element counts and offsets are at most `limit`."""
    most = _piece_sizes(space, OFFSET_LIMIT if limit is None else limit)
    if tuple(most) == space.sizes:
        yield Piece(space, True, True)
        return
    cuts = [range(0, size, step) for size, step in zip(space.sizes, most, strict=True)]
    count = math.prod(map(len, cuts[space.kept :]))
    for number, starts in enumerate(itertools.product(*cuts)):
        sizes = tuple(
            min(step, size - start) for size, step, start in zip(space.sizes, most, starts, strict=True)
        )
        offsets = tuple(
            offset + sum(start * stride for start, stride in zip(starts, strides, strict=True))
            for offset, strides in zip(space.offsets, space.strides, strict=True)
        )
        yield Piece(
            space._replace(sizes=sizes, offsets=offsets), number % count == 0, (number + 1) % count == 0
        )
