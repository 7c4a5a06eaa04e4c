"""Strided operands and formulas, as a kernel's parameters and as a step's arguments.

Offsets are 32 bits wide, which is several times cheaper on a GPU. `split` cuts what would not fit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.kernels.cpu.elementwise import compute
from treadle.kernels.cuda.writer import Writer
from treadle.kernels.dsl.simd import Vec, constant, where

from ..formula import Formula, Instruction
from ..lowering import Lowering
from ..reductions.index_space import Space
from ..view import View
from .transfers import to_device

_SHORT = 4  # instructions in a formula that is worth unrolling: a longer one hides its loads anyway


def smaller(a: Vec, b: Vec | int) -> Vec:
    """Return the smaller of two integers."""
    return where(a < b, a, b)


def coordinates(index: Vec, sizes: Sequence[Vec]) -> list[Vec]:
    """Return the position of element number `index` along each axis, innermost first."""
    found = []
    for size in sizes[:-1]:
        rest = index // size
        found.append(index - rest * size)
        index = rest
    return [*found, index]


def distance(position: Sequence[Vec], strides: Sequence[Vec], start: Vec | None = None) -> Vec:
    """Return the offset of a position, in the strides' dtype."""
    total = constant(0, strides[0].dtype) if start is None else start
    for coordinate, stride in zip(position, strides, strict=True):
        total = total + stride * coordinate
    return total


class FormulaKey(NamedTuple):
    """The part of a formula that a kernel is compiled for."""

    inputs: tuple[tuple[str, bool], ...]  # the dtype, and whether it comes by value
    instructions: tuple[Instruction, ...]

    @property
    def is_short(self) -> bool:
        cheap = all("(" not in text or text.startswith(("at_", "abs")) for text, *_ in self.instructions)
        return cheap and len(self.instructions) <= _SHORT


class Operands:
    """A formula's inputs at lowering: the views on the device, and the bits of the scalar constants."""

    def __init__(self, lowering: Lowering, formula: Formula, shape: tuple[int, ...]) -> None:
        self._words: list[int | None] = []
        self.views: list[View] = []
        for view in formula.inputs:
            if type(view.buffer.origin) is np.ndarray and view.buffer.origin.size == 1:
                bits = view.buffer.origin.tobytes().ljust(8, b"\0")
                self._words.append(int(np.frombuffer(bits, np.int64)[0]))
            else:
                self._words.append(None)
                self.views.append(to_device(lowering, view).spread(shape))
        inputs = zip(formula.inputs, self._words, strict=True)
        self.form = FormulaKey(
            tuple((view.dtype.name, word is not None) for view, word in inputs), tuple(formula.instructions)
        )

    def arguments(self, piece: Space) -> list[View | int]:
        """Return what `Inputs` reads. The piece's first operands are these."""
        views = enumerate(self.views)
        args: list[View | int] = []
        for word in self._words:
            if word is None:
                number, view = next(views)
                args += strided(view, piece, number)
            else:
                args.append(word)
        return args


def strided(view: View, piece: Space, operand: int) -> list[View | int]:
    """Return what `Strided` reads, for one operand of a piece."""
    strides = [
        step if size > 1 else 0 for size, step in zip(piece.sizes, piece.strides[operand], strict=True)
    ]
    return [view.restride(piece.sizes, strides, piece.offsets[operand]), *strides]


class Strided:
    """An operand inside a kernel."""

    def __init__(self, writer: Writer, dtype: str, rank: int) -> None:
        self.array = writer.pointer(dtype)
        self.strides = [writer.word("int32") for _ in range(rank)]


class Inputs:
    """A formula's inputs inside a kernel."""

    def __init__(self, writer: Writer, form: FormulaKey, rank: int) -> None:
        self._instructions = form.instructions
        self._inputs = [
            writer.word(dtype) if by_value else Strided(writer, dtype, rank)
            for dtype, by_value in form.inputs
        ]

    def load(self, position: Sequence[Vec]) -> list[Vec]:
        """Return each input's element at a position."""
        return [x if isinstance(x, Vec) else x.array[distance(position, x.strides)] for x in self._inputs]

    def evaluate(self, loaded: Sequence[Vec]) -> list[Vec]:
        """Return all the formula's values, by number."""
        values = list(loaded)
        compute(values, self._instructions)
        return values
