"""What a model's file calls its values, and the types that it declares for its outputs.

The record hangs on the graph's variables. So every symbol that is built on them finds it, and a pass, which
makes new variables and new values, leaves it behind.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from treadle.graph import Graph, Node, TensorType, Value
from treadle.graph.ir import note_on, notes_of


class FileNames(NamedTuple):
    """Values by their names in a file, and the types that it states for some of those names."""

    values: Mapping[str, Value]
    declared: Mapping[str, TensorType]


class _Note(NamedTuple):
    names: FileNames
    spare: list[Node]  # those that no output needs, such as the arithmetic that was recognised as a layer


def give_names(graph: Graph, names: FileNames) -> None:
    """Attach names to a graph that has just been made."""
    if names.values:
        needed = set(graph.nodes)
        note = _Note(names, [node for node in Graph(names.values.values()).nodes if node not in needed])
        for value in graph.inputs:
            note_on(value, note)


def file_names(graph: Graph) -> FileNames:
    """Return the names of a graph's values, and of the spare ones whose operands it has."""
    values: dict[str, Value] = {}
    declared: dict[str, TensorType] = {}
    notes = [note for note in notes_of(graph) if isinstance(note, _Note)]
    nodes = graph.nodes if notes else []
    within = {*graph.inputs, *graph.outputs, *(v for node in nodes for v in (*node.inputs, *node.outputs))}

    def has(candidates: Iterable[Value]) -> bool:
        return all(value in within or value.data is not None for value in candidates)

    for names, spare in notes:
        for node in spare:
            if has(node.inputs):
                within.update(node.outputs)
        found = {name: value for name, value in names.values.items() if has([value]) and name not in values}
        values |= found
        declared |= {name: type for name, type in names.declared.items() if name in found}
    return FileNames(values, declared)
