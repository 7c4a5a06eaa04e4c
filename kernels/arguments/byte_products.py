"""The arguments of the kernel for exact products of bytes, and the layout of its weights.

A step is four neighbouring bytes of a row of x, and the four weights that each column has for them. A panel
is a block of int32 with one column for each lane of the register tile. Its rows are a header, the sum of each
column's weights, and then the steps.

Weights may be too large for the processor's dot product. What does not fit is left for extra steps, which
follow all the panels. Each has the weights of one vector of the tile, and then two int32: its tap, and its
step in that tap's run.
"""

from .declaration import Address, Arguments, Items, KernelOf
from .elementwise import Rows
from .products import Grid, Window

# The header's words
PAIRED_STEPS = 0  # so many at the start of each run may be added two at a time in 16 bits
FIRST_EXTRAS = 1  # from here on, the number of each vector's first extra step, and of the next panel's

HEAD_ROWS = 2
PLACE_WORDS = 2  # that end an extra step


class Matrix(Arguments):
    """An input or output of the epilogue, with the shape of the product. A step may be 0."""

    address: Address
    item: int  # bytes in an element
    step: int  # elements between columns
    row_step: int  # bytes


class MultiplyBytes(Arguments, kernels=["quantized.byte_product.multiply"]):
    """The int32 sums of `(x - zero) * weights` for unsigned bytes x, handed to `epilogue` a block at a time.

    Groups lie side by side, in the pixels of x and in the columns of the result.
    """

    x: Address
    zero: Address  # the zero point, repeated for a whole run if the window has padding
    weights: Address
    extras_start: int  # bytes from the first panel to the first extra step
    window: Window
    rows: int
    columns: int  # of a group
    steps: int  # in the run of each tap
    groups: int
    group_bytes: int  # between the groups of a pixel of x
    grid: Grid  # of one group
    band: int  # panels in a block of sums
    rows_start: int  # in scratch, of the epilogue's arguments. The table of pointers comes before them
    sums_start: int
    epilogue: KernelOf[Rows]
    operands: Items[Matrix]  # the epilogue's, but for the sums
    sums_place: int  # the position of the sums among them


class Extremes(Arguments, kernels=["quantized.dynamic_range.extremes"]):
    """The least and the greatest of 0 and each tile of `count` float32, as `y[tile, 2]`."""

    x: Address
    y: Address
    count: int
    tile_count: int


class Spread(Arguments, kernels=["quantized.dynamic_range.spread"]):
    """The float32 scale and uint8 zero point that spread the range of `count` float32 and 0 over a byte."""

    x: Address
    count: int
    scale: Address
    zero: Address
