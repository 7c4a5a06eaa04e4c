"""The structure of a formula, with no shapes and no values, and the kernels that compute it.

A form is found again by one look-up for each op, so a loop in Python meets the same forms in every round.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.kernels import Kernel, Target, target
from treadle.kernels.arguments.eager import MOST_LEAVES, MOST_STEPS, Loop
from treadle.lowering.formula import Instruction, dtype_name, element_cost, is_costly
from treadle.lowering.strips import STRIP_COST, Inputs, complex_cost, is_complex, strips_table

from ..eager import KEPT
from .board import BOARD
from .methods import Method, Typing

# Elements times steps for which a formula of a few steps runs by strips. They have then lost about a third
# of the time that it takes to compile.
_HOT = 6 * 10**7
_NEVER = 2**62
_EXACT_INTEGERS = 2**53  # as a float64, which a Python int becomes
_DOUBLE = np.dtype("float64")
_WORK, _MOST_WORK = Loop.position("work"), Loop.position("most_work")


class Form:
    """An op on other forms and on leaves.

    Attributes:
        loop: The words of a `Loop`. They are replaced, never changed, since another thread may be using them.
        cost: Rough nanoseconds for each element.
        fits: Whether it is within the limits of a formula.
        integers: The Python ints that the op may be given.
    """

    __slots__ = (
        "_keys", "_reduced", "_tables", "_target", "_text", "_typing", "cost", "dtype", "fits",
        "has_complex", "integers", "is_costly", "leaves", "loop", "method", "names", "steps",
    )  # fmt: skip

    def __init__(self, method: Method, typing: Typing, keys: tuple[Any, ...]) -> None:
        self.method, self._typing, self._keys, self.dtype = method, typing, keys, typing.dtype
        is_plain_power = method.op.name == "power" and isinstance(keys[1], type)
        is_own_complex = any(dtype.kind == "c" for dtype in (typing.dtype, *typing.operands))
        self._text = "power(a, b, True)" if is_plain_power and not is_own_complex else typing.text
        inner = [key for key in keys if isinstance(key, Form)]
        self.steps: int = 1 + sum(form.steps for form in inner)
        self.has_complex: bool = is_own_complex or any(form.has_complex for form in inner)
        self.is_costly: bool = complex_cost(self._text) > 1 if is_own_complex else is_costly(self._text)
        self.is_costly |= any(form.is_costly for form in inner)
        self.names: dict[str, None] = dict.fromkeys(
            [*(x for form in inner for x in form.names), method.op.name]
        )
        self.leaves: list[tuple[np.dtype, bool]] = []  # each one's dtype, and whether it is a scalar
        low, high = -_EXACT_INTEGERS, _EXACT_INTEGERS
        for key, wanted in zip(keys, typing.operands, strict=True):
            if isinstance(key, Form):
                self.leaves += key.leaves
            elif key is not None:
                self.leaves.append((_DOUBLE if key is int else np.dtype(key), isinstance(key, type)))
            if key is int and wanted.kind in "iu":
                low, high = max(low, np.iinfo(wanted).min), min(high, np.iinfo(wanted).max)
        self.integers = range(low, high + 1)
        self.fits = self.steps <= MOST_STEPS and len(self.leaves) <= MOST_LEAVES
        instructions, arrays = self.instructions(), sum(not is_scalar for _, is_scalar in self.leaves)
        self.cost = element_cost(arrays, [x for x in instructions if not is_complex(x)], self.dtype)
        self.cost += sum(complex_cost(x[0]) for x in instructions if is_complex(x))
        self._tables: list[np.ndarray] = []
        self._reduced = 0
        self._target: Target | None = None
        self.loop = self._loop(0, 0, 0, 0)

    @property
    def name(self) -> str:
        """The name of its tasks."""
        return "+".join(self.names)

    @property
    def inputs(self) -> Inputs:
        """The leaves, as the `rows` kernel takes them."""
        return tuple([(dtype_name(dtype), is_scalar) for dtype, is_scalar in self.leaves])

    def instructions(self) -> tuple[Instruction, ...]:
        """Return the ops in order. Values are numbered: the leaves, then each op's result."""
        found: list[Instruction] = []
        self._emit(found, iter(range(count := len(self.leaves))), count)
        return tuple(found)

    def _emit(self, found: list[Instruction], leaves: Iterator[int], count: int) -> int:
        numbers: list[int] = []
        for key in self._keys:
            if isinstance(key, Form):
                numbers.append(key._emit(found, leaves, count))
            else:
                numbers.append(numbers[0] if key is None else next(leaves))
        operands = tuple(zip(numbers, map(dtype_name, self._typing.operands), strict=True))
        found.append((self._text, operands, dtype_name(self.dtype)))
        return count + len(found) - 1

    def prepare(self) -> None:
        """See that the loop has a kernel: strips at first, and one of its own once it is hot or at hand."""
        loop, is_current = self.loop, self._target is target()
        is_hot = loop[_WORK] > loop[_MOST_WORK]
        if is_current and not is_hot:
            return
        inputs, instructions = self.inputs, self.instructions()
        kernel = Kernel(
            "elementwise",
            "rows",
            inputs,
            instructions,
            ((len(inputs) + self.steps - 1, dtype_name(self.dtype)),),
        )
        if self.method.is_copy and isinstance(self._keys[0], np.dtype):
            kernel = Kernel("elementwise", "move", f"uint{8 * self.dtype.itemsize}")
        walk = Kernel("elementwise", "walk").address
        if not self.has_complex and (self.steps == 1 or is_hot or not _HOT or kernel.is_at_hand):
            self.loop = self._loop(kernel.address, 0, walk, _NEVER)
        else:
            self._tables.append(table := strips_table(inputs, instructions))
            strips, most = Kernel("elementwise", "strips").address, _NEVER if self.has_complex else self._cold
            self.loop = self._loop(strips, table.ctypes.data, walk, most)
        self._target = target()

    @property
    def _cold(self) -> int:
        """The elements for which it runs by strips. A long formula takes longer to compile."""
        return _HOT * (8 + self.steps) // (8 * self.steps)

    def is_hot_in_reductions(self, size: int) -> bool:
        """Count a reduction of so many elements, and return whether those are worth a loop of their own."""
        self._reduced += size
        return self._reduced > self._cold

    def _loop(self, rows: int, table: int, walk: int, most_work: int) -> np.ndarray:
        loop = Loop(
            rows=rows, table=table, walk=walk, board=BOARD, work=0, most_work=most_work,
            picoseconds=int(1000 * (self.cost + (STRIP_COST * self.steps if table else 0))),
            dtype=id(self.dtype), item=self.dtype.itemsize, steps=self.steps, is_costly=int(self.is_costly),
            lowest=self.integers.start, highest=self.integers.stop - 1, leaf_count=len(self.leaves),
            items=[dtype.itemsize for dtype, _ in self.leaves],
        )  # fmt: skip
        return np.array([*loop], np.int64)


def _kind_of(key: Any) -> object:
    """Return an operand's dtype, or its type if it is one of Python's numbers."""
    if isinstance(key, Form):
        return key.dtype
    return key if key is int or key is float or key is complex else np.dtype(key)


def form_of(method: Method, keys: tuple[Any, ...]) -> Form | None:
    """Return the form of an op on operands with these keys, or None if it has no kernel.

    A key is a term's form, an array's dtype, the type of a number or of an array with no axes, or None for
    the first operand again.
    """
    if (form := method.forms.get(keys)) is None:
        kinds = [_kind_of(keys[0] if key is None else key) for key in keys]
        if (typing := method.typing(*kinds)) is None:
            return None
        if len(method.forms) >= KEPT:
            method.forms.clear()
        form = method.forms[keys] = Form(method, typing, keys)
    return form
