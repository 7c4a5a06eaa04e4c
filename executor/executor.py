"""A graph bound to arrays."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from treadle import engine as engines
from treadle.engine import Engine, Var, lowlevel
from treadle.engine.lowlevel import BUSY, MemoryVar, Recovery, Vars, call, call_at_once, submit
from treadle.graph import Graph, about, as_shape, state_names
from treadle.subgraph.backends import Backend, resolve_backend

from . import arguments
from .arguments import BoundArrays, Named, by_name, check_names
from .array.checks import snapshot
from .array.device_array import DeviceArray, device_empty
from .array.device_array import asarray as device_asarray
from .array.ndarray import NDArray, assign_together, zeros
from .array.snapshots import Together
from .plan import Binding, Cut, DevicePlan, Monitor, Plan
from .planner import Planner
from .program.memory_plan import MemoryPlan
from .program.program import Sizing
from .regimes import Route
from .segments.whole import CutRun
from .shared import Shared
from .statistics import Statistics
from .train.plan import TrainingPlan
from .train.trainer import OutputGradients, Trainer

if TYPE_CHECKING:  # only so that a bare `Executor` is a whole annotation
    import typing_extensions

    G = typing_extensions.TypeVar("G", bound=Graph, default=Any)
else:
    G = TypeVar("G", bound=Graph)  # Symbol, which this layer does not know


def _binding(
    graph: Graph,
    arrays: Mapping[str, ArrayLike],
    grad_req: str | Named[str],
    backend: Backend | None,
    engine: Engine | None,
    **more: Any,
) -> Binding:
    if engine is not None and not isinstance(engine, Engine):
        raise TypeError(f"expected a ThreadedEngine or a NaiveEngine, got {engine!r}")
    bound, properties = arguments.bind_arrays(graph, arrays), resolve_backend(backend)
    return Binding(graph, bound, properties, arguments.gradient_requests(graph, bound, grad_req), **more)


def bind_model(
    graph: G,
    params: Mapping[str, ArrayLike],
    inputs: Mapping[str, ArrayLike],
    grad_req: str | Named[str] = "null",
    backend: Backend | None = None,
    engine: Engine | None = None,
    shared: Shared | None = None,
) -> "Executor[G]":
    """Bind a graph whose `inputs` are only examples, so that their sizes are left open from the start."""
    more = {"data": frozenset(inputs), "shared": shared or Shared()}
    executor = object.__new__(Executor)
    executor._start(_binding(graph, {**params, **inputs}, grad_req, backend, engine, **more), engine)
    return executor


class Executor(Generic[G]):
    """A graph with an array for each input, ready to run. Make one with `Symbol.bind` or `simple_bind`.

    Inputs given to a run stand in for the bound arrays during that run only.
    """

    def __init__(
        self,
        graph: G,
        arrays: Mapping[str, ArrayLike],
        grad_req: str | Named[str] = "null",
        backend: Backend | None = None,
        engine: Engine | None = None,
    ) -> None:
        self._start(_binding(graph, arrays, grad_req, backend, engine), engine)
        if isinstance(self._planner.bound, Cut):
            _ = self.symbol  # nothing is lowered before a run, but shapes that cannot fit are refused now

    def _start(self, binding: Binding, engine: Engine | None) -> None:
        self._graph, self._arrays, self._engine = binding.graph, binding.arrays, engine
        self._dtypes = {name: array.dtype for name, array in self._arrays.items()}
        # A run may use a NumPy array where it lies if it has this dtype. A state is always copied.
        self._as_is = {n: d for n, d in self._dtypes.items() if n not in state_names(self._graph)}
        self._planner, self._runs = Planner(binding), binding.shared.tally.runs
        self._trainer = Trainer(binding)
        self._outputs: list[NDArray] = []

    def _rebound(self, arrays: Mapping[str, NDArray]) -> "Executor[G]":
        """Return an executor like this one on other arrays."""
        other, old = object.__new__(Executor), self._planner.binding
        other._start(Binding(self._graph, arrays, old.backend, old.requests, old.data), self._engine)
        return other

    # What is bound

    @property
    def arg_dict(self) -> BoundArrays:
        """The arguments by name. Change one in place: `ex.arg_dict["w"][...] = values`."""
        return BoundArrays({name: self._arrays[name] for name in self._graph.list_arguments()})

    @property
    def aux_dict(self) -> BoundArrays:
        """The auxiliary states by name."""
        return BoundArrays({name: self._arrays[name] for name in self._graph.list_auxiliary_states()})

    @property
    def grad_dict(self) -> BoundArrays:
        """The gradients, by the names of the arguments that have one."""
        return BoundArrays(self._trainer.gradients)

    @property
    def outputs(self) -> list[NDArray]:
        """The results of the latest `forward`."""
        return list(self._outputs)

    @property
    def symbol(self) -> G:
        """The typed graph after partitioning, for the bound shapes."""
        return cast(G, self._planner.bound_graph)

    @property
    def memory(self) -> MemoryPlan:
        """The memory plan for the bound shapes: with gradients, that of a forward and a backward pass."""
        return self._planner.memory

    def statistics(self) -> Statistics:
        """Return how often the graph has run and has been lowered, with the reason for each lowering."""
        binding = self._planner.binding
        return binding.shared.tally.read(binding.shared.frames.arena_bytes + self._trainer.frame.arena_bytes)

    def copy_params_from(
        self, params: Named[ArrayLike] = None, /, allow_extra: bool = False, **named: ArrayLike
    ) -> None:
        """Overwrite arguments and auxiliary states. If any is refused, none is changed."""
        given = by_name(params, list(self._arrays), named)
        if not allow_extra:
            check_names(given, self._arrays)
        values = {name: self._conform(name, given[name]) for name in self._arrays if name in given}
        for name, value in values.items():
            if value.shape != (shape := self._arrays[name].shape):
                raise ValueError(f"argument {name!r}: expected shape {shape}, got {value.shape}")
        goals = {name: self._arrays[name] for name in values if values[name] is not self._arrays[name]}
        for name, goal in goals.items():
            if not goal._data.flags.writeable:
                raise ValueError(f"argument {name!r}: this array is read-only")
        assign_together(self._engine or engines.get(), [(goal, values[name]) for name, goal in goals.items()])

    def reshape(
        self, shapes: Named[int | Sequence[int]] = None, /, **named: int | Sequence[int]
    ) -> "Executor[G]":
        """Return an executor with zeros of new shapes for some inputs, sharing all the other arrays."""
        given = by_name(shapes, self._graph.list_arguments(), named)
        check_names(given, self._arrays)
        arrays = dict(self._arrays)
        for name, shape in given.items():
            with about(f"argument {name!r}"):
                if None in (sizes := as_shape(shape)):
                    raise ValueError(f"expected every size, got {shape}")
            if sizes != arrays[name].shape:
                arrays[name] = zeros(sizes, arrays[name].dtype)
        arguments.check_new_shapes(self._graph, {name: arrays[name].shape for name in given})
        other = self._rebound(arrays)
        for name, gradient in self.grad_dict.items():
            if arrays[name] is self._arrays[name] and gradient.shape == arrays[name].shape:
                other._trainer.gradients[name] = gradient
        return other

    def set_monitor_callback(self, callback: Monitor | None) -> None:
        """Have each run call `callback(name, array)` with every node's result, in order. None stops it."""
        if callback is not None and not callable(callback):
            raise TypeError(f"expected a function of a name and an array, or None, got {callback!r}")
        self._planner.watch(callback)

    def __copy__(self) -> "Executor[G]":
        other = object.__new__(Executor)
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Executor[G]":
        """Bind the same graph to copies of the arrays and of the gradients."""
        trainer, originals = self._trainer, Together(self._arrays)
        originals.update({(name,): gradient for name, gradient in trainer.gradients.items()})
        copies = copy.deepcopy(originals, memo)
        other = self._rebound({name: copies[name] for name in self._arrays})
        other._trainer.gradients.update({name: copies[name,] for name in trainer.gradients})
        other._trainer.fed = trainer.fed
        other._planner.watch(self._planner.monitor)
        return other

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an executor cannot be pickled; pickle its symbol and arg_dict, or a Model, and bind again"
        )

    # Running

    def run(self, inputs: Named[ArrayLike] = None, /, **named: ArrayLike) -> list[np.ndarray]:
        """Run the graph and return its outputs as new NumPy arrays. Many threads may call this at once."""
        engine = self._engine or engines.get()
        if type(inputs) is dict and not named:
            fed: dict[str, Any] = {**inputs}
        else:
            fed = named if inputs is None else by_name(inputs, self._graph.list_arguments(), named)
        # This is `_prepare` for NumPy arrays that need no conversion, the case in which microseconds count.
        key: list[object] = [Plan]
        for name, x in fed.items():
            if type(x) is not np.ndarray or x.dtype is not self._as_is.get(name) or not x.flags.aligned:
                route, fed, _ = self._prepare(fed, {}, borrow=True)
                break
            key += name, x.shape, x.strides
        else:
            next(self._runs)
            route = self._planner.route(tuple(key), fed, Plan)
        plan, sizing, reads, writes = route
        if type(plan) is Plan:
            args = engine, sizing, plan.arrays(fed)
            if sizing.is_instant and not writes:
                outputs = call_at_once(engine, plan.execute, args, reads)
                if outputs is not BUSY:
                    return outputs
            work = functools.partial(plan.execute, *args)
        else:
            work = functools.partial(self._cut_run(route, fed).outputs, engine)
        return call(engine, work, reads, writes, "run")

    def _cut_run(self, route: Route, fed: Mapping[str, Any]) -> CutRun:
        assert isinstance(route.plan, Cut)
        return CutRun(self._planner.parts, route.plan, fed)

    def _wait_for(self, route: Route, fed: Mapping[str, Any]) -> list[np.ndarray]:
        """Run a graph that is cut. Only then are the shapes of its outputs known."""
        engine = self._engine or engines.get()
        work = functools.partial(self._cut_run(route, fed).outputs, engine)
        return call(engine, work, route.reads, route.writes, "forward")

    async def run_async(self, inputs: Named[ArrayLike] = None, /, **named: ArrayLike) -> list[np.ndarray]:
        """As `run`, under trio or asyncio."""
        route, fed, _ = self._prepare(inputs, named, borrow=False)
        plan, sizing, reads, writes = route
        if isinstance(plan, Plan):
            run = functools.partial(plan.execute, sizing=sizing, arrays=plan.arrays(fed))
        else:
            run = functools.partial(self._cut_run(route, fed).outputs)
        engine = await lowlevel.wait_for_room(self._engine)
        work, limit = functools.partial(run, engine), self._gpu_limit(plan)
        return await lowlevel.call_async(engine, work, reads, writes + limit, "run", limit)

    def forward(
        self, inputs: Named[ArrayLike] = None, /, is_train: bool = False, **named: ArrayLike
    ) -> list[NDArray]:
        """Push a run and return its outputs at once, as new NDArrays.

        With `is_train`, batch norm uses and records the batch's statistics, dropout drops, and `backward`
        may follow. If the graph has sizes that follow from values, this waits for the run.
        """
        kind, engine = TrainingPlan if is_train else Plan, self._engine or engines.get()
        route, fed, given = self._prepare(inputs, named, borrow=False, kind=kind)
        plan, sizing, reads, states = route
        if isinstance(plan, Plan):
            outputs = [NDArray(np.empty(*result)) for result in sizing.outputs[: len(self._graph.outputs)]]
            if isinstance(plan, TrainingPlan):
                self._trainer.forward(engine, plan, sizing, plan.arrays(fed), outputs, reads, states, given)
            else:
                self._push(plan, sizing, plan.arrays(fed), {x._var: x._data for x in outputs}, reads, states)
        elif is_train:
            work = self._cut_run(route, fed).forward
            outputs = [*map(NDArray, self._trainer.forward_cut(engine, plan, work, reads, states, given))]
        else:
            outputs = [*map(NDArray, self._wait_for(route, fed))]
        self._outputs = outputs
        return list(outputs)

    def forward_on_device(self, inputs: Named[ArrayLike] = None, /, **named: ArrayLike) -> list[DeviceArray]:
        """As `forward` for inference, but the outputs are new arrays on the GPU."""
        route, fed, _ = self._prepare(inputs, named, borrow=False, kind=DevicePlan)
        plan, sizing, reads, states = route
        if isinstance(plan, Cut):
            return [*map(device_asarray, self._wait_for(route, fed))]
        outputs = [device_empty(*result) for result in sizing.outputs]
        self._push(plan, sizing, plan.arrays(fed), {x._var: x._window.memory for x in outputs}, reads, states)
        return outputs

    def _push(
        self,
        plan: Plan,
        sizing: Sizing,
        arrays: list[Any],
        outputs: Mapping[Var, object],
        reads: Vars,
        states: Vars,
    ) -> None:
        """Push an inference run that fills `outputs`, which holds each one's memory by its variable."""
        engine, limit = self._engine or engines.get(), self._gpu_limit(plan)
        work = functools.partial(plan.execute, engine, sizing, arrays, list(outputs.values()))
        recovery = Recovery(states, contains=True) if states else None
        submit(engine, work, reads, (*states, *outputs, *limit), "forward", limit, recovery)

    def _gpu_limit(self, plan: Plan | Cut) -> Vars:
        """Return the variable that limits runs on the GPU; none in a task, whose followers may hold it."""
        is_limited = plan.program.uses_device and not lowlevel.in_task()
        binding = self._planner.binding
        return (binding.gpu_queues[next(binding.gpu_runs) % len(binding.gpu_queues)],) if is_limited else ()

    def backward(self, out_grads: OutputGradients = None) -> None:
        """Push the gradients of the last training forward into `grad_dict`, and return at once.

        `out_grads` holds the gradient of each output (an array alone for one). It defaults to ones.
        """
        self._trainer.backward(self._engine or engines.get(), out_grads)

    def _prepare(
        self, inputs: Named[Any], named: Mapping[str, Any], borrow: bool, kind: type[Plan] = Plan
    ) -> tuple[Route, dict[str, Any], Mapping[str, Any]]:
        """Check the inputs. Return their route with all the variables of a run, their memory, and themselves.

        With `borrow` the run ends before the caller goes on, so NumPy arrays need no copy.
        """
        if type(inputs) is not dict or named:
            inputs = by_name(inputs, self._graph.list_arguments(), named) if inputs is not None else named
        fed: dict[str, Any] = {}
        shared: dict[str, Any] = {}
        key: list[Any] = [kind]
        copied = 0  # the bytes of NumPy arrays that a pushed run keeps alive
        for name, value in inputs.items():
            if type(value) is not np.ndarray or value.dtype is not self._dtypes.get(name):
                # Not hasattr on our own arrays: reading their interface would wait for them.
                if type(value) is DeviceArray or hasattr(value, "__cuda_array_interface__"):
                    shared[name] = value = self._conform_on_device(name, value, kind)
                    fed[name] = value._window.memory
                    key += name, DeviceArray, value.shape, value._strides
                    continue
                value = self._conform(name, value)
            if type(value) is NDArray:
                shared[name] = value = value if value._data.flags.aligned else value.copy()
                value = value._data
            elif name not in self._as_is or not value.flags.aligned:
                value = value.copy()
            elif not borrow:
                value = snapshot(value)
            if not borrow and name not in shared:
                copied += value.nbytes
            fed[name] = value
            key += name, value.shape, value.strides
        given = {**fed, **shared} if shared else fed
        next(self._runs)
        plan, sizing, reads, writes = self._planner.route(tuple(key), given, kind)
        if shared:
            updated = [array for name, array in shared.items() if name in plan.mutated]
            if not all(array._data.flags.writeable for array in updated):
                raise ValueError("a state that the graph updates was given as a read-only array")
            for name in plan.mutated.intersection(shared):
                if shared[name] is not inputs[name]:
                    raise TypeError(
                        f"state {name!r} is updated in place: expected aligned {self._dtypes[name]}"
                    )
            writes = tuple({*writes, *(array._var for array in updated)})
            reads = tuple({*reads, *(array._var for array in shared.values())}.difference(writes))
            if isinstance(plan, Cut):  # whose segments hand values on in main memory
                fed |= {name: x.numpy() for name, x in shared.items() if isinstance(x, DeviceArray)}
        return Route(plan, sizing, (*reads, MemoryVar(copied)) if copied else reads, writes), fed, given

    def _conform_on_device(self, name: str, value: object, kind: type[Plan]) -> DeviceArray:
        check_names([name], self._arrays)
        with about(f"argument {name!r}"):
            if kind is TrainingPlan or name in state_names(self._graph):
                raise TypeError(
                    "expected an array on the host for training or for a state, got one on the GPU"
                )
            array = device_asarray(value)
            if array.dtype != self._dtypes[name]:
                raise TypeError(f"expected {self._dtypes[name]}, got {array.dtype} on the GPU")
        return array

    def _conform(self, name: str, value: ArrayLike) -> NDArray | np.ndarray:
        if type(value) is NDArray and value.dtype is self._dtypes.get(name):
            return value
        check_names([name], self._arrays)
        with about(f"argument {name!r}"):
            return arguments.conformed(value, self._dtypes[name])


def segment_graphs(executor: Executor[Any]) -> list[Graph] | None:
    """For a graph that is cut, return the partitioned graphs that runs have planned. Otherwise None."""
    planner = executor._planner
    return [plan.graph for plan in planner.parts.plans()] if isinstance(planner.bound, Cut) else None
