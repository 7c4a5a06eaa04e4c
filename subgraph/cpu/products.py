"""Convolution and matmul with what follows them: batch norm, bias, a residual and an activation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import Graph, Node, Value, follows_from_shape, op_of
from treadle.lowering import Formula, Lowering, View, scaled_weight
from treadle.lowering.products.geometry import Geometry
from treadle.lowering.products.matmul import Epilogue
from treadle.lowering.products.packed import packed_form
from treadle.ops import functions
from treadle.ops.linalg.products import product
from treadle.ops.nn.convolution import CONVOLUTIONS, convolve, is_depthwise
from treadle.ops.region import Lowered

from ..interface import Property, Selector
from .elementwise import emit_loop

_FOLLOWERS = 16  # the most nodes that a region takes after its product
# A constant scale goes into the weights only if it lies between these. A larger one could make the terms of a
# sum overflow, giving NaN where the scaled sum is infinite, and a smaller one could round weights to zero.
_LEAST_CONSTANT, _MOST_CONSTANT = 2.0**-12, 1.0


class _ProductAndFollowers(Selector):
    """Takes a product and the longest run of elementwise nodes after it of which one value is needed."""

    def __init__(self) -> None:
        self._room = _FOLLOWERS

    def select(self, node: Node) -> bool:
        self._head = node
        return node.op in (*CONVOLUTIONS, "linear", "matmul")

    def select_output(self, node: Node, consumer: Node) -> bool:
        follows = op_of(consumer).scalar is not None
        if not (follows and self._room and consumer.outputs[0].type == self._head.outputs[0].type):
            return False
        self._room -= 1
        return True

    def filter(self, nodes: list[Node]) -> list[Node]:
        for count in range(len(nodes), 1, -1):
            if (
                nodes[0] is self._head
                and _is_epilogue(nodes[:count])
                and len(self.graph.escaping(nodes[:count])) == 1
            ):
                return nodes[:count]
        return [self._head] if self._head.op in CONVOLUTIONS else []


def _is_epilogue(nodes: Sequence[Node]) -> bool:
    """Whether the nodes are a chain of affine steps, then an activation that reads nothing else."""
    made = {nodes[0].outputs[0]}
    activating = False
    for node in nodes[1:]:
        outside = [value for value in node.inputs if value not in made]
        if len(outside) == len(node.inputs):
            return False
        affine = (
            node.op in ("add", "subtract", "multiply", "divide", "batch_norm")
            and len(node.inputs) - len(outside) == 1
        )
        activating |= not affine
        if activating and any(value.data is None or value.shape != () for value in outside):
            return False
        made.add(node.outputs[0])
    return True


class _Fused:
    """A product that absorbs its followers one at a time, for as long as they fit."""

    def __init__(self, lowering: Lowering, head: Node, views: dict[Value, View]) -> None:
        self.lowering, self.head, self.views = lowering, head, views
        self.x, self.weight, *bias = (lowering.view_of(value, views) for value in head.inputs)
        self.bias = bias[0] if bias else None
        self.value = head.outputs[0]
        self.convolves = head.op in CONVOLUTIONS
        self.axis = 1 if self.convolves else len(self.value.shape) - 1
        self.depthwise = self.convolves and is_depthwise(self.weight.shape, head.attrs["groups"])
        self.epilogue = Epilogue()

    def _per_channel(self, view: View) -> View | None:
        """Return `view` as a vector over the channels, if it varies along no other axis."""
        shape = (1,) * (len(self.value.shape) - view.ndim) + view.shape
        if any(size != 1 for axis, size in enumerate(shape) if axis != self.axis):
            return None
        vector, channels = view.reshaped((shape[self.axis],)), self.value.shape[self.axis]
        return vector if vector.shape[0] == channels else functions.broadcast_to(vector, channels)

    def _is_moderate(self, scale: View) -> bool:
        """Whether a scale is fit to go into the weights, as far as that is known at bind."""
        known = scale.literal()
        return known is None or bool(np.all((abs(known) >= _LEAST_CONSTANT) & (abs(known) <= _MOST_CONSTANT)))

    def _scale(self, factor: View) -> bool:
        """Fold a factor into the weights, if that pays and holds."""
        is_packed = packed_form(self.lowering, self.weight, transposed=self.head.op == "matmul") is not None
        if is_packed or self.epilogue.residual is not None:
            return False
        weight = scaled_weight(
            self.lowering.shortcuts, self.weight, factor, -1 if self.head.op == "matmul" else 0
        )
        if weight is None:
            return False
        self.weight = weight
        self.bias = None if self.bias is None else self.bias * factor
        return True

    def _shift(self, shift: View) -> bool:
        self.bias = shift if self.bias is None else self.bias + shift
        return True

    def absorb_affine(self, node: Node) -> bool:
        """Take in a scale, a shift or a residual that reads the current value once."""
        if node.inputs.count(self.value) != 1 or (
            node.inputs[0] is not self.value and node.op not in ("add", "multiply")
        ):
            return False
        others = [
            self.lowering.view_of(value, self.views) for value in node.inputs if value is not self.value
        ]
        if any(view.dtype != self.value.dtype for view in others):
            return False
        if node.op == "batch_norm":
            gamma, beta, mean, var = others
            factor = gamma / functions.sqrt(var + float(node.attrs["eps"]))
            return self.axis == 1 and self._scale(factor) and self._shift(beta - mean * factor)
        vector = self._per_channel(others[0]) if len(others) == 1 else None
        if vector is not None and node.op in ("add", "subtract"):
            return self._shift(vector if node.op == "add" else -vector)
        if vector is not None and node.op == "multiply":
            if any(map(follows_from_shape, node.inputs)):  # the weights would be packed again for each size
                return False
            return self.weight.derivation is not None and self._is_moderate(others[0]) and self._scale(vector)
        if (
            node.op == "add"
            and others[0].shape == self.value.shape
            and self.epilogue.residual is None
            and not self.depthwise
        ):
            self.epilogue = self.epilogue._replace(residual=others[0])
            return True
        return False

    def absorb_activation(self, nodes: Sequence[Node]) -> bool:
        """Take in all of `nodes`, if they are a function of the current value and scalar constants."""
        if bounds := _bounds(nodes, self.value):
            self.epilogue = self.epilogue._replace(low=bounds[0], high=bounds[1])
            return True
        stand_in = self.lowering.empty(self.value.shape, self.value.dtype)
        built = Formula.of_nodes(self.lowering, nodes, {**self.views, self.value: stand_in})
        kernel = built and built[0].in_place_kernel(built[1][nodes[-1].outputs[0]])
        self.epilogue = self.epilogue._replace(activation=kernel)
        return kernel is not None

    def emit(self, last: bool) -> View:
        """Emit the product, whose result is the region's if it comes `last`."""
        epilogue = self.epilogue._replace(bias=self.bias)
        if self.convolves:
            y = self.lowering.concatenation_slot("region") if last else None
            attrs: Any = self.head.attrs
            geometry = Geometry.sliding(self.weight.shape[2:], attrs)
            return convolve(self.lowering, self.x, self.weight, epilogue, geometry, attrs["groups"], y, True)
        weight = self.weight.T if self.head.op == "linear" else self.weight
        return product(self.lowering, self.x, weight, epilogue)


