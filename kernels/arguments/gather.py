"""The arguments of the kernels that read elements by index."""

from .declaration import Address, Arguments


class Gather(Arguments, kernels=["gather.take", "gather.take_along"]):
    """Dense `x` of shape (any, size, inner) and `y` of shape (any, count, inner), which makes `rows` rows."""

    x: Address
    indices: Address  # int64
    y: Address
    lowest: int  # index that is in range; negative ones count from the end
    size: int
    count: int
    inner: int
    rows: int
    tile_rows: int
