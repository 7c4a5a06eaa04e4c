"""The program of one optimiser step: the gradients' norm if they are clipped, then a loop for each weight."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from treadle.graph import Expression, Graph, TensorType, placeholder, value_of
from treadle.graph.sizes import Regime
from treadle.lowering import Formula, Lowering, View
from treadle.ops import functions

from ..layouts import Layout
from ..program.program import Program, Sizing

# Given the weight, its gradient and its states, and the settings, a rule gives the new weight and states.
Rule = Callable[[Sequence[Expression], Mapping[str, Expression]], Sequence[Expression]]

_NORM_FLOOR = 1e-6  # added to the norm that `clip_norm` is divided by


class Parameter(NamedTuple):
    """An array that is updated. It has a gradient for each name that it is bound to."""

    weight: np.ndarray
    gradients: Sequence[np.ndarray]
    states: Sequence[np.ndarray]
    group: int

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.weight, *self.states, *self.gradients]


def state_dtype(weight: np.ndarray) -> np.dtype:
    """Return the dtype in which a weight's update is computed, and its states are kept."""
    return np.promote_types(weight.dtype, np.float32)


def lower_update(parameters: Sequence[Parameter], rule: Rule, settings: Sequence[str], clips: bool) -> Sizing:
    """Return the program. An input's key is its place in a list: the numbers, then each parameter's arrays.

    The numbers are float64: `clip_norm`, then the `settings` of each group in turn.
    """
    lowering, key = Lowering(), 1
    count = 1 + len(settings) * (1 + max((each.group for each in parameters), default=0))
    numbers = lowering.input(0, TensorType(np.dtype(np.float64), (count,)), (1,))
    converted = functools.cache(lambda dtype: numbers.astype(dtype, copy=False))
    views = []
    for each in parameters:
        views.append([lowering.input(n, *Layout.of(a)) for n, a in enumerate(each.arrays, key)])
        key += len(each.arrays)
    gradients = [own[1 + len(each.states) :] for each, own in zip(parameters, views, strict=True)]
    factor = _clipping_factor(gradients, numbers[0]) if clips and parameters else None
    factor_in = functools.cache(lambda dtype: [] if factor is None else [factor.astype(dtype, copy=False)])

    for each, own in zip(parameters, views, strict=True):
        wide, first = state_dtype(each.weight), 1 + each.group * len(settings)
        scalars = [converted(wide).restride((), (), first + n) for n in range(len(settings))]
        inputs = [*own, *scalars, *factor_in(wide)]
        symbols = [placeholder(str(n), view.shape, view.dtype) for n, view in enumerate(inputs)]
        operands, kept = [symbol.astype(wide) for symbol in symbols], 1 + len(each.states)
        total = functools.reduce(operator.add, operands[kept : len(own)])
        values = [operands[0], total * operands[-1] if clips else total, *operands[1:kept]]
        results = [*map(value_of, rule(values, dict(zip(settings, operands[len(own) :], strict=False))))]
        known = {value_of(symbol): view for symbol, view in zip(symbols, inputs, strict=True)}
        formula, number_of = Formula.of_nodes(lowering, Graph(results).nodes, known)  # type: ignore[misc]
        formula.run(lowering, [(number_of[value], goal) for value, goal in zip(results, own, strict=False)])
    return Program(lowering.steps, [], Regime([])).sized_within()


def _clipping_factor(gradients: Sequence[Sequence[View]], limit: View) -> View:
    """Emit what brings the Euclidean norm of all the gradients together down to `limit`."""
    totals = [functools.reduce(operator.add, tied).ravel() for tied in gradients]
    norms = [functions.norm(x.astype(np.promote_types(x.dtype, np.float32), copy=False)) for x in totals]
    whole = functions.norm(functions.stack(norms).astype(np.float64))
    return functions.minimum(limit / (whole + _NORM_FLOOR), 1.0)


def tied(weights: Mapping[str, np.ndarray]) -> list[list[str]]:
    """Group the names that are bound to one array: it gets one update, from the sum of their gradients."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, data in weights.items():
        groups.setdefault((byte_bounds(data), data.shape, data.strides, data.dtype), []).append(name)
    reaching: list[tuple[int, str]] = []  # the arrays that end after the current one starts
    for (start, end), name in sorted((key[0], names[0]) for key, names in groups.items()):
        reaching = [(stop, other) for stop, other in reaching if stop > start]
        for _, other in reaching:
            if np.shares_memory(weights[name], weights[other]):
                raise ValueError(
                    f"arguments {other!r} and {name!r} are different views of the same memory, so their "
                    "updates would collide: bind one variable, and take the view in the graph"
                )
        reaching.append((end, name))
    return list(groups.values())
