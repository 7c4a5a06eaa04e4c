"""The driver that walks any reduction's index space, and the kernels that it hands blocks to.

The driver is compiled once for all reductions and dtypes, and calls other kernels by their addresses: a
worker, which folds a block into the states of its results; a loader, for blocks that cannot be read in place;
and a loop that stores each result. The last two are elementwise `rows` kernels.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from ..arguments import elementwise
from ..arguments.elementwise import Operand
from ..arguments.reductions import (
    ABREAST,
    COLUMNS,
    FINISH,
    FOLD_SCRATCH,
    MERGE,
    ROWS,
    ROWS_ABREAST,
    Drive,
    Job,
    ReduceOptions,
)
from ..dsl.blocks import (
    AHEAD,
    AHEAD_IN_EACH,
    Abreast,
    Block,
    Columns,
    Later,
    Rows,
    Vecs,
    loop,
    vector_lanes,
    when,
)
from ..dsl.memory import Memory
from ..dsl.record import Record
from ..dsl.reducers import REDUCERS
from ..dsl.simd import Vec, constant, smaller, where
from ..dsl.trace import helper, invoke, pointer_to, traced_kernel, words
from ..jit.target import Target

_LONG_ROW = 1024  # bytes

_Loop = elementwise.Rows
_loop_at = pointer_to(_Loop)


@helper
def _locate(args: Drive, is_chunk: bool, index: int, at: list[int], count: int) -> int:
    """Move `count` addresses in `at` to a chunk, or else to a block of one. Return its width or its depth."""
    axes, first, end = args.axes, 0 if is_chunk else args.kept, args.kept if is_chunk else len(args.axes)
    run, runs = args.width if is_chunk else args.depth, args.kept_runs if is_chunk else args.runs
    size, is_dealt = axes[first].size, args.is_dealt != 0 and is_chunk != (args.task == COLUMNS)
    rest, start = 0, index
    if index >= runs:
        rest, start = divmod(index, runs)
    length = run - (start + (run - 1) * runs >= size) if is_dealt else min(run, size - start * run)
    position = start if is_dealt else start * run
    for axis in range(first, end):
        if axis > first:
            rest, position = divmod(rest, axes[axis].size)
        steps = axes[axis].steps
        for operand in range(count):
            at[operand] += position * steps[operand]
    return length


def drive(unit: Target) -> Callable[..., int]:
    """Return the kernel that folds one part of the reduced axes into the states of some chunks of results.

    It follows each operand, which are the inputs, the position and the outputs, by an address. Scratch memory
    holds in turn: the worker's part, those addresses for the chunk and for the block, the loader's arguments,
    the states, and a loaded block or the finished results.
    """

    def kernel(args: Drive, tile: int, scratch: int) -> int:
        inputs, outputs, chunks = args.inputs, args.outputs, args.chunks
        position = len(inputs)  # its number among the operands
        operands = position + 1 + len(outputs)
        own = scratch + FOLD_SCRATCH
        chunk_at, block_at, load = words(own), words(own + 8 * operands), _loop_at(own + 16 * operands)
        states = scratch + args.state_offset
        staging = states + args.state_bytes
        job = Job(
            data=0, row_step=0, following=args.following, size=0, count=0, states=states,
            field_step=args.field_step, seen=0, position=0, element_step=args.element_step,
            result_step=args.result_step, options=args.options,
        )  # fmt: skip
        part, group = divmod(tile, (chunks + args.tile_chunks - 1) // args.tile_chunks)

        for chunk in range(group * args.tile_chunks, min((group + 1) * args.tile_chunks, chunks)):
            for i in range(len(inputs)):
                chunk_at[i] = inputs[i].address
            chunk_at[position] = args.position
            for i in range(len(outputs)):
                chunk_at[position + 1 + i] = outputs[i].address
            count = _locate(args, True, chunk, chunk_at, operands)
            if args.accumulator:
                states = args.accumulator + (part * chunks + chunk) * args.state_bytes
            job.count, job.states, job.seen = count, states, 0

            for block in range(part * args.part_blocks, min((part + 1) * args.part_blocks, args.blocks)):
                for i in range(position + 1):
                    block_at[i] = chunk_at[i]
                size = _locate(args, False, block, block_at, position + 1)
                job.data, job.size, job.position = block_at[0], size, block_at[position]
                job.row_step = inputs[0].row_step
                if args.loader:
                    load.length, load.count = (count, size) if args.task == COLUMNS else (size, count)
                    job.data, job.row_step = staging, load.length * args.item
                    for i in range(len(inputs)):
                        load.operands[i] = inputs[i]
                        load.operands[i].address = block_at[i]
                    load.operands[len(inputs)] = Operand(address=staging, step=1, row_step=job.row_step)
                    invoke(args.loader, load, 0, 0)
                invoke(args.worker, job, args.task, scratch)
                job.seen += size

            for slot in range(1, args.slots):
                job.data = states + slot * chunks * args.state_bytes
                invoke(args.worker, job, MERGE, scratch)

            results = staging if args.finishes else states
            if len(outputs) and args.finishes:
                job.data = staging
                invoke(args.worker, job, FINISH, scratch)
            for i in range(len(outputs)):
                source = Operand(address=results + outputs[i].result * args.field_step, step=1, row_step=0)
                goal = Operand(address=chunk_at[position + 1 + i], step=outputs[i].step, row_step=0)
                invoke(outputs[i].store, _Loop(length=count, count=1, operands=(source, goal)), 0, 0)
        return 0

    return kernel


def reduce(unit: Target, name: str, dtype_name: str, fields: int) -> Callable[..., int]:
    """Return the worker of one reduction. Its options are `ReduceOptions`.

    States and results are padded to whole vectors, so only the elements are read under a mask.
    """
    dtype = np.dtype(dtype_name)
    reducer = REDUCERS[name](dtype)
    reducer.has_busy_adders = unit.is_zen
    if len(reducer.fields) != fields:
        raise RuntimeError(
            f"a state of {name} has {len(reducer.fields)} fields, but there is room for {fields}"
        )
    narrow, group, item = vector_lanes(unit.width, dtype), unit.width // 8, dtype.itemsize
    wide = min(64, narrow * (4 if fields == 1 else 2 if fields <= 4 else 1))  # as the registers allow
    abreast = min(ABREAST, group)
    finished = group * (4 if fields == 1 else 1)  # results at a time
    # A shorter row costs less to gather into one lane than to add up across several.
    short = 12 if fields == 1 or reducer.double else 24
    # A late Zen reads one stream fastest, and gains nothing by fetching far ahead into its second level.
    fetches_near = fields == 1 or unit.is_late_zen  # with little arithmetic, the next block is too far ahead
    locality, masks = 3 if fetches_near else 2, unit.masks(dtype)

    def work(job: Record, task: Vec, scratch: Vec) -> None:
        def read(address: Vec, start: Vec, lanes: int) -> Vecs:
            kinds = enumerate(reducer.fields)
            return [Memory(address + job.field_step * i, kind).load(start, lanes) for i, kind in kinds]

        def write(address: Vec, start: Vec, values: Vecs) -> None:
            for i, value in enumerate(values):
                Memory(address + job.field_step * i, value.dtype).store(start, value)

        def absorb(block: Block, start: Vec) -> None:
            def after_earlier(*state: Vec) -> Vecs:
                return reducer.merge(read(job.states, start, block.lanes), state)

            state = reducer.summarise(block, job.position, job.element_step)
            write(job.states, start, when(job.seen != 0, after_earlier, state))

        def some_rows(start: Vec) -> None:
            address, count = job.data + start * job.row_step, smaller(job.count - start, group)
            manner = scratch, not unit.is_late_zen, reducer.breadth
            absorb(Rows(dtype, address, job.row_step, job.size, count, group, *manner), start)

        def rows_abreast(start: Vec) -> None:
            address, count = job.data + start * job.row_step, smaller(job.count - start, abreast)
            absorb(Abreast(dtype, address, job.row_step, job.size, count, group, scratch), start)

        def short_rows(start: Vec) -> None:
            """Give each row a lane, as if it were a column."""
            address, count, lanes = job.data + start * job.row_step, job.count - start, 2 * group
            step, apart = constant(item, "int64"), job.row_step >> item.bit_length() - 1
            later = Later(address + AHEAD, step * lanes, locality)
            absorb(Columns(dtype, address, step, job.size, count, lanes, later, apart), start)

        def later_columns(start: Vec, count: Vec) -> Later:
            """Return as much of the next block, or else what comes a little further along the rows."""
            offset, length, following = start * item, job.count * item, job.following
            adjoin = job.row_step == length
            is_along = ~adjoin & (job.seen == 0)  # the first block may have no next one
            is_one_stream = adjoin & (job.row_step < AHEAD // 2)
            if fetches_near:
                is_along |= (length >= _LONG_ROW) & ~is_one_stream
            near = offset + AHEAD_IN_EACH
            near = where(near < length, near, near - length + following)
            far = following + offset * where(is_one_stream, job.size, 1)
            step = where(is_one_stream, count * item, job.row_step)
            # With nothing to fetch, one line is asked for again and again, which is cheaper than a branch.
            first, step = (where(following == 0, 0, x) for x in (where(is_along, near, far), step))
            return Later(job.data + first, step, locality)

        def some_columns(start: Vec, count: Vec, lanes: int) -> None:
            address, later = job.data + start * item, later_columns(start, smaller(count, lanes))
            absorb(Columns(dtype, address, job.row_step, job.size, count, lanes, later, masks=masks), start)

        def all_columns() -> None:
            bulk = job.count & -wide
            loop(bulk, wide, lambda start: some_columns(start, constant(wide, "int64"), wide))
            rest = job.count - bulk
            if wide > 2 * narrow:  # one vector for them all, since each has to wait for its own sums
                sizes = sorted({0, group, narrow, 2 * narrow, wide})
                for fewer, lanes in itertools.pairwise(sizes):
                    when((rest > fewer) & (rest <= lanes), functools.partial(some_columns, bulk, rest, lanes))
            else:
                loop(rest, narrow, lambda start: some_columns(bulk + start, rest - start, narrow))

        def merge(start: Vec) -> None:
            ours, theirs = read(job.states, start, group), read(job.data, start, group)
            write(job.states, start, reducer.merge(ours, theirs))

        def finish(start: Vec) -> None:
            write(job.data, start, reducer.finish(read(job.states, start, finished), divisor, root))

        options = Record(ReduceOptions, job.options)
        divisor, root = options.divisor, options.root != 0
        when((task == ROWS) & (job.size >= short), lambda: loop(job.count, group, some_rows))
        when((task == ROWS) & (job.size < short), lambda: loop(job.count, 2 * group, short_rows))
        if fields == 1 and not unit.is_late_zen:
            when(task == ROWS_ABREAST, lambda: loop(job.count, abreast, rows_abreast))
        when(task == COLUMNS, all_columns)
        when(task == MERGE, lambda: loop(job.count, group, merge))
        when(task == FINISH, lambda: loop(job.count, finished, finish))

    return traced_kernel(Job, work)
