"""NDArray's operators as C functions. Each does the usual case, and leaves the rest to its method in Python."""

from collections.abc import Callable

from llvmlite import ir

from ...arguments import eager as at
from ...arguments.eager import FUNCTIONS, OPERATORS, Method, Runtime
from ...dsl.memory import Memory
from ...dsl.record import Record, address_of
from ...dsl.simd import Vec, builders, constant, emitting
from ...dsl.trace import call_kernel, helper, traced, words
from ...jit.target import Target
from . import indexing, terms
from . import objects as py
from .operands import (
    AGAIN,
    DECLINED,
    READY,
    TERM,
    adopt,
    broadcast,
    content_of,
    count_write,
    enter,
    failure,
    field,
    give_variable,
    is_complex,
    is_in_order,
    is_open,
    leave,
    method_at,
    new_array,
    number_kind,
    shape_room,
    size_of,
)

_POWER, _FIRST_IN_PLACE, _FIRST_UNARY, _COMPARE, _GET, _SET, _DELETE = map(
    OPERATORS.index, ["pow", at.IN_PLACE[0], at.UNARY[0], at.COMPARISONS[0], "getitem", "setitem", "delitem"]
)
_APPLY, _CALL, _STORE = (len(OPERATORS) + FUNCTIONS.index(name) for name in ("apply", "call", "store"))
_ANY_NUMBER = 2**30  # of references, where they tell nothing
_MOST_ARGUMENTS = 8
_argument_room = py.room(_MOST_ARGUMENTS + 1)


@helper
def _is_small_product(args: Runtime, a: int, b: int) -> bool:
    """As `executor.array.products.is_small`."""
    if py.type_of(a) != args.ndarray_type or py.type_of(b) != args.ndarray_type:
        return False
    number = py.type_number(py.dtype_of(a))
    if number != py.type_number(py.dtype_of(b)) or (number != py.FLOAT64 and not is_complex(args, a)):
        return False
    if not (0 < py.rank(a) <= 2 and 0 < py.rank(b) <= 2):
        return False
    rows, columns = py.sizes(a)[0] if py.rank(a) > 1 else 1, py.sizes(b)[1] if py.rank(b) > 1 else 1
    most = args.serial_product * (at.MATRICES if min(rows, columns) > 1 else 1)
    return 1.0 * rows * columns * max(py.sizes(b)[0], 1) <= most


@helper
def _apply(
    args: Runtime, method: Method, operands: list[int], count: int, updates: bool, unnamed: int
) -> int:
    """Return an op's result. With `updates`, that goes into the first operand."""
    contents, shape = _argument_room(), shape_room()
    shape[0], arrays, deferred, has_complex, is_ordered = 0, 0, 0, False, True
    for i in range(count):
        content = contents[i] = content_of(args, operands[i])
        if not content:
            return DECLINED
        is_array, is_term = py.type_of(content) == args.ndarray_type, py.type_of(content) == args.term_type
        if is_term and (method.is_product or (updates and not i)):
            return terms.store(args, operands[i])
        if (is_array or is_term) and not method.is_product:
            if broadcast(args, shape, content) < 0:
                return DECLINED
            is_ordered &= is_in_order(content) if is_array else py.items(content)[TERM.layout] == py.none()
        arrays, deferred, has_complex = (
            arrays + is_array,
            deferred + is_term,
            has_complex or is_complex(args, content),
        )
    size, variable = size_of(shape), field(operands[0], args.variable) if updates else 0
    if size < 0 or not is_ordered or not (shape[0] or method.on_complex):  # only a ufunc's has no axes
        return DECLINED
    if method.on_numbers and not arrays + deferred and not has_complex:
        if py.enter_context(args.quiet):
            return failure()
        number = py.call_with(method.on_numbers, py.address(contents), count, 0)
        py.exit_context(args.quiet)
        return adopt(args, number) if number else failure()
    if updates:
        if (
            not arrays
            or py.slot(operands[0], args.is_scalar) != py.false()
            or size != py.size_of(contents[0])
        ):
            return DECLINED
        if not variable:
            return give_variable(args, operands[0])

    function = method.on_complex if has_complex else method.function
    if method.is_product and not _is_small_product(args, contents[0], contents[1]):
        return DECLINED
    if function and not deferred and size < (args.brief if has_complex else args.deferred):
        contents[count], contents[count + 1] = contents[0], variable
        if updates and not terms.is_unread(args, variable, contents[0], 0):
            return DECLINED
        if not enter(args, contents, count + 2):
            return DECLINED
        result = py.call_with(function, py.address(contents), count + updates, 0)
        if updates and result:
            count_write(args, variable)
        result = leave(args, contents, count + 2, result)
        if updates and result > READY:
            py.decref(result)
            return py.owned(operands[0])
        return adopt(args, result)

    if has_complex or not size:
        return DECLINED
    if deferred or size >= args.deferred:
        outcome = terms.prepare(args, operands, contents, count, size, unnamed)
        if outcome != READY:
            return outcome
    term = terms.combined(args, method, operands, contents, count, shape)
    if term <= DECLINED:
        return term
    if size >= args.deferred and not updates:
        return terms.put_off(args, term, size)
    if updates:
        result = py.owned(operands[0]) if terms.write(args, term, variable, contents[0], 0) else DECLINED
    else:
        result = terms.computed(args, term)
        if result > READY and not shape[0]:
            memory, nothing = result, py.new_tuple(0)
            result = py.get_item(memory, nothing)
            py.decref(memory)
            py.decref(nothing)
        if result > READY:
            result = new_array(args, args.memory if shape[0] else args.number, result, 0)
    py.decref(term)
    return result


