"""The arguments of the kernels for products, convolution and pooling. Steps count bytes, unless noted."""

from .declaration import Address, Arguments, Items, KernelOf, OptionalAddress, OptionalKernelOf
from .elementwise import Rows


class Slide(Arguments):
    """A window's way along one axis: tap `t` of position `p` is at `p * stride + t * dilation - padding`."""

    count: int  # of positions
    taps: int
    stride: int
    dilation: int
    padding: int
    size: int
    step: int


class Window(Arguments):
    """Where the taps of a sliding window lie for each output pixel.

    A line is the output pixels that differ only on the last axis. A kernel lists the lines of input that one
    of them sees at the start of its scratch memory, and walks along them by formula.
    """

    outer: Items[Slide]  # the batch and the other axes, innermost first
    list_bytes: int  # of that list, in whole cache lines
    line_taps: int
    across: int  # output pixels in a line
    column_taps: int  # this and the next four describe the last axis
    stride: int
    dilation: int
    padding: int
    size: int
    pixel_step: int


class Bounds(Arguments):
    """What results are clipped to."""

    low: float
    high: float


class Chunk(Arguments):
    """Part of a product's inner dimension: elements `first` to `last` of the run at each of `taps` taps."""

    table: Address  # int64[tap, pitch]: the address of each row's run
    pitch: int
    taps: int
    first: int
    last: int
    run_step: int  # elements between those of a run
    weights: Address
    weight_step: int


class Term(Arguments):
    """A matrix that is added to a product. With a step of 0 it repeats one row, as a bias does."""

    address: OptionalAddress
    step: int


class Block(Arguments):
    """The part of the result that one call writes."""

    address: Address
    step: int
    rows: int
    columns: int


class Strips(Arguments, kernels=["products.register_tile.strips"]):
    """One chunk of the product of some rows with one panel of weights."""

    chunk: Chunk
    start: Term  # what the sums start from, which must be there
    residual: Term  # added last, by when it has had time to arrive in the cache
    out: Block
    bounds: Bounds
    ahead: OptionalAddress  # memory to prefetch, `ahead_step` bytes at each step of the inner loop
    ahead_step: int  # 0 prefetches the next chunk's weights instead


BAND_VECTORS = 8  # of a row's sums where zeros are skipped: enough to keep two multiply-add units busy


