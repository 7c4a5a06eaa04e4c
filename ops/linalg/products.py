"""Matrix products."""

import math
from collections.abc import Hashable
from functools import partial
from typing import TypeVar

import numpy as np

from treadle.graph import UNKNOWN, Plain, Shape, T, Tensor, apply, define
from treadle.graph.checks import broadcast, expect_rank, expect_shape, promoted, working
from treadle.graph.sizes import identity
from treadle.lowering import Lowering, View
from treadle.lowering.layout import reshaped_strides
from treadle.lowering.products.matmul import Epilogue, is_stable, kernels_for, multiply, plain_rows
from treadle.lowering.products.matrix_vector import (
    add_scaled_rows,
    has_few_rows,
    multiply_packed,
    multiply_vector,
    vector_kernels_for,
)
from treadle.lowering.products.packed import multiply_by_packed, packed_form, widened_weights
from treadle.lowering.products.tiling import CACHED_BYTES, STREAMED_BYTES
from treadle.lowering.products.tiny import are_tiny, multiply_tiny

__all__ = ["dot", "linear", "matmul"]

_Optional = TypeVar("_Optional", bound=Tensor | None)

_FEWEST = 16  # with fewer rows, the transposed product would leave most of a vector empty
_MOST = 80  # with more, its last panel's padding costs about as much as packing a cached right operand
_NARROW = 96  # up to this many columns, a transposed left operand is used too little to repay a copy


def converted(x: _Optional, dtype: np.dtype) -> _Optional:
    """Return a tensor in `dtype`, with no copy if it has that already. None stays None."""
    return x if x is None else x.astype(dtype, copy=False)


def _in_rows(lowering: Lowering, view: View) -> View:
    return view if view.strides[-1] == 1 or view.shape[-1] == 1 else lowering.dense(view)


