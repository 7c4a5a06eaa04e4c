"""Loading an MXNet checkpoint, with MXNet absent."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, Graph, Value, as_dtype, nodes_between, placeholder, value_of

from ..checked_json import brief, check_results, listing, parse
from ..feasibility import check_feasible
from ..file_names import FileNames, give_names
from ..files import Source, checked_file
from ..loaded import Loaded, ModelFileError
from ..refusals import reading, translating
from .params import DTYPES, MAGIC, bare, read_params
from .symbol_json import Entry, Record, SymbolFile, read_symbol
from .table import OPERATORS

_WEIGHT_NAME = re.compile(r"[_.](weight|bias|gamma|beta|alpha|const|(moving|running)_(mean|var))$")
_DTYPE_CODES = {str(code): dtype for code, dtype in DTYPES.items()}


def load_mxnet(path: Path, params: Source | Mapping[str, np.ndarray] | None = None) -> Loaded:
    """Read a graph and its parameters. With a mapping for those, whatever it lacks becomes an input."""
    with reading(path), path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            raise ValueError("expected a graph, but this file holds parameters; are the two swapped?")
        symbol = read_symbol(parse(path.read_bytes()))

    if isinstance(params, Mapping):
        source, arrays = None, {bare(name): array for name, array in params.items()}
    else:
        source = _newest_params(path) if params is None else Path(params)
        arrays = read_params(checked_file(source)) if source else {}
        _check_complete(symbol, arrays, path, source)
    with reading(f"{path} with {source.name}" if source else path):
        graph = _translate(symbol, arrays)
        check_feasible(graph, arrays)
    return Loaded(graph, {value.name: arrays[value.name] for value in graph.inputs if value.name in arrays})


def _prefix(path: Path) -> str:
    return re.sub(r"(?i)-symbol$", "", path.stem)


def _newest_params(path: Path) -> Path | None:
    pattern = re.compile(re.escape(_prefix(path)) + r"(?:-([0-9]+))?\.(?i:params)")
    matches = filter(None, (pattern.fullmatch(other.name) for other in path.parent.iterdir()))
    newest = max(matches, key=lambda match: (int(match[1] or -1), match[0]), default=None)
    return newest and path.with_name(newest[0])


def _check_complete(
    symbol: SymbolFile, arrays: Mapping[str, np.ndarray], path: Path, source: Path | None
) -> None:
    """The format does not tell parameters from inputs, so this goes by their uses and their names."""
    missing = {}
    for record in symbol.records.values():
        for role, (number, _) in record.reads():
            op, name, *_ = symbol.records[number]
            is_weight = _WEIGHT_NAME.search(name) or (role == "weight" and not name.startswith("data"))
            if op == "null" and is_weight and name not in arrays:
                missing[name] = True
    if missing and source is None:
        raise ModelFileError(
            f"{path}: there is no {_prefix(path)}-NNNN.params beside it to give {listing(missing, 3)}; "
            "name the parameters' file"
        )
    if missing:
        used = {record.name for record in symbol.records.values()}
        spare = [name for name in arrays if name not in used][:3]
        message = f"{source}: missing parameters of {path.name}: {listing(missing)}"
        hint = f"; it has others, such as {listing(spare)}, so it may belong to another graph"
        raise ModelFileError(message + hint if spare else message)


def _usual_dtype(symbol: SymbolFile, arrays: Mapping[str, np.ndarray]) -> DTypeLike:
    """Return the dtype of inputs that state none: as MXNet infers it, that of the first product's weight."""
    for record in symbol.records.values():
        if record.op in ("Cast", "cast", "amp_cast", "Embedding"):
            break
        if record.op in ("Convolution", "Deconvolution", "FullyConnected", "RNN") and len(record.inputs) > 1:
            weight = arrays.get(symbol.records[record.inputs[1][0]].name)
            return np.float32 if weight is None else weight.dtype
    return np.float32


def _variable(record: Record, arrays: Mapping[str, np.ndarray], usual: DTypeLike) -> Expression:
    if (array := arrays.get(record.name)) is not None:
        return placeholder(record.name, array.shape, array.dtype)
    # An input's __shape__ is only a default in MXNet, so it does not bind here.
    code = record.attrs.get("__dtype__", "-1")
    if code != "-1" and code not in _DTYPE_CODES:
        raise ValueError(f"its __dtype__ {brief(code)} is not supported")
    return placeholder(record.name, None, as_dtype(_DTYPE_CODES.get(code, usual)))


def _apply(record: Record, inputs: Sequence[Expression]) -> list[Expression]:
    operator = OPERATORS[record.op]
    operator.signature.bind(*inputs, **record.attrs)
    with translating():
        answer = operator.function(*inputs, **record.attrs)
    results = answer if isinstance(answer, list) else [answer]

    # The node behind the result takes MXNet's name for it, so that get_internals() finds it by that name.
    # A translation may read what an input is made of, in the place of that input.
    given = [value_of(x) for x in inputs]
    given += [source for value in given if value.node for source in value.node.inputs]
    made = nodes_between(given, [value_of(x) for x in results])
    main = value_of(results[0]).node
    for index, node in enumerate(made):
        node.name = record.name if node is main else f"{record.name}_{node.op}{index}"
        node.origin = None
    return results


def _output_name(record: Record, index: int, count: int) -> str:
    if record.op == "null":
        return record.name
    patterns = (OPERATORS[record.op].output or ("output{}" if count > 1 else "output")).split()
    return f"{record.name}_{patterns[min(index, len(patterns) - 1)].format(index)}"


def _translate(symbol: SymbolFile, arrays: Mapping[str, np.ndarray]) -> Graph:
    results: dict[int, list[Expression]] = {}
    variables: dict[str, Expression] = {}
    usual, total = _usual_dtype(symbol, arrays), 0

    def result(entry: Entry) -> Expression:
        number, index = entry
        if not 0 <= index < len(results[number]):
            name = symbol.records[number].name
            raise ValueError(f"node {brief(name)} has no result {brief(index)} in prediction")
        return results[number][index]

    for number, record in symbol.records.items():
        with reading(f"{'variable' if record.op == 'null' else record.op} {brief(record.name)}"):
            if record.op != "null":
                results[number] = _apply(record, [result(entry) for _, entry in record.reads()])
            else:
                results[number] = [variables.setdefault(record.name, _variable(record, arrays, usual))]
            total += len(results[number])
            check_results(total, len(symbol.records))

    outputs: list[Value] = [value_of(result(entry)) for entry in symbol.heads]
    names = [_output_name(symbol.records[number], i, len(results[number])) for number, i in symbol.heads]
    graph = Graph(outputs, [value_of(x) for x in variables.values()], names=names)
    if symbol.has_scalars and (node := next((n for n in graph.nodes if n.op == "mx_at_least_1d"), None)):
        raise ValueError(
            f"node {brief(node.name)} is not supported in a graph saved under NumPy's shape rules"
        )
    give_names(graph, FileNames(_named_results(symbol, results), {}))
    return graph


def _named_results(symbol: SymbolFile, results: Mapping[int, Sequence[Expression]]) -> dict[str, Value]:
    """Return each result by MXNet's name for it, and each node's first result by the node's name too."""
    values: dict[str, Value] = {}
    for number, record in symbol.records.items():
        for index, result in enumerate(results[number]):
            values.setdefault(_output_name(record, index, len(results[number])), value_of(result))
    for number, record in symbol.records.items():
        values.setdefault(record.name, value_of(results[number][0]))
    return values
