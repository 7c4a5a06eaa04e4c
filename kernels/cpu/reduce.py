"""The driver that walks any reduction's index space, and the kernels that it hands blocks to.

The driver is compiled once. It reaches by their addresses the worker, which knows the reduction and the
dtype, and the `rows` loops that load blocks which cannot be read in place and that store the results.
"""

from typing import Any, NamedTuple

import numpy as np

from ..dsl.blocks import Block, Columns, Rows, Vecs, loop, smaller, vector_lanes, when
from ..dsl.memory import Memory
from ..dsl.reducers import REDUCERS
from ..dsl.simd import Vec, builders, constant
from ..dsl.trace import helper, invoke, traced, unpacker, words
from ..jit.target import Target

# What a worker is asked to do, in the place of a tile number.
ROWS, COLUMNS, MERGE, FINISH = range(4)


class Job(NamedTuple):
    """A worker's arguments."""

    data: Any  # the block; for MERGE the other states; for FINISH where the results go
    row_step: Any  # bytes
    size: Any  # elements for each result
    count: Any  # results
    states: Any
    field_step: Any  # bytes between fields of the states, and between results
    seen: Any  # elements that the states already hold, for each result
    place: Any  # the block's first position, and its steps from element to element and result to result
    element_step: Any
    result_step: Any
    options: Any  # the address of the words that belong to the worker


(
    _DATA,
    _ROW_STEP,
    _SIZE,
    _COUNT,
    _STATES,
    _FIELD_STEP,
    _SEEN,
    _PLACE,
    _ELEMENT_STEP,
    _RESULT_STEP,
    _OPTIONS,
) = range(len(Job._fields))
_HEADER = 19
_JOB = Rows.SCRATCH  # where the driver's own part of the scratch memory starts


def read_job(args: Memory) -> Job:
    """Return a worker's arguments in traced code."""
    return Job(*[args[i] for i in range(len(Job._fields))])


@traced
def _address_of(memory: Memory, index: Vec) -> Vec:
    return Vec(builders[-1].ptrtoint(memory.at(index), index.value.type), "int64")


