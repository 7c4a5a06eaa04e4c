"""Walks along one axis. The reductions' driver gives cumsum and topk its blocks in order."""

import math
from collections.abc import Callable

import numpy as np

from ..arguments import Arguments
from ..arguments.reductions import COLUMNS, ROWS, Cumprod, CumsumOptions, Job, TopkOptions
from ..dsl.blocks import Vecs, loop, vector_lanes, when
from ..dsl.memory import Memory
from ..dsl.record import Record, private_copy
from ..dsl.simd import Vec, constant, first_lanes, shuffle, where
from ..dsl.trace import helper, lowest_bit, traced, traced_kernel
from ..jit.target import Target

_FEW = 128  # up to this k, inserting each candidate in its place beats sorting them in batches
_HIGHEST = 2**63 - 1


def cumsum(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the worker whose state is the total so far."""
    dtype = np.dtype(dtype_name)
    wide = np.dtype("float64") if dtype.kind == "f" else dtype
    lanes, nothing = unit.width // 8, -0.0 if dtype.kind == "f" else 0

    def prefix_sums(x: Vec) -> Vec:
        for shift in (1 << power for power in range(lanes.bit_length() - 1)):
            x = x + shuffle(constant(nothing, wide, lanes), x, range(lanes - shift, 2 * lanes - shift))
        return x

    def work(job: Record, task: Vec, scratch: Vec) -> None:
        totals, result = Memory(job.states, wide), Record(CumsumOptions, job.options).result

        def rows(number: Vec, step: Vec) -> tuple[Memory, Memory]:
            goal = result + (job.position + number * step) * dtype.itemsize
            return Memory(job.data + number * job.row_step, dtype), Memory(goal, dtype)

        def along(number: Vec) -> None:
            x, y = rows(number, job.result_step)

            def advance(start: Vec, before: Vec) -> Vecs:
                sums = prefix_sums(x.load(start, lanes, job.size - start).astype(wide))
                y.scatter(start, job.element_step, sums + before, job.size - start)
                return [before + sums[[lanes - 1] * lanes]]

            before = where(job.seen != 0, totals[number], nothing).splat(lanes)
            totals[number] = loop(job.size, lanes, advance, [before])[0][0]

        def across(number: Vec) -> None:
            x, y = rows(number, job.element_step)

            def advance(start: Vec) -> None:
                value = x.load(start, 2 * lanes, job.count - start).astype(wide)
                sums = where(job.seen + number != 0, totals.load(start, 2 * lanes) + value, value)
                totals.store(start, sums)
                y.scatter(start, job.result_step, sums, job.count - start)

            loop(job.count, 2 * lanes, advance)

        when(task == ROWS, lambda: loop(job.count, 1, along))
        when(task == COLUMNS, lambda: loop(job.size, 1, across))

    return traced_kernel(Job, work)


def cumprod(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel that multiplies strictly in order, so that it overflows and rounds as NumPy does."""
    dtype = np.dtype(dtype_name)
    lanes, wide = unit.width // max(dtype.itemsize, 4), "float32" if dtype == np.float16 else dtype

    @traced
    def start(args: Record, at: Vec, left: Vec) -> None:
        Memory(args.y, dtype).store(at, Memory(args.x, dtype).load(at, lanes, left), left)

    @traced
    def across(args: Record, at: Vec, left: Vec) -> None:
        x, y = Memory(args.x, dtype), Memory(args.y, dtype)
        y.store(
            at, y.load(at - args.inner, lanes, left).astype(wide) * x.load(at, lanes, left).astype(wide), left
        )

    @traced
    def along(args: Record, first: Vec) -> None:
        def advance(index: Vec, before: Vec) -> Vecs:
            product = (before * Memory(args.x, dtype).load(first + index, 1).astype(wide)).astype(dtype)
            Memory(args.y, dtype).store(first + index, product)
            return [product.astype(wide)]

        loop(args.size, 1, advance, [constant(1, wide, 1)])

    def kernel(args: Cumprod, tile: int, scratch: int) -> int:
        size, inner = args.size, args.inner
        down, part = divmod(tile, (inner + args.tile_inner - 1) // args.tile_inner)
        first, end = part * args.tile_inner, min((part + 1) * args.tile_inner, inner)
        for i in range(down * args.tile_outer, min((down + 1) * args.tile_outer, args.outer)):
            if inner == 1:
                along(args, i * size)
                continue
            for k in range(first, end, lanes):
                start(args, i * size * inner + k, end - k)
            for row in range(i * size + 1, (i + 1) * size):
                for k in range(first, end, lanes):
                    across(args, row * inner + k, end - k)
        return 0

    return kernel


def _key(x: Vec) -> Vec:
    """Return int64 keys that sort as the elements do. NaNs share the highest, and both zeros share one."""
    if x.dtype.kind != "f":
        return x.view("int64") ^ (0 if x.dtype.kind == "i" else -(2**63))
    bits = where(x != x, math.nan, x + 0.0).view(f"i{x.dtype.itemsize}")
    return _flip_negatives(bits).astype("int64")


def _flip_negatives(bits: Vec) -> Vec:
    return where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


@helper
def _sort(entries: list[int], spare: list[int], count: int) -> None:
    """Sort (key, tag) pairs by key, keeping equal keys in their order."""
    source, goal, run, moved = entries, spare, 1, False
    while run < count or moved:
        start = 0
        while start < count:
            middle, end = min(start + run, count), min(start + 2 * run, count)
            left, right = start, middle
            for place in range(start, end):
                # Reading one entry past a run's end is harmless: both buffers have room for it.
                from_right = (left >= middle) | ((right < end) & (source[2 * right] < source[2 * left]))
                chosen = left + from_right * (right - left)
                goal[2 * place], goal[2 * place + 1] = source[2 * chosen], source[2 * chosen + 1]
                left, right = left + 1 - from_right, right + from_right
            start = end
        source, goal, run, moved = goal, source, 2 * run, not moved


@helper
def _insert(entries: list[int], filled: int, k: int, key: int, tag: int) -> int:
    """Insert a pair into sorted entries, after any of equal key. Return their new number, at most `k`."""
    place = filled
    while place > 0 and key < entries[2 * place - 2]:
        entries[2 * place], entries[2 * place + 1] = entries[2 * place - 2], entries[2 * place - 1]
        place -= 1
    entries[2 * place], entries[2 * place + 1] = key, tag
    return min(filled + 1, k)


class _Selection(Arguments):
    """The start of topk's state. Two buffers of (key, tag) pairs follow: entries, and room to sort them."""

    filled: int  # entries so far
    bound: int  # the highest key that is still wanted


@traced
def _topk_state(job: Record) -> tuple[Record, Record, Memory, Memory]:
    options, entries = private_copy(Record(TopkOptions, job.options)), job.states + _Selection.nbytes()
    spare = entries + 16 * (options.capacity + 1)
    return options, Record(_Selection, job.states), Memory(entries, "int64"), Memory(spare, "int64")


def topk(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the worker that keeps the k lowest keys of each row. A vector compare rejects most elements.

    An entry's tag is twice its index, plus 1 for a negative zero, which its key does not tell from zero.
    """
    dtype = np.dtype(dtype_name)
    lanes, floats = vector_lanes(unit.width, dtype), dtype.kind == "f"

    @traced
    def candidates(row: Vec, start: Vec, left: Vec, invert: Vec, bound: Vec) -> Vec:
        keys = _key(Memory(row, dtype).load(start, lanes, left)) ^ invert
        return ((keys <= bound) & first_lanes(left, lanes)).bits()

    @traced
    def entry(row: Vec, index: Vec, seen: Vec, invert: Vec) -> tuple[Vec, Vec]:
        x = Memory(row, dtype).load(index, 1)
        negative_zero = ((x == 0) & (x.view(f"i{dtype.itemsize}") < 0)).astype("int64")
        return _key(x)[0] ^ invert, 2 * (seen + index) + negative_zero[0]

    @traced
    def put(options: Record, place: Vec, key: Vec, tag: Vec) -> None:
        if floats:
            value = _flip_negatives(key.astype(f"i{dtype.itemsize}")).view(dtype)
            value = where((tag & 1) != 0, -value, value)
        else:
            value = _key(key.view(dtype)).view(dtype)
        Memory(options.values, dtype)[place] = value
        Memory(options.indices, "int64")[place] = tag >> 1

    def kernel(args: Job, task: int, scratch: int) -> int:
        options, state, entries, spare = _topk_state(args)
        size, seen, k, invert = args.size, args.seen, options.k, options.invert
        for number in range(args.count):
            row = args.data + number * args.row_step
            filled, bound = (state.filled, state.bound) if seen else (0, _HIGHEST)
            for start in range(0, size, lanes):
                mask = candidates(row, start, size - start, invert, bound)
                while mask:
                    key, tag = entry(row, start + lowest_bit(mask), seen, invert)
                    mask &= mask - 1
                    if k <= _FEW:
                        filled = _insert(entries, filled, k, key, tag)
                        settled = filled == k
                    else:
                        entries[2 * filled], entries[2 * filled + 1] = key, tag
                        filled += 1
                        settled = filled == options.capacity
                        if settled:
                            _sort(entries, spare, filled)
                            filled = k
                    if settled:
                        bound = max(entries[2 * k - 2], -_HIGHEST) - 1
            state.filled, state.bound = filled, bound
            if seen + size == options.length:
                if k > _FEW and (filled > k or bound == _HIGHEST):
                    _sort(entries, spare, filled)
                for i in range(k):
                    place = args.position + number * args.result_step + i * options.stride
                    put(options, place, entries[2 * i] ^ invert, entries[2 * i + 1])
        return 0

    return kernel
