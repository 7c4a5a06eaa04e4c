"""The arguments of the kernels that serve eager ops. They are not steps: they take Python's own objects.

An `Object` is the address of one, which whoever made the block keeps alive.
"""

from typing import NamedTuple

from .declaration import Arguments, Items, Rest
from .replay import LINE

Object = int
Offset = int  # of a slot in an instance, in bytes

MOST_STEPS, MOST_LEAVES = 64, 96  # of one formula
MOST_AXES = 64  # NumPy's limit
MOST_ORPHANS = 2  # arrays that only a deferred result keeps alive
LARGE = 2**17  # elements of a result for which those are counted, and bytes of one that counts
HUGE = 2**22  # elements from which there may be one fewer
MOST_RECENT = 256  # deferred results that are listed before they are filed by what they read
SURVIVORS = 16  # or if more than so many of them outlive many writes
MATRICES = 4  # times as many multiplications as with a vector does BLAS leave to one thread
CHEAP_STEPS = 2  # a deferred result of no more may be computed again for each use
SHORT_STEPS = 4  # a longer one that has a name is stored at its first use, which costs it little

# What `evaluate` returns. Unless that is DONE, it has written nothing.
DONE, MISFIT, WANTS_KERNEL, WANTS_HELP = range(4)


class Loop(Arguments, kernels=["eager.loops.evaluate"]):
    """A formula, for operands of any shapes. Its kernel gets a tuple of leaves and an array to fill.

    A leaf is a NumPy array, or a float or NumPy scalar, whose value follows its header. Or it is `rolled`: a
    tuple of an array and, as an array of int64, the shift along each of its axes.
    """

    rows: int  # the address of the `rows` kernel, or 0 until there is one
    table: int  # if that is `strips`, the address of its table
    walk: int  # the address of the `walk` kernel
    rolled_walk: int  # and of the one for rolled leaves
    rolled: Object  # their type
    board: int
    picoseconds: int  # for each element
    work: int  # elements so far
    most_work: int  # after which it wants a better kernel
    dtype: Object
    item: int  # bytes in an element of the result
    steps: int
    is_copy: int  # of one array, so that a formula has it as that array
    is_costly: int  # it should not be computed twice
    lowest: int  # the range of a Python int among its last op's operands
    highest: int
    leaf_count: int
    items: Rest[int]  # bytes in an element of each leaf, negated for a scalar


PER_HELPER = 20_000  # nanoseconds of a loop that can keep one more worker busy

# Positions on the board, where one thread at a time offers a walk's tiles to the workers that wait there
OWNERS, LAST_END, LEAD, NEXT_INVITATION, MOST_HELPERS, RECALLS = range(6)
EPOCH, WALK, WALK_ARGS, FIRST_TILE, END_TILE, RANGES, STEALS = range(8, 15)  # an open offer's epoch is odd
INSIDE, NUMBERS = 16, 17  # how many workers are in the offer, and how many have come to it
WAITING, INVITED = 24, 25  # how many are at the board, and how many were last asked to come
COUNTERS, MOST_RANGES = 32, 64  # a line for each range of tiles
BOARD_BYTES = 8 * COUNTERS + LINE * MOST_RANGES
SCRATCH_BYTES = 2**18  # that each worker at the board has


RECYCLED, KEPT_BLOCKS = 2**17, 64  # bytes from which a result's memory is kept for another, and how many are


class Block(Arguments):
    """Memory that no array has."""

    address: int
    size: int


class Pool(Arguments, kernels=["eager.memory.obtain", "eager.memory.give_back"]):
    """The blocks that are kept, from the oldest. The first four fields are of NumPy's own handler."""

    context: int
    malloc: int
    realloc: int
    free: int
    least: int  # bytes of a block
    most: int  # and of all
    users: int  # threads that are in one of the kernels. Only the first touches what follows.
    count: int
    held: int
    blocks: Rest[Block]


class Replay(Arguments):
    """A program with one result in C order, in a frame that is ready. None of its kernels can fail."""

    alone: int  # the address of that kernel
    control: int
    steps: int
    cost: int  # nanoseconds
    dtype: Object
    sizes: Items[int]
    operands: Items[int]  # the number of the one for each of its slots but the last


