"""Drawing categories by weight."""

import functools
from typing import Any

import numpy as np

from treadle.graph import Plain, Shape, T, apply, define
from treadle.kernels import Kernel
from treadle.kernels.cpu.tree_layout import FAN, LOOK_UP_BATCH, TABLE_HEAD, TABLE_TAIL
from treadle.lowering import Lowering, View
from treadle.lowering.layout import ceil_div

from .distributions import fill_uniform

__all__ = ["multinomial"]


_MANY = 128  # draws from a row, with replacement, that pay for a guide table
_LONG = 2**21  # weights in a row that is worth sharing among threads
_TILE_COST = 10_000  # nanoseconds
_LEAF_COST, _LEVEL_COST, _LOOK_UP_COST = 1.2, 12.0, 6.0


def _multinomial_shape(weights: Shape, num_samples: int, replacement: bool) -> Shape:
    if len(weights) not in (1, 2):
        raise ValueError(f"expected weights with 1 or 2 dimensions, got shape {weights}")
    if not isinstance(num_samples, int) or isinstance(num_samples, bool) or num_samples < 1:
        raise ValueError(f"expected num_samples to be an integer of at least 1, got {num_samples!r}")
    if replacement not in (False, True):
        raise ValueError(f"expected replacement to be True or False, got {replacement!r}")
    if weights[-1] == 0:
        raise ValueError(f"expected at least one category, got weights of shape {weights}")
    if not replacement and num_samples > weights[-1]:
        raise ValueError(
            f"expected at most {weights[-1]} samples without replacement, one for each category, "
            f"got {num_samples}"
        )
    return (*weights[:-1], num_samples)


def _multinomial_dtype(weights: np.dtype, **attrs: object) -> np.dtype:
    if weights.kind != "f":
        raise ValueError(f"expected float16, float32 or float64 weights, got {weights}")
    return np.dtype(np.int64)


def check_weights(weights: np.ndarray, num_samples: int, replacement: bool) -> None:
    """Raise the ValueError that `multinomial` gives for these arguments, if any. It names the first bad row.

    A backend's kernels need only notice that something is wrong, and call this for the reason.
    """
    _multinomial_shape(weights.shape, num_samples, replacement)
    _multinomial_dtype(weights.dtype)
    rows = np.atleast_2d(weights)
    with np.errstate(invalid="ignore"):
        invalid = ~((rows >= 0) & (rows < np.inf))
        positive = np.count_nonzero(rows > 0, axis=1)
    bad = invalid.any(axis=1) | (positive < (1 if replacement else num_samples))
    if not bad.any():
        return
    row = bad.argmax()
    if invalid[row].any():
        column = invalid[row].argmax()
        raise ValueError(
            f"multinomial: expected finite weights that are not negative, "
            f"got {rows[row, column]!s} in row {row}, category {column}"
        )
    if not positive[row]:
        raise ValueError(f"multinomial: expected a positive weight in every row, but row {row} sums to zero")
    raise ValueError(
        f"multinomial: expected {num_samples} positive weights to draw {num_samples} samples "
        f"without replacement, got {positive[row]} in row {row}"
    )


def _rows_of(weights: View) -> list[Any]:
    """Return the arguments that every kernel starts with."""
    return [weights, weights.strides[0] * weights.dtype.itemsize, weights.shape[1], weights.shape[0]]


def _per_tile(cost: float) -> int:
    return max(1, int(_TILE_COST / cost))


def _sum_leaves(lowering: Lowering, weights: View, sums: View) -> None:
    rows, leaves = weights.shape[0], ceil_div(weights.shape[1], FAN)
    lowering.step(
        Kernel("multinomial", "sum_leaves", weights.dtype.name),
        [*_rows_of(weights), sums, 8 * sums.strides[0], leaves, _per_tile(_LEAF_COST)],
        [sums],
        tiles=ceil_div(rows * leaves, _per_tile(_LEAF_COST)),
        cost=rows * leaves * _LEAF_COST,
    )


