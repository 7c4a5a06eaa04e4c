"""Drawing categories by weight."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import Plain, Shape, T, apply, define
from treadle.kernels import Kernel
from treadle.kernels.arguments.random import Descend, Level, LookUp, SumLeaves, Tabulate, Weights
from treadle.kernels.arguments.tree_layout import FAN, LOOK_UP_BATCH, TABLE_HEAD, TABLE_TAIL
from treadle.lowering import Lowering, View
from treadle.lowering.layout import ceil_div

from .distributions import fill_uniform

__all__ = ["multinomial"]

_MANY = 128  # draws from a row, with replacement, that pay for a guide table
_LONG = 2**21  # weights in a row that is worth sharing among threads
_TILE_COST = 10_000  # nanoseconds
_LEAF_COST, _LEVEL_COST, _LOOK_UP_COST = 1.2, 12.0, 6.0

_Check = Callable[[np.ndarray], None]  # raises the error for bad weights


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


def _weight_fields(weights: View) -> dict[str, Any]:
    """Return the fields of `Weights`, which all the kernels' arguments include."""
    (rows, size), step = weights.shape, weights.strides[0] * weights.dtype.itemsize
    return {"weights": weights, "row_step": step, "size": size, "rows": rows, "leaves": ceil_div(size, FAN)}


def _per_tile(cost: float) -> int:
    return max(1, int(_TILE_COST / cost))


def _emit(
    lowering: Lowering,
    kernel: Kernel,
    args: Weights,
    writes: list[View],
    count: int,
    cost: float,
    **rest: Any,
) -> None:
    """Emit a step of `count` items at `cost` nanoseconds each, with `_per_tile(cost)` in a tile."""
    lowering.step(kernel, args, writes, tiles=ceil_div(count, _per_tile(cost)), cost=count * cost, **rest)


def _sum_leaves(lowering: Lowering, weights: View, sums: View) -> None:
    step, tile_leaves = 8 * sums.strides[0], _per_tile(_LEAF_COST)
    args = SumLeaves(**_weight_fields(weights), sums=sums, sums_step=step, tile_leaves=tile_leaves)
    kernel = Kernel("multinomial", "sum_leaves", weights.dtype.name)
    _emit(lowering, kernel, args, [sums], args.rows * args.leaves, _LEAF_COST)


def _draw_from_trees(
    lowering: Lowering, weights: View, out: View, replacement: bool, explain: _Check
) -> None:
    (rows, size), draws = weights.shape, out.shape[-1]
    levels: list[Level] = []
    count, end = size, 0
    while count > 1 or not levels:
        count = ceil_div(count, FAN)
        levels.append(Level(offset=end, count=count))
        end += 8 * FAN * ceil_div(count, FAN)
    tree_bytes = end + 64 * ceil_div(2 * levels[0].count, 64)  # 16 bits for each leaf come last

    row_cost = draws * len(levels) * _LEVEL_COST * (1 if replacement else 2)
    trees = lowering.empty((rows, tree_bytes // 8), np.float64) if size >= _LONG else None
    if trees is None:
        lowering.spare_kernels.append(Kernel("multinomial", "sum_leaves", weights.dtype.name))
        row_cost += levels[0].count * _LEAF_COST
    else:
        _sum_leaves(lowering, weights, trees)
    args = Descend(
        **_weight_fields(weights), tile_rows=_per_tile(row_cost), out=out, draws=draws,
        trees=trees, tree_bytes=tree_bytes, taken_offset=end, levels=levels,
    )  # fmt: skip
    kernel = Kernel("multinomial", "descend", weights.dtype.name, replacement)
    scratch = tree_bytes if trees is None else 0
    # The step also writes to the trees, but no later one reads them.
    _emit(lowering, kernel, args, [out], rows, row_cost, scratch=scratch, explain=explain, about=[weights])


def _draw_from_tables(lowering: Lowering, weights: View, out: View, explain: _Check) -> None:
    rows, leaves = weights.shape[0], ceil_div(weights.shape[1], FAN)
    tables = lowering.empty((rows, TABLE_HEAD + leaves + TABLE_TAIL), np.float64)
    guides = lowering.empty((rows, leaves + 2), np.int64)
    _sum_leaves(lowering, weights, tables.narrow(1, TABLE_HEAD, leaves))
    shared, row_cost = _weight_fields(weights), 20 + 3 * leaves

    kernel = Kernel("multinomial", "tabulate", weights.dtype.name)
    tabulate = Tabulate(**shared, tile_rows=_per_tile(row_cost), tables=tables, guides=guides)
    _emit(lowering, kernel, tabulate, [tables, guides], rows, row_cost, explain=explain, about=[weights])

    kernel = Kernel("multinomial", "look_up", weights.dtype.name)
    draws, tile_draws = out.shape[-1], _per_tile(_LOOK_UP_COST)
    look_up = LookUp(**shared, tile_draws=tile_draws, out=out, draws=draws, tables=tables, guides=guides)
    _emit(lowering, kernel, look_up, [out], out.size, _LOOK_UP_COST, scratch=8 * LOOK_UP_BATCH)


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
    if replacement and num_samples >= _MANY:
        _draw_from_tables(lowering, weights, out, explain)
    else:
        _draw_from_trees(lowering, weights, out, bool(replacement), explain)
    return out


@define(shape=_multinomial_shape, dtype=_multinomial_dtype, lower=_lower_multinomial, pure=False)
def multinomial(
    weights: T | Plain, num_samples: int, replacement: bool = False, *, name: str | None = None
) -> T:
    """Draw int64 categories from each row of `weights`, in the order drawn. Each run draws afresh.

    Weights need not sum to one. A category of weight zero is never drawn.
    """
    return apply("multinomial", weights, num_samples=num_samples, replacement=replacement, name=name)
