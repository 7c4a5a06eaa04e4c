"""Looking at the operands of NDArray's compiled methods, and making their results.

A function that gives an object returns a new reference, or 0 with Python's error set, or one of the codes
here. Until it has succeeded it changes nothing that a program could notice.
"""

from ...arguments import eager as at
from ...arguments.eager import MOST_AXES, Loop, Method, Runtime, Term
from ...dsl.trace import helper, pointer_to, subroutine, words
from . import objects as py

DECLINED = 1  # the method in Python is to do the work
AGAIN = 2  # Python has run, or may have, so all must be looked at afresh
READY = 3  # the caller may go on
TERM = Term()

method_at, _loop_at = pointer_to(Method), pointer_to(Loop)
shape_room, few_room = py.room(1 + MOST_AXES), py.room(4)  # a shape is a rank, then sizes from the last axis


@subroutine
def failure(args: Runtime) -> int:
    """Leave an ordinary error for the method in Python to raise in its own words."""
    if not py.error_matches(args.exception):
        return 0
    py.clear_error()
    return DECLINED


@helper
def is_open(args: Runtime) -> bool:
    """Return whether the engine lets compiled code use idle memory."""
    return not (words(args.gate)[0] | words(args.gate)[1])


@helper
def field(thing: int, offset: int) -> int:
    """Return what a slot holds, or 0 for None."""
    value = py.slot(thing, offset)
    return 0 if value == py.none() else value


@helper
def is_idle(args: Runtime, variable: int) -> bool:
    """Return whether a variable, which may be 0, has no task and no error."""
    return not variable or py.slot(variable, args.idle) == py.true()


@helper
def loop_of(args: Runtime, form: int) -> Loop:
    """Return a form's loop."""
    return _loop_at(py.data(py.slot(form, args.loop)))


@helper
def number_kind(args: Runtime, thing: int) -> int:
    """Return which kind of number something is, or 0."""
    if py.type_of(thing) == py.float_type():
        return at.FLOAT
    if py.type_of(thing) == py.int_type():
        return at.INT
    kind = py.look_up(args.numbers, py.type_of(thing))
    if not kind:
        py.clear_error()
    return py.as_word(kind) if kind else 0


@helper
def content_of(args: Runtime, operand: int) -> int:
    """Return an operand's NumPy array, number or term, or 0 if it is something else or has to wait."""
    if py.type_of(operand) != args.array_type:
        return operand if number_kind(args, operand) else 0
    memory = field(operand, args.memory)
    if not memory:
        return field(operand, args.number) | field(operand, args.term)
    is_plain = py.type_of(memory) == args.ndarray_type
    return memory if is_plain and is_idle(args, field(operand, args.variable)) else 0


@helper
def is_complex(args: Runtime, content: int) -> bool:
    """Return whether what `content_of` gave holds complex numbers."""
    if py.type_of(content) == args.ndarray_type:
        return py.kind_of(py.dtype_of(content)) == py.COMPLEX
    if py.type_of(content) == args.term_type:
        return py.kind_of(loop_of(args, py.items(content)[TERM.form]).dtype) == py.COMPLEX
    kind = number_kind(args, content)
    return kind == at.COMPLEX or kind == at.NUMPY_COMPLEX


@helper
def is_in_order(array: int, is_fortran: bool) -> bool:
    """Return whether an array's strides fall from the first axis to the last as in C, or else rise."""
    inner = 0
    for i in range(py.rank(array)):
        axis = i if is_fortran else py.rank(array) - 1 - i
        step = abs(py.strides(array)[axis])
        if step and py.sizes(array)[axis] > 1:
            if step < inner:
                return False
            inner = step
    return True


@helper
def is_fortran(args: Runtime, term: int) -> bool:
    """Return whether a term's result is in Fortran's order."""
    return py.items(term)[TERM.layout] == py.items(args.fortran)[py.length(py.items(term)[TERM.shape])]


@helper
def has_plain_layout(args: Runtime, term: int) -> bool:
    """Return whether a term's result is in C's order or in Fortran's."""
    return py.items(term)[TERM.layout] == py.none() or is_fortran(args, term)


@subroutine
def broadcast(args: Runtime, shape: list[int], content: int) -> int:
    """Widen a shape to that of an array or a term. Return its own size, or -1 if the two do not broadcast."""
    is_term = py.type_of(content) == args.term_type
    listed = py.items(content)[TERM.shape] if is_term else 0
    rank, count = py.length(listed) if is_term else py.rank(content), 1
    for place in range(1, rank + 1):
        size = py.as_word(py.items(listed)[rank - place]) if is_term else py.sizes(content)[rank - place]
        if place > shape[0] or shape[place] == 1:
            shape[place] = size
        elif size != 1 and size != shape[place]:
            return -1
        count *= size
    shape[0] = max(shape[0], rank)
    return count


@helper
def size_of(shape: list[int]) -> int:
    """Return the number of elements in a shape, or -1 if that is beyond any memory."""
    count, rough = 1, 1.0
    for place in range(1, shape[0] + 1):
        count, rough = count * shape[place], rough * shape[place]
    return count if rough < 2.0**48 else -1


