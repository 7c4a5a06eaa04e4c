"""NDArray's square brackets, where nothing has to wait."""

from ...arguments import eager as at
from ...arguments.eager import Runtime
from ...dsl.threads import this_thread
from ...dsl.trace import helper, subroutine, words
from . import masks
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
    new_memory,
    number_kind,
)
from .terms import store
from .writes import assign, store_readers

# What is known of an index. In `found` come the key for NumPy, then these counts of its items.
_KEY, _INTEGERS, _ARRAYS, _ITEMS = range(4)
_COPIED = 2**13  # elements from which a copy is worth sharing out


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


@subroutine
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
def _whole_mask(args: Runtime, memory: int, index: int) -> int:
    """Return an index's NumPy array if it is a mask for each element of another, and both suit `masks`."""
    mask = content_of(args, index) if py.type_of(index) == args.array_type else 0
    if (
        not (mask and memory)
        or py.type_of(mask) != args.ndarray_type
        or py.type_of(memory) != args.ndarray_type
    ):
        return 0
    suits = not py.type_number(py.dtype_of(mask)) and 0 < py.rank(mask) == py.rank(memory)
    for axis in range(py.rank(mask) if suits else 0):
        suits &= py.sizes(mask)[axis] == py.sizes(memory)[axis]
    most = args.brief_mask if this_thread() == args.main_thread else args.brief
    return (
        mask if suits and py.flags(mask) & py.flags(memory) & py.C_ORDER and py.size_of(mask) <= most else 0
    )


@helper
def _packed(args: Runtime, memory: int, mask: int) -> int:
    size = few_room()
    size[0] = masks.count(py.data(mask), py.size_of(mask))
    packed = new_memory(args, 1, size, py.dtype_of(memory), False)
    if packed <= DECLINED:
        return packed
    if masks.move_all(args.board, args.move, memory, mask, packed, 0):
        return new_array(args, args.memory, packed, 0)
    py.decref(packed)
    return DECLINED


@helper
def _unpack(args: Runtime, variable: int, memory: int, mask: int, packed: int) -> int:
    outcome = store_readers(args, variable, memory, 0, False)
    if outcome == READY and not masks.move_all(args.board, args.move, memory, mask, packed, 1):
        return DECLINED
    if outcome == READY:
        count_write(args, variable)
    return outcome


@subroutine
def get(args: Runtime, array: int, index: int) -> int:
    """Return `array[index]`."""
    memory, variable, found = field(array, args.memory), field(array, args.variable), few_room()
    mask = _whole_mask(args, memory, index)
    if mask:
        return _packed(args, memory, mask) if is_idle(args, variable) else DECLINED
    if not memory or py.type_of(memory) != args.ndarray_type or not _read_index(args, index, memory, found):
        return DECLINED
    key, result = found[_KEY], DECLINED
    if found[_ARRAYS]:
        found[0] = memory
        if is_idle(args, variable) and enter(args, found, 1, True):
            result = adopt(args, leave(args, found, 1, True, py.get_item(memory, key)), False)
    elif found[_INTEGERS] == found[_ITEMS] == py.rank(memory):
        if is_idle(args, variable):
            number = py.get_item(memory, key)
            result = new_array(args, args.number, number, 0) if number else failure(args)
    elif not variable:
        result = give_variable(args, array)
    else:
        view = py.get_item(memory, key)
        result = new_array(args, args.memory, view, variable) if view else failure(args)
        if result > READY and py.type_of(index) == py.int_type():
            py.assign(array, args.last_row, py.new_weak_reference(result, 0))
            py.clear_error()
    py.decref(key)
    return result


@helper
def _copy_in(args: Runtime, variable: int, goal: int, key: int, content: int, is_quick: bool) -> int:
    """Have NumPy do `goal[key] = content`. If that `is_quick`, it neither warns nor releases the GIL."""
    outcome, held = store_readers(args, variable, goal, 0, True), few_room()
    held[0], held[1], held[2] = goal, content, variable
    if outcome != READY or not (is_quick or enter(args, held, 3, True)):
        return DECLINED if outcome == READY else outcome
    is_done = not py.set_item(goal, key, content)
    if is_done:
        count_write(args, variable)
    if is_quick:
        return READY if is_done else failure(args)
    return leave(args, held, 3, True, READY if is_done else 0)


@subroutine
def put(args: Runtime, array: int, index: int, value: int) -> int:
    """Do `array[index] = value`, and return READY."""
    memory, content, variable = content_of(args, array), content_of(args, value), field(array, args.variable)
    if not (content and memory) or py.type_of(memory) != args.ndarray_type:
        return DECLINED
    if not py.flags(memory) & py.WRITABLE or (is_complex(args, content) and not is_complex(args, memory)):
        return DECLINED
    if not variable:
        return give_variable(args, array)
    found, mask = few_room(), _whole_mask(args, memory, index)
    if mask and py.type_of(content) == args.term_type:
        return store(args, value)
    if mask and py.type_of(content) == args.ndarray_type and py.dtype_of(content) == py.dtype_of(memory):
        is_apart = variable != field(value, args.variable) and variable != field(index, args.variable)
        if is_apart and py.rank(content) == 1 and py.flags(content) & py.C_ORDER:
            return _unpack(args, variable, memory, mask, content)
    if not _read_index(args, index, memory, found):
        return DECLINED
    key, kind, dtype = found[_KEY], py.type_of(content), py.dtype_of(memory)
    is_array, is_term = kind == args.ndarray_type, kind == args.term_type
    is_own = is_array and field(value, args.variable) == variable
    is_double = kind == py.float_type() and py.type_number(dtype) == py.FLOAT64
    is_exact = py.dtype_of(content) == dtype if is_array else is_double or kind == py.scalar_type(dtype)
    is_element = found[_INTEGERS] == found[_ITEMS] == py.rank(memory)
    goal = py.owned(memory) if found[_ARRAYS] or is_element else py.get_item(memory, key)
    outcome, part = DECLINED, 0  # the second is an index of `goal`, if NumPy is to assign
    if not goal:
        outcome = failure(args)
    elif found[_ARRAYS] and is_term:
        outcome = store(args, value)
    elif found[_ARRAYS]:
        part = key if not is_own and (is_exact or kind == py.int_type()) else 0
    elif is_element:
        part = 0 if is_term or (is_array and py.rank(content)) else key
    elif is_own and py.is_same(content, goal):
        outcome = READY  # `a[i] += x` ends by assigning the updated view to itself
    elif is_own and py.type_of(index) == py.int_type():
        outcome = DECLINED  # it may be a part of a shuffle
    elif is_term or (is_array and is_exact and py.size_of(goal) >= _COPIED):
        outcome = assign(args, value, content, variable, goal)
    elif py.size_of(goal) <= args.brief:
        part = py.ellipsis()
    if part:
        outcome = _copy_in(args, variable, goal, part, content, is_element and is_exact and not is_array)
    py.decref(goal)
    py.decref(key)
    return outcome
