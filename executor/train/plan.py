"""A training plan: the forward and the backward pass in one program and one arena, with a pause between."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from treadle.engine import Engine
from treadle.graph import Graph, differentiate, flatten, for_training, state_names
from treadle.graph.sizes import symbolic_parts
from treadle.lowering import Lowering, Shortcuts, Source, View
from treadle.lowering.layout import dense_strides
from treadle.ops.parts import add_to
from treadle.subgraph.backends import is_built_in
from treadle.subgraph.partitioner import optimize

from ..plan import Plan
from ..program.frame import Frame
from ..program.program import Sizing

_UNUSED = np.empty(0)  # stands in the slots that only the backward pass touches


class TrainingPlan(Plan):
    """The two passes share a frame, so their tasks must all write one variable.

    Inputs are keyed ("head", output number) and ("gradient", argument name) besides the arguments' names.
    """

    is_training = True
    run_name = "training run"

    def _lower(self, lowering: Lowering, typed: Graph, inputs: Sequence[View]) -> list[View]:
        count, requests = len(typed.outputs), self._binding.requests
        lowering.shortcuts = Shortcuts()  # no second program could share the frame
        self.repeatable = not typed.mutated
        training = for_training(flatten(typed))
        backward = differentiate(training, training.outputs[:count], list(requests))
        self.mutated, self.has_gradient = training.mutated, backward.has_gradient

        properties = [owner for owner in self._backend if not owner.inference_only]
        whole = type(typed)([*training.outputs, *backward.saved], training.inputs, state_names(training))
        self.graph = optimize(whole, properties)
        named = dict(zip([value.name for value in typed.inputs], inputs, strict=True))
        for name in self.mutated.union(requests):
            named[name].derivation = None  # it changes with every step
        for name in self.mutated:
            if not self._binding.arrays[name]._data.flags.writeable:
                raise ValueError(f"state {name!r} is updated in training, but its array is read-only")
        lowering.mutable.update(named[name].buffer for name in self.mutated)
        results = lowering.inline(self.graph, inputs)
        # The caller may change an output, so the backward pass must not read it.
        outputs = [lowering.copy(view, lowering.empty(view.shape, view.dtype)) for view in results[:count]]

        lowering.pause()
        heads = [_dense_input(lowering, ("head", number), view) for number, view in enumerate(outputs)]
        saved = results[len(training.outputs) :]
        self.needed = {view.buffer.origin for view in saved if view.buffer.source is Source.INPUT}
        found = lowering.inline(
            optimize(backward.graph, [*filter(is_built_in, properties)]), [*heads, *saved], outermost=True
        )
        gradients = dict(zip(requests, found, strict=True))
        self.gradient_shapes = {name: view.shape for name, view in gradients.items()}
        self.open_gradient_shapes = {n: s for n, s in self.gradient_shapes.items() if symbolic_parts(s)}
        self._written = [name for name, request in requests.items() if request == "write"]
        for name in [name for name, request in requests.items() if request == "add"]:
            total = _dense_input(lowering, ("gradient", name), gradients[name])
            add_to(lowering, total, gradients[name])
        self._count = count
        return lowering.own([*outputs, *(gradients[name] for name in self._written)])

    @cached_property
    def _backward_inputs(self) -> dict[Any, int]:
        return {key: slot for key, slot in self.slot_of.items() if type(key) is tuple}

    @cached_property
    def _states(self) -> list[int]:
        return [slot for name, slot in self.slot_of.items() if name in self.mutated]

    def forward(
        self, engine: Engine, frame: Frame, sizing: Sizing, arrays: list[Any], outputs: Sequence[np.ndarray]
    ) -> None:
        """Run up to the pause, leaving in the frame what backward needs. An error changes no state."""
        if self._derived:
            self._derived.fill(engine, arrays)
        slots = [*arrays, *outputs, *[_UNUSED] * len(self._written)]
        for slot in self._backward_inputs.values():
            slots[slot] = _UNUSED
        states = [(state := arrays[slot], state.copy()) for slot in self._states]
        try:
            self._on_any(frame.run)(engine, sizing, tuple(slots), slice(self.program.pause))
        except Exception:
            for state, before in states:
                np.copyto(state, before)
            raise

    def backward(
        self,
        engine: Engine,
        frame: Frame,
        sizing: Sizing,
        arrays: list[Any],
        heads: Sequence[np.ndarray],
        gradients: Mapping[str, np.ndarray],
        again: bool,
    ) -> None:
        """Run from the pause. That uses up the activations, so to go `again` they are first made anew."""
        if again:
            copies = [
                a.copy() if b.origin in self.mutated else a
                for a, b in zip(arrays, self.program.slots, strict=False)
            ]
            blanks = [np.empty(*result) for result in sizing.outputs[: self._count]]
            self.forward(engine, frame, sizing, copies, blanks)
        slots = [*arrays, *[_UNUSED] * self._count, *map(gradients.__getitem__, self._written)]
        for (kind, key), slot in self._backward_inputs.items():
            slots[slot] = heads[key] if kind == "head" else gradients[key]
        self._on_any(frame.run)(engine, sizing, tuple(slots), slice(self.program.pause, None))


def _dense_input(lowering: Lowering, key: Hashable, like: View) -> View:
    return lowering.input(key, like.type, dense_strides(like.shape))
