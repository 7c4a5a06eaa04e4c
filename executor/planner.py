"""An executor's plans: one for the bound arrays, and others for the inputs that runs are given."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from treadle.engine.lowlevel import in_task
from treadle.graph import Graph, cached_property, declared_types, infer, is_pinned, with_plain_sizes
from treadle.graph.names import names_of
from treadle.host.imports import LateModule

from .arguments import check_new_shapes
from .layouts import Layout, Names
from .plan import Binding, Cut, Monitor, Plan
from .program.memory_plan import MemoryPlan
from .recent import Recent
from .regimes import Given, Input, Purpose, Regimes, Route
from .segments.parts import Parts
from .train.plan import TrainingPlan

if TYPE_CHECKING:
    from treadle.subgraph import partitioner
else:
    partitioner = LateModule("treadle.subgraph.partitioner")

_LISTED = 6  # inputs whose shapes an error gives, since a decoder has dozens


class GraphPlanner(Regimes):
    """The plans of a whole graph.

    A size is left open if it has a name, if it is an undeclared one of a model's input, or once its input has
    come with another layout than the bound one. Which are open never changes a result.
    """

    def __init__(self, binding: Binding) -> None:
        super().__init__(binding)
        self._changed: frozenset[str] = frozenset()

    @cached_property
    def parts(self) -> Parts:
        """The plans of the segments, for the runs in which the graph is cut."""
        return Parts(self.binding, self.monitor)

    def _turn_to_plan(self) -> contextlib.AbstractContextManager[object]:
        # A user's property may wait for a task while it plans, so a task must not wait for the planner.
        return contextlib.nullcontext() if in_task() else self._lock()

    def _opened(self, layouts: Mapping[str, Layout]) -> dict[str, Names]:
        binding, declared = self.binding, declared_types(self.binding.graph)
        opened: dict[str, Names] = {}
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
            if any(names) and not is_pinned(variable):
                opened[name] = names
        return opened

    def _plan(self, fed: Mapping[str, Input], kind: type[Plan], why: str) -> Plan | Cut:
        binding = self.binding
        check_new_shapes(
            binding.graph, {name: array.shape for name, array in {**binding.arrays, **fed}.items()}
        )
        try:
            return super()._plan(fed, kind, why)
        except (ValueError, IndexError) as error:
            if not (context := self._shapes_in(fed)) or not (fed or type(error) is ValueError):
                raise
            raise ValueError(f"{context}: {error}") from None

    def _shapes_in(self, fed: Mapping[str, Input]) -> str:
        """Return what an error says of a run's shapes. Only one that the user bound is called bound."""
        binding, declared = self.binding, declared_types(self.binding.graph)
        fed, parts = {**{name: a for name, a in binding.arrays.items() if name in binding.data}, **fed}, []
        for name, array in fed.items():
            if name in binding.data or any(names_of(declared[name].shape)):
                parts.append(f"input {name!r} has shape {array.shape}")
            elif array.shape != (shape := binding.arrays[name].shape):
                parts.append(f"argument {name!r} was bound with shape {shape}, got {array.shape}")
        more = [f"and {len(parts) - _LISTED} more inputs"] if len(parts) > _LISTED + 1 else parts[_LISTED:]
        return "; ".join(parts[:_LISTED] + more)


class Planner(GraphPlanner):
    """The plans of a whole graph, of which those for the bound arrays are made at once."""

    def __init__(self, binding: Binding) -> None:
        super().__init__(binding)
        self.bound_training = self._plan({}, TrainingPlan, "bind, for training") if binding.requests else None
        self.bound = self._plan({}, Plan, "bind")

    @cached_property
    def bound_graph(self) -> Graph:
        """The graph after partitioning, typed as far as the bound shapes allow."""
        if isinstance(self.bound, Cut):
            types = {name: Layout.of(array._data).type for name, array in self.binding.arrays.items()}
            return partitioner.optimize(infer(self.binding.graph, types), self.binding.backend)
        return with_plain_sizes(self.bound.graph) if self.bound.request.opened else self.bound.graph

    @property
    def memory(self) -> MemoryPlan:
        """The memory plan for the bound shapes, or for a graph that is cut, the largest of a segment."""
        bound = self.bound_training or self.bound
        plans = [bound, *self.parts.plans()] if isinstance(bound, Cut) else [bound]
        return max((plan.sizing for plan in plans), key=lambda sizing: sizing.arena_bytes).memory

    def watch(self, monitor: Monitor | None) -> None:
        """Plan with this monitor from now on."""
        self.monitor, self._entries, self.routes = monitor, [], Recent(self.routes.size)
        vars(self).pop("parts", None)

    def _adopt(self, purpose: Purpose, given: Given) -> Route | None:
        # The plan for the bound arrays also serves a run that is given others, where their sizes fit.
        bound = {Plan: self.bound, TrainingPlan: self.bound_training}.get(purpose[0])
        if bound is None or self.monitor or not bound.parameters.isdisjoint(given):
            return None
        if not any(entry.plan is bound and entry.purpose == purpose for entry in self._entries):
            self._enter(bound, purpose, given)
        return self._find(purpose, given)
