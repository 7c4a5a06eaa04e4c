"""A term: a formula with its operands, which may be all that an NDArray holds for now."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.engine.lowlevel import MemoryVar
from treadle.graph import Shape, get
from treadle.kernels.arguments import eager as at

from ...program.tape import native
from ..access import Access
from ..eager import BRIEF
from .board import invite_for_brief_loop, invite_for_long_loop
from .forms import Form, form_of
from .layouts import Order, allocate
from .methods import method_of

_WAKING = 200_000  # nanoseconds of one loop that pay for waking a worker


class Term(NamedTuple):
    """The fields lie as `kernels.arguments.eager.Term` says.

    Attributes:
        leaves: NumPy's arrays, floats and NumPy's scalars, in the order of the form.
        variables: The whole variable of each leaf that is an array.
        layout: The order of the result's axes, or None for C's.
    """

    form: Form
    leaves: tuple[Any, ...]
    variables: tuple[MemoryVar | None, ...]
    shape: Shape
    layout: Order | None

    @property
    def dtype(self) -> np.dtype:
        return self.form.dtype

    @property
    def reads(self) -> list[Access]:
        """The arrays among the leaves, each with its variable."""
        return [pair for pair in zip(self.variables, self.leaves, strict=True) if pair[0] is not None]  # type: ignore[misc]

    @property
    def selects(self) -> bool:
        return False

    def is_brief(self, size: int) -> bool:
        """Return whether so many elements are not worth handing to a worker."""
        return size * self.form.cost < BRIEF

    def storing(self) -> tuple[np.ndarray, Callable[[], None], bool]:
        """Return new memory, the work that fills it, and whether that is brief."""
        memory = allocate(self.shape, self.dtype, self.layout)
        return memory, functools.partial(evaluate, self.form, self.leaves, memory), self.is_brief(memory.size)

    def orphans(self) -> int:
        """Return how many blocks of memory it reads whose own arrays have gone."""
        return sum(1 for var in set(self.variables) if var and var.owner and var.owner() is None)


def term_of_memory(memory: np.ndarray, variable: MemoryVar | None, layout: Order | None = None) -> Term:
    """Return the term that copies an array."""
    form = form_of(method_of(get("copy")), (memory.dtype if memory.ndim else memory.dtype.type,))
    assert form is not None
    return Term(form, (memory,), (variable,), memory.shape, layout)


def evaluate(form: Form, leaves: tuple[Any, ...], goal: np.ndarray) -> None:
    """In a task, fill an array that overlaps no leaf, unless it is that leaf."""
    if (cost := goal.size * form.cost) > _WAKING:
        invite_for_long_loop(cost)
    kernel, loop = native("eager.loops", "evaluate"), form.loop
    while status := kernel(loop.ctypes.data, id(leaves), id(goal)):
        if status == at.WANTS_KERNEL:
            form.prepare()
            loop = form.loop
        elif status == at.WANTS_HELP:
            invite_for_brief_loop(cost)
        elif unaligned := [i for i, x in enumerate(leaves) if type(x) is np.ndarray and not x.flags.aligned]:
            return evaluate_on_copies(form, leaves, goal, unaligned)
        elif not goal.flags.aligned:
            evaluate(form, leaves, result := np.empty(goal.shape, goal.dtype))
            return np.copyto(goal, result)
        else:
            raise ValueError(f"the operands of {form.name} no longer fit its result, or that is read-only")


def evaluate_on_copies(form: Form, leaves: tuple[Any, ...], goal: np.ndarray, numbers: Sequence[int]) -> None:
    """As `evaluate`, where the numbered leaves may overlap the goal. They are copied, or else the result is."""
    if sum(leaves[i].size for i in numbers) < goal.size or not all(leaves[i].flags.aligned for i in numbers):
        return evaluate(form, tuple([x.copy("K") if i in numbers else x for i, x in enumerate(leaves)]), goal)
    evaluate(form, leaves, result := np.empty_like(goal))
    evaluate(*term_of_memory(result, None)[:2], goal)
