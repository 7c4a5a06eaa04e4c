"""Type inference. A node is typed as it is made, so inferring a graph is making it again from its inputs."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

import numpy as np
from numpy.typing import DTypeLike

from .bodies import Port, Typed, check_body
from .evaluation import ShapeArithmetic, evaluate, folded
from .ir import (
    FromInput,
    G,
    Graph,
    Node,
    Origin,
    Value,
    constant,
    is_deferred,
    is_number,
    nodes_between,
    variable,
    with_outputs,
)
from .names import NamedShape, is_promised
from .op import Attrs, Op
from .registry import registry
from .rewriting import Rewriter, inline
from .rules import (
    about,
    as_scalar,
    blame,
    count_outputs,
    for_rule,
    result_dtypes,
    result_types,
    scalar_dtypes,
)
from .sizes import Size, SizedArray, elements_of
from .types import UNKNOWN, NotKnown, PartialShape, TensorType, as_shape, merge_shapes

_FLOAT32 = np.dtype(np.float32)
_FROZEN = frozenset([int, float, bool, str, type(None), Size])
MAX_SETTING = 2**16  # elements of a value that serves as an attribute


NamedTypes = Callable[[Op, Sequence[Value], Attrs, Sequence[TensorType]], list[TensorType]]
_named_types: list[NamedTypes] = []


def type_named_sizes_with(function: NamedTypes) -> None:
    """Name the function that adds to a node's types what follows from the sizes that a user has named."""
    _named_types[:] = [function]


def _with_names(op: Op, inputs: Sequence[Value], attrs: Attrs, types: list[TensorType]) -> list[TensorType]:
    for value in inputs:
        if type(value.type.shape) is NamedShape and is_promised(value.shape):
            return _named_types[0](op, inputs, attrs, types) if _named_types else types
    return types


def freeze(attr: object) -> Any:
    """Return an attribute in plain, hashable form: tuples for sequences, Python numbers for NumPy's."""
    if type(attr) in _FROZEN:
        return attr
    if type(attr) is SizedArray:
        attr = elements_of(attr)
    if isinstance(attr, np.ndarray | np.generic):
        attr = attr.tolist()
    return tuple(map(freeze, attr)) if isinstance(attr, list | tuple | range) else attr


def make_node(op: Op, inputs: Sequence[Value], attrs: Attrs, name: str, origin: Origin = None) -> Node:
    """Make a node whose results are typed as far as its inputs allow."""
    try:
        if "subgraph" in attrs:
            attrs = _retype_region(inputs, attrs)
            types = [value.type for value in attrs["subgraph"].outputs]
        elif op.control:  # the bodies stay as they are, since other shapes may yet come
            for body in (attr for attr in attrs.values() if isinstance(attr, Graph)):
                check_body(body, len(inputs))
            types = op.control(_Inference(Graph(()), {}, False).body, *inputs, **attrs).types
        elif op.expand or FromInput in map(type, attrs.values()):
            types = _with_names(op, inputs, attrs, _deferred_types(op, inputs, attrs))
        else:
            inputs = _adapt_numbers(op, inputs)
            types = _with_names(op, inputs, attrs, result_types(op, [value.type for value in inputs], attrs))
            for index in op.mutates:
                if not inputs[index].is_variable:
                    raise ValueError(f"operand {index} is updated in place, so it must be a variable")
    except Exception as error:
        raise blame(error, op.name, name, [value.type for value in inputs], origin) from None
    return Node(op, inputs, attrs, types, name, origin)


def _deferred_types(op: Op, inputs: Sequence[Value], attrs: Attrs) -> list[TensorType]:
    """Return what is known of a composite op's results, or of any op's while an attribute has no value."""
    linked = [key for key, attr in attrs.items() if type(attr) is FromInput]
    operands = inputs[: len(inputs) - len(linked)]
    if linked and set(linked).issubset(op.counts):
        return result_types(op, [v.type for v in operands], {**attrs, **dict.fromkeys(linked, UNKNOWN)})
    if linked and registry.get(op.name) is op:  # a user's dtype rule may look at any attribute
        with contextlib.suppress(TypeError):  # which is raised again once the attribute is there
            return [TensorType(dtype) for dtype in _expected_dtypes(op, operands, attrs)]
    return [TensorType()] * count_outputs(op, attrs)


