"""Elementwise formulas: chains and DAGs of scalar ops that run as one loop."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from treadle.graph import Node, Op, Value, op_of
from treadle.kernels import Kernel

from .lowering import Lowering
from .view import View

# An expression, its operands as (value number, dtype to compute in), and the result's dtype
Instruction = tuple[str, tuple[tuple[int, str], ...], str]

_POWERS = {1: "a", 2: "a * a", 3: "a * a * a", 4: "(a * a) * (a * a)", -1: "1 / a", 0.5: "sqrt(a)"}
_COSTLY = ("exp", "log", "tanh", "erf", "normal_cdf", "sin", "cos", "sigmoid", "sqrt", "/")
dtype_name = functools.cache(attrgetter("name"))  # NumPy works out a dtype's name in Python, each time


def expression(
    op: Op, dtypes: Sequence[np.dtype], attrs: Mapping[str, Any]
) -> tuple[str, Sequence[np.dtype]] | None:
    """Return an op's scalar expression and the dtypes that it takes, or None if it has no compiled form."""
    if op.scalar is None:
        return None
    computed = op.operands(*dtypes) if op.operands else dtypes
    text = op.scalar(computed[-1], **attrs) if len(set(computed[1:]) | {computed[-1]}) == 1 else None
    mixed = len(computed) == 2 and computed[0] != computed[1]  # NumPy compares int64 with uint64 exactly
    return None if text is None or mixed else (text, computed)


@functools.lru_cache(maxsize=1024)
def _extra_cost(text: str, dtype: str) -> float:
    if any(word in text for word in ("libm", "power", "tan(", "arc")):
        return 6.0 if "libm" in text or dtype != "float64" else 3.0
    return (1.0 if dtype == "float64" else 0.35) * any(word in text for word in _COSTLY)


def element_cost(inputs: int, instructions: Sequence[Instruction], dtype: np.dtype) -> float:
    """Return a formula's rough nanoseconds for each element."""
    costly = sum(_extra_cost(text, kind) for text, _, kind in instructions)
    return (2 if dtype.itemsize == 8 else 1) * (0.1 + 0.05 * inputs + 0.02 * len(instructions)) + costly


def is_costly(text: str) -> bool:
    """Return whether an expression takes longer than storing its result and reading that again."""
    return _extra_cost(text.replace("/", ""), "float64") > 0


