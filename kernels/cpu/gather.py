"""Reading elements by index. These kernels check the indices, which only they get to see."""

from typing import Any

from ..dsl.memory import Memory
from ..dsl.simd import Vec
from ..dsl.trace import pointer_to, traced, unpacker, words
from ..jit.target import Target


def take(unit: Target, dtype: str, lanes: int) -> Any:
    """Return the kernel for `y[i, j, :] = x[i, indices[j], :]` on dense data."""
    unpack, elements = unpacker(8), pointer_to(dtype)

    @traced
    def move(x: Memory, source: Vec, y: Memory, goal: Vec, left: Vec) -> None:
        y.store(goal, x.load(source, lanes, left), left)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        x, indices, y, size, count, inner, rows, tile_rows = unpack(args)
        outer, j = divmod(tile * tile_rows, count)
        for row in range(tile * tile_rows, min((tile + 1) * tile_rows, rows)):
            index = words(indices)[j]
            if index < -size or index >= size:
                return 1
            source = (outer * size + index + (size if index < 0 else 0)) * inner
            if inner == 1:
                elements(y)[row] = elements(x)[source]
            else:
                for i in range(0, inner, lanes):
                    move(elements(x), source + i, elements(y), row * inner + i, inner - i)
            j += 1
            if j == count:
                outer, j = outer + 1, 0
        return 0

    return kernel


def take_along(unit: Target, dtype: str) -> Any:
    """Return the kernel for `y[i, j, k] = x[i, indices[i, j, k], k]` on dense data."""
    unpack, elements = unpacker(9), pointer_to(dtype)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        x, indices, y, lowest, size, count, inner, rows, tile_rows = unpack(args)
        for row in range(tile * tile_rows, min((tile + 1) * tile_rows, rows)):
            base = row // count * size
            for k in range(inner):
                index = words(indices)[row * inner + k]
                if index < lowest or index >= size:
                    return 1
                elements(y)[row * inner + k] = elements(x)[
                    (base + index + (size if index < 0 else 0)) * inner + k
                ]
        return 0

    return kernel
