"""Workers that the reductions' driver leads along one axis in order: cumsum and topk."""

import math
from typing import Any

import numpy as np

from ..dsl.blocks import Vecs, loop, vector_lanes, when
from ..dsl.memory import Memory
from ..dsl.simd import Vec, call, constant, first_lanes, shuffle, where
from ..dsl.trace import helper, traced, unpacker, words
from ..jit.target import Target
from .reduce import COLUMNS, ROWS, Job, read_job

_FEW = 128  # up to this k, inserting each candidate in its place beats sorting them in batches
_HIGHEST = 2**63 - 1


def cumsum(unit: Target, dtype_name: str) -> Any:
    """Return the worker whose state is the total so far. Its option is the result's address."""
    dtype = np.dtype(dtype_name)
    wide = np.dtype("float64") if dtype.kind == "f" else dtype
    lanes, nothing = unit.width // 8, -0.0 if dtype.kind == "f" else 0

    def prefix_sums(x: Vec) -> Vec:
        for shift in (1 << power for power in range(lanes.bit_length() - 1)):
            x = x + shuffle(constant(nothing, wide, lanes), x, range(lanes - shift, 2 * lanes - shift))
        return x

    @traced
    def work(args: Memory, task: Vec) -> None:
        job = read_job(args)
        totals, result = Memory(job.states, wide), Memory(job.options, "int64")[0]

        def rows(number: Vec, step: Vec) -> tuple[Memory, Memory]:
            goal = result + (job.place + number * step) * dtype.itemsize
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

    def kernel(args: Any, task: int, scratch: int) -> int:
        work(args, task)
        return 0

    return kernel


def _key(x: Vec) -> Vec:
    """Return int64 in the order of the elements. NaNs are equal and last, and so are the two zeros equal."""
    if x.dtype.kind != "f":
        return x.view("int64") ^ (0 if x.dtype.kind == "i" else -(2**63))
    bits = where(x != x, math.nan, x + 0.0).view(f"i{x.dtype.itemsize}")
    return _flip_negatives(bits).astype("int64")


def _flip_negatives(bits: Vec) -> Vec:
    return where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


@traced
def _lowest_bit(mask: Vec) -> Vec:
    return mask.like(call("llvm.cttz.i64", mask.value.type, mask.value, constant(True, bool).value))


@helper
def _sort(entries: Any, spare: Any, count: int) -> None:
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
def _insert(entries: Any, filled: int, k: int, key: int, tag: int) -> int:
    """Put a pair behind those with keys as low, of which there may be k. Return how many count now."""
    place = filled
    while place > 0 and key < entries[2 * place - 2]:
        entries[2 * place], entries[2 * place + 1] = entries[2 * place - 2], entries[2 * place - 1]
        place -= 1
    entries[2 * place], entries[2 * place + 1] = key, tag
    return min(filled + 1, k)


def topk(unit: Target, dtype_name: str) -> Any:
    """Return the worker that keeps the k lowest keys of each row; a vector compare turns most elements away.

    The options are the addresses of the values and the indices, their stride, k, the length of a row, a mask
    that inverts the keys, and the capacity of the buffer. The state is the number of entries, the highest key
    that is still wanted, and two buffers of (key, tag). A tag is twice the index, plus 1 for a negative zero.
    """
    dtype = np.dtype(dtype_name)
    lanes, floats = vector_lanes(unit, dtype), dtype.kind == "f"
    unpack_job, unpack_options = unpacker(len(Job._fields)), unpacker(7)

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
    def put(values: Vec, indices: Vec, place: Vec, key: Vec, tag: Vec) -> None:
        if floats:
            value = _flip_negatives(key.astype(f"i{dtype.itemsize}")).view(dtype)
            value = where((tag & 1) != 0, -value, value)
        else:
            value = _key(key.view(dtype)).view(dtype)
        Memory(values, dtype)[place] = value
        Memory(indices, "int64")[place] = tag >> 1

    def kernel(args: Any, task: int, scratch: int) -> int:
        data, row_step, size, count, states, _, seen, place, _, result_step, options = unpack_job(args)
        values, indices, stride, k, length, invert, capacity = unpack_options(words(options))
        state, entries, spare = words(states), words(states + 16), words(states + 32 + 16 * capacity)
        for number in range(count):
            row = data + number * row_step
            filled, bound = (state[0], state[1]) if seen else (0, _HIGHEST)
            for start in range(0, size, lanes):
                mask = candidates(row, start, size - start, invert, bound)
                while mask:
                    key, tag = entry(row, start + _lowest_bit(mask), seen, invert)
                    mask &= mask - 1
                    if k <= _FEW:
                        filled = _insert(entries, filled, k, key, tag)
                        settled = filled == k
                    else:
                        entries[2 * filled], entries[2 * filled + 1] = key, tag
                        filled += 1
                        settled = filled == capacity
                        if settled:
                            _sort(entries, spare, filled)
                            filled = k
                    if settled:
                        bound = max(entries[2 * k - 2], -_HIGHEST) - 1
            state[0], state[1] = filled, bound
            if seen + size == length:
                if k > _FEW and (filled > k or bound == _HIGHEST):
                    _sort(entries, spare, filled)
                for i in range(k):
                    where_to = place + number * result_step + i * stride
                    put(values, indices, where_to, entries[2 * i] ^ invert, entries[2 * i + 1])
        return 0

    return kernel
