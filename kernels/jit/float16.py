"""The functions that LLVM calls to convert float16 on a processor with no instructions for it.

A C compiler's runtime library has them, but a Python process need not, so a kernel gets its own copies.
"""

from collections.abc import Callable, Iterable

import numpy as np
from llvmlite import ir

from ..dsl.simd import Vec, emitting, llvm_type, where


def _widen(half: Vec, goal: np.dtype) -> Vec:
    bits = half.view("uint16").astype("uint32")
    size = bits & 0x7FFF
    # Moved into place, the exponent lacks the difference between the biases, or twice that if it is all ones.
    normal = (size << 13) + (112 << 23)
    normal = where(size >= 0x7C00, normal + (112 << 23), normal)
    subnormal = (size.astype("float32") * 2.0**-24).view("uint32")
    return (where(size < 0x400, subnormal, normal) | ((bits ^ size) << 16)).view("float32").astype(goal)


def _narrow(x: Vec, goal: np.dtype) -> Vec:
    """Round to the nearest, and a tie to even. float64 holds every input, so this rounds once."""
    wide = x.astype("float64")
    size = abs(wide)
    bits = size.view("uint64")
    dropped = 42  # of float64's 52 bits of fraction
    rounded = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    normal = rounded - ((1023 - 15) << 10)
    subnormal = (size + 2.0**28).view("uint64") & 0x7FF  # the sum's last bit is worth 2**-24
    result = where(size < 2.0**-14, subnormal, where(size < 65520.0, normal, 0x7C00))
    result = where(size != size, ((bits >> dropped) & 0x3FF) | 0x7E00, result)
    return (result | ((wide.view("uint64") >> 48) & 0x8000)).astype("uint16").view(goal)


CONVERSIONS: dict[str, tuple[Callable[[Vec, np.dtype], Vec], str, str]] = {
    "__extendhfsf2": (_widen, "float16", "float32"),
    "__extendhfdf2": (_widen, "float16", "float64"),
    "__truncsfhf2": (_narrow, "float32", "float16"),
    "__truncdfhf2": (_narrow, "float64", "float16"),
}


def conversions_module(names: Iterable[str]) -> str:
    """Return the text of a module that defines these conversions."""
    module = ir.Module()
    for name in names:
        convert, source, goal = CONVERSIONS[name]
        kind = ir.FunctionType(llvm_type(np.dtype(goal)), [llvm_type(np.dtype(source))])
        function = ir.Function(module, kind, name)
        with emitting(ir.IRBuilder(function.append_basic_block())) as builder:
            builder.ret(convert(Vec(function.args[0], source), np.dtype(goal)).value)
    return str(module)
