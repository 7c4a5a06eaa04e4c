"""Translating an FX graph of ATen ops, node by node."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node, map_arg

from treadle.graph import Expression, TensorType, value_of, variable
from treadle.graph.bodies import Trace
from treadle.graph.rules import is_blamed
from treadle.ops.control.branch import make_cond

from ..expressions import constant
from . import (  # noqa: F401 (importing them fills the table)
    attention,
    elementwise,
    gradients,
    indexing,
    layers,
    products,
    recurrent,
    reductions,
    scalars,
    shapes,
)
from .table import TRANSLATIONS, Call, Unsupported
from .values import array_of, cast, reshaped, stated, type_of

# Takes a node that the table refuses, and its args and kwargs with each node's translation in its place.
# Returns what stands for the node's result: an expression, a number, None, or a list of those.
Fallback = Callable[[Node, tuple[Any, ...], dict[str, Any]], Any]


def _each(function: Callable[[Any], Any], traced: object) -> Any:
    """Apply a function to a node's traced result, or to each of several. None stays None."""
    if isinstance(traced, list | tuple):
        return [_each(function, item) for item in traced]
    return None if traced is None else function(traced)


def stand_in(node: Node) -> Any:
    """Return variables of the types of a node's results."""

    def one(traced: object) -> object:
        is_plain = type(traced) in (bool, int, float)
        return traced if is_plain else Expression([variable(node.name, type_of(traced))])

    return _each(one, _traced(node))


def _traced(node: Node) -> Any:
    if "val" not in node.meta and node.op == "get_attr":
        node.meta["val"] = _attribute(node)
    if "val" not in node.meta and node.users:
        raise Unsupported("a result of unknown type")
    return node.meta.get("val")


def _attribute(node: Node) -> Any:
    return functools.reduce(getattr, node.target.split("."), node.graph.owning_module)


def _conformed(result: Any, traced: object) -> Any:
    """Return a translation's result with the type that torch gave it."""
    if isinstance(traced, list | tuple):
        return [_conformed(*pair) for pair in zip(result, traced, strict=True)]
    if traced is None or not isinstance(result, Expression):
        return None if traced is None else result
    dtype, shape = type_of(traced)
    if shape == () and result.shape != ():  # a scalar was made a vector, so that it had an axis
        result = result.reshape(())
    return stated(cast(result, np.dtype(dtype)), shape or ())


