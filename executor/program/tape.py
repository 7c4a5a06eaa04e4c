"""A regime's guards and sizes as a tape: instructions on a block of int64 cells, which a kernel runs."""

import ctypes
import functools
import operator
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from treadle.graph.sizes import Guard, Real, Regime, Size, Values, pin
from treadle.graph.sizes.arithmetic import select
from treadle.kernels import Kernel
from treadle.kernels.arguments import sizing as at
from treadle.kernels.growth import room_for
from treadle.lowering.products.tiling import cached_best_cut

_GUARDS = {"==": at.IS_ZERO, "!=": at.IS_NOT_ZERO, ">=": at.IS_NOT_NEGATIVE}
_ON_INTEGERS: dict[object, int] = {operator.floordiv: at.DIVIDE, operator.mod: at.REMAINDER}
_ON_INTEGERS |= {min: at.MIN, max: at.MAX, select: at.SELECT}
_ON_FLOATS: dict[object, int] = {operator.add: at.FLOAT_ADD, operator.sub: at.FLOAT_SUBTRACT}
_ON_FLOATS |= {operator.mul: at.FLOAT_MULTIPLY, operator.truediv: at.FLOAT_DIVIDE}
_ON_FLOATS |= {min: at.FLOAT_MIN, max: at.FLOAT_MAX}


@functools.cache
def native(module: str, name: str) -> Callable[[int, int, int], int]:
    """Return a kernel as a Python callable. Those that size a program are too brief to release the GIL."""
    word, kind = ctypes.c_int64, ctypes.PYFUNCTYPE if module == "sizing" else ctypes.CFUNCTYPE
    return kind(word, word, word, word)(Kernel(module, name).address)


def bits(number: float) -> int:
    """Return the int64 that a cell holds for a float."""
    return int(np.float64(number).view(np.int64))


class Cell(NamedTuple):
    """Stands for what the cell with this number holds."""

    number: int


class Code:
    """Finished instructions, each given as the five fields of an `Instruction` in a row.

    Attributes:
        run: Runs them on the cells at an address. It returns how many were left when one stopped it.
    """

    def __init__(self, fields: Sequence[int]) -> None:
        self._rows = np.array(fields, np.int32).reshape(-1, 5)
        self.count = len(self._rows)
        self.run = self.last(self.count)

    def last(self, count: int) -> Callable[[int], int]:
        """Return what `run` would be for only the last few instructions."""
        address = self._rows.ctypes.data + self._rows.strides[0] * (self.count - count)
        return functools.partial(native("sizing", "evaluate"), address, count) if count else lambda block: 0


class Block(NamedTuple):
    """The cells of one run of a tape, at `address`."""

    cells: "array[int]"
    address: int
    values: Values
    kept: dict[object, np.ndarray]  # the arrays whose addresses are in cells


Handler = Callable[[Block], object]  # what Python does where a tape stops; it raises if the sizes do not fit


