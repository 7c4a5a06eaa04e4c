"""Softmax, layer norm and GELU, recognised when they are written out."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import Graph, Node, Value, apply, constant, copy_node
from treadle.ops import functions

from ..interface import Property, Selector
from ..partitioner import optimize
from .elementwise import FuseElementwise
from .matching import Match, Pattern, any_number, anything, either, flagged, number, op, product, reduction

_REACH = 8  # the most nodes from an anchor to the end of its pattern
_NOTHING = Match(frozenset(), {})

_x, _gamma, _beta = map(anything, ("x", "gamma", "beta"))


def _softmax_spellings() -> tuple[Pattern, Pattern]:
    largest = reduction("max", _x)
    shifted = op("subtract", _x, largest)

    def total(exponent: Pattern) -> Pattern:
        return reduction("sum", op("exp", exponent))

    unshifted_total = flagged("unshifted", total(_x))
    log_total = either(
        flagged("unshifted", reduction("logsumexp", _x)),
        op("add", largest, op("log", total(shifted))),
        op("log", unshifted_total),
    )
    log_softmax = either(
        op("subtract", shifted, either(op("log", total(shifted)), reduction("logsumexp", shifted))),
        op("subtract", _x, log_total),
    )
    quotients = [
        product(op("exp", e), (sum_, -1)) for e, sum_ in ((shifted, total(shifted)), (_x, unshifted_total))
    ]
    return either(*quotients, op("exp", log_softmax)), log_softmax


def _softmax(op_name: str, x: Any, axes: tuple[int, ...], name: str, **unshifted: bool) -> Any:
    return apply(op_name, x, axis=axes, name=name, **unshifted)


def _one_over_count(match: Match) -> float | None:
    shape = match.names["x"].shape
    sizes: Any = [shape[axis] if shape and axis < len(shape) else None for axis in match.names["axes"]]
    return 1 / math.prod(sizes) if all(sizes) else None


def _layer_norm_spellings() -> tuple[Pattern, Pattern]:
    """Return the pattern of the root that a layer norm divides by, and that of the whole."""

    def average(operand: Pattern) -> Pattern:
        return either(reduction("mean", operand), product(reduction("sum", operand), times=_one_over_count))

    mean = either(average(_x), reduction("var_mean", _x, output=1))
    centred = op("subtract", _x, mean)
    std = reduction("std", either(_x, centred), correction=0)
    from_moments = op("subtract", average(product((_x, 2))), product((mean, 2)))
    variance = either(
        average(product((centred, 2))),
        *[reduction(name, either(_x, centred), correction=0) for name in ("var", "var_mean")],
        product((std, 2)),
        from_moments,
        op("maximum", from_moments, number(0)),
    )
    padded = either(op("add", variance, any_number("eps")), variance)
    divisors = [(padded, -0.5), (std, -1)]
    scales: list[Any] = [[divisor, *weight] for weight in ([_gamma], []) for divisor in divisors]
    scaled = either(*[product(centred, *scale) for scale in scales])
    # TensorFlow multiplies x and its mean apart.
    apart = [op("add", product(_x, *scale), op("subtract", _beta, product(mean, *scale))) for scale in scales]
    root = either(op("sqrt", padded), op("power", padded), op("std", _x))
    return root, either(op("add", scaled, _beta), scaled, *apart)


def _gelu_of(curve: Pattern) -> Pattern:
    return either(
        product(_x, op("add", number(1), curve), times=0.5),
        product(_x, op("add", number(0.5), product(curve, times=0.5))),
        op("add", product(_x, times=0.5), product(_x, curve, times=0.5)),
    )


def _gelu_curves() -> tuple[Pattern, Pattern]:
    slope, bend = math.sqrt(2 / math.pi), 0.044715
    cubic = either(
        product(op("add", _x, product((_x, 3), times=bend)), times=slope),
        product(_x, op("add", number(1), product((_x, 2), times=bend)), times=slope),
        product(_x, op("add", number(slope), product((_x, 2), times=slope * bend))),
        op("add", product(_x, times=slope), product((_x, 3), times=slope * bend)),
    )
    return op("erf", product(_x, times=math.sqrt(0.5))), op("tanh", cubic)


def _is_layer_norm(x: Value, axes: tuple[int, ...], eps: float = 0.0, **weights: Value) -> bool:
    """Whether the axes are the last ones, and gamma and beta span them and no others."""
    sizes = x.shape[axes[0] :]
    spans = all(w.shape == (1,) * (len(w.shape) - len(sizes)) + sizes for w in weights.values())
    return len(sizes) == len(axes) and all(sizes) and spans and 0 <= eps < math.inf


def _layer_norm(x: Any, axes: tuple[int, ...], name: str, eps: float = 0.0, **weights: Any) -> Any:
    sizes = x.shape[axes[0] :]
    weights = {key: w if w.shape == sizes else w.reshape(sizes) for key, w in weights.items()}
    if "gamma" not in weights:
        weights["gamma"] = functions.broadcast_to(type(x)([constant(np.ones((), x.dtype))]), sizes)
    return functions.layer_norm(x, **weights, eps=eps, name=name)


class _Rule(NamedTuple):
    """A pattern and its replacement. Both functions take the pattern's names as keywords."""

    anchor: Pattern  # a part of every spelling that is rare elsewhere, and quick to rule out
    pattern: Pattern
    build: Callable[..., Any]
    accepts: Callable[..., bool] = lambda **names: True


