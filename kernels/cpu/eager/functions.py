"""Calling NumPy's functions, and replaying reductions, on small NDArrays that are idle."""

from ...arguments.eager import Replay, Runtime
from ...dsl.trace import helper, invoke, pointer_to, subroutine
from . import objects as py
from . import terms
from .operands import (
    DECLINED,
    READY,
    adopt,
    broadcast,
    content_of,
    enter,
    few_room,
    is_in_order,
    leave,
    new_array,
    new_memory,
    shape_room,
)

_SMALL = 2**14  # elements for which any function is brief
_MOST_ARGUMENTS = 8  # in a sequence
_replay_at = pointer_to(Replay)


@helper
def has_array(args: Runtime, things: list[int], count: int) -> bool:
    """Return whether any of some objects is an NDArray."""
    found = False
    for i in range(count):
        found |= py.type_of(things[i]) == args.array_type
    return found


@helper
def _for_numpy(args: Runtime, thing: int) -> int:
    """Return one argument as NumPy is to get it, if it is plain data or a small array in C order."""
    kind = py.type_of(thing)
    if thing == py.none() or kind == py.str_type() or kind == py.type_type() or kind == py.type_of(py.true()):
        return py.owned(thing)
    content = content_of(args, thing)
    if content and py.type_of(content) == args.term_type:
        return terms.store(args, thing)
    if content and py.type_of(content) == args.ndarray_type:
        is_small = py.rank(content) > 0 and py.size_of(content) <= _SMALL
        content = content if is_small and is_in_order(content) else 0
    return py.owned(content) if content else DECLINED


@subroutine
def call(args: Runtime, function: int, given: int, keywords: int) -> int:
    """Return what a function of NumPy's gives for a tuple of arguments, each of which may be a sequence."""
    arguments, result, is_ours = py.new_tuple(py.length(given)), READY, False
    for i in range(py.length(given) if arguments else 0):
        thing = py.items(given)[i]
        is_list = py.type_of(thing) == py.list_type()
        is_sequence = is_list or py.type_of(thing) == py.tuple_type()
        count = py.length(thing) if is_sequence else 1
        if count > _MOST_ARGUMENTS:
            result = DECLINED
        elif is_sequence:
            py.items(arguments)[i] = py.new_tuple(count)
            result = READY if py.items(arguments)[i] else 0
        for j in range(count if result == READY else 0):
            part = thing if not is_sequence else py.list_items(thing)[j] if is_list else py.items(thing)[j]
            is_ours |= py.type_of(part) == args.array_type
            part = _for_numpy(args, part)
            if part <= READY:
                result = part
                break
            py.items(py.items(arguments)[i] if is_sequence else arguments)[j if is_sequence else i] = part
        if result != READY:
            break
    nothing = few_room()
    if arguments and result == READY:
        result = DECLINED
        if is_ours and enter(args, nothing, 0, True):
            result = py.call_with_keywords(function, arguments, keywords)
            result = adopt(args, leave(args, nothing, 0, True, result))
    py.decref(arguments)
    return result if arguments else 0


@helper
def _layout_of(array: int) -> int:
    """Return the tuple of a NumPy array's dtype, sizes and strides."""
    rank, key = py.rank(array), py.new_tuple(1 + 2 * py.rank(array))
    if not key:
        return 0
    py.items(key)[0] = py.owned(py.dtype_of(array))
    for axis in range(rank):
        py.items(key)[1 + axis] = py.new_int(py.sizes(array)[axis])
        py.items(key)[1 + rank + axis] = py.new_int(py.strides(array)[axis])
    if py.has_error():
        py.decref(key)
        return 0
    return key


@subroutine
def reduce(args: Runtime, table: int, array: int) -> int:
    """Return the reduction of an NDArray from a table of `executor.array.reducing`, or None for a miss."""
    memory, sizes = content_of(args, array), shape_room()
    if memory and py.type_of(memory) == args.term_type:
        sizes[0] = 0
        return terms.store(args, array) if broadcast(args, sizes, memory) < args.fused_reduction else DECLINED
    if not memory or py.type_of(memory) != args.ndarray_type or not py.flags(memory) & py.ALIGNED:
        return DECLINED
    key = _layout_of(memory)
    if not key:
        return 0
    found = py.look_up(table, key)
    py.decref(key)
    if not found or py.type_of(found) != py.tuple_type():
        return DECLINED if found == py.none() else py.owned(py.none())
    replay = _replay_at(py.data(py.items(found)[0]))
    for axis in range(replay.rank):
        sizes[axis] = replay.sizes[axis]
    result = new_memory(args, replay.rank, sizes, replay.dtype)
    if result <= DECLINED:
        return result
    slots = py.new_tuple(2)
    if not slots:
        py.decref(result)
        return 0
    py.items(slots)[0], py.items(slots)[1] = py.owned(memory), result
    has_failed = invoke(replay.alone, replay.control, replay.steps, slots)
    made = DECLINED if has_failed else new_array(args, args.memory, py.owned(result), 0)
    py.decref(slots)
    if made > READY and not replay.rank:
        py.assign(made, args.is_scalar, py.owned(py.true()))
    return made
