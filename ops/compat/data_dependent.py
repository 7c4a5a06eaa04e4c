"""Ops whose results' shapes depend on values. They run in NumPy when a plan is made, and leave constants."""

import numpy as np

from treadle.graph.checks import expect_rank, expect_shape, one_axis

from ..composite import Number, number
from .mxnet_boxes import as_corners, best_first, suppress
from .numpy_ops import in_numpy


def _int64(*dtypes: np.dtype, **_: object) -> np.dtype:
    return np.dtype(np.int64)


@in_numpy(None, _int64)
def nonzero_places(x: np.ndarray) -> np.ndarray:
    """Return the indices of the elements that are not zero, in C order, as [axis, element]."""
    return np.argwhere(x).T.copy()


@in_numpy(None, _int64, outputs=3)
def distinct_places(x: np.ndarray, *, axis: int, ascending: bool) -> list[np.ndarray]:
    """Return where each distinct slice first stands, which of them each slice is, and their counts."""
    _, first, which, counts = np.unique(x, True, True, True, one_axis(axis, x.ndim))
    order = np.arange(len(first)) if ascending else np.argsort(first)
    return [first[order], np.argsort(order)[which.ravel()], counts[order]]


@in_numpy(None, _int64)
def surviving_boxes(
    boxes: np.ndarray,
    scores: np.ndarray,
    *,
    centred: bool,
    most: Number,
    overlap: Number,
    floor: Number | None,
) -> np.ndarray:
    """Return (item, class, box) for each class's `most` best boxes that no better one overlaps too much."""
    expect_rank("scores (batch, classes, boxes)", scores.shape, 3)
    expect_shape("boxes", boxes.shape, (len(scores), scores.shape[2], 4))
    count, limit = number(most, "the number of boxes"), np.float32(number(overlap, "the overlap"))
    start, end = np.split(as_corners(boxes, "center" if centred else "corner"), 2, -1)
    corners = np.concatenate([np.minimum(start, end), np.maximum(start, end)], -1)  # any diagonal will do
    rows = []
    for item, kind in np.ndindex(scores.shape[:2]):
        order = best_first(scores[item, kind])
        if floor is not None:
            order = order[scores[item, kind, order] > number(floor, "the lowest score")]
        kept = order[suppress(corners[item, order], None, lambda share: share > limit, most=count)]
        rows += [(item, kind, box) for box in kept]
    return np.array(rows, np.int64).reshape(-1, 3)
