"""A formula with nothing to compile: the loops of its ops, in turn over strips that stay in the cache."""

import numpy as np

from treadle.kernels import Kernel
from treadle.kernels.arguments.elementwise import STRIP_OPERANDS, STRIP_SLOTS

from .formula import Formula
from .lowering import Lowering
from .view import View

_CALL_COST = 0.06  # nanoseconds for each element and op


def run_by_strips(lowering: Lowering, formula: Formula, goal: View) -> None:
    """Write a formula's last value into `goal`, with the bits that its own loop would give."""
    count, last_use = len(formula.inputs), {}
    for index, (_, operands, _) in enumerate(formula.instructions):
        last_use.update({number: index for number, _ in operands})
    places = [1 + number for number in range(count)]  # an operand of the walk, or `~slot`
    free, table = list(range(STRIP_SLOTS))[::-1], [len(formula.instructions)]
    for index, (text, operands, dtype) in enumerate(formula.instructions):
        numbers, is_last = [number for number, _ in operands], index + 1 == len(formula.instructions)
        if not free or len(numbers) >= STRIP_OPERANDS:
            return formula.run(lowering, [(len(formula.dtypes) - 1, goal)])
        inputs = tuple((formula.dtypes[n].name, n < count and formula.inputs[n].shape == ()) for n in numbers)
        instruction = text, tuple((i, wanted) for i, (_, wanted) in enumerate(operands)), dtype
        stored = goal.dtype if is_last else np.dtype(dtype)
        kernel = Kernel("elementwise", "rows", inputs, (instruction,), ((len(numbers), stored.name),))
        places.append(1 + count if is_last else ~free.pop())
        table += kernel.address, len(numbers) + 1
        for number in numbers:
            table += places[number], formula.dtypes[number].itemsize
        table += places[-1], stored.itemsize
        free += [~places[number] for number in set(numbers) if number >= count and last_use[number] == index]
    program = lowering.constant(table, np.int64).restride((), ())
    cost = formula.cost + _CALL_COST * len(formula.instructions)
    lowering.loop(Kernel("elementwise", "strips"), [program, *formula.inputs], [goal], cost)
