"""What the tests of models and their files share."""

import functools
import json
import math
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.graph import Graph, TensorType, bodies_of, constant, evaluate, infer, settings_of

FIXTURES = Path(__file__).parent / "formats" / "fixtures"
TINY = FIXTURES / "tiny-symbol.json"


class Case(NamedTuple):
    """A graph that MXNet saved, and what MXNet computed from it."""

    line: str
    graph: dict
    inputs: dict
    params: dict
    outputs: list
    results: list
    training: list  # heads and results by number, then gradients and states by name; empty if MXNet has none


@functools.cache
def operator_cases():
    with np.load(FIXTURES / "operators.npz") as stored:
        records, data = json.loads(bytes(stored["cases"])), bytes(stored["data"])

    def array(dtype, shape, offset):
        return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape).copy()

    cases = []
    for record in records:
        params = {name: array(*place) for name, place in record["arrays"].items()}
        inputs = {name: params.pop(name) for name in record["inputs"]}
        results = [array(*place) for place in record["results"]]
        step = [{key: array(*place) for key, place in part.items()} for part in record["training"]]
        cases.append(Case(record["line"], record["graph"], inputs, params, record["outputs"], results, step))
    return cases


def tiny_expected():
    """The tiny checkpoint's input, and MXNet's result."""
    with np.load(FIXTURES / "tiny-expected.npz") as stored:
        return stored["data"], stored["output"]


def copy_tiny(folder):
    """Return the graph and the parameters of a copy of the tiny checkpoint."""
    return [Path(shutil.copy(FIXTURES / name, folder)) for name in (TINY.name, "tiny-0003.params")]


def typed_by(graph, arrays):
    """Return a graph typed for these arrays, with constants for those that any attribute follows from."""
    settings = Graph([node.inputs[index] for node in graph.nodes for index in settings_of(node)])
    types = {name: TensorType(array.dtype, array.shape) for name, array in arrays.items()}
    return infer(graph, types, constants={v.name: constant(arrays[v.name]) for v in settings.inputs})


def in_numpy(model, inputs):
    """Run a model by its ops' NumPy references, which compiles nothing. Branches and loops have none."""
    arrays = {**{name: np.asarray(value) for name, value in model.params.items()}, **inputs}
    if any(map(bodies_of, model.symbol.nodes)):
        return model.run(inputs)
    return evaluate(typed_by(model.symbol, arrays).outputs, arrays.__getitem__)


def params_bytes(arrays, generation="V2"):
    """Return a .params file of float32 arrays, written from the format's description."""
    starts = {"legacy": b"", "V1": b"\xc8\xfa\x93\xf9", "V2": b"\xc9\xfa\x93\xf9\0\0\0\0"}
    parts = [struct.pack("<3Q", 0x112, 0, len(arrays))]
    for array in arrays.values():
        sizes = struct.pack(
            f"<I{array.ndim}{'I' if generation == 'legacy' else 'q'}", array.ndim, *array.shape
        )
        parts += [starts[generation], sizes, struct.pack("<3i", 2, 1, 0), array.astype("<f4").tobytes()]
    parts.append(struct.pack("<Q", len(arrays)))
    parts += [struct.pack("<Q", len(name.encode())) + name.encode() for name in arrays]
    return b"".join(parts)


_ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 2**31, 10**30, 0.5, "", "x", "null", [], [0], [[0, 0]], {}]
_ODD_TEXTS = [
    "0",
    "-1",
    "-7",
    "3",
    "99999999999",
    "nan",
    "inf",
    "None",
    "()",
    "(0,0)",
    "(-2,3)",
    "(1,2,3)",
    "True",
]


def mutated(document, random):
    """Return a copy of a JSON document with one of its parts removed or replaced."""
    copy, places = json.loads(json.dumps(document)), []
    stack = [copy]
    while stack:
        holder = stack.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            stack += [holder[key]] if isinstance(holder[key], list | dict) else []
    holder, key = random.choice(places)
    other, other_key = random.choice(places)
    draw = random.random()
    if draw < 0.15:
        del holder[key]
    elif draw < 0.35:
        holder[key] = json.loads(json.dumps(other[other_key]))
    else:
        holder[key] = random.choice(
            _ODD_TEXTS if isinstance(holder[key], str) and draw < 0.9 else _ODD_VALUES
        )
    return copy
