"""Walking an ONNX graph: names to symbols, nodes to ops, functions inlined."""

import contextlib
import functools
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, helper
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from treadle.graph import Expression, Graph, Node, TensorType, Value, freeze, placeholder, value_of

from ..expressions import cast, constant, typed, widened
from ..file_names import FileNames, give_names
from ..loaded import Loaded, ModelFileError
from ..refusals import reading, translating
from . import detection, features, layers, math, quantized, recurrent, shapes, signals  # noqa: F401 (they fill the table)
from .control import Subgraph, stand_in
from .narrow import EXACT, FORMATS, Narrow, Typed, converted, held, held_array, holder_of, tagged
from .schema import Signature
from .structure import (
    MAX_DEPTH,
    Opsets,
    captures,
    domain_of,
    find_schema,
    full_name,
    in_order,
    label,
    opsets_of,
    survey,
)
from .table import TRANSLATIONS, Setting, Translation
from .tensors import TensorReader, declared_type

_SMALL = 64  # elements of a tensor that is taken for a shape or the like, not for a weight
_MAX_SETTING = 2**16  # elements of an input that is turned into Python numbers

Slot = Typed | None  # what a name stands for; None for an input that a function was not given
Slots = list[Slot]
Attributes = Mapping[str, AttributeProto]


class _Scope(NamedTuple):
    """Where nodes are read: the values in sight, and the attributes of the function that holds them."""

    values: MutableMapping[str, Slot]
    opsets: Opsets
    attributes: Attributes
    prefix: str = ""
    depth: int = 0


@functools.lru_cache(maxsize=1024)
def _signature(op_type: str, domain: str, version: int) -> Signature:
    return Signature(find_schema(op_type, domain, version))


def _text(name: str | bytes) -> str:
    """Protobuf hands over bytes where a name is not UTF-8."""
    if not isinstance(name, str):
        raise ModelFileError(f"expected names in UTF-8, got {name!r}")
    return name


