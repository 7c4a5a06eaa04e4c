"""`rows` kernels for the steps of a formula with complex numbers. The arithmetic is NumPy's own loops."""

from collections.abc import Callable

import numpy as np

from ...arguments.elementwise import Rows
from ...dsl.trace import pointer_to
from ...jit.target import Target
from .objects import address, call_at, room

_words_room = room(3)  # a ufunc's operands and its result


def numpy_loop(unit: Target, items: tuple[int, ...]) -> Callable[..., int]:
    """Return the kernel that calls a ufunc's inner loop on each row. It gets that loop and its data."""

    def kernel(args: Rows, function: int, data: int) -> int:
        starts, steps, length = _words_room(), _words_room(), _words_room()
        for row in range(args.count):
            length[0] = args.length
            for i, item in enumerate(items):
                starts[i] = args.operands[i].address + row * args.operands[i].row_step
                steps[i] = args.operands[i].step * item
            call_at(function, address(starts), address(length), address(steps), data)
        return 0

    return kernel


def convert(unit: Target, source: str, goal: str) -> Callable[..., int]:
    """Return the kernel that makes complex numbers from others, or from float32 or float64."""
    parts = 2 if np.dtype(source).kind == "c" else 1
    given, made = pointer_to(np.finfo(source).dtype), pointer_to(np.finfo(goal).dtype)

    def kernel(args: Rows, tile: int, scratch: int) -> int:
        read, written = args.operands[0], args.operands[1]
        x_step, y_step = parts * read.step, 2 * written.step
        for row in range(args.count):
            x, y = given(read.address + row * read.row_step), made(written.address + row * written.row_step)
            for i in range(args.length):
                y[i * y_step] = x[i * x_step]
                y[i * y_step + 1] = x[i * x_step + 1] if parts == 2 else 0
        return 0

    return kernel


def choose(unit: Target, item: int) -> Callable[..., int]:
    """Return the kernel of `where`, for elements of one or two words."""
    flags, elements, width = pointer_to("uint8"), pointer_to("uint64"), item // 8

    def kernel(args: Rows, tile: int, scratch: int) -> int:
        test, yes, no, written = args.operands[0], args.operands[1], args.operands[2], args.operands[3]
        test_step, yes_step, no_step, step = test.step, yes.step * item, no.step * item, written.step * item
        for row in range(args.count):
            holds, y = flags(test.address + row * test.row_step), written.address + row * written.row_step
            a, b = yes.address + row * yes.row_step, no.address + row * no.row_step
            for i in range(args.length):
                first, second = a + i * yes_step, b + i * no_step
                chosen = elements(first if holds[i * test_step] else second)
                for word in range(width):
                    elements(y + i * step)[word] = chosen[word]
        return 0

    return kernel
