"""The arguments of the elementwise kernels."""

from .declaration import Address, Arguments, Items, KernelOf, Rest

TILE = 2**15  # elements: long enough to hide a claim, short enough to share out
CROSSWISE = 128  # elements in a tile's row when some operand is read across its own rows
SHORT = 8  # a row this short is not worth being the inner loop
STRIP = 512  # elements
STRIP_ROOM = 2**19  # bytes on the stack for the strips of intermediates
REGION = 512  # ops in one call on a strip
STRIP_OPERANDS = 6 * REGION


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

    The first operand of `strips` is a table of int64: how many `rows` kernels it calls in turn, and a strip's
    length. For each call come its address, the two words to call it with and its number of operands, and for
    each of those a place, an offset from that in bytes and an item size. A place is one of this loop's own
    operands, or -1 for the room on the stack.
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


class Walk(Arguments, kernels=["elementwise.walk", "eager.rolled.walk"]):
    """A loop over `count` rows of `length` elements, where the rows make up any number of outer axes."""

    loop: KernelOf[Rows]
    length: int
    count: int
    tile_length: int
    tile_rows: int
    outer_sizes: Items[int]  # innermost first
    operands: Items[Strided]
