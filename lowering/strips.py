"""A formula as several loops that take turns on strips, so that its intermediates stay in the cache.

With a loop for each op there is nothing to compile. Complex numbers always go that way, since the loops for
their arithmetic are NumPy's.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.kernels import Kernel
from treadle.kernels.arguments.elementwise import STRIP, STRIP_ROOM, TILE

from .formula import Instruction
from .placement import extent, sweep

STRIP_COST = 0.1  # nanoseconds for each element and op
_ALIGNED = 16  # elements, of which a strip has a whole number

Inputs = tuple[tuple[str, bool], ...]  # each one's dtype, and whether it is a scalar
Place = tuple[int, int]  # an operand of the walk, where the table is the first, and an offset in bytes

_COMPLEX_COSTS = {"absolute": 2.0, "divide": 3.0, "reciprocal": 3.0, "sqrt": 20.0, "power": 50.0}
_PLAIN = frozenset(
    [
        "a",
        "where",
        "add",
        "subtract",
        "multiply",
        "negative",
        "positive",
        "square",
        "equal",
        "not_equal",
        "isnan",
        "isfinite",
    ]
)


def is_complex(instruction: Instruction) -> bool:
    """Return whether an instruction has complex numbers. Its text is then "a", "where" or a ufunc's name."""
    _, operands, dtype = instruction
    return dtype.startswith("complex") or operands[-1][1].startswith("complex")


def complex_cost(text: str) -> float:
    """Return such an instruction's rough nanoseconds for each element."""
    return 0.7 if text in _PLAIN else _COMPLEX_COSTS.get(text, 25.0)


def _inner_loop(name: str, dtypes: Sequence[str]) -> tuple[int, int]:
    """Return a ufunc's loop for some dtypes and that loop's data, from the lists in its PyUFuncObject."""
    ufunc, (*given, result) = getattr(np, name), (np.dtype(dtype).char for dtype in dtypes)
    number = ufunc.types.index(f"{''.join(given)}->{result}")
    lists = (ctypes.c_int64 * 2).from_address(id(ufunc) + object.__basicsize__ + 16)
    function, data = (ctypes.c_int64.from_address(x + 8 * number).value if x else 0 for x in lists)
    if not function:
        raise TypeError(f"NumPy does not offer its loop of {name} for {', '.join(dtypes)}")
    return function, data


class _Value(NamedTuple):
    """An operand of the walk with an offset, or, where that is -1, the intermediate with this number."""

    operand: int
    offset: int
    dtype: str
    is_scalar: bool


class _Lifetime:
    """The calls that use an intermediate, and the bytes of one element."""

    def __init__(self, call: int, item: int) -> None:
        self.start, self.end, self.item = call, call, item