class _Translator:
    """The state of one model's translation."""

    def __init__(self, model: ModelProto, path: Path | None) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.reader = TensorReader(path)
        self.params: dict[str, np.ndarray] = {}
        self.fixed: dict[Value, np.ndarray] = {}  # parameters that no input may replace
        self.variable_names = {info.name for info in model.graph.input}
        self.node_names: set[str] = set()
        self.named: set[Node] = set()

    # Values

    def attribute(self, attribute: AttributeProto) -> Any:
        """Return an attribute as numbers, strings and tuples of them, as an array, or as a GraphProto."""
        with reading():
            kind, value = attribute.type, helper.get_attribute_value(attribute)
            if kind == AttributeProto.TENSOR:
                return self.reader.read(value)
        if kind == AttributeProto.STRINGS:
            return tuple(item.decode(errors="replace") for item in value)
        return value.decode(errors="replace") if kind == AttributeProto.STRING else freeze(value)

    def parameter(self, name: str, array: np.ndarray) -> Typed:
        """Return a variable that has `array` as its parameter."""
        self.params[_text(name)] = held_array(array)
        self.variable_names.add(name)
        return tagged(placeholder(name, array.shape, holder_of(array.dtype)), array.dtype)

    def stored(self, name: str, array: np.ndarray, is_weight: bool) -> Typed:
        """Return a tensor that the file fixes: a parameter, or a constant, which can fold and fuse."""
        if array.size <= _SMALL and not is_weight:
            return tagged(constant(held_array(array)), array.dtype)
        symbol = self.parameter(name := _unused(name, self.variable_names), array)
        self.fixed[value_of(held(symbol))] = self.params[name]
        return symbol

    def initializers(self, graph: GraphProto, scope: _Scope, replaceable: Sequence[str] = ()) -> None:
        """Put a graph's initializers into its scope."""
        if graph.sparse_initializer:
            raise ModelFileError(f"expected dense initializers, got {len(graph.sparse_initializer)} sparse")
        inputs = set(replaceable)
        for tensor in graph.initializer:
            name = _text(tensor.name)
            with translating(f"initializer {name!r}"):
                with reading():
                    array = self.reader.read(tensor)
                if name in inputs:
                    scope.values[name] = self.parameter(name, array)
                else:
                    is_weight = holder_of(array.dtype).kind == "f" and array.ndim > 0
                    scope.values[name] = self.stored(scope.prefix + name, array, is_weight)

    def setting(self, x: Expression | None) -> Setting:
        """Return an input as plain numbers if the file fixes it."""
        data = None if x is None else self.fixed.get(value_of(x), value_of(x).data)
        return x if data is None or data.size > _MAX_SETTING else freeze(data)

    # Nodes

    def run(self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: _Scope) -> list[Typed]:
        """Translate the nodes of a graph or a function, and return its outputs."""
        if scope.depth > MAX_DEPTH:
            raise ModelFileError(f"expected functions and subgraphs to nest at most {MAX_DEPTH} deep")
        for node in in_order(nodes):
            with translating(f"{node.op_type} (node {label(node)!r})"):
                inputs = [_lookup(name, scope) if name else None for name in node.input]
                results = self.node(node, inputs, scope)
                for index, name in enumerate(node.output):
                    if name and (index >= len(results) or results[index] is None):
                        raise ModelFileError(f"its output {index}, {name!r}, is not supported")
                    if name:
                        scope.values[name] = results[index]
        found = [result for name in outputs if (result := _lookup(name, scope)) is not None]
        if len(found) < len(outputs):
            raise ModelFileError("a subgraph returns an input that its function was not given")
        return found

    def node(self, node: NodeProto, inputs: Slots, scope: _Scope) -> Slots:
        """Return the results of one node."""
        given = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                given[attribute.name] = attribute
            elif attribute.ref_attr_name in scope.attributes:
                given[attribute.name] = scope.attributes[attribute.ref_attr_name]
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self.call(function, node, inputs, defaults | given, scope)

        domain = domain_of(node)
        version = scope.opsets[domain]
        signature = _signature(node.op_type, domain, version)
        while inputs and inputs[-1] is None:
            inputs.pop()
        signature.check_attributes(given)
        dtypes = signature.output_dtypes(inputs, len(node.output))
        if node.op_type == "Constant":
            return [self.stored(scope.prefix + _text(node.output[0]), self.literal(given), False)]
        translation = TRANSLATIONS.get(full_name(node))
        # One operator is rounded once, so no step inside it may overflow float16.
        widens = translation.widens if translation else all(dtype is not None for dtype in dtypes)
        if translation:
            results = self.translated(translation, signature.defaults, node, inputs, given, scope)
        else:
            inputs = [x if x is None or not widens else widened(held(x)) for x in inputs]
            body = _body(signature.schema, version, node, inputs, given)
            survey(body.node, scope.opsets | opsets_of(body), {}, scope.depth)
            results = self.call(body, node, inputs, signature.defaults | given, scope)
        for index, (result, dtype) in enumerate(zip(results, dtypes, strict=False)):
            if isinstance(result, Expression) and dtype is not None:
                results[index] = _conformed(result, dtype, widens, node.op_type in EXACT)
        self.name_nodes(results, scope.prefix + label(node))
        return results

    def translated(
        self,
        translation: Translation,
        defaults: Attributes,
        node: NodeProto,
        inputs: Slots,
        given: Attributes,
        scope: _Scope,
    ) -> Slots:
        """Call a node's translation. That sees narrow values as they are held, a subgraph's too."""
        dtypes = [None if x is None else x.dtype for x in inputs]
        context = {"version": scope.opsets[domain_of(node)], "outputs": len(node.output), "dtypes": dtypes}
        keywords = self.keywords(translation.keywords, defaults, given)
        keywords |= {key: value for key, value in context.items() if key in translation.keywords}
        returned: list[list[Typed]] = []
        for name, attribute in given.items():
            if attribute.type == attribute.GRAPH:
                keywords[name] = self.subgraph(attribute.g, node, inputs, returned, scope)
        plain = [widened(x) if x is not None and translation.widens else x for x in map(held, inputs)]
        operands = [self.setting(x) if i in translation.settings else x for i, x in enumerate(plain)]
        answer = translation.function(*operands, **keywords)
        results: Slots = list(answer) if isinstance(answer, list | tuple) else [answer]
        # A node's results are the last that its subgraphs return: a loop's body first gives a condition.
        for index in range(-len(results), 0) if returned else ():
            first, *others = (outputs[index] for outputs in returned)
            if clash := [other.dtype for other in others if other.dtype != first.dtype]:
                raise ModelFileError(f"expected {first.dtype} from both branches, got {clash[0]}")
            results[index] = _tagged_like(results[index], first)
        return results

    def keywords(self, known: frozenset[str], defaults: Attributes, given: Attributes) -> dict[str, object]:
        """Return a translation's keywords. An attribute that is not `known` to it must have its default."""
        keywords = {}
        for name, attribute in {**defaults, **given}.items():
            value = self.attribute(attribute)
            if name in known:
                keywords[name] = value
            elif name not in defaults or value != self.attribute(defaults[name]):
                raise ModelFileError(f"the attribute {name}={value!r} is not supported")
        return keywords

    def subgraph(
        self, graph: GraphProto, node: NodeProto, operands: Slots, returned: list[list[Typed]], scope: _Scope
    ) -> Subgraph:
        """Prepare a branch or a loop's body.

        Each of its inputs has the narrow type, if any, of the node's operand in the same position.
        Its outputs are added to `returned` with theirs.
        """
        values, captured = {}, {}
        for name in captures(graph):
            values[name] = outer = _lookup(name, scope)
            if outer is not None and value_of(held(outer)).data is None:
                inside = stand_in(held(outer).dtype)
                values[name], captured[value_of(inside)] = _tagged_like(inside, outer), value_of(held(outer))
        inner = scope._replace(values=values, prefix=f"{scope.prefix}{label(node)}/", depth=scope.depth + 1)

        def translate(inputs: Sequence[Expression]) -> list[Expression]:
            if len(inputs) != len(graph.input):
                raise ModelFileError(f"expected a subgraph with {len(inputs)} inputs, got {len(graph.input)}")
            self.initializers(graph, inner)
            for info, x, like in zip(graph.input, inputs, [*operands, *inputs], strict=False):
                values[info.name] = _tagged_like(x, like)
            returned.append(self.run(graph.node, [info.name for info in graph.output], inner))
            return [held(x) for x in returned[-1]]

        return Subgraph(translate, captured)

    def literal(self, given: Attributes) -> np.ndarray:
        """Return what a Constant node holds."""
        if len(given) != 1:
            raise ModelFileError(f"expected one attribute, got {len(given)}")
        ((name, attribute),) = given.items()
        if name in ("sparse_value", "value_string", "value_strings"):
            raise ModelFileError(f"expected dense numbers, got a {name}")
        dtype = None if name == "value" else np.int64 if "int" in name else np.float32
        return np.asarray(self.attribute(attribute), dtype)

    def call(
        self, function: FunctionProto, node: NodeProto, inputs: Slots, attributes: Attributes, scope: _Scope
    ) -> Slots:
        """Inline a function. Inputs that the call leaves out stay absent in its body."""
        if len(inputs) > len(function.input):
            raise ModelFileError(f"expected at most {len(function.input)} inputs, got {len(inputs)}")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets, prefix = scope.opsets | opsets_of(function), f"{scope.prefix}{label(node)}/"
        inner = _Scope(values, opsets, attributes, prefix, scope.depth + 1)
        self.run(function.node, [], inner)
        return [values.get(name) for name in function.output]

    def name_nodes(self, results: Slots, name: str) -> None:
        """Give the nodes just made the name of the ONNX node, so that errors and profiles show it."""
        stack = [value_of(held(result)) for result in reversed(results) if result is not None]
        while stack:
            node = stack.pop().node
            if node is not None and node not in self.named:
                node.name = _unused(f"{name}/{node.op}" if name in self.node_names else name, self.node_names)
                node.origin = None
                self.named.add(node)
                stack += node.inputs