def band_depth(vector_bytes: int) -> int:
    """Return the rows of a band of weights that fill half of a first-level cache, and at most a mask."""
    return min(64, 2**14 // (BAND_VECTORS * vector_bytes))


class Bands(Arguments, kernels=["products.sparse_rows.bands"]):
    """The product of some rows with adjacent panels, taken a band of `BAND_VECTORS` vectors at a time."""

    table: Address  # as a Chunk's
    pitch: int
    taps: int
    run: int  # adjacent elements at each tap
    weights: Address
    weight_step: int
    panel_step: int
    bias: OptionalAddress
    zeros: Address
    residual: Term
    out: Block
    bounds: Bounds
    activation: OptionalKernelOf[Rows]


class Grid(Arguments):
    """How a tile number names a task: its part of the rows is `tile // down_step % downs`, and so on."""

    rows: int  # in a task
    panels: int
    downs: int  # tasks down the rows
    acrosses: int  # tasks across the panels
    down_step: int
    across_step: int


class Fused(Arguments):
    """What every product has: `y = activation(clip(x * weights + bias + residual))`, in its sense of `*`."""

    x: Address
    weights: Address
    bias: OptionalAddress
    y: Address
    residual: OptionalAddress
    bounds: Bounds
    activation: OptionalKernelOf[Rows]


class GroupAxis(Arguments):
    """One of the axes that tell the groups of a product apart, with each operand's step along it."""

    size: int
    x: int
    weights: int
    bias: int
    residual: int
    y: int


class Pack(Arguments, kernels=["products.matmul.pack"]):
    """Copying matrices into panels of `width` columns, the last of them filled up with zeros.

    A tile takes some rows of some panels of one matrix.
    """

    x: Address
    y: Address
    zero: Address
    move: KernelOf[Rows]
    group_axes: Items[GroupAxis]  # innermost first; only `x` counts
    depth: int
    columns: int
    row_step: int
    column_step: int  # elements
    width: int
    item: int
    tile_panels: int
    tile_rows: int
    height: int  # rows that are copied at a time
    streams: int  # whether they go by way of scratch, and from there past the caches


class WeightColumns(Arguments, kernels=["products.weights.in_panels"]):
    """Making whole panels of `width` columns, each column times its factor.

    A column is `depth` adjacent elements, at least a vector of them: for each channel, all its taps. A
    panel's rows go through the channels at each tap.
    """

    x: Address
    y: Address
    factors: Address
    columns: int
    column_step: int
    depth: int
    channels: int
    width: int


class Multiply(Fused, kernels=["products.matmul.multiply"]):
    """`groups` products of `rows` by `columns`, with `run` elements at each tap of the window."""

    zeros: Address
    group_axes: Items[GroupAxis]  # innermost first
    window: Window
    rows: int
    columns: int
    run: int
    run_step: int  # elements between those of a run
    y_step: int
    residual_step: int
    weight_step: int
    panel_step: int
    grid: Grid
    groups: int
    group_step: int  # tile numbers between groups
    chunk_taps: int
    chunk_run: int
    strips: KernelOf[Strips]
    bands: OptionalKernelOf[Bands]  # which is tried first
    height: int  # of the register tile
    width: int
    item: int  # bytes in an element
    ahead_step: int  # if not 0, the next task's rows are prefetched, as `Strips` describes


class Pieces(Arguments, kernels=["products.matrix_vector.pieces"]):
    """The dot product of each `length` elements of two vectors. A tile takes one piece."""

    first: Address
    second: Address
    y: Address
    size: int
    length: int


class Dots(Fused, kernels=["products.matrix_vector.dots"]):
    """A vector `x` times each row of `weights`."""

    weight_step: int
    rows: int
    depth: int
    tile_rows: int


class ScaledRows(Fused, kernels=["products.matrix_vector.scaled_rows"]):
    """The sum of the rows of `weights`, each times an element of `x`, for each of the rows of `x`."""

    rows: int
    weight_step: int
    depth: int
    columns: int
    tile_columns: int
    fetches: int  # 1 to prefetch the next rows of the weights, or 0


class Panelled(Fused, kernels=["products.matrix_vector.panels"]):
    """A vector `x` times weights that are packed as panels, one after another."""

    depth: int
    columns: int
    tile_panels: int


class Depthwise(Fused, kernels=["products.depthwise.depthwise"]):
    """A filter for each channel, over `blocks` blocks of pixels. It needs a bias, and takes no residual."""

    zeros: Address
    window: Window
    y_step: int
    channels: int
    blocks: int
    tile_blocks: int
    slot_step: int  # input pixels between slots
    table_start: int  # in scratch; between the lines and it is room for a pixel past the end of a line
    streams: int  # the data is large enough to be worth prefetching


class Image(Arguments):
    """The sizes of a batch of images whose pixels are evenly spaced rows of channels."""

    channels: int
    height: int
    width: int
    pixel_step: int


class Winograd(Fused, kernels=["products.winograd.convolve"]):
    """A 3x3 convolution, whose rows are `patches` patches of the input. It needs a bias."""

    zeros: Address
    input: Image
    output: Image
    residual_step: int
    pad_top: int
    pad_left: int
    patches: int
    grid: Grid
    strips: KernelOf[Strips]
    width: int  # of the register tile
    panel_step: int  # in the weights, which may have more positions than a patch
    inputs_step: int  # in scratch, between the positions of the transformed patches
    products_step: int
    is_checked: int  # fail if a product is not finite


class WinogradFilters(Arguments, kernels=["products.winograd.transform_filters"]):
    """Transforming 3x3 filters into `y[panel, position, inner, width]`.

    A block is `tile_inner` channels of one panel, and a tile takes `tile_blocks` of them.
    """

    x: Address
    y: Address
    factors: OptionalAddress  # one for each filter, if the kernel scales them
    outer: int
    inner: int
    outer_step: int  # elements, as are the next three
    inner_step: int
    down_step: int
    across_step: int
    width: int
    tile_inner: int
    tile_blocks: int
    streams: int  # whether `y` is written past the caches
    position_step: int  # in scratch


class WinogradGradient(Arguments, kernels=["products.winograd.filter_gradient"]):
    """The gradient `y[part, inner, 9, outer]` of 3x3 filters, from each of `parts` shares of the patches.

    A tile takes one share, and a block of the input's channels by a block of the output's.
    """

    x: Address
    g: Address
    y: Address
    zeros: Address
    input: Image
    output: Image
    pad_top: int
    pad_left: int
    patches: int
    parts: int
    chunk: int  # the most patches that are in scratch together
    inner_block: int
    outer_block: int  # whole panels
    position_step: int  # in scratch. A multiple of the bytes of `inner_block`
    strips: KernelOf[Strips]
    height: int  # of the register tile
    width: int


class WinogradLines(Fused, kernels=["products.winograd.convolve_lines"]):
    """A convolution along one axis, whose rows are the `patches` patches of one line. It needs a bias.

    Patches whose numbers differ by `dilation` follow each other, and those between them are interleaved.
    """

    zeros: Address
    input: Image  # of height 1
    output: Image
    residual_step: int
    padding: int
    dilation: int
    pieces: int  # that the filter is cut into. Each takes the patch after that of the piece before
    patches: int
    grid: Grid  # of one line
    strips: KernelOf[Strips]
    width: int  # of the register tile
    group: int  # panels whose products are in scratch together
    inputs_step: int  # in scratch, between the positions of the transformed patches
    products_step: int
    is_checked: int  # fail if a product is not finite


class Pool(Arguments, kernels=["pooling.slide", "pooling.spread"]):
    """Pooling from `x` to `y`, or spreading `y` back into `gradient`, which is laid out as `x` is."""

    x: OptionalAddress  # a mean's gradient does not read it
    y: Address
    gradient: OptionalAddress
    image_size: int  # elements in one image of `gradient`
    # If a mean counts padding, where that ends on each axis, innermost first. Otherwise it counts the pixels.
    padded_ends: Items[int]
    window: Window
    y_step: int
    channels: int
    pixels: int  # of `y`
    tile_pixels: int
