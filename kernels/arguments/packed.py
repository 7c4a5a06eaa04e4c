"""The arguments of the kernels for packed weights, whose layout `kernels/weight_formats.py` gives."""

from .declaration import Address, Arguments, OptionalAddress
from .products import Fused


class Layout(Arguments):
    """What a packed matrix has beside its codes."""

    scales: OptionalAddress
    zeros: OptionalAddress
    lines: int  # in a panel
    blocks: int  # in a row
    block_shift: int  # a weight's block is its place along the depth, shifted right by this


class PackedProduct(Fused, kernels=["quantized.packed_product.product"]):
    """Rows of `x`, as float32 or as rounded groups, times a packed matrix's transpose. All else is dense."""

    layout: Layout
    rows: int
    columns: int
    depth: int  # in whole lanes or whole groups
    x_step: int  # bytes
    tile_panels: int
    downs: int  # tiles down the rows


class PackedRows(Arguments, kernels=["quantized.packed_rows.take"]):
    """Rows of a packed matrix as float32: those that `indices` name, or else all."""

    codes: Address
    layout: Layout
    indices: OptionalAddress
    y: Address
    size: int  # rows of the matrix
    depth: int
    rows: int  # of `y`
    tile_rows: int


class RoundRows(Arguments, kernels=["quantized.packed_rows.round_rows"]):
    """Rounding dense rows of float32 to groups of int8."""

    x: Address
    y: Address
    depth: int
    rows: int
    tile_rows: int
