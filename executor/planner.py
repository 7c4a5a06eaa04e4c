"""An executor's plans: one for the bound arrays, and a bounded number for other inputs."""

from collections.abc import Hashable, Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from treadle.engine.lowlevel import Vars
from treadle.graph import TensorType

from .arguments import check_new_shapes
from .array.device_array import DeviceArray, DeviceLayout
from .array.eager import Layout
from .array.ndarray import NDArray
from .array.snapshots import snapshot_of
from .plan import Binding, Monitor, Plan
from .recent import Recent
from .train.plan import TrainingPlan

Input = np.ndarray | NDArray | DeviceArray

_KEPT = 16


class Route(NamedTuple):
    """A plan, and the bound variables that a run of it holds."""

    plan: Plan
    reads: Vars
    writes: Vars


def _layout(array: Input) -> Layout:
    if isinstance(array, DeviceArray):
        return DeviceLayout(TensorType(array.dtype, array.shape), array._strides)
    return Layout.of(array._data if isinstance(array, NDArray) else array)


class Planner:
    """Finds or makes the plan for a run's inputs."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.routes: Recent[Route] = Recent(_KEPT)
        self.monitor: Monitor | None = None
        self._consulted: tuple[str, ...] = ()  # the inputs whose values decide shapes
        self.bound_training = self._plan({}, TrainingPlan, {}) if binding.requests else None
        self.bound = self._plan({}, Plan, {})

    def watch(self, monitor: Monitor | None) -> None:
        """Plan with this monitor from now on."""
        self.monitor, self.routes = monitor, Recent(_KEPT)

    def _key(self, layouts: Hashable, fed: Mapping[str, Input], contents: dict[str, np.ndarray]) -> Hashable:
        if not (names := self._consulted):
            return layouts
        self._read(names, fed, contents)
        # A digest, since all the weights in front of a detector's boxes may be among them.
        return layouts, *[sha256(contents[name].tobytes()).digest() for name in names]

    def _read(
        self, names: Sequence[str], fed: Mapping[str, Input], contents: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Add to `contents`, and return it. Each input is read once, so that a plan and its key agree."""
        arrays = {name: fed.get(name, self.binding.arrays[name]) for name in names if name not in contents}
        if own := {name: array for name, array in arrays.items() if isinstance(array, NDArray)}:
            contents |= snapshot_of(own)
        contents |= {name: np.array(array) for name, array in arrays.items() if name not in own}
        return contents

    def route(self, layouts: Hashable, fed: Mapping[str, Input], kind: type[Plan]) -> Route:
        """Return the route for the arrays in `fed`. `layouts` stands for them all, and for `kind`."""
        routes = self.routes
        contents: dict[str, np.ndarray] = {}
        if route := routes.get(self._key(layouts, fed, contents) if self._consulted else layouts):
            return route
        plan = {Plan: self.bound, TrainingPlan: self.bound_training}.get(kind)
        if plan is None or not self._suits(plan, fed):
            plan = self._plan(fed, kind, contents)
        bound = {name: array._var for name, array in self.binding.arrays.items() if name not in fed}
        writes = {var for name, var in bound.items() if name in plan.mutated}
        route = Route(plan, tuple(set(bound.values()) - writes), tuple(writes))
        routes.put(self._key(layouts, fed, contents), route)
        return route

    def _suits(self, bound: Plan, fed: Mapping[str, Input]) -> bool:
        if self.monitor or self._consulted or not bound.parameters.isdisjoint(fed):
            return False
        if any(isinstance(array, DeviceArray) for array in fed.values()):
            return False
        return all(_layout(array) == _layout(self.binding.arrays[name]) for name, array in fed.items())

    def _plan(self, fed: Mapping[str, Input], kind: type[Plan], contents: dict[str, np.ndarray]) -> Plan:
        check_new_shapes(self.binding.graph, {name: array.shape for name, array in fed.items()})
        layouts = {name: _layout(array) for name, array in fed.items()}
        try:
            plan = kind(
                self.binding, layouts, lambda name: self._read([name], fed, contents)[name], self.monitor
            )
        except (ValueError, IndexError) as error:
            bound = self.binding.arrays
            changed = [
                f"argument {name!r} was bound with shape {bound[name].shape}, got {array.shape}"
                for name, array in fed.items()
                if array.shape != bound[name].shape
            ]
            if not changed:
                raise
            raise ValueError(f"{'; '.join(changed)}: {error}") from None
        self._consulted = tuple(sorted({*self._consulted, *plan.consulted}))
        return plan
