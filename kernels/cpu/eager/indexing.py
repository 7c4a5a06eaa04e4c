"""NDArray's square brackets, where nothing has to wait."""

from ...arguments import eager as at
from ...arguments.eager import Runtime
from ...dsl.trace import helper, words
from . import objects as py
from .operands import (
    DECLINED,
    READY,
    adopt,
    content_of,
    count_write,
    enter,
    failure,
    few_room,
    field,
    give_variable,
    is_complex,
    is_idle,
    leave,
    new_array,
    number_kind,
)
from .terms import assign_term, is_unread

# What is known of an index. In `found` come the key for NumPy, then these counts of its items.
_KEY, _INTEGERS, _ARRAYS, _ITEMS = range(4)


@helper
def _integer(args: Runtime, item: int) -> int:
    """Return a borrowed reference to the integer that an item is or stands for, or 0."""
    number = field(item, args.number) if py.type_of(item) == args.array_type else item
    kind = number_kind(args, number) if number else 0
    return number if kind == at.INT or kind == at.NUMPY_INTEGER else 0


@helper
def _for_numpy(args: Runtime, item: int, found: list[int]) -> int:
    """Return one item of an index as NumPy takes it, or 0."""
    kind = py.type_of(item)
    if kind == py.slice_type():
        limits, is_changed = few_room(), False
        for i in range(3):
            given = words(item + py.HEADER)[i]
            limits[i] = given if given == py.none() else _integer(args, given)
            is_changed |= limits[i] != given
            if not limits[i]:
                return 0
        return py.new_slice(limits[0], limits[1], limits[2]) if is_changed else py.owned(item)
    if item == py.none() or item == py.ellipsis():
        return py.owned(item)
    number = _integer(args, item)
    if number:
        found[_INTEGERS] += 1
        return py.owned(number)
    content = content_of(args, item) if kind == args.array_type else 0
    if not content or py.type_of(content) != args.ndarray_type or not py.rank(content):
        return 0
    found[_ARRAYS] += 1
    return py.owned(content) if py.size_of(content) <= args.brief else 0


@helper
def _read_index(args: Runtime, index: int, memory: int, found: list[int]) -> bool:
    """Fill `found`, with a new reference for the key. Return False if the index is for Python."""
    is_tuple = py.type_of(index) == py.tuple_type()
    found[_INTEGERS], found[_ARRAYS], found[_ITEMS] = 0, 0, py.length(index) if is_tuple else 1
    key = py.owned(index)
    for i in range(found[_ITEMS]):
        given = py.items(index)[i] if is_tuple else index
        item = _for_numpy(args, given, found)
        if item == given:
            py.decref(item)
        elif item and is_tuple:
            if key == index:
                py.decref(key)
                key = py.new_tuple(found[_ITEMS])
                for j in range(found[_ITEMS] if key else 0):
                    py.items(key)[j] = py.owned(py.items(index)[j])
            if key:
                py.decref(given)
                py.items(key)[i] = item
        else:
            py.decref(key)
            key = item
        if not key:
            py.clear_error()
            return False
    found[_KEY] = key
    picks_elements = found[_ARRAYS] + found[_INTEGERS] == py.rank(memory)
    if found[_ARRAYS] and not picks_elements and py.size_of(memory) > args.brief:
        py.decref(key)
        return False
    return True


@helper
def unstored(args: Runtime, array: int, index: int) -> int:
    """Return the NDArray that has a term and must have memory before it can be indexed, or index; or 0."""
    if field(array, args.term):
        return array
    return index if py.type_of(index) == args.array_type and field(index, args.term) else 0


@helper
def get(args: Runtime, array: int, index: int) -> int:
    """Return `array[index]`."""
    memory, variable, found = field(array, args.memory), field(array, args.variable), few_room()
    if not memory or py.type_of(memory) != args.ndarray_type or not _read_index(args, index, memory, found):
        return DECLINED
    key, result = found[_KEY], DECLINED
    if found[_ARRAYS]:
        found[0] = memory
        if is_idle(args, variable) and enter(args, found, 1):
            result = adopt(args, leave(args, found, 1, py.get_item(memory, key)))
    elif found[_INTEGERS] == found[_ITEMS] == py.rank(memory):
        if is_idle(args, variable):
            number = py.get_item(memory, key)
            result = new_array(args, args.number, number, 0) if number else failure()
    elif not variable:
        result = give_variable(args, array)
    else:
        view = py.get_item(memory, key)
        result = new_array(args, args.memory, view, variable) if view else failure()
        if result > READY and py.type_of(index) == py.int_type():
            py.assign(array, args.last_row, py.new_weak_reference(result, 0))
            py.clear_error()
    py.decref(key)
    return result


@helper
def _copy_in(args: Runtime, variable: int, goal: int, key: int, content: int) -> bool:
    """Have NumPy do `goal[key] = content`. Return whether it did."""
    held = few_room()
    held[0], held[1], held[2] = goal, content, variable
    if not enter(args, held, 3):
        return False
    is_done = not py.set_item(goal, key, content)
    if is_done:
        count_write(args, variable)
    else:
        py.clear_error()
    leave(args, held, 3, READY)
    return is_done


@helper
def put(args: Runtime, array: int, index: int, value: int) -> int:
    """Do `array[index] = value`, and return READY."""
    memory, variable, found = content_of(args, array), field(array, args.variable), few_room()
    content = content_of(args, value)
    if (
        not content
        or not memory
        or py.type_of(memory) != args.ndarray_type
        or not py.flags(memory) & py.WRITABLE
    ):
        return DECLINED
    if not variable:
        return give_variable(args, array)
    if (is_complex(args, content) and not is_complex(args, memory)) or not _read_index(
        args, index, memory, found
    ):
        return DECLINED
    key, kind, dtype = found[_KEY], py.type_of(content), py.dtype_of(memory)
    is_array, is_term = kind == args.ndarray_type, kind == args.term_type
    is_own = is_array and field(value, args.variable) == variable
    is_exact = kind == py.scalar_type(dtype) or (
        kind == py.float_type() and py.type_number(dtype) == py.FLOAT64
    )
    goal, part, is_done = 0, py.ellipsis(), False
    if found[_ARRAYS]:
        if py.dtype_of(content) == dtype and not is_own if is_array else is_exact or kind == py.int_type():
            goal, part = py.owned(memory), key
    elif found[_INTEGERS] == found[_ITEMS] == py.rank(memory):
        if not is_term and not (is_array and py.rank(content)):
            goal, part = py.owned(memory), key
    else:
        goal = py.get_item(memory, key)
    if not goal:
        is_done = False
    elif is_term:
        is_done = assign_term(args, value, variable, goal)
    elif is_own and part != key and py.is_same(content, goal):
        is_done = True  # `a[i] += x` ends by assigning the updated view to itself
    elif (is_own and py.type_of(index) == py.int_type()) or not is_unread(args, variable, goal, 0):
        is_done = False  # the first may be a part of a shuffle
    elif part == key and is_exact and not found[_ARRAYS]:
        is_done = not py.set_item(goal, key, content)  # which neither warns nor releases the GIL
        if is_done:
            count_write(args, variable)
    elif part == key or py.size_of(goal) <= args.brief:
        is_done = _copy_in(args, variable, goal, part, content)
    py.clear_error()
    py.decref(goal)
    py.decref(key)
    return READY if is_done else DECLINED