@helper
def _locate(layout: Any, operands: int, rank: int, axes: Any, index: int, run: int, at: Any) -> int:
    """Move the addresses in `at` to run number `index` of some axes, and return that run's length.

    The first of the axes is cut into runs of `run`. `layout` holds the sizes, then for each operand its
    address, item size and strides.
    """
    first, end = axes
    rest, start = divmod(index, (layout[first] + run - 1) // run)
    start *= run
    position = start
    for axis in range(first, end):
        if axis > first:
            rest, position = divmod(rest, layout[axis])
        for operand in range(operands):
            entry = rank + operand * (rank + 2)
            at[operand] += position * layout[entry + 1] * layout[entry + 2 + axis]
    return min(run, layout[first] - start)


def drive(unit: Target) -> Any:
    """Return the kernel that folds one part of the reduced axes into the states of some chunks of results.

    After the header come eight words of options for the worker, a result number and a `rows` loop for each
    output, and the layout. Its axes are the kept ones, then the reduced ones, each innermost first; its
    operands are the inputs, the position and the outputs. The accumulator holds states by slot and chunk.
    """
    unpack = unpacker(_HEADER)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        values = unpack(args)
        worker, loader, inputs, outputs, kept, rank, columns, item, width, depth = values[:10]
        chunks, tile_chunks, blocks, part_blocks, accumulator, slots, state_bytes, field_step, room = values[
            10:
        ]
        operands = inputs + 1 + outputs
        stores = words(_address_of(args, _HEADER + 8))
        layout = words(_address_of(stores, 2 * outputs))
        job = words(scratch + _JOB)
        base = words(_address_of(job, 16))
        at = words(_address_of(base, operands))
        table = words(_address_of(at, operands))
        staging = scratch + room + state_bytes  # a loaded block, or finished results
        along, between = (0, kept) if columns else (kept, 0)
        job[_FIELD_STEP] = field_step
        job[_ELEMENT_STEP] = layout[rank + inputs * (rank + 2) + 2 + kept]
        job[_RESULT_STEP] = layout[rank + inputs * (rank + 2) + 2]
        job[_OPTIONS] = _address_of(args, _HEADER)
        part, group = divmod(tile, (chunks + tile_chunks - 1) // tile_chunks)

        for chunk in range(group * tile_chunks, min((group + 1) * tile_chunks, chunks)):
            for operand in range(operands):
                base[operand] = layout[rank + operand * (rank + 2)]
            count = _locate(layout, operands, rank, (0, kept), chunk, width, base)
            states = accumulator + (part * chunks + chunk) * state_bytes if accumulator else scratch + room
            job[_COUNT], job[_STATES], job[_SEEN] = count, states, 0

            for block in range(part * part_blocks, min((part + 1) * part_blocks, blocks)):
                for operand in range(inputs + 1):
                    at[operand] = base[operand]
                size = _locate(layout, inputs + 1, rank, (kept, rank), block, depth, at)
                job[_DATA], job[_ROW_STEP] = at[0], layout[rank + 2 + between] * item
                if loader:
                    table[0], table[1] = (count, size) if columns else (size, count)
                    for operand in range(inputs):
                        entry = rank + operand * (rank + 2)
                        table[2 + 3 * operand] = at[operand]
                        table[3 + 3 * operand] = layout[entry + 2 + along]
                        table[4 + 3 * operand] = layout[entry + 2 + between] * layout[entry + 1]
                    job[_DATA], job[_ROW_STEP] = staging, table[0] * item
                    table[2 + 3 * inputs] = staging
                    table[3 + 3 * inputs] = 1
                    table[4 + 3 * inputs] = job[_ROW_STEP]
                    invoke(loader, _address_of(table, 0), 0, 0)
                job[_SIZE], job[_PLACE] = size, at[inputs]
                invoke(worker, scratch + _JOB, COLUMNS if columns else ROWS, scratch)
                job[_SEEN] += size

            for slot in range(1, slots):
                job[_DATA] = states + slot * chunks * state_bytes
                invoke(worker, scratch + _JOB, MERGE, scratch)

            if outputs:
                job[_DATA] = staging
                invoke(worker, scratch + _JOB, FINISH, scratch)
            for output in range(outputs):
                operand = inputs + 1 + output
                table[0], table[1] = count, 1
                table[2], table[3] = staging + stores[2 * output] * field_step, 1
                table[5], table[6] = base[operand], layout[rank + operand * (rank + 2) + 2]
                invoke(stores[2 * output + 1], _address_of(table, 0), 0, 0)
        return 0

    return kernel


def reduce(unit: Target, name: str, dtype_name: str, fields: int) -> Any:
    """Return the worker of one reduction. Its options are a float64 divisor and whether to take a root.

    States and results are padded to whole vectors, so only the elements are read under a mask.
    """
    dtype = np.dtype(dtype_name)
    reducer = REDUCERS[name](dtype)
    if len(reducer.fields) != fields:
        raise RuntimeError(
            f"a state of {name} has {len(reducer.fields)} fields, but there is room for {fields}"
        )
    narrow, group = vector_lanes(unit, dtype), unit.width // 8
    wide = min(64, narrow * (4 if fields == 1 else 2 if fields <= 4 else 1))  # as the registers allow

    @traced
    def work(args: Memory, task: Vec, scratch: Vec) -> None:
        job = read_job(args)

        def read(address: Vec, start: Vec, lanes: int) -> Vecs:
            kinds = enumerate(reducer.fields)
            return [Memory(address + job.field_step * i, kind).load(start, lanes) for i, kind in kinds]

        def write(address: Vec, start: Vec, values: Vecs) -> None:
            for i, value in enumerate(values):
                Memory(address + job.field_step * i, value.dtype).store(start, value)

        def absorb(block: Block, start: Vec) -> None:
            def after_earlier(*state: Vec) -> Vecs:
                return reducer.merge(read(job.states, start, block.lanes), state)

            state = reducer.summarise(block, job.place, job.element_step)
            write(job.states, start, when(job.seen != 0, after_earlier, state))

        def some_rows(start: Vec) -> None:
            address, count = job.data + start * job.row_step, smaller(job.count - start, group)
            absorb(Rows(unit, dtype, address, job.row_step, job.size, count, scratch), start)

        def some_columns(start: Vec, count: Vec, lanes: int) -> None:
            address = job.data + start * dtype.itemsize
            absorb(Columns(unit, dtype, address, job.row_step, job.size, count, lanes), start)

        def all_columns() -> None:
            bulk = job.count & -wide
            loop(bulk, wide, lambda start: some_columns(start, constant(wide, "int64"), wide))
            rest = job.count - bulk
            loop(rest, narrow, lambda start: some_columns(bulk + start, rest - start, narrow))

        def merge(start: Vec) -> None:
            write(
                job.states, start, reducer.merge(read(job.states, start, group), read(job.data, start, group))
            )

        def finish(start: Vec) -> None:
            write(job.data, start, reducer.finish(read(job.states, start, group), divisor, root))

        divisor, root = Memory(job.options, "float64")[0], Memory(job.options, "int64")[1] != 0
        when(task == ROWS, lambda: loop(job.count, group, some_rows))
        when(task == COLUMNS, all_columns)
        when(task == MERGE, lambda: loop(job.count, group, merge))
        when(task == FINISH, lambda: loop(job.count, group, finish))

    def kernel(args: Any, task: int, scratch: int) -> int:
        work(args, task, scratch)
        return 0

    return kernel
