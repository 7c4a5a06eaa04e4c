"""Elementwise formulas, and running one over strided operands."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.graph import Node, Op, Value, op_of
from treadle.kernels import Kernel

from .layout import ceil_div, merge_axes
from .steps import Source

if TYPE_CHECKING:
    from .lowering import Lowering
    from .view import View

_TILE = 2**15  # elements: long enough to hide a claim, short enough to share out
_CROSSWISE = 128  # elements in a tile's row when some operand is read across its own rows
_SHORT = 8  # a row this short is not worth being the inner loop
_POWERS = {1: "a", 2: "a * a", 3: "a * a * a", 4: "(a * a) * (a * a)", -1: "1 / a"}
_DEAR = ("exp", "log", "tanh", "erf", "sin", "cos", "sigmoid", "sqrt", "/")


def expression(op: Op, dtypes: Sequence[np.dtype], attrs: Mapping[str, Any]) -> tuple[str, Any] | None:
    """Return an op's scalar expression and the dtypes that it takes, or None if it has no compiled form."""
    if op.scalar is None:
        return None
    computed = op.operands(*dtypes) if op.operands else dtypes
    text = op.scalar(computed[-1], **attrs) if len(set(computed[1:]) | {computed[-1]}) == 1 else None
    mixed = len(computed) == 2 and computed[0] != computed[1]  # NumPy compares int64 with uint64 exactly
    return None if text is None or mixed else (text, computed)


class Formula:
    """A straight-line elementwise computation. Values are numbered: the inputs, then each instruction."""

    def __init__(self, inputs: Sequence["View"]) -> None:
        self.inputs = list(inputs)
        self.dtypes = [view.dtype for view in inputs]
        self.instructions: list[Any] = []

    @classmethod
    def of_nodes(
        cls, lowering: "Lowering", nodes: Sequence[Node], views: dict[Value, "View"]
    ) -> tuple["Formula", dict[Value, int]] | None:
        """Return the formula of elementwise nodes and each value's number, if all have a compiled form."""
        made = {value for node in nodes for value in node.outputs}
        outside: dict[Any, View] = {}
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
        cast = tuple((number, wanted.name) for number, wanted in zip(operands, form[1], strict=True))
        self.instructions.append((self._plain_power(op, operands) or form[0], cast, dtype.name))
        self.dtypes.append(dtype)
        return len(self.dtypes) - 1

    def _plain_power(self, op: Op, operands: Sequence[int]) -> str | None:
        """Return a power's expression without the C library, if the exponent is a constant that allows it."""
        if (
            op.name != "power"
            or operands[1] >= len(self.inputs)
            or (view := self.inputs[operands[1]]).size != 1
        ):
            return None
        exponent = view.lowering.literal(view)
        return None if exponent is None else _POWERS.get(exponent.item())

    def kernel(self, outputs: Iterable[tuple[int, np.dtype]]) -> Kernel:
        """Return the `rows` kernel that stores the numbered values in the given dtypes."""
        inputs = tuple((view.dtype.name, view.shape == ()) for view in self.inputs)
        stored = tuple((number, dtype.name) for number, dtype in outputs)
        return Kernel("elementwise", "rows", inputs, tuple(self.instructions), stored)

    def in_place_kernel(self, lowering: "Lowering", result: int) -> Kernel | None:
        """Return a `rows` kernel of one operand and one result, if all other inputs are scalar constants."""
        numbers = [lowering.literal(view) if view.shape == () else None for view in self.inputs]
        arrays = [number for number, value in enumerate(numbers) if value is None]
        if len(arrays) != 1 or self.dtypes[arrays[0]] != self.dtypes[result]:
            return None
        # The operand becomes value 0. Every input is then restated as an instruction, so numbers move by one.
        dtype = self.dtypes[result].name
        restated = [
            ("a", ((0, dtype),), dtype)
            if value is None
            else (
                f"constant({value.item()!r}, {value.dtype.name!r}, a.lanes)",
                ((0, dtype),),
                value.dtype.name,
            )
            for value in numbers
        ]
        moved = [(text, tuple((n + 1, d) for n, d in cast), out) for text, cast, out in self.instructions]
        return Kernel("elementwise", "rows", ((dtype, False),), (*restated, *moved), ((result + 1, dtype),))

    @property
    def cost(self) -> float:
        """Rough nanoseconds for each element."""
        texts = [text for text, *_ in self.instructions]
        dear = sum(6.0 if "libm" in text else 0.35 * any(word in text for word in _DEAR) for text in texts)
        return 0.1 + 0.05 * len(self.inputs) + 0.02 * len(texts) + dear

    def run(self, lowering: "Lowering", outputs: Sequence[tuple[int, "View"]]) -> None:
        """Emit the step that writes the numbered values into views, all of one shape."""
        if lowering.device:
            return lowering.device.loop(lowering, self, outputs)
        kernel = self.kernel((number, view.dtype) for number, view in outputs)
        _launch(lowering, kernel, self.inputs, [view for _, view in outputs], self.cost)


