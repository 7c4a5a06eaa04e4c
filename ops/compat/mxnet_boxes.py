"""The box operators of MXNet's detection models: anchors, proposals and suppression. They run in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from treadle.graph import UNKNOWN, Shape, T, constant_like
from treadle.graph.checks import expect_rank, expect_shape, integer

from ..composite import Floats, partial_composite
from .mxnet_composites import check_table
from .numpy_ops import in_numpy


def as_corners(boxes: np.ndarray, format: str) -> np.ndarray:
    """Return boxes as two corners, from that "corner" format or from a "center" and sizes."""
    if format == "corner":
        return boxes
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def _centres(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def _overlap(a: np.ndarray, b: np.ndarray, pixel: int = 0) -> np.ndarray:
    """Return intersection over union. `pixel` is 1 where a box includes its far edges."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + pixel
    shared = np.maximum(sides, 0).prod(-1)
    first, second = (np.maximum(box[..., 2:] - box[..., :2] + pixel, 0).prod(-1) for box in (a, b))
    return np.where(shared > 0, shared / (first + second - shared), 0)


def suppress(
    boxes: np.ndarray,
    classes: np.ndarray | None,
    clashes: Callable[[np.ndarray], np.ndarray],
    pixel: int = 0,
    most: float = math.inf,
) -> np.ndarray:
    """Return the positions of the boxes, given best first, that no surviving better box clashes with."""
    kept: list[int] = []
    rest = np.arange(len(boxes))
    while len(rest) and len(kept) < most:
        best, rest = rest[0], rest[1:]
        kept.append(best)
        lost = clashes(_overlap(boxes[best], boxes[rest], pixel))
        rest = rest[~(lost if classes is None else lost & (classes[rest] == classes[best]))]
    return np.array(kept, np.int64)


def best_first(scores: np.ndarray) -> np.ndarray:
    """Return the order of falling scores, with ties as they come."""
    return np.argsort(-scores, kind="stable")


def _iou_shape(a: Shape, b: Shape, format: str) -> Shape:
    for shape in (a, b):
        expect_shape("boxes", shape, (*shape[:-1], 4))
    return (*a[:-1], *b[:-1])


@in_numpy(_iou_shape)
def mx_box_iou(a: np.ndarray, b: np.ndarray, format: str) -> np.ndarray:
    """Return the overlap of every box of `a` with every box of `b`."""
    a, b = as_corners(a, format), as_corners(b, format)
    return _overlap(a.reshape(*a.shape[:-1], *[1] * (b.ndim - 1), 4), b)


def _nms_shape(x: Shape, *, coord_start: int, score_index: int, id_index: int, **_: object) -> Shape:
    ends = [integer(coord_start, "coord_start", 0) + 3, integer(score_index, "score_index", 0)]
    last = max(*ends, integer(id_index, "id_index"))
    if len(x) < 2 or x[-1] <= last:
        raise ValueError(f"expected (..., boxes, fields) with at least {last + 1} fields, got shape {x}")
    return x


@in_numpy(_nms_shape)
def mx_box_nms(
    x: np.ndarray,
    *,
    overlap_thresh: float,
    valid_thresh: float,
    topk: int,
    coord_start: int,
    score_index: int,
    id_index: int,
    background_id: int,
    force_suppress: bool,
    in_format: str,
    out_format: str,
) -> np.ndarray:
    """Return each list's surviving boxes, best first, followed by rows of -1."""
    if topk == 0:
        return x
    result, place = np.full_like(x, -1), slice(coord_start, coord_start + 4)
    for item in np.ndindex(x.shape[:-2]):
        valid = x[item][:, score_index] > valid_thresh
        if id_index >= 0:
            valid &= x[item][:, id_index] != background_id
        rows = x[item][valid]
        rows = rows[best_first(rows[:, score_index])[: topk if topk > 0 else None]]
        classes = None if force_suppress or id_index < 0 else np.trunc(rows[:, id_index])
        corners = as_corners(rows[:, place], in_format)
        rows = rows[suppress(corners, classes, lambda iou: iou > overlap_thresh)]
        if in_format != out_format:
            boxes = rows[:, place]
            changed = _centres(boxes) if in_format == "corner" else as_corners(boxes, in_format)
            rows[:, place] = np.where(boxes[:, :1] < 0, boxes, changed)  # MXNet takes these for padding
        result[item][: len(rows)] = rows
    return result


@partial_composite()
def mx_multibox_prior(x: T, sizes: Floats, ratios: Floats, clip: bool, steps: Floats, offsets: Floats) -> T:
    """Return SSD's anchors: every size at the first ratio, every ratio at the first size."""
    expect_rank("a feature map", x.shape, 4)
    height, width = x.shape[2:]
    if not sizes or not ratios or min(ratios) <= 0 or len(steps) != 2 or len(offsets) != 2 or not x.size:
        raise ValueError("expected a feature map, sizes, positive ratios, two steps and two offsets")
    kinds = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    check_table(height * width * len(kinds) * 4)
    step_y, step_x = steps if min(steps) > 0 else (1 / height, 1 / width)
    with np.errstate(all="ignore"):
        boxes = np.empty((height, width, len(kinds), 4))
        boxes[..., 0] = ((np.arange(width) + offsets[1]) * step_x)[:, None]
        boxes[..., 1] = ((np.arange(height) + offsets[0]) * step_y)[:, None, None]
        boxes[..., 2:] = [(s * height / width * math.sqrt(r), s / math.sqrt(r)) for s, r in kinds]
        anchors = as_corners(boxes, "center").reshape(1, -1, 4)
        return constant_like(x, (anchors.clip(0, 1) if clip else anchors).astype(x.dtype))