class Masked(Arguments, kernels=["eager.masks.move"]):
    """The elements that a mask picks from a whole array, and the same packed together. All are addresses."""

    whole: int
    mask: int
    packed: int
    starts: int  # for each tile and for the end, how many elements are picked before it
    item: int
    size: int
    tile: int
    unpacks: int  # 1 to write the whole array, and 0 to read it


class Term(NamedTuple):
    """Positions in the tuple that describes a deferred result."""

    form: int = 0
    leaves: int = 1
    variables: int = 2
    shape: int = 3
    layout: int = 4


# The kinds of number, as the values of `Runtime.numbers`
FLOAT, INT, COMPLEX, NUMPY_REAL, NUMPY_INTEGER, NUMPY_COMPLEX = range(1, 7)


class Method(Arguments):
    """An elementwise op or a product."""

    forms: Object  # a dict from the operands' keys to the form of the result
    function: Object  # NumPy's, if it computes small results, and otherwise 0
    on_complex: Object  # the same for complex operands
    on_numbers: Object  # a quicker one for NumPy's real scalars
    replays: Object  # for a product, its table of `array.replays`, and otherwise 0
    operands: int  # how many it takes


class Operator(Arguments):
    """One of NDArray's operators. The last two fields are its methods in Python."""

    method: int  # the address of a Method
    forward: Object
    reflected: Object


class Runtime(Arguments, kernels=["eager.methods.entries"]):
    """What the compiled methods of NDArray need to know."""

    array_type: Object
    term_type: Object
    rolled_type: Object
    ndarray_type: Object
    exception: Object  # not by its symbol, which numba redefines if a user imports that
    fortran: Object  # a tuple with the layout of a term in that order, for each rank
    numbers: Object  # a dict from the types of numbers to their kinds
    dtypes: int  # a bit for NumPy's number of each dtype that an NDArray may have
    # The slots of an NDArray
    memory: Offset
    number: Offset
    term: Offset
    variable: Offset
    is_scalar: Offset
    is_used: Offset
    last_row: Offset
    updates: Offset
    # Those of a variable, and of a form
    idle: Offset
    shared: Offset
    owner: Offset
    version: Offset
    last_write: Offset
    readers: Offset
    nbytes: Offset
    made: Offset
    loop: Offset
    # The engine's
    gate: int
    acquire: Object
    release: Object
    next_number: Object
    recent: Object
    by_variable: Object
    main_thread: int
    blank: Object  # a variable as `written_var` makes it, and the bytes of that object
    blank_size: int
    last_made: int
    bytes_made: int
    smallest: int
    out: Object  # the names of the keywords in a call with that one
    # Functions
    quiet: Object  # a context in which NumPy does not warn
    recycling: Object  # one in which it takes memory from the pool
    invite: Object  # called with the nanoseconds of a loop that wants help
    hold: Object  # called with an NDArray whose term is to be a statement of its own
    let_go: Object  # called with None once `bytes_made` is positive
    empty: int  # the address of PyArray_Empty
    evaluate: int
    move: int
    board: int
    dispatch: int
    # Limits, in elements or multiplications
    deferred: int
    windowed: int
    brief: int
    brief_mask: int
    serial_product: int
    fused_reduction: int
    square: int  # the address of that op's Method
    copy: int
    where: int
    brief_loop: int  # nanoseconds for which the main thread may keep the GIL
    operators: Rest[Operator]


# What `entries` gives a C function for, in order: the operators, which `Runtime.operators` lists in the same
# order, and then the functions of `executor.array.compiled`. Each has the type of Python's slot, so the
# first comparison serves them all.
BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "and", "or", "xor", "lshift", "rshift"
IN_PLACE = tuple(f"i{name}" for name in BINARY if name != "matmul")
UNARY = "neg", "abs", "invert"
COMPARISONS = "lt", "le", "eq", "ne", "gt", "ge"  # in the order of Python's codes
OPERATORS = *BINARY, "pow", *IN_PLACE, *UNARY, *COMPARISONS, "getitem", "setitem", "delitem"
FUNCTIONS = "apply", "call", "replay", "reduce", "roll", "store", "release"