class Tape:
    """Checks a regime's guards, then computes whatever has been given a cell. The first cells are the inputs.

    Attributes:
        cells: What each cell holds before the tape runs. Plain numbers need no instruction.
        fields: Those of the instructions so far.
        address: The cell that holds the address of them all.
    """

    def __init__(self, regime: Regime) -> None:
        self.regime = regime
        self.cells: list[int] = list(regime.inputs)
        self.fields: list[int] = []
        self._stops: dict[int, Guard | Handler] = {}  # by instruction
        self._known: dict[object, int] = {}
        self.address = self.reserve([0])
        self.zero, self.one = self.cell(0), self.cell(1)
        for guard in regime.guards:
            self.stop(guard, _GUARDS[guard.relation], self.cell(guard.size))

    def stop(self, cause: Guard | Handler, operation: int = at.CALL_PYTHON, cell: int = 0) -> None:
        """Add an instruction that may stop the tape, for good at a guard, or for a handler."""
        self._stops[len(self.fields) // 5] = cause
        self.fields += operation, 0, cell, 0, 0

    def reserve(self, contents: Iterable[int]) -> int:
        """Add cells, and return the number of the first."""
        start = len(self.cells)
        self.cells += contents
        return start

    def scaled(self, number: int, factor: int) -> "int | Cell":
        """Return a product, for `table`. The regime is closed by now, so it can do no more arithmetic."""
        if type(number) is not Size:
            return number * factor
        return Cell(self.emit(at.MULTIPLY_ADD, self.cell(number), self.cell(factor), self.zero))

    def whole(self, number: float, most: int) -> "int | Cell":
        """Return the whole part of a number, or `most` if that is less, for `table`."""
        if type(number) is not Size and type(number) is not Real:
            return int(min(number, most))
        return Cell(self.emit(at.TRUNCATE, self.emit(at.FLOAT_MIN, self._float(number), self._float(most))))

    def table(self, numbers: Sequence[Any]) -> int:
        """Add cells that will hold these numbers, which may be symbolic. Return the number of the first."""
        start = self.reserve([number if type(number) is int else 0 for number in numbers])
        for cell, number in enumerate(numbers, start):
            if type(number) is not int:
                source = number.number if type(number) is Cell else self.cell(number)
                self.fields += at.MULTIPLY_ADD, cell, source, self.one, self.zero
        return start

    def emit(self, operation: int, a: int, b: int = 0, c: int = 0) -> int:
        """Return the cell with the result of an operation on cells."""
        if (result := self._known.get(key := (operation, a, b, c))) is None:
            result = self._known[key] = self.reserve([0])
            self.fields += operation, result, a, b, c
        return result

    def cell(self, number: Any) -> int:
        """Return the cell that holds a number. A float is there as a float64."""
        kind = type(number)
        if kind is not Size and kind is not Real:
            number = bits(number) if isinstance(number, float) else int(number)
            if (cell := self._known.get(number)) is None:
                cell = self._known[number] = self.reserve([number])
            return cell
        if number.regime is not self.regime:
            return self.cell(pin(number))
        if (cell := self._known.get(number.token)) is None:
            cell = self._known[number.token] = (
                self._polynomial(number) if kind is Size else self._real(number)
            )
        return cell

    def _polynomial(self, size: Size) -> int:
        total = self.cell(size.terms.get((), 0))
        for monomial, coefficient in size.terms.items():
            if monomial:
                product, *others = map(self._atom, monomial)
                for factor in others:
                    product = self.emit(at.MULTIPLY_ADD, product, factor, self.zero)
                is_plain = coefficient == 1 and total == self.zero
                total = (
                    product
                    if is_plain
                    else self.emit(at.MULTIPLY_ADD, product, self.cell(coefficient), total)
                )
        return total

    def _atom(self, number: int) -> int:
        function, args, _, _ = self.regime.atoms[number]
        if function is None:
            return args[0]
        if (cell := self._known.get(key := ("atom", number))) is None:
            if function in _ON_INTEGERS:
                cell = self.emit(_ON_INTEGERS[function], *map(self.cell, args))
            elif function is int:
                cell = self.emit(at.TRUNCATE, self._float(args[0]))
            elif function is room_for:
                cell = self.emit(at.ROOM_FOR, self.cell(args[0]))
            elif function is cached_best_cut:
                cell = self.emit(at.BEST_CUT, self.table(args))
            else:
                cell = self.in_python(lambda block: block.values.atom(number))
            self._known[key] = cell
        return cell

    def _float(self, number: Any) -> int:
        if type(number) is Size:
            return self.emit(at.TO_FLOAT, self.cell(number))
        return self.cell(number if type(number) is Real else float(number))

    def _real(self, real: Real) -> int:
        if real.function in _ON_FLOATS:
            return self.emit(_ON_FLOATS[real.function], *map(self._float, real.args))
        return self.in_python(lambda block: bits(block.values.of(cast(float, real))))

    def in_python(self, compute: Callable[[Block], int]) -> int:
        """Return a cell that Python fills in."""
        cell = self.reserve([0])
        self.stop(lambda block: block.cells.__setitem__(cell, compute(block)))
        return cell

    def finish(self) -> None:
        """End the writing, after which the tape can be run."""
        self._code, self._template = Code(self.fields), array("q", self.cells[self.address :])
        del self.fields, self._known, self.cells

    def run(self, inputs: Sequence[int]) -> Block | Guard | None:
        """Return the cells for some inputs of the regime.

        If they are outside it, return the guard that says so, or None for any other cause.
        """
        if self.regime.only is not None and self.regime.only != list(inputs):
            return None
        inputs = inputs if type(inputs) is array else array("q", inputs)
        cells = inputs + self._template  # far less code runs for this than for NumPy's arrays
        cells[self.address] = address = cells.buffer_info()[0]
        # A named tuple's own constructor is Python, and on cold caches takes microseconds.
        block = tuple.__new__(Block, (cells, address, Values(self.regime, inputs), {}))
        left = self._code.run(address)
        while left:
            cause = self._stops.get(self._code.count - left)
            if cause is None or isinstance(cause, Guard):
                return cause
            try:
                cause(block)
            except Exception:  # a lowering for these sizes will raise it again, and say where
                return None
            left = self._code.last(left - 1)(address)
        return block
