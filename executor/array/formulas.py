"""Running a formula of eager ops: by strips while it is new, and as a loop of its own once it is hot."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.engine import Engine
from treadle.graph import Op
from treadle.kernels import target
from treadle.lowering import Formula, Lowering, View
from treadle.lowering.strips import run_by_strips

from ..recent import Recent
from .eager import KEPT, SizedOp, lower_work

# Each step is an op, its attributes as pairs, its operands, and its result's dtype. An operand is the number
# of an earlier step, or `~n` for array n.
Steps = tuple[tuple[Op, tuple[Any, ...], tuple[int, ...], np.dtype], ...]

_HOT = 2 * 10**8  # elements times steps, by when strips have lost about a third of the time to compile


class _Usage:
    """One formula on arrays of some dtypes, and how much it has run."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.work = steps, 0
        self.is_compiled = len(steps) == 1
        self.sized: Recent[SizedOp] = Recent(_LAYOUTS)

    def emit(self, is_compiled: bool, lowering: Lowering, views: Sequence[View]) -> list[View]:
        """Write the formula's result into the last view."""
        *inputs, goal = views
        formula = Formula(inputs)
        for op, attrs, operands, dtype in self.steps:
            number = formula.add(op, [~n if n < 0 else len(inputs) + n for n in operands], dict(attrs), dtype)
            assert number is not None
        outputs = [(len(formula.dtypes) - 1, goal)]
        if is_compiled or formula.kernel([(outputs[0][0], goal.dtype)]).is_at_hand:
            self.is_compiled = True
            formula.run(lowering, outputs)
        else:
            run_by_strips(lowering, formula, goal)
        return []


_LAYOUTS = 64  # that are kept for each formula
_usages: Recent[_Usage] = Recent(KEPT)


def lower_formula(
    engine: Engine, steps: Steps, arrays: Sequence[np.ndarray], goal: np.ndarray
) -> tuple[Callable[[], None], bool]:
    """Return the work that writes a formula of some arrays into `goal`, and whether that is brief."""
    arrays = [*arrays, goal]
    if (usage := _usages.get(key := (steps, target(), *[(x.dtype, not x.ndim) for x in arrays]))) is None:
        _usages.put(key, usage := _Usage(steps))
    usage.work += goal.size * len(steps)
    is_compiled = usage.is_compiled or usage.work >= _HOT
    layouts = (is_compiled, *[(x.shape, x.strides, x.flags.aligned) for x in arrays])
    if (sized := usage.sized.get(layouts)) is None:
        sized = lower_work((usage, is_compiled), functools.partial(usage.emit, is_compiled), arrays)
        usage.sized.put(layouts, sized)
    return sized.task(engine, arrays)[0], sized.is_brief
