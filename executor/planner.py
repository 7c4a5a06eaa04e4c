"""An executor's plans: one for the bound arrays, and a bounded number for other regimes of inputs."""

import contextlib
import time
from collections.abc import Hashable, Iterable, Mapping
from hashlib import sha256
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from treadle.engine.lowlevel import Recorder, Vars, in_task
from treadle.graph import Graph, TensorType, cached_property, declared_types, is_pinned, with_plain_sizes
from treadle.graph.names import names_of
from treadle.graph.sizes import Guard
from treadle.host.fork import ProcessLock
from treadle.lowering.layout import canonical_strides

from .arguments import check_new_shapes
from .array.device_array import DeviceArray, DeviceLayout
from .array.ndarray import NDArray
from .array.snapshots import snapshot_of
from .layouts import Layout, Names
from .plan import Binding, Monitor, Plan, Request
from .program.program import Sizing
from .recent import Recent
from .train.plan import TrainingPlan

Input = np.ndarray | NDArray | DeviceArray
Purpose = tuple[Any, ...]  # the kind of plan, the names that are fed, and the digests of those consulted
_KEPT = 16  # plans, and as many routes
_ATTEMPTS = 3  # at leaving sizes open, each of which is a wasted lowering if the graph cannot take that


class Route(NamedTuple):
    """A plan, its tables for one set of layouts, and the bound variables that a run of it holds."""

    plan: Plan
    sizing: Sizing
    reads: Vars
    writes: Vars


class _Entry(NamedTuple):
    """A plan, and the runs that it is meant for."""

    plan: Plan
    purpose: Purpose
    reads: Vars
    writes: Vars


def _layout(array: Input) -> Layout:
    if type(array) is np.ndarray:
        return Layout.of(array)
    if isinstance(array, DeviceArray):
        return DeviceLayout(
            TensorType(array.dtype, array.shape), canonical_strides(array.shape, array._strides)
        )
    return Layout.of(array._data if isinstance(array, NDArray) else array)


