"""The arguments of the kernel for recurrent layers."""

from .declaration import Address, Arguments, Items, KernelOf, Opaque, OptionalAddress, OptionalKernelOf
from .elementwise import Rows
from .products import Multiply, Panelled


class Timed(Arguments):
    """An operand of a cell's loop, by time, row of the batch and hidden unit."""

    address: Address
    time_step: int  # bytes
    row_step: int  # bytes
    step: int  # elements


class Product(Arguments):
    """A product of a state with weights."""

    one_row: OptionalKernelOf[Panelled]  # exactly one of these two takes `arguments`
    many_rows: OptionalKernelOf[Multiply]
    arguments: Opaque  # its tiles are the layer's


class Phase(Arguments):
    """Part of one step in time: any products, then a loop over the units."""

    products: Items[Product]
    loop: KernelOf[Rows]
    units: int
    operands: Items[Timed]


class Recur(Arguments, kernels=["recurrent.recur"]):
    """One walk through time. A tile takes `tile_rows` rows of the batch through all the steps."""

    phases: Items[Phase]
    lengths: OptionalAddress  # int64 for each row: from that time on, its loops are left out
    steps: int
    reverse: int
    batch: int
    tile_rows: int
