"""`td.quantize`: a subgraph property that packs the weights of products and look-ups."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from treadle.executor import NDArray
from treadle.executor.arguments import check_names
from treadle.executor.array.snapshots import snapshot_of
from treadle.formats import FileNames, file_names, give_names
from treadle.graph import Expression, Node, Rewriter, TensorType, Value, placeholder, state_names
from treadle.graph.checks import expect_among
from treadle.graph.ir import declared_types, is_pinned, variable
from treadle.kernels.weight_formats import FORMATS, GROUP, WeightFormat
from treadle.lowering.products.packing import (
    PackedArrays,
    block_within,
    is_worth_packing,
    pack,
    unpacked_slabs,
)
from treadle.ops.nn.convolution import CONVOLUTIONS
from treadle.ops.quantized.uses import as_source, on_packed, packed_matrix, use_of
from treadle.ops.quantized.weights import checked_block
from treadle.subgraph import Property, Selector
from treadle.subgraph.partitioner import splice

from ._model import Model
from ._symbol import Symbol


@dataclasses.dataclass(frozen=True)
class QuantizedLayer:
    """What became of one parameter. `error` is the norm of the change over that of the weights."""

    name: str
    shape: tuple[int, ...]
    format: str
    original_bytes: int
    packed_bytes: int
    error: float

    def __str__(self) -> str:
        sizes = f"{self.original_bytes:,} -> {self.packed_bytes:,} bytes"
        return f"{self.name} {self.shape}: {self.format}, {sizes}, error {self.error:.2%}"


@dataclasses.dataclass
class _Weight:
    """A parameter that is to be packed, with the nodes that read it as weights."""

    type: TensorType
    transposed: bool
    readers: list[Node]
    matrix: Expression | None = None


class _Readers(Selector):
    """Takes a node that reads packed weights, and the transposes and casts on the way there."""

    def __init__(self, readers: set[Node]) -> None:
        self._readers = readers

    def select(self, node: Node) -> bool:
        use = use_of(node) if node in self._readers and node.op not in CONVOLUTIONS else None
        self._chain = use.chain if use else ()
        return use is not None

    def select_input(self, node: Node, producer: Node) -> bool:
        return producer in self._chain


class _ReadPacked(Property):
    """Makes products and look-ups read packed matrices. Products with integers may round their data too."""

    name = "quantize"

    def __init__(self, weights: dict[str, _Weight], rounds: bool) -> None:
        super().__init__()
        self._weights, self._rounds = weights, rounds
        self._readers = {node for weight in weights.values() for node in weight.readers}

    def selector(self) -> Selector:
        return _Readers(self._readers)

    def replace(self, subgraph: Symbol) -> Symbol | None:
        def rule(node: Node, inputs: Sequence[Value]) -> list[Value] | None:
            use = use_of(node)
            weight = self._weights.get(use.source.name) if use and use.source.is_variable else None
            if use is None or weight is None or weight.matrix is None or weight.transposed != use.transposed:
                return None
            widened = any(link.op == "astype" for link in use.chain)
            dtype = np.dtype(np.float32 if widened else weight.type.dtype)
            return [on_packed(node, inputs, dtype, weight.matrix, self._rounds)]

        return Symbol(Rewriter(rule).rebuild(subgraph).outputs)


def _candidates(model: Model) -> dict[str, _Weight]:
    """Return the parameters that can be packed. If readers differ on the axis, the first one decides."""
    found: dict[str, _Weight] = {}
    states = state_names(model.symbol)
    for node in model.symbol.nodes:
        if (use := use_of(node)) is None or not use.source.is_variable or use.source.name in states:
            continue
        array = model.params.get(use.source.name)
        if array is None or array.dtype not in (np.float16, np.float32):
            continue
        if array.ndim == 2 or (array.ndim > 2 and node.op in CONVOLUTIONS and not use.chain):
            shape = array.shape[::-1] if use.transposed else array.shape
            if is_worth_packing(shape[0], math.prod(shape[1:])):
                type = TensorType(array.dtype, array.shape)
                found.setdefault(use.source.name, _Weight(type, use.transposed, [])).readers.append(node)
    return found


def _without(weights: dict[str, _Weight], keep: Iterable[str], model: Model) -> dict[str, _Weight]:
    """Leave out the weights of which a name in `keep` is whole words of their own name or of a reader's."""
    left = dict(weights)
    for name in keep:
        if not isinstance(name, str) or not name:
            raise TypeError(f"expected names for keep, got {name!r}")
        has = re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])").search
        if not any(map(has, (*model.params, *(node.name for node in model.symbol.nodes)))):
            check_names([name], list(weights), "layer to keep")
        for own, weight in weights.items():
            if has(own) or any(has(node.name) for node in weight.readers):
                left.pop(own, None)
    return left