def _conformed(result: Expression, dtype: np.dtype, is_widened: bool, is_exact: bool) -> Typed:
    """Return a node's result in the element type that its schema gives it."""
    if dtype not in FORMATS:
        return cast(result if is_widened and dtype == np.float16 else typed(result, dtype), dtype)
    result = typed(result, holder_of(dtype))
    return Narrow(cast(result, holder_of(dtype)), dtype) if is_exact else converted(result, dtype)


def _tagged_like(x: Slot, like: Slot) -> Slot:
    """Give back to a value the narrow type that it had on the other side of a subgraph's boundary."""
    return Narrow(x, like.dtype) if isinstance(x, Expression) and isinstance(like, Narrow) else x


def _unused(name: str, taken: set[str]) -> str:
    """Return `name`, numbered if need be, and note it as taken."""
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name


def _lookup(name: str, scope: _Scope) -> Slot:
    if name not in scope.values:
        raise ModelFileError(f"the value {name!r} is missing: no input, initializer or node gives it")
    return scope.values[name]


def _body(
    schema: OpSchema, version: int, node: NodeProto, inputs: Slots, attributes: Attributes
) -> FunctionProto:
    """Return ONNX's own definition of a node: the newest that its opset allows, or else the oldest."""
    dependent = schema.context_dependent_function_opset_versions  # on the types and attributes
    versions = dependent or schema.function_opset_versions
    chosen = max((v for v in versions if v <= version), default=min(versions))
    if dependent:
        call = NodeProto(op_type=node.op_type, domain=node.domain)
        call.output.extend(f"output{index}" if name else "" for index, name in enumerate(node.output))
        call.input.extend("" if x is None else f"input{index}" for index, x in enumerate(inputs))
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        types = [
            TypeProto()
            if x is None
            else helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for x in inputs
        ]
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                chosen, call.SerializeToString(), [type.SerializeToString() for type in types]
            )
        except (RuntimeError, InferenceError) as error:
            raise ModelFileError(" ".join(str(error).split())) from None
    else:
        text = schema.get_function_with_opset_version(chosen)
    if not text:
        raise ModelFileError("ONNX gives no definition of the operator for these inputs and attributes")
    return FunctionProto.FromString(text)


