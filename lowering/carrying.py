"""Lowering a graph whose outputs become its next inputs, so that those are renewed where they lie."""

import enum
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import Graph, Node, Shape, TensorType, Value, apply, op_of
from treadle.graph.sizes import computed
from treadle.kernels.growth import room_for

from .layout import dense_strides
from .loops import copy_kernel, plan_loop
from .lowering import Lowering
from .view import View, one_for_each_slice

CHANGED = ("changed",)  # the name of the input with a flag for each state, set before it is updated


class Way(enum.Enum):
    """How a state gets its next value."""

    KEPT = enum.auto()  # the output is the input
    APPENDED = enum.auto()  # written into spare room after it
    UPDATED = enum.auto()  # scattered into, with a log by which to undo that
    SWAPPED = enum.auto()  # written to other memory, as any output is


class Carried(NamedTuple):
    """One state of a program.

    Attributes:
        room: The shape of the C-ordered array that the state must lie in, from its start on each axis.
        scatter: For an update, its node.
        log: For an update, its indices and what they held before.
    """

    way: Way
    room: Shape
    scatter: Node | None = None
    log: Sequence[View] = ()


def _untransposed(value: Value) -> Value:
    """Return what a value is, if it comes of transposes that cancel. Otherwise return the value."""
    source, in_order = value, list(range(len(value.shape)))
    axes = in_order
    while source.node is not None and source.node.op == "transpose":
        turned = source.node.attrs["axes"] or in_order[::-1]
        source, axes = source.node.inputs[0], [turned[axis] % len(axes) for axis in axes]
        if axes == in_order:
            return _untransposed(source)
    return value


