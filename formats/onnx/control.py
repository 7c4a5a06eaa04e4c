"""ONNX's If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import Expression, Value, apply, placeholder, value_of
from treadle.ops.control import encode_body, outside_values

from ..dtypes import typed
from ..loaded import ModelFileError
from .table import Setting, Tensor, constant, scalar_of, translates


class Subgraph(NamedTuple):
    """A graph that is an attribute.

    Attributes:
        translate: Gives its outputs from its inputs.
        captured: The value outside for each stand-in that its nodes read. A stand-in has no shape, so that
            a branch which would not fit is not refused unless it is taken.
    """

    translate: Callable[[Sequence[Tensor]], list[Tensor]]
    captured: dict[Value, Tensor]


def stand_in(dtype: Any) -> Expression:
    """Return a variable for a body to read."""
    return placeholder("stand_in", None, dtype)


def _values(symbols: Sequence[Tensor]) -> list[Value]:
    return [value_of(symbol) for symbol in symbols]


def _operands(values: Sequence[Value], captured: dict[Value, Tensor]) -> list[Tensor]:
    return [captured[value] if value in captured else Expression([value]) for value in values]


def _typed_like(results: Any, models: Sequence[Tensor]) -> list[Tensor]:
    return [typed(result, model.dtype) for result, model in zip(results, models, strict=True)]


def _check_alike(what: str, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
    dtypes = [[x.dtype.name for x in symbols] for symbols in (first, second)]
    if dtypes[0] != dtypes[1]:
        raise ModelFileError(f"expected {what} to be {dtypes[0]}, got {dtypes[1]}")


@translates("If")
def branch(condition: Setting, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    then, otherwise = then_branch.translate([]), else_branch.translate([])
    _check_alike("the results of both branches", then, otherwise)
    needed = outside_values(_values(then + otherwise), [])
    results = apply(
        "branch",
        *_operands(needed, then_branch.captured | else_branch.captured),
        condition=condition,
        then=encode_body(_values(then), needed),
        otherwise=encode_body(_values(otherwise), needed),
        count=len(then),
    )
    return _typed_like(results, then)


@translates("Loop")
def loop(rounds: Setting = None, condition: Setting = None, *initial: Tensor, body: Subgraph) -> Any:
    counter, state = stand_in(np.int64), [stand_in(x.dtype) for x in initial]
    again, *outputs = body.translate([counter, constant(True), *state]) or [None]
    if again is None:
        raise ModelFileError("expected a body that gives a condition, got one with no outputs")
    if rounds is None or scalar_of(again) is not True:
        raise ModelFileError(
            "expected a loop with a trip count, got one that decides when to stop as it runs"
        )
    _check_alike("the values carried round", initial, outputs[: len(initial)])
    formals = _values([*state, counter])
    needed = outside_values(
        [*_values(outputs), value_of(constant(0))], formals
    )  # never none: it makes the counter
    results = apply(
        "counted_loop",
        *initial,
        *_operands(needed, body.captured),
        rounds=rounds,
        enabled=True if condition is None else condition,
        body=encode_body(_values(outputs), formals + needed),
        carried=len(initial),
        count=len(outputs),
    )
    return _typed_like(results, outputs)


def _walks(count: int, axes: Any, directions: Any) -> tuple[tuple[int, bool], ...]:
    axes, directions = axes or (0,) * count, directions or (0,) * count
    if not len(axes) == len(directions) == count:
        raise ModelFileError(f"expected {count} axes and directions, got {axes} and {directions}")
    return tuple(zip(axes, map(bool, directions), strict=True))


@translates("Scan")
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Any = None,
    scan_input_directions: Any = None,
    scan_output_axes: Any = None,
    scan_output_directions: Any = None,
    version: int,
) -> Any:
    if version < 9:
        raise ModelFileError(f"expected opset 9 or later, where Scan has no batch axis, got {version}")
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelFileError(f"expected num_scan_inputs from 1 to {len(inputs)}, got {num_scan_inputs}")
    carried, formals = len(inputs) - num_scan_inputs, [stand_in(x.dtype) for x in inputs]
    outputs = body.translate(formals)
    _check_alike("the values carried round", inputs[:carried], outputs[:carried])
    needed = outside_values(_values(outputs), _values(formals))
    results = apply(
        "scan_loop",
        *inputs,
        *_operands(needed, body.captured),
        body=encode_body(_values(outputs), _values(formals) + needed),
        carried=carried,
        inputs=_walks(num_scan_inputs, scan_input_axes, scan_input_directions),
        outputs=_walks(len(outputs) - carried, scan_output_axes, scan_output_directions),
        count=len(outputs),
    )
    return _typed_like(results, outputs)
