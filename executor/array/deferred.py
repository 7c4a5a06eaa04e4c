"""Elementwise ops that are recorded, and run as one loop once something needs a result.

Only reads are put off. A term is pushed when its array's memory or variable is asked for, before any write to
what it reads, and at a wait for all tasks. One that nothing refers to by then is never stored. Each task
writes one array and reads just what that depends on, so errors and versions are as if every op were a task.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.engine import Engine
from treadle.engine.lowlevel import MemoryVar, Vars, hold_back, holds, submit, watch
from treadle.graph import Op, Shape

from .formulas import Steps, lower_formula

MOST_STEPS = 32  # of one formula
_MOST_ORPHANS = 2  # arrays that only a term keeps alive
_LARGE = 2**20  # bytes of a term for which those are counted

_numbers = itertools.count()


class Result(NamedTuple):
    """The layout of an op's result. The strides count bytes."""

    dtype: np.dtype
    shape: Shape
    strides: Shape
    size: int

    def empty(self) -> np.ndarray:
        """Return new memory with this layout."""
        return np.ndarray(self.shape, self.dtype, None, 0, self.strides)


class Stored(NamedTuple):
    """An array in memory. A number has no variable."""

    memory: np.ndarray
    var: MemoryVar | None
    owner: weakref.ref[Any] | None = None


class Term:
    """An op on stored arrays and other terms.

    Attributes:
        steps: How many ops it comes to, at most.
        owner: The NDArray that it stands for.
        is_fused: Whether another term or an assignment has taken it in.
        is_spared: Whether the write that is being pushed is known to leave what it reads alone.
    """

    __slots__ = (
        "__weakref__", "_outcome", "attrs", "engine", "is_fused", "is_spared", "number", "op", "operands",
        "owner", "result", "steps",
    )  # fmt: skip

    def __init__(
        self,
        engine: Engine,
        op: Op,
        attrs: tuple[Any, ...],
        operands: Sequence["Term | Stored"],
        result: Result,
    ) -> None:
        self.engine, self.op, self.attrs, self.operands, self.result = engine, op, attrs, operands, result
        self.number, self.steps, self.is_fused, self.is_spared = next(_numbers), 1, False, False
        self._outcome: list[Stored] = []  # the first counts, if threads have pushed it together
        self.owner: weakref.ref[Any] | None = None
        for operand in operands:
            if type(operand) is Term:
                self.steps += operand.steps
                operand.is_fused = True

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def dtype(self) -> np.dtype:
        return self.result.dtype

    def put_off(self, owner: object) -> None:
        """Leave the term until it is needed, or push it now if waiting would keep much memory alive."""
        self.owner = weakref.ref(owner)
        hold_back(self)
        for operand in self.operands:
            if type(operand) is Stored and operand.var is not None:
                watch(operand.var)
        if self.steps > _MOST_ORPHANS and self.result.size * self.result.dtype.itemsize >= _LARGE:
            orphans = {id(x.memory) for x in self.flattened()[1] if x.owner and x.owner() is None}
            if len(orphans) > _MOST_ORPHANS:
                self.stored()

    def flattened(self) -> tuple[Steps, list[Stored]]:
        """Return the term's ops in order, and what they read. A step's operand n is `~n` of the latter."""
        steps: list[tuple[Op, tuple[Any, ...], tuple[int, ...], np.dtype]] = []
        leaves: list[Stored] = []
        places: dict[int, int] = {}

        def place(item: Term | Stored) -> int:
            if type(item) is Term:
                operands = item.operands  # read first, since they go only after the outcome has come
                if not item._outcome:
                    if (found := places.get(id(item))) is None:
                        steps.append((item.op, item.attrs, tuple(map(place, operands)), item.result.dtype))
                        found = places[id(item)] = len(steps) - 1
                    return found
                item = item._outcome[0]
            assert type(item) is Stored
            if (found := places.get(id(item.memory))) is None:
                found = places[id(item.memory)] = ~len(leaves)
                leaves.append(item)
            return found

        place(self)
        place = None  # type: ignore[assignment]  # it refers to itself, which would keep the arrays until a collection
        return tuple(steps), leaves

    def stored(self) -> tuple[np.ndarray, MemoryVar]:
        """Push the term unless that has been done, and return its result's memory and variable."""
        steps, leaves = self.flattened()
        if steps:
            memory = self.result.empty()
            var = MemoryVar(memory.nbytes)
            work, is_brief = lower_formula(self.engine, steps, [leaf.memory for leaf in leaves], memory)
            submit(self.engine, work, variables_of(leaves), (var,), name_of(steps), (), None, is_brief)
            watch(var)  # terms that have taken this one in read the result from now on
            self._outcome.append(Stored(memory, var, self.owner))
            self.operands, self.steps = (), 0
        return self._outcome[0][:2]  # type: ignore[return-value]

    def push_before(self, writes: Vars | None) -> bool:
        """Push the term if its array is alive and it reads any of these, or for None at all.

        Return whether it is still held back.
        """
        if self._outcome or self.owner is None or self.owner() is None:
            return False
        if writes is not None:
            met = [var for var in variables_of(self.flattened()[1]) if var in writes]
            if self.is_spared or all(map(holds, met)):  # a task's own writes come before the term
                for var in met:
                    watch(var)
                return True
        self.stored()
        return False


def variables_of(leaves: Sequence[Stored]) -> tuple[MemoryVar, ...]:
    """Return the distinct variables of some arrays."""
    return tuple({leaf.var: None for leaf in leaves if leaf.var is not None})


def name_of(steps: Steps) -> str:
    """Return what a profile calls a formula's task."""
    return steps[0][0].name if len(steps) == 1 else "+".join(dict.fromkeys(step[0].name for step in steps))