class Strips:
    """The calls by which the `strips` kernel gives the bits of a formula's own loop.

    Args:
        outputs: The numbers of the instructions' values that go to the walk's last operands.
        regions: The instructions of each loop, by their positions and in order. By default each has its own.
        places: Where each input is, and then each output, unless they are the walk's operands in turn.
    """

    def __init__(
        self,
        inputs: Inputs,
        instructions: Sequence[Instruction],
        outputs: Sequence[int],
        regions: Sequence[Sequence[int]] | None = None,
        places: Sequence[Place] | None = None,
    ) -> None:
        self._calls: list[tuple[Kernel, Sequence[int], Sequence[_Value]]] = []
        self._lifetimes: list[_Lifetime] = []
        count = len(inputs)
        places = places or [(1 + number, 0) for number in range(count + len(outputs))]
        self._values = {number: _Value(*places[number], *each) for number, each in enumerate(inputs)}
        self._goals = dict(zip(outputs, places[count:], strict=True))
        regions = regions or [[position] for position in range(len(instructions))]
        last_reader = {
            number: turn
            for turn, region in enumerate(regions)
            for position in region
            for number, _ in instructions[position][1]
        }
        for turn, region in enumerate(regions):
            own = {count + position: instructions[position] for position in region}
            if is_complex(instructions[region[0]]):
                ((number, instruction),) = own.items()
                self._add_complex(number, *instruction)
            else:
                self._add_region(own, [n for n in own if n in self._goals or last_reader.get(n, turn) > turn])

    @property
    def kernels(self) -> list[Kernel]:
        """Those that it calls."""
        return [kernel for kernel, _, _ in self._calls]

    def table(self) -> np.ndarray:
        """Plan the intermediates' memory, and return the kernel's first operand."""
        items = [life.item for life in self._lifetimes]
        offsets = sweep(self._lifetimes, items)
        strip = min(STRIP, STRIP_ROOM // extent(offsets, items) // _ALIGNED * _ALIGNED) if items else TILE
        assert strip, "the limits of a formula keep its intermediates within the room"
        words = [len(self._calls), strip]
        for kernel, extra, operands in self._calls:
            words += kernel.address, *extra, len(operands)
            for operand, offset, dtype, _ in operands:
                words += operand, offsets[offset] * strip if operand < 0 else offset, np.dtype(dtype).itemsize
        return np.array(words, np.int64)

    def _result(self, dtype: str, number: int | None) -> _Value:
        """Return where the next call is to write a value. One with no number is no part of the formula."""
        if number in self._goals:
            result = _Value(*self._goals[number], dtype, False)
        else:
            result = _Value(-1, len(self._lifetimes), dtype, False)
            self._lifetimes.append(_Lifetime(len(self._calls), np.dtype(dtype).itemsize))
        if number is not None:
            self._values[number] = result
        return result

    def _call(self, kernel: Kernel, operands: Sequence[_Value], extra: Sequence[int] = (0, 0)) -> _Value:
        """Append a call, and return its last operand."""
        for each in operands:
            if each.operand < 0:
                self._lifetimes[each.offset].end = len(self._calls)
        self._calls.append((kernel, extra, operands))
        return operands[-1]

    def _add_region(self, own: dict[int, Instruction], escaping: Sequence[int]) -> None:
        """A lone op gets an input for each operand, so that it shares its loop with all of its kind."""
        uses = [number for _, operands, _ in own.values() for number, _ in operands if number not in own]
        read = uses if len(own) == 1 else list(dict.fromkeys(uses))
        inner = {number: position for position, number in enumerate([*read, *own])}
        instructions = tuple(
            (
                text,
                tuple((i if len(own) == 1 else inner[n], kind) for i, (n, kind) in enumerate(operands)),
                dtype,
            )
            for text, operands, dtype in own.values()
        )
        given = [self._values[number] for number in read]
        stored = tuple((inner[number], own[number][2]) for number in escaping)
        kernel = Kernel("elementwise", "rows", tuple(x[2:] for x in given), instructions, stored)
        self._call(kernel, [*given, *[self._result(own[number][2], number) for number in escaping]])

    def _converted(self, x: _Value, dtype: str, number: int | None) -> _Value:
        """Append the calls that give a value another dtype. If that is real, so is the value."""
        if not dtype.startswith("complex"):
            kernel = Kernel("elementwise", "rows", (x[2:],), (("a", ((0, dtype),), dtype),), ((1, dtype),))
        else:
            if not x.dtype.startswith("complex") and x.dtype not in ("float32", "float64"):
                x = self._converted(x, np.finfo(dtype).dtype.name, None)
            kernel = Kernel("eager.complex_steps", "convert", x.dtype, dtype)
        return self._call(kernel, [x, self._result(dtype, number)])

    def _add_complex(self, number: int, text: str, operands: Sequence[tuple[int, str]], dtype: str) -> _Value:
        given, wanted = [self._values[n] for n, _ in operands], [kind for _, kind in operands]
        if text == "a":
            return self._converted(given[0], dtype, number)
        given = [
            x if x.dtype == kind else self._converted(x, kind, None)
            for x, kind in zip(given, wanted, strict=True)
        ]
        given.append(self._result(dtype, number))
        items = tuple(np.dtype(name).itemsize for name in (*wanted, dtype))
        if text == "where":
            return self._call(Kernel("eager.complex_steps", "choose", items[-1]), given)
        kernel = Kernel("eager.complex_steps", "numpy_loop", items)
        return self._call(kernel, given, _inner_loop(text, [*wanted, dtype]))
