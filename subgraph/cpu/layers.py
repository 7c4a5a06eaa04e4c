"""Softmax, layer norm, RMS norm and GELU, recognised when they are written out."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from treadle.graph import Expression, Graph, Node, Value, apply, constant
from treadle.graph.patterns import Match, reduction
from treadle.graph.substitution import Substitution, find, possible_anchors, substitute
from treadle.ops import functions
from treadle.ops.nn.spellings import (
    ERF_GELU,
    TANH_GELU,
    Spellings,
    layer_norm_spellings,
    rms_norm_spellings,
    softmax_spellings,
)

from ..interface import Property, Rewrite, Selector


def _keeps_type(match: Match, result: Value) -> bool:
    """Whether the match keeps to one float dtype, and its result has x's shape."""
    values = [*match.operands, *(value for node in match.nodes for value in node.outputs)]
    x = match.names["x"]
    return (
        all(value.shape is not None and value.dtype is not None for value in values)
        and all(value.dtype == x.dtype and value.dtype.kind == "f" for value in values)
        and result.shape == x.shape
    )


def _is_norm(match: Match, result: Value) -> bool:
    """Whether the axes are the last ones, and gamma and beta span them and no others."""
    if not _keeps_type(match, result):
        return False
    axes, eps = match.names["axes"], match.names.get("eps", 0.0)
    sizes = result.shape[axes[0] :]
    shapes = [match.names[key].shape for key in ("gamma", "beta") if key in match.names]
    spans = all(shape == (1,) * (len(shape) - len(sizes)) + sizes for shape in shapes)
    return len(sizes) == len(axes) and all(sizes) and spans and 0 <= eps < math.inf


def _softmax(op: str, x: Expression, axes: tuple[int, ...], name: str, **unshifted: bool) -> Expression:
    return apply(op, x, axis=axes, name=name, **unshifted)


def _layer_norm(
    x: Expression, axes: tuple[int, ...], name: str, eps: float = 0.0, **weights: Expression
) -> Expression:
    sizes = x.shape[axes[0] :]
    weights = {key: w if w.shape == sizes else w.reshape(sizes) for key, w in weights.items()}
    if "gamma" not in weights:
        weights["gamma"] = functions.broadcast_to(Expression([constant(np.ones((), x.dtype))]), sizes)
    return functions.layer_norm(x, **weights, eps=eps, name=name)


def _rms_norm(
    x: Expression, axes: tuple[int, ...], name: str, eps: float = 0.0, gamma: Expression | None = None
) -> Expression:
    sizes = x.shape[axes[0] :]
    gamma = gamma if gamma is None or gamma.shape == sizes else gamma.reshape(sizes)
    return functions.rms_norm(x, gamma, axes, eps, name=name)


def _in_any_form(
    spellings: Spellings,
    build: Callable[..., Expression],
    accepts: Callable[[Match, Value], bool] = _keeps_type,
) -> Substitution:
    return Substitution(spellings.every, build, accepts, spellings.anchor)


class _Matched(Selector):
    """Takes the nodes of the match through a seed."""

    def __init__(self, substitutions: Sequence[Substitution]) -> None:
        self._substitutions = substitutions

    def select(self, node: Node) -> bool:
        if found := find(self.graph, node, self._substitutions):
            self._nodes = found.match.nodes
        return found is not None

    def select_input(self, node: Node, producer: Node) -> bool:
        return producer in self._nodes

    def select_output(self, node: Node, consumer: Node) -> bool:
        return consumer in self._nodes


class _Recognise(Property):
    """Makes each match a region, which keeps the nodes as they were written and runs as the replacement."""

    substitutions: Sequence[Substitution]

    def selector(self) -> Selector:
        return _Matched(self.substitutions)

    def _seeds(self, graph: Graph) -> Sequence[Node]:
        return possible_anchors(graph, self.substitutions)

    def replace(self, subgraph: Graph) -> Graph | None:
        rewritten = substitute(subgraph, self.substitutions)
        return None if rewritten is subgraph else rewritten  # a region that had to be split holds no match


_SOFTMAX, _LOG_SOFTMAX = softmax_spellings(reduction)


class RecogniseSoftmax(_Recognise):
    """Runs a written-out softmax or log_softmax as that op, which cannot overflow."""

    name = "softmax"
    substitutions = (
        _in_any_form(_SOFTMAX, functools.partial(_softmax, "softmax")),
        _in_any_form(_LOG_SOFTMAX, functools.partial(_softmax, "log_softmax")),
    )


class RecogniseLayerNorm(_Recognise):
    """Runs a written-out normalisation of the last axes, with any gamma and beta, as `layer_norm`."""

    name = "layer_norm"
    substitutions = (_in_any_form(layer_norm_spellings(reduction), _layer_norm, _is_norm),)


class RecogniseRmsNorm(_Recognise):
    """Runs a written-out division by the root mean square of the last axes, with any gamma, as `rms_norm`."""

    name = "rms_norm"
    substitutions = (_in_any_form(rms_norm_spellings(reduction), _rms_norm, _is_norm),)


class RecogniseGelu(Rewrite):
    """Turns a written-out GELU into a `gelu` node, which a product, a reduction or a loop can take in."""

    name = "gelu"
    substitutions = (
        _in_any_form(ERF_GELU, functions.gelu),
        _in_any_form(TANH_GELU, functools.partial(functions.gelu, approximate="tanh")),
    )