def _packed(
    name: str, rows: np.ndarray, format: WeightFormat, block: int | None
) -> tuple[PackedArrays, float]:
    """Pack a matrix, and return it with its relative error."""
    if format.zero is not None and not np.isfinite([rows.min(), rows.max()]).all():
        raise ValueError(f"parameter {name!r} has NaN or infinity, which {format.name} cannot hold; keep it")
    with np.errstate(all="ignore"):
        packed = pack(format, rows, block_within(rows.shape[1], block))
        change = norm = 0.0
        for some, weights in unpacked_slabs(packed):
            original = rows[some].astype(np.float64)
            is_finite = np.isfinite(original)
            if (is_finite != np.isfinite(weights)).any():
                raise ValueError(f"parameter {name!r} has weights beyond the range of {format.name}; keep it")
            weights, original = (np.where(is_finite, each, 0) for each in (weights, original))
            change, norm = change + np.square(weights - original).sum(), norm + np.square(original).sum()
    return packed, math.sqrt(change / norm) if norm else 0.0


def _rebuilt(model: Model, weights: dict[str, _Weight], rounds: bool, added: list[Value]) -> Symbol:
    """Return the model's graph on packed weights, with the names that it has for its values."""
    symbol, (values, declared) = model.symbol, file_names(model.symbol)
    nodes = set(symbol.nodes)
    named = {name: value for name, value in values.items() if value.node is None or value.node in nodes}
    graph = splice(Symbol([*symbol.outputs, *named.values()]), _ReadPacked(weights, rounds))
    # Whatever else reads such a parameter gets the same rounded weights, so that the original can go.
    kept = {
        value.name: variable(value.name, declared_types(symbol)[value.name], is_pinned(value))
        for value in symbol.inputs
    }
    for name, weight in weights.items():
        assert weight.matrix is not None
        kept[name] = as_source(weight.matrix, weight.transposed, weight.type)
    rewriter = Rewriter()
    old = {
        v
        for v in (*graph.outputs, *(v for node in graph.nodes for v in node.inputs))
        if v.is_variable and v.name in kept
    }
    rewriter.replace(old, [kept[value.name] for value in old])
    results, count = rewriter.rebuild(graph).outputs, len(symbol.outputs)
    inputs = [*(value for name, value in kept.items() if name not in weights), *added]
    result = Symbol(results[:count], inputs, state_names(symbol), symbol.list_outputs())
    values = dict(zip(named, results[count:], strict=True))
    give_names(result, FileNames(values, {name: type for name, type in declared.items() if name in values}))
    return result


def quantize(
    model: Model,
    format: str,
    *,
    block: int | None = GROUP,
    keep: Iterable[str] = (),
    activations: str = "int8",
    report: Callable[[QuantizedLayer], object] | None = None,
) -> Model:
    """Return a model whose weights are packed as "int8", "int4", "bfloat16" or "float16".

    Args:
        block: How many integers along a row share a scale: a power of two, or None for the whole row.
        keep: Parameters or nodes to leave as they are, by their names or by whole words of them.
        activations: "int8" rounds the data that meets integer weights, which is faster. "float32" does not.
        report: Called for each packed parameter, with its name, sizes and error. `print` shows them.
    """
    if not isinstance(model, Model):
        raise TypeError(f"expected a Model, got {type(model).__name__}; td.load reads a model's file")
    expect_among("the format", format, FORMATS)
    expect_among("activations", activations, ("int8", "float32"))
    block = None if block is None else checked_block(block)
    weights = _without(_candidates(model), [keep] if isinstance(keep, str) else keep, model)
    params = {name: value.copy() for name, value in model.params.items() if name not in weights}
    taken, added = {value.name for value in model.symbol.inputs}, list[Value]()

    def parameter(source: str, suffix: str, array: np.ndarray) -> Expression:
        name = source + suffix
        while name in taken:
            name += "_"
        taken.add(name)
        params[name], made = NDArray(array), placeholder(name, array.shape, array.dtype)
        added.extend(made.outputs)
        return made

    for name, weight in weights.items():
        original = snapshot_of({name: model.params[name]})[name]
        rows = original.T if weight.transposed else original.reshape(len(original), -1)
        # Each row of a table is used alone, so its errors do not average out. It keeps 8 bits.
        is_table = format == "int4" and any(node.op == "take" for node in weight.readers)
        packed, error = _packed(name, rows, FORMATS["int8" if is_table else format], block)
        weight.matrix = packed_matrix(packed, functools.partial(parameter, name))
        if report is not None:
            report(
                QuantizedLayer(
                    name, original.shape, packed.format.name, original.nbytes, packed.nbytes, error
                )
            )
    rounds = activations == "int8" and FORMATS[format].zero is not None and (block or GROUP) >= GROUP
    return Model(_rebuilt(model, weights, rounds, added), params)
