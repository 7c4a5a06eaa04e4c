"""NDArray's operators as C functions. Each does the usual case, and leaves the rest to Python."""

from collections.abc import Callable

from llvmlite import ir

from ...arguments import eager as at
from ...arguments.eager import FUNCTIONS, OPERATORS, Method, Runtime
from ...dsl.memory import Memory
from ...dsl.record import Record, address_of
from ...dsl.simd import Vec, builders, constant, emitting
from ...dsl.trace import call_kernel, helper, pointer_to, traced, words
from ...jit.target import Target
from . import functions, indexing, terms, writes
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
    field,
    give_variable,
    has_plain_layout,
    is_complex,
    is_fortran,
    is_in_order,
    is_open,
    leave,
    loop_of,
    method_at,
    new_array,
    number_kind,
    shape_room,
    size_of,
)

_POWER, _FIRST_IN_PLACE, _FIRST_UNARY, _COMPARE, _GET, _SET, _DELETE = map(
    OPERATORS.index, ["pow", at.IN_PLACE[0], at.UNARY[0], at.COMPARISONS[0], "getitem", "setitem", "delitem"]
)
_APPLY, _CALL, _REPLAY, _REDUCE, _ROLL, _STORE, _RELEASE = range(len(OPERATORS), len(OPERATORS + FUNCTIONS))
_KEEPS_GIL = 500  # elements up to which a ufunc does, by NumPy's NPY_BEGIN_THREADS_THRESHOLDED
_runtime_at = pointer_to(Runtime)
_argument_room = py.room(8)  # any op's operands, its goal and that one's variable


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
def _from_numpy(
    args: Runtime, function: int, contents: list[int], count: int, variable: int, locks: bool, layout: int
) -> int:
    """Return the result of a function of NumPy's. With a variable, write it after the operands."""
    contents[count + 1] = variable
    outcome = writes.store_readers(args, variable, contents[count], 0, True) if variable else READY
    if outcome != READY or not enter(args, contents, count + 2, locks):
        return DECLINED if outcome == READY else outcome
    result = py.call_with(function, py.address(contents), count, args.out if variable else 0)
    if variable and result:
        count_write(args, variable)
        py.decref(result)
        result = READY
    result = leave(args, contents, count + 2, locks, result)
    return result if variable else adopt(args, result, layout != py.none())


@helper
def _computed(args: Runtime, term: int, rank: int) -> int:
    """Return an NDArray with a term's values."""
    result = terms.computed(args, term)
    if result > READY and not rank:
        memory, nothing = result, py.new_tuple(0)
        result = py.get_item(memory, nothing)
        py.decref(memory)
        py.decref(nothing)
    return new_array(args, args.memory if rank else args.number, result, 0) if result > READY else result


@helper
def _layout(args: Runtime, method: Method, contents: list[int], count: int, shape: list[int]) -> int:
    """Return the layout of a result, if it is C's or Fortran's for sure, and otherwise 0."""
    suits_c, suits_fortran, has_all_axes, own = True, True, False, shape_room()
    for i in range(count):
        content, own[0] = contents[i], 0
        if py.type_of(content) == args.term_type:
            suits_c &= not is_fortran(args, content)
            suits_fortran &= is_fortran(args, content)
            has_all_axes |= broadcast(args, own, content) == size_of(shape) and own[0] == shape[0]
        elif py.type_of(content) == args.ndarray_type:
            suits_c &= is_in_order(content, False)
            suits_fortran &= is_in_order(content, True)
            is_whole = py.rank(content) == shape[0] and py.size_of(content) == size_of(shape)
            for axis in range(py.rank(content)):
                is_whole &= py.strides(content)[axis] != 0
            has_all_axes |= is_whole
    if suits_c or py.address_of_block(method) == args.copy:
        return py.none()
    for place in range(1, shape[0] + 1):
        has_all_axes &= shape[place] > 1
    return py.items(args.fortran)[shape[0]] if suits_fortran and has_all_axes else 0


