"""Training as passes on a typed graph: the training form of its ops, and reverse-mode differentiation."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from .expression import Expression
from .inference import infer
from .ir import G, Graph, Node, Value, constant, variable
from .registry import apply
from .rewriting import rewrite
from .rules import blame
from .simplification import simplify
from .sizes import from_sizes


def for_training(graph: G) -> G:
    """Return `graph` with ops in their training form. Their updates of states become further outputs.

    Equal views are merged, so that the slices of `x.T` are parts of one gradient however often it is written.
    """
    kind, updates = type(graph), list[Value]()

    def training_form(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if (rule := node._definition.training) is None:
            return None
        result, *effects = rule(*[kind([value]) for value in inputs], name=node.name, **node.attrs)
        updates.extend(effect.outputs[0] for effect in effects)
        return result.outputs[:1]

    whole = kind([*rewrite(graph, training_form).outputs, *updates], graph.inputs, graph._states)
    return simplify(whole, _is_plain_view)


def _is_plain_view(node: Node) -> bool:
    return node._definition.view and not isinstance(node._definition.gradient, LossGradient)


class LossGradient(NamedTuple):
    """A gradient rule that starts a gradient, and so applies even where none reaches its op's result."""

    rule: Callable[..., Any]

    def __call__(self, *values: Expression, **attrs: object) -> Any:
        return self.rule(*values, **attrs)


class Part(NamedTuple):
    """A gradient that is zero but for some elements. A rule may give one in the place of a whole tensor.

    All the parts of one value become one `sum_of_parts`, which describes `place` and the operands.
    """

    place: tuple[Any, ...]
    operands: Sequence[Any]


class Backward(NamedTuple):
    """A graph from head gradients and saved values, in that order, to the gradients of some variables."""

    graph: Expression
    saved: list[Value]  # the forward graph's values that it reads
    has_gradient: list[bool]  # for each output, whether it depends on a wanted variable


def differentiate(graph: Graph, outputs: Sequence[Value], wanted: Sequence[str]) -> Backward:
    """Differentiate `outputs` of a typed graph without regions, by the variables named in `wanted`."""
    kind = cast(type[Expression], type(graph))  # gradient rules apply ops, so they need symbols
    active = _active(graph, set(wanted))
    heads = [variable(f"head {number}", value.type) for number, value in enumerate(outputs)]
    stand_ins: dict[Value, Value] = {}
    gradients: dict[Value, Expression] = {}
    parts: dict[Value, list[Part]] = {}

    def saved(value: Value) -> Expression:
        if value.data is None and value not in stand_ins:
            stand_ins[value] = variable(f"{len(stand_ins)} {value.name}", value.type)
        return kind([stand_ins.get(value, value)])

    def accumulate(value: Value, gradient: Expression | Part | None) -> None:
        if gradient is None or value not in active:
            return
        if isinstance(gradient, Part):
            parts.setdefault(value, []).append(gradient)
        else:
            fitted = _fit(gradient, value)
            gradients[value] = gradients[value] + fitted if value in gradients else fitted

    def total(value: Value) -> Expression:
        if own := parts.pop(value, None):
            operands, places = [x for part in own for x in part.operands], [part.place for part in own]
            accumulate(value, apply("sum_of_parts", *operands, shape=value.shape, places=places))
        zeros = kind([constant(from_sizes(np.broadcast_to, value.shape, value.dtype.type(0), value.shape))])
        return gradients.pop(value, zeros)

    for value, head in zip(outputs, heads, strict=True):
        accumulate(value, kind([head]))
    for node in reversed(graph.nodes):
        is_loss = isinstance(node._definition.gradient, LossGradient)
        if any(v in active if is_loss else v in gradients or v in parts for v in node.outputs):
            try:
                given = _apply_rule(
                    node, [*map(total, node.outputs)], [*map(saved, node.outputs + node.inputs)]
                )
                for value, gradient in given:
                    accumulate(value, gradient)
            except Exception as error:
                raise blame(error, node.op, node.name, [v.type for v in node.inputs], node.origin) from None

    named = {value.name: value for value in graph.inputs}
    results = [total(named[name]).outputs[0] for name in wanted]
    read = Graph(results)._declared
    kept = [value for value, stand_in in stand_ins.items() if stand_in.name in read]
    for value in kept:
        if value.is_variable and value.name in graph.mutated:
            raise ValueError(f"a gradient needs state {value.name!r}, which the graph updates")
    backward = infer(kind(results, [*heads, *(stand_ins[value] for value in kept)]))
    return Backward(backward, kept, [value in active for value in outputs])


def no_gradient(g: object, y: object, x: object) -> None:
    """The gradient rule of an op whose result counts as a constant."""


def _active(graph: Graph, wanted: Collection[str]) -> set[Value]:
    """Return the float values that depend on a wanted variable, other than through `no_gradient`."""
    active = {value for value in graph.inputs if value.name in wanted}
    for node in graph.nodes:
        if node._definition.gradient is not no_gradient and not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if value.dtype.kind == "f")
    return active


def _apply_rule(
    node: Node, gradients: Sequence[Expression], values: Sequence[Expression]
) -> Iterator[tuple[Value, Expression | Part | None]]:
    """Pair each input with its gradient. `values` stand for the node's results, then its inputs."""
    op, count = node._definition, len(node.outputs)
    if op.gradient is None:
        raise ValueError("this op has no gradient; set grad_req to 'null' for the arguments before it")
    own = (gradients, values[:count]) if op.outputs else (gradients[0], values[0])
    answer = op.gradient(*own, *values[count:], **node.attrs)
    answers = answer if isinstance(answer, list | tuple) and type(answer) is not Part else [answer]
    if len(answers) < len(node.inputs) or not all(isinstance(a, Graph | Part | None) for a in answers):
        raise ValueError(
            f"expected the gradient rule to give a symbol or None for each operand, got {answer!r}"
        )
    return zip(node.inputs, answers, strict=False)


def _fit(gradient: Expression, value: Value) -> Expression:
    """Undo broadcasting and promotion: sum to the value's shape and convert to its dtype."""
    if not gradient.outputs[0].type.known:
        gradient = infer(gradient)  # a rule used an op that is defined by others
    given, extra = gradient.shape, len(gradient.shape) - len(value.shape)
    if extra < 0 or any(
        size not in (1, other) for size, other in zip(value.shape, given[extra:], strict=True)
    ):
        raise ValueError(f"expected a gradient of shape {value.shape}, got {given}")
    if extra or given != value.shape:  # tuples compare items before lengths
        axes = [axis for axis, size in enumerate(given) if axis < extra or size != value.shape[axis - extra]]
        gradient = gradient.sum(axis=axes, keepdims=True).reshape(value.shape)
    return gradient if gradient.dtype == value.dtype else gradient.astype(value.dtype)
