"""The bridge between numba's loops and traced code, and the few primitives that every kernel needs."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.extending import intrinsic, models, register_model
from numba.np.numpy_support import as_dtype, from_dtype
from numpy.typing import DTypeLike

from ..arguments.declaration import Declaration
from .memory import Memory
from .pipeline import translate
from .record import Array, Record, address_of
from .simd import Vec, builders, emitting, llvm_type

_MACHINE = cpu_target.target_context
_I64 = ir.IntType(64)
_KERNEL = ir.FunctionType(_I64, [_I64] * 3).as_pointer()

Traced = Vec | Memory | Record | Array | Sequence["Traced"] | None  # what crosses to and from numba code
Tracer = Callable[..., Any]  # a function of traced values


class VectorType(types.Type):
    """numba's type of a Vec that is no scalar."""

    def __init__(self, element: np.dtype, lanes: int) -> None:
        self.element, self.lanes, self.llvm = element, lanes, llvm_type(element, lanes)
        super().__init__(name=f"{element}x{lanes}")


class RecordType(types.Type):
    """numba's type of a Record: the pointers to its words and to their origin."""

    llvm = ir.LiteralStructType([_I64.as_pointer()] * 2)

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        super().__init__(name=f"{declaration.__module__}.{declaration.__qualname__}")


class ArrayType(types.Type):
    """numba's type of an Array: the pointer to its words, and its length if it has one."""

    def __init__(self, item: type, counted: bool) -> None:
        self.item, self.counted = item, counted
        self.llvm = ir.LiteralStructType([_I64.as_pointer(), *[_I64] * counted])
        super().__init__(name=f"{'Items' if counted else 'Rest'}[{item.__module__}.{item.__qualname__}]")


@register_model(VectorType)
@register_model(RecordType)
@register_model(ArrayType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: object, kind: VectorType | RecordType | ArrayType) -> None:
        super().__init__(manager, kind, kind.llvm)


def _wrap(kind: types.Type, value: ir.Value) -> Traced:
    def part(index: int) -> ir.Value:
        return builders[-1].extract_value(value, index)

    if isinstance(kind, types.BaseTuple):
        return tuple(_wrap(item, part(i)) for i, item in enumerate(kind))
    if isinstance(kind, types.CPointer):
        return Memory(value, as_dtype(kind.dtype))
    if isinstance(kind, VectorType):
        return Vec(value, kind.element, kind.lanes)
    if isinstance(kind, RecordType):
        return Record(kind.declaration, Memory(part(0), "int64"), Memory(part(1), "int64"))
    if isinstance(kind, ArrayType):
        return Array(kind.item, Memory(part(0), "int64"), Vec(part(1), "int64") if kind.counted else None)
    return Vec(value, as_dtype(kind))


def _type_of(result: Traced) -> types.Type:
    if result is None:
        return types.none
    if isinstance(result, Memory):
        return types.CPointer(from_dtype(result.dtype))
    if isinstance(result, Vec):
        return VectorType(result.dtype, result.lanes) if result.lanes else from_dtype(result.dtype)
    if isinstance(result, Record):
        return RecordType(result._declaration)
    if isinstance(result, Array):
        return ArrayType(result.kind, result.length is not None)
    return types.BaseTuple.from_types([_type_of(item) for item in result])


def _unwrap(result: Traced) -> ir.Value:
    if result is None:
        return _MACHINE.get_dummy_value()
    if isinstance(result, Vec | Memory):
        return result.value
    if isinstance(result, Record | Array):
        parts = (
            (result._words, result._origin) if isinstance(result, Record) else (result.words, result.length)
        )
        return cgutils.pack_struct(builders[-1], [part.value for part in parts if part is not None])
    return _MACHINE.make_tuple(builders[-1], _type_of(result), [_unwrap(item) for item in result])


def traced_type(function: Tracer, kinds: Sequence[types.Type]) -> types.Type:
    """Return the type of a traced function's result, from a trial run whose instructions are dropped."""
    trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "trial")
    with emitting(ir.IRBuilder(trial.append_basic_block())):
        return _type_of(function(*(_wrap(k, _MACHINE.get_value_type(k)(ir.Undefined)) for k in kinds)))


def emit_traced(
    function: Tracer, builder: ir.IRBuilder, kinds: Sequence[types.Type], values: Sequence[ir.Value]
) -> ir.Value:
    """Emit a traced function's instructions, for numba's values of the given types."""
    with emitting(builder):
        return _unwrap(function(*map(_wrap, kinds, values)))


def traced(function: Tracer) -> Callable[..., Any]:
    """Make a function of Vecs, Memorys, Records and tuples of them callable, inline, from numba code."""
    return _callable(
        function,
        functools.cache(functools.partial(traced_type, function)),
        lambda _, builder, signature, values: emit_traced(function, builder, signature.args, values),
    )


def traced_kernel(declaration: Declaration, body: Callable[[Record, Vec, Vec], None]) -> Callable[..., int]:
    """Return a kernel that cannot fail and has no numba code of its own: `body(args, tile, scratch)`."""
    work = traced(body)

    def kernel(args: object, tile: int, scratch: int) -> int:
        work(args, tile, scratch)
        return 0

    kernel.__annotations__["args"] = declaration
    return kernel


def helper(function: Callable[..., Any], inlines: bool = True) -> Callable[..., Any]:
    """Compile a function with loops or branches for use inside kernels."""
    translated = functools.cache(functools.partial(translate, function, inlines=inlines))

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        callee = translated(signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, values)

    return _callable(function, lambda kinds: translated(kinds).signature.return_type, emit)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `helper`, for a long function with several callers. A copy in each would take long to compile."""
    return helper(function, inlines=False)


def _callable(
    function: Callable[..., Any], result_type: Callable[..., Any], emit: Callable[..., ir.Value]
) -> Any:
    """Return what numba code calls in the place of `function`."""

    def declare(typing_context: object, *given: types.Type) -> object:
        kinds = tuple(map(types.unliteral, given))
        return result_type(kinds)(*kinds), emit

    return as_intrinsic(declare, function.__name__, inspect.signature(function).parameters)


def as_intrinsic(declare: Callable[..., object], name: str, parameters: Iterable[str]) -> object:
    """Return numba's `intrinsic` of a typing function, under another name and with these parameters."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(each, kind) for each in ("typing_context", *parameters)])
    vars(declare)["__signature__"], declare.__name__ = signature, name
    return intrinsic(declare)


@functools.cache
def pointer_to(kind: DTypeLike | Declaration) -> Callable[..., Any]:
    """Return a function that makes an address into a pointer to a dtype, or into a block of arguments.

    numba's scalar code cannot index a pointer to float16 or bool: load those in a `traced` function.
    """
    block: Any = kind if isinstance(kind, Declaration) else None
    return traced(lambda address: Record(block, address) if block else Memory(address, kind))


def items_setter(name: str) -> Callable[..., None]:
    """Return `set(block, address, count)`, which gives this `Items` field the items at an address."""
    return traced(lambda block, address, count: setattr(block, name, (address, count)))


words = pointer_to("int64")  # `words(address)[i]` is the int64 at that position


def call_kernel(kernel: Vec, args: Record | Vec, tile: Vec, scratch: Vec) -> Vec:
    """Call the kernel at an address, with a block of arguments or its address. Return its status."""
    function = builders[-1].inttoptr(kernel.value, _KERNEL)
    block = address_of(args) if isinstance(args, Record) else args
    return Vec(builders[-1].call(function, [block.value, tile.value, scratch.value]), "int64")


invoke = traced(call_kernel)