def _bounds(nodes: Sequence[Node], value: Value) -> tuple[float, float] | None:
    """Return the interval to which `nodes` clip `value`, if that is all that they do."""
    (first, *limits), op = nodes[0].inputs, nodes[0].op
    if len(nodes) > 1 or first is not value or op not in ("relu", "clip", "maximum", "minimum"):
        return None
    if any(v.data is None or v.shape != () or np.isnan(v.data) for v in limits):
        return None
    numbers = [float(limit.data) for limit in limits]
    forms = {
        "relu": [0.0, math.inf],
        "clip": numbers,
        "maximum": [*numbers, math.inf],
        "minimum": [-math.inf, *numbers],
    }
    return forms[op][0], forms[op][1]


def _emit(lowering: Lowering, subgraph: Graph, inputs: Sequence[View]) -> list[View] | None:
    head, *rest = subgraph.nodes
    views = dict(zip(subgraph.inputs, inputs, strict=True))
    result = head.outputs[0]
    plain = result.dtype in (np.float32, np.float64) and all(v.dtype == result.dtype for v in head.inputs)
    if not plain or any(len(v.shape) < 2 or 0 in v.shape for v in (*head.inputs[:2], result)):
        return None
    if any(node.outputs[0].type != result.type for node in rest):
        return None
    fused = _Fused(lowering, head, views)
    while rest and len(subgraph.consumers(fused.value)) == 1 and fused.absorb_affine(rest[0]):
        fused.value = rest.pop(0).outputs[0]
    if not rest or fused.absorb_activation(rest):
        return [fused.emit(last=True)]
    views[fused.value] = fused.emit(last=False)
    if not emit_loop(lowering, rest, subgraph.outputs, views):
        lowering.nodes(rest, views)
    return [views[subgraph.outputs[0]]]


class FuseProducts(Property):
    """Folds batch norm into a product's weights, and applies the rest while its results are in registers."""

    name = "product"

    def selector(self) -> Selector:
        return _ProductAndFollowers()

    def replace(self, subgraph: Graph) -> Lowered:
        return Lowered(_emit)