def _draw_from_trees(lowering: Lowering, weights: View, out: View, replacement: bool, failure: Any) -> None:
    (rows, size), draws = weights.shape, out.shape[-1]
    counts = [ceil_div(size, FAN)]
    while counts[-1] > 1:
        counts.append(ceil_div(counts[-1], FAN))
    levels: list[int] = []
    marks = 0
    for count in counts:
        levels += marks, count
        marks += 8 * FAN * ceil_div(count, FAN)
    tree_bytes = marks + 64 * ceil_div(2 * counts[0], 64)

    row_cost = draws * len(counts) * _LEVEL_COST * (1 if replacement else 2)
    trees: Any = 0
    if size >= _LONG:
        trees = lowering.empty((rows, tree_bytes // 8), np.float64)
        _sum_leaves(lowering, weights, trees)
    else:
        lowering.spare_kernels.append(Kernel("multinomial", "sum_leaves", weights.dtype.name))
        row_cost += counts[0] * _LEAF_COST
    tile_rows = _per_tile(row_cost)
    lowering.step(
        Kernel("multinomial", "descend", weights.dtype.name, replacement),
        [*_rows_of(weights), tile_rows, out, draws, trees, tree_bytes, marks, len(counts), *levels],
        [out],  # what it adds to the trees is private: no later step reads them
        tiles=ceil_div(rows, tile_rows),
        cost=rows * row_cost,
        scratch=0 if size >= _LONG else tree_bytes,
        **failure,
    )


def _draw_from_tables(lowering: Lowering, weights: View, out: View, failure: Any) -> None:
    rows, leaves = weights.shape[0], ceil_div(weights.shape[1], FAN)
    tables = lowering.empty((rows, TABLE_HEAD + leaves + TABLE_TAIL), np.float64)
    guides = lowering.empty((rows, leaves + 2), np.int64)
    _sum_leaves(lowering, weights, tables.narrow(1, TABLE_HEAD, leaves))
    row_cost = 20 + 3 * leaves
    lowering.step(
        Kernel("multinomial", "tabulate", weights.dtype.name),
        [*_rows_of(weights), _per_tile(row_cost), tables, guides, leaves],
        [tables, guides],
        tiles=ceil_div(rows, _per_tile(row_cost)),
        cost=rows * row_cost,
        **failure,
    )
    lowering.step(
        Kernel("multinomial", "look_up", weights.dtype.name),
        [*_rows_of(weights), _per_tile(_LOOK_UP_COST), out, out.shape[-1], tables, guides, leaves],
        [out],
        tiles=ceil_div(out.size, _per_tile(_LOOK_UP_COST)),
        cost=out.size * _LOOK_UP_COST,
        scratch=8 * LOOK_UP_BATCH,
    )


def _lower_multinomial(lowering: Lowering, weights: View, num_samples: int, replacement: bool) -> View:
    out = lowering.output()
    if not out.size:
        return out
    explain = functools.partial(check_weights, num_samples=num_samples, replacement=replacement)
    if override := lowering.overrides.get("multinomial"):
        rows = weights.spread((1, *weights.shape)[-2:])
        override(lowering, rows, out, bool(replacement), explain)
        return out
    if weights.strides[-1] != 1:
        weights = lowering.dense(weights)
    weights = weights.spread((1, *weights.shape)[-2:])
    # Each pick takes the place of the uniform number that decides it.
    fill_uniform(lowering, View(lowering, out.buffer, np.dtype(np.float64), out.shape, out.strides))
    failure = {"explain": explain, "about": [weights]}
    if replacement and num_samples >= _MANY:
        _draw_from_tables(lowering, weights, out, failure)
    else:
        _draw_from_trees(lowering, weights, out, bool(replacement), failure)
    return out


@define(shape=_multinomial_shape, dtype=_multinomial_dtype, lower=_lower_multinomial, pure=False)
def multinomial(
    weights: T | Plain, num_samples: int, replacement: bool = False, *, name: str | None = None
) -> T:
    """Draw int64 categories from each row of `weights`, in the order drawn. Each run draws afresh.

    Weights need not sum to one. A category of weight zero is never drawn.
    """
    return apply("multinomial", weights, num_samples=num_samples, replacement=replacement, name=name)
