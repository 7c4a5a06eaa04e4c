"""Planning the product of a matrix and a vector, whose speed is that at which memory delivers the matrix."""

import operator

from treadle.graph.sizes import if_less, larger
from treadle.kernels import CORES, Kernel, target
from treadle.kernels.arguments.products import Dots, Panelled, Pieces, ScaledRows

from ..layout import ceil_div
from ..loops import tile_size
from ..lowering import Lowering
from ..view import View
from .matmul import Epilogue, choose_tile, is_stable, pack

_TILE = 2**16  # elements of the matrix
_PIECE, _LONG = 2**14, 2**15  # elements of a dot product that a tile takes, and that are worth sharing
_SUMS = 2**14  # bytes of sums that stay in the first-level cache
_RUN = 2**10  # bytes of a row, below which reading a part of each row is slow
_STREAMED, _FEW = 2**23, 16  # bytes of a matrix that come from main memory, and rows that leave it waiting
_UNCACHED = 2**25  # bytes that no cache keeps. Prefetching a smaller matrix only slows its loop
_STREAMS = 4  # runs of memory that are read side by side; one alone leaves a core waiting


def panels_kernel(matrix: View, width: int) -> tuple[Kernel, int]:
    """Return the kernel for panels of this width, and how many of them it reads at a time."""
    unit = target()
    vectors = width // unit.lanes(matrix.dtype)
    streams = min(_STREAMS, (unit.registers - 4) // vectors)
    return Kernel("products.matrix_vector", "panels", matrix.dtype.name, vectors, streams), streams


def vector_kernels_for(matrices: View) -> list[Kernel]:
    """Return the kernels that a product with this right operand needs if its left one has one row."""
    kernels = [Kernel("products.matrix_vector", "dots", matrices.dtype.name)]
    if not is_stable(matrices):
        kernels.append(Kernel("products.matrix_vector", "scaled_rows", matrices.dtype.name))
    elif matrices.ndim == 2:
        kernels.append(panels_kernel(matrices, choose_tile(matrices.dtype, matrices.shape[1], True).width)[0])
    return kernels


def _long_dot(lowering: Lowering, first: View, second: View) -> View:
    """Emit the product of two vectors in pieces of a fixed length, so that threads can share it."""
    size, dtype = first.size, first.dtype
    y = lowering.empty((ceil_div(size, _PIECE),), dtype)
    args = Pieces(first=first, second=second, y=y, size=size, length=_PIECE)
    kernel = Kernel("products.matrix_vector", "pieces", dtype.name)
    lowering.step(kernel, args, [y], tiles=y.size, cost=size * dtype.itemsize / 25)
    return y.sum(dtype=dtype, keepdims=True)


def multiply_vector(lowering: Lowering, matrix: View, vector: View, epilogue: Epilogue) -> View:
    """Emit the product of a matrix whose rows are contiguous with a vector of any shape."""
    (count, depth), y = matrix.shape, lowering.empty(matrix.shape[:1], matrix.dtype)
    if count == 1 and all(map(operator.is_, epilogue, Epilogue())) and depth > _LONG:
        return _long_dot(lowering, matrix, lowering.dense(vector))
    epilogue = epilogue.arranged(lowering.prepared, lowering.dense)
    tile_rows = 16 * ceil_div(tile_size(count * depth, _TILE) // 16, depth)
    args = Dots(
        x=lowering.dense(vector),
        weights=matrix,
        y=y,
        weight_step=matrix.strides[0] * y.dtype.itemsize,
        rows=count,
        depth=depth,
        tile_rows=tile_rows,
        **epilogue.fields(),
    )
    kernel = Kernel("products.matrix_vector", "dots", y.dtype.name)
    lowering.step(kernel, args, [y], tiles=ceil_div(count, tile_rows), cost=count * (2 + depth / 12))
    return y


def has_few_rows(a: View, b: View) -> bool:
    """Return whether a product is bound by reading its right operand, and packing that would not pay."""
    if is_stable(b) or b.ndim != 2 or a.ndim != 2:
        return False
    return b.size * b.dtype.itemsize > _STREAMED and a.shape[0] <= _FEW and b.strides[1] == 1


def add_scaled_rows(lowering: Lowering, x: View, matrix: View, epilogue: Epilogue, rows: int = 1) -> View:
    """Emit the product of a vector of any shape, or of a few rows, with a matrix of contiguous rows."""
    (depth, columns), y = matrix.shape, lowering.empty((rows, matrix.shape[1]), matrix.dtype)
    item = y.dtype.itemsize
    shares = CORES * ceil_div(columns * item, CORES * (_SUMS if rows == 1 else _SUMS // 8))
    tile_columns = larger(32 * ceil_div(columns, 32 * shares), _RUN // item)
    args = ScaledRows(
        x=lowering.dense(x), weights=matrix, y=y, rows=rows, weight_step=matrix.strides[0] * item,
        depth=depth, columns=columns, tile_columns=tile_columns,
        fetches=if_less(_UNCACHED, matrix.size * item, 1, 0),
        **epilogue.arranged(lowering.prepared, lowering.dense).fields(),
    )  # fmt: skip
    kernel, cost = (
        Kernel("products.matrix_vector", "scaled_rows", y.dtype.name),
        columns * (rows + depth * (rows + 3) * item / 200),
    )
    lowering.step(kernel, args, [y], tiles=ceil_div(columns, tile_columns), cost=cost)
    return y


def multiply_packed(lowering: Lowering, vector: View, matrix: View, epilogue: Epilogue) -> View:
    """Emit the product of a vector of any shape with weights, packed as for any number of rows."""
    (depth, columns), y = matrix.shape, lowering.empty(matrix.shape[1:], matrix.dtype)
    panels = pack(lowering, matrix, 1)
    width = panels.tile.width
    (kernel, streams), count = panels_kernel(matrix, width), ceil_div(columns, width)
    tile_panels = streams * larger(tile_size(columns * depth, _TILE) // (streams * depth * width), 1)
    fields = epilogue.arranged(lowering.prepared, lowering.dense).fields()
    args = Panelled(
        x=lowering.dense(vector), weights=panels.view, y=y, depth=depth, columns=columns,
        tile_panels=tile_panels, **fields,
    )  # fmt: skip
    lowering.step(kernel, args, [y], tiles=ceil_div(count, tile_panels), cost=columns * (1 + depth / 12))
    return y
