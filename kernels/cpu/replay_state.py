"""The block of words through which Python and the replay kernels talk."""

LINE = 64  # bytes between counters that different threads write
AGAIN = -1  # the owner's budget is spent: it should call again

# Positions in the block
CALLS, UNITS, NEEDS = 0, 1, 2  # addresses of the tables
PATCHES, PATCH_COUNT = 3, 4  # (where, which array, offset) for each address that changes between runs
SCRATCH, SCRATCH_STEP, SEATS = 5, 6, 7
TRACE, CLOCK = 8, 9  # (start, end) for each call and seat, or 0
CROWD, CORES = 10, 11  # the address of the count of threads in any shared replay, and its limit
BUDGET = 12  # rough nanoseconds that the owner may stay away from Python
CALL, TILE = 13, 14  # the cursor of a replay on one thread
FIRST_UNIT, END_UNIT = 15, 16
STOP = 24  # nonzero ends a shared replay; above zero it is 1 + the call that failed
EPOCH, INSIDE = 32, 33
SIZE = 40
