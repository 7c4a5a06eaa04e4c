"""The bridge between numba's loops and traced code, and the few primitives that every kernel needs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model
from numba.np.numpy_support import as_dtype, from_dtype

from ..jit.pipeline import translate
from .memory import Memory
from .simd import Vec, builders, llvm_type

_I64 = ir.IntType(64)
_KERNEL = ir.FunctionType(_I64, [_I64] * 3).as_pointer()


class _VectorType(types.Type):
    def __init__(self, element: np.dtype, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(name=f"{element}x{lanes}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, llvm_type(kind.element, kind.lanes))


def _wrap(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return tuple(_wrap(item, builders[-1].extract_value(value, i)) for i, item in enumerate(kind))
    if isinstance(kind, types.CPointer):
        return Memory(value, as_dtype(kind.dtype))
    if isinstance(kind, _VectorType):
        return Vec(value, kind.element, kind.lanes)
    return Vec(value, as_dtype(kind))


def _type_of(result: Any) -> Any:
    if result is None:
        return types.none
    if isinstance(result, tuple | list):
        return types.BaseTuple.from_types([_type_of(item) for item in result])
    if isinstance(result, Memory):
        return types.CPointer(from_dtype(result.dtype))
    return _VectorType(result.dtype, result.lanes) if result.lanes else from_dtype(result.dtype)


def _unwrap(context: Any, result: Any) -> Any:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, tuple | list):
        return context.make_tuple(builders[-1], _type_of(result), [_unwrap(context, item) for item in result])
    return result.value


def _blank(kind: Any) -> Any:
    """Return a stand-in of a numba type, for the trial run that finds a traced function's result type."""
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_blank, kind))
    if isinstance(kind, types.CPointer):
        return Memory(_blank(types.int64), as_dtype(kind.dtype))
    vector = isinstance(kind, _VectorType)
    dtype, lanes = (kind.element, kind.lanes) if vector else (as_dtype(kind), 0)
    return Vec(llvm_type(dtype, lanes)(ir.Undefined), dtype, lanes)


def traced(function: Callable[..., Any]) -> Any:
    """Make a function of Vecs, Memorys and tuples of them callable, inline, from numba code."""

    @functools.cache
    def result_type(kinds: tuple[Any, ...]) -> Any:
        trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "trial")
        builders.append(ir.IRBuilder(trial.append_basic_block()))
        try:
            return _type_of(function(*map(_blank, kinds)))
        finally:
            builders.pop()

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builders.append(builder)
        try:
            return _unwrap(context, function(*map(_wrap, signature.args, values)))
        finally:
            builders.pop()

    return _callable(function, result_type, emit)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function with loops or branches for use inside kernels."""
    translated = functools.cache(functools.partial(translate, function))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        callee = translated(signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, values)

    return _callable(function, lambda kinds: translated(kinds).signature.return_type, emit)


def _callable(function: Callable[..., Any], result_type: Callable[..., Any], emit: Any) -> Any:
    """Return what numba code calls in the place of `function`."""

    def declare(typing_context: Any, *given: Any) -> Any:
        kinds = tuple(map(types.unliteral, given))
        return result_type(kinds)(*kinds), emit

    names = ["typing_context", *inspect.signature(function).parameters]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    declare.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    declare.__name__ = function.__name__
    return intrinsic(declare)


@functools.cache
def unpacker(count: int) -> Any:
    """Return a function that gives the first `count` words at a pointer as a tuple."""
    return traced(lambda words: tuple(words[i] for i in range(count)))


@functools.cache
def pointer_to(dtype: Any) -> Any:
    """Return a function that makes an address into a pointer, for indexing in numba code."""
    return traced(lambda address: Memory(address, dtype))


words = pointer_to("int64")


@traced
def as_float(word: Vec) -> Vec:
    """Return the float64 that a step's arguments hold in this word."""
    return word.view("float64")


@traced
def invoke(kernel: Vec, args: Vec, tile: Vec, scratch: Vec) -> Vec:
    """Call the kernel at an address, with the address of its arguments. Return its status."""
    function = builders[-1].inttoptr(kernel.value, _KERNEL)
    return Vec(builders[-1].call(function, [args.value, tile.value, scratch.value]), "int64")


@traced
def invoke_with(kernel: Vec, args: Any) -> None:
    """Call a kernel that needs no tile and no scratch. `args` holds its words, or tuples of them."""
    flat = [word for item in args for word in (item if isinstance(item, tuple) else (item,))]
    table = Memory.on_stack("int64", len(flat))
    for index, word in enumerate(flat):
        table[index] = word
    function = builders[-1].inttoptr(kernel.value, _KERNEL)
    builders[-1].call(function, [builders[-1].ptrtoint(table.value, _I64), _I64(0), _I64(0)])