def translate_model(model: ModelProto, path: Path | None) -> tuple[Loaded, list[np.dtype | None]]:
    """Return the graph and the parameters of a ModelProto, and each output's type where that is narrow."""
    graph, opsets = model.graph, opsets_of(model)
    if not graph.output or not opsets:
        lacks = "opset" if graph.output else "graph with outputs"
        raise ModelFileError(f"expected an ONNX model, got no {lacks}; is it truncated or of another format?")
    translator = _Translator(model, path)
    survey(graph.node, opsets, translator.functions)

    scope = _Scope({}, opsets, {})
    initialized = {tensor.name for tensor in graph.initializer}
    translator.variable_names -= initialized
    data = {}
    for info in graph.input:
        if info.name not in initialized:
            with reading(f"input {info.name!r}"):
                dtype, shape = declared_type(info)
                element = np.dtype(dtype)
                data[info.name] = placeholder(info.name, shape, holder_of(element))
                scope.values[info.name] = converted(data[info.name], element)
    # Up to IR version 3 every initializer had to be listed as an input, so that meant nothing.
    translator.initializers(graph, scope, [info.name for info in graph.input if model.ir_version > 3])
    names = [_text(info.name) for info in graph.output]
    results = translator.run(graph.node, names, scope)
    outputs = [value_of(held(result)) for result in results]

    used = [value for value in Graph(outputs).inputs if value.name not in data]
    inputs = [*(value_of(symbol) for symbol in data.values()), *used]
    params = {value.name: translator.params[value.name] for value in used}
    result = Expression(outputs, inputs, names=names)
    values = {
        name: value_of(held(x)) for name, x in scope.values.items() if x is not None and isinstance(name, str)
    }
    give_names(result, FileNames(values, _output_types(graph)))
    return Loaded(result, params), [x.dtype if isinstance(x, Narrow) else None for x in results]


def _output_types(graph: GraphProto) -> dict[str, TensorType]:
    """Return the types that a graph declares for its outputs. Nothing relies on them, so none is refused."""
    types = {}
    for info in graph.output:
        with contextlib.suppress(TypeError, ValueError):
            dtype, shape = declared_type(info)
            types[info.name] = TensorType(holder_of(np.dtype(dtype)), shape)
    return types
