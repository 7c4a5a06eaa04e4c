"""The plans of a graph that carries state."""

from array import array
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from treadle.engine import Engine
from treadle.graph import Graph, TensorType, op_of, run_reference
from treadle.graph.sizes import is_surely
from treadle.lowering import Lowering, View
from treadle.lowering.carrying import CHANGED, CarryingLowering, Way
from treadle.lowering.layout import dense_strides
from treadle.subgraph.partitioner import optimize

from ..plan import Binding, Plan
from ..program.program import Sizing


def check_dtype(binding: Binding, name: str, dtype: np.dtype) -> None:
    """Refuse a next value that lacks the dtype of its input."""
    if dtype != (taken := binding.arrays[name].dtype):
        raise TypeError(f"an output of {dtype} cannot be carried to input {name!r}, of {taken}")


class StreamPlan(Plan):
    """A plan that renews its states in place where it can.

    The program's outputs are those for the caller, then the next values of the swapped states, then the two
    arrays of each update's log. Its tape also works out the regime's inputs for the step after.

    Attributes:
        states: How each state is carried, by name.
        swapped: The names of those whose next values are outputs.
        returned: How many outputs are the caller's.
    """

    run_name = "step of a stream"
    lowering_type = CarryingLowering
    can_follow = False  # whether `following` means anything

    def _lower(self, lowering: Lowering, typed: Graph, inputs: Sequence[View]) -> list[View]:
        assert isinstance(lowering, CarryingLowering)
        self.graph, sources = optimize(typed, self._backend), self._binding.carried
        for name, index in sources.items():
            check_dtype(self._binding, name, typed.outputs[index].dtype)
        results, self.states = lowering.carry(self.graph, inputs, sources)
        self.swapped = [name for name, state in self.states.items() if state.way is Way.SWAPPED]
        self._updated = [(i, n, s.scatter) for i, (n, s) in enumerate(self.states.items()) if s.scatter]
        returned = [view for index, view in enumerate(results) if index not in sources.values()]
        self.returned = len(returned)
        kept = [results[sources[name]] for name in self.swapped]
        kept += [view for state in self.states.values() for view in state.log]
        self._next_shapes = {name: results[index].shape for name, index in sources.items()}
        # The arrays of one step serve the next if these sizes stay the same.
        footprint = [size for state in self.states.values() for size in state.room]
        footprint += [size for view in kept for size in view.shape]
        self._footprint, self.reported = len(footprint), [*footprint, *self._following()]
        return lowering.own([*returned, *kept])

    def _following(self) -> list[int]:
        """Return the regime's inputs once the states are renewed, or none if those cannot be in it."""
        layouts, words = self.signature.layouts, []
        for name, shape in self._next_shapes.items():
            if len(shape) != len(layouts[name].shape):
                return []
            if name not in self.signature.positions and not all(map(is_surely, shape, layouts[name].shape)):
                return []
        for name in self.signature.positions:
            if name in self._next_shapes:
                words += [*self._next_shapes[name], *dense_strides(self._next_shapes[name])]
            else:
                words += [*layouts[name].shape, *layouts[name].strides]
        self.can_follow = True
        return words

    def footprint(self, sizing: Sizing) -> "array[int]":
        """Return the sizes of all the arrays that the stream keeps."""
        start = self.program.reported.start
        return sizing.block[start : start + self._footprint]

    def following(self, sizing: Sizing) -> "array[int]":
        """Return the regime's inputs for the next step, if its other inputs are laid out as this one's."""
        return sizing.block[self.program.reported.start + self._footprint : self.program.reported.stop]

    def shapes(self, sizing: Sizing) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the states after a step."""
        return sizing.values.of(self._next_shapes)

    def undo(self, arrays: Sequence[Any], outputs: Sequence[np.ndarray]) -> None:
        """Take back the updates of a step that did not end. This is safe to repeat."""
        logs = outputs[len(outputs) - 2 * len(self._updated) :]
        for (number, name, node), indices, before in zip(self._updated, logs[::2], logs[1::2], strict=True):
            if arrays[self.slot_of[CHANGED]][number]:
                state, attrs = arrays[self.slot_of[name]], {**node.attrs, "reduction": "none"}
                if node.op == "scatter_along_axis":
                    indices = np.broadcast_to(indices, before.shape)
                type = [TensorType(state.dtype, state.shape)]
                np.copyto(state, run_reference(op_of(node), [state, indices, before], attrs, type)[0])
        if self._updated:
            arrays[self.slot_of[CHANGED]].fill(False)

    def _fall_back(
        self,
        failed: frozenset[Hashable],
        engine: Engine,
        sizing: Sizing,
        arrays: list[Any],
        outputs: list[Any],
    ) -> list[np.ndarray]:
        self.undo(arrays, outputs)
        return super()._fall_back(failed, engine, sizing, arrays, outputs)
