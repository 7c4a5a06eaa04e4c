"""Turning typed nodes into steps."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from treadle.graph import (
    Graph,
    Node,
    Op,
    Shape,
    TensorType,
    Value,
    as_scalar,
    as_shape,
    blame,
    freeze,
    op_of,
    result_types,
    run_reference,
    scalar_dtypes,
)
from treadle.kernels import Kernel

from . import formula as _loops
from .concatenation import Joins
from .constants import Constants
from .layout import dense_strides
from .shortcuts import Shortcuts
from .steps import Buffer, Derivation, Source, Step
from .view import View

_MAX_DERIVATION = 64  # operations in one derivation


class Lowering:
    """What an op's `lower` rule works with. It collects steps; those whose results nobody reads are dropped.

    Attributes:
        types: The types of the results of the op being lowered.
        observer: If set, called with each node and its results' views, inside regions too.
        device: If set, takes the elementwise loops, reductions and draws in the place of the CPU.
        twins: The device's copy of each host buffer that has a current one.
        lasting: The derivation of each parameter's and constant's whole buffer.
    """

    def __init__(self, constants: Constants | None = None) -> None:
        self._constants = constants or Constants()
        self.steps: list[Step] = []
        self.types: Sequence[TensorType] = ()
        self.observer: Callable[[Node, Sequence[View]], None] | None = None
        self.spare_kernels: list[Kernel] = []  # loaded now because other shapes would need them
        self.shortcuts = Shortcuts()
        self.device: Any = None
        self.twins: dict[Buffer, Buffer] = {}
        self.lasting: dict[Buffer, Derivation] = {}
        self._node: Node | None = None
        self._op = ""
        self.mutable: set[Buffer] = set()
        self._key: View | None = None
        self._streams = 0
        self._paused = False
        self._joins = Joins()
        self._returned: frozenset[Value] = frozenset()

    # Views

    def _view_of(self, source: Source, origin: Any, type: Any, strides: Shape) -> View:
        view = View(self, Buffer(source, origin, 0), type.dtype, type.shape, strides)
        view.buffer.low, view.buffer.high = view.extent
        return view

    def input(
        self, name: Any, type: TensorType, strides: Shape, stable: bool = False, mutable: bool = False
    ) -> View:
        """Return a view of an array that each run supplies. A `stable` one is a parameter."""
        view = self._view_of(Source.INPUT, name, type, strides)
        if mutable:
            self.mutable.add(view.buffer)
        elif stable:
            view.derivation = self.lasting[view.buffer] = Derivation(name, None, parameters=frozenset([name]))
        return view

    def constant(self, data: Any, dtype: Any = None) -> View:
        """Return a view of a NumPy array that will not change."""
        array, key = self._constants.identify(np.asarray(data, dtype))
        strides = tuple(stride // array.itemsize for stride in array.strides)
        view = self._view_of(Source.CONSTANT, array, TensorType(array.dtype, array.shape), strides)
        view.derivation = self.lasting[view.buffer] = Derivation(key, lambda: array)
        return view

    def empty(self, shape: Sequence[int], dtype: Any, order: Sequence[int] | None = None) -> View:
        """Return new memory, with the axes in `order` (outermost first; C order by default)."""
        type: Any = TensorType(np.dtype(dtype), as_shape(shape))
        strides = dense_strides(type.shape, order)
        if 0 in type.shape:  # no step will write it, so the arena would have no place for it
            return self._view_of(Source.CONSTANT, np.empty(0, type.dtype), type, strides)
        return self._view_of(Source.TEMPORARY, self._name, type, strides)

    def output(self, index: int = 0, order: Sequence[int] | None = None) -> View:
        """Return new memory for one result of the op being lowered."""
        type: Any = self.types[index]
        return self.empty(type.shape, type.dtype, order)

    def concatenation_slot(self, op: str) -> View | None:
        """If the node being lowered is an `op` whose image gets concatenated, return the place for it."""
        return (
            self._joins.concatenation_slot(self, self._node) if self._node and self._node.op == op else None
        )

    def natural_order(self, shape: Shape, operands: Iterable[View]) -> Sequence[int] | None:
        """Return the layout for a result that has no preference: that of its largest operand."""
        if self._node is not None and not self._returned.isdisjoint(self._node.outputs):
            return None  # callers get C order, so any other would only be copied
        alike = [view for view in operands if len(view.shape) == len(shape)]
        return max(alike, key=lambda view: view.extent[1] - view.extent[0]).order if alike else None

    def copy(self, source: View, goal: View) -> View:
        """Write `source`, broadcast and converted, into `goal`, and return that."""
        _loops.copy(self, source, goal)
        return goal

    def dense(self, view: View, order: Sequence[int] | None = None, dtype: Any = None) -> View:
        """Return `view`, or a copy of it if it lacks this dtype or a gapless layout in `order`."""
        dtype = view.dtype if dtype is None else dtype
        if view.is_dense(order) and view.dtype == dtype:
            return view
        return self.copy(view, self.empty(view.shape, dtype, order))

    def prepared(self, view: View) -> View:
        """Return `view` in C order. If it follows from parameters, it is made only when they change."""
        derivation = view.derivation
        if derivation is None or (view.buffer.source is not Source.TEMPORARY and view.is_dense()):
            return self.dense(view)
        if not derivation.parameters:
            return self.constant(
                self._constants.made(derivation.key, lambda: derivation.materialise({}.__getitem__))
            )
        result = self._view_of(Source.DERIVED, derivation, view.type, dense_strides(view.shape))
        result.derivation = derivation
        return result

    def own(self, views: Sequence[View], any_order: bool = False) -> list[View]:
        """Return views that each fill a new buffer of their own, in C order unless any will do."""
        owned: dict[Buffer, View] = {}
        for view in views:
            fresh = view.buffer.source is Source.TEMPORARY and view.buffer not in owned
            if not (fresh and view.fills_buffer and (any_order or view.is_dense())):
                view = self.copy(view, self.empty(view.shape, view.dtype))
            owned[view.buffer] = view.restride(view.shape, dense_strides(view.shape, view.order))
        return list(owned.values())

    def literal(self, view: View) -> np.ndarray | None:
        """Return the contents of `view` if they follow from constants alone."""
        known = view.derivation is not None and not view.derivation.parameters
        return view.derivation.materialise({}.__getitem__) if view.derivation and known else None

    def random_key(self) -> tuple[View, int]:
        """Return the run's two uint64 of generator key, and a stream number that no other caller gets."""
        if self._key is None:
            self._key = self._view_of(Source.RANDOM_KEY, None, TensorType(np.dtype("u8"), (2,)), (1,))
        self._streams += 1
        return self._key, self._streams - 1

    # Steps

    @property
    def _name(self) -> str:
        return self._op if self._node is None else self._node.name

    def _add(self, touched: Iterable[Any], writes: Sequence[View], **fields: Any) -> None:
        written = dict.fromkeys(view.buffer for view in writes)
        for buffer in written:
            self.twins.pop(buffer, None)
        read: dict[Buffer, None] = {}
        for view in touched:
            if isinstance(view, View):
                low, high = view.extent
                if low < view.buffer.low or high > view.buffer.high:
                    raise ValueError(f"{view} reaches outside its buffer")
                if view.buffer not in written:
                    read[view.buffer] = None
        self.steps.append(
            Step(
                self._name,
                self._op,
                tuple(read),
                tuple(written),
                node=self._node,
                after_pause=self._paused,
                **fields,
            )
        )

    def step(
        self,
        kernel: Kernel,
        args: Sequence[int | float | View | Kernel],
        writes: Sequence[View],
        *,
        tiles: int = 1,
        cost: float = 0.0,
        scratch: int = 0,
        explain: Callable[..., object] | None = None,
        about: Sequence[View] = (),
        in_place: Sequence[tuple[View, View]] = (),
    ) -> None:
        """Call `kernel` once for each tile, on any threads in any order.

        Args:
            args: One word each: an int, a float (as float64), a view's address or a kernel's.
            writes: The views among `args` that are written. The step reads the others.
            cost: Rough nanoseconds on one core for all the tiles. It decides whether threads are worth it.
            scratch: Bytes of aligned memory that each call gets to itself.
            explain: If the kernel returns nonzero, gets the arrays of `about` and raises the reason.
            in_place: (result, operand) pairs for which the kernel is right if they are the same memory.
        """
        views = [arg for arg in args if isinstance(arg, View)]
        fields = {
            "tiles": tiles,
            "cost": cost,
            "scratch": scratch,
            "overwrites": _overwrites(in_place, views),
        }
        self._add([*views, *about], writes, kernel=kernel, args=args, function=explain, views=about, **fields)

    def host(self, function: Callable[..., object], views: Sequence[View], writes: Sequence[View]) -> None:
        """Call a Python function on the arrays of `views`, of which only those in `writes` are writable."""
        self._add(views, writes, function=function, views=views)

    def device_step(
        self,
        function: Callable[..., object],
        views: Sequence[View],
        writes: Sequence[View],
        in_place: Sequence[tuple[View, View]] = (),
    ) -> None:
        """As `host`, for a function that starts work on the GPU. It gets a Window for each view there."""
        fields = {"function": function, "views": views, "overwrites": _overwrites(in_place, views)}
        self._add(views, writes, on_device=True, **fields)

    @contextmanager
    def on(self, device: Any) -> Iterator[None]:
        """Lower for a device inside the block, or with None for the CPU."""
        outer, self.device = self.device, device
        try:
            yield
        finally:
            self.device = outer

    def pause(self) -> None:
        """End the first part of the program. The steps from here on run in a second call."""
        self._paused = True

    # Ops and graphs

    def apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Lower an op that a rule applies to views. Views' operators and the op functions end here."""
        attrs = {key: freeze(attr) for key, attr in attrs.items()}
        views = [x if isinstance(x, View) or type(x) in (int, float) else self.constant(x) for x in operands]
        if not all(isinstance(x, View) for x in views):
            dtypes = scalar_dtypes(op, [x.dtype if isinstance(x, View) else x for x in views])
            pairs = zip(views, dtypes, strict=True)
            views = [x if isinstance(x, View) else self.constant(as_scalar(x, dtype)) for x, dtype in pairs]
        if op.expand:
            return op.expand(*views, **attrs)
        results = self.lower(op, views, attrs, result_types(op, [x.type for x in views], attrs), op.pure)
        return tuple(results) if op.outputs else results[0]

    def lower(
        self,
        op: Op,
        views: Sequence[View],
        attrs: Mapping[str, Any],
        types: Sequence[Any],
        derivable: bool = False,
    ) -> list[View]:
        """Emit the steps of one op with known result types."""
        outer = self.types, self._op
        self.types, self._op = types, self._op or op.name
        try:
            results = self._emit(op, views, attrs)
        finally:
            self.types, self._op = outer
        if [view.type for view in results] != list(types):
            raise ValueError(f"lowering gave {results}, expected {', '.join(map(str, types))}")
        if derivable and op.reference and all(view.derivation for view in views):
            results = [
                self._with_derivation(view, op, views, attrs, types, i) for i, view in enumerate(results)
            ]
        return results

    def _emit(self, op: Op, views: Sequence[View], attrs: Mapping[str, Any]) -> list[View]:
        types: Any = self.types
        if (
            op.pure
            and not op.mutates
            and "subgraph" not in attrs
            and not any(math.prod(t.shape) for t in types)
        ):
            return [self.output(index) for index in range(len(types))]
        answer = op.lower(self, *views, **attrs) if op.lower else None
        if answer is not None:
            # A window on a state would show later updates, so it becomes a copy.
            return [
                self.copy(view, self.empty(view.shape, view.dtype)) if view.buffer in self.mutable else view
                for view in op.results(answer)
            ]
        if op.reference is None:
            raise TypeError("these operands are not supported")
        results = [self.output(index) for index in range(len(types))]
        function = functools.partial(_run_on_host, op, attrs, types)
        self.host(function, [*views, *results], [*results, *(views[index] for index in op.mutates)])
        return results

    def _with_derivation(self, view: View, op: Op, operands: Any, attrs: Any, types: Any, index: int) -> View:
        derivations = tuple(operand.derivation for operand in operands)
        size = 1 + sum(derivation.size for derivation in derivations)
        if size > _MAX_DERIVATION or view.derivation is not None:
            return view
        result = view.restride(view.shape, view.strides)
        result.derivation = Derivation(
            (op, repr(attrs), index, *[derivation.key for derivation in derivations]),
            lambda *arrays: run_reference(op, arrays, attrs, types)[index],
            derivations,
            frozenset().union(*[derivation.parameters for derivation in derivations]),
            size,
        )
        return result

    def nodes(self, nodes: Iterable[Node], views: dict[Value, View]) -> None:
        """Lower `nodes`, reading their operands from `views` and adding their results to it."""
        outer = self._node, self._op
        for node in nodes:
            op = op_of(node)
            self._node, self._op = node, node.attrs["by"] if node.subgraph is not None else op.name
            operands = [self.view_of(value, views) for value in node.inputs]
            # Only cheap nodes are worked out ahead of time: a run is never answered from a cache.
            derivable = op.pure and (op.view or op.scalar is not None)
            try:
                results = self.lower(op, operands, node.attrs, [v.type for v in node.outputs], derivable)
            except Exception as error:
                raise blame(error, op.name, node.name, [v.type for v in operands], node.origin) from None
            views.update(zip(node.outputs, results, strict=True))
            if self.observer and (node.subgraph is None or callable(node.attrs["runner"])):
                self.observer(node, results)
        self._node, self._op = outer

    def view_of(self, value: Value, views: dict[Value, View]) -> View:
        """Return the view of a value that `views` holds, or of a constant."""
        if value not in views:
            views[value] = self.constant(value.data)
        return views[value]

    def inline(self, graph: Graph, inputs: Sequence[View], outermost: bool = False) -> list[View]:
        """Lower a typed graph on views of its inputs, and return those of its outputs."""
        if outermost:
            self._returned, self._joins = frozenset(graph.outputs), Joins(graph.nodes)
        views = dict(zip(graph.inputs, inputs, strict=True))
        self.nodes(graph.nodes, views)
        return [self.view_of(value, views) for value in graph.outputs]


def _overwrites(in_place: Sequence[tuple[View, View]], views: Sequence[View]) -> list[tuple[Buffer, Buffer]]:
    """Return the pairs whose result fits exactly over an operand that the step sees in one way only."""
    return [
        (result.buffer, operand.buffer)
        for result, operand in in_place
        if operand.buffer.source is Source.TEMPORARY
        and result.same_layout(operand)
        and result.fills_buffer
        and operand.buffer.high == result.buffer.high
        and all(view.same_layout(operand) for view in views if view.buffer is operand.buffer)
    ]


def _run_on_host(op: Op, attrs: Mapping[str, Any], types: Sequence[TensorType], *arrays: np.ndarray) -> None:
    operands, goals = arrays[: -len(types)], arrays[-len(types) :]
    for goal, result in zip(goals, run_reference(op, operands, attrs, types), strict=True):
        np.copyto(goal, result)
