"""ONNX's operators for object detection."""

from typing import Any

from treadle.graph import Expression, Shape, apply
from treadle.ops import functions as f

from ..expressions import Slot, cast, constant, widened
from .layers import check_kernel, window_of
from .table import Setting, choice, same_as, translates


@translates("NonMaxSuppression")
def non_max_suppression(
    boxes: Expression,
    scores: Expression,
    most: Setting = None,
    overlap: Slot = None,
    floor: Slot = None,
    *,
    center_point_box: int,
) -> Expression:
    limit, count = 0.0 if overlap is None else overlap, 0 if most is None else most
    return f.non_max_suppression(boxes, scores, limit, floor, count, bool(center_point_box))


@translates("RoiAlign")
def roi_align(
    x: Expression,
    corners: Expression,
    items: Expression,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Expression:
    op, fixed = choice("mode", mode, {"avg": ("mx_roi_align", {"groups": 1}), "max": ("roi_align_max", {})})
    mappings = {"half_pixel": True, "output_half_pixel": False}
    aligned = choice("coordinate_transformation_mode", coordinate_transformation_mode, mappings)
    regions = f.concatenate([cast(items, widened(corners).dtype)[:, None], widened(corners)], 1)
    attrs: Any = {"size": (output_height, output_width), "scale": spatial_scale, "samples": sampling_ratio}
    return cast(apply(op, x, regions, aligned=aligned, **attrs | fixed), x.dtype)


same_as("MaxRoiPool", "mx_roi_pool", size="pooled_shape", scale="spatial_scale")


@translates("DeformConv", attributes_of=[window_of], widens=True)
def deform_conv(
    x: Expression,
    weight: Expression,
    offsets: Expression,
    bias: Slot = None,
    mask: Slot = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Shape = (),
    **attrs: Any,
) -> Expression:
    window = window_of(**attrs)
    check_kernel(weight, kernel_shape)
    bias = constant(0, x.dtype) if bias is None else bias
    return apply("deformed_conv", x, weight, offsets, bias, mask, groups=group, fields=offset_group, **window)
