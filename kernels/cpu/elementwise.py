"""Elementwise kernels: a generated loop over rows, and one driver that walks any shape with it."""

from typing import Any

import numpy as np

from ..dsl.math import VOCABULARY
from ..dsl.memory import Memory
from ..dsl.simd import Vec, branch, shuffle
from ..dsl.trace import invoke, pointer_to, traced, unpacker, words
from ..jit.target import Target


def compute(values: list[Vec], instructions: Any) -> None:
    """Append each instruction's result to `values`. float16 is computed in float32 and rounded each time."""
    for expression, operands, dtype in instructions:
        cast = [values[index].astype(wanted) for index, wanted in operands]
        cast = [value.astype("float32") if value.dtype == np.float16 else value for value in cast]
        # Expressions come from op records, never from a graph's names or a model file.
        result = eval(expression, dict(VOCABULARY), dict(zip("abcde", cast, strict=False)))
        values.append(result.astype(dtype))


def rows(unit: Target, inputs: Any, instructions: Any, outputs: Any) -> Any:
    """Return the loop of one formula over a two-dimensional block.

    `inputs` holds (dtype, is a scalar) pairs; `instructions` holds (expression, ((value number, dtype to
    compute in), ...), result dtype); `outputs` holds (value number, dtype) pairs. Values are numbered from
    the inputs on. The arguments are the length of a row and the number of rows, then for each input and
    output its address, its step along a row in elements, and its step between rows in bytes. For
    `relu(x + y)` the loop amounts to:

        for row in range(count):
            for i in range(0, length, 32):
                out[row, i : i + 32] = at_least(x[row, i : i + 32] + y[row, i : i + 32], 0)
    """
    dtypes = [dtype for dtype, _ in inputs] + [dtype for _, dtype in outputs]
    widest = max(np.dtype(dtype).itemsize for dtype in dtypes + [dtype for *_, dtype in instructions])
    lanes = 2 * unit.width // max(widest, 4)  # two registers, so that dependent chains overlap
    unpack = unpacker(2 + 3 * len(dtypes))

    @traced
    def read_scalars(table: Any) -> Any:
        return [
            Memory(table[2 + 3 * i], dtype)[0].splat(lanes) for i, (dtype, one) in enumerate(inputs) if one
        ]

    @traced
    def apply(table: Any, scalars: Any, row: Vec, start: Vec) -> None:
        left = table[0] - start
        places = [
            (Memory(table[2 + 3 * i] + row * table[4 + 3 * i], dtype), table[3 + 3 * i])
            for i, dtype in enumerate(dtypes)
        ]
        hoisted = iter(scalars)
        values = [
            next(hoisted) if one else memory.gather(start, step, lanes, left)
            for (_, one), (memory, step) in zip(inputs, places, strict=False)
        ]
        compute(values, instructions)
        for (index, _), (memory, step) in zip(outputs, places[len(inputs) :], strict=True):
            memory.scatter(start, step, values[index], left)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        table = unpack(args)
        scalars = read_scalars(table)
        for row in range(table[1]):
            for start in range(0, table[0], lanes):
                apply(table, scalars, row, start)
        return 0

    return kernel


def move(unit: Target, dtype: str) -> Any:
    """Return a `rows` kernel that only copies. With strides, a plain loop beats building vectors."""
    item = np.dtype(dtype).itemsize
    side = unit.width // max(item, 4)
    lanes, unpack, elements = 2 * side, unpacker(8), pointer_to(dtype)

    @traced
    def move_vector(source: Memory, goal: Memory, start: Vec, left: Vec) -> None:
        goal.store(start, source.load(start, lanes, left), left)

    @traced
    def transpose(x: Vec, x_step: Vec, y: Vec, y_row: Vec) -> None:
        """Turn a square by interleaving its upper and lower rows, once for each bit of its side."""
        square = [Memory(x, dtype).load(i * x_step, side) for i in range(side)]
        halves = [[h + i // 2 + i % 2 * side for i in range(side)] for h in (0, side // 2)]
        for _ in range(side.bit_length() - 1):
            square = [
                shuffle(a, b, half)
                for a, b in zip(square, square[side // 2 :], strict=False)
                for half in halves
            ]
        for i, row in enumerate(square):
            Memory(y + i * y_row, dtype).store(0, row)

    @traced
    def interleave(x: Vec, x_row: Vec, y: Vec, count: Vec) -> None:
        """Write a vector from each of 2, 3 or 4 rows, element by element in turn."""

        def among(ways: int) -> None:
            a, b, c, d = (Memory(x + min(i, ways - 1) * x_row, dtype).load(0, side) for i in range(4))
            pairs = shuffle(a, b, range(2 * side)), shuffle(c, d, range(2 * side))
            Memory(y, dtype).store(
                0, shuffle(*pairs, [i % ways * side + i // ways for i in range(ways * side)])
            )

        branch(count == 4, lambda: among(4), lambda: branch(count == 3, lambda: among(3), lambda: among(2)))

    def kernel(args: Any, tile: int, scratch: int) -> int:
        length, count, x, x_step, x_row, y, y_step, y_row = unpack(args)
        if x_step != 1 and x_row == item and y_step == 1 and min(length, count) >= side:
            for top in range(0, count, side):  # the last squares overlap their neighbours
                for left in range(0, length, side):
                    i, j = min(top, count - side), min(left, length - side)
                    transpose(x + (i + j * x_step) * item, x_step, y + i * y_row + j * item, y_row)
            return 0
        if x_step == 1 and y_row == item and y_step == count and 2 <= count <= 4 and length >= side:
            for left in range(0, length, side):
                j = min(left, length - side)
                interleave(x + j * item, x_row, y + j * count * item, count)
            return 0
        for row in range(count):
            source, goal = elements(x + row * x_row), elements(y + row * y_row)
            if x_step == 1 and y_step == 1:
                for start in range(0, length, lanes):
                    move_vector(source, goal, start, length - start)
            else:
                for i in range(length):
                    goal[i * y_step] = source[i * x_step]
        return 0

    return kernel


def walk(unit: Target) -> Any:
    """Return the kernel that runs a `rows` loop on one tile of an index space of any rank.

    After the header come the outer sizes, innermost first, then for each operand its address, its item
    size, its step along a row in elements and its outer steps in bytes.
    """
    unpack = unpacker(7)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        loop, operands, rank, length, count, tile_length, tile_rows = unpack(args)
        across = (length + tile_length - 1) // tile_length
        start = tile % across * tile_length
        row = tile // across * tile_rows
        end = min(row + tile_rows, count)
        table = words(scratch)
        table[0] = min(tile_length, length - start)
        while row < end:
            table[1] = min(args[7] - row % args[7], end - row)
            for operand in range(operands):
                at = 7 + rank + operand * (3 + rank)
                table[2 + 3 * operand] = args[at] + start * args[at + 1] * args[at + 2]
                table[3 + 3 * operand] = args[at + 2]
                table[4 + 3 * operand] = args[at + 3]
            rest = row
            for axis in range(rank):
                rest, index = divmod(rest, args[7 + axis])
                for operand in range(operands):
                    table[2 + 3 * operand] += index * args[10 + rank + operand * (3 + rank) + axis]
            invoke(loop, scratch, 0, 0)
            row += table[1]
        return 0

    return kernel
