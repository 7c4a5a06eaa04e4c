"""A program of torch.export's as a graph and its parameters."""

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from treadle.graph import Expression, Graph, TensorType, apply, value_of, variable
from treadle.graph.types import as_named_shape

from ..expressions import constant
from ..file_names import FileNames, give_names
from ..loaded import Loaded, ModelFileError
from .assumptions import Condition, conditions
from .decomposition import decompositions
from .recurrent import with_open_lengths
from .table import Unsupported
from .translator import refusals, translate
from .values import array_of, cast, example, reshaped, type_of

_aten = torch.ops.aten
_ASSERTIONS = _aten._assert_scalar.default, _aten._assert_async.default, _aten._assert_async.msg
_LARGEST_CONSTANT = 2**16  # elements; a larger tensor is a parameter, even if no state_dict has it
_UPDATES = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Let torch trace a recurrent layer without fixing its length, and not warn of its own doings."""
    with warnings.catch_warnings(), with_open_lengths():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        warnings.filterwarnings("ignore", r"The tensor attributes \S*_flat_weights", UserWarning)
        yield


def _refuse_updates(program: ExportedProgram) -> None:
    if names := [repr(spec.target) for spec in program.graph_signature.output_specs if spec.kind in _UPDATES]:
        listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
        raise ModelFileError(
            f"the module updates {listed} in place, which a Model does not do. If it is in training mode, "
            "call module.eval(). Otherwise take the state as an input and return its new value, for "
            "model.stream to carry"
        )


def _refuse_unsupported(graph: torch.fx.Graph) -> None:
    reasons = refusals(graph, draws=True)
    if reasons:
        raise ModelFileError(
            f"Treadle does not support {', '.join(reasons)}. "
            'torch.compile(module, backend="treadle") leaves such ops to torch'
        )


class _Weights:
    """The module's tensors. Those that are tied become one parameter, of the first one's name."""

    def __init__(self, program: ExportedProgram, taken: set[str]) -> None:
        self._tensors, self._taken = {**program.state_dict, **program.constants}, taken
        self._variables: dict[object, Expression] = {}
        self.arrays: dict[str, np.ndarray] = {}

    def read(self, spec: InputSpec) -> Expression:
        tensor = self._tensors.get(spec.target)
        if not isinstance(tensor, torch.Tensor):
            raise Unsupported(f"an object of kind {spec.kind.name.lower()}")
        type = type_of(tensor)
        is_state = spec.kind is InputKind.PARAMETER or spec.persistent
        if not is_state and tensor.numel() <= _LARGEST_CONSTANT:
            return constant(array_of(tensor))
        place = tensor.data_ptr() or id(tensor), type, tensor.stride()
        if place not in self._variables:
            name = f"self.{spec.target}" if spec.target in self._taken else spec.target
            self._variables[place], self.arrays[name] = Expression([variable(name, type)]), array_of(tensor)
        return self._variables[place]


def _dims(traced: Any, given: Any) -> Iterator[tuple[str, str]]:
    """Yield torch's symbol and the user's name for each size that a part of `dynamic_shapes` names."""
    if isinstance(given, torch.export.Dim):
        if given.__name__.isidentifier():  # as that of a derived size is not
            yield str(traced), given.__name__
    elif isinstance(given, dict | list | tuple):
        parts = traced.shape if isinstance(traced, torch.Tensor) else traced
        for key, part in given.items() if isinstance(given, dict) else enumerate(given):
            with contextlib.suppress(LookupError, TypeError):  # inside a class of the user's
                yield from _dims(parts[key], part)


def _size_names(
    program: ExportedProgram, forward: Callable[..., object] | None, dynamic_shapes: Any
) -> dict[str, str]:
    """Return a name for each symbolic size of the inputs: the user's, or else where it first stands."""
    nodes = _user_inputs(program)
    places = {
        str(size): f"{node.name}_size{axis}"
        for node in reversed(nodes)
        for axis, size in reversed(list(enumerate(getattr(example(node), "shape", ()))))
    }
    if forward is None:
        return places
    args, kwargs = pytree.tree_unflatten(map(example, nodes), program.call_spec.in_spec)
    named = inspect.signature(forward).bind(*args, **kwargs).arguments
    return places | dict(
        _dims(named if isinstance(dynamic_shapes, dict) else [*named.values()], dynamic_shapes)
    )


