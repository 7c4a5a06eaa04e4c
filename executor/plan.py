"""A graph made ready for a regime of input layouts: typed, partitioned, lowered and compiled."""

import functools
import gc
import itertools
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np

from treadle.engine import Engine, Var
from treadle.graph import (
    Graph,
    Node,
    TensorType,
    bodies_of,
    cached_property,
    constant,
    infer,
    is_deferred,
    op_of,
    state_names,
)
from treadle.graph.sizes import Guard, peek
from treadle.host.collector import collector_paused
from treadle.host.imports import LateModule
from treadle.host.paging import release_heap
from treadle.kernels import Kernel, load_all
from treadle.lowering import Buffer, Lowering, ShortcutFailed, Shortcuts, Source, Step, View
from treadle.lowering.cuda import device_input, device_outputs
from treadle.lowering.steps import kernels_of
from treadle.subgraph import Property
from treadle.subgraph.backends import is_built_in, is_default

from .array.device_array import DeviceLayout
from .array.ndarray import NDArray
from .cutting import needs_cutting
from .derived import DerivedSlots, Parameter
from .layouts import Layout, Names, Signature, lower_openly
from .program.frame import run_on_any
from .program.program import Program, Sizing
from .random import next_key
from .saved.cache import Entries, Lowered, digest_of
from .saved.rows import RESTORED, Unsavable
from .shared import Shared
from .statistics import span

if TYPE_CHECKING:
    from treadle.subgraph import partitioner, repeats
else:
    partitioner = LateModule("treadle.subgraph.partitioner")
    repeats = LateModule("treadle.subgraph.repeats")

_FALLBACKS = 4  # that a plan keeps
LEAST_SAVED = 2**20  # bytes of parameters

Monitor = Callable[[str, np.ndarray], object]


@dataclass(eq=False)
class Binding:
    """What all the plans of an executor share: its arrays, and what was derived from them."""

    graph: Graph
    arrays: Mapping[str, NDArray]
    backend: Sequence[Property]
    requests: Mapping[str, str]  # "write" or "add", for each argument that has a gradient
    data: Collection[str] = ()  # the inputs that are known to change with each run, as a model's do
    shared: Shared = field(default_factory=Shared)
    settings: frozenset[str] = frozenset()  # the inputs whose contents a plan is made for
    carried: Mapping[str, int] = field(default_factory=dict)  # for a stream: the output that each state is

    def __post_init__(self) -> None:
        for name, array in self.arrays.items():
            if name not in self.data:
                self.shared.parameters.setdefault(name, Parameter(array))
        # A pushed run that uses the GPU writes the next of these, so that two at most hold an arena there.
        self.gpu_queues, self.gpu_runs = (Var(), Var()), itertools.count()

    @cached_property
    def digest(self) -> bytes | None:
        """What names the graph's saved plans. Only a sizeable model on the default backend has any."""
        size = sum(array.nbytes for name, array in self.arrays.items() if name not in self.data)
        is_plain = self.data and not self.settings and is_default(self.backend)
        return digest_of(self.graph) if is_plain and size >= LEAST_SAVED else None

    @cached_property
    def layers(self) -> "repeats.Layers[Graph] | None":
        """The graph's repeated layers, if it has any and its backend fuses nothing across them."""
        layers = repeats.Layers(self.graph) if is_default(self.backend) and not self.settings else None
        return layers if layers and layers.pieces else None

    @cached_property
    def needs_cutting(self) -> bool:
        """Whether some size follows from values, whatever the shapes."""
        return needs_cutting(self.graph, self.settings)


class Request(NamedTuple):
    """What a plan is made for.

    Attributes:
        fed: The layouts of the inputs that come with each run. The others are the bound arrays.
        opened: The sizes that the plan should leave open.
        settings: The contents of the inputs that are attributes.
        failed: The shortcuts to do without.
    """

    fed: Mapping[str, Layout]
    opened: Mapping[str, Names]
    settings: Mapping[str, np.ndarray]
    monitor: Monitor | None
    failed: frozenset[Hashable] = frozenset()