@helper
def _call(args: Runtime, function: int, given: int, keywords: int) -> int:
    """Return what a function of NumPy's gives for a tuple of small arrays, numbers and Nones."""
    count, contents = py.length(given), _argument_room()
    if count > _MOST_ARGUMENTS:
        return DECLINED
    for i in range(count):
        operand = py.items(given)[i]
        contents[i] = operand if operand == py.none() else content_of(args, operand)
        if not contents[i]:
            return DECLINED
        if py.type_of(contents[i]) == args.term_type:
            return terms.store(args, operand)
        is_array = py.type_of(contents[i]) == args.ndarray_type
        if is_array and not (
            py.rank(contents[i]) and is_in_order(contents[i]) and py.size_of(contents[i]) <= args.brief
        ):
            return DECLINED
    arguments = py.new_tuple(count)
    if not arguments:
        return 0
    for i in range(count):
        py.items(arguments)[i] = py.owned(contents[i])
    result = DECLINED
    if enter(args, contents, 0):
        result = adopt(args, leave(args, contents, 0, py.call_with_keywords(function, arguments, keywords)))
    py.decref(arguments)
    return result


@helper
def _attempt(args: Runtime, entry: int, given: list[int]) -> int:
    """Try an entry's usual case."""
    if entry >= _GET and entry != _APPLY and entry != _CALL:
        array = given[0] if entry < _STORE else words(given[1])[0]
        if py.type_of(array) != args.array_type or entry == _DELETE:
            return DECLINED
        pending = indexing.unstored(args, array, given[1] if entry < _STORE else array)
        if pending:
            return terms.store(args, pending)
        if entry == _STORE:
            return py.owned(py.none())
        return (
            indexing.get(args, array, given[1])
            if entry == _GET
            else indexing.put(args, array, given[1], given[2])
        )
    if entry == _CALL:
        return _call(args, words(given[1])[0], words(given[1])[1], words(given[1])[2])
    operands, unnamed, updates = given, 1, _FIRST_IN_PLACE <= entry < _FIRST_UNARY
    if entry == _APPLY:
        listed = words(given[1])[1]
        method, operands, count = py.as_word(words(given[1])[0]), py.items(listed), py.length(listed)
        unnamed = _ANY_NUMBER
    else:
        method, count = args.operators[entry].method, 1 if _FIRST_UNARY <= entry < _COMPARE else 2
    if updates and (py.type_of(given[0]) != args.array_type or field(given[0], args.number)):
        return py.owned(py.not_implemented()) if py.type_of(given[0]) == args.array_type else DECLINED
    if entry == _POWER:
        if given[2] != py.none():
            return DECLINED
        if number_kind(args, given[1]) == at.INT and py.as_word(given[1]) == 2:
            method, count = args.square, 1
        elif py.type_of(given[1]) == py.float_type() and (py.float_value(given[1]) - 2) * (py.float_value(given[1]) - 0.5) == 0:
            return DECLINED
    return _apply(args, method_at(method), operands, count, updates, unnamed) if count <= 3 else DECLINED


def dispatch(unit: Target) -> Callable[..., int]:
    """Return the kernel behind all the entries. It gets an entry's number and the address of its three words."""

    def kernel(args: Runtime, entry: int, address: int) -> int:
        given = words(address)
        if entry == _COMPARE:
            entry += given[2] & 7
        if entry == _SET and not given[2]:
            entry = _DELETE
        result = AGAIN
        while result == AGAIN:
            was_collecting = py.pause_collector()
            result = _attempt(args, entry, given) if is_open(args) else DECLINED
            if was_collecting:
                py.resume_collector()
        if result == DECLINED and entry >= _APPLY:
            return py.owned(py.not_implemented())
        if result == DECLINED:
            count = 3 if entry == _SET or (entry == _POWER and given[2] != py.none()) else 2
            count, method = 1 if _FIRST_UNARY <= entry < _COMPARE else count, args.operators[entry].forward
            if not py.is_subtype(py.type_of(given[0]), args.array_type):
                if not py.is_subtype(py.type_of(given[1]), args.array_type):
                    return py.owned(py.not_implemented())
                given[0], given[1], method = given[1], given[0], args.operators[entry].reflected
            result = py.call_with(method, address, count, 0)
        if entry == _SET or entry == _DELETE:
            if result > READY:
                py.decref(result)
            return 0 if result else -1
        return result

    return kernel


def entries(unit: Target) -> Callable[..., int]:
    """Return the kernel that fills a table with a C function for each entry, which calls `dispatch`."""

    @traced
    def fill(args: Record, table: Vec) -> None:
        module, signature = builders[-1].module, ir.FunctionType(py.WORD, [py.WORD] * 3)
        kept = ir.GlobalVariable(module, py.WORD, "runtime")
        kept.initializer = py.WORD(0)
        builders[-1].store(address_of(args).value, kept)
        for number, name in enumerate(OPERATORS + FUNCTIONS):
            function = ir.Function(module, signature, f"entry_{name}")
            with emitting(ir.IRBuilder(function.append_basic_block())) as builder:
                runtime, given = (
                    Record(Runtime, Vec(builder.load(kept), "int64")),
                    Memory.on_stack("int64", 3),
                )
                for index, value in enumerate(function.args):
                    given[index] = Vec(value, "int64")
                builder.ret(
                    call_kernel(runtime.dispatch, runtime, constant(number, "int64"), given.address).value
                )
            Memory(table, "int64")[number] = Vec(builders[-1].ptrtoint(function, py.WORD), "int64")

    def kernel(args: Runtime, table: int, unused: int) -> int:
        fill(args, table)
        return 0

    return kernel