def _adapt_numbers(op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
    if not any(map(is_number, inputs)) or any(value.dtype is None for value in inputs):
        return inputs
    dtypes = scalar_dtypes(op, [value.data if is_number(value) else value.dtype for value in inputs])
    pairs = zip(inputs, dtypes, strict=True)
    return [constant(as_scalar(value.data, dtype)) if is_number(value) else value for value, dtype in pairs]


def _expected_dtypes(op: Op, inputs: Sequence[Value], attrs: Attrs) -> list[np.dtype | None]:
    return result_dtypes(op, [value.data if is_number(value) else value.dtype for value in inputs], attrs)


def _is_open(value: Value) -> bool:
    return value.node is None and not value.type.known


def _stand_in(value: Value, default: DTypeLike) -> Value:
    """Return a variable with the shape of `value`, in the form that rules compute with, and some dtype."""
    dtype = np.dtype(default) if value.dtype is None else value.dtype
    return value if is_number(value) else variable("", TensorType(dtype, for_rule(tuple(value.shape))))


def _retype_region(inputs: Sequence[Value], attrs: Attrs) -> Attrs:
    ports = list(zip(attrs["subgraph"].inputs, inputs, strict=True))
    if all(port.type == value.type for port, value in ports):
        return attrs
    types = {port.name: value.type for port, value in ports}
    return {
        key: infer(attr, types, complete=False) if isinstance(attr, Graph) else attr
        for key, attr in attrs.items()
    }


def infer(
    graph: G,
    types: Mapping[str, TensorType] | None = None,
    *,
    complete: bool = True,
    constants: Mapping[str, Value] | None = None,
    pin: bool = False,
    fold_shapes: bool = False,
) -> G:
    """Return `graph` typed as far as possible, with deferred nodes in their final form where they can be.

    Args:
        types: Replaces the declared types of the inputs that it names.
        complete: Give every input a dtype: what its consumers suggest, or float32.
        constants: What nodes read in the place of the inputs that it names.
        pin: Mark the inputs, so that the result cannot be run on other shapes.
        fold_shapes: Compute the integer arithmetic on shapes at once, and make no nodes for it.
    """
    current = {name: (types or {}).get(name, declared) for name, declared in graph._declared.items()}
    while True:
        attempt = _Inference(graph, current, complete, pin, fold_shapes)
        result = attempt.run(constants or {})
        if not attempt.needs_another_sweep:
            return result
        current = {value.name: value.type for value in result.inputs}


class _Inference(Generic[G]):
    """One sweep over a graph. A parameter learns its type from the first consumer that knows it."""

    def __init__(
        self,
        graph: G,
        types: Mapping[str, TensorType],
        complete: bool,
        pin: bool = False,
        fold_shapes: bool = False,
    ) -> None:
        self.graph = graph
        self.complete = complete
        self.variables = {v.name: variable(v.name, types[v.name], pin or v._pinned) for v in graph.inputs}
        self.own = set(self.variables.values())
        self.has_open_types = not all(value.type.known for value in self.own)
        self.consumed: set[Value] = set()
        self.needs_another_sweep = False  # an input's type grew after a node was typed from it
        self.evaluated: dict[Value, np.ndarray] = {}
        self.arithmetic = ShapeArithmetic() if fold_shapes else None

    def run(self, constants: Mapping[str, Value]) -> G:
        rewriter = Rewriter(self._retype)
        _, read = self.graph._walk  # several variables may share a name
        rewriter.replace(read, [constants.get(value.name, self.variables[value.name]) for value in read])
        rewriter.visit(self.graph.nodes)
        for value in self.variables.values():
            if self.complete and value.dtype is None:
                value.type = TensorType(_FLOAT32, value.shape)
        outputs = rewriter.current(self.graph.outputs)
        outputs = [constant(np.asarray(value.data)) if is_number(value) else value for value in outputs]
        return with_outputs(self.graph, outputs, list(self.variables.values()))

    def _retype(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        try:
            # The bodies of a branch or a loop tell theirs as they are typed.
            if self.has_open_types and not node._definition.control and any(map(_is_open, inputs)):
                self._learn(node, inputs)
            if self.arithmetic:
                return self.arithmetic.results(node, inputs, self._remake)
            return self._remake(node, inputs)
        except Exception as error:
            raise blame(error, node.op, node.name, [v.type for v in inputs], node.origin) from None

    def _learn(self, node: Node, inputs: Sequence[Value]) -> None:
        """Fill in what `node` says about the types of the variables that it reads."""
        op = node._definition
        hints: dict[int, TensorType] = {}
        if (inner := node.subgraph) is not None:
            given = {port.name: value.type for port, value in zip(inner.inputs, inputs, strict=True)}
            hints = {
                i: port.type for i, port in enumerate(infer(inner, given, complete=self.complete).inputs)
            }
        elif op.parameters and inputs[0].shape is not None:
            with contextlib.suppress(NotKnown, IndexError):  # a wrong rank is the shape rule's to report
                shapes = op.parameters(*[for_rule(value.shape) for value in inputs], **node.attrs)
                hints = {index: TensorType(None, as_shape(shape)) for index, shape in shapes.items()}
        floats = (v.dtype for v in inputs if v.dtype is not None and v.dtype.kind == "f" and not is_number(v))
        usual = next(floats, _FLOAT32)
        for index, value in enumerate(inputs):
            if not value.is_variable or value.type.known:
                continue
            dtype, shape = hints.get(index, TensorType())
            self._take_hint(value, np.dtype(op.expects.get(index, usual)) if dtype is None else dtype, shape)

    def _take_hint(self, value: Value, dtype: np.dtype | None, shape: PartialShape | None) -> None:
        with about(f"argument {value.name!r}"):
            shape = merge_shapes(shape, value.shape)
        self.needs_another_sweep |= shape != value.shape and value in self.consumed
        value.type = TensorType(dtype if value.dtype is None and self.complete else value.dtype, shape)
        self.consumed.add(value)

    def body(self, body: Graph, ports: Sequence[Port]) -> Graph:
        """Return the body of a branch or a loop, typed for these inputs."""
        named = dict(zip([value.name for value in body.inputs], ports, strict=True))
        fixed = {name: folded(port.source) for name, port in named.items() if port.is_source}
        kind = type(self.graph) if isinstance(self.graph, type(body)) else type(body)
        typed = infer(
            kind(body.outputs, body.inputs, body._states),
            {name: port.type for name, port in named.items()},
            complete=self.complete,
            constants={name: value for name, value in fixed.items() if value.data is not None},
            fold_shapes=self.arithmetic is not None,
        )
        for (_, source, is_source), value in zip(ports, typed.inputs, strict=True):
            is_open = source in self.own and not source.type.known
            if is_open and value in typed._uses:
                self._take_hint(source, value.dtype, value.shape if is_source else None)
        return typed

    def _control(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        op = node._definition
        assert op.control
        for index, value in enumerate(inputs):
            if value in self.own and index in op.expects:
                self._take_hint(value, np.dtype(op.expects[index]), None)
        typed: Typed = op.control(self.body, *inputs, **node.attrs)
        if typed.taken is not None and typed.taken._is_final:
            return inline(typed.taken, inputs)
        return Node(op, inputs, {**node.attrs, **typed.bodies}, typed.types, node.name, node.origin).outputs

    def _remake(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        """Make `node` on new inputs. A deferred node takes its final form if all that it needs is known."""
        op, attrs = node._definition, node.attrs
        if op.control:
            return self._control(node, inputs)
        if is_deferred(node):
            with contextlib.suppress(NotKnown):
                inputs, attrs = self._read_attributes(inputs, attrs)
                if op.expand:
                    return self._expand(node, inputs, attrs)
        return make_node(op, inputs, attrs, node.name, node.origin).outputs

    def _read_attributes(self, inputs: Sequence[Value], attrs: Attrs) -> tuple[Sequence[Value], Attrs]:
        """Replace the attributes that come from inputs by their values, and drop those inputs."""
        sources = {key: inputs[attr.index] for key, attr in attrs.items() if type(attr) is FromInput}
        for key, value in sources.items():
            if value.type.known and math.prod(value.shape) > MAX_SETTING:
                raise ValueError(f"expected at most {MAX_SETTING} numbers for {key}, got {value.type}")
        arrays = evaluate(list(sources.values()), None, self.evaluated)
        settled = {key: freeze(array) for key, array in zip(sources, arrays, strict=True)}
        return inputs[: len(inputs) - len(sources)], {**attrs, **settled}

    def _expand(self, node: Node, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        """Replace a composite node by its definition, or keep it until its operands are fully typed."""
        op = node._definition
        if not all(value.type.known for value in inputs):
            shapes, dtypes = self._expected_shapes(op, inputs, attrs), _expected_dtypes(op, inputs, attrs)
            types = [TensorType(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
            # The old node decides, since the operands' named sizes may be numbers by now.
            if _named_types and any(is_promised(value.shape) for value in (*node.inputs, *inputs)):
                types = _named_types[0](op, inputs, attrs, types)
            return Node(op, inputs, attrs, types, node.name, node.origin).outputs
        results = self._expansion(op, inputs, attrs)
        nodes = nodes_between(inputs, results)
        if not any(is_deferred(inner) for inner in nodes):
            return results
        rewriter = Rewriter(self._remake)
        rewriter.visit(nodes)
        return rewriter.current(results)

    def _expansion(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> list[Value]:
        assert op.expand
        answer = op.expand(*[type(self.graph)([value]) for value in inputs], **attrs)
        return [result.outputs[0] for result in op.results(answer)]

    def _expected_shapes(
        self, op: Op, inputs: Sequence[Value], attrs: Attrs
    ) -> Sequence[PartialShape | None]:
        """Return the shapes that a composite op will give, as far as its operands' shapes settle them.

        Its definition is its shape rule, so it is applied to stand-ins that have those shapes. It may refuse
        an unknown size, or the dtype that stands in for an unknown one. That settles nothing, and a real
        fault is raised again when the node is expanded.
        """
        if all(value.shape is not None for value in inputs):
            stand_ins = [_stand_in(value, op.expects.get(i, np.float64)) for i, value in enumerate(inputs)]
            with contextlib.suppress(NotKnown, TypeError, ValueError):
                return [v.shape and as_shape(v.shape) for v in self._expansion(op, stand_ins, attrs)]
        return [None] * count_outputs(op, attrs)
