"""A matrix times a vector. Memory limits the speed, and delivers most to several long streams at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from ...arguments.products import Dots, Panelled, Pieces, ScaledRows
from ...dsl.blocks import loop
from ...dsl.memory import Memory, repeat
from ...dsl.record import Record, private_copy
from ...dsl.simd import Vec, branch, constant, first_lanes, fma, smaller, where
from ...dsl.trace import traced, traced_kernel
from ...jit.target import Target
from ..epilogue import activate, clipper

_ROWS = 4  # read side by side, each from its own part of a tile
_SCALED = 8  # rows that are added in one pass over the sums


def dots(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel for `y[i] = weights[i] . x + bias[i] + residual[i]`, then the epilogue."""
    dtype = np.dtype(dtype_name)
    item, lanes = dtype.itemsize, 2 * unit.lanes(dtype)

    @traced
    def begin(matrix: Vec, step: Vec, row: Vec, apart: Vec, end: Vec) -> tuple[list[Memory], list[Vec]]:
        rows = [Memory(matrix + step * smaller(row + apart * r, end - 1), dtype) for r in range(_ROWS)]
        return rows, [constant(0, dtype, lanes)] * _ROWS

    @traced
    def update(sums: Sequence[Vec], rows: Sequence[Memory], vector: Vec, k: Vec) -> list[Vec]:
        x = Memory(vector, dtype).load(k, lanes)
        return [fma(row.load(k, lanes), x, total) for row, total in zip(rows, sums, strict=True)]

    @traced
    def finish(sums: Sequence[Vec], rows: Sequence[Memory], vector: Vec, k: Vec, left: Vec) -> list[Vec]:
        mask = first_lanes(left, lanes)
        x = Memory(vector, dtype).load_where(k, mask)
        return [fma(row.load_where(k, mask), x, total) for row, total in zip(rows, sums, strict=True)]

    @traced
    def totals(sums: Sequence[Vec]) -> list[Vec]:
        return [total.fold(Vec.__add__) for total in sums]

    @traced
    def add(total: Vec, addend: Vec, index: Vec) -> Vec:
        return total + Memory(addend, dtype)[index]

    @traced
    def store(total: Vec, args: Record, index: Vec) -> None:
        Memory(args.y, dtype)[index] = clipper(args.bounds, dtype)(total)

    def kernel(args: Dots, tile: int, scratch: int) -> int:
        first, end = tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.rows)
        apart, whole = (end - first + _ROWS - 1) // _ROWS, args.depth - args.depth % lanes
        for row in range(first, first + apart):
            rows, sums = begin(args.weights, args.weight_step, row, apart, end)
            for k in range(0, whole, lanes):
                sums = update(sums, rows, args.x, k)
            if whole < args.depth:
                sums = finish(sums, rows, args.x, whole, args.depth - whole)
            for stream, total in enumerate(totals(sums)):
                index = row + stream * apart
                if index < end:
                    total = add(total, args.bias, index) if args.bias else total
                    total = add(total, args.residual, index) if args.residual else total
                    store(total, args, index)
        if args.activation:
            activate(args.activation, args.y + first * item, 0, 1, end - first)
        return 0

    return kernel