@helper
def _apply(args: Runtime, method: Method, operands: list[int], count: int, goal: int, unnamed: int) -> int:
    """Return an op's result. If `goal` numbers an operand, or the next, write there and return READY."""
    contents, shape = _argument_room(), shape_room()
    shape[0], arrays, deferred, has_complex = 0, 0, 0, False
    for i in range(max(count, goal + 1)):
        content = contents[i] = content_of(args, operands[i])
        if not content:
            return DECLINED
        is_array, is_term = py.type_of(content) == args.ndarray_type, py.type_of(content) == args.term_type
        if is_term and (method.replays or 0 < i == goal):
            return terms.store(args, operands[i])
        if (is_array or is_term) and not method.replays:
            if broadcast(args, shape, content) < 0:
                return DECLINED
            if is_term and not has_plain_layout(args, content):
                return DECLINED
        arrays, deferred = arrays + is_array, deferred + is_term
        has_complex |= is_complex(args, content)
    size, variable = size_of(shape), 0
    layout = py.none() if goal >= 0 or shape[0] < 2 else _layout(args, method, contents, count, shape)
    if size < 0 or not layout or not (shape[0] or method.on_complex):  # only a ufunc's has no axes
        return DECLINED
    is_replaced = not goal and py.type_of(contents[0]) == args.term_type
    if is_replaced:
        layout = py.items(contents[0])[TERM.layout]
        if (
            py.length(py.items(contents[0])[TERM.shape]) != shape[0]
            or broadcast(args, shape, contents[0]) != size
        ):
            return DECLINED
    elif goal >= 0:
        is_array = py.type_of(contents[goal]) == args.ndarray_type
        if not is_array or py.slot(operands[goal], args.is_scalar) != py.false():
            return DECLINED
        variable = field(operands[goal], args.variable)
        if not variable:
            return give_variable(args, operands[goal])

    contents[count] = contents[goal] if variable else 0
    function = method.on_complex if has_complex else method.function
    if method.on_numbers and not arrays + deferred and not has_complex:
        function = method.on_numbers
    if method.replays and not _is_small_product(args, contents[0], contents[1]):
        return functions.replay(args, method.replays, operands, count, DECLINED)
    if function and not deferred and size < args.deferred:
        locks = size > _KEEPS_GIL or method.replays != 0 or not method.on_complex
        return _from_numpy(args, function, contents, count, variable, locks, layout)

    if not size:
        return DECLINED
    if deferred or size >= args.deferred or variable:
        # An operand that reads the goal is stored first, as in Python, which has made no other form.
        outcome = (
            writes.store_readers(args, variable, contents[count], 0, size < args.deferred)
            if variable
            else READY
        )
        if outcome == READY:
            outcome = terms.prepare(args, operands, contents, count, size, unnamed, goal)
        if outcome != READY:
            return outcome
    term = terms.combined(args, method, operands, contents, count, shape, layout)
    if term <= DECLINED:
        return term
    taken = 0  # a bit for each operand
    for i in range(1 if is_replaced else 0, count):
        if py.type_of(contents[i]) == args.term_type and not (is_replaced and operands[i] == operands[0]):
            taken |= 1 << i
    if is_replaced:
        result = terms.replace(args, operands[0], term, size)
    elif size >= args.deferred and not variable and not terms.is_shared(args, term):
        result = terms.put_off(args, term, size)
    else:
        result = (
            writes.write(args, term, variable, contents[count], 0)
            if variable
            else _computed(args, term, shape[0])
        )
        py.decref(term)
    for i in range(count if result >= READY else 0):  # not before, or another attempt would store them
        if taken >> i & 1:
            py.assign(operands[i], args.is_used, py.owned(py.true()))
    return result


