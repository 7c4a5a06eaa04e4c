"""ONNX's If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, Graph, Value, apply, placeholder, value_of
from treadle.graph.serialisation import encode_body, to_table
from treadle.ops.control import Walk

from ..expressions import constant, scalar_of, typed
from ..loaded import ModelFileError
from .table import Setting, translates


class Subgraph(NamedTuple):
    """A graph that is an attribute.

    Attributes:
        translate: Gives its outputs from its inputs.
        captured: The value outside for each stand-in that its nodes read. A stand-in has no shape, so that
            a branch which would not fit is not refused unless it is taken.
    """

    translate: Callable[[Sequence[Expression]], list[Expression]]
    captured: dict[Value, Expression]


def stand_in(dtype: DTypeLike) -> Expression:
    """Return a variable for a body to read."""
    return placeholder("stand_in", None, dtype)


def _values(symbols: Sequence[Expression]) -> list[Value]:
    return [value_of(symbol) for symbol in symbols]


def _closure(
    outputs: Sequence[Expression], formals: Sequence[Expression], captured: dict[Value, Expression]
) -> tuple[list[Value], list[Expression]]:
    """Return a body's variables and constants, `formals` first, and an operand for each of the others."""
    leaves = to_table(Graph(_values(outputs)), _values(formals)).leaves
    others = leaves[len(formals) :]
    return leaves, [captured[value] if value in captured else Expression([value]) for value in others]


def _typed_like(models: list[Expression], op: str, *operands: object, **attrs: object) -> list[Expression]:
    """Apply an op that has a result for each of `models`, of the same dtype."""
    results = apply(op, *operands, name=None, **attrs, count=len(models))
    return [typed(result, model.dtype) for result, model in zip(results, models, strict=True)]


def _check_alike(what: str, first: Sequence[Expression], second: Sequence[Expression]) -> None:
    dtypes = [[x.dtype.name for x in symbols] for symbols in (first, second)]
    if dtypes[0] != dtypes[1]:
        raise ModelFileError(f"expected {what} to be {dtypes[0]}, got {dtypes[1]}")


@translates("If")
def branch(condition: Setting, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Expression]:
    then, otherwise = then_branch.translate([]), else_branch.translate([])
    _check_alike("the results of both branches", then, otherwise)
    leaves, outside = _closure(then + otherwise, [], then_branch.captured | else_branch.captured)
    first, second = (encode_body(_values(results), leaves) for results in (then, otherwise))
    return _typed_like(then, "branch", *outside, condition=condition, then=first, otherwise=second)


@translates("Loop")
def loop(
    rounds: Setting = None, condition: Setting = None, *initial: Expression, body: Subgraph
) -> list[Expression]:
    counter, state = stand_in(np.int64), [stand_in(x.dtype) for x in initial]
    if not (given := body.translate([counter, constant(True), *state])):
        raise ModelFileError("expected a body that gives a condition, got one with no outputs")
    again, *outputs = given
    if rounds is None or scalar_of(again) is not True:
        raise ModelFileError(
            "expected a loop with a trip count, got one that decides when to stop as it runs"
        )
    _check_alike("the values carried round", initial, outputs[: len(initial)])
    # The op makes its counter like its first operand, so the constant sees to it that there is one.
    leaves, outside = _closure([*outputs, constant(0)], [*state, counter], body.captured)
    enabled = True if condition is None else condition
    attrs = {"body": encode_body(_values(outputs), leaves), "carried": len(initial)}
    return _typed_like(outputs, "counted_loop", *initial, *outside, rounds=rounds, enabled=enabled, **attrs)


def _walks(count: int, axes: Sequence[int], directions: Sequence[int]) -> tuple[Walk, ...]:
    axes, directions = axes or (0,) * count, directions or (0,) * count
    if not len(axes) == len(directions) == count:
        raise ModelFileError(f"expected {count} axes and directions, got {axes} and {directions}")
    return tuple(zip(axes, map(bool, directions), strict=True))


@translates("Scan")
def scan(
    *inputs: Expression,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    version: int,
) -> list[Expression]:
    if version < 9:
        raise ModelFileError(f"expected opset 9 or later, where Scan has no batch axis, got {version}")
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelFileError(f"expected num_scan_inputs from 1 to {len(inputs)}, got {num_scan_inputs}")
    carried, formals = len(inputs) - num_scan_inputs, [stand_in(x.dtype) for x in inputs]
    outputs = body.translate(formals)
    _check_alike("the values carried round", inputs[:carried], outputs[:carried])
    leaves, outside = _closure(outputs, formals, body.captured)
    reads = _walks(num_scan_inputs, scan_input_axes, scan_input_directions)
    writes = _walks(len(outputs) - carried, scan_output_axes, scan_output_directions)
    attrs = {"body": encode_body(_values(outputs), leaves), "carried": carried}
    return _typed_like(outputs, "scan_loop", *inputs, *outside, **attrs, inputs=reads, outputs=writes)