def _in_lines(lowering: Lowering, view: View) -> View:
    """Return a copy whose rows are an odd number of cache lines apart, so that they spread over the cache."""
    *others, length = view.shape
    line = 64 // view.dtype.itemsize
    padded = lowering.empty((*others, (length + line - 1) // (2 * line) * (2 * line) + line), view.dtype)
    return lowering.copy(view, padded.restride(view.shape, padded.strides))


def _read_by_columns(left: View, columns: int) -> bool:
    """Whether a left operand is column-major, and small enough to be read in place."""
    if left.derivation is not None or left.strides[-2] != 1:
        return False
    return columns <= _NARROW and math.prod(left.shape[-2:]) * left.dtype.itemsize <= CACHED_BYTES


def _better_transposed(a: View, b: View) -> bool:
    """Whether `(b.T @ a.T).T` moves less memory. A right operand that changes is packed in every run."""
    (rows, depth), columns = a.shape, b.shape[1]
    if b.derivation or not (b.strides[0] == 1 or (a.strides[0] == 1 and _read_by_columns(b.T, rows))):
        return False
    # The result is column-major, which may cost whoever reads it a copy.
    is_few = rows <= _MOST or b.size * b.dtype.itemsize > STREAMED_BYTES
    return is_few and _FEWEST <= rows <= columns // 2 and depth * (columns - rows) > rows * columns


class _Noted(set[Hashable]):
    """The kinds of right operand whose spare kernels a lowering has."""


def _note_spares(lowering: Lowering, b: View) -> None:
    noted, kind = lowering.backend_state(_Noted), (b.dtype, b.ndim, is_stable(b), identity(b.shape[-1]))
    if kind not in noted:
        noted.add(kind)
        lowering.spare_kernels += kernels_for(b) + vector_kernels_for(b)


def product(lowering: Lowering, a: View, b: View, epilogue: Epilogue) -> View:
    """Emit `a @ b` and the epilogue, for matrices of 4- or 8-byte numbers that are not empty."""
    if packed := packed_form(lowering, b, transposed=True):
        return multiply_by_packed(lowering, a, packed, epilogue)
    shape, bias, residual = matmul_shape(a.shape, b.shape), epilogue.bias, epilogue.residual
    _note_spares(lowering, b)
    # A sequence of one follows longer ones, so it reads their packed weights, and the model holds one copy.
    is_packed = a.ndim > 2 and is_stable(b)
    if b.ndim == 2 and b.strides[0] == 1 and not is_packed and math.prod(a.shape[:-1]) == 1:
        return multiply_vector(lowering, b.T, a, epilogue).reshaped(shape)
    if a.ndim == 2 and a.strides[1] == 1 and bias is None and math.prod(b.shape[:-2]) * b.shape[-1] == 1:
        return multiply_vector(lowering, a, b, epilogue).reshaped(shape)
    if b.ndim == 2 and is_stable(b) and math.prod(a.shape[:-1]) == 1:
        return multiply_packed(lowering, a, b, epilogue).reshaped(shape)
    if b.ndim == 2 and b.strides[1] == 1 and math.prod(a.shape[:-1]) == 1:
        return add_scaled_rows(lowering, a, b, epilogue).reshaped(shape)
    if a.ndim == 2 and a.strides[0] == 1 and bias is None and math.prod(b.shape[:-2]) * b.shape[-1] == 1:
        return add_scaled_rows(lowering, b, a.T, epilogue).reshaped(shape)
    if has_few_rows(a, b) and (residual is None or residual.shape == shape):
        return add_scaled_rows(lowering, a, b, epilogue, shape[0])
    if b.ndim == 2 and a.ndim > 2:
        # One right operand for the whole batch: all rows form one matrix.
        flat = (math.prod(a.shape[:-1]), a.shape[-1])
        if reshaped_strides(a.shape, a.strides, flat) is not None or a.shape[-2] < 32:
            flat_residual = None if residual is None else residual.reshaped((flat[0], shape[-1]))
            result = product(lowering, a.reshaped(flat), b, epilogue._replace(residual=flat_residual))
            return result.reshaped(shape)
    if len(shape) == 2 and _better_transposed(a, b):
        if bias is not None:
            residual = bias.spread(shape) if residual is None else residual + bias
        turned = epilogue._replace(bias=None, residual=None if residual is None else residual.T)
        return product(lowering, b.T, a.restride(a.shape[::-1], a.strides[::-1]), turned).T
    if a.strides[-1] != 1 and not _read_by_columns(a, shape[-1]):
        a = a if a.shape[-1] == 1 else _in_lines(lowering, a)
    a, y = a.spread((*shape[:-2], *a.shape[-2:])), lowering.empty(shape, a.dtype)
    window = plain_rows(shape[-2], a.strides[-2] * a.dtype.itemsize)
    multiply(lowering, a, window, b, y, epilogue.arranged(lowering.prepared, partial(_in_rows, lowering)))
    return y


def matmul_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ValueError(f"expected operands with at least one dimension, got shapes {a} and {b}")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ValueError(f"expected equal inner sizes, got {a[-1]} and {depth} in shapes {a} and {b}")
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _lower_matmul(lowering: Lowering, a: View, b: View, bias: View | None = None) -> View:
    type = lowering.types[0]
    if not a.size:  # each sum has no terms
        return lowering.copy(lowering.constant(0, type.dtype) if bias is None else bias, lowering.output())
    # An integer result has the low bits of a wider one, whatever the signs. Bools are counted.
    wide = working(type.dtype) if type.dtype.kind == "f" else np.dtype(f"i{max(type.dtype.itemsize, 4)}")
    a, b, bias = converted(a, wide), widened_weights(lowering, b, wide), converted(bias, wide)
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    is_tiny = bias is None and are_tiny(a, b)
    result = multiply_tiny(lowering, a, b) if is_tiny else product(lowering, a, b, Epilogue(bias))
    return converted(result.reshaped(type.shape), type.dtype)


def _matmul_parameters(a: Shape, b: Shape | None) -> dict[int, Shape]:
    return {1: (a[-1], b[1])} if b is not None and len(b) == 2 and b[0] is UNKNOWN else {}


def _matrix(x: T) -> T:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _matmul_gradient(g: T, y: T, a: T, b: T) -> tuple[T, T]:
    g, right = (g[..., None], b[:, None]) if b.ndim == 1 else (g, b)
    g, left = (g[..., None, :], a[None]) if a.ndim == 1 else (g, a)
    for_b = _matrix(left).T @ _matrix(g) if right.ndim == 2 else left.swapaxes(-1, -2) @ g
    return g @ right.swapaxes(-1, -2), for_b[..., 0] if b.ndim == 1 else for_b


@define(
    shape=matmul_shape,
    dtype=promoted,
    reference=np.matmul,
    lower=_lower_matmul,
    parameters=_matmul_parameters,
    gradient=_matmul_gradient,
)
def matmul(a: T | Plain, b: T | Plain, /, *, name: str | None = None) -> T:
    """Multiply matrices, or batches of them with broadcasting."""
    return apply("matmul", a, b, name=name)


def _expand_dot(a: T, b: T) -> T:
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    if b.ndim <= 2:
        return a @ b
    columns = apply("moveaxis", b, source=-2, destination=0)
    flat = a @ columns.reshape(b.shape[-2], math.prod(columns.shape[1:]))
    return flat.reshape(a.shape[:-1] + columns.shape[1:])


@define(expand=_expand_dot, dtype=promoted)
def dot(a: T | Plain, b: T | Plain, *, name: str | None = None) -> T:
    """Multiply as `numpy.dot` does: a sum over the last axis of `a` and the last but one of `b`."""
    return apply("dot", a, b, name=name)


def _linear_shape(x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
    expect_rank("a weight (out, in)", weight, 2)
    if not x:
        raise ValueError("expected data with at least one dimension, got a scalar")
    expect_shape("a weight", weight, (weight[0], x[-1]))
    if bias is not None:
        expect_shape("a bias", bias, weight[:1])
    return (*x[:-1], weight[0])


def _linear_parameters(x: Shape, weight: Shape | None, bias: Shape | None = None) -> dict[int, Shape]:
    units = weight[0] if weight and weight[0] is not UNKNOWN else bias[0] if bias else UNKNOWN
    # Sizes that are stated already are left for the shape rule, which explains a mismatch better.
    return {1: (units, x[-1] if not weight or weight[-1] is UNKNOWN else UNKNOWN), 2: (units,)}


def _linear_gradient(g: T, y: T, x: T, weight: T, bias: T | None = None) -> tuple[T, T, T]:
    for_weight = _matrix(g).T @ _matrix(x)  # first, so that its scratch is free before the data's is made
    return g @ weight, for_weight, g


@define(
    shape=_linear_shape,
    dtype=promoted,
    reference=lambda x, weight, bias=None: x @ weight.T if bias is None else x @ weight.T + bias,
    lower=lambda lowering, x, weight, bias=None: _lower_matmul(lowering, x, weight.T, bias),
    parameters=_linear_parameters,
    gradient=_linear_gradient,
)
def linear(x: T | Plain, weight: T | Plain, bias: T | Plain | None = None, *, name: str | None = None) -> T:
    """Return `x @ weight.T + bias`. The weight is (out, in)."""
    return apply("linear", x, weight, bias, name=name)
