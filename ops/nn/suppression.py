"""Non-maximum suppression of a detector's boxes."""

from typing import Any

import numpy as np

from treadle.graph import UNKNOWN, Op, Plain, Shape, T, add_op, apply
from treadle.graph.checks import expect_rank, expect_shape, floating, integer
from treadle.graph.sizes import larger, smaller
from treadle.kernels import Kernel
from treadle.kernels.arguments.selection import Suppress, suppress_scratch
from treadle.lowering import Lowering, View

from ..composite import Number, number
from ..selection import indices_of, masked
from ..shapes import concatenate

__all__ = ["non_max_suppression"]


def _shape(boxes: Shape, scores: Shape, *limits: Shape, centred: bool, most: Number | None) -> Shape:
    expect_rank("scores (batch, classes, boxes)", scores, 3)
    expect_shape("boxes", boxes, (scores[0], scores[2], 4))
    if len(limits) not in (1, 2) or any(size != 1 for limit in limits for size in limit):
        raise ValueError(f"expected one number for each threshold, got shapes {limits}")
    if scores[2] >= 2**31:
        raise ValueError(f"expected fewer than 2**31 boxes, got {scores[2]}")
    if most is None or most is UNKNOWN or scores[2] is UNKNOWN:
        return (*scores[:2], scores[2] if most is None else UNKNOWN)
    count: Any = number(most, "the number of boxes")
    return (
        *scores[:2],
        scores[2] if count >= 2**31 else smaller(integer(larger(count, 0), "most"), scores[2]),
    )


def _dtype(boxes: np.dtype, scores: np.dtype, *limits: np.dtype, **_: object) -> type:
    floating(boxes, scores)
    return np.int64


def _corners(boxes: Any, centred: bool, join: Any, lower: Any, upper: Any) -> Any:
    """Return boxes with their lower ends first. Any diagonal will do for those that are not centred."""
    start, end = boxes[..., :2], boxes[..., 2:]
    start, end = (start - end / 2, start + end / 2) if centred else (start, end)
    return join([lower(start, end), upper(start, end)], -1)


def _reference(
    boxes: np.ndarray, scores: np.ndarray, *limits: np.ndarray, centred: bool, most: Number | None
) -> np.ndarray:
    kept = np.full(_shape(boxes.shape, scores.shape, (), centred=centred, most=most), -1)
    corners = _corners(boxes.astype(np.float32), centred, np.concatenate, np.minimum, np.maximum)
    overlap, *floor = (limit.astype(np.float32).item() for limit in limits)
    for item, kind in np.ndindex(scores.shape[:2]):
        row, areas = (
            scores[item, kind].astype(np.float32),
            np.prod(corners[item, :, 2:] - corners[item, :, :2], 1),
        )
        rest = np.argsort(-row, kind="stable")
        rest = rest[row[rest] > floor[0]] if floor else rest
        for place in range(kept.shape[2]):
            if len(rest):
                kept[item, kind, place], best, others = (
                    rest[0],
                    corners[item, rest[0]],
                    corners[item, rest[1:]],
                )
                sides = np.minimum(best[2:], others[:, 2:]) - np.maximum(best[:2], others[:, :2])
                shared = np.maximum(sides, 0).prod(1)
                share = np.where(shared > 0, shared / (areas[rest[0]] + areas[rest[1:]] - shared), 0)
                rest = rest[1:][~(share > overlap)]
    return kept


def _lower(lowering: Lowering, boxes: View, scores: View, *limits: View, centred: bool, most: object) -> View:
    y, count = lowering.output(), scores.shape[2]
    boxes, scores, *scalars = (lowering.dense(x, dtype=np.float32) for x in (boxes, scores, *limits))
    corners = _corners(
        boxes,
        centred,
        concatenate,
        lambda *ends: apply("minimum", *ends),
        lambda *ends: apply("maximum", *ends),
    )
    args = Suppress(
        corners=lowering.dense(corners), scores=scores, overlap=scalars[0], floor=scalars[-1], y=y,
        has_floor=len(limits) - 1, classes=y.shape[1], count=count, most=y.shape[2],
    )  # fmt: skip
    tiles, scratch = y.shape[0] * y.shape[1], suppress_scratch(count, y.shape[2])
    cost = 3.0 * scores.size + 50.0 * y.size
    lowering.step(Kernel("selection", "suppress"), args, [y], tiles=tiles, cost=cost, scratch=scratch)
    return y


# For each item and class, the numbers of the surviving boxes, best first, then -1
add_op(
    Op(
        "survivors",
        shape=_shape,
        dtype=_dtype,
        reference=_reference,
        lower=_lower,
        counts=("most",),
        expects={2: "float32", 3: "float32"},
    )
)


def non_max_suppression(
    boxes: T | Plain,
    scores: T | Plain,
    iou_threshold: T | float = 0.5,
    score_threshold: T | float | None = None,
    max_per_class: T | int | None = None,
    centred: bool = False,
    *,
    name: str | None = None,
) -> T:
    """Return an int64 row of (item, class, box) for each box that no better survivor overlaps too much.

    `boxes` is (batch, boxes, 4): two opposite corners, or with `centred` a centre and sizes. `scores` is
    (batch, classes, boxes). Both are compared in float32. Each class's rows come best first.
    """
    kept = apply(
        "survivors",
        boxes,
        scores,
        iou_threshold,
        score_threshold,
        centred=centred,
        most=max_per_class,
        name=name,
    )
    is_kept = kept >= 0
    return concatenate([indices_of(is_kept)[:2].T, masked(kept, is_kept, 0)[:, None]], 1)
