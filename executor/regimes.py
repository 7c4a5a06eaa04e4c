"""The plans of one graph: a bounded number, each for a regime of inputs."""

import contextlib
import time
from collections.abc import Hashable, Mapping
from threading import get_ident
from typing import NamedTuple

import numpy as np

from treadle.engine.lowlevel import Reads, Recorder, Vars
from treadle.graph import TensorType
from treadle.graph.sizes import Guard
from treadle.host.fork import ProcessLock
from treadle.host.handlers import covering_loops
from treadle.lowering.layout import canonical_strides

from .array.device_array import DeviceArray, DeviceLayout
from .array.ndarray import NDArray
from .layouts import Layout, Names
from .plan import Binding, Cut, Monitor, Plan, Request
from .program.program import Sizing
from .recent import Recent

Input = np.ndarray | NDArray | DeviceArray
Given = Mapping[str, Layout | np.ndarray]
Purpose = tuple[type[Plan], dict[str, np.dtype | None]]  # the kind of plan, and what is fed
_PLANS, _ROUTES = 16, 64  # that are kept
_ATTEMPTS = 3  # at leaving sizes open, each of which is a wasted lowering if the graph cannot take that


class Route(NamedTuple):
    """A plan, its tables for one set of layouts, and the bound variables that a run of it holds."""

    plan: Plan | Cut
    sizing: Sizing
    reads: Vars
    writes: Vars


class _Entry(NamedTuple):
    """A plan, and the runs that it is meant for."""

    plan: Plan | Cut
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


class Regimes:
    """Finds or makes the plan for a run's inputs. A subclass says which sizes are left open."""

    def __init__(self, binding: Binding, monitor: Monitor | None = None) -> None:
        self.binding, self.monitor = binding, monitor
        self.routes: Recent[Route] = Recent(_ROUTES)
        self._entries: list[_Entry] = []  # the last used first; replaced, never changed
        self._obstacles: list[Exception] = []  # those of the latest lowerings in a row that had one
        self._lock, self._keeping = ProcessLock(), ProcessLock()

    @property
    def plans(self) -> list[Plan | Cut]:
        """The plans that are kept."""
        return [entry.plan for entry in self._entries]

    def route(self, key: Hashable, fed: Mapping[str, Input], kind: type[Plan]) -> Route:
        """Return the route for a run on `fed`. `key` stands for its layouts and settings, and for `kind`."""
        routes = self.routes
        if route := routes.get(key):
            return route
        # The last run has left the caches cold, so each further piece of code that runs here costs dearly.
        dtypes: dict[str, np.dtype | None] = {}
        recorder, given, purpose = Recorder.active, {}, (kind, dtypes)
        start = time.perf_counter_ns() if recorder else 0
        for name, array in fed.items():
            dtypes[name], given[name] = array.dtype, array if type(array) is np.ndarray else _layout(array)
        if route := self._find(purpose, given) or self._adopt(purpose, given):
            if recorder:
                recorder.record("sizes", start, time.perf_counter_ns(), get_ident(), "setup", "plan")
        else:
            with self._turn_to_plan():
                route = self._find(purpose, given) or self._add(purpose, fed, given)
        routes.put(key, route)
        return route

    def _turn_to_plan(self) -> contextlib.AbstractContextManager[object]:
        return self._lock()

    def _find(self, purpose: Purpose, given: Given) -> Route | None:
        entries = self._entries
        for entry in entries:
            if entry.purpose == purpose and type(sizing := entry.plan.sized(given)) is Sizing:
                if entry is not entries[0]:
                    self._keep(entry)
                # Not by its constructor, for speed, as in `Tape.run`
                return tuple.__new__(Route, (entry.plan, sizing, entry.reads, entry.writes))
        return None

    def _adopt(self, purpose: Purpose, given: Given) -> Route | None:
        """Return a route by a plan that was made for another purpose, if there is one."""
        return None

    def _enter(self, plan: Plan | Cut, purpose: Purpose, fed: Mapping[str, object]) -> _Entry:
        bound = {name: array._var for name, array in self.binding.arrays.items() if name not in fed}
        writes = {var for name, var in bound.items() if name in plan.mutated}
        self._keep(entry := _Entry(plan, purpose, Reads(set(bound.values()) - writes), tuple(writes)))
        return entry

    @covering_loops
    def _keep(self, entry: _Entry) -> None:
        if entry.plan.request.monitor is self.monitor:
            with self._keeping():
                self._entries = [
                    entry,
                    *[other for other in self._entries if other is not entry][: _PLANS - 1],
                ]

    def _add(self, purpose: Purpose, fed: Mapping[str, Input], given: Given) -> Route:
        plan = self._plan(fed, purpose[0], self._reason(purpose, given))
        entry = self._enter(plan, purpose, fed)
        return Route(plan, plan.sizing, entry.reads, entry.writes)

    def _reason(self, purpose: Purpose, given: Given) -> str:
        """Say why the plan that comes closest to serving this run does not."""
        misses = [
            (entry.plan, entry.plan.sized(given)) for entry in self._entries if entry.purpose == purpose
        ]
        if misses:
            plan, miss = max(misses, key=lambda pair: pair[1].number if isinstance(pair[1], Guard) else -1)
            reason = plan.signature.explain(given, miss if isinstance(miss, Guard) else None)
            return reason + ("".join(f"; sizes could not be left open: {e}" for e in self._obstacles[-1:]))
        if self.monitor:
            return "a monitor was set"
        kind = purpose[0].run_name
        return f"the first {kind} that is given {', '.join(list(given)[:4]) or 'nothing'}"

    def _opened(self, layouts: Mapping[str, Layout]) -> dict[str, Names]:
        """Return the sizes to leave open, for a run that is given these layouts."""
        raise NotImplementedError

    def _plan(self, fed: Mapping[str, Input], kind: type[Plan], why: str) -> Plan | Cut:
        layouts = {name: _layout(array) for name, array in fed.items()}
        opened = self._opened(layouts) if len(self._obstacles) < _ATTEMPTS else {}
        settings = {name: np.array(fed[name]) for name in self.binding.settings if name in fed}
        plan = kind.make(self.binding, Request(layouts, opened, settings, self.monitor), why)
        if opened:
            self._obstacles = [*self._obstacles, plan.obstacle] if plan.obstacle else []
        return plan