@subroutine
def new_memory(args: Runtime, rank: int, sizes: list[int], dtype: int, in_fortran: bool) -> int:
    """Return a NumPy array whose elements are not set."""
    nbytes = py.item_size(dtype)
    for axis in range(rank):
        nbytes *= sizes[axis]
    is_recycled = nbytes >= at.RECYCLED
    if is_recycled and py.enter_context(args.recycling):
        return failure(args)
    memory = py.call_at(args.empty, rank, py.address(sizes), py.owned(dtype), 1 if in_fortran else 0)
    if is_recycled:
        py.exit_context(args.recycling)
    return memory if memory else failure(args)


@helper
def new_array(args: Runtime, offset: int, content: int, variable: int) -> int:
    """Return an NDArray with one of the slots for memory, number and term. It takes over that reference."""
    array = py.allocate(args.array_type, 0)
    if not array:
        py.decref(content)
        return 0
    for each in (args.memory, args.number, args.term):
        words(array + each)[0] = content if each == offset else py.owned(py.none())
    words(array + args.variable)[0] = py.owned(variable if variable else py.none())
    words(array + args.is_scalar)[0] = py.owned(py.true() if offset == args.number else py.false())
    words(array + args.is_used)[0] = py.owned(py.false())
    return array


@subroutine
def adopt(args: Runtime, result: int, in_fortran: bool) -> int:
    """Return an NDArray that takes over what NumPy returned, if a scalar or a new array in this order."""
    if result <= DECLINED:
        return result
    if py.type_of(result) == args.ndarray_type:
        is_new = py.references(result) == 1 and py.flags(result) & py.OWNS_DATA
        number = py.type_number(py.dtype_of(result))
        if (
            is_new
            and py.flags(result) & (py.FORTRAN_ORDER if in_fortran else py.C_ORDER)
            and number < 63
            and args.dtypes >> number & 1
        ):
            return new_array(args, args.memory, result, 0)
    elif number_kind(args, result) >= at.NUMPY_REAL:
        return new_array(args, args.number, result, 0)
    py.decref(result)
    return DECLINED


@subroutine
def ask_python(function: int, argument: int) -> int:
    """Call a function with an argument whose reference it takes over, or 0 after an error. Return AGAIN."""
    given = few_room()
    given[0] = argument
    result = py.call_with(function, py.address(given), 1, 0) if argument else 0
    py.decref(result)
    py.decref(argument)
    return AGAIN if result else 0


@subroutine
def give_variable(args: Runtime, array: int) -> int:
    """As `Storage._block`, for an NDArray that has memory and no variable. Return AGAIN."""
    memory = py.slot(array, args.memory)
    nbytes, variable = (
        py.size_of(memory) * py.item_size(py.dtype_of(memory)),
        py.allocate(py.type_of(args.blank), 0),
    )
    if not variable:
        return 0
    for offset in range(py.HEADER, args.blank_size, 8):
        words(variable + offset)[0] = py.owned(py.slot(args.blank, offset))
    py.assign(variable, args.readers, py.new_dict())
    py.assign(variable, args.nbytes, py.new_int(nbytes))
    py.assign(variable, args.owner, py.new_weak_reference(array, 0))
    if py.slot(array, args.updates):
        py.assign(variable, args.version, py.new_int(1 + py.as_word(py.slot(array, args.updates))))
    if nbytes >= args.smallest and not py.has_error():
        py.assign(variable, args.made, py.call_with(args.next_number, 0, 0, 0))
        words(args.bytes_made)[0] += min(nbytes, 2**30)
    if py.has_error():
        py.decref(variable)
        return 0
    words(args.last_made)[0] = max(words(args.last_made)[0], py.as_word(py.slot(variable, args.made)))
    py.assign(array, args.variable, variable)
    return AGAIN


@subroutine
def count_write(args: Runtime, variable: int) -> None:
    """Move a variable's version on, as the end of a task would."""
    version = py.new_int(py.as_word(py.slot(variable, args.version)) + 1)
    number = py.call_with(args.next_number, 0, 0, 0)
    if version and number:
        py.assign(variable, args.version, version)
        py.assign(variable, args.last_write, number)
    else:
        py.clear_error()


@subroutine
def enter(args: Runtime, contents: list[int], count: int, locks: bool) -> bool:
    """Get ready to call NumPy on some objects. Return False if that must wait.

    It `locks` for any call that may release the GIL.
    """
    if locks:
        refusing = few_room()
        refusing[0] = py.false()
        answer = py.call_with(args.acquire, py.address(refusing), 1, 0)
        py.decref(answer)
        if answer != py.true():
            py.clear_error()
            return False
    if py.enter_context(args.quiet):
        py.clear_error()
        py.decref(py.call_with(args.release, 0, 0, 0) if locks else 0)
        return False
    words(args.gate)[0] = 1
    for i in range(count):
        py.incref(contents[i])
    return True


@subroutine
def leave(args: Runtime, contents: list[int], count: int, locks: bool, result: int) -> int:
    """Undo `enter`. Return NumPy's result, or else as `failure`."""
    outcome, raised = result if result else failure(args), py.address(few_room())
    if not outcome:
        py.take_error(raised, raised + 8, raised + 16)
    py.exit_context(args.quiet)
    words(args.gate)[0] = 0
    if locks:
        py.decref(py.call_with(args.release, 0, 0, 0))
    for i in range(count):
        py.decref(contents[i])
    if not outcome:
        py.restore_error(words(raised)[0], words(raised)[1], words(raised)[2])
    return outcome