class _Guarded:
    """Something that holds for one regime of input layouts.

    Attributes:
        sizing: The program's tables for the layouts that it was made for.
        parameters: The inputs from which something is derived ahead of the run.
        mutated: The inputs that a run may update.
        obstacle: The error that kept the sizes from being left open, if any.
    """

    request: Request
    signature: Signature[str]
    program: Program
    sizing: Sizing
    parameters: frozenset[str] = frozenset()
    mutated: frozenset[str]
    obstacle: Exception | None = None

    def sized(self, fed: Mapping[str, Layout | np.ndarray]) -> Sizing | Guard | None:
        """Return the tables for these layouts. If there are none, return the failed guard, if any."""
        if (inputs := self.signature.inputs(fed)) is None:
            return None
        is_own = inputs == self.sizing.values.inputs and self.signature.regime.only is None
        return self.sizing if is_own else self.program.sized(inputs)


class Cut(_Guarded):
    """The finding that a graph cannot be one program in a regime. Its own has only the guards.

    Attributes:
        driven: The names of the branches and loops that cannot be part of a program.
    """

    def __init__(
        self, request: Request, signature: Signature[str], mutated: frozenset[str], driven: Iterable[Node]
    ) -> None:
        self.request, self.signature, self.mutated = request, signature, mutated
        self.driven = frozenset(node.name for node in driven)
        signature.regime.close()
        _load_kernels([], [])
        self.program = Program([], [], signature.regime)
        self.sizing = self.program.sized_within()