def copy(lowering: "Lowering", source: "View", goal: "View") -> None:
    """Emit the step that broadcasts and converts `source` into `goal`."""
    if lowering.device and goal.buffer.source is Source.TEMPORARY and goal.fills_buffer:
        return Formula([source]).run(lowering, [(0, goal)])
    if source.dtype == goal.dtype:
        kernel = Kernel("elementwise", "move", f"uint{8 * goal.dtype.itemsize}")  # every dtype of a size
    else:
        kernel = Kernel("elementwise", "rows", ((source.dtype.name, False),), (), ((0, goal.dtype.name),))
    _launch(lowering, kernel, [source], [goal], 0.15)


def _launch(
    lowering: "Lowering", loop: Kernel, inputs: Sequence["View"], outputs: Sequence["View"], cost: float
) -> None:
    shape, order = outputs[0].shape, outputs[0].order
    if 0 in shape:
        return
    views = [*(view.spread(shape) for view in inputs), *outputs]
    sizes, strides = merge_axes(
        [shape[i] for i in order], [[view.strides[i] for i in order] for view in views]
    )
    axes = [(size, [steps[axis] for steps in strides]) for axis, size in enumerate(sizes)][::-1]
    axes += [(1, [0] * len(views))] * (2 - len(axes))
    if axes[0][0] < _SHORT < axes[1][0]:
        axes[:2] = axes[1], axes[0]
    (length, along), outer = axes[0], axes[1:]
    crosswise = [i for i, step in enumerate(along) if abs(step) > 1]
    if crosswise:  # walk next along the axis in which that operand is adjacent, while its lines are cached
        outer.sort(key=lambda axis: abs(axis[1][crosswise[0]]) != 1)
    count = math.prod(size for size, _ in outer)
    blocked = crosswise and count > 1 and abs(outer[0][1][crosswise[0]]) == 1
    tile_length = min(length, _CROSSWISE if blocked else _TILE)
    tile_rows = max(1, _TILE // max(tile_length, 32))
    tiles = ceil_div(length, tile_length) * ceil_div(count, tile_rows)

    walk = Kernel("elementwise", "walk")
    args: list[Any]
    if tiles == 1 and len(outer) == 1:
        lowering.spare_kernels.append(walk)
        kernel, args = loop, [length, count]
        for i, view in enumerate(views):
            args += view, along[i], outer[0][1][i] * view.dtype.itemsize
    else:
        kernel, args = walk, [loop, len(views), len(outer), length, count, tile_length, tile_rows]
        args += [size for size, _ in outer]
        for i, view in enumerate(views):
            item = view.dtype.itemsize
            args += view, item, along[i], *[steps[i] * item for _, steps in outer]
    lowering.step(
        kernel,
        args,
        outputs,
        tiles=tiles,
        cost=count * (5 + length * (cost + 0.5 * len(crosswise))),
        scratch=8 * (2 + 3 * len(views)),
        in_place=[(result, operand) for result in outputs for operand in views[: len(inputs)]],
    )
