"""Reading and writing by index. Indices are only known at run time, so a kernel returns 1 for a bad one."""

from collections.abc import Callable

import numpy as np

from ..arguments.gather import Gather, Positions, Scatter
from ..dsl.memory import Memory
from ..dsl.record import Record
from ..dsl.simd import Vec
from ..dsl.trace import pointer_to, traced, words
from ..jit.target import Target
from .elementwise import Instructions, compute


def take(unit: Target, dtype: str, lanes: int) -> Callable[..., int]:
    """Return the kernel for `y[i, j, :] = x[i, indices[j], :]`."""
    elements = pointer_to(dtype)

    @traced
    def move(x: Memory, source: Vec, y: Memory, goal: Vec, left: Vec) -> None:
        y.store(goal, x.load(source, lanes, left), left)

    def kernel(args: Gather, tile: int, scratch: int) -> int:
        x, y, size, inner = elements(args.x), elements(args.y), args.size, args.inner
        first = tile * args.tile_rows
        outer, j = divmod(first, args.count)
        for row in range(first, min(first + args.tile_rows, args.rows)):
            index = words(args.indices)[j]
            if index < args.lowest or index >= size:
                return 1
            source = (outer * size + index + (size if index < 0 else 0)) * inner
            if inner == 1:
                y[row] = x[source]
            else:
                for i in range(0, inner, lanes):
                    move(x, source + i, y, row * inner + i, inner - i)
            j += 1
            if j == args.count:
                outer, j = outer + 1, 0
        return 0

    return kernel


def take_along(unit: Target, dtype: str) -> Callable[..., int]:
    """Return the kernel for `y[i, j, k] = x[i, indices[i, j, k], k]`."""
    elements = pointer_to(dtype)

    def kernel(args: Gather, tile: int, scratch: int) -> int:
        x, y, size, inner = elements(args.x), elements(args.y), args.size, args.inner
        for row in range(tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.rows)):
            base = row // args.count * size
            for k in range(inner):
                index = words(args.indices)[row * inner + k]
                if index < args.lowest or index >= size:
                    return 1
                y[row * inner + k] = x[(base + index + (size if index < 0 else 0)) * inner + k]
        return 0

    return kernel


def positions(unit: Target) -> Callable[..., int]:
    """Return the kernel that checks tuples of indices, and makes one index of each."""

    def kernel(args: Positions, tile: int, scratch: int) -> int:
        width = len(args.sizes)
        for row in range(tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.rows)):
            position = row // args.batch_rows
            for axis in range(width):
                index, size = words(args.indices)[row * width + axis], args.sizes[axis]
                if index < -size or index >= size:
                    return 1
                position = position * size + index + (size if index < 0 else 0)
            words(args.y)[row] = position
        return 0

    return kernel


def scatter(unit: Target, dtype: str, instructions: Instructions) -> Callable[..., int]:
    """Return the kernel for `y[i, index, k] = f(y[i, index, k], updates[i, j, k])`, for each j in order.

    The instructions compute f. With none, an update replaces. A tile owns its i and k, so none meets another.
    """
    lanes = unit.width // max(np.dtype(dtype).itemsize, 4)

    def combine(args: Record, goal: Vec, source: Vec, width: int, left: Vec | None) -> None:
        y = Memory(args.y, dtype)
        values = [y.load(goal, width, left), Memory(args.updates, dtype).load(source, width, left)]
        compute(values, instructions)
        y.store(goal, values[-1], left)

    @traced
    def one(args: Record, goal: Vec, source: Vec) -> None:
        combine(args, goal, source, 1, None)

    @traced
    def several(args: Record, goal: Vec, source: Vec, left: Vec) -> None:
        combine(args, goal, source, lanes, left)

    def kernel(args: Scatter, tile: int, scratch: int) -> int:
        size, inner = args.size, args.inner
        down, across = divmod(tile, (inner + args.tile_inner - 1) // args.tile_inner)
        first, end = across * args.tile_inner, min((across + 1) * args.tile_inner, inner)
        stride = 1 if args.is_by_element else end - first  # elements that share an index
        for i in range(down * args.tile_outer, min((down + 1) * args.tile_outer, args.outer)):
            for j in range(args.count):
                source, k = (i * args.count + j) * inner, first
                while k < end:
                    index = words(args.indices)[source + k if args.is_by_element else j]
                    if index < -size or index >= size:
                        return 1
                    goal = (i * size + index + (size if index < 0 else 0)) * inner
                    if stride == 1:
                        one(args, goal + k, source + k)
                    else:
                        for start in range(first, end, lanes):
                            several(args, goal + start, source + start, end - start)
                    k += stride
        return 0

    return kernel
