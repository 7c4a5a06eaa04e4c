"""A formula with nothing to compile: the loops of its ops, in turn over strips that stay in the cache."""

from collections.abc import Sequence

import numpy as np

from treadle.kernels import Kernel
from treadle.kernels.arguments.elementwise import STRIP_SLOTS

from .formula import Instruction

STRIP_COST = 0.1  # nanoseconds for each element and op

Inputs = tuple[tuple[str, bool], ...]  # each one's dtype, and whether it is a scalar


def strips_table(inputs: Inputs, instructions: Sequence[Instruction]) -> np.ndarray:
    """Return the table by which `strips` gives the bits of a formula's own loop. Each result is used once."""
    values, count = list(inputs), len(inputs)
    places = [1 + number for number in range(count)]  # an operand of the walk, or `~slot`
    free, table = list(range(STRIP_SLOTS))[::-1], [len(instructions)]
    for index, (text, operands, dtype) in enumerate(instructions):
        numbers = [number for number, _ in operands]
        instruction = text, tuple((i, wanted) for i, (_, wanted) in enumerate(operands)), dtype
        given = tuple(values[number] for number in numbers)
        kernel = Kernel("elementwise", "rows", given, (instruction,), ((len(numbers), dtype),))
        places.append(1 + count if index + 1 == len(instructions) else ~free.pop())
        values.append((dtype, False))
        table += kernel.address, len(numbers) + 1
        for number in (*numbers, -1):
            table += places[number], np.dtype(values[number][0]).itemsize
        free += [~places[number] for number in set(numbers) if number >= count]
    return np.array(table, np.int64)