class Plan(_Guarded):
    """The program for one regime of input layouts."""

    is_training = False
    _is_lowered = False  # rather than restored, which leaves no garbage
    run_name = "run"  # what the reason for a lowering calls a run of it
    lowering_type = Lowering
    reported: Sequence[int] = ()  # further sizes for the program's tape to work out

    @classmethod
    def make(cls, binding: Binding, request: Request, reason: str) -> "Self | Cut":
        """Lower the graph, and count that for this reason."""
        start = time.perf_counter()
        with binding.shared.prefaulting(binding.graph):
            plan = cls._restore_or_lower(binding, request)
        if isinstance(plan, Plan):
            binding.shared.tally.lowered(reason, time.perf_counter() - start)
        if isinstance(plan, Plan) and binding.shared.is_large:
            plan._shed()
        return plan

    @classmethod
    def _restore_or_lower(cls, binding: Binding, request: Request) -> "Self | Cut":
        layouts = _layouts(binding, request)
        entries = _entries(binding, request, layouts) if cls is Plan else None
        plan: Self | Cut | None = cls._restored(binding, request, entries) if entries else None
        if plan is None:
            lower = functools.partial(cls._lower_or_cut, binding, request)
            plan, obstacle = lower_openly(lower, layouts, request.opened, request.settings)
            plan.obstacle = obstacle
            if (lowered := vars(plan).pop("_lowered", None)) and entries and not obstacle:
                with collector_paused():
                    entries.keep(plan.signature, lowered)
        return plan

    @classmethod
    def _lower_or_cut(cls, binding: Binding, request: Request, signature: Signature[str]) -> "Self | Cut":
        graph = binding.graph
        mutated = state_names(graph) if cls.is_training else graph.mutated
        if binding.needs_cutting:
            return Cut(request, signature, mutated, [])
        with span("plan", "infer"), collector_paused():
            layers = None if cls.is_training or request.monitor else binding.layers
            optimised = layers and layers.optimised(_types(signature), binding.backend)
            typed = optimised if isinstance(optimised, Graph) else _typed(binding, request, signature)
        # In training each round needs a frame of its own, to keep what the backward pass reads.
        if driven := [n for n in typed.nodes if bodies_of(n) and (cls.is_training or is_deferred(n))]:
            return Cut(request, signature, mutated, driven)
        for node in filter(is_deferred, typed.nodes):
            cause = "an attribute that could not be computed from constants and sizes"
            raise ValueError(f"{node.op} (node {node.name!r}) has {cause}")
        return cls(binding, request, signature, typed, is_optimised=typed is optimised)

    def __init__(
        self, binding: Binding, request: Request, signature: Signature[str], typed: Graph, is_optimised: bool
    ) -> None:
        self._binding, self.request, self.signature = binding, request, signature
        self._fallbacks: list[Plan] = []
        # Fusion would hide intermediates from a monitor.
        backend = () if is_optimised else binding.backend
        self._backend = [owner for owner in backend if not (request.monitor and is_built_in(owner))]
        lowering = self.lowering_type(binding.shared.constants)
        with span("plan", "lower"), collector_paused():
            outputs = self._emit(lowering, typed)
            steps = lowering.steps
            signature.regime.close()
        self._lowered = Lowered(steps, outputs, lowering.spare_kernels)  # until `make` has saved it
        lowering.forget()
        self._is_lowered = True
        if is_optimised:  # the layers share their regions' inner graphs, which have the first one's names
            del self.graph
        self._build(self._lowered)

    @classmethod
    def _restored(cls, binding: Binding, request: Request, entries: Entries) -> Self | None:
        with span("plan", "restore"), collector_paused():
            if (found := entries.find()) is None:
                return None
        plan = object.__new__(cls)
        plan._binding, plan.request, plan._fallbacks, plan.mutated = binding, request, [], frozenset()
        plan.signature, lowered = found
        with suppress(OverflowError):  # the tape cannot take these sizes, though plain ones may do
            plan._build(lowered)
            return plan
        return None

    def _build(self, lowered: Lowered) -> None:
        steps, outputs, spares = lowered
        _load_kernels(steps, spares)
        with span("plan", "tables"), collector_paused():
            self.program = Program(steps, outputs, self.signature.regime, self.reported)
            self.sizing = self.program.sized_within()
            self._fill_slots(self.program.slots[: len(self.program.slots) - len(outputs)])

    @cached_property
    def graph(self) -> Graph:
        """The typed graph after partitioning, whose sizes may be symbolic. A lowering sets it."""
        binding, request = self._binding, self.request
        signature = Signature(_layouts(binding, request), request.opened, {})
        return partitioner.optimize(_typed(binding, request, signature), binding.backend)

    def _shed(self) -> None:
        """Give back the memory that planning took, which counts beside a quantised model's weights."""
        for step in self.program.steps:
            step.args = ()  # they are in the tables by now, and a step's buffers keep its constants alive
            if node := step.node:  # an error needs only its origin, not the graph behind it
                step.node = Node(op_of(node), (), {}, (), node.name, node.origin) if step.function else None
        if not self.request.settings and not self.request.monitor:
            vars(self).pop("graph", None)
        if self._is_lowered:
            gc.collect(1)
        release_heap()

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

    def _fill_slots(self, slots: Sequence[Buffer]) -> None:
        """Find what each run reads in each slot: a bound array, a derived array or the random key."""
        binding = self._binding
        self.slot_of = {b.origin: slot for slot, b in enumerate(slots) if b.source is Source.INPUT}
        self._names = [b.origin if b.source is Source.INPUT else None for b in slots]
        self._key_slots = [slot for slot, b in enumerate(slots) if b.source is Source.RANDOM_KEY]
        bound = {name: array._data for name, array in binding.arrays.items()}
        self._template: list[Any] = [bound.get(b.origin) if b.source is Source.INPUT else None for b in slots]
        # The largest are made first, so that the rest take the memory that their temporaries leave.
        largest_first = sorted(enumerate(slots), key=lambda pair: -peek(pair[1].high))
        derived = {slot: b for slot, b in largest_first if b.source is Source.DERIVED}
        self.parameters = frozenset().union(*[b.origin.parameters for b in derived.values()])
        made = binding.shared.derived_for(derived)
        watched = {name: binding.shared.parameters[name] for name in self.parameters}
        self._derived = DerivedSlots(made, watched) if made else None
        self._is_aligned = all(array.flags.aligned for array in self._template if array is not None)
        self._run = self._on_any(binding.shared.frames.run)

    def _on_any(self, run: Callable[..., None]) -> Callable[..., None]:
        """Return a frame's `run`, made to take the bound arrays. All others are aligned when they are fed."""
        return run if self._is_aligned else functools.partial(run_on_any, run)

    def _lower(self, lowering: Lowering, typed: Graph, inputs: Sequence[View]) -> list[View]:
        self.graph = partitioner.optimize(typed, self._backend)
        return self._own(lowering, lowering.inline(self.graph, inputs, outermost=True))

    def _own(self, lowering: Lowering, results: Sequence[View]) -> list[View]:
        return lowering.own(results)

    def template(self, inputs: Mapping[Any, np.ndarray]) -> list[Any]:
        """Return a template for `arrays`, for many runs that have these inputs in common."""
        return [inputs.get(name, array) for name, array in zip(self._names, self._template, strict=True)]

    def arrays(
        self,
        fed: Mapping[str, np.ndarray],
        next_key: Callable[[], np.ndarray] = next_key,
        template: list[Any] | None = None,
    ) -> list[Any]:
        """Return what a run reads. Call this at the push, which is when random numbers are settled."""
        arrays = (template or self._template).copy()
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
        settings = sizing.values.of(self.signature.settings)
        found = (
            (plan, plan.sized(fed | settings)) for plan in self._fallbacks if plan.request.failed == failed
        )
        plan, other = next((pair for pair in found if isinstance(pair[1], Sizing)), (None, None))
        if plan is None or not isinstance(other, Sizing):
            reason = "a shortcut would have changed the answer for these values"
            reason = "a saved plan could not say why it failed" if failed == {RESTORED} else reason
            made = self.make(
                self._binding, request._replace(fed=fed, settings=settings, failed=failed), reason
            )
            plan = cast(Plan, made)  # the same sizes need no cut
            self._fallbacks, other = [plan, *self._fallbacks[: _FALLBACKS - 1]], plan.sizing
        same = plan._template.copy()
        for name in plan.slot_of.keys() & self.slot_of.keys():
            same[plan.slot_of[name]] = arrays[self.slot_of[name]]
        for slot, source in zip(plan._key_slots, self._key_slots, strict=True):
            same[slot] = arrays[source]
        return plan.execute(engine, other, same, outputs)