def pieces(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel for the pieces of one long dot product."""
    dtype = np.dtype(dtype_name)
    lanes = 2 * unit.lanes(dtype)

    def work(args: Record, tile: Vec, scratch: Vec) -> None:
        start = tile * args.length
        a, b = (Memory(address, dtype).skip(start) for address in (args.first, args.second))
        count = smaller(args.size - start, args.length)
        half = count // (2 * lanes) * lanes

        def add_halves(at: Vec, *totals: Vec) -> list[Vec]:
            pairs = zip((at, at + half), totals, strict=True)
            return [fma(a.load(i, lanes), b.load(i, lanes), total) for i, total in pairs]

        def add_rest(at: Vec, total: Vec) -> list[Vec]:
            at += 2 * half
            return [fma(a.load(at, lanes, count - at), b.load(at, lanes, count - at), total)]

        first, second = loop(half, lanes, add_halves, [constant(0, dtype, lanes)] * 2)
        (sums,) = loop(count - 2 * half, lanes, add_rest, [first + second])
        Memory(args.y, dtype)[tile] = sums.fold(Vec.__add__)

    return traced_kernel(Pieces, work)


def scaled_rows(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel for `y = x @ weights + bias + residual`, then the epilogue, for unpacked weights.

    The sums stay in `y`, and each takes its terms in order, so tiles of columns change no bit. If `x` has
    several rows, they take turns with a few rows of the weights while those are in the cache.
    """
    dtype = np.dtype(dtype_name)
    item, lanes = dtype.itemsize, 2 * unit.lanes(dtype)

    @traced
    def clear(args: Record, at: Vec, left: Vec) -> None:
        Memory(args.y, dtype).store(at, constant(0, dtype, lanes), left)

    @traced
    def add(args: Record, addend: Vec, at: Vec, left: Vec) -> None:
        y = Memory(args.y, dtype)
        y.store(at, y.load(at, lanes, left) + Memory(addend, dtype).load(at, lanes, left), left)

    def adder(count: int, fetches: bool = False) -> Callable[..., None]:
        """Return the function that adds `count` rows, from number `k` on, to a range of columns."""

        def add_rows(args: Record, k: Vec, first: Vec, end: Vec) -> None:
            y, whole = Memory(args.y, dtype), (end - first) // lanes
            rows = [Memory(args.weights + (k + r) * args.weight_step, dtype) for r in range(count)]
            factors = [Memory(args.x, dtype)[k + r].splat(lanes) for r in range(count)]

            def update(at: Vec, mask: Vec | None = None) -> None:
                total, *terms = (
                    each.load(at, lanes) if mask is None else each.load_where(at, mask) for each in (y, *rows)
                )
                for row in rows if fetches else []:
                    Memory(row.address + count * args.weight_step, dtype).prefetch(at, locality=2)
                for term, factor in zip(terms, factors, strict=True):
                    total = fma(term, factor, total)
                y.store_where(at, total, mask)

            repeat(whole, lambda i: update(first + i * lanes))
            rest = first + whole * lanes
            branch(rest == end, lambda: None, lambda: update(rest, first_lanes(end - rest, lanes)))

        return traced(add_rows)

    add_fetching, add_several, add_one = adder(_SCALED, fetches=True), adder(_SCALED), adder(1)

    @traced
    def clip(args: Record, at: Vec, left: Vec) -> None:
        y = Memory(args.y, dtype)
        y.store(at, clipper(args.bounds, dtype, lanes)(y.load(at, lanes, left)), left)

    @traced
    def for_row(args: Record, row: Vec) -> Record:
        own = private_copy(args)
        own.x, own.y = args.x + row * args.depth * item, args.y + row * args.columns * item
        own.residual = where(args.residual == 0, 0, args.residual + row * args.columns * item)
        return own

    def kernel(args: ScaledRows, tile: int, scratch: int) -> int:
        first, end = tile * args.tile_columns, min((tile + 1) * args.tile_columns, args.columns)
        for row in range(args.rows):
            own = for_row(args, row)
            for at in range(first, end, lanes):
                clear(own, at, end - at)
                if args.bias:
                    add(own, args.bias, at, end - at)
                if args.residual:
                    add(own, own.residual, at, end - at)
        whole = args.depth - args.depth % _SCALED
        for k in range(0, whole, _SCALED):
            if args.fetches:
                add_fetching(for_row(args, 0), k, first, end)
            for row in range(args.fetches, args.rows):
                add_several(for_row(args, row), k, first, end)
        for row in range(args.rows):
            own = for_row(args, row)
            for k in range(whole, args.depth):
                add_one(own, k, first, end)
            for at in range(first, end, lanes):
                clip(own, at, end - at)
            if args.activation:
                activate(args.activation, own.y + first * item, 0, 1, end - first)
        return 0

    return kernel


def panels(unit: Target, dtype_name: str, vectors: int, streams: int) -> Callable[..., int]:
    """Return the kernel for `y = x @ weights + bias + residual`, then the epilogue.

    It reads `streams` panels at a time. Past the last panel it takes that one again.
    """
    dtype = np.dtype(dtype_name)
    item, lanes = dtype.itemsize, unit.lanes(dtype)
    width = vectors * lanes

    def starts(panel: Vec, last: Vec) -> list[Vec]:
        """Return the first column of each vector of sums."""
        return [smaller(panel + s, last) * width + v * lanes for s in range(streams) for v in range(vectors)]

    @traced
    def begin(args: Record, panel: Vec, last: Vec) -> tuple[list[Memory], list[Vec]]:
        places = [args.weights + column * args.depth * item for column in starts(panel, last)[::vectors]]
        return [Memory(place, dtype) for place in places], [constant(0, dtype, lanes)] * (streams * vectors)

    @traced
    def add(sums: Sequence[Vec], addend: Vec, columns: Vec, panel: Vec, last: Vec) -> list[Vec]:
        pairs = zip(sums, starts(panel, last), strict=True)
        return [
            total + Memory(addend, dtype).load_where(at, first_lanes(columns - at, lanes))
            for total, at in pairs
        ]

    @traced
    def update(sums: Sequence[Vec], weights: Sequence[Memory], vector: Vec, k: Vec) -> list[Vec]:
        x = Memory(vector, dtype)[k].splat(lanes)
        loaded = [memory.load(k * width + v * lanes, lanes) for memory in weights for v in range(vectors)]
        return [fma(w, x, total) for w, total in zip(loaded, sums, strict=True)]

    @traced
    def store(sums: Sequence[Vec], args: Record, panel: Vec, last: Vec) -> None:
        clip = clipper(args.bounds, dtype, lanes)
        for total, at in zip(sums, starts(panel, last), strict=True):
            Memory(args.y, dtype).store_where(at, clip(total), first_lanes(args.columns - at, lanes))

    def kernel(args: Panelled, tile: int, scratch: int) -> int:
        first = tile * args.tile_panels
        end = min(first + args.tile_panels, (args.columns + width - 1) // width)
        for panel in range(first, end, streams):
            weights, sums = begin(args, panel, end - 1)
            if args.bias:
                sums = add(sums, args.bias, args.columns, panel, end - 1)
            if args.residual:
                sums = add(sums, args.residual, args.columns, panel, end - 1)
            for k in range(args.depth):
                sums = update(sums, weights, args.x, k)
            store(sums, args, panel, end - 1)
        if args.activation:
            count = min(end * width, args.columns) - first * width
            activate(args.activation, args.y + first * width * item, 0, 1, count)
        return 0

    return kernel
