"""Finding and keeping the steps of a model's plans. They are never needed: whatever is amiss, it is lowered.

An entry's name follows from Treadle's source, the processor, the graph, and the layouts but for their open
sizes. A few entries share that name, one for each regime, and their guards say which serves.
"""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle import graph as graph_layer
from treadle import lowering, ops, subgraph
from treadle.graph import Graph, Value, is_pinned, state_names
from treadle.graph.ir import follows_from_shape
from treadle.graph.registry import registry
from treadle.graph.serialisation import to_table
from treadle.kernels import CORES, Kernel, cache_folder, target
from treadle.kernels.jit import store
from treadle.lowering import Step, View

from ..layouts import Layout, Names, Signature
from . import rows

_REGIMES = 8  # that are kept of one graph
_LARGEST_ENTRY, _LARGEST_TOTAL = 2**23, 2**26  # bytes
_IMPORTED = time.time_ns()


class Lowered(NamedTuple):
    """What a program is built from, and the kernels that other shapes may need."""

    steps: Sequence[Step]
    outputs: Sequence[View]
    spares: Sequence[Kernel]


@functools.cache
def _source() -> str | None:
    """Identify the code that plans, as Python does for bytecode. None if it is not the code that runs."""
    folders = [layer.__path__[0] for layer in (graph_layer, lowering, ops, subgraph)]
    folders.append(str(Path(__file__).parents[1]))
    try:
        entries = [entry for folder in folders for entry in store.sources_in(folder)]
        files = sorted((entry.path, entry.stat().st_size, entry.stat().st_mtime_ns) for entry in entries)
    except OSError:
        return None
    is_current = files and all(modified < _IMPORTED for _, _, modified in files)
    return hashlib.sha256(repr(files).encode()).hexdigest() if is_current else None


def _described(leaf: Value) -> object:
    if type(data := leaf.data) is np.ndarray:
        data = data.strides, hashlib.sha256(data.tobytes()).digest()
    return (
        leaf.name,
        leaf.dtype and leaf.dtype.str,
        leaf.shape,
        data,
        is_pinned(leaf),
        follows_from_shape(leaf),
    )


def digest_of(graph: Graph) -> bytes | None:
    """Hash all of a graph that bears on its plans. None if they are not to be saved.

    Running a saved plan twice must do no harm, so every op is pure. It is also built in, since a user's may
    have changed under the same name.
    """
    if os.environ.get("TREADLE_SAVE_PLANS") == "0":
        return None
    leaves, nodes, outputs = to_table(graph, graph.inputs)
    if sum(getattr(leaf.data, "nbytes", 0) for leaf in leaves) > rows.LARGEST_CONSTANTS:
        return None
    described = []
    for op, inputs, attrs, types, name, _ in nodes:
        if registry.get(op.name) is not op or not op.pure or op.mutates or op.control or "subgraph" in attrs:
            return None
        described.append((op.name, inputs, attrs, [(t and t.str, shape) for t, shape in types or ()], name))
    text = repr((described, [*map(_described, leaves)], outputs, sorted(state_names(graph))))
    return None if "array(" in text or " at 0x" in text else hashlib.sha256(text.encode()).digest()


class Entries:
    """The saved plans of one graph for some layouts, whatever their open sizes are."""

    def __init__(
        self, digest: bytes, layouts: Mapping[str, Layout], opened: Mapping[str, Names], data: Collection[str]
    ) -> None:
        """`data` names the inputs that are no parameters. Raise Unsavable if there can be no entries."""
        if _source() is None or any(type(layout) is not Layout for layout in layouts.values()):
            raise rows.Unsavable
        self._new_signature = functools.partial(Signature, layouts, opened, {})
        signature = self._new_signature()
        self._start = len(signature.regime.atoms), len(signature.regime.guards)
        writer = rows.Writer(signature.regime)
        writer.regime()
        writer.part([(name, tuple(opened[name]), *signature.layouts[name]) for name in opened])
        fixed = [(n, x.type.dtype.str, x.shape, x.strides) for n, x in layouts.items() if n not in opened]  # type: ignore[union-attr]
        key = _source(), target(), CORES, digest, sorted(data), fixed, writer.text()
        stem = store.name_of("", key)
        self._names = [f"{number}{stem}.plan" for number in range(_REGIMES)]

    def find(self) -> tuple[Signature[str], Lowered] | None:
        """Return steps that serve the present sizes, with the signature whose regime they belong to."""
        for name in self._names:
            if text := store.read(name):
                signature = self._new_signature()
                with contextlib.suppress(Exception):  # a guard has failed, or a size cannot be computed
                    lowered = Lowered(*rows.read(text, signature.regime))
                    signature.regime.close()
                    return signature, lowered
        return None

    def keep(self, signature: Signature[str], lowered: Lowered) -> None:
        """Save steps if rows can hold them, and remove the oldest entries if there are too many bytes."""
        writer = rows.Writer(signature.regime)
        with contextlib.suppress(rows.Unsavable, OSError, RuntimeError):  # the last without a home folder
            writer.regime(*self._start)
            writer.part(list(lowered))
            if signature.regime.only is not None or len(text := writer.text()) > _LARGEST_ENTRY:
                return
            files = {path.name: path.stat() for path in cache_folder().glob("*.plan")}
            newest_first = sorted(files, key=lambda name: -files[name].st_mtime_ns)
            total = len(text)
            for name in newest_first:
                if (total := total + files[name].st_size) > _LARGEST_TOTAL:
                    (cache_folder() / name).unlink(missing_ok=True)
            store.write(min(self._names, key=lambda n: files[n].st_mtime_ns if n in files else 0), text)
