"""Symbols: graphs that can be inferred, partitioned, drawn and bound."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treadle import _drawing
from treadle.engine import Engine
from treadle.executor import Executor
from treadle.executor.arguments import Named, Sizes, by_name, check_names, stated_types, zero_arrays
from treadle.formats import file_names
from treadle.graph import Expression, Op, group, infer, is_group, placeholder
from treadle.graph.names import is_promised
from treadle.graph.types import PartialShape
from treadle.host.imports import LateModule
from treadle.subgraph.backends import Backend, resolve_backend

from ._pickling import as_tables, from_tables
from ._sizes import OpenSize, apply_with_sizes, as_declared, has_sizes, open_shape, with_scalars_as_sizes

if TYPE_CHECKING:
    from treadle.subgraph import partitioner

    from . import _indexing
else:
    partitioner = LateModule("treadle.subgraph.partitioner")
    _indexing = LateModule("._indexing", __package__)

V = TypeVar("V")
Listed = tuple[list[V], list[V], list[V]]  # for the arguments, the outputs and the auxiliary states


class Symbol(Expression):
    """A graph of ops over named variables. Symbols never change: every op and method gives a new one."""

    @property
    def shape(self) -> Any:  # type: ignore[override]
        """The sizes as far as they are known so far, or None.

        An open size is None too, unless the symbol follows from a variable with named sizes. Then it is an
        object that takes part in arithmetic, indices and shapes as a number would.
        """
        shape = super().shape
        if not is_promised(shape):
            return shape
        return open_shape(self, shape) if None in shape else tuple(shape)

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        attrs = {key: with_scalars_as_sizes(attr) for key, attr in attrs.items()}
        if has_sizes((*operands, *attrs.values())):
            return apply_with_sizes(self, op, operands, attrs, name)
        return super()._apply(op, operands, attrs, name)

    def __getitem__(self, index: object) -> Self:
        if not isinstance(index, str) and not is_group(self):
            return _indexing.indexed(self, index)
        try:
            return super().__getitem__(index)
        except KeyError:
            value = file_names(self).values.get(name := str(index))
            # Beyond its own outputs, only the group of all internals has what the file computes on the side.
            if value is None or not (value in self.outputs or set(self.outputs).issuperset(self.inputs)):
                raise
            return type(self)([value], names=[name])

    def _typed(self, shapes: Mapping[str, Sizes], dtypes: Mapping[str, DTypeLike], **options: Any) -> Self:
        return infer(self, stated_types(self, shapes, dtypes), **options)

    def _listed(self, field: str) -> Listed[Any]:
        known = {value.name: getattr(value, field) for value in self.inputs}
        return (
            [known[name] for name in self.list_arguments()],
            [getattr(value, field) for value in self.outputs],
            [known[name] for name in self.list_auxiliary_states()],
        )

    def infer_shape(self, shapes: Named[Sizes] = None, /, **named: Sizes) -> Listed[PartialShape | None]:
        """Return the shapes of the (arguments, outputs, auxiliary states). None is what stays unknown."""
        return self._typed(by_name(shapes, self.list_arguments(), named), {}, complete=False)._listed("shape")

    def infer_type(self, dtypes: Named[DTypeLike] = None, /, **named: DTypeLike) -> Listed[np.dtype]:
        """Return the dtypes of the (arguments, outputs, auxiliary states)."""
        return self._typed({}, by_name(dtypes, self.list_arguments(), named))._listed("dtype")

    def optimize_for(
        self,
        backend: Backend | None = None,
        shapes: Named[Sizes] = None,
        dtypes: Named[DTypeLike] = None,
        **named: Sizes,
    ) -> Self:
        """Return the graph partitioned by `backend`: a name, a property or a list of properties.

        With shapes, the properties see full types and the result runs only on those shapes.
        """
        arguments = self.list_arguments()
        sizes = by_name(shapes, arguments, named)
        typed = self._typed(sizes, by_name(dtypes, arguments, {}), complete=bool(sizes), pin=bool(sizes))
        return partitioner.optimize(typed, resolve_backend(backend))

    def bind(
        self,
        args: Named[ArrayLike] = None,
        aux_states: Named[ArrayLike] = None,
        grad_req: str | Named[str] = "null",
        backend: Backend | None = None,
        engine: Engine | None = None,
        **named: ArrayLike,
    ) -> Executor[Self]:
        """Partition, plan and compile the graph for these arrays. NDArrays are shared, others copied."""
        states = by_name(aux_states, self.list_auxiliary_states(), {}, "auxiliary state")
        check_names(states, self.list_auxiliary_states(), "auxiliary state")
        arguments = by_name(args, self.list_arguments(), named)
        return Executor(self, by_name(arguments, (), states), grad_req, backend, engine)

    def simple_bind(
        self,
        shapes: Named[Sizes] = None,
        dtypes: Named[DTypeLike] = None,
        grad_req: str | Named[str] = "null",
        backend: Backend | None = None,
        engine: Engine | None = None,
        **named: Sizes,
    ) -> Executor[Self]:
        """Bind to zeros. Shapes and dtypes that are not given or declared are inferred."""
        arguments = self.list_arguments()
        types = stated_types(self, by_name(shapes, arguments, named), by_name(dtypes, arguments, {}))
        return Executor(self, zero_arrays(self, types), grad_req, backend, engine)

    def draw(self, path: str | PathLike[str] | None = None) -> Any:
        """Draw the graph with Graphviz, regions as clusters, into a file of the format that its suffix names.

        Return the `graphviz.Digraph`, which Jupyter shows inline.
        """
        return _drawing.draw(self._shown(), path)

    def _repr_svg_(self) -> str | None:
        return _drawing.inline(self._shown())

    def _shown(self) -> Self:
        """Return the graph with the types that binding would give it, if the declared ones allow any."""
        try:
            return infer(self)
        except (TypeError, ValueError, IndexError, OverflowError):
            return self

    def __reduce__(self) -> tuple[Any, ...]:
        return from_tables, as_tables(self), self.__getstate__()

    def __str__(self) -> str:
        return Expression.__str__(self._shown())


def Variable(
    name: str, shape: int | Sequence[int | str | None] | None = None, dtype: DTypeLike | None = None
) -> Symbol:
    """Make a named input. It is float32 unless told or inferred.

    In `shape`, None is a size to be inferred. A string names an open size, and sizes of one name are equal.
    """
    return Symbol(placeholder(name, as_declared(shape), dtype).outputs)


def Group(symbols: Iterable[Symbol] | Mapping[str, Symbol]) -> Symbol:
    """Join the outputs of several symbols into one. A mapping gives each output its name."""
    names = [*symbols.keys()] if isinstance(symbols, Mapping) else []
    members = symbols.values() if isinstance(symbols, Mapping) else symbols
    plain: list[Any] = [x.astype(x.dtype) if isinstance(x, OpenSize) else x for x in members]
    joined = group(Symbol, plain, names)
    if names and (len(names) != len(joined.outputs) or not all(isinstance(name, str) for name in names)):
        raise TypeError(f"expected a string for each of {len(joined.outputs)} outputs, got the keys {names}")
    return joined
