"""The steps of attention and of its gradient. `kernels/arguments/attention.py` explains the words.

The kernels choose their method for each strip, so no length leaves a guard here.
"""

import math
from typing import NamedTuple

from treadle.graph import Shape
from treadle.graph.sizes import if_less, is_surely, larger, smaller
from treadle.kernels import CORES, Kernel, target
from treadle.kernels.arguments.attention import (
    BLOCK,
    PANELS,
    Attend,
    AttendBackward,
    ByRow,
    Merge,
    Scores,
    Undefined,
)

from ..layout import ceil_div, dense_strides
from ..loops import tile_size
from ..lowering import Lowering
from ..view import View

_TILE_WORK = 2**18  # multiply-adds that make a tile worth claiming
_PART_KEYS = 2 * BLOCK  # the fewest for which one query's keys are cut into parts
_TILES = 24  # how many tiles that aims at. It must not follow the cores, since the cut changes the rounding.
_MERGED_ROWS = 64
_COPIED = 2**16, 2**21  # the bytes of a group's keys and values between which a gapless copy is quicker
_COPY_STRIPS = 12  # how many strips should share such a copy
_KEY_OVERHEAD = 24  # what a score's softmax costs, in multiply-adds
_ROW_OVERHEAD = 12  # and what moving a row in and out costs, in keys
_NARROWEST = 2  # a row that has no strip to share its loads with costs as much as this many more


