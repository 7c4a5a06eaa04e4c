"""What the streams of one model have in common, if they carry the same outputs to the same inputs."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from treadle.engine.lowlevel import Vars, in_task
from treadle.graph import Graph, TensorType, about
from treadle.host.fork import ProcessLock
from treadle.subgraph.backends import resolve_backend

from ..arguments import bind_arrays, by_name, check_names, check_new_shapes, conformed, with_free_batches
from ..array.checks import snapshot
from ..array.device_array import DeviceArray
from ..array.device_array import asarray as device_asarray
from ..array.ndarray import NDArray
from ..plan import Binding
from ..planner import GraphPlanner
from ..shared import Shared
from .pairs import Zeros, check_types, open_sizes
from .steps import Arrays, CutStep, State, Step


class Carrying:
    """A graph, its parameters and its pairs, with the plans that its streams share.

    Attributes:
        sources: For each carried input, the position of the output that it comes from.
    """

    def __init__(
        self, graph: Graph, params: Mapping[str, NDArray], shared: Shared, sources: Mapping[str, int],
        input_types: Mapping[str, TensorType], output_types: Mapping[str, TensorType],
    ) -> None:  # fmt: skip
        self._graph, self._params, self._shared, self._types = graph, params, shared, input_types
        self.sources, outputs = sources, graph.list_outputs()
        self._results = {name: output_types[outputs[index]] for name, index in sources.items()}
        for name, index in sources.items():
            check_types(name, input_types[name], outputs[index], self._results[name])
        self.input_names = [name for name in input_types if name not in sources]
        self.output_names = [name for index, name in enumerate(outputs) if index not in sources.values()]
        self._dtypes = {name: np.dtype(input_types[name].dtype) for name in self.input_names}
        self._zeros: dict[str, Zeros] = {}
        self._planner: GraphPlanner | None = None
        self._lock = ProcessLock()

    def initial(self, values: Mapping[str, ArrayLike] | None) -> Arrays:
        """Return copies of the first values that a user has given, and see that the others can be zeros."""
        given = by_name(values, list(self.sources), {}, "carried input")
        check_names(given, self.sources, "carried input")
        for name in self.sources:
            if name not in given and name not in self._zeros:
                self._zeros[name] = Zeros(self._graph, name, self._types[name], self._results[name])
        arrays = {}
        for name, value in given.items():
            with about(f"input {name!r}"):
                arrays[name] = np.array(conformed(value, np.dtype(self._types[name].dtype)), order="C")
        check_new_shapes(self._graph, {name: array.shape for name, array in arrays.items()})
        return arrays

    def start(self, initial: Mapping[str, np.ndarray], fed: Arrays) -> State:
        """Return a new first state, for a step that is given these inputs."""
        known = {**fed, **initial}
        shapes = {name: known[name].shape for name in (*self.input_names, *self.sources) if name in known}
        sizes = open_sizes(self._types, shapes)
        return State(
            {n: initial[n].copy() if n in initial else self._zeros[n].array(sizes) for n in self.sources}
        )

    def conform(self, inputs: Any, named: Mapping[str, Any], borrow: bool) -> tuple[Arrays, Vars]:
        """Check a step's inputs. Return their memory, and the variables of the NDArrays among them.

        With `borrow` the step ends before the caller goes on, so NumPy arrays need no copy.
        """
        given, dtypes = named if inputs is None else inputs, self._dtypes
        if borrow and type(given) is dict and len(given) == len(dtypes) and (inputs is None or not named):
            for name, x in given.items():
                if type(x) is not np.ndarray or x.dtype is not dtypes.get(name) or not x.flags.aligned:
                    break
            else:
                return given, ()
        if len(dtypes) == 1 and hasattr(inputs, "__array__"):
            inputs = [inputs]
        given = by_name(inputs, self.input_names, named, "input")
        if carried := [name for name in given if name in self.sources]:
            raise ValueError(
                f"input {carried[0]!r} is carried by the stream; give its first value in initial"
            )
        check_names(given, self.input_names, "input")
        if missing := [name for name in dtypes if name not in given]:
            raise ValueError(f"missing input {', '.join(map(repr, missing))}")
        fed, held = {}, []
        for name, value in given.items():
            with about(f"input {name!r}"):
                if not isinstance(value, NDArray) and _is_on_device(value):
                    value = device_asarray(value).numpy()
                value = conformed(value, dtypes[name])
            if isinstance(value, NDArray):
                value = value if value._data.flags.aligned else value.copy()
                held.append(value._var)
                fed[name] = value._data
            else:
                fed[name] = value.copy() if not value.flags.aligned else value if borrow else snapshot(value)
        return fed, tuple(held)

    def step(self, state: State, fed: Arrays) -> Step | CutStep:
        """Return the step from a state, ready to run."""
        next(self._shared.tally.runs)
        return state.step(self._planner, fed) if self._planner else self._first_step(state, fed)

    def _first_step(self, state: State, fed: Arrays) -> Step | CutStep:
        with contextlib.nullcontext() if in_task() else self._lock():
            if self._planner is None:
                # Only the examples' types matter, and zeros that nobody reads take no memory.
                examples = {n: NDArray(np.zeros(x.shape, x.dtype)) for n, x in (fed | state.views()).items()}
                graph = with_free_batches(self._graph, {name: x.shape for name, x in examples.items()})
                arrays = bind_arrays(graph, {**self._params, **examples})
                more: Any = {"data": frozenset(examples), "shared": self._shared, "carried": self.sources}
                planner = GraphPlanner(Binding(graph, arrays, resolve_backend(None), {}, **more))
                step = state.step(planner, fed)  # inputs that are refused must not become the examples
                self._planner = planner
                return step
        return state.step(self._planner, fed)


def _is_on_device(value: object) -> bool:
    # Not hasattr on our own arrays: reading their interface would wait for them.
    return type(value) is DeviceArray or hasattr(value, "__cuda_array_interface__")
