"""The arguments of the kernels that fit a program's tables to new sizes.

All work on one block of int64 cells, whose address they get in the place of scratch memory.
"""

from typing import NamedTuple

from .declaration import Arguments


class Instruction(NamedTuple):
    """One operation of a tape, as five int32. The other fields are numbers of cells."""

    operation: int
    result: int
    a: int
    b: int = 0
    c: int = 0


INSTRUCTION = Instruction(*range(5))  # the column numbers by name

# On integers: a * b + c; a // b; a % b; the smaller; the larger; b if a < 0 else c
MULTIPLY_ADD, DIVIDE, REMAINDER, MIN, MAX, SELECT = range(6)
# Guards, which stop the tape unless a == 0, a != 0 or a >= 0; and a stop for Python to fill in the result
IS_ZERO, IS_NOT_ZERO, IS_NOT_NEGATIVE, CALL_PYTHON = range(6, 10)
# Conversions, and operations on cells that hold a float64
TO_FLOAT, TRUNCATE, FLOAT_ADD, FLOAT_SUBTRACT, FLOAT_MULTIPLY, FLOAT_DIVIDE, FLOAT_MIN, FLOAT_MAX = range(
    10, 18
)
BEST_CUT = 18  # `cuts.best_cut` of the nine cells from a on
CALL_KERNEL = 19  # the kernel at a, with the arguments at b
ROOM_FOR = 20  # `growth.room_for` of a

LONGEST_TIME = 2**50  # nanoseconds, at which costs are capped so that their sums fit


class StageRow(NamedTuple):
    """A stage's steps, and what `group` finds for them."""

    first_step: int
    end_step: int
    is_native: int
    first_unit: int = 0
    end_unit: int = 0
    threads: int = 1  # how many its work can keep busy


class Totals(NamedTuple):
    """What `group` finds for the whole program."""

    threads: int
    scratch: int  # bytes for each thread
    counter_bytes: int
    needs: int  # the address of the list of needs
    room: int  # for them
    listed: int  # how many there are, which may be more than there was room for


STAGE, TOTALS = StageRow(*range(6)), Totals(*range(6))


class Load(Arguments, kernels=["sizing.load"]):
    """What a frame's tables are made from. The kernel's `tile` is the address of its control block."""

    # The addresses of the words as far as they are fixed; of int32 pairs of a word and the cell to add to it;
    # and of the int32 numbers of the words that are offsets into the arena
    words: int
    fills: int
    in_arena: int
    word_count: int
    fill_count: int
    arena_count: int
    # The cells at which the other tables start, and end
    calls: int
    patches: int
    units: int
    end: int
    totals: int


class Lists(Arguments):
    """Lists of integers, end to end: list `i` is `items[starts[i] : starts[i + 1]]`. Both are addresses."""

    starts: int
    items: int


class Group(Arguments, kernels=["sizing.group"]):
    """What steps are grouped into units by. A piece is a lifetime in the host's arena."""

    step_needs: Lists  # the steps that each step must follow, whatever memory they share
    piece_users: Lists  # the step that first writes each piece, then those after which it is free
    step_count: int
    stage_count: int
    piece_count: int
    cores: int
    cheap: int  # nanoseconds: handing less than this to another core costs more than it saves
    per_worker: int  # nanoseconds of work that pay for waking a worker
    counters: int  # the byte of a frame's tables at which its counters start
    # The rest are the numbers of the cells at which tables start. These are read:
    costs: int
    scratches: int
    offsets: int
    ends: int
    # and these are written, or completed:
    calls: int
    stages: int
    units: int
    totals: int
    work: int  # three cells for each step, and four for each piece and for two more
