"""Turning typed nodes into steps."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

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
from treadle.graph.sizes import SizedArray, Symbolic, current, pin, symbolic_parts
from treadle.kernels import Kernel
from treadle.kernels.arguments import Arguments
from treadle.kernels.arguments.replay import Jump

from .buffers import Buffer, Derivation, Source
from .concatenation import Concatenations
from .constants import Constants, sized_strides
from .derivations import with_derivations
from .layout import canonical_strides, dense_strides
from .loops import copy_kernel, plan_loop
from .peers import Peers
from .shortcuts import Shortcuts
from .sized_constants import by_steps
from .steps import EitherKernel, Label, LazySteps, Place, Step, overwrites
from .view import KnownType, View

Overrides = Mapping[str, Callable[..., None]]
State = TypeVar("State")

_COPY_COST = 0.15  # nanoseconds for each element
_JUMP_COST = 20.0


class Lowering:
    """What an op's `lower` rule works with: it hands out views, and takes the work that fills them.

    Most rules need only `dense` for an operand, `prepared` for weights, `output` for a result, and `step`.
    Work becomes a step only once an output or another step needs it (see `LazySteps`).

    Attributes:
        types: The types of the results of the op being lowered.
        observer: If set, called with each node and its results' views, inside regions too.
        spare_kernels: Kernels to load at bind although no step calls them, since other shapes would.
        mutable: The buffers of the inputs that ops update in place.
        overrides: A backend's own versions of some kinds of work, by name. Code that can be overridden reads
            `if override := lowering.overrides.get("reduce"): override(lowering, ...)`, with the CPU's
            version under `else`. The names in use are "copy", "loop", "reduce" and "multinomial".
    """

    def __init__(self, constants: Constants | None = None) -> None:
        self.types: Sequence[KnownType] = ()
        self.observer: Callable[[Node, Sequence[View]], None] | None = None
        self.spare_kernels: list[Kernel] = []
        self.shortcuts = Shortcuts()
        self.mutable: set[Buffer] = set()
        self.overrides: Overrides = {}
        self._backend_states: dict[Hashable, Any] = {}
        self._constants = constants or Constants()
        self._zeros: dict[tuple[int, np.dtype], View] = {}
        self._steps = LazySteps()
        self._node: Node | None = None
        self._graph = Graph(())
        self._op = ""
        self._key: View | None = None
        self._streams = 0
        self._block = 0
        self._concatenations = Concatenations()
        self._returned: frozenset[Value] = frozenset()

    def forget(self) -> None:
        """Let go of the graph and of unneeded work, which any view would keep alive."""
        Lowering.__init__(self, self._constants)

    # Backends

    @contextmanager
    def overriding(self, overrides: Overrides) -> Iterator[None]:
        """Lower with these overrides inside the block. With none, all work is the CPU's."""
        outer, self.overrides = self.overrides, overrides
        try:
            yield
        finally:
            self.overrides = outer

    def backend_state(self, make: Callable[[], State]) -> State:
        """Return what a backend remembers throughout this lowering. `make()` creates it on first use."""
        if make not in self._backend_states:
            self._backend_states[make] = make()
        return self._backend_states[make]

    def version(self, buffer: Buffer) -> int | None:
        """Return something that changes with each write to `buffer`, to tell whether a copy is current."""
        return self._steps.version(buffer)

    # Views

    def _new_view(
        self, source: Source, origin: object, dtype: np.dtype, shape: Shape, strides: Shape
    ) -> View:
        view = View(self, Buffer(source, origin, 0), dtype, shape, strides)
        view.buffer.low, view.buffer.high = view.extent
        return view

    def input(
        self, name: Hashable, type: TensorType, strides: Shape, stable: bool = False, mutable: bool = False
    ) -> View:
        """Return a view of an array that each run supplies. A `stable` one is a parameter."""
        view = self._new_view(Source.INPUT, name, *cast(KnownType, type), strides)
        if mutable:
            self.mutable.add(view.buffer)
        elif stable:
            # A weight's sizes are pinned, so that it is packed once.
            sizes = tuple(symbolic_parts((type.shape, strides)))
            derivation = Derivation(name, None, (), frozenset([str(name)]), sizes=sizes, only_moves=not sizes)
            view.derivation = view.buffer.derivation = derivation
        return view

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None) -> View:
        """Return a view of a NumPy array that will not change."""
        sized = data if type(data) is SizedArray and (dtype is None or dtype == data.dtype) else None
        array, key = self._constants.identify(np.asarray(data, dtype) if sized is None else sized.value)
        sizes = () if sized is None else tuple(sized.numbers)
        derivation = Derivation(key, functools.partial(np.asarray, array), sizes=sizes)
        if sized is None:
            strides = canonical_strides(array.shape, [stride // array.itemsize for stride in array.strides])
            view = self._new_view(Source.CONSTANT, array, array.dtype, array.shape, strides)
        else:
            reader, self._node = self._node, None  # whose place in a concatenation is not the constant's
            with self.overriding({}):
                made = by_steps(self, sized, strides := sized_strides(sized))
            self._node = reader
            if made is not None:
                made.derivation = derivation
                return made
            view = self._new_view(Source.CONSTANT, sized, sized.dtype, sized.shape, strides)
            view.buffer.strides = strides
        view.derivation = view.buffer.derivation = derivation
        return view

    def zeros(self, count: int, dtype: np.dtype) -> View:
        """Return a constant vector of zeros."""
        if (view := self._zeros.get((count, dtype))) is None:
            view = self._zeros[count, dtype] = self.constant(np.zeros(count, dtype))
        return view

    def empty(self, shape: Sequence[int], dtype: DTypeLike, order: Sequence[int] | None = None) -> View:
        """Return new memory, with the axes in `order` (outermost first; C order by default)."""
        sizes, dtype = cast(Shape, as_shape(shape)), np.dtype(dtype)
        strides = dense_strides(sizes, order)
        if 0 in sizes:  # no step will write it, so the arena would have no place for it
            return self._new_view(Source.CONSTANT, np.empty(0, dtype), dtype, sizes, strides)
        return self._new_view(Source.TEMPORARY, self._name, dtype, sizes, strides)

    def output(self, index: int = 0, order: Sequence[int] | None = None) -> View:
        """Return new memory for one result of the op being lowered."""
        return self.empty(self.types[index].shape, self.types[index].dtype, order)

    def changeable(self, view: View) -> View:
        """Return the result of the op being lowered, holding what `view` does, for steps to change."""
        return self.copy(view, self.output())

    def concatenation_slot(self, op: str) -> View | None:
        """If the node being lowered is an `op` whose image gets concatenated, return the place for it."""
        if self._node is None or self._node.op != op:
            return None
        return self._concatenations.slot(self._node, self.empty)

    def natural_order(self, shape: Shape, operands: Iterable[View]) -> Sequence[int] | None:
        """Return the layout for a result that has no preference: that of its largest operand."""
        if self._node is not None and not self._returned.isdisjoint(self._node.outputs):
            return None  # callers get C order, so any other would only be copied
        alike = [view for view in operands if len(view.shape) == len(shape)]
        orders = {view.order for view in alike}
        if len(orders) < 2:  # then their sizes need no comparing, and no guard
            return orders.pop() if orders else None
        return max(alike, key=lambda view: view.extent[1] - view.extent[0]).order

    def copy(self, source: View, goal: View) -> View:
        """Write `source`, broadcast and converted, into `goal`, and return that."""
        if override := self.overrides.get("copy"):
            override(self, source, goal)
        else:
            self.loop(copy_kernel(source, goal), [source], [goal], _COPY_COST)
        return goal

    def dense(self, view: View, order: Sequence[int] | None = None, dtype: DTypeLike | None = None) -> View:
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
        if derivation.sizes and derivation.only_moves:
            return self.dense(view)  # copying it in each run costs less than a lowering for each size
        return self.derived(derivation, view.shape, view.dtype)

    def derived(self, derivation: Derivation, shape: Shape, dtype: np.dtype) -> View:
        """Return the array that a derivation gives, in C order. It is made only when parameters change."""
        shape = pin((derivation.sizes, shape))[1]
        if not derivation.parameters:
            return self.constant(
                self._constants.made(derivation.key, lambda: derivation.materialise({}.__getitem__))
            )
        result = self._new_view(Source.DERIVED, derivation, dtype, shape, dense_strides(shape))
        result.derivation = result.buffer.derivation = derivation
        return result

    def separate(self, views: Sequence[View], any_order: bool = False) -> list[View]:
        """Return views that each fill a new buffer of their own, in C order unless any will do."""
        owned: dict[Buffer, View] = {}
        for view in views:
            fresh = view.buffer.source is Source.TEMPORARY and view.buffer not in owned
            if not (fresh and view.fills_buffer and (any_order or view.is_dense())):
                view = self.copy(view, self.empty(view.shape, view.dtype))
            owned[view.buffer] = view.restride(view.shape, dense_strides(view.shape, view.order))
        return list(owned.values())

    def own(self, views: Sequence[View], any_order: bool = False) -> list[View]:
        """Make these the program's outputs: return them in separate buffers, and emit their steps."""
        return self.require(self.separate(views, any_order))

    def random_key(self) -> tuple[View, int]:
        """Return the run's two uint64 of generator key, and a stream number that no other caller gets."""
        if self._key is None:
            self._key = self._new_view(Source.RANDOM_KEY, None, np.dtype("u8"), (2,), (1,))
        self._streams += 1
        return self._key, self._streams - 1

    # Steps

    @property
    def steps(self) -> list[Step]:
        """The steps emitted so far, in program order. Every one of them has to run."""
        return self._steps.emitted()

    def require(self, views: list[View]) -> list[View]:
        """Emit the steps that compute `views`, and return those."""
        self._steps.require(view.buffer for view in views)
        return views

    @property
    def _name(self) -> str:
        return self._op if self._node is None else self._node.name

    def _add(
        self, views: Iterable[View], writes: Sequence[View], describe: Callable[[], dict[str, Any]]
    ) -> None:
        """Take work that touches `views`. If it is ever needed, `describe()` gives the rest of its step."""
        written = dict.fromkeys(view.buffer for view in writes)
        read: dict[Buffer, None] = {}
        for view in views:
            low, high = view.extent
            if low < view.buffer.low or high > view.buffer.high:
                raise ValueError(f"{view} reaches outside its buffer")
            if view.buffer not in written:
                read[view.buffer] = None
        header = (
            self._name or "copy",
            self._op or "copy",
            tuple(read),
            tuple(written),
            self._node,
            self._block,
        )
        self._steps.add(header[2], header[3], lambda: Step(*header, **describe()))

    def step(
        self,
        kernel: Kernel | EitherKernel,
        args: Arguments,
        writes: Sequence[View],
        *,
        tiles: int = 1,
        cost: float = 0.0,
        scratch: int = 0,
        is_serial: bool = False,
        explain: Callable[..., object] | None = None,
        about: Sequence[View] = (),
        in_place: Sequence[tuple[View, View]] = (),
    ) -> None:
        """Call `kernel` once for each tile, on any threads in any order.

        Args:
            args: An instance of the kernel's declaration in `kernels.arguments`.
            writes: The views among `args` that are written. The step reads the others.
            cost: Rough nanoseconds on one core for all the tiles. It decides whether threads are worth it.
            scratch: Bytes of aligned memory that each call gets to itself.
            is_serial: It is long and may have too few tiles for the cores, so others like it run beside it.
            explain: If the kernel returns nonzero, this raises the reason.
            about: The views whose arrays `explain` is called with.
            in_place: (result, operand) pairs for which the kernel is right if they are the same memory.
        """
        kernel.check(args)
        views = [arg for arg in args if type(arg) is View]
        call = {"kernel": kernel, "args": args, "tiles": tiles, "cost": cost, "scratch": scratch}
        call["is_serial"] = is_serial
        fields = {"function": explain, "views": about, "overwrites": overwrites(in_place, views)}
        self._add([*views, *about], writes, lambda: call | fields)

    def loop(self, kernel: Kernel, inputs: Sequence[View], outputs: Sequence[View], cost: float) -> None:
        """Run a `rows` kernel over `outputs`, all of one shape, at `cost` nanoseconds for each element."""

        def describe() -> dict[str, Any]:
            self.spare_kernels.append(Kernel("elementwise", "walk"))  # which a larger loop needs
            return plan_loop(kernel, inputs, outputs, cost)

        if 0 not in outputs[0].shape:
            self._add([*inputs, *outputs], outputs, describe)

    def call(
        self,
        function: Callable[..., object],
        views: Sequence[View],
        writes: Sequence[View],
        *,
        place: Place = Place.PYTHON,
        in_place: Sequence[tuple[View, View]] = (),
    ) -> None:
        """Call a Python function on the memory of `views`, of which only those in `writes` are writable."""
        fields = {"place": place, "function": function, "views": views}
        self._add(views, writes, lambda: fields | {"overwrites": overwrites(in_place, views)})

    def pause(self) -> None:
        """End the first part of the program. The work from here on runs in a second call."""
        self._block += 1

    # Branches and loops

    def mark(self, label: Label) -> None:
        """Have the jumps to `label` go on from here."""
        label.block = self._block = self._block + 1

    def jump(self, label: Label, args: Jump, reads: Sequence[View] = (), writes: Sequence[View] = ()) -> None:
        """Go on from `label` if the kernel says so. It counts as reading and writing these views too.

        A jump back ends a loop, whose work must all have been required.
        """
        self._block += 1
        fields = {"kernel": Kernel("replay", "jump"), "args": args, "cost": _JUMP_COST, "target": label}
        self._add([*[arg for arg in args if type(arg) is View], *reads], writes, lambda: fields)
        self._steps.require_last()
        if args.repeats:
            self._steps.hoist(label.block)
        self._block += 1

    @contextmanager
    def body(self, key: View | None = None) -> Iterator[None]:
        """Lower work that may run any number of times, so that nothing later relies on it.

        Its random draws use `key`, if that is given.
        """
        states, outer = self._backend_states, self._key
        self._backend_states, self._key = (
            {make: copy.copy(s) for make, s in states.items()},
            outer if key is None else key,
        )
        yield
        self._backend_states, self._key = states, self._key if key is None else outer

    def redirect(self, result: View, goal: View, since: Label) -> bool:
        """Have the steps since a label write `result` straight into `goal`, if nothing could tell."""
        is_whole = result.fills_buffer and result.same_layout(goal) and result.dtype == goal.dtype
        return is_whole and self._steps.redirect(result.buffer, goal.buffer, since.block)

    # Ops and graphs

    def apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Lower an op that a rule applies to views. Views' operators and the op functions end here."""
        attrs = {key: freeze(attr) for key, attr in attrs.items()}
        operands = [pin(x) if isinstance(x, Symbolic) else x for x in operands]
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
        types: Sequence[TensorType],
        derivable: bool = False,
    ) -> list[View]:
        """Lower one op with known result types. If `derivable`, results of parameters get derivations."""
        outer = self.types, self._op
        self.types, self._op = cast(Sequence[KnownType], types), self._op or op.name
        try:
            results = self._results(op, views, attrs, types)
        finally:
            self.types, self._op = outer
        if [(view.dtype, view.shape) for view in results] != list(types):
            raise ValueError(f"lowering gave {results}, expected {', '.join(map(str, types))}")
        if derivable and op.reference and all(view.derivation for view in views):
            return with_derivations(results, op, [v.derivation for v in views if v.derivation], attrs, types)
        return results

    def _results(
        self, op: Op, views: Sequence[View], attrs: Mapping[str, Any], types: Sequence[TensorType]
    ) -> list[View]:
        is_empty = all(0 in type.shape for type in self.types)
        if is_empty and op.pure and not op.mutates and "subgraph" not in attrs:
            return [self.output(index) for index in range(len(types))]
        answer = op.lower(self, *views, **attrs) if op.lower else None
        if answer is not None:
            # A view of a state would show later updates, so it becomes a copy.
            return [
                self.copy(view, self.empty(view.shape, view.dtype)) if view.buffer in self.mutable else view
                for view in op.results(answer)
            ]
        if op.reference is None:
            raise TypeError("these operands are not supported")
        results = [self.output(index) for index in range(len(types))]
        function = functools.partial(_run_on_host, op, attrs, types)
        self.call(function, [*views, *results], [*results, *(views[index] for index in op.mutates)])
        return results

    def nodes(self, nodes: Iterable[Node], views: dict[Value, View]) -> None:
        """Lower `nodes`, reading their operands from `views` and adding their results to it."""
        outer = self._node, self._op
        for node in nodes:
            op = op_of(node)
            self._node, self._op = node, node.attrs["by"] if node.subgraph is not None else op.name
            operands = [self.view_of(value, views) for value in node.inputs]
            # Only cheap nodes get derivations. Products and the like are computed in every run.
            derivable = op.pure and (op.view or op.scalar is not None)
            try:
                results = self.lower(op, operands, node.attrs, [v.type for v in node.outputs], derivable)
            except Exception as error:
                raise blame(error, op.name, node.name, [v.type for v in operands], node.origin) from None
            views.update(zip(node.outputs, results, strict=True))
            if self.observer and (node.subgraph is None or callable(node.attrs["runner"])):
                self.observer(node, results)
        self._node, self._op = outer

    def peers(self) -> int:
        """Return how many nodes like the one being lowered can run beside each other, itself included."""
        return 1 if self._node is None else self.backend_state(Peers).count(self._graph, self._node)

    def view_of(self, value: Value, views: dict[Value, View]) -> View:
        """Return the view of a value that `views` holds, or of a constant."""
        if value not in views:
            views[value] = self.constant(value.data)
        return views[value]

    def inline(self, graph: Graph, inputs: Sequence[View], outermost: bool = False) -> list[View]:
        """Lower a typed graph on views of its inputs, and return those of its outputs."""
        if outermost:
            self._returned, self._concatenations = frozenset(graph.outputs), Concatenations(graph.nodes)
        views, outer, self._graph = dict(zip(graph.inputs, inputs, strict=True)), self._graph, graph
        self.nodes(graph.nodes, views)
        self._graph = outer
        return [self.view_of(value, views) for value in graph.outputs]


def _run_on_host(op: Op, attrs: Mapping[str, Any], types: Sequence[TensorType], *arrays: np.ndarray) -> None:
    operands, goals = arrays[: -len(types)], arrays[-len(types) :]
    for goal, result in zip(goals, run_reference(op, operands, *current((attrs, types))), strict=True):
        np.copyto(goal, result)
