"""The arguments of the kernels that read images between their pixels."""

from .declaration import Address, Arguments, Items

MODES = ("nearest", "linear", "cubic")  # a mode's number is how many pixels it reads to each side
PADDINGS = ("zeros", "border", "reflection")
AXES = 3  # that a kernel has lists of taps for
MOST_SAMPLES = 2**12  # along one axis of one bin


def list_words(taps: int) -> int:
    """Return the words of scratch for one axis: a count, then an offset and a weight for each tap."""
    return 1 + 2 * taps


class Interpolation(Arguments):
    """Dense images `x` and results `y`, both with the channels last."""

    x: Address
    y: Address
    channels: int
    image_step: int  # elements
    list_words: int


class GridSample(Interpolation, kernels=["interpolation.grid_sample"]):
    """One result for each of `points` points, of which each image has `image_points`."""

    grid: Address  # float64[points, len(sizes)]
    sizes: Items[int]  # innermost first, as a point lists them
    mode: int
    padding: int
    align_corners: int
    image_points: int
    points: int
    tile_points: int


class RoiAlign(Interpolation, kernels=["interpolation.roi_align"]):
    """`down` by `across` bins for each region. A tile is one region."""

    regions: Address  # float32[any, 5]: the image's number, then left, top, right and bottom
    images: int  # at least one
    groups: int  # arrays in `x` for each image: 1, or one for each bin
    height: int
    width: int
    down: int
    across: int
    scale: float
    samples: int  # along each axis of a bin; if below 1, about one for each pixel
    aligned: int
