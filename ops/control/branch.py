"""The op that runs one of two bodies."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from treadle.graph import Expression, Graph, Op, Tensor, TensorType, Value, add_op, variable
from treadle.graph.bodies import BodyTyper, Port, Trace, Typed
from treadle.kernels.arguments.replay import Jump
from treadle.lowering import Label, Lowering, View

from ..composite import composite
from .common import MISFITS, as_scalar, check_one, common_shape, make, truth_of


def _count(if_true: object, if_false: object) -> int:
    if not isinstance(if_true, Graph) or not isinstance(if_false, Graph):
        raise TypeError("expected a graph for each branch")
    if len(if_true.outputs) != len(if_false.outputs):
        counts = f"{len(if_true.outputs)} and {len(if_false.outputs)}"
        raise ValueError(f"expected as many results from both branches, got {counts}")
    return len(if_true.outputs)


def _either(first: TensorType, second: TensorType) -> TensorType:
    if len({first.dtype, second.dtype} - {None}) > 1:
        raise TypeError(f"expected the same dtypes from both branches, got {first.dtype} and {second.dtype}")
    dtype = second.dtype if first.dtype is None else first.dtype
    return TensorType(dtype, common_shape(first.shape, second.shape))


def _typed(type_body: BodyTyper, *inputs: Value, if_true: Graph, if_false: Graph) -> Typed:
    _count(if_true, if_false)
    check_one("the predicate", inputs[0])
    bodies = {"if_true": if_true, "if_false": if_false}
    if (truth := truth_of(inputs[0])) is not None:  # the other branch is not even typed
        key = "if_true" if truth else "if_false"
        taken = type_body(bodies[key], [*map(Port.of, inputs)])
        is_typed = all(value.type.known for value in inputs)
        return Typed([value.type for value in taken.outputs], {key: taken}, taken if is_typed else None)
    typed, errors = {}, []
    for key, body in bodies.items():
        try:
            typed[key] = type_body(body, [*map(Port.of, inputs)])
        except MISFITS as error:  # it does no harm unless a run takes it
            errors.append(error)
    if not typed:
        raise errors[0]
    sides = [[value.type for value in body.outputs] for body in typed.values()]
    types = [TensorType(type.dtype) for type in sides[0]] if errors else [*map(_either, *sides)]
    return Typed(types, typed)


def _lower(lowering: Lowering, *views: View, if_true: Graph, if_false: Graph) -> list[View]:
    otherwise, end, results = Label(), Label(), list[View]()

    def jump_unless(flag: View, label: Label) -> None:
        lowering.jump(label, Jump(flag=flag, counter=None, rounds=None, most=0, repeats=0))

    def run(body: Graph) -> None:
        with lowering.body():
            given = lowering.inline(body, views)
            results[:] = results or [lowering.empty(view.shape, view.dtype, view.order) for view in given]
            for view, result in zip(given, results, strict=True):
                lowering.copy(view, result)

    jump_unless(as_scalar(lowering, views[0], bool), otherwise)
    run(if_true)
    jump_unless(lowering.constant(False), end)
    lowering.mark(otherwise)
    run(if_false)
    lowering.mark(end)
    return results


COND = add_op(Op("cond", outputs=_count, control=_typed, lower=_lower, expects={0: "bool"}))


def make_cond(
    predicate: Expression,
    if_true: Trace,
    if_false: Trace,
    outside: Mapping[Value, Value] | None = None,
    name: str | None = None,
) -> Sequence[Expression]:
    """Return the results of one of two traces. `outside` has the operand for any stand-in that they read."""
    captured = list(dict.fromkeys([*if_true.captured(), *if_false.captured()]))
    inputs = [variable("predicate", TensorType(np.dtype(bool), ())), *captured]
    kind = type(predicate)
    bodies = {"if_true": if_true.closed(kind, inputs), "if_false": if_false.closed(kind, inputs)}
    return make(COND, [predicate], captured, outside, bodies, name)


@composite(hidden=(0,))
def failure(like: Tensor, message: str) -> NoReturn:
    """Stand for a branch that fits no shapes at all: a run that takes it gets the message."""
    raise ValueError(message)
