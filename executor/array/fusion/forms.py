"""The structure of a formula, with no shapes and no values.

A form is found again by one look-up for each op, so a loop in Python meets the same forms in every round.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.graph import get
from treadle.kernels import Kernel
from treadle.kernels.arguments.eager import MOST_LEAVES, MOST_STEPS
from treadle.lowering.formula import Instruction, dtype_name, is_costly
from treadle.lowering.strips import Strips, complex_cost

from ..eager import KEPT
from .methods import Method, Typing, method_of
from .routines import Routine

_EXACT_INTEGERS = 2**53  # as a float64, which a Python int becomes
_DOUBLE = np.dtype("float64")


class Listing:
    """The instructions of some forms, none of them twice. Values are numbered: the inputs, then each result.

    Attributes:
        methods: That of each instruction.
    """

    def __init__(self, inputs: int) -> None:
        self.instructions: list[Instruction] = []
        self.methods: list[Method] = []
        self._inputs, self._numbers = inputs, dict[Instruction, int]()

    def add(self, form: "Form", leaves: Iterator[int]) -> int:
        """Return the value of a form, given those of its leaves."""
        numbers: list[int] = []
        for key in form.keys:
            if isinstance(key, Form):
                numbers.append(self.add(key, leaves))
            else:
                numbers.append(numbers[0] if key is None else next(leaves))
        if form.method.is_copy:
            return numbers[0]
        operands = tuple(zip(numbers, map(dtype_name, form.typing.operands), strict=True))
        if (instruction := (form.text, operands, dtype_name(form.dtype))) not in self._numbers:
            self._numbers[instruction] = self._append(instruction, form.method)
        return self._numbers[instruction]

    def copied(self, number: int, dtype: np.dtype) -> int:
        """Return a new value that equals another, since each output needs an instruction of its own."""
        return self._append(("a", ((number, dtype_name(dtype)),), dtype_name(dtype)), method_of(get("copy")))

    def _append(self, instruction: Instruction, method: Method) -> int:
        self.instructions.append(instruction)
        self.methods.append(method)
        return self._inputs + len(self.instructions) - 1


class Form(Routine):
    """An op on other forms and on leaves.

    Attributes:
        keys: As `form_of` takes them.
        text: The op's expression.
        fits: Whether it is within the limits of a formula.
    """

    __slots__ = ("fits", "keys", "method", "text", "typing")

    def __init__(self, method: Method, typing: Typing, keys: tuple[Any, ...]) -> None:
        self.method, self.typing, self.keys, self.dtype = method, typing, keys, typing.dtype
        is_plain_power = method.op.name == "power" and isinstance(keys[1], type)
        is_own_complex = any(dtype.kind == "c" for dtype in (typing.dtype, *typing.operands))
        self.text = "power(a, b, True)" if is_plain_power and not is_own_complex else typing.text
        inner = [key for key in keys if isinstance(key, Form)]
        self.steps = 1 + sum(form.steps for form in inner)
        self.is_copy = method.is_copy and isinstance(keys[0], np.dtype)
        self.is_costly = complex_cost(self.text) > 1 if is_own_complex else is_costly(self.text)
        self.is_costly |= any(form.is_costly for form in inner)
        self.names = dict.fromkeys([*(x for form in inner for x in form.names), method.op.name])
        self.leaves = []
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
        listing = Listing(count := len(self.leaves))
        if (number := listing.add(self, iter(range(count)))) < count:
            listing.copied(number, self.dtype)
        super().__init__(listing.instructions)

    @property
    def _result(self) -> int:
        return len(self.leaves) + len(self.instructions) - 1

    def _op_by_op(self) -> Strips:
        return Strips(self.inputs, self.instructions, [self._result])

    def _fused(self) -> Kernel:
        if self.is_copy:
            return Kernel("elementwise", "move", f"uint{8 * self.dtype.itemsize}")
        outputs = ((self._result, dtype_name(self.dtype)),)
        return Kernel("elementwise", "rows", self.inputs, self.instructions, outputs)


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
