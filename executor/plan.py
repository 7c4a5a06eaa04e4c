"""A graph made ready for a regime of input layouts: typed, partitioned, lowered and compiled."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from treadle.engine import Engine, Var
from treadle.graph import Graph, Node, infer, is_deferred
from treadle.graph.sizes import Guard, peek, pin
from treadle.kernels import Kernel
from treadle.lowering import Buffer, Constants, Lowering, ShortcutFailed, Shortcuts, Source, Step, View
from treadle.lowering.cuda import device_input, device_outputs
from treadle.lowering.steps import kernels_of
from treadle.subgraph import Property
from treadle.subgraph.backends import is_built_in
from treadle.subgraph.partitioner import optimize

from .array.device_array import DeviceLayout
from .array.ndarray import NDArray
from .derived import Derived, DerivedSlots, Parameter
from .layouts import Layout, Names, Signature, lower_openly
from .program.frame import Frames, run_on_any
from .program.program import Program, Sizing
from .random import next_key
from .statistics import Tally, span

_FALLBACKS = 4  # that a plan keeps

Monitor = Callable[[str, np.ndarray], object]


class Shared:
    """What executors may have in common, if each name is bound to one array in them all: a model's do."""

    def __init__(self) -> None:
        self.parameters: dict[str, Parameter] = {}
        self.derived: weakref.WeakValueDictionary[Hashable, Derived] = weakref.WeakValueDictionary()
        self.constants, self.frames, self.tally = Constants(), Frames(), Tally()


@dataclass(eq=False)
class Binding:
    """What all the plans of an executor share: its arrays, and what was derived from them."""

    graph: Graph
    arrays: Mapping[str, NDArray]
    backend: Sequence[Property]
    requests: Mapping[str, str]  # "write" or "add", for each argument that has a gradient
    data: Collection[str] = ()  # the inputs that are known to change with each run, as a model's do
    shared: Shared = field(default_factory=Shared)

    def __post_init__(self) -> None:
        for name, array in self.arrays.items():
            if name not in self.data:
                self.shared.parameters.setdefault(name, Parameter(array))
        # A pushed run that uses the GPU writes the next of these, so that two at most hold an arena there.
        self.gpu_queues = itertools.cycle([Var(), Var()])


class Request(NamedTuple):
    """What a plan is made for.

    Attributes:
        fed: The layouts of the inputs that come with each run. The others are the bound arrays.
        opened: The sizes that the plan should leave open.
        contents: Gives the array of an input on which a shape or another attribute depends.
        failed: The shortcuts to do without.
    """

    fed: Mapping[str, Layout]
    opened: Mapping[str, Names]
    contents: Callable[[str], np.ndarray]
    monitor: Monitor | None
    failed: frozenset[Hashable] = frozenset()


