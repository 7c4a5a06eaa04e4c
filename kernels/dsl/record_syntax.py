"""Teaching numba the syntax of argument blocks: `args.name`, `items[i]`, `len(items)` and `Declared(...)`.

Each is the operation of that name in `record.py`, traced.
"""

import functools
import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_builtin, lower_getattr_generic, lower_setattr_generic
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import typeof_impl

from ..arguments.declaration import Declaration
from .memory import Memory
from .record import Record, build, private_copy
from .trace import ArrayType, RecordType, as_intrinsic, emit_traced, traced_type


@functools.cache
def _field_type(block: RecordType, name: str) -> types.Type:
    return traced_type(operator.attrgetter(name), (block,))


@infer_getattr
class _Fields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, block: RecordType, name: str) -> types.Type | None:
        return _field_type(block, name) if name in block.declaration._fields else None


@lower_getattr_generic(RecordType)
def _get(context: object, builder: ir.IRBuilder, block: RecordType, value: ir.Value, name: str) -> ir.Value:
    return emit_traced(operator.attrgetter(name), builder, (block,), (value,))


@lower_setattr_generic(RecordType)
def _set(
    context: object, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value], name: str
) -> None:
    emit_traced(lambda record, value: setattr(record, name, value), builder, signature.args, values)


def _array_operation(symbol: Callable[..., object], function: Callable[..., object]) -> None:
    @infer_global(symbol)
    class Template(AbstractTemplate):
        def generic(self, given: tuple[types.Type, ...], _: object) -> object:
            kinds = tuple(map(types.unliteral, given))
            return traced_type(function, kinds)(*kinds) if isinstance(kinds[0], ArrayType) else None

    for more in range(3):
        lower_builtin(symbol, ArrayType, *[types.Any] * more)(
            lambda _, builder, signature, values: emit_traced(function, builder, signature.args, values)
        )


_array_operation(operator.getitem, operator.getitem)
_array_operation(operator.setitem, operator.setitem)
_array_operation(len, operator.attrgetter("length"))


@functools.cache
def _constructor(declaration: Declaration) -> object:
    names = list(declaration._fields)

    def construct(*values: object) -> Record:
        return build(declaration, **dict(zip(names, values, strict=True)))

    def declare(typing_context: object, /, *unnamed: types.Type, **given: types.Type) -> object:
        if unnamed:
            raise TypeError(f"the fields of {declaration.__name__} are given by name")
        declaration.check_names(given)
        signature = RecordType(declaration)(*(types.unliteral(given[name]) for name in names))
        return signature, lambda _, builder, __, values: emit_traced(
            construct, builder, signature.args, values
        )

    return as_intrinsic(declare, declaration.__name__, names)


@typeof_impl.register(Declaration)
def _type_of_declaration(declaration: Declaration, _: object) -> types.Type:
    constructor = _constructor(declaration)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(constructor)


def entry(declaration: Declaration) -> tuple[types.Type, Callable[[ir.IRBuilder, ir.Value], ir.Value]]:
    """Return the type of a kernel's first parameter, and what makes it from the pointer that C passes."""

    def load(words: Memory) -> Record:
        return private_copy(Record(declaration, words))

    pointer = types.CPointer(types.int64)
    return RecordType(declaration), lambda builder, words: emit_traced(load, builder, (pointer,), (words,))
