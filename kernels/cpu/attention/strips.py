"""Finding a strip's rows, and the scores of a whole strip against a block of keys.

Each row has a lane, so its softmax needs no sum across lanes. Lanes past the last row repeat that row.
"""

import math
from collections.abc import Callable

import numpy as np

from ...arguments.attention import (
    BIASES,
    ENDS,
    FACTORS,
    MASK_ROWS,
    PEAKS,
    Q_ROWS,
    SCORES,
    TOTALS,
    ByRow,
    Scores,
)
from ...dsl.blocks import Vecs, loop, when
from ...dsl.math import at_least
from ...dsl.memory import Memory
from ...dsl.reducers import exp_below_zero
from ...dsl.simd import Vec, constant, smaller, where
from ...dsl.trace import helper, subroutine, traced, words
from ...jit.target import Target
from .panels import Placed, loader, multiplier
from .softmax import biased, hiding_bias, lowest


@helper
def start_of(x: ByRow, sizes: list[int], group: int) -> int:
    """Return the address of a group's part of an operand."""
    address, last = x.address, len(sizes) - 1
    for axis in range(last):
        group, place = divmod(group, sizes[axis])
        address += place * x.group_steps[axis]
    return address + group * x.group_steps[last]


@subroutine
def list_rows(x: ByRow, scores: Scores, start: int, top: int, length: int, table: int) -> None:
    """Fill a table with the addresses of `length` rows from number `top` on, in the group at `start`."""
    heads, step, head_step, last = scores.heads, x.step, x.head_step, scores.heads * scores.queries - 1
    position, head = divmod(top, heads)
    for r in range(length):
        words(table)[r] = start + position * step + head * head_step
        if top + r < last:
            position, head = (position, head + 1) if head + 1 < heads else (position + 1, 0)


@helper
def find_strip(scores: Scores, group: int, top: int, length: int, scratch: int) -> None:
    """Fill the tables of the queries, the mask and the ends."""
    q, mask, sizes = scores.q, scores.mask, scores.group_sizes
    list_rows(q, scores, start_of(q, sizes, group), top, length, scratch + Q_ROWS)
    if mask.address:
        list_rows(mask, scores, start_of(mask, sizes, group), top, length, scratch + MASK_ROWS)
    position, head = divmod(top, scores.heads)
    for r in range(length):
        words(scratch + ENDS)[r] = min(scores.lead + min(position, scores.queries - 1), scores.keys)
        position, head = (position, head + 1) if head + 1 < scores.heads else (position + 1, 0)


def starter(dtype: np.dtype, unit: Target) -> Callable[..., None]:
    """Return `start(scratch)`, which gives a strip's rows their first peaks and totals."""
    rows = 2 * unit.lanes(dtype)

    @traced
    def start(scratch: Vec) -> None:
        Memory(scratch + PEAKS, dtype).store(0, constant(lowest(dtype), dtype, rows))
        Memory(scratch + TOTALS, dtype).store(0, constant(0, dtype, rows))

    return start


class StripScores:
    """The functions that turn a block of keys into the panel of scores, and that into weights.

    Attributes:
        load, multiply: Those of `panels.py`, for the caller to share.
        score: `score(scores, queries, k, first, count, scratch)` takes the panel of scaled queries and the
            group's keys. It leaves out the last keys of the block if no row sees them, and returns how many
            remain.
        weigh: `weigh(count, scratch)` replaces scores by weights, and updates the peaks and the totals. It
            leaves in FACTORS what earlier sums must be multiplied by.
    """

    def __init__(self, dtype: np.dtype, unit: Target) -> None:
        self.load, self.multiply = loader(dtype, unit), multiplier(dtype, unit)
        self.score = _scorer(dtype, unit, self.load, self.multiply)
        self.weigh = _weigher(dtype, unit)


def _scorer(
    dtype: np.dtype, unit: Target, load: Callable[..., None], multiply: Callable[..., None]
) -> Callable[..., int]:
    rows, line, item = 2 * unit.lanes(dtype), 2 * unit.width, dtype.itemsize

    @traced
    def repeat_mask(first: Vec, count: Vec, scratch: Vec) -> None:
        mask = Memory(Memory(scratch + MASK_ROWS, "int64")[0], dtype).skip(first)
        loop(count, 1, lambda key: Memory(scratch + BIASES, dtype).store(key * rows, mask[key].splat(rows)))

    @traced
    def hide_later_keys(first: Vec, count: Vec, has_mask: Vec, scratch: Vec) -> None:
        ends = Memory(scratch + ENDS, "int64").load(0, rows) - first
        seen, biases = at_least(smaller(ends, count), 0).astype(dtype), Memory(scratch + BIASES, dtype)

        def hide(key: Vec) -> None:
            bias = where(has_mask, biases.load(key * rows, rows), 0)
            biases.store(key * rows, where(seen > key, bias, -math.inf))

        loop(count, 1, hide)

    @traced
    def is_hidden(key: Vec, scratch: Vec) -> Vec:
        biases = Memory(scratch + BIASES, dtype)
        reached = at_least(Memory(scratch + PEAKS, dtype).load(0, rows), biases.load(0, rows))
        return (~(biases.load(key * rows, rows) <= hiding_bias(reached))).bits() == 0

    @traced
    def add_biases(count: Vec, scratch: Vec) -> None:
        scores, biases = Memory(scratch + SCORES, dtype), Memory(scratch + BIASES, dtype)
        loop(
            count * rows, rows, lambda i: scores.store(i, biased(scores.load(i, rows), biases.load(i, rows)))
        )

    @subroutine
    def score(scores: Scores, queries: int, k: Placed, first: int, count: int, scratch: int) -> int:
        mask, step = scores.mask, k[1]
        has_mask, is_cut = mask.address != 0, words(scratch + ENDS)[0] < first + count
        if has_mask and (mask.step or mask.head_step):
            load(scratch + MASK_ROWS, first, count, 1.0, scratch + BIASES)
        elif has_mask:
            repeat_mask(first, count, scratch)
        if is_cut:
            hide_later_keys(first, count, has_mask, scratch)
        while has_mask and count and is_hidden(count - 1, scratch):
            count -= 1
        multiply(
            (k[0] + first * step, step, item),
            (queries, line),
            (scratch + SCORES, line),
            count,
            scores.depth,
            0,
        )
        if has_mask or is_cut:
            add_biases(count, scratch)
        return count

    return score


def _weigher(dtype: np.dtype, unit: Target) -> Callable[..., None]:
    rows = 2 * unit.lanes(dtype)

    @traced
    def weigh(count: Vec, scratch: Vec) -> None:
        scores, peaks, totals = (Memory(scratch + at, dtype) for at in (SCORES, PEAKS, TOTALS))

        def highest(at: Vec, *peak: Vec) -> Vecs:
            return [at_least(old, scores.load(at + i * rows, rows)) for i, old in enumerate(peak)]

        def add_weight(at: Vec, total: Vec) -> Vecs:
            scores.store(at, weight := exp_below_zero(scores.load(at, rows) - peak))
            return [total + weight]

        before, paired = peaks.load(0, rows), (count & -2) * rows
        peak = at_least(*loop(paired, 2 * rows, highest, [before, before]))
        (peak,) = when((count & 1) != 0, lambda peak: highest(paired, peak), [peak])
        (total,) = loop(count * rows, rows, add_weight, [constant(0, dtype, rows)])
        factor = exp_below_zero(before - peak)
        peaks.store(0, peak)
        totals.store(0, totals.load(0, rows) * factor + total)
        Memory(scratch + FACTORS, dtype).store(0, factor)

    return weigh
