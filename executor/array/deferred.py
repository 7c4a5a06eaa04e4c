"""Elementwise ops that are recorded, and run as one loop once something needs a result.

Only reads are put off. A term is pushed when its array's memory or variable is asked for, before any write to
what it reads, and at a wait for all tasks. One that nothing refers to by then is never stored. Each task
writes one array and reads just what that depends on, so errors and versions are as if every op were a task.
"""

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.engine import Engine
from treadle.engine.lowlevel import MemoryVar, Vars, hold_back, submit, watch
from treadle.graph import Shape

from .formulas import Step, lower_formula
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
        spared_by: The thread, if any, whose present assignment may pass it.
    """

    __slots__ = (
        "__weakref__", "_outcome", "dtype", "engine", "is_fused", "number", "operands", "owner", "shape",
        "spared_by", "steps", "strides", "typing",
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
        self.is_fused, self.spared_by = False, 0
        self._outcome: list[Stored] = []  # the first counts, if threads have pushed it together
        self.owner: weakref.ref[Any] | None = None

    def put_off(self, owner: object, size: int) -> None:
        """Leave the term until it is needed, or push it now if waiting would keep much memory alive."""
        self.owner = weakref.ref(owner)
        stored = [y for x in self.operands for y in (x._outcome if isinstance(x, Term) else (x,))]
        hold_back(self, [x[1] for x in stored if x[1] is not None])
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

    def stored(self) -> Stored:
        """Push the term unless that has been done, and return its result."""
        while (flat := Flat(self)).steps:
            memory = np.ndarray(self.shape, self.dtype, None, 0, self.strides)
            var = MemoryVar(memory.nbytes)
            if flat.push(self.engine, memory, var, held_back=self.owner is not None):
                watch(var)  # terms that have taken this one in read the result from now on
                self._outcome.append((memory, var, self.owner))
                self.operands, self.steps = (), 0
                break
        return self._outcome[0]

    def push_before(self, writes: Vars | None) -> bool | None:
        """As the engine's `HeldBack` asks. A term whose array has gone is only a part of others."""
        if self._outcome or self.owner is None or self.owner() is None:
            return None
        if self.spared_by == threading.get_ident():
            return True
        if writes is not None and Flat(self).reads.keys().isdisjoint(writes):
            return False
        self.stored()
        return None


class Flat:
    """A term as a formula.

    Attributes:
        steps: The ops, in order.
        arrays: What they read.
        reads: Those of the arrays that are each variable's.
    """

    __slots__ = ("_places", "_terms", "arrays", "reads", "steps")

    def __init__(self, term: Term) -> None:
        self.steps: list[Step] = []
        self.arrays: list[np.ndarray] = []
        self.reads: dict[MemoryVar, list[np.ndarray]] = {}
        self._places: dict[int, int] = {}
        self._terms: list[Term] = []
        self._place(term)

    def is_stale(self) -> bool:
        """Return whether a step has been stored since, after which what it reads is free to change."""
        return any(term._outcome for term in self._terms)

    def _place(self, term: Term) -> int:
        """Add a term and what it needs, once, and return its number."""
        operands, places = term.operands, self._places  # read first: they go only after the outcome has come
        if is_stored := bool(term._outcome):
            operands = term._outcome[:1]
        numbers = []
        for x in operands:
            if isinstance(x, Term):
                if (number := places.get(id(x))) is None:
                    number = places[id(x)] = self._place(x)
            elif (number := places.get(id(memory := x[0]))) is None:
                number = places[id(memory)] = ~len(self.arrays)
                self.arrays.append(memory)
                if x[1] is not None:
                    self.reads.setdefault(x[1], []).append(memory)
            numbers.append(number)
        if is_stored:
            return numbers[0]
        self._terms.append(term)
        self.steps.append((term.typing, *numbers))
        return len(self.steps) - 1

    def push(self, engine: Engine, goal: np.ndarray, var: MemoryVar, **options: Any) -> bool:
        """Push the write of the result, with `submit`'s options. If it is stale, return False instead."""

        def check() -> None:
            if self.is_stale():
                raise _StaleError

        work, name, is_brief = lower_formula(engine, tuple(self.steps), self.arrays, goal)
        reads = tuple([each for each in self.reads if each is not var])
        try:
            submit(engine, work, reads, (var,), name, brief=is_brief, check=check, **options)
        except _StaleError:
            return False
        return True


class _StaleError(Exception):
    """Keeps a task from taking its place."""