def _stands_alone(graph: Graph, last: Node, match: Match) -> bool:
    """Whether the match keeps to one float dtype and to x's shape, and only its result is used elsewhere."""
    operands = [meaning for meaning in match.names.values() if isinstance(meaning, Value)]
    values = [*operands, *(value for node in match.nodes for value in node.outputs)]
    x = match.names["x"]
    return (
        all(value.shape is not None and value.dtype is not None for value in values)
        and all(value.dtype == x.dtype and value.dtype.kind == "f" for value in values)
        and last.outputs[0].shape == x.shape
        and not any(value.node in match.nodes for value in operands)
        and graph.escaping(list(match.nodes)) == [last.outputs[0]]
    )


def _find(graph: Graph, anchor: Node, rules: Sequence[_Rule]) -> tuple[Node, _Rule, Match] | None:
    """Return the last node, the rule and the match of the longest pattern through `anchor`."""
    rules = [rule for rule in rules if any(rule.anchor(anchor.outputs[0], _NOTHING))]
    # Whatever reads a node inside a match is inside too, so any path from the anchor meets the last node.
    path = [anchor]
    while rules and len(path) <= _REACH and (readers := graph.consumers(path[-1].outputs[0])):
        path.append(readers[0])
    for last in reversed(path):
        for rule in rules:
            for match in rule.pattern(last.outputs[0], _NOTHING):
                if (
                    anchor in match.nodes
                    and _stands_alone(graph, last, match)
                    and rule.accepts(**match.names)
                ):
                    return last, rule, match
    return None


class _Matched(Selector):
    """Takes the nodes of the match through a seed, and whatever `surroundings` would add to them."""

    def __init__(self, rules: Sequence[_Rule], surroundings: Selector) -> None:
        self._rules, self._surroundings = rules, surroundings

    def select(self, node: Node) -> bool:
        found = _find(self.graph, node, self._rules)
        if found:
            self._nodes = found[2].nodes
            self._surroundings.graph = self.graph
            self._surroundings.select(node)
        return found is not None

    def select_input(self, node: Node, producer: Node) -> bool:
        return producer in self._nodes or self._surroundings.select_input(node, producer)

    def select_output(self, node: Node, consumer: Node) -> bool:
        return consumer in self._nodes or self._surroundings.select_output(node, consumer)


class _Recognise(Property):
    rules: Sequence[_Rule]

    def selector(self) -> Selector:
        return _Matched(self.rules, Selector())

    def replace(self, subgraph: Any) -> Any:
        """Return the region with one op in place of each match. It has none if it was cut short."""
        finds = filter(None, (_find(subgraph, node, self.rules) for node in subgraph.nodes))
        ends = {last: (rule, match) for last, rule, match in finds}
        kind, made = type(subgraph), dict[Value, Value]()
        for node in subgraph.nodes:
            if node in ends:
                rule, match = ends[node]
                names = {
                    name: kind([made.get(meaning, meaning)]) if isinstance(meaning, Value) else meaning
                    for name, meaning in match.names.items()
                }
                outputs = rule.build(**names, name=node.name).outputs
            else:
                outputs = copy_node(node, [made.get(value, value) for value in node.inputs]).outputs
            made.update(zip(node.outputs, outputs, strict=True))
        return kind([made[value] for value in subgraph.outputs]) if ends else None


_SOFTMAX, _LOG_SOFTMAX = _softmax_spellings()
_TOTAL = either(op("sum", op("exp", _x)), op("logsumexp", _x))
_ERF, _TANH = _gelu_curves()


class RecogniseSoftmax(_Recognise):
    """Runs a written-out softmax or log_softmax as that op, which cannot overflow."""

    name = "softmax"
    rules = (
        _Rule(_TOTAL, _SOFTMAX, functools.partial(_softmax, "softmax")),
        _Rule(_TOTAL, _LOG_SOFTMAX, functools.partial(_softmax, "log_softmax")),
    )


class RecogniseLayerNorm(_Recognise):
    """Runs a written-out normalisation of the last axes, with any gamma and beta, as `layer_norm`."""

    name = "layer_norm"
    rules = (_Rule(*_layer_norm_spellings(), _layer_norm, _is_layer_norm),)


class RecogniseGelu(_Recognise):
    """Runs a written-out GELU as `gelu`, in one loop with the elementwise nodes round it."""

    name = "gelu"
    rules = (
        _Rule(_ERF, _gelu_of(_ERF), lambda x, name: functions.gelu(x, name=name)),
        _Rule(_TANH, _gelu_of(_TANH), lambda x, name: functions.gelu(x, "tanh", name=name)),
    )

    def selector(self) -> Selector:
        return _Matched(self.rules, FuseElementwise().selector())

    def replace(self, subgraph: Any) -> Any:
        rewritten = super().replace(subgraph)
        return None if rewritten is None else optimize(rewritten, [FuseElementwise()])