@helper
def _is_filled_by_mask(args: Runtime, array: int, index: int, value: int) -> bool:
    """As `executor.array.elementwise.masks.is_filled`."""
    if py.type_of(index) != args.array_type:
        return False
    memory, mask, number = field(array, args.memory), content_of(args, index), content_of(args, value)
    if not (memory and mask and number) or not number_kind(args, number):
        return False
    is_term, shape = py.type_of(mask) == args.term_type, shape_room()
    if not is_term and py.type_of(mask) != args.ndarray_type:
        return False
    dtype = loop_of(args, py.items(mask)[TERM.form]).dtype if is_term else py.dtype_of(mask)
    shape[0] = 0
    size = broadcast(args, shape, mask)
    is_alike = shape[0] == py.rank(memory) and broadcast(args, shape, memory) == size == size_of(shape)
    return is_alike and size >= args.deferred and not py.type_number(dtype)


@helper
def _attempt(args: Runtime, entry: int, given: list[int]) -> int:
    """Try an entry's usual case."""
    operands, unnamed, goal = given, 1, 0 if _FIRST_IN_PLACE <= entry < _FIRST_UNARY else -1
    if entry == _CALL:
        return functions.call(args, words(given[1])[0], words(given[1])[1], words(given[1])[2])
    if entry == _REPLAY:
        listed = words(given[1])[1]
        return functions.replay(args, words(given[1])[0], py.items(listed), py.length(listed), py.none())
    if entry == _REDUCE:
        return functions.reduce(args, words(given[1]))
    if entry == _RELEASE:
        return functions.release(args, words(given[1])[0], py.as_word(words(given[1])[1]))
    if entry == _ROLL:
        return functions.roll(args, words(given[1])[0], words(given[1])[1])
    if entry == _APPLY:
        listed, unnamed = words(given[1])[1], py.as_word(words(given[1])[2])
        method, operands, count = py.as_word(words(given[1])[0]), py.items(listed), py.length(listed)
        if count == method_at(method).operands + 1 and method_at(method).on_complex:  # a ufunc's `out`
            count = goal = count - 1
        is_wrong = count != method_at(method).operands or (goal > 0 and method_at(method).replays != 0)
        if is_wrong or not functions.has_array(args, operands, count):
            return DECLINED
    elif entry < _GET:
        method, count = args.operators[entry].method, 1 if _FIRST_UNARY <= entry < _COMPARE else 2
    else:
        array = words(given[1])[0] if entry == _STORE else given[0]
        if py.type_of(array) != args.array_type or entry == _DELETE:
            return DECLINED
        if entry != _SET or not _is_filled_by_mask(args, array, given[1], given[2]):
            pending = indexing.unstored(args, array, array if entry == _STORE else given[1])
            if pending:
                return terms.store(args, pending)
            if entry == _GET:
                return indexing.get(args, array, given[1])
            return indexing.put(args, array, given[1], given[2]) if entry == _SET else py.owned(py.none())
        operands = _argument_room()
        operands[0], operands[1], operands[2] = given[1], given[2], array
        method, count, goal = args.where, 3, 2
    if not goal and py.type_of(given[0]) == args.array_type and field(given[0], args.number):
        return py.owned(py.not_implemented())  # a value, so Python is to bind the name to a new one
    if entry == _POWER:
        exponent = py.float_value(given[1]) if py.type_of(given[1]) == py.float_type() else 0.0
        is_reciprocal = py.type_of(given[1]) == py.int_type() and py.as_word(given[1]) == -1
        if given[2] != py.none() or is_reciprocal or (exponent - 2) * (exponent - 0.5) == 0:
            return DECLINED
        if py.type_of(given[1]) == py.int_type() and py.as_word(given[1]) == 2:
            method, count = args.square, 1
    result = _apply(args, method_at(method), operands, count, goal, unnamed)
    return py.owned(operands[goal]) if result == READY and entry != _SET else result


def dispatch(unit: Target) -> Callable[..., int]:
    """Return the kernel behind all the entries. It gets one's number and the address of its three words."""

    def kernel(runtime: list[int], entry: int, address: int) -> int:
        args, given = _runtime_at(py.address(runtime)), words(address)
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
        if _SET <= entry <= _DELETE:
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
