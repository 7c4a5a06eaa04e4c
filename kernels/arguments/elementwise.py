"""The arguments of the elementwise kernels."""

from .declaration import Address, Arguments, Rest


class Operand(Arguments):
    """A two-dimensional block of one input or output."""

    address: Address
    step: int  # elements along a row
    row_step: int  # bytes between rows


class Rows(Arguments, kernels=["elementwise.rows", "elementwise.move"]):
    """A loop over `count` rows of `length` elements."""

    length: int
    count: int
    operands: Rest[Operand]  # the inputs, then the outputs
