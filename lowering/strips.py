"""A formula with nothing to compile: the loops of its ops, in turn over strips that stay in the cache.

Complex numbers always go this way, since the loops for their arithmetic are NumPy's.
"""

import ctypes
from collections.abc import Sequence

import numpy as np

from treadle.kernels import Kernel
from treadle.kernels.arguments.elementwise import STRIP_SLOTS

from .formula import Instruction

STRIP_COST = 0.1  # nanoseconds for each element and op

Inputs = tuple[tuple[str, bool], ...]  # each one's dtype, and whether it is a scalar
_Value = tuple[int, str, bool]  # an operand of the walk or `~slot`, then as for an input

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
    return any(name.startswith("complex") for name in (dtype, *(wanted for _, wanted in operands)))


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


class _Table:
    """The words of the calls so far, and the slots that they leave free."""

    def __init__(self) -> None:
        self.words, self._free = [0], list(range(STRIP_SLOTS))[::-1]

    def add(
        self,
        kernel: Kernel,
        operands: Sequence[_Value],
        dtype: str,
        place: int | None,
        extra: Sequence[int] = (0, 0),
    ) -> _Value:
        """Append a call that writes to a place, or to a new slot."""
        result = ~self._free.pop() if place is None else place, dtype, False
        self.words[0] += 1
        self.words += kernel.address, *extra, len(operands) + 1
        for where, name, _ in (*operands, result):
            self.words += where, np.dtype(name).itemsize
        return result

    def free(self, values: Sequence[_Value]) -> None:
        self._free += {~place for place, _, _ in values if place < 0}

    def add_real(
        self, text: str, operands: Sequence[_Value], wanted: Sequence[str], dtype: str, place: int | None
    ) -> _Value:
        inputs, instruction = tuple(x[1:] for x in operands), (text, tuple(enumerate(wanted)), dtype)
        kernel = Kernel("elementwise", "rows", inputs, (instruction,), ((len(inputs), dtype),))
        return self.add(kernel, operands, dtype, place)

    def converted(self, x: _Value, dtype: str, place: int | None) -> _Value:
        """Append the calls that give a value another dtype. If that is real, so is the value."""
        if not dtype.startswith("complex"):
            return self.add_real("a", [x], [dtype], dtype, place)
        is_direct, part = (
            x[1].startswith("complex") or x[1] in ("float32", "float64"),
            np.finfo(dtype).dtype.name,
        )
        real = x if is_direct else self.converted(x, part, None)
        result = self.add(Kernel("eager.complex_steps", "convert", real[1], dtype), [real], dtype, place)
        self.free([] if is_direct else [real])
        return result

    def add_complex(
        self, text: str, given: Sequence[_Value], wanted: Sequence[str], dtype: str, place: int | None
    ) -> _Value:
        if text == "a":
            return self.converted(given[0], dtype, place)
        operands = [
            x if x[1] == kind else self.converted(x, kind, None)
            for x, kind in zip(given, wanted, strict=True)
        ]
        items = tuple(np.dtype(name).itemsize for name in (*wanted, dtype))
        if text == "where":
            result = self.add(Kernel("eager.complex_steps", "choose", items[-1]), operands, dtype, place)
        else:
            kernel = Kernel("eager.complex_steps", "numpy_loop", items)
            result = self.add(kernel, operands, dtype, place, _inner_loop(text, [*wanted, dtype]))
        self.free([x for x in operands if x not in given])
        return result


def strips_table(inputs: Inputs, instructions: Sequence[Instruction]) -> np.ndarray:
    """Return the table by which `strips` gives the bits of a formula's own loop. That must be a tree."""
    table, values = _Table(), [(1 + number, *each) for number, each in enumerate(inputs)]
    for index, (text, operands, dtype) in enumerate(instructions):
        given, place = [values[number] for number, _ in operands], 1 + len(inputs)
        add = table.add_complex if is_complex(instructions[index]) else table.add_real
        is_last = index + 1 == len(instructions)
        values.append(add(text, given, [wanted for _, wanted in operands], dtype, place if is_last else None))
        table.free(given)
    return np.array(table.words, np.int64)
