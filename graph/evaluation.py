"""Computing values with the ops' NumPy references."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .ir import Node, Value, in_program_order, is_deferred
from .op import Attrs, Op
from .types import NotKnown, TensorType


def run_reference(
    op: Op, arrays: Sequence[ArrayLike], attrs: Attrs, types: Sequence[TensorType]
) -> list[np.ndarray]:
    """Run an op's reference, and hold its results to the inferred types."""
    if op.reference is None:
        raise NotKnown
    with np.errstate(all="ignore"):
        results = op.results(op.reference(*arrays, **attrs))
        if len(results) != len(types):
            raise ValueError(f"{op.name} returned {len(results)} results, expected {len(types)}")
        return [_conform(op, result, type) for result, type in zip(results, types, strict=True)]


def _conform(op: Op, result: ArrayLike, type: TensorType) -> np.ndarray:
    array = np.asarray(result)
    if type.known and (array.shape != type.shape or not np.can_cast(array.dtype, type.dtype, "same_kind")):  # type: ignore[arg-type]
        raise ValueError(f"{op.name} returned {TensorType(array.dtype, array.shape)}, expected {type}")
    return np.asarray(array, type.dtype)


def evaluate(
    values: Sequence[Value],
    contents: Callable[[str], np.ndarray],
    memo: dict[Value, np.ndarray] | None = None,
) -> list[np.ndarray]:
    """Return the arrays of `values`, given those of variables. Raise NotKnown at a node with no reference."""
    known = {} if memo is None else memo
    needed: set[Node] = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        if value in known or value.node in needed:
            continue
        if value.node is None:
            known[value] = contents(value.name) if value.is_variable else value.data
        elif is_deferred(value.node):
            raise NotKnown
        else:
            needed.add(value.node)
            stack += value.node.inputs
    for node in in_program_order(needed):
        arrays = [known[value] for value in node.inputs]
        results = run_reference(node._definition, arrays, node.attrs, [value.type for value in node.outputs])
        known.update(zip(node.outputs, results, strict=True))
    return [known[value] for value in values]
