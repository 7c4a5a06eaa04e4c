"""A graph bound to arrays."""

import functools
import threading
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from treadle import engine as engines
from treadle.engine import Engine, Var
from treadle.graph import Graph, about, as_shape
from treadle.subgraph import resolve_backend

from ._arrays import checked, converted, snapshot
from ._binding import bind_arrays, by_name, check_names, check_new_shape
from ._eager import Layout
from ._memory import MemoryPlan
from ._ndarray import NDArray, zeros
from ._plan import Binding, Monitor, Plan

_PLANS = 16  # plans kept for other input layouts than the bound ones


class _Route(NamedTuple):
    """A plan, and the bound variables that a run of it holds."""

    plan: Plan
    reads: tuple[Var, ...]
    writes: tuple[Var, ...]


class Executor:
    """A graph with an array for each input, ready to run. Make one with `Symbol.bind` or `simple_bind`.

    Inputs given to a run stand in for the bound arrays during that run only.
    """

    def __init__(
        self, graph: Graph, arrays: Mapping[str, Any], backend: Any = None, engine: Engine | None = None
    ) -> None:
        if engine is not None and not isinstance(engine, Engine):
            raise TypeError(f"expected a ThreadedEngine or a NaiveEngine, got {engine!r}")
        self._graph, self._engine = graph, engine
        self._arrays = bind_arrays(graph, arrays)
        self._dtypes = {name: array.dtype for name, array in self._arrays.items()}
        self._binding = Binding(graph, self._arrays, resolve_backend(backend))
        self._monitor: Monitor | None = None
        self._lock = threading.RLock()
        self._routes: dict[Hashable, _Route] = {}
        self._consulted: tuple[str, ...] = ()
        self._bound = self._plan({})
        self._outputs: list[NDArray] = []

    # What is bound

    @property
    def arg_dict(self) -> Mapping[str, NDArray]:
        """The arguments by name. Change one in place: `ex.arg_dict["w"][...] = values`."""
        return MappingProxyType({name: self._arrays[name] for name in self._graph.list_arguments()})

    @property
    def aux_dict(self) -> Mapping[str, NDArray]:
        """The auxiliary states by name."""
        return MappingProxyType({name: self._arrays[name] for name in self._graph.list_auxiliary_states()})

    @property
    def outputs(self) -> list[NDArray]:
        """The results of the latest `forward`."""
        return list(self._outputs)

    @property
    def symbol(self) -> Any:
        """The typed graph after partitioning, for the bound shapes."""
        return self._bound.graph

    @property
    def memory(self) -> MemoryPlan:
        """The memory plan for the bound shapes."""
        return self._bound.program.memory

    def copy_params_from(
        self, params: Mapping[str, Any] | None = None, /, allow_extra: bool = False, **named: Any
    ) -> None:
        """Overwrite arguments and auxiliary states. If any is refused, none is changed."""
        given = by_name(params, list(self._arrays), named)
        if not allow_extra:
            check_names(given, self._arrays)
        values = {name: self._conform(name, given[name]) for name in self._arrays if name in given}
        for name, value in values.items():
            if value.shape != self._arrays[name].shape:
                raise ValueError(
                    f"argument {name!r}: expected shape {self._arrays[name].shape}, got {value.shape}"
                )
        for name, value in values.items():
            self._arrays[name][...] = value

    def reshape(self, shapes: Mapping[str, Any] | None = None, /, **named: Any) -> "Executor":
        """Return an executor with zeros of new shapes for some inputs, sharing all the other arrays."""
        given = by_name(shapes, self._graph.list_arguments(), named)
        check_names(given, self._arrays)
        arrays = dict(self._arrays)
        for name, shape in given.items():
            if as_shape(shape) != arrays[name].shape:
                arrays[name] = zeros(shape, arrays[name].dtype)
        self._check_shapes({name: arrays[name].shape for name in given})
        other = object.__new__(Executor)
        vars(other).update(vars(self), _arrays=arrays, _routes={}, _outputs=[], _lock=threading.RLock())
        other._binding = Binding(self._graph, arrays, self._binding.backend)
        other._bound = other._plan({})
        return other

    def set_monitor_callback(self, callback: Monitor | None) -> None:
        """Have each run call `callback(name, array)` with every node's result, in order. None stops it."""
        if callback is not None and not callable(callback):
            raise TypeError(f"expected a function of a name and an array, or None, got {callback!r}")
        with self._lock:
            self._monitor = callback
            self._routes = {}

    # Running

    def run(self, inputs: Any = None, /, **named: Any) -> list[np.ndarray]:
        """Run the graph and return its outputs as new NumPy arrays. Many threads may call this at once."""
        engine = self._engine or engines.get()
        plan, arrays, reads, writes = self._prepare(inputs, named, borrow=True)
        return engine._call(functools.partial(plan.execute, engine, arrays), reads, writes, "run")

    async def run_async(self, inputs: Any = None, /, **named: Any) -> list[np.ndarray]:
        """As `run`, under trio or asyncio."""
        engine = self._engine or engines.get()
        plan, arrays, reads, writes = self._prepare(inputs, named, borrow=False)
        await engine._room()
        return await engine._submit(functools.partial(plan.execute, engine, arrays), reads, writes, "run")

    def forward(self, inputs: Any = None, /, is_train: bool = False, **named: Any) -> list[NDArray]:
        """Push a run and return its outputs at once, as new NDArrays."""
        if is_train:
            raise NotImplementedError("Treadle runs graphs for inference only, so is_train must be False")
        engine = self._engine or engines.get()
        plan, arrays, reads, writes = self._prepare(inputs, named, borrow=False)
        outputs = [NDArray(np.empty(shape, dtype)) for shape, dtype in plan.outputs]
        work = functools.partial(plan.execute, engine, arrays, [output._data for output in outputs])
        engine._submit(work, reads, (*writes, *[output._var for output in outputs]), "forward")
        self._outputs = outputs
        return list(outputs)

    def _prepare(
        self, inputs: Any, named: Mapping[str, Any], borrow: bool
    ) -> tuple[Plan, list[Any], Any, Any]:
        """Check the inputs, and return their plan, its arrays, and the variables that it reads and writes."""
        if type(inputs) is not dict or named:
            inputs = by_name(inputs, self._graph.list_arguments(), named) if inputs is not None else named
        fed, shared = {}, {}
        key: list[Any] = []
        for name, value in inputs.items():
            if type(value) is not np.ndarray or value.dtype is not self._dtypes.get(name):
                value = self._conform(name, value)
            if type(value) is NDArray:
                shared[name] = value = value if value._data.flags.aligned else value.copy()
                value = value._data
            elif name in self._graph.mutated or not value.flags.aligned:
                value = value.copy()
            elif not borrow:
                value = snapshot(value)
            fed[name] = value
            key += name, value.shape, value.strides
        route = None if self._consulted else self._routes.get(tuple(key))
        plan, reads, writes = route or self._route(tuple(key), {**fed, **shared})
        if shared:
            updated = [array for name, array in shared.items() if name in self._graph.mutated]
            if not all(array._data.flags.writeable for array in updated):
                raise ValueError("a state that the graph updates was given as a read-only array")
            writes = tuple({*writes, *(array._var for array in updated)})
            reads = tuple({*reads, *(array._var for array in shared.values())}.difference(writes))
        return plan, plan.arrays(fed), reads, writes

    def _conform(self, name: str, value: Any) -> Any:
        check_names([name], self._arrays)
        dtype = self._dtypes[name]
        with about(f"argument {name!r}"):
            if not isinstance(value, NDArray):
                return converted(checked(value), dtype)
            if value.dtype != dtype and not (dtype.kind == "f" or np.can_cast(value.dtype, dtype)):
                raise TypeError(f"expected {dtype}, got {value.dtype}")
            return value if value.dtype == dtype else value.astype(dtype)

    def _check_shapes(self, shapes: Mapping[str, Any]) -> None:
        for variable in self._graph.inputs:
            if variable.name in shapes:
                check_new_shape(variable, self._graph.declared[variable.name], shapes[variable.name])

    def _route(self, layouts: Hashable, fed: Mapping[str, Any]) -> _Route:
        """Find or make the plan for these inputs. Where their values decide shapes, those count too."""

        def key() -> Hashable:
            contents = [np.asarray(fed.get(name, self._arrays[name])).tobytes() for name in self._consulted]
            return (layouts, *contents) if contents else layouts

        if route := self._routes.get(key()):
            return route
        plan = self._bound if self._suits_bound_plan(fed) else self._plan(fed)
        bound = {name: array._var for name, array in self._arrays.items() if name not in fed}
        writes = {var for name, var in bound.items() if name in self._graph.mutated}
        route, found = _Route(plan, tuple(set(bound.values()) - writes), tuple(writes)), key()
        with self._lock:
            self._routes[found] = route
            if len(self._routes) > _PLANS:
                del self._routes[next(iter(self._routes))]
        return route

    def _suits_bound_plan(self, fed: Mapping[str, Any]) -> bool:
        if self._monitor or self._consulted or not self._bound.parameters.isdisjoint(fed):
            return False
        return all(_layout(array) == _layout(self._arrays[name]) for name, array in fed.items())

    def _plan(self, fed: Mapping[str, Any]) -> Plan:
        self._check_shapes({name: array.shape for name, array in fed.items()})
        layouts = {name: _layout(array) for name, array in fed.items()}
        try:
            plan = Plan(
                self._binding, layouts, lambda n: np.array(fed.get(n, self._arrays[n])), self._monitor
            )
        except (ValueError, IndexError) as error:
            changed = [
                f"argument {name!r} was bound with shape {self._arrays[name].shape}, got {array.shape}"
                for name, array in fed.items()
                if array.shape != self._arrays[name].shape
            ]
            if not changed:
                raise
            raise ValueError(f"{'; '.join(changed)}: {error}") from None
        self._consulted = tuple(sorted({*self._consulted, *plan.consulted}))
        return plan


def _layout(array: Any) -> Layout:
    return Layout.of(array._data if isinstance(array, NDArray) else array)
