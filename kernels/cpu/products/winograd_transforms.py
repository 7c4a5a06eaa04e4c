"""The small matrix products by which Winograd's kernels transform a square, for a vector of channels."""

from collections.abc import Callable, Sequence

import numpy as np

from ...dsl.blocks import loop
from ...dsl.memory import Memory
from ...dsl.simd import Vec, constant, fma, where
from ...dsl.trace import traced

Matrix = Sequence[Sequence[float]]


def combine(factors: Sequence[float], values: Sequence[Vec]) -> Vec:
    """Emit the sum of each value times its factor."""
    (factor, total), *rest = sorted(
        ((f, value) for f, value in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1
    )
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = total + value if factor == 1 else fma(value, factor, total)
    return total


def _are_mirrored(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two lines of a matrix differ just in every other sign, as those of the points p and -p do."""
    return first != second and any(
        all(b == a * sign * (-1) ** n for n, (a, b) in enumerate(zip(first, second, strict=True)))
        for sign in (1, -1)
    )


def _times(matrix: Matrix, values: Sequence[Vec]) -> list[Vec]:
    """Emit `matrix @ values`. Two mirrored rows or columns share a sum and a difference."""
    columns, terms = [*zip(*matrix, strict=True)], list(values)
    for n in range(len(columns) - 1):
        if _are_mirrored(*columns[n : n + 2]):
            pairs = list(zip(*columns[n : n + 2], strict=True))
            columns[n : n + 2] = [
                tuple(a * (a == b) for a, b in pairs),
                tuple(a * (a != b) for a, b in pairs),
            ]
            terms[n : n + 2] = terms[n] + terms[n + 1], terms[n] - terms[n + 1]
    rows, results = [*zip(*columns, strict=True)], list[Vec]()
    while rows:
        row = rows.pop(0)
        if rows and _are_mirrored(row, rows[0]):
            pairs = list(zip(row, rows.pop(0), strict=True))
            same, other = (
                combine([a * ((a == b) == kept) for a, b in pairs], terms) for kept in (True, False)
            )
            results += same + other, same - other
        else:
            results.append(combine(row, terms))
    return results


def sandwich(
    matrix: Matrix, lanes: int, load: Callable[[Vec, int], Vec], store: Callable[[int, Vec, Vec], None]
) -> None:
    """Emit `matrix @ square @ matrix.T`, with `load(i, j)` and `store(i, j, value)` for the entries.

    The two halves are loops, with memory between them. Unrolled, they would spill twice as many registers.
    """
    height, size = len(matrix), len(matrix[0])
    halves = Memory(Memory.stack_bytes(64 + 4 * lanes * size * height) + 63 & -64, np.float32)

    def turn_row(i: Vec) -> None:
        for j, value in enumerate(_times(matrix, [load(i, j) for j in range(size)])):
            halves.store((i * height + j) * lanes, value)

    def turn_column(j: Vec) -> None:
        column = [halves.load((i * height + j) * lanes, lanes) for i in range(size)]
        for i, value in enumerate(_times(matrix, column)):
            store(i, j, value)

    loop(constant(size, "int64"), 1, turn_row)
    loop(constant(height, "int64"), 1, turn_column)


def position_finder(places: Sequence[int]) -> Callable[[int], int]:
    """Return what gives the position of a patch that has a place among the weights."""
    return traced(lambda place: constant(np.argsort(places).tolist(), "uint8")[place].astype("int64"))


def square_pointer(size: int) -> Callable[..., None]:
    """Return what fills a table with the address of each pixel of a square, or with `outside`."""

    @traced
    def point(table: Vec, image: Vec, top: Vec, left: Vec, shape: Sequence[Vec], outside: Vec) -> None:
        (height, width, step), goal = shape, Memory(table, "int64")
        columns = constant(range(size), "int64") + left
        is_across, offsets = (columns >= 0) & (columns < width), columns * step
        for i in range(size):
            line = where(is_across, offsets + (image + (top + i) * width * step), outside)
            goal.store(i * size, where((top + i >= 0) & (top + i < height), line, outside))

    return point


def pixel_at(table: Vec, number: Vec) -> Memory:
    """Return the channels of the pixel that has this number in a table."""
    return Memory(Memory(table, "int64")[number], np.float32)


def transformer(matrix: Matrix, lanes: int, fresh: int = 0) -> Callable[..., None]:
    """Return what transforms a vector of channels of the square in a table, to places `step` apart.

    For memory that is not cached, it can prefetch the pixels `ahead` bytes on from its last `fresh` columns.
    """
    size = len(matrix[0])

    @traced
    def transform(table: Vec, channel: Vec, goal: Vec, step: Vec, ahead: Vec) -> None:
        def load(i: Vec, j: int) -> Vec:
            pixel = pixel_at(table, i * size + j).skip(channel)
            if j >= size - fresh:
                Memory(pixel.address + ahead, "uint8").prefetch(0)
            return pixel.load(0, lanes)

        def store(i: int, j: Vec, value: Vec) -> None:
            Memory(goal + (i * len(matrix) + j) * step, np.float32).store(channel, value)

        sandwich(matrix, lanes, load, store)

    return transform


def square_loader(source: Vec, step: Vec, size: int, lanes: int) -> Callable[[Vec, int], Vec]:
    """Return what loads the entries of a square, which lie `step` bytes apart."""
    return lambda i, j: Memory(source + (i * size + j) * step, np.float32).load(0, lanes)
