"""Dot products of bytes. Each int32 lane gains the four products of its unsigned and its signed bytes.

Every way here gives the same sums, which wrap as int32 does. Which is taken depends on the processor.
"""

from typing import Protocol

from .simd import Vec, call, constant, in_turn, llvm_type

_INT16_MAX = 2**15 - 1
_ANY_PAIR = 2 * 255 * 128
_X86_NAMES = {  # of each instruction's intrinsic, by the bytes in a vector
    "pmaddubsw": {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"},
    "pmaddwd": {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"},
    "vpdpbusd": {width: f"avx512.vpdpbusd.{8 * width}" for width in (16, 32, 64)},
}


class Unit(Protocol):
    """What is needed here of a `Target`."""

    @property
    def name(self) -> str: ...

    @property
    def byte_dots(self) -> str: ...


def _x86(name: str, dtype: str, *operands: Vec) -> Vec:
    lead = operands[0].view(dtype)
    intrinsic = f"llvm.x86.{_X86_NAMES[name][lead.lanes * lead.dtype.itemsize]}"
    return lead.like(call(intrinsic, llvm_type(lead.dtype, lead.lanes), *[x.value for x in operands]))


def _sdot(total: Vec, a: Vec, b: Vec) -> Vec:
    operands = total.value, a.view("int8").value, b.view("int8").value
    return total.like(call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.value.type, *operands))


class ByteDots:
    """A register of sums while a kernel is traced. Operands are registers of any integer dtype.

    `largest_pair` bounds `|u[0] * s[0] + u[1] * s[1]|` for the bytes of any 16-bit lane. Without VNNI, x86
    adds such pairs in 16 bits and saturates, so the quick way needs a bound, and is quicker for a lower one:
    as many adds as surely fit share one 16-bit sum. It is enough that each pair and each such sum does fit.
    """

    def __init__(self, unit: Unit, start: Vec, largest_pair: int = _ANY_PAIR) -> None:
        self._instruction, self._total = unit.byte_dots, start
        self._is_x86 = unit.name != "neon"
        self._room = _INT16_MAX // largest_pair if self._instruction == "pmaddubsw" else 0
        self._pairs: list[Vec] = []  # running sums in 16 bits, of which the last is not in the total yet

    def add(self, unsigned: Vec, signed: Vec) -> None:
        """Add the products of two registers of bytes."""
        u, s = unsigned.view("uint8"), signed.view("int8")
        if self._instruction == "vpdpbusd":  # older LLVMs want int32 operands, and newer ones convert them
            self._total = _x86("vpdpbusd", "int32", self._total, u.view("int32"), s.view("int32"))
        elif self._room:
            pairs = _x86("pmaddubsw", "int16", u, s)
            self._pairs.append(self._pairs[-1] + pairs if self._pairs else pairs)
            if len(self._pairs) == self._room:
                self.total()
        elif self._instruction == "sdot":  # it takes signed bytes only, and u is (u ^ 128) + 128
            offset = _sdot(constant(0, "int32", 4), constant(-128, "int8", 16), s)
            self._total = _sdot(self._total - offset, u ^ 128, s)
        else:
            u, s = u.view("uint16"), s.view("int16")
            self._add_words((u & 255).view("int16"), s << 8 >> 8)
            self._add_words((u >> 8).view("int16"), s >> 8)

    def _add_words(self, a: Vec, b: Vec) -> None:
        if self._is_x86:
            self._total += _x86("pmaddwd", "int32", a, b)
        else:
            products = a.astype("int32") * b.astype("int32")
            self._total += products[::2] + products[1::2]

    def settle(self) -> None:
        """Have the adds so far happen before those that follow, in this register or another."""
        if self._pairs:
            self._pairs[-1] = in_turn(self._pairs[-1])
        else:
            self._total = in_turn(self._total)

    def total(self) -> Vec:
        """Return the sums so far."""
        if self._pairs:
            pairs, self._pairs = self._pairs[-1], []
            self._add_words(pairs, constant(1, "int16", pairs.lanes))
        return self._total