class DevicePlan(Plan):
    """A plan whose outputs stay on the GPU."""

    run_name = "run with outputs on the GPU"

    def _own(self, lowering: Lowering, results: Sequence[View]) -> list[View]:
        return device_outputs(lowering, results)


def _layouts(binding: Binding, request: Request) -> dict[str, Layout]:
    return {**{name: Layout.of(array._data) for name, array in binding.arrays.items()}, **request.fed}


def _types(signature: Signature[str]) -> dict[str, TensorType]:
    return {name: layout.type for name, layout in signature.layouts.items()}


def _typed(binding: Binding, request: Request, signature: Signature[str]) -> Graph:
    return infer(
        binding.graph,
        _types(signature),
        constants={name: constant(array) for name, array in signature.settings.items()},
        fold_shapes=bool(binding.backend) and not request.monitor,  # as simplification would
    )


def _entries(binding: Binding, request: Request, layouts: Mapping[str, Layout]) -> Entries | None:
    """Return the saved plans that might serve a request, if it is of a kind whose plans are saved."""
    if request.monitor or request.failed or request.settings or binding.digest is None:
        return None
    with suppress(Unsavable):
        return Entries(binding.digest, layouts, request.opened, {*binding.data, *request.fed})
    return None


def _load_kernels(steps: Sequence[Step], spares: Iterable[Kernel]) -> None:
    """Load or compile what the steps call, and what another shape could need, so that it compiles nothing."""
    if kernels := [*kernels_of(steps)]:
        kernels += Kernel("replay", "alone"), Kernel("replay", "shared"), *spares
    sizing = [Kernel("sizing", name) for name in ("evaluate", "group", "load")]
    load_all([*sizing, *kernels], lambda kernel: span("compile", kernel.key[1]))
    for step in steps:
        if load := getattr(step.function, "load", None):  # the GPU's kernels
            with span("compile", step.name):
                load()


def _observe(lowering: Lowering, monitor: Monitor, node: Node, views: Sequence[View]) -> None:
    for value, view in zip(node.outputs, views, strict=True):
        lowering.call(functools.partial(_show, monitor, value.name), [view], writes=[])


def _show(monitor: Monitor, name: str, array: np.ndarray) -> None:
    monitor(name, array.copy())
