"""Running a formula of eager ops: by strips while it is new, and as a loop of its own once it is hot."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from treadle.engine import Engine
from treadle.kernels import target
from treadle.lowering import Formula, Lowering, View
from treadle.lowering.strips import run_by_strips

from ..recent import Recent
from .eager import KEPT, SizedOp, lower_work
from .results import Typing

# An op, then its operands: each the number of an earlier step, or `~n` for array n
Step = tuple[Typing, *tuple[int, ...]]
Steps = tuple[Step, ...]

_HOT = 2 * 10**8  # elements times steps, by when strips have lost about a third of the time to compile
_LAYOUTS = 64  # that are kept for each formula


class _Usage:
    """One formula, and how much it has run."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.work = steps, 0
        self.name = "+".join(dict.fromkeys(step[0].op.name for step in steps))
        self.is_compiled = len(steps) == 1
        self.sized: Recent[SizedOp] = Recent(_LAYOUTS)

    def emit(self, is_compiled: bool, lowering: Lowering, views: Sequence[View]) -> list[View]:
        """Write the formula's result into the last view."""
        *inputs, goal = views
        formula = Formula(inputs)
        for typing, *operands in self.steps:
            numbers = [~n if n < 0 else len(inputs) + n for n in operands]
            last = formula.add(typing.op, numbers, typing.keywords, typing.dtype)
        assert last is not None
        if is_compiled or formula.kernel([(last, goal.dtype)]).is_at_hand:
            self.is_compiled = True
            formula.run(lowering, [(last, goal)])
        else:
            run_by_strips(lowering, formula, goal)
        return []


_usages: Recent[_Usage] = Recent(KEPT)


def lower_formula(
    engine: Engine, steps: Steps, arrays: Sequence[np.ndarray], goal: np.ndarray
) -> tuple[Callable[[], None], str, bool]:
    """Return the work that writes a formula of some arrays into `goal`, its name, and whether it is brief."""
    arrays = [*arrays, goal]
    if (usage := _usages.get(key := (steps, target(), goal.dtype))) is None:
        _usages.put(key, usage := _Usage(steps))
    usage.work += goal.size * len(steps)
    is_compiled = usage.is_compiled or usage.work >= _HOT
    layouts = (is_compiled, *[(x.shape, x.strides, x.flags.aligned) for x in arrays])
    if (sized := usage.sized.get(layouts)) is None:
        sized = lower_work((usage, is_compiled), functools.partial(usage.emit, is_compiled), arrays)
        usage.sized.put(layouts, sized)
    return sized.task(engine, arrays)[0], usage.name, sized.is_brief