def _arguments(node: Node, value: Callable[[Node], Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return a node's translated arguments, as its schema lists them and with its defaults."""
    args, kwargs = list(map_arg(node.args, value)), dict(map_arg(node.kwargs, value))
    schema = getattr(node.target, "_schema", None)
    for argument in schema.arguments[len(args) :] if schema else ():
        given = kwargs.pop(argument.name, argument.default_value)
        if argument.kwarg_only:
            kwargs[argument.name] = given
        else:
            args.append(given)
    # Where the schema has a list of a fixed length, one number may stand for it.
    for position, argument in enumerate(schema.arguments[: len(args)] if schema else ()):
        if argument.N and isinstance(args[position], int):
            args[position] = [args[position]] * argument.N
    return args, kwargs


def _branch(node: Node, value: Callable[[Node], Any], draws: bool) -> Sequence[Expression]:
    """Translate `torch.cond`, whose branches are graphs of its operands."""
    graphs = [_attribute(branch).graph for branch in node.args[1:3]]
    if reasons := sorted({reason for graph in graphs for reason in refusals(graph, draws)}):
        raise Unsupported(", ".join(reasons))
    predicate, operands = map_arg((node.args[0], node.args[3]), value)
    predicate, traces = reshaped(cast(predicate, bool), ()), []
    for graph in graphs:
        traces.append(trace := Trace())
        results = translate(graph, operands, draws=draws)
        trace.outputs = [value_of(x if isinstance(x, Expression) else constant(x)) for x in results]
    return list(make_cond(predicate, traces[0], traces[1]))


def _translated(node: Node, value: Callable[[Node], Any], draws: bool) -> Any:
    """Return the translation of a call, or raise Unsupported."""
    if node.target is operator.getitem:
        return value(node.args[0])[node.args[1]]
    if node.target is torch.ops.higher_order.cond:
        return _conformed(_branch(node, value, draws), _traced(node))
    if (translation := TRANSLATIONS.get(node.target)) is None:
        raise Unsupported("")
    if translation.draws and not draws:
        raise Unsupported("random numbers from torch's generator")
    types = _each(type_of, traced := _traced(node))
    for source in node.all_input_nodes:
        _each(type_of, _traced(source))
    first = types if isinstance(types, TensorType) else next(filter(None, types or ()), TensorType())
    args, kwargs = _arguments(node, value)
    if any(isinstance(item, complex) for item in (*args, *kwargs.values())):
        raise Unsupported("complex numbers")
    kwargs["call"] = Call(node, np.dtype(first.dtype), value)
    try:
        result = translation.function(*args, **{k: v for k, v in kwargs.items() if k in translation.keywords})
        return _conformed(result, traced)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        if is_blamed(error):  # one of our ops does not take what torch's does
            raise Unsupported(str(error).partition("; made at")[0]) from None
        raise


def refusal(node: Node, draws: bool = False) -> str | None:
    """Return a call's op and why the table does not take it, or None if it does.

    Args:
        draws: Take ops that draw random numbers. Those then follow `td.random.seed`, and not torch's seed.
    """
    try:
        if node.target is operator.getitem:
            _each(type_of, _traced(node))
        else:
            _translated(node, stand_in, draws)
    except Unsupported as error:
        name = str(node.target) if hasattr(node.target, "overloadpacket") else node.target.__name__
        return f"{name} ({error})" if str(error) else name
    return None


def refusals(graph: Graph, draws: bool = False) -> list[str]:
    """Return each distinct refusal of a graph's calls."""
    calls = [
        node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem
    ]
    return sorted({reason for node in calls if (reason := refusal(node, draws))})


def is_supported(node: Node, draws: bool = False) -> bool:
    """Return whether `translate` takes a node, with the dtypes and arguments that it has."""
    if node.op == "get_attr":
        return isinstance(_attribute(node), torch.Tensor)
    return node.op in ("placeholder", "output") or (node.op == "call_function" and not refusal(node, draws))


def translate(
    graph: Graph, inputs: Sequence[Any], fallback: Fallback | None = None, draws: bool = False
) -> list[Any]:
    """Return the outputs of a functional graph of ATen ops, whose nodes have `meta["val"]`.

    Each is an expression, a number or None. An expression may be one of the inputs, or a constant.

    Args:
        inputs: For each placeholder, an expression of known dtype and rank, or a number. A SymInt is an int
            or a scalar int64 expression, such as `shape(x)[i]`.
        fallback: Stands in for each node that `is_supported` refuses. Without it, one raises Unsupported.
        draws: As for `refusal`.
    """
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node, given in values.items():
        if isinstance(given, Expression) and given.shape is None:  # as that of `shape(x)[i]` is until bind
            stated(given, type_of(_traced(node)).shape or ())
    for node in graph.nodes:
        if node.op == "get_attr":
            held = _attribute(node)
            values[node] = constant(array_of(held)) if isinstance(held, torch.Tensor) else held
        elif node.op == "call_function":
            try:
                values[node] = _translated(node, values.__getitem__, draws)
            except Unsupported as error:
                if fallback is None:
                    raise Unsupported(f"cannot translate {refusal(node, draws) or error}") from None
                values[node] = fallback(node, *map_arg((node.args, node.kwargs), values.__getitem__))
        elif node.op not in ("placeholder", "output"):
            raise Unsupported(f"cannot translate a node of kind {node.op}; expected a graph of ATen ops")
    outputs = map_arg(graph.output_node().args[0], values.__getitem__)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]
