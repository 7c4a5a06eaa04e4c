"""The arguments of attention's kernels, and the layout of their scratch memory.

A *group* is one head of keys and values in one item of the batch. Its *rows* are the queries of all the heads
that share it, ordered by position and then by head. A *strip* is as many rows as fill two vectors, and a
*panel* is a matrix in scratch memory whose lines have one lane for each row of a strip.
"""

from .declaration import Address, Arguments, Items, OptionalAddress

BLOCK = 64  # keys whose scores are held at once

_LINE = 128  # bytes in two of the widest vectors
_TABLE = 256  # bytes in a word for each row of the widest strip

# Offsets in scratch memory. The tables have each row's address in an operand, or how many keys it may see.
Q_ROWS, MASK_ROWS, Y_ROWS, G_ROWS, FOR_Q_ROWS, ENDS = range(0, 6 * _TABLE, _TABLE)
# A line each: the highest score so far, the sum of the weights, and numbers that multiply a panel's lanes.
PEAKS, TOTALS, FACTORS, ONES, MEANS = range(6 * _TABLE, 6 * _TABLE + 5 * _LINE, _LINE)
SCORES = MEANS + _LINE  # two panels with a line for each key of a block
BIASES = SCORES + BLOCK * _LINE
PANELS = BIASES + BLOCK * _LINE  # the others, of `panel_bytes` each


class ByRow(Arguments):
    """An operand with a run of adjacent elements for each query or key. Steps are in bytes."""

    address: OptionalAddress
    group_steps: Items[int]  # for each of `Scores.group_sizes`
    head_step: int  # between the heads of a group
    step: int  # between positions


class Scores(Arguments):
    """What the scores are made of."""

    q: ByRow
    k: ByRow
    mask: ByRow  # added to the scores, if it has an address
    group_sizes: Items[int]  # innermost first
    heads: int  # in a group
    queries: int
    keys: int
    depth: int  # elements of a query or a key
    lead: int  # how many keys the first query may see. Each later one may see one more.
    scale: float


class Undefined(Arguments):
    """What becomes of a row that has no softmax."""

    if_empty: float  # the result of one that sees no key: 0 or NaN
    clears_nan: int  # whether one whose weights are NaN gives zeros


class Attend(Arguments, kernels=["attention.forward.attend"]):
    """A tile takes `tile_strips` strips through one part of the keys."""

    scores: Scores
    v: ByRow
    y: ByRow
    width: int  # elements of a value
    undefined: Undefined
    strips: int  # of all the groups
    tile_strips: int
    parts: int
    part_keys: int
    part_step: int  # bytes between the parts' results. Unless it is 0, a row ends with its peak and total.
    panel_bytes: int
    may_copy: int  # whether a group's keys and values fit after the two panels, and are worth copying there


class Merge(Arguments, kernels=["attention.forward.merge"]):
    """Joins the results of the parts of the keys. A tile takes `tile_rows` rows."""

    partial: Address  # (parts, rows, width + 2)
    y: Address  # (rows, width)
    parts: int
    rows: int
    tile_rows: int
    width: int
    undefined: Undefined


class AttendBackward(Arguments, kernels=["attention.backward.differentiate"]):
    """A tile takes one group."""

    scores: Scores
    v: ByRow
    y: ByRow
    g: ByRow  # the gradient of y
    width: int
    undefined: Undefined
    for_q: ByRow
    for_k: ByRow  # this and the next have their rows padded to whole lines of a panel
    for_v: ByRow
    panel_bytes: int
    may_copy: int  # as in `Attend`, after five panels
