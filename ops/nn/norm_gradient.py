"""The gradients of layer_norm and rms_norm, which take each row through all their passes at once."""

import math

import numpy as np

from treadle.graph import Op, Shape, T, apply
from treadle.graph.checks import floating, working
from treadle.graph.sizes import smaller
from treadle.kernels import Kernel
from treadle.kernels.arguments.reductions import FOLD_SCRATCH, NormGradient
from treadle.lowering import Lowering, View
from treadle.lowering.layout import ceil_div

from ..linalg.products import converted
from ..reductions.rules import deviations, wide_mean

# A tile adds up its own rows' share of the parameters' gradients, so the cut must not follow the cores.
_TILES, _MOST_ROWS = 16, 64


def _shapes(g: Shape, x: Shape, gamma: Shape, **_: object) -> list[Shape]:
    return [x, gamma, gamma]


def _reference(
    g: np.ndarray, x: np.ndarray, gamma: np.ndarray, eps: float, centres: bool
) -> list[np.ndarray]:
    others, axes = tuple(range(x.ndim - gamma.ndim)), tuple(range(-gamma.ndim, 0))
    g, x = g.astype(np.float64), deviations(x, axes) if centres else x.astype(np.float64)
    scale = 1 / np.sqrt(wide_mean(x * x, axes) + eps)
    standard, own = x * scale, g * gamma
    for_x = (own - centres * wide_mean(own, axes) - standard * wide_mean(own * standard, axes)) * scale
    return [for_x, (g * standard).sum(others), g.sum(others)]


def _lower(lowering: Lowering, g: View, x: View, gamma: View, eps: float, centres: bool) -> list[View]:
    if not x.size:
        zeros = [lowering.constant(0, type.dtype) for type in lowering.types]
        return [lowering.copy(zero, lowering.output(index)) for index, zero in enumerate(zeros)]
    dtype = lowering.types[0].dtype
    wide, rows, length = working(dtype), math.prod(x.shape[: x.ndim - gamma.ndim]), gamma.size
    tile_rows = smaller(ceil_div(rows, _TILES), _MOST_ROWS)
    for_x, shares = (
        lowering.empty(x.shape, wide),
        lowering.empty((ceil_div(rows, tile_rows), 2, length), wide),
    )
    g, x, factors = (lowering.dense(view, dtype=wide) for view in (g, x, gamma))
    args = NormGradient(
        x=x, row_step=length * wide.itemsize, y=for_x, length=length, rows=rows, tile_rows=tile_rows,
        group_rows=8, g=g, gamma=factors, eps=eps, shares=shares,
    )  # fmt: skip
    lowering.step(
        Kernel("normalise", "norm_gradient", wide.name, centres),
        args,
        [for_x, shares],
        tiles=shares.shape[0],
        cost=rows * (10 + 0.1 * length * wide.itemsize),
        scratch=FOLD_SCRATCH,
    )
    totals = shares.sum(0)
    return [converted(view, dtype) for view in (for_x, *[totals[n].reshaped(gamma.shape) for n in range(2)])]


# Only backward passes have it, and those are never saved, so it is not registered.
_OP = Op(
    "norm_gradient",
    shape=_shapes,
    dtype=lambda *operands, **_: [floating(*operands)] * 3,
    reference=_reference,
    lower=_lower,
    outputs=lambda **_: 3,
)


def norm_gradient(g: T, x: T, gamma: T, eps: float, *, centres: bool) -> tuple[T, T, T]:
    """Return the gradients of `x`, gamma and beta, for a norm over the trailing axes that gamma has.

    A norm that `centres` subtracts the mean.
    """
    for_x, for_gamma, for_beta = apply(_OP, g, x, gamma, eps=float(eps), centres=centres)
    return for_x, for_gamma, for_beta
