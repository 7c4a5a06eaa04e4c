"""The arguments of the kernels that read and write elements by index."""

from .declaration import Address, Arguments, Items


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


class Positions(Arguments, kernels=["gather.positions"]):
    """Turning `rows` tuples of indices into positions in the flattened axes that they name."""

    indices: Address  # int64[rows, len(sizes)]
    y: Address  # int64[rows]
    sizes: Items[int]
    batch_rows: int  # tuples for each position of the flattened axes before those
    rows: int
    tile_rows: int


class Scatter(Arguments, kernels=["gather.scatter"]):
    """Dense `updates` of shape (outer, count, inner), and `y` of shape (outer, size, inner)."""

    updates: Address
    indices: Address  # int64, shaped as the updates if `is_by_element`, and otherwise (count,)
    y: Address
    is_by_element: int
    outer: int
    size: int
    count: int
    inner: int
    tile_outer: int
    tile_inner: int
