"""Calling NumPy's functions, and replaying programs, on NDArrays that are idle."""

from ...arguments.eager import MOST_AXES, Replay, Runtime
from ...arguments.replay import CALL, CALLS, SCRATCH
from ...dsl.trace import helper, invoke, pointer_to, subroutine, words
from . import objects as py
from . import terms
from .board import INVITE, SHARE, SHARED, choose_way, note_end, share
from .operands import (
    DECLINED,
    READY,
    TERM,
    adopt,
    ask_python,
    broadcast,
    content_of,
    enter,
    few_room,
    field,
    give_variable,
    is_in_order,
    leave,
    new_array,
    new_memory,
    shape_room,
)
from .writes import term_of_memory

_SMALL = 2**14  # elements for which any function is brief
_MOST_ARGUMENTS = 8  # in a sequence
# Nanoseconds of a step whose threads take each other's tiles. It is less than for a loop, since a reduction
# or a product writes little that would have to move between their caches.
_UNEVEN = 60_000
_MOST_OPERANDS = 4
_CALL_BYTES = 8 * len(CALL)
_replay_at, _key_room = pointer_to(Replay), py.room(_MOST_OPERANDS * (2 + 2 * MOST_AXES))
_ITS_OWN = py.C_ORDER | py.OWNS_DATA | py.ALIGNED | py.WRITABLE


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
        content = content if is_small and is_in_order(content, False) else 0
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
            result = adopt(args, leave(args, nothing, 0, True, result), False)
    py.decref(arguments)
    return result if arguments else 0


@helper
def roll(args: Runtime, array: int, shifts: int) -> int:
    """Return an NDArray's roll, put off, if it has memory in C order. There is a shift for each axis."""
    memory, variable = content_of(args, array), field(array, args.variable)
    if not memory or py.type_of(memory) != args.ndarray_type or not py.flags(memory) & py.C_ORDER:
        return DECLINED
    if not variable:
        return give_variable(args, array)
    size = py.size_of(memory)
    if (
        size < args.deferred
        or py.size_of(shifts) != py.rank(memory)
        or py.slot(variable, args.shared) != py.false()
    ):
        return DECLINED
    term = term_of_memory(args, memory, variable, py.none())
    if term <= DECLINED:
        return term
    leaf = py.allocate(args.rolled_type, 2)
    if not leaf:
        py.decref(term)
        return 0
    py.items(leaf)[0], py.items(leaf)[1] = memory, py.owned(shifts)  # the first with the term's reference
    py.items(py.items(term)[TERM.leaves])[0] = leaf
    return terms.put_off(args, term, size)


@helper
def _layouts_of(arrays: list[int], count: int) -> int:
    """Return the bytes of some NumPy arrays' numbers of dtype, ranks, sizes and strides."""
    key, place = _key_room(), 0
    for i in range(count):
        rank = py.rank(arrays[i])
        key[place], key[place + 1] = py.type_number(py.dtype_of(arrays[i])), rank
        for axis in range(rank):
            key[place + 2 + axis] = py.sizes(arrays[i])[axis]
            key[place + 2 + rank + axis] = py.strides(arrays[i])[axis]
        place += 2 + 2 * rank
    return py.new_bytes(py.address(key), 8 * place)


@helper
def _share_steps(board: int, program: Replay) -> None:
    """Run a program's steps one after the other, and offer the tiles of each long one at the board."""
    control = words(program.control)
    for step in range(program.steps):
        call = words(control[CALLS] + _CALL_BYTES * step)
        kernel, own, tiles = call[CALL.kernel], call[CALL.args], call[CALL.tiles]
        cost = tiles * call[CALL.tile_cost]
        if tiles > 1 and cost > SHARED:
            share(board, kernel, own, tiles, control[SCRATCH], cost > _UNEVEN)
        else:
            for tile in range(tiles):
                invoke(kernel, own, tile, control[SCRATCH])


@helper
def _run(args: Runtime, program: Replay, arrays: list[int]) -> int:
    if not terms.may_keep_gil(args, program.cost):
        return DECLINED
    way = choose_way(args.board, program.cost)
    if way == INVITE:
        return ask_python(args.invite, py.new_int(program.cost))
    sizes, rank, count = shape_room(), len(program.sizes), len(program.operands)
    for axis in range(rank):
        sizes[axis] = program.sizes[axis]
    result = new_memory(args, rank, sizes, program.dtype, False)
    if result <= DECLINED:
        return result
    slots = py.new_tuple(count + 1)
    if not slots:
        py.decref(result)
        return 0
    for i in range(count):
        py.items(slots)[i] = py.owned(arrays[program.operands[i]])
    py.items(slots)[count] = result
    invoke(program.alone, program.control, 0 if way == SHARE else program.steps, slots)
    if way == SHARE:  # and so far only the addresses have been patched in
        _share_steps(args.board, program)
    if program.cost > SHARED:
        note_end(args.board)
    made = new_array(args, args.memory, py.owned(result), 0)
    py.decref(slots)
    if made > READY and not rank:
        py.assign(made, args.is_scalar, py.owned(py.true()))
    return made


@subroutine
def replay(args: Runtime, table: int, operands: list[int], count: int, miss: int) -> int:
    """Return an op's result for some NDArrays by a table of `array.replays`, or `miss` if that lacks them."""
    arrays, sizes = few_room(), shape_room()
    if count > _MOST_OPERANDS:
        return DECLINED
    for i in range(count):
        operand, sizes[0] = operands[i], 0
        memory = arrays[i] = content_of(args, operand)
        if memory and py.type_of(memory) == args.term_type:
            is_small = broadcast(args, sizes, memory) < args.fused_reduction
            return terms.store(args, operand) if is_small else DECLINED
        if not memory or py.type_of(memory) != args.ndarray_type or not py.flags(memory) & py.ALIGNED:
            return DECLINED
    key = _layouts_of(arrays, count)
    if not key:
        return 0
    found = py.look_up(table, key)
    py.decref(key)
    if not found or py.type_of(found) != py.tuple_type():
        return DECLINED if found == py.none() or miss == DECLINED else py.owned(miss)
    return _run(args, _replay_at(py.data(py.items(found)[0])), arrays)


@helper
def reduce(args: Runtime, given: list[int]) -> int:
    """As `replay`, given an NDArray, an op's name, an axis, `keepdims`, and the tables by those three."""
    name, axis, keepdims = given[1], given[2], given[3]
    is_plain = py.type_of(axis) == py.int_type() or axis == py.none()
    if not is_plain or py.type_of(keepdims) != py.type_of(py.true()):
        return DECLINED
    pair = py.look_up(given[4], name)
    table = py.look_up(py.items(pair)[1 if keepdims == py.true() else 0], axis) if pair else 0
    return replay(args, table, given, 1, DECLINED) if table else DECLINED


@helper
def release(args: Runtime, array: int, references: int) -> int:
    """Return the memory of an NDArray that has only so many references, if nothing else has that memory."""
    if py.type_of(array) != args.array_type or py.references(array) != references:
        return DECLINED
    memory = field(array, args.memory)
    if not memory or field(array, args.variable) or py.type_of(memory) != args.ndarray_type:
        return DECLINED
    is_only = py.references(memory) == 1 and py.flags(memory) & _ITS_OWN == _ITS_OWN
    return py.owned(memory) if is_only else DECLINED
