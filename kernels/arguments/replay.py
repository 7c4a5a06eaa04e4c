"""The arguments of the replay kernels: a control block, and the rows of three tables. All are int64.

But for `jump`, these kernels call the steps and are not steps themselves. Several threads update the
control block in place, so its words have named positions here, where a kernel would get a private copy of an
`Arguments`.
"""

from typing import NamedTuple

from .declaration import Address, Arguments, OptionalAddress

LINE = 64  # bytes between counters that different threads write
AGAIN = -1  # the caller's time is spent: it should let Python handle signals, and call again


class Call(NamedTuple):
    """A step: a kernel that is called once for each tile."""

    kernel: int
    args: int  # the address of its arguments
    tiles: int
    tile_cost: int  # nanoseconds
    target: int  # the call to go on from if the kernel returns nonzero, or -1 if that is a failure


class Patch(NamedTuple):
    """An argument that points into one of a run's arrays, and so is written anew for each run."""

    word: int  # its address
    slot: int  # which of the arrays
    offset: int


class Unit(NamedTuple):
    """What threads share out: the tiles of one call, or several cheap calls as a single tile."""

    first_call: int
    end_call: int
    tiles: int
    counters: int  # the address of a line with (tiles done, all claimed), then a line for each range
    ranges: int  # of tiles at most, each with its own count of those claimed
    first_need: int  # the span of NEEDS that lists the units which must be done first
    end_need: int
    padding: int = 0  # to a cache line


class Jump(Arguments, kernels=["replay.jump"]):
    """The test of a branch or a loop: `flag` is true, and any counter is below both `rounds` and `most`.

    It jumps forwards if the test fails. With `repeats`, it counts a round and jumps back if the test holds.
    """

    flag: Address  # bool
    counter: OptionalAddress  # int64
    rounds: OptionalAddress  # int64
    most: int
    repeats: int


# Each table's column numbers by name
CALL, PATCH, UNIT = Call(*range(5)), Patch(*range(3)), Unit(*range(8))

# Positions in the control block
CALLS, UNITS, NEEDS, PATCHES = 0, 1, 2, 3  # addresses of the tables
PATCH_COUNT = 4
SCRATCH, SCRATCH_STEP, THREADS = 5, 6, 7  # scratch memory, its bytes for each thread, and how many threads
TRACE = 8  # the address of (start, end) for each call and thread, or 0
COMMON, CORES = 10, 11  # the address of what all replays have in common, and the limit on its BUSY_THREADS
BUDGET = 12  # rough nanoseconds that the caller may stay away from Python
NEXT_CALL, NEXT_TILE = 13, 14  # where a replay on one thread goes on
FIRST_UNIT, END_UNIT = 15, 16  # what a shared replay runs
TABLES, ARENA = 17, 18  # the addresses of the frame's memory for its tables, and of its arena
FIRST_CALL = 19  # a replay on one thread ends at a jump to before this
HELPERS, THREAD_IDS = 20, 21  # how many workers a shared replay may have; the address of each thread's ident
RECALLS = 22  # the address of a word that changes when the engine wants its workers back
ORIGIN, NEXT_ORIGIN = 9, 23  # what claims are counted from in this shared replay, and in the next
STOP = 24  # nonzero ends a shared replay; above zero it is 1 + the call that failed
EPOCH = 32  # how often a shared replay has opened or closed, so it is odd while one is open
INSIDE, ARRIVED = 40, 41  # how many workers are in the replay, and how many have come to it
SIZE = 48

# Positions in the process's one common block
BUSY_THREADS = 0  # how many are in any shared replay
LATEST, OPENINGS = 8, 9  # the control block of the last to open, or 0 once it closes; how many have opened
LINGERING = 16  # how many workers are waiting for the next
JOINING = 17  # how many may be looking at LATEST's block
COMMON_SIZE = 24

OPEN, WORK, CLOSE, HELP = range(4)  # what the `shared` kernel is called to do