def _user_inputs(program: ExportedProgram) -> list[Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def _input(node: Node, names: dict[str, str]) -> object:
    """Return the variable for an input, or the number, string or None that export has fixed."""
    traced = example(node)
    if not isinstance(traced, torch.Tensor | torch.SymInt):
        return traced
    dtype, shape = type_of(traced)
    sizes = [
        names[str(symbol)] if size is None else size
        for size, symbol in zip(shape or (), getattr(traced, "shape", ()), strict=True)
    ]
    is_fixed = bool(shape) and None not in (shape or ())  # not even its first size may then change
    return Expression([variable(node.name, TensorType(dtype, as_named_shape(sizes)), pinned=is_fixed)])


def _output_names(program: ExportedProgram) -> list[str]:
    """Name each output by its path among the results: "logits", "present_0_1", or by position "output_1"."""
    names: list[str] = []
    for path in _paths(program.call_spec.out_spec):
        name = "_".join(path if path and not path[0].isdecimal() else ["output", *path])
        names.append(next(each for n in itertools.count() if (each := name + "_" * n) not in names))
    return names


def _paths(structure: Any) -> list[list[str]]:
    """Return the keys, fields or positions that lead to each leaf of a structure."""
    if structure.is_leaf():
        return [[]]
    context = getattr(structure.context, "_fields", structure.context)
    if isinstance(context, list) and context and isinstance(context[0], list):  # a dataclass's fields
        context = context[0]
    is_named = isinstance(context, list | tuple) and len(context) == structure.num_children
    pairs = zip(context if is_named else range(structure.num_children), structure.children(), strict=True)
    return [[str(key), *path] for key, child in pairs for path in _paths(child)]


def _return_assertions(graph: torch.fx.Graph) -> list[str]:
    """Make a graph return what it asserts, after its outputs. Return each assertion's message."""
    found, output = [node for node in graph.nodes if node.target in _ASSERTIONS], graph.output_node()
    output.args = ((*output.args[0], *(node.args[0] for node in found)),)
    messages = [node.args[1] if len(node.args) > 1 else "an assertion of the module failed" for node in found]
    for node in found:
        graph.erase_node(node)
    return messages


def _checked(x: Expression, checks: Iterable[Condition]) -> Expression:
    for holds, message in checks:
        if isinstance(holds, Expression):
            x = apply("assuming", x, holds=reshaped(cast(holds, bool), ()), message=message)
    return x


def _placeholders(program: ExportedProgram, names: dict[str, str], weights: _Weights) -> dict[Node, Any]:
    """Return what stands for each of the inputs and the weights."""
    given: dict[Node, Any] = {}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        try:
            if spec.kind is InputKind.USER_INPUT:
                given[node] = _input(node, names)
            else:
                given[node] = weights.read(spec) if node.users and spec.kind is not InputKind.TOKEN else None
        except Unsupported as error:
            advice = "; module.float() converts them" if "bfloat16" in str(error) else ""
            raise ModelFileError(f"{spec.target or node.name}: Treadle has no {error}{advice}") from None
    return given


def read_program(
    exported: ExportedProgram, forward: Callable[..., object] | None = None, dynamic_shapes: Any = None
) -> Loaded:
    """Return a program's graph and copies of its weights.

    The method and the `dynamic_shapes` that it was exported from only give the sizes their names.
    """
    with tracing():
        program = exported.run_decompositions(decompositions())
    _refuse_updates(program)
    messages, names = _return_assertions(program.graph), _size_names(program, forward, dynamic_shapes)
    own = _user_inputs(program)
    weights = _Weights(program, {node.name for node in own})
    given = _placeholders(program, names, weights)
    _refuse_unsupported(program.graph)

    # Sizes are checked first, before any op can refuse them with a less helpful message.
    inputs = {node: given[node] for node in own}
    guards = getattr(exported, "_guards_code", ())  # which decomposing may lose
    checks = [
        (holds, f"the module was exported for {text}")
        for holds, text in conditions(program, guards, inputs, names)
    ]
    fit = [(_checked(constant(True), checks), "")] if checks else []
    results, labels = translate(program.graph, list(given.values()), draws=True), _output_names(program)
    outputs = {
        label: x if isinstance(x, Expression) else constant(x)
        for label, x in zip(labels, results, strict=False)
        if isinstance(x, Expression | int | float)
    }
    if not outputs:
        raise ModelFileError("the module returns no tensor")
    first = next(iter(outputs))
    outputs[first] = _checked(outputs[first], [*fit, *zip(results[len(labels) :], messages, strict=True)])

    values = {label: value_of(x) for label, x in outputs.items()}
    read = {value.name: value for value in Graph(values.values()).inputs}
    arrays = {name: array for name, array in weights.arrays.items() if name in read}
    variables = [
        *(value_of(x) for x in inputs.values() if isinstance(x, Expression)),
        *(read[name] for name in arrays),
    ]
    graph = Graph(values.values(), variables, names=list(values))
    give_names(graph, FileNames(values, {label: value.type for label, value in values.items()}))
    return Loaded(graph, arrays)
