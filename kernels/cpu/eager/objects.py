"""Python's and NumPy's objects as kernels see them: by address, with their C layouts and functions.

Reading an array or a tuple needs no GIL while somebody holds a reference. Every C function needs it.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from ...dsl.memory import Memory
from ...dsl.record import address_of
from ...dsl.simd import Vec, builders, call
from ...dsl.trace import helper, subroutine, traced, words

HEADER = object.__basicsize__  # ends with the type
_TUPLE_ITEMS = tuple.__basicsize__
C_ORDER, FORTRAN_ORDER, OWNS_DATA, ALIGNED, WRITABLE = 0x1, 0x2, 0x4, 0x100, 0x400  # an array's flags
FLOAT64, COMPLEX = 12, ord("c")  # a dtype's number, and a kind

WORD = ir.IntType(64)
_INT, _VOID = ir.IntType(32), ir.VoidType()


def _field(offset: int, dtype: str = "int64") -> Callable[[int], int]:
    return traced(lambda thing: Memory(thing + offset, dtype)[0].astype("int64"))


type_of = _field(HEADER - 8)
length = _field(HEADER)  # of a tuple or a list
referent = _field(HEADER)  # of a weak reference: None once that has gone
data, rank, flags = _field(HEADER), _field(HEADER + 8, "int32"), _field(HEADER + 48, "int32")
dtype_of = _field(HEADER + 40)
scalar_type, kind_of = _field(HEADER), _field(HEADER + 8, "uint8")  # these four are of a dtype
type_number, item_size = _field(HEADER + 12, "int32"), _field(HEADER + 24)
float_value = traced(lambda thing: Memory(thing + HEADER, "float64")[0])
references = _field(0, "uint32")  # the low half, where every version keeps the count


def _words_behind(offset: int) -> Callable[[int], list[int]]:
    return traced(lambda thing: Memory(Memory(thing + offset, "int64")[0], "int64"))


sizes, strides = _words_behind(HEADER + 16), _words_behind(HEADER + 24)
list_items = _words_behind(HEADER + 8)
items = traced(lambda thing: Memory(thing + _TUPLE_ITEMS, "int64"))  # of a tuple
slot = traced(lambda thing, offset: Memory(thing + offset, "int64")[0])
address, address_of_block = traced(lambda memory: memory.address), traced(address_of)


def room(count: int) -> Callable[[], list[int]]:
    """Return a function that gives so many words on the stack, which are not zeroed."""
    return traced(lambda: Memory((Memory.stack_bytes(8 * count + 7) + 7) & -8, "int64"))


def _function(name: str, count: int, result: ir.Type = WORD) -> Callable[..., int]:
    def emit(*operands: Vec) -> Vec | None:
        value = call(
            name, result, *(x.astype("float64" if x.dtype.kind == "f" else "int64").value for x in operands)
        )
        return None if result is _VOID else Vec(value, "int32" if result is _INT else "int64").astype("int64")

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(emit)["__signature__"] = inspect.Signature([inspect.Parameter(x, kind) for x in "abcd"[:count]])
    return traced(emit)


def _global(name: str) -> Callable[[], int]:
    def emit() -> Vec:
        builder = builders[-1]
        found = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, WORD, name)
        return Vec(builder.ptrtoint(found, WORD), "int64")

    return traced(emit)


none, true, false = _global("_Py_NoneStruct"), _global("_Py_TrueStruct"), _global("_Py_FalseStruct")
ellipsis, not_implemented = _global("_Py_EllipsisObject"), _global("_Py_NotImplementedStruct")
int_type, tuple_type, slice_type = _global("PyLong_Type"), _global("PyTuple_Type"), _global("PySlice_Type")
list_type, str_type, type_type = _global("PyList_Type"), _global("PyUnicode_Type"), _global("PyType_Type")
float_type = _global("PyFloat_Type")

incref, decref = _function("Py_IncRef", 1, _VOID), _function("Py_DecRef", 1, _VOID)
allocate, new_tuple = _function("PyType_GenericAlloc", 2), _function("PyTuple_New", 1)
new_int, new_float = _function("PyLong_FromLongLong", 1), _function("PyFloat_FromDouble", 1)
new_dict, has_error = _function("PyDict_New", 0), _function("PyErr_Occurred", 0)
new_slice, new_bytes = _function("PySlice_New", 3), _function("PyBytes_FromStringAndSize", 2)
new_weak_reference = _function("PyWeakref_NewRef", 2)
int_value = _function("PyLong_AsLongLongAndOverflow", 2)
look_up = _function("PyDict_GetItemWithError", 2)  # a borrowed reference, or 0
append, replace_slice = _function("PyList_Append", 2, _INT), _function("PyList_SetSlice", 4, _INT)
get_item, set_item = _function("PyObject_GetItem", 2), _function("PyObject_SetItem", 3, _INT)
call_with = _function("PyObject_Vectorcall", 4)  # a function, the arguments' address, their count, and 0
call_with_keywords = _function("PyObject_Call", 3)
enter_context, exit_context = _function("PyContext_Enter", 1, _INT), _function("PyContext_Exit", 1, _INT)
error_matches, clear_error = _function("PyErr_ExceptionMatches", 1, _INT), _function("PyErr_Clear", 0, _VOID)
take_error, restore_error = _function("PyErr_Fetch", 3, _VOID), _function("PyErr_Restore", 3, _VOID)
pause_collector, resume_collector = _function("PyGC_Disable", 0, _INT), _function("PyGC_Enable", 0, _INT)
is_subtype = _function("PyType_IsSubtype", 2, _INT)
_overflow = room(1)


@traced
def call_at(function: Vec, a: Vec, b: Vec, c: Vec, d: Vec) -> Any:
    """Call the C function of four words at an address."""
    builder = builders[-1]
    pointer = builder.inttoptr(function.value, ir.FunctionType(WORD, [WORD] * 4).as_pointer())
    return Vec(builder.call(pointer, [x.astype("int64").value for x in (a, b, c, d)]), "int64")


@helper
def owned(thing: int) -> int:
    """Return a new reference to an object."""
    incref(thing)
    return thing


@helper
def assign(thing: int, offset: int, value: int) -> None:
    """Give a slot a reference that the caller owned. Letting go of the old one may run Python."""
    old = slot(thing, offset)
    words(thing + offset)[0] = value
    decref(old)


@helper
def as_word(number: int) -> int:
    """Return the value of an int, or the largest word if it has no such."""
    overflow = _overflow()
    overflow[0] = 0
    value = int_value(number, address(overflow))
    return 2**63 - 1 if overflow[0] else value


@helper
def size_of(array: int) -> int:
    """Return the number of elements in a NumPy array."""
    count = 1
    for axis in range(rank(array)):
        count *= sizes(array)[axis]
    return count


@helper
def is_same(a: int, b: int) -> bool:
    """Return whether two NumPy arrays show the same memory in the same way."""
    same = data(a) == data(b) and rank(a) == rank(b) and dtype_of(a) == dtype_of(b)
    for axis in range(rank(a) if same else 0):
        same &= sizes(a)[axis] == sizes(b)[axis] and strides(a)[axis] == strides(b)[axis]
    return same


@subroutine
def replaced(sequence: int, number: int, item: int) -> int:
    """Return a copy of a tuple with another item in one place."""
    made = new_tuple(length(sequence))
    for i in range(length(sequence) if made else 0):
        items(made)[i] = owned(item if i == number else items(sequence)[i])
    return made
