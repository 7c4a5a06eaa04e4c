"""MXNet's operators for segmentation and detection: resampling, warping, regions and boxes."""

import functools
import math
from typing import Any, Literal

from treadle.graph import Expression, apply
from treadle.ops import functions as f

from ..expressions import Slot, cast, constant
from ..loaded import ModelFileError
from .layers import checked_bias, deconvolution
from .table import Floats, Ints, counting, deferred, operator, size_of, stated

BoxFormat = Literal["corner", "center"]


@operator("UpSampling", unused="num_args")
def upsampling(
    x: Expression,
    *others: Expression,
    scale: int,
    sample_type: Literal["nearest", "bilinear"],
    num_filter: int = 0,
    multi_input_mode: Literal["concat", "sum"] = "concat",
) -> Expression:
    if scale < 1:
        raise ModelFileError(f"expected a scale of at least 1, got {scale}")
    if sample_type == "bilinear":  # whatever its weights are, they are stored
        if len(others) != 1:
            raise ModelFileError(f"expected data and a weight, got {1 + len(others)} inputs")
        kernel, stride, pad = ((size, size) for size in (2 * scale - scale % 2, scale, scale // 2))
        return deconvolution(
            x, others[0], kernel=kernel, num_filter=num_filter, stride=stride, pad=pad, num_group=num_filter
        )
    first = f.repeat(f.repeat(x, scale, 3), scale, 2)
    parts = [first, *(deferred("mx_upsample_like", other, first) for other in others)]
    joins = others and multi_input_mode == "concat"
    return f.concatenate(parts, 1) if joins else functools.reduce(f.add, parts)


@operator("_contrib_BilinearResize2D")
def bilinear_resize(
    x: Expression,
    like: Slot = None,
    *,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: Literal[
        "size", "like", "odd_scale", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"
    ] = "size",
    align_corners: bool = True,
) -> Expression:
    scales = (scale_height, None if scale_height is None else scale_width)  # MXNet looks only for the first
    target = {"mode": mode, "sizes": (height, width), "scales": scales}
    return deferred("mx_resize", x, like if mode == "like" else None, align_corners=align_corners, **target)


@operator("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(x: Expression, *, output_size: Ints = ()) -> Expression:
    size = output_size[0] if len(output_size) == 1 else output_size or 1
    return deferred("adaptive_avg_pool2d", x, size=size)


@operator("_image_to_tensor")
def to_tensor(x: Expression) -> Expression:
    return f.moveaxis(cast(x, "float32"), -1, -3) / 255


@operator("_image_normalize")
def normalize(x: Expression, *, mean: Floats = (0.0,), std: Floats = (1.0,)) -> Expression:
    return (x - constant(mean, x.dtype)[:, None, None]) / constant(std, x.dtype)[:, None, None]


@operator("BilinearSampler")
def bilinear_sampler(x: Expression, grid: Expression) -> Expression:
    return apply("mx_bilinear_sample", x, grid)


@operator("GridGenerator")
def grid_generator(
    x: Expression, *, transform_type: Literal["affine", "warp"], target_shape: Ints = (0, 0)
) -> Expression:
    if transform_type == "warp":
        across = x[:, 0] + deferred("mx_arange_like", x, axis=3)
        down = x[:, 1] + deferred("mx_arange_like", x, axis=2)[:, None]
        pairs = (across, size_of(x, 3)), (down, size_of(x, 2))
        return f.stack([at / (cast(size - 1, x.dtype) / 2) - 1 for at, size in pairs], 1)
    if len(target_shape) != 2 or min(target_shape) < 2:
        raise ModelFileError(f"expected a target_shape of two sizes above 1, got {target_shape}")
    down, across = (counting(size, x.dtype, start=-1, step=2 / (size - 1)) for size in target_shape)
    matrix = deferred("mx_reshape", x, codes=(0, 2, 3, 1, 1))
    return matrix[:, :, 0] * across + matrix[:, :, 1] * down[:, None] + matrix[:, :, 2]


@operator("SpatialTransformer")
def spatial_transformer(
    x: Expression,
    loc: Expression,
    *,
    transform_type: Literal["affine"],
    sampler_type: Literal["bilinear"],
    target_shape: Ints,
) -> Expression:
    return bilinear_sampler(x, grid_generator(loc, transform_type=transform_type, target_shape=target_shape))


@operator("_contrib_DeformableConvolution")
def deformable_convolution(
    x: Expression,
    offset: Expression,
    weight: Expression,
    bias: Slot = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    num_group: int = 1,
    num_deformable_group: int = 1,
    no_bias: bool = False,
    layout: Literal["NCHW"] | None = None,
) -> Expression:
    window: Any = {"kernel": kernel, "stride": stride or 1, "padding": pad or 0, "dilation": dilate or 1}
    taps = apply("mx_deformed_taps", x, offset, groups=num_deformable_group, **window)
    filters = stated(weight, "weight", num_filter, None, *kernel).reshape(num_filter, -1, 1, 1)
    return f.conv2d(taps, filters, checked_bias(bias, no_bias, num_filter), groups=num_group)


@operator("ROIPooling")
def roi_pooling(x: Expression, rois: Expression, *, pooled_size: Ints, spatial_scale: float) -> Expression:
    return apply("mx_roi_pool", x, rois, size=pooled_size, scale=spatial_scale)


@operator("_contrib_PSROIPooling")
def position_roi_pooling(
    x: Expression,
    rois: Expression,
    *,
    spatial_scale: float,
    output_dim: int,
    pooled_size: int,
    group_size: int = 0,
) -> Expression:
    sizes: Any = {"size": pooled_size, "side": group_size or pooled_size, "channels": output_dim}
    return apply("mx_position_roi_pool", x, rois, scale=spatial_scale, **sizes)


@operator("_contrib_ROIAlign")
def roi_align(
    x: Expression,
    rois: Expression,
    *,
    pooled_size: Ints,
    spatial_scale: float,
    sample_ratio: int = -1,
    position_sensitive: bool = False,
    aligned: bool = False,
) -> Expression:
    groups = math.prod(pooled_size) if position_sensitive else 1
    sampling: Any = {"samples": sample_ratio, "groups": groups, "aligned": aligned}
    return apply("mx_roi_align", x, rois, size=pooled_size, scale=spatial_scale, **sampling)


@operator("_contrib_Proposal _contrib_MultiProposal Proposal", output="output score")
def proposal(
    cls_prob: Expression,
    bbox_pred: Expression,
    im_info: Expression,
    *,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: int = 300,
    threshold: float = 0.7,
    rpn_min_size: int = 16,
    scales: Floats = (4.0, 8.0, 16.0, 32.0),
    ratios: Floats = (0.5, 1.0, 2.0),
    feature_stride: int = 16,
    output_score: bool = False,
    iou_loss: bool = False,
) -> list[Expression]:
    anchors: Any = {"scales": scales, "ratios": ratios, "stride": feature_stride, "iou_loss": iou_loss}
    kept: Any = {"before": rpn_pre_nms_top_n, "after": rpn_post_nms_top_n, "min_size": rpn_min_size}
    results = apply("mx_proposal", cls_prob, bbox_pred, im_info, threshold=threshold, **anchors, **kept)
    return [f.stop_gradient(result) for result in results]


@operator("_contrib_MultiBoxPrior MultiBoxPrior")
def multibox_prior(
    x: Expression,
    *,
    sizes: Floats = (1.0,),
    ratios: Floats = (1.0,),
    clip: bool = False,
    steps: Floats = (-1.0, -1.0),
    offsets: Floats = (0.5, 0.5),
) -> Expression:
    return deferred(
        "mx_multibox_prior", x, sizes=sizes, ratios=ratios, clip=clip, steps=steps, offsets=offsets
    )


@operator("_contrib_MultiBoxDetection MultiBoxDetection")
def multibox_detection(
    cls_prob: Expression,
    loc_pred: Expression,
    anchor: Expression,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    background_id: Literal["0"] = "0",
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Floats = (0.1, 0.1, 0.2, 0.2),
    nms_topk: int = -1,
) -> Expression:
    decoding: Any = {"clip": clip, "threshold": threshold, "variances": variances}
    nms: Any = {"nms_threshold": nms_threshold, "force_suppress": force_suppress, "nms_topk": nms_topk}
    return f.stop_gradient(apply("mx_multibox_detection", cls_prob, loc_pred, anchor, **decoding, **nms))


@operator("_contrib_box_nms _contrib_box_non_maximum_suppression", output="output{}")
def box_nms(
    x: Expression,
    *,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0.0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: BoxFormat = "corner",
    out_format: BoxFormat = "corner",
) -> Expression:
    fields: Any = {"coord_start": coord_start, "score_index": score_index, "id_index": id_index}
    valid: Any = {"valid_thresh": valid_thresh, "topk": topk, "background_id": background_id}
    nms: Any = {"overlap_thresh": overlap_thresh, "force_suppress": force_suppress}
    return apply("mx_box_nms", x, in_format=in_format, out_format=out_format, **fields, **valid, **nms)


@operator("_contrib_box_iou")
def box_iou(a: Expression, b: Expression, *, format: BoxFormat = "corner") -> Expression:
    return apply("mx_box_iou", a, b, format=format)


@operator("_contrib_box_decode")
def box_decode(
    x: Expression,
    anchors: Expression,
    *,
    std0: float = 1.0,
    std1: float = 1.0,
    std2: float = 1.0,
    std3: float = 1.0,
    clip: float = -1.0,
    format: BoxFormat = "center",
) -> Expression:
    centres, sizes = anchors[..., :2], anchors[..., 2:]
    if format == "corner":
        centres, sizes = (centres + sizes) / 2, sizes - centres
    middle = x[..., :2] * constant([std0, std1], x.dtype) * sizes + centres
    growth = x[..., 2:] * constant([std2, std3], x.dtype)
    half = f.exp(f.minimum(growth, clip) if clip > 0 else growth) * sizes / 2
    return f.stop_gradient(f.concatenate([middle - half, middle + half], -1))