class Formula:
    """A straight-line elementwise computation. Values are numbered: the inputs, then each instruction.

    Attributes:
        stands_for: An array that is never filled. A reduction of the formula adds as it would over that.
        is_cold: Whether a reduction should run it by strips, unless its own loop is at hand.
    """

    stands_for: View | None = None
    is_cold = False

    def __init__(self, inputs: Sequence[View]) -> None:
        self.inputs = list(inputs)
        self.dtypes = [view.dtype for view in inputs]
        self.instructions: list[Instruction] = []

    @classmethod
    def of_nodes(
        cls, lowering: Lowering, nodes: Sequence[Node], views: dict[Value, View]
    ) -> tuple["Formula", dict[Hashable, int]] | None:
        """Return the formula of elementwise nodes and each value's number, if all have a compiled form."""
        made = {value for node in nodes for value in node.outputs}
        outside: dict[Hashable, View] = {}
        operands: list[Sequence[Any]] = []  # by node: values, and keys of arranged operands
        for node in nodes:
            keys: Sequence[Any] = node.inputs
            if arrange := op_of(node).arrange:
                if not made.isdisjoint(keys[1:]):
                    return None
                later = [lowering.view_of(value, views) for value in keys[1:]]
                arranged = arrange(lowering, len(keys[0].shape), *later, **node.attrs)
                keys = [keys[0], *((node, index) for index in range(len(arranged)))]
                outside.update(zip(keys[1:], arranged, strict=True))
            outside.update(
                {k: lowering.view_of(k, views) for k in keys if k not in made and k not in outside}
            )
            operands.append(keys)
        formula = cls(list(outside.values()))
        numbers = {key: number for number, key in enumerate(outside)}
        for node, keys in zip(nodes, operands, strict=True):
            number = formula.add(
                op_of(node), [numbers[key] for key in keys], node.attrs, node.outputs[0].dtype
            )
            if number is None:
                return None
            numbers[node.outputs[0]] = number
        return formula, numbers

    def add(self, op: Op, operands: Sequence[int], attrs: Mapping[str, Any], dtype: np.dtype) -> int | None:
        """Append an op on earlier values. Return its number, or None if it has no compiled form."""
        form = expression(op, [self.dtypes[number] for number in operands], attrs)
        if form is None:
            return None
        cast = tuple((number, dtype_name(wanted)) for number, wanted in zip(operands, form[1], strict=True))
        self.instructions.append((self._plain_power(op, operands) or form[0], cast, dtype_name(dtype)))
        self.dtypes.append(dtype)
        return len(self.dtypes) - 1

    def _plain_power(self, op: Op, operands: Sequence[int]) -> str | None:
        """Return a power's expression if the exponent is one number. Some constants have a short one."""
        if op.name != "power" or operands[1] >= len(self.inputs):
            return None
        view = self.inputs[operands[1]]
        if view.size != 1:
            return None
        exponent = view.literal()
        return (None if exponent is None else _POWERS.get(exponent.item())) or "power(a, b, True)"

    @property
    def kernel_inputs(self) -> tuple[tuple[str, bool], ...]:
        """Each input's dtype, and whether it is a scalar."""
        return tuple((dtype_name(view.dtype), view.shape == ()) for view in self.inputs)

    def kernel(self, outputs: Iterable[tuple[int, np.dtype]]) -> Kernel:
        """Return the `rows` kernel that stores the numbered values in the given dtypes."""
        stored = tuple((number, dtype_name(dtype)) for number, dtype in outputs)
        return Kernel("elementwise", "rows", self.kernel_inputs, tuple(self.instructions), stored)

    def in_place_kernel(self, result: int) -> Kernel | None:
        """Return a `rows` kernel of one operand and one result, if all other inputs are scalar constants."""
        # One that follows from sizes would be compiled in for each size. A separate loop has the same bits.
        fixed = [view.shape == () and not (view.derivation and view.derivation.sizes) for view in self.inputs]
        numbers = [
            view.literal() if is_fixed else None for view, is_fixed in zip(self.inputs, fixed, strict=True)
        ]
        arrays = [number for number, value in enumerate(numbers) if value is None]
        if len(arrays) != 1 or self.dtypes[arrays[0]] != self.dtypes[result]:
            return None
        # The operand becomes value 0. Every input is then restated as an instruction, so numbers move by one.
        dtype = self.dtypes[result].name
        restated = []
        for value, kind in zip(numbers, map(dtype_name, self.dtypes), strict=False):
            text = "a" if value is None else f"constant({value.item()!r}, {kind!r}, a.lanes)"
            restated.append((text, ((0, dtype),), kind))
        moved = [(text, tuple((n + 1, d) for n, d in cast), out) for text, cast, out in self.instructions]
        return Kernel("elementwise", "rows", ((dtype, False),), (*restated, *moved), ((result + 1, dtype),))

    @property
    def cost(self) -> float:
        """Rough nanoseconds for each element."""
        return element_cost(len(self.inputs), self.instructions, self.dtypes[-1])

    def run(self, lowering: Lowering, outputs: Sequence[tuple[int, View]]) -> None:
        """Write the numbered values into views, all of one shape."""
        if override := lowering.overrides.get("loop"):
            return override(lowering, self, outputs)
        kernel = self.kernel((number, view.dtype) for number, view in outputs)
        lowering.loop(kernel, tuple(self.inputs), [view for _, view in outputs], self.cost)
