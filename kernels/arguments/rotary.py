"""The arguments of the kernel that rotates pairs of features."""

from .declaration import Address, Arguments, Items


class RotaryAxis(Arguments):
    """An axis along which rows lie, and each array's stride along it, in elements."""

    size: int
    x: int
    cos: int
    sin: int
    y: int


class Rotary(Arguments, kernels=["attention.rotary.rotate"]):
    """Rows of `length` adjacent features, of which the first `2 * pairs` are turned and the rest copied."""

    x: Address
    cos: Address
    sin: Address
    y: Address
    length: int
    pairs: int
    is_by_feature: int  # a row of `cos` or `sin` has an entry for each feature, and not one for each pair
    rows: int
    tile_rows: int
    axes: Items[RotaryAxis]  # at least one, innermost first
