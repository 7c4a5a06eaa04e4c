"""One run through segments: what its programs share, and in training what it keeps for the backward pass."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.engine import Engine

from ..plan import Plan
from ..program.frame import Frame
from ..program.program import Sizing
from ..train.plan import TrainingPlan

Arrays = Mapping[str, np.ndarray]
_APART = 0xD1B54A32D192ED03  # its multiples are far from each other, and from those that loops add to a key


class Run:
    """A run for inference.

    Attributes:
        given: The arrays that stand in for bound ones.
    """

    kind: type[Plan] = Plan

    def __init__(self, engine: Engine, key: np.ndarray, given: Arrays) -> None:
        self.engine, self.given = engine, given
        self._key, self._draws = key, itertools.count()

    def _next_key(self) -> np.ndarray:
        """Return a generator key for one program, which no other of this run gets."""
        return self._key + np.array([next(self._draws) * _APART % 2**64, 0], np.uint64)

    def wanted(self, inputs: Arrays) -> frozenset[str]:
        """Return the names of the inputs that need a gradient."""
        return frozenset()

    def execute(self, plan: Plan, sizing: Sizing, fed: Arrays, bound: Arrays) -> list[np.ndarray]:
        """Run one program, and return its outputs."""
        return plan.execute(self.engine, sizing, plan.arrays(fed, self._next_key))

    def row(self, array: np.ndarray, index: int) -> np.ndarray:
        """Return `array[index]`."""
        return array[index, ...]

    def joined(self, pieces: Sequence[np.ndarray]) -> np.ndarray:
        """Return the concatenation of some arrays."""
        return np.concatenate(pieces)


class TrainingRun(Run):
    """A training forward. Each program keeps a frame, and the backward pass goes through them in reverse.

    Arrays are told apart by their identity, so this keeps all that have a gradient alive.
    """

    kind = TrainingPlan

    def __init__(self, engine: Engine, key: np.ndarray, given: Arrays, sources: Arrays) -> None:
        super().__init__(engine, key, given)
        self._sources = sources
        self._active = {id(array): array for array in sources.values()}
        self._steps: list[Callable[[bool], None]] = []
        self._gradients: dict[int, np.ndarray] = {}
        self.outputs: Sequence[np.ndarray] = ()

    def wanted(self, inputs: Arrays) -> frozenset[str]:
        return frozenset(name for name, array in inputs.items() if id(array) in self._active)

    def _add(self, array: np.ndarray, gradient: np.ndarray) -> None:
        """Add to an array's gradient, which may take over the memory of `gradient`."""
        if id(array) in self._gradients:
            self._gradients[id(array)] += gradient
        elif id(array) in self._active:
            self._gradients[id(array)] = gradient

    def _taken(self, array: np.ndarray) -> np.ndarray:
        """Return an array's gradient, to which nothing more will be added."""
        gradient = self._gradients.pop(id(array), None)
        return np.zeros(array.shape, array.dtype) if gradient is None else gradient

    def _record(self, results: Sequence[np.ndarray], backward: Callable[[bool], None]) -> None:
        self._active |= {id(array): array for array in results}
        self._steps.append(backward)

    def execute(self, plan: Any, sizing: Sizing, fed: Arrays, bound: Arrays) -> list[np.ndarray]:
        frame, arrays = Frame(), plan.arrays(fed, self._next_key)
        outputs = [np.empty(*result) for result in sizing.outputs[: len(plan.has_gradient)]]
        plan.forward(self.engine, frame, sizing, arrays, outputs)
        inputs = {name: fed[name] if name in fed else bound[name] for name in plan.gradient_shapes}

        def backward(again: bool) -> None:
            # The program adds to the totals, so reading a slice in each round costs only that slice. An array
            # that is given twice has zeros the second time.
            totals = {name: self._taken(array) for name, array in inputs.items()}
            plan.backward(self.engine, frame, sizing, arrays, [*map(self._taken, outputs)], totals, again)
            for name, array in inputs.items():
                self._add(array, totals[name])

        if inputs:
            self._record([*itertools.compress(outputs, plan.has_gradient)], backward)
        return outputs

    def row(self, array: np.ndarray, index: int) -> np.ndarray:
        row = super().row(array, index)

        def backward(again: bool) -> None:
            self._gradients[id(array)] = total = self._taken(array)
            total[index] += self._taken(row)

        if id(array) in self._active:
            self._record([row], backward)
        return row

    def joined(self, pieces: Sequence[np.ndarray]) -> np.ndarray:
        whole = super().joined(pieces)

        def backward(again: bool) -> None:
            parts = np.split(self._taken(whole), np.cumsum([len(piece) for piece in pieces[:-1]], dtype=int))
            for piece, part in zip(pieces, parts, strict=True):
                self._add(piece, part)

        if any(id(piece) in self._active for piece in pieces):
            self._record([whole], backward)
        return whole

    def backward(self, heads: Sequence[np.ndarray], again: bool) -> dict[str, np.ndarray]:
        """Return the gradient of each source, given those of the outputs, which it may overwrite."""
        self._gradients = {}
        with np.errstate(all="ignore"):
            for output, head in zip(self.outputs, heads, strict=True):
                self._add(output, head)
            for step in reversed(self._steps):
                step(again)
        return {name: self._taken(array) for name, array in self._sources.items()}
