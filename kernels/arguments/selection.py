"""The arguments of the kernels that make indices."""

from .declaration import Address, Arguments, Items


class Nonzero(Arguments, kernels=["selection.nonzero"]):
    """The indices of a dense mask's true elements, of which there must be `count`."""

    mask: Address  # bool[size]
    y: Address  # int64[len(sizes), count]
    sizes: Items[int]
    size: int
    count: int


class Suppress(Arguments, kernels=["selection.suppress"]):
    """Non-maximum suppression. A tile is one class of one item."""

    corners: Address  # float32[items, count, 4], the lower ends first
    scores: Address  # float32[items, classes, count]
    overlap: Address  # float32
    floor: Address  # float32
    y: Address  # int64[items, classes, most]: the boxes that survive, then -1
    has_floor: int
    classes: int
    count: int  # below 2**31
    most: int


def suppress_scratch(count: int, most: int) -> int:
    """Return the bytes of scratch for a heap of candidates, and five numbers for each survivor."""
    return 8 * count + 20 * most


class Progression(Arguments, kernels=["selection.progression"]):
    """`y[i] = start + i * step`, in int64 or float64. The pair of the other kind is not read."""

    y: Address
    count: int
    start: int
    step: int
    real_start: float
    real_step: float


class Bounded(Arguments, kernels=["selection.bounded"]):
    """A copy of `count` int64, each of which must be from `low` to `high`."""

    x: Address
    y: Address
    count: int
    low: int
    high: int
