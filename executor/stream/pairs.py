"""Which outputs are carried to which inputs, and what those start from."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from treadle.graph import Graph, Shape, TensorType, merge_shapes
from treadle.graph.names import names_of

from ..arguments import check_names

_PRESENT = re.compile(r"present(_key_values?(?![a-z]))?")
_PASTS = ("past", "past_key_values", "past_key_value")


def pair(carry: Mapping[str, str] | None, outputs: Sequence[str], inputs: Sequence[str]) -> dict[str, int]:
    """Return for each carried input the position of the output that it comes from."""
    if carry is None:
        carry = _usual_pairs(outputs, inputs)
    elif not isinstance(carry, Mapping):
        raise TypeError(f"expected carry to map outputs' names to inputs' names, got {type(carry).__name__}")
    check_names(carry.values(), inputs, "input")
    sources: dict[str, int] = {}
    for output, name in carry.items():
        if output not in outputs and f"{output}_output" in outputs:
            output += "_output"
        check_names([output], outputs, "output")
        if name in sources:
            raise ValueError(f"input {name!r} is carried from both {outputs[sources[name]]!r} and {output!r}")
        sources[name] = outputs.index(output)
    return {name: sources[name] for name in inputs if name in sources}


def _usual_pairs(outputs: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for output in filter(_PRESENT.search, outputs):
        stems = output, output.removesuffix("_output")
        guesses = [_PRESENT.sub(past, stem, count=1) for stem in stems for past in _PASTS]
        if found := [name for name in guesses if name in inputs]:
            pairs[output] = found[0]
    if not pairs:
        raise ValueError(
            "found no output named like 'present_0' with an input like 'past_0'; pass carry={output: input}"
        )
    return pairs


def check_types(name: str, taken: TensorType, output: str, given: TensorType) -> None:
    """Refuse a pair whose output could never be that input. The first size is free, as in any run."""
    problem = f"output {output!r}, {given}, cannot be carried to input {name!r}, {taken}"
    if given.dtype is not None and taken.dtype != given.dtype:
        raise TypeError(problem)
    try:
        merge_shapes((None, *taken.shape[1:]) if taken.shape else taken.shape, given.shape)
    except ValueError:
        raise ValueError(problem) from None


class Zeros:
    """The start of a carried input that was given none. Its batch size may come with the first step."""

    def __init__(self, graph: Graph, name: str, taken: TensorType, given: TensorType) -> None:
        if taken.shape is None:
            raise ValueError(f"the model states no shape for input {name!r}; give its first value in initial")
        self._dtype, self._shape = taken.dtype, list(taken.shape)
        self._names = names_of(taken.shape) or [None] * len(taken.shape)
        later = names_of(given.shape) or [None] * len(taken.shape)
        joined = {
            node.attrs["axis"] % len(taken.shape)
            for node in graph.nodes
            if node.op == "concatenate" and taken.shape and any(x.name == name for x in node.inputs)
        }
        unknown = [axis for axis, size in enumerate(taken.shape) if size is None]
        renamed = [axis for axis in unknown if self._names[axis] and later[axis] != self._names[axis]]
        for axis in joined.intersection(unknown) or [axis for axis in renamed if later[axis]][-1:]:
            self._shape[axis] = 0
        if self._shape.count(None) > 1 and not all(self._names[axis] for axis in unknown):
            raise ValueError(
                f"cannot tell the sizes of input {name!r}, {taken}; give its first value in initial"
            )

    def array(self, sizes: Mapping[str | None, int]) -> np.ndarray:
        """Return the zeros. An open size follows the one of its name, and failing that the batch size."""
        pairs, batch = zip(self._shape, self._names, strict=True), sizes.get(None, 1)
        return np.zeros([sizes.get(key, batch) if size is None else size for size, key in pairs], self._dtype)


def open_sizes(types: Mapping[str, TensorType], shapes: Mapping[str, Shape]) -> dict[str | None, int]:
    """Return the sizes that inputs of these shapes give to names. Under None is the first open batch size."""
    sizes: dict[str | None, int] = {}
    for name, shape in shapes.items():
        stated = types[name].shape
        sizes = {key: size for key, size in zip(names_of(stated), shape, strict=False) if key} | sizes
        if shape and (not stated or stated[0] is None):
            sizes.setdefault(None, shape[0])
    return sizes
