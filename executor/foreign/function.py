"""A graph as a function of another library's arrays. It runs on the calling thread, and is no engine task."""

import copy
import dataclasses
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from treadle.engine import Engine
from treadle.graph import Graph, Shape
from treadle.lowering import Buffer, Lowering, Source, View
from treadle.lowering.layout import dense_strides
from treadle.subgraph.backends import resolve_backend
from treadle.subgraph.partitioner import optimize

from ..array.ndarray import NDArray
from ..layouts import Layout, Names
from ..plan import Binding, Plan
from ..program.frame import Frames
from ..program.program import Sizing
from ..regimes import Regimes
from ..shared import Shared
from ..statistics import Statistics
from .team import TeamFrame
from .weights import DerivedFrom, Weight

Order = tuple[int, ...]  # the axes as they lie in memory, outermost first

_frames = Frames(kind=TeamFrame)  # a module may be many graphs, which take turns with one arena


@dataclasses.dataclass(eq=False)
class _Binding(Binding):
    orders: Sequence[Order | None] = ()


class _Plan(Plan):
    """A plan that any weights of its layouts can use.

    Attributes:
        orders: How each output lies in memory.
    """

    def _lower(self, lowering: Lowering, typed: Graph, inputs: Sequence[View]) -> list[View]:
        wanted = cast(_Binding, self._binding).orders
        self.graph = optimize(typed, self._backend)
        in_c_order = all(order is not None and list(order) == sorted(order) for order in wanted)
        results = lowering.inline(self.graph, inputs, outermost=in_c_order)
        self.orders = [x.order if order is None else order for x, order in zip(results, wanted, strict=True)]
        owned: dict[Buffer, View] = {}
        for x, order in zip(results, self.orders, strict=True):
            is_new = x.buffer.source is Source.TEMPORARY and x.buffer not in owned
            if not (is_new and x.fills_buffer and x.is_dense(order)):
                x = lowering.copy(x, lowering.empty(x.shape, x.dtype, order))
            owned[x.buffer] = x
        return lowering.require(list(owned.values()))

    def rebound(self, binding: _Binding) -> "_Plan":
        """Return this plan on the arrays of another binding."""
        other = copy.copy(self)
        # A plan that it falls back on writes to the same outputs.
        other._binding, other._fallbacks = dataclasses.replace(binding, orders=self.orders), []
        other._fill_slots(self.program.slots[: len(self.program.slots) - len(self.orders)])
        return other


class Call(NamedTuple):
    """What serves the runs on inputs of some layouts.

    Attributes:
        outputs: The shape of each output, and the strides in elements that its memory must have.
    """

    plan: _Plan
    sizing: Sizing
    outputs: list[tuple[Shape, Shape]]


class Function(Regimes):
    """The plans of a graph whose sizes all follow from its inputs' shapes and its settings.

    Args:
        weights: The layouts of the inputs from which arrays may be derived ahead of a run.
        sizes: For each other input, the names of the sizes that change. One name is one size.
        settings: The inputs whose contents are sizes.
        orders: How each output must lie in memory, or None to leave that to the plan.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Layout],
        sizes: Mapping[str, Names],
        settings: frozenset[str],
        orders: Sequence[Order | None],
    ) -> None:
        shared = Shared()
        shared.frames = _frames
        stand_ins = {name: NDArray(_stand_in(layout)) for name, layout in weights.items()}
        more: dict[str, Any] = {"shared": shared, "settings": settings, "orders": orders}
        super().__init__(_Binding(graph, stand_ins, resolve_backend(None), {}, **more))
        self._sizes = {name: names for name, names in sizes.items() if any(names)}
        self._sizes |= dict.fromkeys(settings, ())

    def _opened(self, layouts: Mapping[str, Layout]) -> dict[str, Names]:
        return self._sizes

    def call_for(self, key: Hashable, fed: Mapping[str, np.ndarray]) -> Call:
        """Return what serves these inputs, for whose layouts and settings `key` stands."""
        plan, sizing, _, _ = self.route(key, fed, _Plan)
        assert isinstance(plan, _Plan)
        shapes = [shape for shape, _ in sizing.outputs]
        return Call(plan, sizing, [*zip(shapes, map(dense_strides, shapes, plan.orders), strict=True)])

    def statistics(self) -> Statistics:
        """Return how often the graph has been lowered, and why."""
        return self.binding.shared.tally.read(_frames.arena_bytes)


class Bound:
    """A function with one set of weights. Another set costs no lowering."""

    def __init__(self, function: Function, weights: Mapping[str, Weight]) -> None:
        binding = cast(_Binding, function.binding)
        for name, weight in weights.items():
            wanted, got = Layout.of(binding.arrays[name]._data), Layout.of(weight.array._data)
            if got != wanted:
                raise ValueError(
                    f"expected {name} to be {wanted.type.dtype} {wanted}, got {got.type.dtype} {got}"
                )
        shared: Any = copy.copy(binding.shared)
        shared.parameters, shared.derived = dict(weights), DerivedFrom(weights)
        arrays = {name: weight.array for name, weight in weights.items()}
        self._binding = dataclasses.replace(binding, arrays=arrays, shared=shared)
        self._plans: weakref.WeakKeyDictionary[_Plan, _Plan] = weakref.WeakKeyDictionary()

    def run(
        self, engine: Engine, call: Call, fed: Mapping[str, np.ndarray], outputs: list[np.ndarray]
    ) -> None:
        """Fill `outputs`. Of all arrays only the addresses count, and the layouts are those of `call`."""
        if (plan := self._plans.get(call.plan)) is None:
            plan = self._plans[call.plan] = call.plan.rebound(self._binding)
        plan.execute(engine, call.sizing, plan.arrays(fed), outputs)


def _stand_in(layout: Layout) -> np.ndarray:
    """Return an array with this layout and no memory. Lowering never reads a parameter."""
    dtype = np.dtype(layout.type.dtype)
    steps = [stride * dtype.itemsize for stride in layout.strides]
    return np.lib.stride_tricks.as_strided(np.empty(1, dtype), layout.shape, steps, writeable=False)
