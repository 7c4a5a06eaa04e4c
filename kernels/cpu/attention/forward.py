"""Attention by blocks of keys, which never holds more scores than one block has."""

from collections.abc import Callable

import numpy as np

from ...arguments.attention import (
    BLOCK,
    ENDS,
    FACTORS,
    PANELS,
    PEAKS,
    Q_ROWS,
    SCORES,
    TOTALS,
    Y_ROWS,
    Attend,
    Merge,
)
from ...dsl.blocks import Vecs, loop
from ...dsl.math import at_least
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.reducers import exp_below_zero
from ...dsl.simd import Vec, constant, fma, smaller
from ...dsl.trace import helper, pointer_to, traced, traced_kernel, words
from ...jit.target import Target
from .panels import Placed, row_copier, scaled, storer
from .rows import by_rows
from .softmax import lowest, normaliser
from .strips import StripScores, find_strip, list_rows, start_of, starter

_SHARERS = 3  # the fewest strips that repay a copy of their keys and values


def _by_lanes(dtype: np.dtype, unit: Target) -> Callable[..., None]:
    """Return `attend(args, k, v, start, stop, scratch)`, for a strip whose tables are filled."""
    rows, line, item = 2 * unit.lanes(dtype), 2 * unit.width, dtype.itemsize
    steps, store = StripScores(dtype, unit), storer(dtype, unit)
    load, score, weigh, multiply = steps.load, steps.score, steps.weigh, steps.multiply

    @traced
    def normalise(undefined: Record, scratch: Vec) -> None:
        totals = Memory(scratch + TOTALS, dtype).load(0, rows)
        Memory(scratch + FACTORS, dtype).store(0, normaliser(totals, undefined))

    @helper
    def attend(args: Attend, k: Placed, v: Placed, start: int, stop: int, scratch: int) -> None:
        scores, queries, sums = args.scores, scratch + PANELS, scratch + PANELS + args.panel_bytes
        load(scratch + Q_ROWS, 0, scores.depth, scores.scale, queries)
        factors = 0  # until there are sums
        for first in range(start, stop, BLOCK):
            count = score(scores, queries, k, first, min(BLOCK, stop - first), scratch)
            if count:
                weigh(count, scratch)
                values = v[0] + first * v[1], item, v[1]
                multiply(values, (scratch + SCORES, line), (sums, line), args.width, count, factors)
                factors = scratch + FACTORS
        normalise(args.undefined, scratch)
        store(sums, scratch + FACTORS, args.width, scratch + Y_ROWS)

    return attend


def attend(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel of attention. A strip's method follows from its number of rows alone."""
    dtype = np.dtype(dtype_name)
    full, numbers = 2 * unit.lanes(dtype), pointer_to(dtype)
    few = min(full // 2, 8) - 1  # the most rows that go one by one
    start_strip, copy_rows, item = starter(dtype, unit), row_copier(dtype, unit), dtype.itemsize
    attend_by_lanes, attend_by_rows = _by_lanes(dtype, unit), by_rows(dtype, unit)

    def kernel(args: Attend, tile: int, scratch: int) -> int:
        scores, sizes = args.scores, args.scores.group_sizes
        task, part = divmod(tile, args.parts)
        group_rows, start = scores.heads * scores.queries, part * args.part_keys
        group_strips = (group_rows + full - 1) // full
        begin, end = task * args.tile_strips, min((task + 1) * args.tile_strips, args.strips)
        k = v = 0, 0
        for number in range(begin, end):
            group, place = divmod(number, group_strips)
            top = (group_strips - 1 - place) * full  # later queries may see more keys, so they start first
            rows = min(full, group_rows - top)
            listed = rows if rows <= few else full
            find_strip(scores, group, top, listed, scratch)
            y = start_of(args.y, sizes, group) + part * args.part_step
            list_rows(args.y, scores, y, top, listed, scratch + Y_ROWS)
            stop = min(start + args.part_keys, words(scratch + ENDS)[rows - 1])
            if number == begin or place == 0:
                k = start_of(scores.k, sizes, group), scores.k.step
                v = start_of(args.v, sizes, group), args.v.step
                if args.may_copy and min(end - number, group_strips - place) >= _SHARERS:
                    room = scratch + PANELS + 2 * args.panel_bytes
                    k = copy_rows(k, stop, scores.depth, room)
                    v = copy_rows(v, stop, args.width, room + scores.keys * scores.depth * item)
            start_strip(scratch)
            if rows <= few:
                attend_by_rows(args, k, v, rows, start, stop, scratch)
            else:
                attend_by_lanes(args, k, v, start, stop, scratch)
            for row in range(rows if args.part_step else 0):
                result = numbers(words(scratch + Y_ROWS)[row])
                result[args.width] = numbers(scratch + PEAKS)[row]
                result[args.width + 1] = numbers(scratch + TOTALS)[row]
        return 0

    return kernel


def merge(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel that averages the parts' results by their weights, in a fixed order."""
    dtype = np.dtype(dtype_name)
    lanes = unit.lanes(dtype)

    def one_row(args: Record, row: Vec, weights: Memory) -> None:
        width, y = args.width, Memory(args.y, dtype).skip(row * args.width)

        def part(number: Vec) -> Memory:
            return Memory(args.partial, dtype).skip((number * args.rows + row) * (width + 2))

        def weigh(number: Vec, total: Vec) -> Vecs:
            weights[number] = part(number)[width + 1] * exp_below_zero(part(number)[width] - peak)
            return [total + weights[number]]

        def columns(at: Vec) -> None:
            def add(number: Vec, total: Vec) -> Vecs:
                return [fma(part(number).load(at, lanes, width - at), weights[number], total)]

            (sums,) = loop(args.parts, 1, add, [constant(0, dtype, lanes)])
            y.store(at, scaled(sums, factor), width - at)

        (peak,) = loop(
            args.parts, 1, lambda n, peak: [at_least(peak, part(n)[width])], [constant(lowest(dtype), dtype)]
        )
        (total,) = loop(args.parts, 1, weigh, [constant(0, dtype)])
        factor = normaliser(total, args.undefined).splat(lanes)
        loop(width, lanes, columns)

    def work(args: Record, tile: Vec, scratch: Vec) -> None:
        top = tile * args.tile_rows
        loop(
            smaller(args.rows - top, args.tile_rows),
            1,
            lambda r: one_row(args, top + r, Memory(scratch, dtype)),
        )

    return traced_kernel(Merge, work)