def _detection_shape(
    scores: Shape, shifts: Shape, anchors: Shape, *, variances: Floats, **_: object
) -> Shape:
    expect_rank("class scores (batch, classes, anchors)", scores, 3)
    expect_shape("box predictions", shifts, (scores[0], scores[2] * 4))
    expect_shape("anchors", anchors, (1, scores[2], 4))
    if scores[1] < 2 or len(variances) != 4:
        raise ValueError(f"expected two or more classes and four variances, got {scores[1]} and {variances}")
    return (scores[0], scores[2], 6)


def _shifted(anchors: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Move and scale boxes, both given and returned as centres and sizes."""
    centres, sizes = anchors[..., :2], anchors[..., 2:]
    return np.concatenate([shifts[..., :2] * sizes + centres, np.exp(shifts[..., 2:]) * sizes], -1)


@in_numpy(_detection_shape)
def mx_multibox_detection(
    scores: np.ndarray,
    shifts: np.ndarray,
    anchors: np.ndarray,
    *,
    clip: bool,
    threshold: float,
    nms_threshold: float,
    force_suppress: bool,
    variances: Floats,
    nms_topk: int,
) -> np.ndarray:
    """Return SSD's rows of class, score and box. A suppressed row stays in place, with a class of -1."""
    result = np.full((len(scores), scores.shape[2], 6), -1, scores.dtype)
    for goal, table, shift in zip(result, scores[:, 1:], shifts, strict=True):
        scaled = shift.reshape(-1, 4) * np.array(variances, shift.dtype)
        boxes = as_corners(_shifted(_centres(anchors[0]), scaled), "center")
        rows = np.column_stack([table.argmax(0), table.max(0), boxes.clip(0, 1) if clip else boxes])
        rows = rows[table.max(0) >= threshold].astype(goal.dtype)
        goal[: len(rows)] = rows
        if 0 < nms_threshold <= 1:
            best = rows[best_first(rows[:, 1])[: nms_topk if nms_topk > 0 else None]]
            kept = suppress(best[:, 2:], None if force_suppress else best[:, 0], lambda o: o >= nms_threshold)
            goal[: len(best)] = best
            goal[:, 0] = -1
            goal[kept, 0] = best[kept, 0]
    return result


def _proposal_shape(
    scores: Shape, shifts: Shape, images: Shape, *, scales: Floats, ratios: Floats, after: int, **_: object
) -> list[Shape]:
    kinds = len(scales) * len(ratios)
    expect_shape("scores", scores, (UNKNOWN, 2 * kinds, UNKNOWN, UNKNOWN))
    expect_shape("box predictions", shifts, (scores[0], 4 * kinds, *scores[2:]))
    expect_shape("image sizes and scales", images, (scores[0], 3))
    if 0 in scores[1:]:
        raise ValueError(f"expected at least one anchor, got scores of shape {scores}")
    count = scores[0] * integer(after, "the number of proposals", 1)
    return [(count, 5), (count, 1)]


def _grid_anchors(height: int, width: int, stride: int, scales: Floats, ratios: Floats) -> np.ndarray:
    """Return Faster R-CNN's anchors as centres and sizes, in the order (row, column, ratio, scale)."""
    shapes = np.array(ratios, np.float32)
    widths = np.floor(np.sqrt(np.floor(stride * stride / shapes)) + 0.5)
    sizes = np.stack([widths, np.floor(widths * shapes + 0.5)], -1)[:, None] * np.array(scales)[:, None]
    anchors = np.empty((height, width, len(ratios) * len(scales), 4), np.float32)
    anchors[..., 0] = (np.arange(width) * stride + (stride - 1) / 2)[:, None]
    anchors[..., 1] = (np.arange(height) * stride + (stride - 1) / 2)[:, None, None]
    anchors[..., 2:] = sizes.reshape(-1, 2)
    return anchors


@in_numpy(_proposal_shape, outputs=2)
def mx_proposal(
    scores: np.ndarray,
    shifts: np.ndarray,
    images: np.ndarray,
    *,
    before: int,
    after: int,
    threshold: float,
    min_size: int,
    scales: Floats,
    ratios: Floats,
    stride: int,
    iou_loss: bool,
) -> list[np.ndarray]:
    """Return `after` regions of each image and their scores. If too few survive, they repeat."""
    height, width = scores.shape[2:]
    anchors = _grid_anchors(height, width, stride, scales, ratios)
    down, across = np.ogrid[:height, :width]
    rows, edge = np.empty((len(scores), after, 6), scores.dtype), np.array([1, 1, -1, -1], np.float32) / 2
    for item, (image_height, image_width, scale) in enumerate(images):
        shift = shifts[item].transpose(1, 2, 0).reshape(anchors.shape)
        if iou_loss:
            boxes = as_corners(anchors, "center") + shift
        else:
            boxes = as_corners(_shifted(anchors, shift), "center")
        boxes = (boxes + edge).clip(0, np.array([image_width, image_height] * 2) - 1).reshape(-1, 4)
        inside = (down < image_height // stride) & (across < image_width // stride)
        score = np.where(inside, scores[item, anchors.shape[2] :], -1).transpose(1, 2, 0).flatten()
        small = (boxes[:, 2:] - boxes[:, :2] + 1 < min_size * scale).any(-1)
        boxes[small] -= edge * min_size * scale
        score[small] = -1
        best = best_first(score)[: before if before > 0 else None]
        kept = np.resize(best[suppress(boxes[best], None, lambda iou: iou > threshold, 1, after)], after)
        rows[item] = np.column_stack([np.full(after, item), boxes[kept], score[kept]])
    return [rows[..., :5].reshape(-1, 5), rows[..., 5].reshape(-1, 1)]
