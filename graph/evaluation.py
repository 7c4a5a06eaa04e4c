"""Computing values with the ops' NumPy references."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .ir import Node, Value, in_program_order, is_deferred
from .op import Attrs, Op
from .sizes import from_sizes, symbolic_parts
from .sizes.integer_ops import on_elements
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


def _without_gaps(array: np.ndarray) -> np.ndarray:
    """Return the array, or else a copy, so that its strides follow from its shape and the order of its axes.

    What it only repeats stays repeated.
    """
    if array.flags.c_contiguous:
        return array
    distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    if distinct.transpose(np.argsort(distinct.strides)).flags.f_contiguous:
        return array
    return np.broadcast_to(distinct.copy("K"), array.shape)


def _one_result(op: Op, index: int, arrays: Sequence[Any], attrs: Attrs, types: Sequence[TensorType]) -> Any:
    return _without_gaps(run_reference(op, arrays, attrs, types)[index])


def fold(op: Op, arrays: Sequence[Any], attrs: Attrs, types: Sequence[TensorType]) -> list[Any]:
    """Return the results of an op on constants. Where anything follows from sizes, so do they."""
    if op.reference is None or not symbolic_parts((arrays, attrs, types)):
        return [*map(_without_gaps, run_reference(op, arrays, attrs, types))]
    if results := on_elements(op.name, op.reference, arrays, attrs, types):
        return results
    return [
        from_sizes(functools.partial(_one_result, op, index), type.shape or (), arrays, attrs, types)
        for index, type in enumerate(types)
    ]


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
        results = fold(node._definition, arrays, node.attrs, [value.type for value in node.outputs])
        known.update(zip(node.outputs, results, strict=True))
    return [known[value] for value in values]
