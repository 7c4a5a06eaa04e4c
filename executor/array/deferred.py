"""Elementwise ops that are recorded, and run as one loop once something needs a result.

Only reads are put off. A term is pushed when its array's memory or variable is asked for, before any write to
what it reads, and at a wait for all tasks. One that nothing refers to by then is never stored. Each task
writes one array and reads just what that depends on, so errors and versions are as if every op were a task.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.engine import Engine
from treadle.engine.lowlevel import MemoryVar, Vars, hold_back, holds, submit, watch
from treadle.graph import Shape

from .formulas import Step, Steps, lower_formula
from .results import Typing

MOST_STEPS = 32  # of one formula
_MOST_ORPHANS = 2  # arrays that only a term keeps alive
_LARGE = 2**17  # elements of a term for which those are counted

# An array in memory, its variable, and the NDArray that alone owns that memory. A number has neither.
Stored = tuple[np.ndarray, MemoryVar | None, weakref.ref[Any] | None]

_numbers = itertools.count()


class Term:
    """An op on stored arrays and other terms.

    Attributes:
        strides: Of the result, in bytes, or None for C order.
        steps: How many ops it comes to, at most.
        owner: The NDArray that it stands for.
        is_fused: Whether another term has taken it in.
        is_spared: Whether the write that is being pushed may pass it.
    """

    __slots__ = (
        "__weakref__", "_outcome", "dtype", "engine", "is_fused", "is_spared", "number", "operands", "owner",
        "shape", "steps", "strides", "typing",
    )  # fmt: skip

    def __init__(
        self,
        engine: Engine,
        typing: Typing,
        operands: Sequence["Term | Stored"],
        steps: int,
        shape: Shape,
        strides: Shape | None,
    ) -> None:
        self.engine, self.typing, self.operands = engine, typing, operands
        self.dtype, self.shape, self.strides = typing.dtype, shape, strides
        self.number, self.steps = next(_numbers), steps
        self.is_fused = self.is_spared = False
        self._outcome: list[Stored] = []  # the first counts, if threads have pushed it together
        self.owner: weakref.ref[Any] | None = None

    def put_off(self, owner: object, size: int) -> None:
        """Leave the term until it is needed, or push it now if waiting would keep much memory alive."""
        self.owner = weakref.ref(owner)
        hold_back(self)
        if size >= _LARGE and self.steps > _MOST_ORPHANS and self._orphans() > _MOST_ORPHANS:
            self.stored()

    def _orphans(self) -> int:
        count = 0
        for x in self.operands:
            if isinstance(x, Term):
                count += x._orphans() if x.operands else x.owner is not None and x.owner() is None
            elif x[2] is not None:
                count += x[2]() is None
        return count

    def flattened(self) -> tuple[Steps, list[np.ndarray], dict[MemoryVar, list[np.ndarray]]]:
        """Return the term's ops in order, the arrays that they read, and those that are each variable's."""
        steps: list[Step] = []
        arrays: list[np.ndarray] = []
        reads: dict[MemoryVar, list[np.ndarray]] = {}
        _place(self, {}, steps, arrays, reads)
        return tuple(steps), arrays, reads

    def stored(self) -> Stored:
        """Push the term unless that has been done, and return its result."""
        steps, arrays, reads = self.flattened()
        if steps:
            memory = np.ndarray(self.shape, self.dtype, None, 0, self.strides)
            var = MemoryVar(memory.nbytes)
            work, name, is_brief = lower_formula(self.engine, steps, arrays, memory)
            submit(self.engine, work, tuple(reads), (var,), name, (), None, is_brief)
            watch(var)  # terms that have taken this one in read the result from now on
            self._outcome.append((memory, var, self.owner))
            self.operands, self.steps = (), 0
        return self._outcome[0]

    def push_before(self, writes: Vars | None) -> bool:
        """Push the term if its array is alive and it reads any of these, or for None at all.

        Return whether it is still held back.
        """
        if self._outcome or self.owner is None or self.owner() is None:
            return False
        if self.is_spared:
            return True
        if writes is not None:
            met = [var for var in self.flattened()[2] if var in writes]
            if all(map(holds, met)):  # a task's own writes come before the term
                for var in met:
                    watch(var)
                return True
        self.stored()
        return False


def _place(
    term: Term,
    places: dict[int, int],
    steps: list[Step],
    arrays: list[np.ndarray],
    reads: dict[MemoryVar, list[np.ndarray]],
) -> int:
    """Add a term and what it needs to a formula, once, and return its number there."""
    operands = term.operands  # read first, since they go only after the outcome has come
    if is_stored := bool(term._outcome):
        operands = term._outcome[:1]
    numbers = []
    for x in operands:
        if isinstance(x, Term):
            if (number := places.get(id(x))) is None:
                number = places[id(x)] = _place(x, places, steps, arrays, reads)
        elif (number := places.get(id(memory := x[0]))) is None:
            number = places[id(memory)] = ~len(arrays)
            arrays.append(memory)
            if x[1] is not None:
                reads.setdefault(x[1], []).append(memory)
        numbers.append(number)
    if is_stored:
        return numbers[0]
    steps.append((term.typing, *numbers))
    return len(steps) - 1
