"""CUDA kernels from the traced code that the CPU's kernels are made of.

A `Writer` stands where the CPU has LLVM's builder, and turns each instruction into a line of Python for
numba-cuda. So formulas, reducers and the generator exist once. Integers are held unsigned, as LLVM's have no
sign, and every result is cast, so that the compiler and the simulator agree. `out[i] = x[i] * 2` becomes:

    v4 = p0[i32(v3)]
    v5 = fmul_rn(v4, c0)
    p1[i32(v3)] = v5
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ..dsl.simd import Vec, constant, emitting, llvm_type, where
from ..jit.exclusive import once

_CASTS: dict[str, Any] = {
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}").type for kind in "iu" for size in (1, 2, 4, 8)},
    **{"f32": np.float32, "f64": np.float64},
}
_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "udiv": "//", "urem": "%", "shl": "<<", "lshr": ">>"},
    **{"and_": "&", "or_": "|", "xor": "^", "fadd": "+", "fsub": "-", "fdiv": "/"},
}
_BITCASTS = {
    "f32": "float_as_int",
    "u32": "int_as_float",
    "f64": "double_as_longlong",
    "u64": "longlong_as_double",
}


def stored_as(dtype: np.dtype) -> str:
    """Return the dtype in which kernels read and write elements of `dtype`."""
    return dtype.name if dtype.kind == "f" and dtype.itemsize > 2 else f"uint{8 * dtype.itemsize}"


def _held_as(type: ir.Type) -> str:
    """Return the cast to the type that holds values of an LLVM type. A float16 is held as its bits."""
    return {"float": "f32", "double": "f64", "half": "u16"}.get(str(type)) or f"u{type.width}"


@dataclass(frozen=True, eq=False)
class KernelSource:
    """A kernel's text. No name from a graph or a file ever enters it."""

    text: str
    parameters: Sequence[str]  # a pointer's element type, or "" for an int64
    constants: Mapping[str, Any]
    calls: frozenset[str]

    def define(self, functions: Mapping[str, Any], cuda: ModuleType) -> Callable[..., None]:
        """Return the kernel as a Python function, given those that it calls."""
        namespace = {"__name__": __name__, "cuda": cuda, **_CASTS, **self.constants, **functions}
        exec(compile(self.text, "<cuda kernel>", "exec"), namespace)
        return namespace["kernel"]


@dataclass(frozen=True)
class _Name:
    """A variable of the kernel, where the CPU has an LLVM value."""

    text: str
    type: ir.Type


Operand: TypeAlias = _Name | ir.Constant  # of an instruction


class Array:
    """Elements behind a pointer or in shared memory, indexed by traced integers."""

    def __init__(self, writer: "Writer", name: str, dtype: np.dtype) -> None:
        self._writer, self._name, self.dtype = writer, name, dtype
        self._stored = np.dtype("uint8") if dtype.kind == "b" else dtype

    def _element(self, index: Vec) -> str:
        return f"{self._name}[i{8 * index.dtype.itemsize}({self._writer.text(index.value)})]"

    def __getitem__(self, index: Vec) -> Vec:
        return self._writer.vec(self._element(index), self._stored).astype(self.dtype)

    def __setitem__(self, index: Vec, value: Vec) -> None:
        stored = value.astype(self.dtype).astype(self._stored)
        self._writer.line(f"{self._element(index)} = {self._writer.text(stored.value)}")


