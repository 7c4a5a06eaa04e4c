"""Calls of the C maths library, and leaving a vector's rare lanes to slower code."""

from collections.abc import Callable

import numpy as np

from .memory import Memory, repeat
from .simd import Vec, branch, call, llvm_type, unify, where


def libm(name: str, *operands: Vec | float) -> Vec:
    """Apply the C library's function `name` to each lane."""
    values = unify(*operands)
    lead = values[0]
    symbol = name + ("f" if lead.dtype == np.float32 else "")
    if not lead.lanes:
        return lead.like(call(symbol, llvm_type(lead.dtype), *[value.value for value in values]))
    buffers = [Memory.on_stack(lead.dtype, lead.lanes) for _ in values]
    for buffer, value in zip(buffers, values, strict=True):
        buffer.store(0, value)
    repeat(lead.lanes, lambda i: buffers[0].store(i, libm(name, *[buffer[i] for buffer in buffers])))
    return buffers[0].load(0, lead.lanes)


def patched(usual: Vec, mask: Vec, rare: Callable[[], Vec]) -> Vec:
    """Return `where(mask, rare(), usual)`. A vector with no such lane does not run `rare`."""
    if not mask.lanes:
        return where(mask, rare(), usual)
    return branch(mask.bits() == 0, lambda: usual, lambda: where(mask, rare(), usual))