class Planner:
    """Finds or makes the plan for a run's inputs.

    A size is left open if it has a name, if it is an undeclared one of a model's input, or once its input has
    come with another layout than the bound one. Which are open never changes a result.
    """

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.routes: Recent[Route] = Recent(_KEPT)
        self.monitor: Monitor | None = None
        self._entries: list[_Entry] = []  # the last used first; replaced, never changed
        self._consulted: tuple[str, ...] = ()  # the inputs whose values decide shapes
        self._changed: frozenset[str] = frozenset()
        self._obstacles: list[Exception] = []  # those of the latest lowerings in a row that had one
        self._runs, self._lock, self._keeping = binding.shared.tally.runs, ProcessLock(), ProcessLock()
        self.bound_training = (
            self._plan({}, TrainingPlan, {}, "bind, for training") if binding.requests else None
        )
        self.bound = self._plan({}, Plan, {}, "bind")

    @cached_property
    def bound_graph(self) -> Graph:
        """The typed graph after partitioning, for the bound shapes."""
        return with_plain_sizes(self.bound.graph) if self.bound.request.opened else self.bound.graph

    def watch(self, monitor: Monitor | None) -> None:
        """Plan with this monitor from now on."""
        self.monitor, self._entries, self.routes = monitor, [], Recent(_KEPT)

    def _digests(self, fed: Mapping[str, Input], contents: dict[str, np.ndarray]) -> list[bytes]:
        """Hash the inputs that decide shapes: all the weights before a detector's boxes may be among them."""
        self._read(names := self._consulted, fed, contents)
        return [sha256(contents[name].tobytes()).digest() for name in names]

    def _read(
        self, names: Iterable[str], fed: Mapping[str, Input], contents: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Add to `contents`, and return it. Each input is read once, so that a plan and its key agree."""
        arrays = {name: fed.get(name, self.binding.arrays[name]) for name in names if name not in contents}
        if own := {name: array for name, array in arrays.items() if isinstance(array, NDArray)}:
            contents |= snapshot_of(own)
        contents |= {name: np.array(array) for name, array in arrays.items() if name not in own}
        return contents

    def route(self, key: Hashable, fed: Mapping[str, Input], kind: type[Plan]) -> Route:
        """Return the route for a run on `fed`. `key` stands for the layouts in it, and for `kind`."""
        next(self._runs)
        routes = self.routes
        contents: dict[str, np.ndarray] = {}
        digests = self._digests(fed, contents) if self._consulted else ()
        if route := routes.get((key, *digests) if digests else key):
            return route
        start, purpose = time.perf_counter_ns(), (kind, frozenset(fed), *digests)
        given = {name: array if type(array) is np.ndarray else _layout(array) for name, array in fed.items()}
        if route := self._find(purpose, given):
            if recorder := Recorder.active:
                recorder.record("sizes", start, time.perf_counter_ns(), get_ident(), "setup", "plan")
        else:
            # Planning may wait for a task that writes an input, so a task must not wait for the planner.
            with contextlib.nullcontext() if in_task() else self._lock():
                route = self._find(purpose, given) or self._add(purpose, fed, kind, contents)
            digests = digests if len(digests) == len(self._consulted) else self._digests(fed, contents)
        routes.put((key, *digests) if digests else key, route)
        return route

    def _find(self, purpose: Purpose, given: Mapping[str, Layout | np.ndarray]) -> Route | None:
        entries = self._entries
        for entry in entries:
            if entry.purpose == purpose and type(sizing := entry.plan.sized(given)) is Sizing:
                if entry is not entries[0]:
                    self._keep(entry)
                return Route(entry.plan, sizing, entry.reads, entry.writes)
        bound = self._bound_for(purpose)
        if bound is None or any(entry.plan is bound and entry.purpose == purpose for entry in entries):
            return None
        self._keep(entry := self._entry(bound, purpose, given))
        return (
            Route(bound, sizing, entry.reads, entry.writes)
            if type(sizing := bound.sized(given)) is Sizing
            else None
        )

    def _bound_for(self, purpose: Purpose) -> Plan | None:
        """Return the plan for the bound arrays, if it also serves such a run where the sizes fit."""
        bound = {Plan: self.bound, TrainingPlan: self.bound_training}.get(purpose[0])
        if bound is None or self.monitor or self._consulted or not bound.parameters.isdisjoint(purpose[1]):
            return None
        return bound

    def _entry(self, plan: Plan, purpose: Purpose, fed: Mapping[str, object]) -> _Entry:
        bound = {name: array._var for name, array in self.binding.arrays.items() if name not in fed}
        writes = {var for name, var in bound.items() if name in plan.mutated}
        return _Entry(plan, purpose, tuple(set(bound.values()) - writes), tuple(writes))

    def _keep(self, entry: _Entry) -> None:
        if entry.plan.request.monitor is self.monitor:
            with self._keeping():
                self._entries = [
                    entry,
                    *[other for other in self._entries if other is not entry][: _KEPT - 1],
                ]

    def _add(
        self,
        purpose: Purpose,
        fed: Mapping[str, Input],
        kind: type[Plan],
        contents: dict[str, np.ndarray],
    ) -> Route:
        reason = self._reason(purpose, {name: _layout(array) for name, array in fed.items()})
        plan = self._plan(fed, kind, contents, reason)
        if len(purpose) - 2 != len(self._consulted):
            purpose = (*purpose[:2], *self._digests(fed, contents))
        self._keep(entry := self._entry(plan, purpose, fed))
        return Route(plan, plan.sizing, entry.reads, entry.writes)

    def _reason(self, purpose: Purpose, layouts: Mapping[str, Layout]) -> str:
        """Say why the plan that comes closest to serving this run does not."""
        misses = [
            (entry.plan, entry.plan.sized(layouts)) for entry in self._entries if entry.purpose == purpose
        ]
        if misses:
            plan, miss = max(misses, key=lambda pair: pair[1].number if isinstance(pair[1], Guard) else -1)
            reason = plan.signature.explain(layouts, miss if isinstance(miss, Guard) else None)
            return reason + ("".join(f"; sizes could not be left open: {e}" for e in self._obstacles[-1:]))
        if self._consulted:
            return f"shapes depend on the values of {', '.join(self._consulted[:4])}"
        if self.monitor:
            return "a monitor was set"
        kind = {Plan: "run", TrainingPlan: "training run"}.get(purpose[0], "run with outputs on the GPU")
        return f"the first {kind} that is given {', '.join(list(layouts)[:4]) or 'nothing'}"

    def _opened(self, layouts: Mapping[str, Layout]) -> dict[str, Names]:
        """Return the sizes to leave open, for a run that is given these layouts."""
        binding, declared = self.binding, declared_types(self.binding.graph)
        opened: dict[str, Names] = {}
        if len(self._obstacles) >= _ATTEMPTS:
            return opened
        bound = {name: Layout.of(binding.arrays[name]._data) for name in layouts}
        self._changed |= {name for name, layout in layouts.items() if tuple(layout) != bound[name]}
        for variable in binding.graph.inputs:
            name, stated = variable.name, declared[variable.name].shape
            rank = len(layouts[name].shape) if name in layouts else binding.arrays[name].ndim
            has_changed = name in self._changed and name in layouts
            names = list(names_of(stated) or [None] * rank)
            if not (has_changed or name in binding.data or (any(names) and not binding.data)):
                continue
            free = [
                stated is None or stated[axis] is None or (has_changed and not axis) for axis in range(rank)
            ]
            names = [names[axis] or f"{name}.shape[{axis}]" if free[axis] else None for axis in range(rank)]
            if any(names) and not is_pinned(variable) and name not in self._consulted:
                opened[name] = names
        return opened

    def _plan(
        self, fed: Mapping[str, Input], kind: type[Plan], contents: dict[str, np.ndarray], why: str
    ) -> Plan:
        binding = self.binding
        check_new_shapes(
            binding.graph, {name: array.shape for name, array in {**binding.arrays, **fed}.items()}
        )
        layouts = {name: _layout(array) for name, array in fed.items()}
        request = Request(
            layouts, self._opened(layouts), lambda name: self._read([name], fed, contents)[name], self.monitor
        )
        try:
            plan = kind.make(binding, request, why)
        except (ValueError, IndexError) as error:
            if not (context := self._shapes_in(fed)) or not (fed or type(error) is ValueError):
                raise
            raise ValueError(f"{context}: {error}") from None
        if request.opened:
            self._obstacles = [*self._obstacles, plan.obstacle] if plan.obstacle else []
        self._consulted = tuple(sorted({*self._consulted, *plan.consulted}))
        return plan

    def _shapes_in(self, fed: Mapping[str, Input]) -> str:
        """Return what an error says of a run's shapes. Only one that the user bound is called bound."""
        binding, declared = self.binding, declared_types(self.binding.graph)
        fed, parts = {**{name: a for name, a in binding.arrays.items() if name in binding.data}, **fed}, []
        for name, array in fed.items():
            if name in binding.data or any(names_of(declared[name].shape)):
                parts.append(f"input {name!r} has shape {array.shape}")
            elif array.shape != (shape := binding.arrays[name].shape):
                parts.append(f"argument {name!r} was bound with shape {shape}, got {array.shape}")
        return "; ".join(parts)
