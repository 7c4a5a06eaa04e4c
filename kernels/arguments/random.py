"""The arguments of the kernels that draw random numbers and categories."""

from .declaration import Address, Arguments, Items, OptionalAddress


class Fill(Arguments, kernels=["philox.fill"]):
    """`size` numbers `offset + factor * x`, for x drawn from a standard distribution."""

    key: Address  # two uint64: the seed and the number of the run
    stream: int
    out: Address
    size: int
    tile_size: int
    offset: float
    factor: float
    lowest: float  # uniform results are clipped to these two, which rounding could take them past
    highest: float


class Weights(Arguments):
    """What every kernel of multinomial reads: rows of `size` adjacent weights, which make `leaves` leaves."""

    weights: Address
    row_step: int  # bytes
    size: int
    rows: int
    leaves: int


class SumLeaves(Weights, kernels=["multinomial.sum_leaves"]):
    sums: Address
    sums_step: int  # bytes between rows
    tile_leaves: int


class Level(Arguments):
    offset: int  # bytes from the start of the tree
    count: int  # of sums


class Descend(Weights, kernels=["multinomial.descend"]):
    tile_rows: int
    out: Address
    draws: int  # from each row
    trees: OptionalAddress  # one for each row, with its first level filled; if None, scratch holds one
    tree_bytes: int
    taken_offset: int  # in a tree, of the bits that say which weights have been drawn
    levels: Items[Level]  # from the leaves' sums up to the total


class Tabulate(Weights, kernels=["multinomial.tabulate"]):
    tile_rows: int
    tables: Address
    guides: Address


class LookUp(Weights, kernels=["multinomial.look_up"]):
    tile_draws: int
    out: Address
    draws: int  # from each row
    tables: Address
    guides: Address
