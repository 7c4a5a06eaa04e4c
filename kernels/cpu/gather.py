"""Reading elements by index. Indices are only known at run time, so a kernel returns 1 for a bad one."""

from collections.abc import Callable

from ..arguments.gather import Gather
from ..dsl.memory import Memory
from ..dsl.simd import Vec
from ..dsl.trace import pointer_to, traced, words
from ..jit.target import Target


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
