"""The register tile: the innermost loop of every matrix product."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...arguments.products import Strips
from ...dsl.blocks import loop
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.simd import Vec, add_outer_product
from ...dsl.trace import helper, traced
from ...jit.target import Target
from ..epilogue import store_finished

Sums = Sequence[Sequence[Vec]]  # the tile's accumulators, by row and by vector
Place = tuple[Any, Any]  # the address of some rows, and the bytes between them
_BUSY = 8  # sums that keep two multiply-add units busy


@traced
def _below(place: Place, rows: int) -> Place:
    return place[0] + rows * place[1], place[1]


def _fixed_height(unit: Target, dtype: np.dtype, height: int, vectors: int) -> Callable[..., int]:
    """Return the loop over the whole tiles from `row` to `end`. It returns how far it has prefetched.

    Little may lie between two tiles, or the multiply-add units idle.
    """
    lanes, row_bytes = unit.lanes(dtype), vectors * unit.width
    starts = range(0, vectors * lanes, lanes)

    def rows_of(place: Place, count: int = height) -> Iterator[Memory]:
        address, step = place
        for _ in range(count):
            yield Memory(address, dtype)
            address += step

    def load(place: Place, count: int = height) -> Sums:
        return [[row.load(start, lanes) for start in starts] for row in rows_of(place, count)]

    from_rows, from_bias = traced(load), traced(lambda place: [*load(place, 1)] * height)

    @traced
    def add(sums: Sums, place: Place) -> Sums:
        return [list(map(Vec.__add__, row, more)) for row, more in zip(sums, load(place), strict=True)]

    def fetch_rows(place: Place, to_write: bool) -> None:
        for row, line in itertools.product(rows_of(place), range(0, row_bytes, 64)):
            row.prefetch(line // dtype.itemsize, to_write=to_write)

    fetch_tile, claim_tile = (traced(functools.partial(fetch_rows, to_write=flag)) for flag in (False, True))

    @traced
    def sources(table: Vec) -> list[Memory]:
        return [Memory(Memory(table, "int64")[r], dtype) for r in range(height)]

    @traced
    def update(sums: Sums, left: Sequence[Memory], k: Vec, right: Vec, ahead: Vec) -> Sums:
        for line in range(0, min(128, row_bytes // 2), 64):
            Memory(ahead, "uint8").prefetch(line, locality=2)
        weights = [Memory(right, dtype).load(start, lanes) for start in starts]
        return add_outer_product(sums, (row[k] for row in left), weights, unit.registers)

    @traced
    def store(sums: Sums, place: Place, bounds: Record) -> None:
        goals = [row.skip(start) for row in rows_of(place) for start in starts]
        store_finished([*itertools.chain(*sums)], bounds, lambda number, x: goals[number].store(0, x))

    @helper
    def tiles(
        args: Strips, row: int, end: int, ahead: Place, start: Place, residual: Place, out: Place
    ) -> int:
        chunk, (fetched, fetch_step) = args.chunk, ahead
        while row < end:
            weights, sums = chunk.weights, from_rows(start) if start[1] else from_bias(start)
            if args.residual.address:
                fetch_tile(residual)
            claim_tile(out)
            table, taps = chunk.table + 8 * row, chunk.taps
            while True:
                pointers, k = sources(table), chunk.first
                while True:
                    sums = update(sums, pointers, k * chunk.run_step, weights, fetched)
                    weights, fetched, k = weights + chunk.weight_step, fetched + fetch_step, k + 1
                    if k == chunk.last:
                        break
                table, taps = table + 8 * chunk.pitch, taps - 1
                if not taps:
                    break
            if args.residual.address:
                sums, residual = add(sums, residual), _below(residual, height)
            store(sums, out, args.bounds)
            row, start, out = row + height, _below(start, height), _below(out, height)
        return fetched

    return tiles


def strips(unit: Target, dtype_name: str, height: int, vectors: int) -> Callable[..., int]:
    """Return the kernel that adds one chunk of the inner dimension to a panel, `height` rows at a time.

    The left operand's rows are found through a table of pointers, `[tap, row]`. Every strip reads the same
    weights. Meanwhile the next chunk, which follows them in memory, is prefetched a little at each step.
    A tile that an edge of the result cuts works on a copy. Other kernels call this one, so it is compiled
    once for them all. They must not ask for an empty chunk.
    """
    dtype = np.dtype(dtype_name)
    middle, least = (4, 2) if height > 4 else (height // 2, 1)
    tall, medium, short = (_fixed_height(unit, dtype, n, vectors) for n in (height, middle, least))
    row_bytes = vectors * unit.width
    # A tile with few sums waits for each one, so two medium tiles are quicker than a tall and a short one.
    paired = 2 * middle if vectors * least < _BUSY <= vectors * middle else 0

    lanes, room = unit.lanes(dtype), traced(lambda: Memory.stack_bytes(2 * height * row_bytes))
    share = traced(lambda rows: (row_bytes * height // rows.astype("int32")).astype("int64"))

    def copy(source: Place, goal: Place, rows: Vec, columns: Vec, fills: bool) -> None:
        def copy_row(row: Vec) -> None:
            x, y = (Memory(address + row * step, dtype) for address, step in (source, goal))
            loop(
                columns,
                lanes,
                lambda at: y.store(at, x.load(at, lanes, columns - at), None if fills else columns - at),
            )

        loop(rows, 1, copy_row)

    copy_in, copy_out = (traced(functools.partial(copy, fills=fills)) for fills in (True, False))

    def kernel(args: Strips, tile: int, scratch: int) -> int:
        chunk, rows, columns = args.chunk, args.out.rows, args.out.columns
        ahead, ahead_step, row, spare = args.ahead, args.ahead_step, 0, room()
        if not ahead_step:
            ahead = chunk.weights + chunk.taps * (chunk.last - chunk.first) * chunk.weight_step
            ahead_step = min(128, share(chunk.pitch) + 1)
        while row < rows:
            left = rows - row
            count = (
                height if left > middle and not height < left <= paired else middle if left > least else least
            )
            start = _below((args.start.address, args.start.step), row)
            residual = _below((args.residual.address, args.residual.step), row)
            goal = out = _below((args.out.address, args.out.step), row)
            is_cut, end = (count > left) | (columns < vectors * lanes), row + count
            if is_cut:
                out = spare, row_bytes
                copy_in(start, out, min(count, left), columns)
                start = out
                if args.residual.address:
                    copy_in(residual, _below(out, height), min(count, left), columns)
                    residual = _below(out, height)
            elif count == height:
                end = row + left // height * height
                end -= height if 0 < rows - end <= paired - height else 0
            if count == height:
                ahead = tall(args, row, end, (ahead, ahead_step), start, residual, out)
            elif count == middle:
                ahead = medium(args, row, row + 1, (ahead, ahead_step), start, residual, out)
            else:
                ahead = short(args, row, row + 1, (ahead, ahead_step), start, residual, out)
            if is_cut:
                copy_out(out, goal, min(count, left), columns)
            row = end
        return 0

    return kernel