class Operands(NamedTuple):
    """Attention's operands, none of them empty, in one dtype and with a heads' axis.

    Attributes:
        mask: What is added to the scores, if anything.
        batch: The sizes that the axes before the heads broadcast to.
    """

    q: View
    k: View
    v: View
    mask: View | None
    batch: Shape
    causal: bool
    scale: float

    @property
    def groups(self) -> int:
        return math.prod(self.batch) * self.k.shape[-3]

    @property
    def rows(self) -> int:
        """How many each group has."""
        return self.q.shape[-3] // self.k.shape[-3] * self.q.shape[-2]

    @property
    def strip_rows(self) -> int:
        return 2 * target().lanes(self.q.dtype)

    def padded(self, length: int) -> int:
        """Return a row's length in whole lines of a panel."""
        return ceil_div(length, self.strip_rows) * self.strip_rows

    @property
    def panel_bytes(self) -> int:
        return self.padded(larger(self.q.shape[-1], self.v.shape[-1])) * 2 * target().width

    @property
    def row_work(self) -> int:
        """Roughly how many multiply-adds a row takes."""
        keys = self.k.shape[-2] - (smaller(self.q.shape[-2], self.k.shape[-2]) // 2 if self.causal else 0)
        return (keys + _ROW_OVERHEAD) * (self.q.shape[-1] + self.v.shape[-1] + _KEY_OVERHEAD)

    @property
    def cost(self) -> float:
        """Rough nanoseconds for all the rows."""
        return self.groups * (self.rows + _NARROWEST) * self.row_work * (0.2 / target().lanes(self.q.dtype))

    def by_row(self, x: View | None, is_shared: bool = False) -> ByRow:
        """Describe a view that has the heads of q, or if it `is_shared`, those of k."""
        if x is None:
            return ByRow(address=None, group_steps=[], head_step=0, step=0)
        heads = (self.k if is_shared else self.q).shape[-3]
        *outer, head, step, _ = (
            n * x.dtype.itemsize for n in x.spread((*self.batch, heads, *x.shape[-2:])).strides
        )
        steps = [head * (heads // self.k.shape[-3]), *reversed(outer)]
        return ByRow(address=x, group_steps=steps, head_step=head, step=0 if x.shape[-2] == 1 else step)

    def scores(self) -> Scores:
        """Describe the scores to a kernel."""
        (heads, queries, depth), (shared, keys, _) = self.q.shape[-3:], self.k.shape[-3:]
        return Scores(
            q=self.by_row(self.q),
            k=self.by_row(self.k, True),
            mask=self.by_row(self.mask),
            group_sizes=[shared, *reversed(self.batch)],
            heads=heads // shared,
            queries=queries,
            keys=keys,
            depth=depth,
            lead=keys - queries + 1 if self.causal else keys,
            scale=self.scale,
        )


def by_position(rank: int) -> Shape:
    """Return the order of axes in which the heads of one position lie together, as a projection has them."""
    return (*range(rank - 3), rank - 2, rank - 3, rank - 1)


def _copy_bytes(x: Operands, least: int = _COPIED[0]) -> int:
    """Return the room for a gapless copy of a group's keys and values, or 0 if that would not help.

    Rows that lie far apart, as in a projection's result, crowd into few of the cache's sets.
    """
    if x.q.shape[-2] == 1 or all(is_surely(shared.strides[-2], shared.shape[-1]) for shared in (x.k, x.v)):
        return 0
    size = x.k.shape[-2] * (x.k.shape[-1] + x.v.shape[-1]) * x.k.dtype.itemsize
    return if_less(size, least, 0, if_less(_COPIED[1], size, 0, size))


def _attend(
    lowering: Lowering, x: Operands, y: View, undefined: Undefined, parts: int, part_step: int
) -> None:
    strips = x.groups * ceil_div(x.rows, x.strip_rows)
    strip_work = (smaller(x.rows, x.strip_rows) + _NARROWEST) * x.row_work
    tile_strips = larger(1, tile_size(strips * strip_work, _TILE_WORK) // strip_work)
    room = _copy_bytes(x)
    tile_strips = larger(tile_strips, if_less(0, room, smaller(_COPY_STRIPS, strips // (8 * CORES)), 1))
    arguments = Attend(
        scores=x.scores(),
        v=x.by_row(x.v, True),
        y=x.by_row(y),
        width=x.v.shape[-1],
        undefined=undefined,
        strips=strips,
        tile_strips=tile_strips,
        parts=parts,
        part_keys=ceil_div(x.k.shape[-2], 16 * parts) * 16,  # whole vectors of scores
        part_step=part_step,
        may_copy=room,
        panel_bytes=x.panel_bytes,
    )
    kernel, tiles = Kernel("attention.forward", "attend", y.dtype.name), ceil_div(strips, tile_strips) * parts
    lowering.step(kernel, arguments, [y], tiles=tiles, cost=x.cost, scratch=PANELS + 2 * x.panel_bytes + room)


def attend(lowering: Lowering, x: Operands, y: View, undefined: Undefined) -> None:
    """Emit the steps that fill `y`, which is gapless.

    One query gives threads few strips to share, so there the keys are cut into parts as well.
    """
    merge = Kernel("attention.forward", "merge", y.dtype.name)
    if y.shape[-2] != 1:
        lowering.spare_kernels.append(merge)
        return _attend(lowering, x, y, undefined, 1, 0)
    rows, width = math.prod(y.shape[:-1]), y.shape[-1]
    parts = larger(1, smaller(x.k.shape[-2] // _PART_KEYS, _TILES // x.groups))
    partial = lowering.empty((parts * rows * (width + 2),), y.dtype)
    first = partial.restride(y.shape, dense_strides((*y.shape[:-1], width + 2)))
    part_step = rows * (width + 2) * y.dtype.itemsize
    _attend(lowering, x, first, Undefined(if_empty=0.0, clears_nan=0), parts, part_step)
    sizes = {"parts": parts, "rows": rows, "tile_rows": _MERGED_ROWS, "width": width}
    lowering.step(
        merge,
        Merge(partial=partial, y=y, undefined=undefined, **sizes),
        [y],
        tiles=ceil_div(rows, _MERGED_ROWS),
        cost=rows * parts * (10 + 0.1 * width),
        scratch=8 * _TILES,
    )


def differentiate(
    lowering: Lowering, x: Operands, y: View, g: View, undefined: Undefined
) -> tuple[View, View, View]:
    """Emit the step that gives the gradients of q, k and v, each with the whole batch."""
    for_q = lowering.empty((*x.batch, *x.q.shape[-3:]), g.dtype, by_position(g.ndim))
    for_k, for_v = (
        lowering.empty(
            (*x.batch, *shared.shape[-3:-1], x.padded(shared.shape[-1])), g.dtype, by_position(g.ndim)
        )
        for shared in (x.k, x.v)
    )
    arguments = AttendBackward(
        scores=x.scores(),
        v=x.by_row(x.v, True),
        y=x.by_row(y),
        g=x.by_row(g),
        width=x.v.shape[-1],
        undefined=undefined,
        for_q=x.by_row(for_q),
        for_k=x.by_row(for_k, True),
        for_v=x.by_row(for_v, True),
        panel_bytes=x.panel_bytes,
        may_copy=(room := _copy_bytes(x, 0)),
    )
    lowering.step(
        Kernel("attention.backward", "differentiate", g.dtype.name),
        arguments,
        [for_q, for_k, for_v],
        tiles=x.groups,
        cost=3 * x.cost,
        scratch=PANELS + 5 * x.panel_bytes + room,
    )
    return for_q, for_k.narrow(g.ndim - 1, 0, x.k.shape[-1]), for_v.narrow(g.ndim - 1, 0, x.v.shape[-1])
