"""The gradients of attention by blocks of keys.

A strip goes through the keys twice: first for its peaks and totals, then for the weights and the gradients.
If they are one block, its weights are still there from the first time.
One thread takes all the strips of a group, so the gradients of its keys and values are summed in one order.
"""

from collections.abc import Callable

import numpy as np

from ...arguments import attention as at
from ...arguments.attention import AttendBackward
from ...dsl.blocks import Vecs, loop
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.reducers import exp_below_zero
from ...dsl.simd import Vec, branch, constant, fma, where
from ...dsl.trace import helper, traced, words
from ...jit.target import Target
from .panels import row_copier, scaled, storer
from .softmax import normaliser
from .strips import StripScores, find_strip, list_rows, start_of, starter


def differentiate(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel that gives the gradients of q, k and v."""
    dtype = np.dtype(dtype_name)
    full, line, item = 2 * unit.lanes(dtype), 2 * unit.width, dtype.itemsize
    steps, store, start_strip = StripScores(dtype, unit), storer(dtype, unit), starter(dtype, unit)
    copy = row_copier(dtype, unit)
    load, score, weigh, multiply = steps.load, steps.score, steps.weigh, steps.multiply

    @traced
    def fill(address: Vec, count: Vec, number: Vec) -> None:
        loop(count, full, lambda i: Memory(address, dtype).store(i, number.splat(full)))

    @traced
    def copy_rows(table: Vec, rows: Vec, length: Vec, goal: Vec) -> None:
        """Lay rows end to end, each padded with zeros to whole lines."""

        def copy(row: Vec) -> None:
            source = Memory(Memory(table, "int64")[row], dtype)
            padded = Memory(goal, dtype).skip(row * (length + full - 1 & -full))
            loop(length, full, lambda i: padded.store(i, source.load(i, full, length - i)))

        loop(rows, 1, copy)

    @traced
    def find_means(g: Vec, y: Vec, width: Vec, scratch: Vec) -> None:
        """The product of g and y is the weighted mean of the weights' gradients."""

        def add(i: Vec, total: Vec) -> Vecs:
            return [fma(Memory(g, dtype).load(i, full), Memory(y, dtype).load(i, full), total)]

        Memory(scratch + at.MEANS, dtype).store(0, *loop(width * full, full, add, [constant(0, dtype, full)]))

    @traced
    def through_softmax(args: Record, count: Vec, is_weighed: Vec, scratch: Vec) -> None:
        """Turn the scores into weights, and the weights' gradients into those of the plain products."""
        scores, gradients = Memory(scratch + at.SCORES, dtype), Memory(scratch + at.BIASES, dtype)
        peak, total, mean = (
            Memory(scratch + i, dtype).load(0, full) for i in (at.PEAKS, at.TOTALS, at.MEANS)
        )
        factor, scale = normaliser(total, args.undefined), args.scores.scale.astype(dtype)

        def one_key(i: Vec) -> None:
            held = scores.load(i, full)
            share = branch(is_weighed, lambda: held, lambda: exp_below_zero(held - peak))
            scores.store(i, weight := scaled(share, factor))
            gradients.store(i, where(weight == 0, 0, weight * scale * (gradients.load(i, full) - mean)))

        loop(count * full, full, one_key)

    @helper
    def add_to_keys(
        panel: int, copied: int, length: int, goal: tuple[int, int], count: int, rows: int, ones: int
    ) -> None:
        """Add to `count` rows of a gradient the product of a panel with copied rows of `length` bytes."""
        for i in range(0, length, line):
            multiply((panel, line, item), (copied + i, length), (goal[0] + i, goal[1]), count, rows, ones)

    def kernel(args: AttendBackward, tile: int, scratch: int) -> int:
        scores, sizes, width, size = args.scores, args.scores.group_sizes, args.width, args.panel_bytes
        depth, k_step, v_step, ones = scores.depth, scores.k.step, args.v.step, scratch + at.ONES
        k, v = start_of(scores.k, sizes, tile), start_of(args.v, sizes, tile)
        k_bytes, v_bytes = (depth * item + line - 1) & -line, (width * item + line - 1) & -line
        for_k, for_v = start_of(args.for_k, sizes, tile), start_of(args.for_v, sizes, tile)
        for_k_step, for_v_step = args.for_k.step, args.for_v.step
        weights, gradients, queries = scratch + at.SCORES, scratch + at.BIASES, scratch + at.PANELS
        g, sums, q_rows, g_rows = queries + size, queries + 2 * size, queries + 3 * size, queries + 4 * size
        if args.may_copy:
            k, k_step = copy((k, k_step), scores.keys, depth, queries + 5 * size)
            v, v_step = copy((v, v_step), scores.keys, width, k + scores.keys * k_step)
        for key in range(scores.keys):
            fill(for_k + key * for_k_step, k_bytes // item, 0.0)
            fill(for_v + key * for_v_step, v_bytes // item, 0.0)
        fill(ones, full, 1.0)
        for top in range(0, scores.heads * scores.queries, full):
            rows = min(full, scores.heads * scores.queries - top)
            find_strip(scores, tile, top, full, scratch)
            for x, table in ((args.y, at.Y_ROWS), (args.g, at.G_ROWS), (args.for_q, at.FOR_Q_ROWS)):
                list_rows(x, scores, start_of(x, sizes, tile), top, full, scratch + table)
            load(scratch + at.Q_ROWS, 0, depth, scores.scale, queries)
            load(scratch + at.G_ROWS, 0, width, 1.0, g)
            load(scratch + at.Y_ROWS, 0, width, 1.0, sums)
            find_means(g, sums, width, scratch)
            copy_rows(scratch + at.Q_ROWS, rows, depth, q_rows)
            copy_rows(scratch + at.G_ROWS, rows, width, g_rows)
            fill(sums, depth * full, 0.0)
            start_strip(scratch)
            stop, count = words(scratch + at.ENDS)[rows - 1], 0
            for first in range(0, stop, at.BLOCK):
                count = score(scores, queries, (k, k_step), first, min(at.BLOCK, stop - first), scratch)
                weigh(count, scratch)
            for first in range(0, stop, at.BLOCK):
                if stop > at.BLOCK:
                    count = score(scores, queries, (k, k_step), first, min(at.BLOCK, stop - first), scratch)
                multiply((v + first * v_step, v_step, item), (g, line), (gradients, line), count, width, 0)
                through_softmax(args, count, stop <= at.BLOCK, scratch)
                multiply(
                    (k + first * k_step, item, k_step), (gradients, line), (sums, line), depth, count, ones
                )
                add_to_keys(
                    gradients, q_rows, k_bytes, (for_k + first * for_k_step, for_k_step), count, rows, ones
                )
                add_to_keys(
                    weights, g_rows, v_bytes, (for_v + first * for_v_step, for_v_step), count, rows, ones
                )
            store(sums, ones, depth, scratch + at.FOR_Q_ROWS)
        return 0

    return kernel