class Plan:
    """The program for one regime of input layouts.

    Attributes:
        graph: The typed graph after partitioning, whose sizes may be symbolic.
        sizing: The program's tables for the layouts that it was lowered for.
        parameters: The inputs from which something is derived ahead of the run.
        consulted: The arrays of the inputs whose contents gave a shape or another attribute.
        obstacle: The error that kept the sizes from being left open, if any.
    """

    obstacle: Exception | None = None

    @classmethod
    def make(cls, binding: Binding, request: Request, reason: str) -> Self:
        """Lower the graph, and count that for this reason."""
        start = time.perf_counter()
        layouts = {name: request.fed.get(name) or Layout.of(a._data) for name, a in binding.arrays.items()}
        plan, obstacle = lower_openly(functools.partial(cls, binding, request), layouts, request.opened)
        plan.obstacle = obstacle
        binding.shared.tally.lowered(reason, time.perf_counter() - start)
        return plan

    def __init__(self, binding: Binding, request: Request, signature: Signature[str]) -> None:
        self._binding, self.signature = binding, signature
        self.consulted: dict[str, np.ndarray] = {}
        self.request = request._replace(contents=self.consulted.__getitem__)
        self._fallbacks: list[Plan] = []
        # Fusion would hide intermediates from a monitor.
        self._backend = [owner for owner in binding.backend if not (request.monitor and is_built_in(owner))]
        lowering = Lowering(binding.shared.constants)
        with span("plan", "lower"):
            outputs = self._emit(lowering, self._typed(request.contents))
            steps = lowering.steps
            signature.regime.close()
        _load_kernels(steps, lowering.spare_kernels)
        with span("plan", "tables"):
            self.program = Program(steps, outputs, signature.regime)
            self.sizing = self.program.sized_within()
            self._fill_slots(self.program.slots[: len(self.program.slots) - len(outputs)])

    def _typed(self, contents: Callable[[str], np.ndarray]) -> Graph:
        layouts = self.signature.layouts

        def consult(name: str) -> np.ndarray:
            pin(layouts[name].shape)
            return self.consulted.setdefault(name, contents(name))

        types = {name: layout.type for name, layout in layouts.items()}
        folds = bool(self._backend) and not self.request.monitor  # as simplification would
        typed = infer(self._binding.graph, types, contents=consult, fold_shapes=folds)
        for node in typed.nodes:
            if is_deferred(node):
                cause = "a shape or an attribute that is not known at bind; is it drawn at random?"
                raise ValueError(f"{node.op} (node {node.name!r}) has {cause}")
        return typed

    def _emit(self, lowering: Lowering, typed: Graph) -> list[View]:
        fed, _, _, monitor, failed = self.request
        self.mutated = typed.mutated
        inner = (
            n for node in typed.nodes for n in ([node] if node.subgraph is None else node.subgraph.nodes)
        )
        repeatable = not monitor and all(node.pure for node in inner)
        lowering.shortcuts = Shortcuts(before_run=True, during_run=repeatable, failed=failed)
        lowering.observer = monitor and functools.partial(_observe, lowering, monitor)

        def view_of(name: str) -> View:
            if isinstance(layout := self.signature.layouts[name], DeviceLayout):
                return device_input(lowering, name, *layout)
            stable = name not in fed and name not in self._binding.data
            return lowering.input(name, *layout, stable=stable, mutable=name in typed.mutated)

        return self._lower(lowering, typed, [view_of(value.name) for value in typed.inputs])

    def sized(self, fed: Mapping[str, Layout | np.ndarray]) -> Sizing | Guard | None:
        """Return the tables for these layouts. If there are none, return the failed guard, if any."""
        if (inputs := self.signature.inputs(fed)) is None:
            return None
        is_own = inputs == self.sizing.values.inputs and self.signature.regime.only is None
        return self.sizing if is_own else self.program.sized(inputs)

    def _fill_slots(self, slots: Sequence[Buffer]) -> None:
        """Find what each run reads in each slot: a bound array, a derived array or the random key."""
        binding = self._binding
        self.slot_of = {b.origin: slot for slot, b in enumerate(slots) if b.source is Source.INPUT}
        self._key_slots = [slot for slot, b in enumerate(slots) if b.source is Source.RANDOM_KEY]
        bound = {name: array._data for name, array in binding.arrays.items()}
        self._template: list[Any] = [bound.get(b.origin) if b.source is Source.INPUT else None for b in slots]
        # The largest are made first, so that the rest take the memory that their temporaries leave.
        largest_first = sorted(enumerate(slots), key=lambda pair: -peek(pair[1].high))
        derived = {slot: b for slot, b in largest_first if b.source is Source.DERIVED}
        self.parameters: frozenset[str] = frozenset().union(*[b.origin.parameters for b in derived.values()])
        made = {
            slot: binding.shared.derived.setdefault(b.origin.key, Derived(b, binding.shared.parameters))
            for slot, b in derived.items()
        }
        watched = {name: binding.shared.parameters[name] for name in self.parameters}
        self._derived = DerivedSlots(made, watched) if made else None
        aligned = all(array.flags.aligned for array in self._template if array is not None)
        self._run = (
            binding.shared.frames.run if aligned else functools.partial(run_on_any, binding.shared.frames.run)
        )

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
        self, engine: Engine, sizing: Sizing, arrays: list[Any], outputs: list[Any] | None = None
    ) -> list[np.ndarray]:
        """Run inside an engine task that holds the bound arrays' variables."""
        failed = self._derived.fill(engine, arrays) if self._derived else None
        if outputs is None:
            outputs = [np.empty(shape, dtype) for shape, dtype in sizing.outputs]
        if not failed:
            try:
                self._run(engine, sizing, (*arrays, *outputs))
                return outputs
            except ShortcutFailed as failure:
                failed = frozenset([failure.key])
        return self._fall_back(failed, engine, sizing, arrays, outputs)

    def _fall_back(
        self,
        failed: frozenset[Hashable],
        engine: Engine,
        sizing: Sizing,
        arrays: list[Any],
        outputs: list[Any],
    ) -> list[np.ndarray]:
        """Run the plan that lacks these shortcuts, on the same inputs and the same random key."""
        request, failed = self.request, self.request.failed | failed
        fed = {
            name: sizing.values.of(self.signature.layouts[name]) for name in (*request.fed, *request.opened)
        }
        found = ((plan, plan.sized(fed)) for plan in self._fallbacks if plan.request.failed == failed)
        plan, other = next((pair for pair in found if isinstance(pair[1], Sizing)), (None, None))
        if plan is None or not isinstance(other, Sizing):
            reason = "a shortcut would have changed the answer for these values"
            plan = self.make(self._binding, request._replace(fed=fed, failed=failed), reason)
            self._fallbacks, other = [plan, *self._fallbacks[: _FALLBACKS - 1]], plan.sizing
        same = plan._template.copy()
        for name in plan.slot_of.keys() & self.slot_of.keys():
            same[plan.slot_of[name]] = arrays[self.slot_of[name]]
        for slot, source in zip(plan._key_slots, self._key_slots, strict=True):
            same[slot] = arrays[source]
        return plan.execute(engine, other, same, outputs)


class DevicePlan(Plan):
    """A plan whose outputs stay on the GPU."""

    def _own(self, lowering: Lowering, results: Sequence[View]) -> list[View]:
        return device_outputs(lowering, results)


def _load_kernels(steps: Sequence[Step], spares: Iterable[Kernel]) -> None:
    """Load or compile what the steps call, and what another shape could need, so that it compiles nothing."""
    kernels = {kernel.key: kernel for kernel in kernels_of(steps)}
    if kernels:
        kernels |= {
            kernel.key: kernel for kernel in (Kernel("replay", "alone"), Kernel("replay", "shared"), *spares)
        }
    for kernel in (*[Kernel("sizing", name) for name in ("evaluate", "group", "load")], *kernels.values()):
        if not kernel.is_loaded:
            with span("compile", kernel.key[1]):
                _ = kernel.address
    for step in steps:
        if load := getattr(step.function, "load", None):  # the GPU's kernels
            with span("compile", step.name):
                load()


def _observe(lowering: Lowering, monitor: Monitor, node: Node, views: Sequence[View]) -> None:
    for value, view in zip(node.outputs, views, strict=True):
        lowering.call(functools.partial(_show, monitor, value.name), [view], writes=[])


def _show(monitor: Monitor, name: str, array: np.ndarray) -> None:
    monitor(name, array.copy())
