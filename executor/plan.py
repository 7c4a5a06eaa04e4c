"""A graph made ready for inputs of given layouts: typed, partitioned, lowered and compiled."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.engine import Engine, Var
from treadle.graph import Graph, Node, infer, is_deferred
from treadle.lowering import Buffer, Constants, Lowering, ShortcutFailed, Shortcuts, Source, View
from treadle.lowering.cuda import device_input, device_outputs
from treadle.subgraph import Property
from treadle.subgraph.backends import is_built_in
from treadle.subgraph.partitioner import optimize

from .array.device_array import DeviceLayout
from .array.eager import Layout
from .array.ndarray import NDArray
from .derived import Derived, DerivedSlots, Parameter
from .program.program import Program
from .program.tables import replay_kernel
from .random import next_key
from .recent import Recent

Monitor = Callable[[str, np.ndarray], object]


@dataclass(eq=False)
class Binding:
    """What all the plans of an executor share: its arrays, and what was derived from them."""

    graph: Graph
    arrays: Mapping[str, NDArray]
    backend: Sequence[Property]
    requests: Mapping[str, str]  # "write" or "add", for each argument that has a gradient

    def __post_init__(self) -> None:
        self.parameters = {name: Parameter(array) for name, array in self.arrays.items()}
        self.derived: weakref.WeakValueDictionary[Hashable, Derived] = weakref.WeakValueDictionary()
        self.constants = Constants()
        # A pushed run that uses the GPU writes the next of these, so that two at most hold an arena there.
        self.gpu_queues = itertools.cycle([Var(), Var()])


class Plan:
    """The program for one set of input layouts. Inputs in `fed` come with each run; the rest are bound.

    Attributes:
        parameters: The inputs from which something is derived ahead of the run.
        consulted: The inputs whose contents gave a shape or another attribute.
    """

    def __init__(
        self,
        binding: Binding,
        fed: Mapping[str, Layout],
        contents: Callable[[str], np.ndarray],
        monitor: Monitor | None,
        failed: frozenset[Hashable] = frozenset(),
    ) -> None:
        consulted: dict[str, np.ndarray] = {}
        layouts = {name: fed.get(name) or Layout.of(array._data) for name, array in binding.arrays.items()}
        types = {name: layout.type for name, layout in layouts.items()}
        typed = infer(binding.graph, types, contents=lambda name: consulted.setdefault(name, contents(name)))
        self.consulted = frozenset(consulted)
        for node in typed.nodes:
            if is_deferred(node):
                cause = "a shape or an attribute that is not known at bind; is it drawn at random?"
                raise ValueError(f"{node.op} (node {node.name!r}) has {cause}")
        self._binding, self.mutated = binding, typed.mutated
        # Fusion would hide intermediates from a monitor.
        self._backend = [owner for owner in binding.backend if not (monitor and is_built_in(owner))]

        lowering = Lowering(binding.constants)
        inner = (
            n for node in typed.nodes for n in ([node] if node.subgraph is None else node.subgraph.nodes)
        )
        repeatable = not monitor and all(node.pure for node in inner)
        lowering.shortcuts = Shortcuts(before_run=True, during_run=repeatable, failed=failed)
        self._failed, self._fallbacks = failed, Recent[Plan](2)
        self._plan_without = functools.partial(type(self), binding, fed, consulted.__getitem__, monitor)
        lowering.observer = monitor and functools.partial(_observe, lowering, monitor)

        def view_of(name: str) -> View:
            type, strides = layouts[name]
            if isinstance(layouts[name], DeviceLayout):
                return device_input(lowering, name, type, strides)
            return lowering.input(name, type, strides, stable=name not in fed, mutable=name in typed.mutated)

        outputs = self._lower(lowering, typed, [view_of(value.name) for value in typed.inputs])
        self.program = Program(lowering.steps, outputs)
        if len(self.program.tables.units):
            # Load now whatever another shape could need, so that it compiles nothing.
            for name in ("alone", "shared"):
                replay_kernel(name)
            for kernel in lowering.spare_kernels:
                _ = kernel.address
        self.outputs = [(view.shape, view.dtype) for view in outputs]
        self._fill_slots(self.program.slots[: len(self.program.slots) - len(outputs)])

    def _fill_slots(self, slots: Sequence[Buffer]) -> None:
        """Find what each run reads in each slot: a bound array, a derived array or the random key."""
        binding = self._binding
        self.slot_of = {b.origin: slot for slot, b in enumerate(slots) if b.source is Source.INPUT}
        self._key_slots = [slot for slot, b in enumerate(slots) if b.source is Source.RANDOM_KEY]
        bound = {name: array._data for name, array in binding.arrays.items()}
        self._template: list[Any] = [bound.get(b.origin) if b.source is Source.INPUT else None for b in slots]
        # The largest are made first, so that the rest take the memory that their temporaries leave.
        largest_first = sorted(enumerate(slots), key=lambda pair: -pair[1].high)
        derived = {slot: b for slot, b in largest_first if b.source is Source.DERIVED}
        self.parameters: frozenset[str] = frozenset().union(*[b.origin.parameters for b in derived.values()])
        shared = {
            slot: binding.derived.setdefault(b.origin.key, Derived(b, binding.parameters))
            for slot, b in derived.items()
        }
        watched = {name: binding.parameters[name] for name in self.parameters}
        self._derived = DerivedSlots(shared, watched) if shared else None
        aligned = all(array.flags.aligned for array in self._template if array is not None)
        self._run = self.program.run if aligned else self.program.run_on_any

    def _lower(self, lowering: Lowering, typed: Graph, inputs: Sequence[View]) -> list[View]:
        self.graph = optimize(typed, self._backend)
        return self._own(lowering, lowering.inline(self.graph, inputs, outermost=True))

    def _own(self, lowering: Lowering, results: Sequence[View]) -> list[View]:
        return lowering.own(results)

    def arrays(self, fed: Mapping[str, np.ndarray]) -> list[Any]:
        """Return what a run reads. Call this at the push, which is when random numbers are settled."""
        arrays = self._template.copy()
        for name, array in fed.items():
            if name in self.slot_of:
                arrays[self.slot_of[name]] = array
        for slot in self._key_slots:
            arrays[slot] = next_key()
        return arrays

    def execute(
        self, engine: Engine, arrays: list[Any], outputs: list[Any] | None = None
    ) -> list[np.ndarray]:
        """Run inside an engine task that holds the bound arrays' variables."""
        failed = self._derived.fill(engine, arrays) if self._derived else None
        if outputs is None:
            outputs = [np.empty(shape, dtype) for shape, dtype in self.outputs]
        if not failed:
            try:
                self._run(engine, (*arrays, *outputs))
                return outputs
            except ShortcutFailed as failure:
                failed = frozenset([failure.key])
        return self._fall_back(failed, engine, arrays, outputs)

    def _fall_back(
        self, failed: frozenset[Hashable], engine: Engine, arrays: list[Any], outputs: list[Any]
    ) -> list[np.ndarray]:
        """Run the plan that lacks these shortcuts, on the same inputs and the same random key."""
        if (plan := self._fallbacks.get(failed)) is None:
            self._fallbacks.put(failed, plan := self._plan_without(self._failed | failed))
        same = plan._template.copy()
        for name in plan.slot_of.keys() & self.slot_of.keys():
            same[plan.slot_of[name]] = arrays[self.slot_of[name]]
        for slot, source in zip(plan._key_slots, self._key_slots, strict=True):
            same[slot] = arrays[source]
        return plan.execute(engine, same, outputs)


class DevicePlan(Plan):
    """A plan whose outputs stay on the GPU."""

    def _own(self, lowering: Lowering, results: Sequence[View]) -> list[View]:
        return device_outputs(lowering, results)


def _observe(lowering: Lowering, monitor: Monitor, node: Node, views: Sequence[View]) -> None:
    for value, view in zip(node.outputs, views, strict=True):
        lowering.call(functools.partial(_show, monitor, value.name), [view], writes=[])


def _show(monitor: Monitor, name: str, array: np.ndarray) -> None:
    monitor(name, array.copy())