class Writer:
    """Collects one kernel. Parameters come in the order in which they are asked for."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self._parameters: list[str] = []
        self._constants: dict[tuple[str, bytes], tuple[str, Any]] = {}
        self._calls: set[str] = set()
        self._numbers = itertools.count()
        self.module = ir.Module()  # where traced code declares what it calls
        self.block = None

    def source(self, name: str) -> KernelSource:
        """Return what has been written."""
        head = f"def {name}({', '.join(f'p{i}' for i in range(len(self._parameters)))}):"
        text = "\n".join([head, *self._lines, f"kernel = {name}\n"])
        return KernelSource(text, self._parameters, dict(self._constants.values()), frozenset(self._calls))

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def text(self, value: Operand) -> str:
        """Return the name of a variable or a constant."""
        if isinstance(value, _Name):
            return value.text
        if str(value.type) == "i1":
            return str(bool(value.constant))
        cast = _CASTS[_held_as(value.type)]
        if isinstance(value.type, ir.IntType):
            number = cast(value.constant % 2**value.type.width)
        else:
            number = np.float16(value.constant).view(cast) if cast is np.uint16 else cast(value.constant)
        key = cast.__name__, number.tobytes()
        return self._constants.setdefault(key, (f"c{len(self._constants)}", number))[0]

    def _let(self, type: ir.Type, template: str, *operands: Operand) -> _Name:
        name = _Name(f"v{next(self._numbers)}", type)
        self.line(f"{name.text} = {template.format(*map(self.text, operands))}")
        return name

    def vec(self, expression: str, dtype: DTypeLike) -> Vec:
        """Return the value of a Python expression, which has the type that holds `dtype`."""
        return Vec(self._let(llvm_type(np.dtype(dtype)), expression), dtype)

    # What kernels are written with

    def pointer(self, dtype: DTypeLike) -> Array:
        """Add a pointer parameter."""
        self._parameters.append(stored_as(np.dtype(dtype)))
        return Array(self, f"p{len(self._parameters) - 1}", np.dtype(dtype))

    def word(self, dtype: DTypeLike = "uint32") -> Vec:
        """Add an int64 parameter, whose low bits are a `dtype`."""
        self._parameters.append("")
        dtype, bits = np.dtype(dtype), self.vec(f"u64(p{len(self._parameters) - 1})", "uint64")
        return bits.astype(f"u{dtype.itemsize}").view(dtype) if dtype.kind == "f" else bits.astype(dtype)

    def place(self, name: str) -> Vec:
        """Return "threadIdx", "blockIdx" or "blockDim" as a uint32."""
        return self.vec(f"u32(cuda.{name}.x)", "uint32")

    def shared(self, size: int, dtype: DTypeLike) -> Array:
        """Return an array that the threads of a block share."""
        name, cast = f"s{next(self._numbers)}", _held_as(llvm_type(np.dtype(stored_as(np.dtype(dtype)))))
        self.line(f"{name} = cuda.shared.array({size}, {cast})")
        return Array(self, name, np.dtype(dtype))

    def barrier(self) -> None:
        """Wait for all the threads of the block, each of which must get here."""
        self.line("cuda.syncthreads()")

    def variable(self, start: Vec | int, dtype: DTypeLike | None = None) -> Vec:
        """Return a value that `assign` may change."""
        start = start if isinstance(start, Vec) else constant(start, dtype)
        return start.like(self._let(start.value.type, "{}", start.value))

    def assign(self, variables: Sequence[Vec], values: Sequence[Vec | int]) -> None:
        """Set each variable to its value, all at once."""
        pairs = zip(variables, values, strict=True)
        held = [
            self.variable(new.astype(old.dtype) if isinstance(new, Vec) else new, old.dtype)
            for old, new in pairs
        ]
        for old, new in zip(variables, held, strict=True):
            self.line(f"{old.value.text} = {new.value.text}")

    @contextmanager
    def _nested(self, head: str) -> Iterator[None]:
        self.line(head)
        self._depth += 1
        yield
        self._depth -= 1

    def when(self, condition: Vec) -> AbstractContextManager[None]:
        """Open a block that runs if `condition` holds. Only variables carry values out of it."""
        return self._nested(f"if {self.text(condition.value)}:")

    @contextmanager
    def loop(self, condition: Callable[[], Vec]) -> Iterator[None]:
        """Open a block that repeats while `condition` holds."""
        with self._nested("while True:"):
            with self.when(~condition()):
                self.line("break")
            yield

    @contextmanager
    def count(self, start: Vec, stop: Vec | int, step: Vec | int = 1) -> Iterator[Vec]:
        """Open a block that repeats over a range."""
        index = self.variable(start)
        with self.loop(lambda: index < stop):
            yield index
            self.assign([index], [index + step])

    # The part of LLVM's builder that scalar traced code uses

    def __getattr__(self, name: str) -> Callable[[Operand, Operand], _Name]:
        if name not in _OPERATORS:
            raise AttributeError(f"CUDA kernels have no instruction {name}")

        def operate(a: Operand, b: Operand) -> _Name:
            plain = not isinstance(a.type, ir.IntType) or a.type.width == 1
            cast = "" if plain else _held_as(a.type)
            return self._let(a.type, f"{cast}({{}} {_OPERATORS[name]} {{}})", a, b)

        return operate

    def _function(self, type: ir.Type, name: str, *operands: Operand) -> _Name:
        self._calls.add(name)
        return self._let(type, f"{name}({', '.join(['{}'] * len(operands))})", *operands)

    def fmul(self, a: Operand, b: Operand) -> _Name:
        # NVVM would fuse a plain product with a later sum, which would break compensated arithmetic.
        return self._function(a.type, "fmul_rn" if str(a.type) == "float" else "dmul_rn", a, b)

    def fneg(self, a: Operand) -> _Name:
        return self._let(a.type, "-{}", a)

    def call(self, function: ir.Function, operands: Sequence[Operand]) -> _Name:
        name = function.name
        if name.startswith("llvm."):
            _, name, suffix = name.split(".")
            name = {"fmuladd": "fma"}.get(name, name) + "f" * (suffix == "f32")
        return self._function(function.ftype.return_type, name, *operands)

    def ashr(self, a: Operand, b: Operand) -> _Name:
        bits = a.type.width
        return self._let(a.type, f"u{bits}(i{bits}({{}}) >> i{bits}({{}}))", a, b)

    def sdiv(self, a: Operand, b: Operand) -> _Name:
        x, y = (Vec(value, f"i{a.type.width // 8}") for value in (a, b))
        quotient = x.like(self.udiv(abs(x).value, abs(y).value))  # Python's own division would round down
        return where((x < 0) ^ (y < 0), -quotient, quotient).value

    def srem(self, a: Operand, b: Operand) -> _Name:
        return self.sub(a, self.mul(self.sdiv(a, b), b))

    def icmp_unsigned(self, symbol: str, a: Operand, b: Operand) -> _Name:
        return self._let(ir.IntType(1), f"{{}} {symbol} {{}}", a, b)

    fcmp_ordered = fcmp_unordered = icmp_unsigned  # as in Python, only != holds for a NaN

    def icmp_signed(self, symbol: str, a: Operand, b: Operand) -> _Name:
        return self._let(ir.IntType(1), f"i{a.type.width}({{}}) {symbol} i{a.type.width}({{}})", a, b)

    def select(self, condition: Operand, yes: Operand, no: Operand) -> _Name:
        if str(yes.type) in ("i1", "i8"):  # which selp does not take
            return self._let(yes.type, "{} if {} else {}", yes, condition, no)
        return self._let(yes.type, "cuda.selp({}, {}, {})", condition, yes, no)

    def zext(self, a: Operand, type: ir.Type) -> _Name:
        return self._let(type, f"{_held_as(type)}({{}})", a)

    trunc = uitofp = zext

    def sext(self, a: Operand, type: ir.Type) -> _Name:
        return self._let(type, f"{_held_as(type)}(i{a.type.width}({{}}))", a)

    sitofp = sext

    def fptosi(self, a: Operand, type: ir.Type) -> _Name:
        return self._let(type, f"u{type.width}(i{type.width}({{}}))", a)

    def fpext(self, a: Operand, type: ir.Type) -> _Name:
        return self._function(type, "from_half", a) if str(a.type) == "half" else self.zext(a, type)

    def fptrunc(self, a: Operand, type: ir.Type) -> _Name:
        return self._function(type, "to_half", a) if str(type) == "half" else self.zext(a, type)

    def bitcast(self, a: Operand, type: ir.Type) -> _Name:
        source, goal = _held_as(a.type), _held_as(type)
        if source == goal:
            return self._let(type, "{}", a)
        if source[0] == "f":
            return self.zext(self._function(type, _BITCASTS[source], a), type)
        return self._function(type, _BITCASTS[source], self._let(a.type, f"i{source[1:]}({{}})", a))

    @contextmanager
    def if_then(self, condition: Operand) -> Iterator[None]:
        """Compute a reducer's branch regardless, since it has no effects. `phi` then chooses."""
        yield
        self._condition = condition

    def phi(self, type: ir.Type) -> "_Phi":
        return _Phi(f"v{next(self._numbers)}", type, self, self._condition, [])


@dataclass(frozen=True)
class _Phi(_Name):
    """What `if_then` left: first the value from before it comes in, then the one from inside."""

    writer: Writer
    condition: Operand
    values: list[Operand]

    def add_incoming(self, value: Operand, block: object) -> None:
        self.values.append(value)
        if len(self.values) == 2:
            self.writer.line(f"{self.text} = {self.writer.select(self.condition, *self.values[::-1]).text}")


def kernel(write: Callable[..., None]) -> Callable[..., KernelSource]:
    """Make `write(writer, *options)` into a function of the options that returns the kernel's source."""

    @once
    def source(*options: object) -> KernelSource:
        with emitting(Writer()) as writer:
            write(writer, *options)
        return writer.source(write.__name__.lstrip("_"))

    return source
