"""ONNX's If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, TensorType, Value, apply, placeholder, value_of
from treadle.graph.bodies import Trace
from treadle.ops.control.branch import make_cond
from treadle.ops.control.loop import ENDLESS, make_loop, trace_round
from treadle.ops.control.scan import Walk, make_scan

from ..expressions import Slot, constant, typed
from ..loaded import ModelFileError
from ..refusals import Misfit
from .table import translates


class Subgraph(NamedTuple):
    """A graph that is an attribute.

    Attributes:
        translate: Gives its outputs from its inputs.
        outside: The value outside for each stand-in that its nodes read. A stand-in has no shape, so that
            a branch which would not fit is not refused unless it is taken.
    """

    translate: Callable[[Sequence[Expression]], list[Expression]]
    outside: dict[Value, Value]


def stand_in(dtype: DTypeLike) -> Expression:
    """Return a variable for a body to read."""
    return placeholder("stand_in", None, dtype)


def _unshaped(symbols: Sequence[Expression]) -> list[TensorType]:
    return [TensorType(x.dtype) for x in symbols]


def _formals(trace: Trace) -> list[Expression]:
    return [Expression([value]) for value in trace.formals[2:]]


def _typed_like(results: Sequence[Expression], models: Sequence[Expression]) -> list[Expression]:
    return [typed(result, model.dtype) for result, model in zip(results, models, strict=True)]


def _check_alike(what: str, first: Sequence[Expression], second: Sequence[Expression]) -> None:
    dtypes = [[x.dtype.name for x in symbols] for symbols in (first, second)]
    if dtypes[0] != dtypes[1]:
        raise ModelFileError(f"expected {what} to be {dtypes[0]}, got {dtypes[1]}")


def _attempt(branch: Subgraph) -> list[Expression] | Misfit:
    try:
        return branch.translate([])
    except Misfit as misfit:  # of constants, which does no harm unless a run takes the branch
        return misfit


@translates("If")
def branch(condition: Expression, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Expression]:
    traces = Trace(), Trace()
    sides = [_attempt(then_branch), _attempt(else_branch)]
    if not (fitting := [side for side in sides if isinstance(side, list)]):
        raise ModelFileError(str(sides[0]))
    _check_alike("the results of both branches", fitting[0], fitting[-1])
    for trace, side in zip(traces, sides, strict=True):
        if isinstance(side, Misfit):
            side = [apply("failure", constant(0, x.dtype), message=str(side)) for x in fitting[0]]
        trace.outputs = [*map(value_of, side)]
    return _typed_like(make_cond(condition, *traces, then_branch.outside | else_branch.outside), fitting[0])


@translates("Loop")
def loop(
    rounds: Slot = None, condition: Slot = None, *initial: Expression, body: Subgraph
) -> list[Expression]:
    trace = trace_round(_unshaped(initial))
    if not (given := body.translate([Expression(trace.formals[:1]), constant(True), *_formals(trace)])):
        raise ModelFileError("expected a body that gives a condition, got one with no outputs")
    kept, outputs = 1 + len(initial), given[1:]
    _check_alike("the values carried round", initial, given[1:kept])
    trace.outputs = [*map(value_of, given[:kept]), *[value_of(x[None]) for x in given[kept:]]]
    rounds = constant(ENDLESS, np.int64) if rounds is None else rounds
    starts = constant(True) if condition is None else condition
    return _typed_like(make_loop(rounds, starts, initial, [], trace, body.outside), outputs)


def _walks(count: int, axes: Sequence[int], directions: Sequence[int]) -> tuple[Walk, ...]:
    axes, directions = axes or (0,) * count, directions or (0,) * count
    if not len(axes) == len(directions) == count:
        raise ModelFileError(f"expected {count} axes and directions, got {axes} and {directions}")
    return tuple(zip(axes, map(bool, directions), strict=True))


def _scan(
    inputs: Sequence[Expression],
    body: Subgraph,
    reads: Sequence[Walk],
    axes: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Expression]:
    carried, scanned = inputs[: -len(reads)], inputs[-len(reads) :]
    trace = trace_round(_unshaped(carried), _unshaped(scanned))
    outputs = body.translate(_formals(trace))
    _check_alike("the values carried round", carried, outputs[: len(carried)])
    trace.outputs, writes = [*map(value_of, outputs)], _walks(len(outputs) - len(carried), axes, directions)
    return _typed_like(make_scan(carried, scanned, trace, reads, writes, body.outside), outputs)


@translates("Scan")
def scan(
    *inputs: Expression,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    version: int,
) -> list[Expression]:
    if version < 9 and inputs[0] is not None:
        raise ModelFileError("expected opset 9 or later for a Scan whose sequences have lengths of their own")
    inputs = inputs[version < 9 :]
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelFileError(f"expected num_scan_inputs from 1 to {len(inputs)}, got {num_scan_inputs}")
    reads = _walks(num_scan_inputs, scan_input_axes, scan_input_directions or directions)
    if version >= 9:
        return _scan(inputs, body, reads, scan_output_axes, scan_output_directions)
    batch = trace_round([], _unshaped(inputs))  # every input has a batch axis, and each item is scanned alone
    outputs = _scan(_formals(batch), body, reads)
    batch.outputs, walk = [*map(value_of, outputs)], [(0, False)]
    return _typed_like(make_scan([], inputs, batch, walk * len(inputs), walk * len(outputs)), outputs)
