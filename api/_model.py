"""Models: a symbol together with values for its parameters."""

import contextlib
from collections.abc import Mapping
from os import PathLike
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treadle import formats
from treadle.engine import Engine
from treadle.engine.lowlevel import in_task
from treadle.executor import Executor, NDArray, arguments
from treadle.executor.arguments import Named, Sizes, as_parameter, by_name, check_names, stated_types
from treadle.executor.array.ndarray import zeros
from treadle.executor.array.snapshots import Together, read_together, snapshot_of
from treadle.executor.executor import bind_model
from treadle.graph import Graph, TensorType, about, declared_types, infer, quote, state_names
from treadle.host.fork import ProcessLock
from treadle.subgraph.backends import Backend

from ._symbol import Symbol

Inputs = Named[ArrayLike] | ArrayLike  # an array alone, for a model of one input


class Model:
    """A symbol and its parameters. The variables that `params` leaves out are the inputs.

    NDArrays in `params` are shared and other arrays copied. Names that the symbol does not use are left
    out, so `Model(model.symbol.get_internals()["pool5"], model.params)` is the first part of a model.
    """

    def __init__(self, symbol: Symbol, params: Named[ArrayLike] = None, **named: ArrayLike) -> None:
        if not isinstance(symbol, Symbol):
            raise TypeError(f"expected a Symbol, got {type(symbol).__name__}; td.load reads a model's file")
        given = by_name(params, list(declared_types(symbol)), named, "parameter")
        self._symbol = symbol
        self._params = {
            name: as_parameter(name, given[name], type)
            for name, type in declared_types(symbol).items()
            if name in given
        }
        self._types = self._stated(symbol, {}, {})
        self._inputs = [name for name in declared_types(symbol) if name not in given]
        self._executor: Executor | None = None
        self._lock = ProcessLock()

    @property
    def symbol(self) -> Symbol:
        """The graph."""
        return self._symbol

    @property
    def params(self) -> Mapping[str, NDArray]:
        """The parameters, which all executors share. Change one in place: `model.params["w"][...] = new`."""
        return MappingProxyType(self._params)

    @property
    def input_names(self) -> list[str]:
        """The names of the variables that each run supplies."""
        return list(self._inputs)

    @property
    def input_types(self) -> dict[str, TensorType]:
        """Each input's `.dtype`, and its `.shape` as far as the model states it."""
        types = self._types
        if any(types[name].dtype is None for name in self._inputs):
            types = declared_types(infer(self._symbol, types))
        return {name: TensorType(types[name].dtype, self._types[name].shape) for name in self._inputs}

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs, in the order that `run` returns them."""
        return self._symbol.list_outputs()

    def run(self, inputs: Inputs = None, /, **named: ArrayLike) -> list[np.ndarray]:
        """Return the outputs as new NumPy arrays. The first call binds; many threads may call at once."""
        given = self._complete(inputs, named)
        return (self._executor or self._bind_for(given)).run(given)

    async def run_async(self, inputs: Inputs = None, /, **named: ArrayLike) -> list[np.ndarray]:
        """As `run`, under trio or asyncio. The first call holds up the loop while it binds."""
        given = self._complete(inputs, named)
        return await (self._executor or self._bind_for(given)).run_async(given)

    def bind(
        self,
        shapes: Named[Sizes] = None,
        backend: Backend | None = None,
        engine: Engine | None = None,
        grad_req: str | Named[str] = "null",
        dtypes: Named[DTypeLike] = None,
        **named: Sizes,
    ) -> Executor[Symbol]:
        """Return an executor on the model's parameters, with zeros of these shapes for the inputs."""
        sizes, kinds = by_name(shapes, self._inputs, named, "input"), by_name(dtypes, self._inputs, {})
        check_names([*sizes, *kinds], self._inputs, "input")
        symbol = arguments.with_free_batches(self._symbol, sizes)
        types = self._stated(symbol, sizes, kinds)
        if not all(types[name].known for name in self._inputs):
            types = declared_types(infer(symbol, types))
        if unknown := [f"{name!r}, {types[name]}" for name in self._inputs if not types[name].known]:
            raise ValueError(f"missing the shape of input {'; '.join(unknown)}")
        blanks = {n: zeros(types[n].shape, types[n].dtype) for n in self._inputs}  # type: ignore[arg-type]
        return bind_model(symbol, self._params, blanks, grad_req, backend, engine)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the graph and the parameters to one .safetensors file, atomically.

        The parameters are those of one moment: writes that are pushed meanwhile wait until the file is whole.
        """
        read_together(self._params, lambda values: formats.write(path, self._symbol, values), "save")

    def _stated(
        self, symbol: Symbol, shapes: Mapping[str, Sizes], dtypes: Mapping[str, DTypeLike]
    ) -> dict[str, TensorType]:
        shapes = {**{name: value.shape for name, value in self._params.items()}, **shapes}
        dtypes = {**{name: value.dtype for name, value in self._params.items()}, **dtypes}
        return stated_types(symbol, shapes, dtypes)

    def _complete(self, inputs: Any, named: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
        """Check that every input is given: none may fall back on what an earlier run was given."""
        if len(self._inputs) == 1 and hasattr(inputs, "__array__"):
            inputs = [inputs]
        given = by_name(inputs, self._inputs, named, "input")
        check_names([name for name in given if name not in self._params], self._inputs, "input")
        if missing := [name for name in self._inputs if name not in given]:
            raise ValueError(f"missing input {', '.join(map(repr, missing))}")
        return given

    def _bound_to(
        self, given: Mapping[str, ArrayLike], backend: Backend | None = None, engine: Engine | None = None
    ) -> Executor:
        """Bind copies of real inputs, not zeros, since one may hold a shape or an axis."""
        copies = {
            name: _example(name, given[name], np.dtype(type.dtype)) for name, type in self.input_types.items()
        }
        symbol = arguments.with_free_batches(self._symbol, {name: x.shape for name, x in copies.items()})
        return bind_model(symbol, self._params, copies, backend=backend, engine=engine)

    def _bind_for(self, given: Mapping[str, ArrayLike]) -> Executor:
        # Binding may wait for a task that writes an input, so a task must not wait for whoever is binding.
        with contextlib.nullcontext() if in_task() else self._lock():
            if self._executor is None:
                self._executor = self._bound_to(given)
            return self._executor

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._symbol, Together(self._params))  # without the executor: it is bound again

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + sum(value.nbytes for value in self._params.values())

    def __repr__(self) -> str:
        count = sum(value.size for value in self._params.values())
        inputs, outputs = (", ".join(map(quote, names)) for names in (self._inputs, self.output_names))
        return f"<Model {inputs or 'nothing'} -> {outputs}; {count:,} parameters>"


def _example(name: str, value: ArrayLike, dtype: np.dtype) -> NDArray:
    # Overflow is ignored here, since the run itself refuses values that do not fit.
    with about(f"input {name!r}"), np.errstate(over="ignore"):
        data = np.asarray(value)
        if not np.can_cast(data.dtype, dtype, "same_kind") and {data.dtype.kind, dtype.kind} != {"i", "u"}:
            raise TypeError(f"expected {dtype}, got {data.dtype}")
        return NDArray(np.array(data, dtype, order="C"))


def assemble(graph: Graph, params: Mapping[str, Any]) -> Model:
    """Return the model of what a reader found."""
    return Model(Symbol(graph.outputs, graph.inputs, state_names(graph), graph.list_outputs()), params)


def load(path: str | PathLike[str], params: str | PathLike[str] | Mapping[str, Any] | None = None) -> Model:
    """Read a model: Treadle's own .safetensors, an .onnx file, or MXNet's PREFIX-symbol.json.

    For MXNet, `params` is a .params file or a mapping of arrays. By default it is the PREFIX-NNNN.params
    with the highest number beside the graph. A file that cannot be used raises `ModelFileError`.
    """
    if isinstance(params, Mapping):
        values = snapshot_of({name: value for name, value in params.items() if isinstance(value, NDArray)})
        params = {
            name: values[name] if name in values else np.array(value, order="C")
            for name, value in params.items()
        }
    graph, arrays = formats.read(path, params)
    return assemble(
        graph, {name: NDArray(np.require(data, None, ["C", "A", "W"])) for name, data in arrays.items()}
    )
