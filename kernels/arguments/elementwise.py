"""The arguments of the elementwise kernels."""

from .declaration import Address, Arguments, Items, KernelOf, Rest

TILE = 2**15  # elements: long enough to hide a claim, short enough to share out
CROSSWISE = 128  # elements in a tile's row when some operand is read across its own rows
SHORT = 8  # a row this short is not worth being the inner loop
STRIP = 512  # elements
STRIP_SLOTS, STRIP_OPERANDS = 70, 6  # enough for any tree of 64 ops, and for any op


class Operand(Arguments):
    """A two-dimensional block of one input or output."""

    address: Address
    step: int  # elements along a row
    row_step: int  # bytes between rows


_COMPLEX_STEPS = [f"eager.complex_steps.{name}" for name in ("choose", "convert", "numpy_loop")]


class Rows(
    Arguments, kernels=["elementwise.rows", "elementwise.move", "elementwise.strips", *_COMPLEX_STEPS]
):
    """A loop over `count` rows of `length` elements.

    The first operand of `strips` is a table of int64: how many `rows` kernels it calls in turn, then for
    each its address, the two words to call it with, its number of operands, and for each of those a place and
    an item size. A place is one of this loop's own operands, or `~slot` for a strip's room on the stack.
    """

    length: int
    count: int
    operands: Rest[Operand]  # the inputs, then the outputs


class Strided(Arguments):
    """One input or output of a walk."""

    address: Address
    item: int  # bytes in an element
    step: int  # elements along a row
    outer_steps: Items[int]  # bytes along each outer axis


class Walk(Arguments, kernels=["elementwise.walk"]):
    """A loop over `count` rows of `length` elements, where the rows make up any number of outer axes."""

    loop: KernelOf[Rows]
    length: int
    count: int
    tile_length: int
    tile_rows: int
    outer_sizes: Items[int]  # innermost first
    operands: Items[Strided]
