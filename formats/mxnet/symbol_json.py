"""MXNet's -symbol.json, of every generation: checked, and cut down to what prediction needs."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.graph import about

from ..checked_json import brief, expect, field, listing, position
from . import images, layers, losses, math, recurrent, tensors  # noqa: F401 (they fill OPERATORS)
from .table import OPERATORS

Entry = tuple[int, int]  # a node and one of its results

_OLDEST = 800  # the version that MXNet assumes of a file that states none


class Record(NamedTuple):
    """One node of the file. A variable's op is "null"."""

    op: str
    name: str
    inputs: list[Entry]
    attrs: dict[str, Any]

    def reads(self) -> Iterator[tuple[str, Entry]]:
        """Yield the inputs that prediction needs, with their roles."""
        for index, entry in enumerate(self.inputs):
            role = OPERATORS[self.op].role(index) if self.op in OPERATORS else "data"
            if role != "label":
                yield role, entry


class SymbolFile(NamedTuple):
    """The needed nodes by number, each after its inputs and with its attributes read, and the outputs."""

    records: dict[int, Record]
    heads: list[Entry]
    has_scalars: bool  # saved under NumPy's rules for shapes


def _entry(entry: object, count: int) -> Entry:
    items = expect(entry, list, "an input")
    if (size := len(items)) not in (2, 3):
        raise ValueError(f"expected an input as [node, output] or [node, output, version], got {size} items")
    return position(items[0], count, "node"), expect(items[1], int, "an output's number")


def _record(node: object, count: int) -> Record:
    attrs = {}
    for key in ("attr", "attrs", "param"):
        for name, value in field(node, key, dict, {}).items():
            if isinstance(value, list | dict):
                raise ValueError(f"expected a string for attribute {brief(name)}, got {brief(value)}")
            attrs[name] = str(value)
    inputs = [_entry(entry, count) for entry in field(node, "inputs", list)]
    record = Record(field(node, "op", str), field(node, "name", str), inputs, attrs)
    if record.op == "null" and (inputs or not record.name):
        raise ValueError("expected a variable to have a name and no inputs")
    return record


def _upgrade(records: list[Record], version: int) -> None:
    """Make the changes that MXNet makes to files of its early releases."""
    for record in list(records):
        if record.op in OPERATORS and OPERATORS[record.op].inputs[3:] == ["moving_mean", "moving_var"]:
            for state in ("moving_mean", "moving_var") if len(record.inputs) == 3 else ():
                record.inputs.append((len(records), 0))
                records.append(Record("null", f"{record.name}_{state}", [], {}))
        if version < 905 and record.op in ("argmax", "argmin") and record.attrs.get("axis") == "-1":
            del record.attrs["axis"]


def _open_states(records: list[Record]) -> None:
    """Give each RNN one number for a constant state with a batch size of 0, which stands for the data's."""
    for record in [record for record in records if record.op == "RNN"]:
        for index, (number, result) in enumerate(record.inputs[2:4], 2):
            state = records[number]
            if state.op in ("_zeros", "_ones", "_full") and re.search(
                r"\b0L?\b", state.attrs.get("shape", "")
            ):
                record.inputs[index] = len(records), result
                records.append(state._replace(attrs=state.attrs | {"shape": "(1,)"}))


def _needed(records: list[Record], heads: list[Entry]) -> dict[int, Record]:
    """Walk depth first from the outputs, which gives the order in which MXNet lists arguments."""
    done: dict[int, Record] = {}
    entered: set[int] = set()
    stack = [(number, False) for number, _ in reversed(heads)]
    while stack:
        number, leaving = stack.pop()
        if leaving:
            done[number] = records[number]
        elif number not in entered:
            entered.add(number)
            sources = [(source, False) for _, (source, _) in records[number].reads()]
            stack += [(number, True), *reversed(sources)]
        elif number not in done:
            raise ValueError(f"the graph has a cycle through node {brief(records[number].name)}")
    return done


def _with_attributes(records: dict[int, Record]) -> dict[int, Record]:
    """Read every node's attributes, and report all that is not supported in one error."""
    refused, result = defaultdict(list), dict(records)
    for number, record in records.items():
        if record.op in OPERATORS:
            try:
                result[number] = record._replace(attrs=OPERATORS[record.op].attributes(record.attrs))
            except ValueError as error:
                refused[f"{record.op} with {error}"].append(record.name)
        elif record.op != "null":
            kind = f" of type {brief(record.attrs['op_type'])}" if "op_type" in record.attrs else ""
            refused[brief(record.op).strip("'") + kind].append(record.name)
    if refused:
        found = "; ".join(f"{what} at {listing(names)}" for what, names in refused.items())
        raise ValueError(f"unsupported operators: {found}")
    return result


def _setting(document: object, key: str, default: int) -> int:
    stored = field(field(document, "attrs", dict, {}), key, list, ["int", default])
    return expect(stored[-1] if stored else None, int, key)


def read_symbol(document: object) -> SymbolFile:
    """Check a parsed -symbol.json."""
    if not isinstance(document, dict) or "nodes" not in document:
        raise ValueError("this is JSON, but not an MXNet graph: it has no 'nodes'")
    nodes, records = field(document, "nodes", list), []
    for number, node in enumerate(nodes):
        with about(f"node {number}"):
            records.append(_record(node, len(nodes)))
    with about("heads"):
        heads = [_entry(entry, len(nodes)) for entry in field(document, "heads", list)]
    if not heads:
        raise ValueError("the graph has no outputs")
    with about("arg_nodes"):
        for number in field(document, "arg_nodes", list, []):
            position(number, len(nodes), "node")
    _upgrade(records, _setting(document, "mxnet_version", _OLDEST))
    _open_states(records)
    needed = _with_attributes(_needed(records, heads))
    return SymbolFile(needed, heads, bool(_setting(document, "is_np_shape", 0)))
