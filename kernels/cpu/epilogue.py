"""The last steps of a product, which all its kernels share: clipping, and calling the activation."""

from collections.abc import Callable

import numpy as np

from ..arguments.elementwise import Operand, Rows
from ..dsl.blocks import Vecs
from ..dsl.math import at_least, at_most
from ..dsl.record import Record, build
from ..dsl.simd import Vec, branch, constant, intrinsic
from ..dsl.trace import call_kernel, traced


def clipper(bounds: Record, dtype: np.dtype, lanes: int = 0) -> Callable[[Vec], Vec]:
    """Return the function that holds a vector within `Bounds`. Integers are never clipped."""
    if dtype.kind != "f":
        return lambda x: x
    low, high = (bound.astype(dtype).splat(lanes) for bound in (bounds.low, bounds.high))
    return lambda x: at_most(at_least(x, low), high)


def store_finished(sums: Vecs, bounds: Record, store: Callable[[int, Vec], None]) -> None:
    """Store a product's sums clipped, and with no -0.0, whose sign would tell whether zeros were skipped.

    Each is stored at once, since a tile has no registers to spare. Without the fence, LLVM would compare the
    sum from before adding 0, and so take two instructions for a maximum.
    """

    def store_all(clip: Callable[[Vec], Vec]) -> None:
        for number, total in enumerate(sums):
            store(number, clip(intrinsic("arithmetic.fence", total + 0)) if dtype.kind == "f" else total)

    is_unbounded = (bounds.low == -np.inf) & (bounds.high == np.inf)
    dtype, lanes = sums[0].dtype, sums[0].lanes
    branch(is_unbounded, lambda: store_all(lambda x: x), lambda: store_all(clipper(bounds, dtype, lanes)))


@traced
def activate(kernel: Vec, address: Vec, step: Vec, rows: Vec, columns: Vec) -> None:
    """Run an elementwise kernel of one operand in place, on rows that are `step` bytes apart."""
    block, zero = build(Operand, address=address, step=1, row_step=step), constant(0, "int64")
    call_kernel(kernel, build(Rows, length=columns, count=rows, operands=(block, block)), zero, zero)