class CarryingLowering(Lowering):
    """A lowering that appends to its states, and scatters into them, in place.

    Spare room leaves gaps between a state's rows, and gaps can change the order of a sum. So each value
    still has the view that it would have in a plain run, which costs nothing unless a step reads it. Only
    readers whose results cannot depend on gaps get the view in the state's own memory instead.
    """

    def carry(
        self, graph: Graph, inputs: Sequence[View], sources: Mapping[str, int]
    ) -> tuple[list[View], dict[str, Carried]]:
        """Lower a graph in which each input of `sources` is next given the output at that position."""
        self._whole, self._names = graph, list(sources)
        self._with_gaps: dict[Value, View] = {}
        self._rooms: dict[Node, View] = {}  # by concatenation
        self._updated: dict[Node, str] = {}
        self._changed = self.input(CHANGED, TensorType(np.dtype(bool), (len(sources),)), (1,))
        self._states: dict[str, Carried] = {}
        views = [
            self._state(value, view, graph.outputs[sources[value.name]]) if value.name in sources else view
            for value, view in zip(graph.inputs, inputs, strict=True)
        ]
        return self.inline(graph, views, outermost=True), {name: self._states[name] for name in sources}

    def _state(self, past: Value, view: View, present: Value) -> View:
        """Choose the way of a state, and return its view as in a plain run."""
        present = _untransposed(present)
        name, node = past.name, present.node
        self._states[name] = Carried(Way.KEPT if present is past else Way.SWAPPED, view.shape)
        if node is None or not node.inputs or node.inputs[0] is not past or 0 in present.shape:
            return view
        if node.op == "concatenate":
            axis, shape = node.attrs["axis"] % view.ndim, list(present.shape)
            shape[axis] = computed(room_for, shape[axis], low=3)
            room = self.input(name, TensorType(view.dtype, tuple(shape)), dense_strides(tuple(shape)))
            self._states[name], self._rooms[node] = Carried(Way.APPENDED, room.shape), room
            held = room.narrow(axis, 0, view.shape[axis])
            plain = self.empty(view.shape, view.dtype)
            return self._either(past, held, self.copy(held, plain))
        is_scatter = node.op in ("scatter_along_axis", "scatter_tuples") and node.attrs["reduction"] != "mean"
        is_sole_reader = [*self._whole.consumers(past)] == [node] and node.inputs.count(past) == 1
        if is_scatter and is_sole_reader and past not in self._whole.outputs:
            self._updated[node] = name
        return view

    def _either(self, value: Value, in_place: View, plain: View) -> View:
        """Note the two views of a value, and return the one that serves any reader."""
        if in_place.same_layout(plain):
            return in_place
        if in_place.order == plain.order:
            self._with_gaps[value] = in_place
        return plain

    def nodes(self, nodes: Iterable[Node], views: dict[Value, View]) -> None:
        if self._node is not None:  # these are inside a region or a body
            super().nodes(nodes, views)
            return
        for node in nodes:
            if node in self._updated:
                self._log(node, *[self.view_of(value, views) for value in node.inputs[:2]])
            in_place: Any = ChainMap({}, self._with_gaps, views)
            if self._with_gaps.keys().isdisjoint(node.inputs):
                super().nodes([node], views)
            elif op_of(node).view:
                super().nodes([node], in_place)
                super().nodes([node], views)
                views.update({x: self._either(x, in_place[x], views[x]) for x in node.outputs})
            elif self._ignores_gaps(node, views):
                super().nodes([node], in_place)
                views.update({value: in_place[value] for value in node.outputs})
            else:
                super().nodes([node], views)
            if node in self._rooms:
                self._append(node, views)

    def _ignores_gaps(self, node: Node, views: dict[Value, View]) -> bool:
        """Return whether a node's results have the same bits and layout, whatever gaps its operands have."""
        if node.subgraph is not None and node.attrs["by"] not in ("elementwise", "product"):
            return False
        head = node if node.subgraph is None else node.subgraph.nodes[0]
        if head.op == "attention" or (node in self._rooms and node.outputs[0] in self._whole.outputs):
            return True
        if head.op == "matmul":  # a single matrix on the right has kernels that its strides choose between
            return len(head.inputs[1].shape) > 2
        if op_of(head).scalar is None and head.op != "concatenate":
            return False
        # Among operands in different orders, the one that reaches furthest would decide the result's.
        orders = {self.view_of(value, views).order for value in node.inputs}
        return len(orders) == len(set(map(len, orders)))

    def _append(self, node: Node, views: dict[Value, View]) -> None:
        room, present = self._rooms[node], node.outputs[0]
        axis = node.attrs["axis"] % room.ndim
        end, outer = node.inputs[0].shape[axis], (self._node, self._op)
        self._node, self._op = node, "append"
        for value in node.inputs[1:]:
            piece = self._with_gaps[value] if value in self._with_gaps else self.view_of(value, views)
            self.copy(piece, room.narrow(axis, end, piece.shape[axis]))
            end += piece.shape[axis]
        self._node, self._op = outer
        views[present] = self._either(present, room.narrow(axis, 0, end), views[present])

    def _log(self, node: Node, state: View, indices: View) -> None:
        """Keep what a scatter will overwrite, and then set the state's flag."""
        name, outer = self._updated[node], (self._node, self._op)
        self._node, self._op = node, node.op
        if 0 in node.inputs[2].shape:
            self._states[name] = Carried(Way.KEPT, state.shape)
        else:
            if node.op == "scatter_tuples":
                before = apply("gather_tuples", state, indices, batch_axes=0)
            else:
                axis = node.attrs["axis"] % state.ndim
                corner = (*indices.shape[:axis], state.shape[axis], *indices.shape[axis + 1 :])
                if (places := one_for_each_slice(indices, state.shape, axis)) is not None:
                    before = apply("take", state, places, axis=axis)
                    indices = places.reshaped(
                        tuple(n if i == axis else 1 for i, n in enumerate(indices.shape))
                    )
                else:
                    before = apply(
                        "take_along_axis", state.restride(corner, state.strides), indices, axis=axis
                    )
            log = self.own([self.copy(indices, self.empty(indices.shape, indices.dtype)), before])
            self._states[name] = Carried(Way.UPDATED, state.shape, node, log)
            true, flag = self.constant([True]), self._changed.narrow(0, self._names.index(name), 1)
            # It counts as reading the state, so that the scatter waits for it.
            self._add(
                [true, flag, state, *log],
                [flag],
                lambda: plan_loop(copy_kernel(true, flag), [true], [flag], 1),
            )
        self._node, self._op = outer

    def changeable(self, view: View) -> View:
        return view if self._node in self._updated else super().changeable(view)
