"""ONNX's operators that resample, transform or draw signals."""

from collections.abc import Sequence

import numpy as np

from treadle.graph import Expression, Shape, apply
from treadle.graph.tensor import call
from treadle.ops import functions as f
from treadle.ops.compat.resampling import check_method

from ..expressions import Slot, cast, constant, typed
from .narrow import Typed, converted, element_of, holder_of
from .table import Setting, dtype_of, translates

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@translates("Resize")
def resize(
    x: Expression,
    roi: Setting = None,
    scales: Setting = None,
    sizes: Setting = None,
    *,
    mode: str,
    antialias: int = 0,
    axes: Shape | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "legacy",
    version: int,
) -> Expression:
    if version == 10:  # its only inputs are the data and the scales
        roi, scales = None, roi
    mode = _OLD_MODES.get(mode, mode)
    check_method(mode, coordinate_transformation_mode, nearest_mode, keep_aspect_ratio_policy)
    return apply(
        "resample",
        x,
        scales=scales,
        sizes=sizes,
        axes=axes,
        crop=roi if coordinate_transformation_mode == "tf_crop_and_resize" else None,
        aspect=keep_aspect_ratio_policy,
        mapping=coordinate_transformation_mode,
        mode=mode,
        rounding=nearest_mode,
        cubic=cubic_coeff_a,
        antialias=bool(antialias),
        inside_only=bool(exclude_outside),
        fill=extrapolation_value,
    )


@translates("Upsample")
def upsample(x: Expression, scales: Setting, *, mode: str) -> Expression:
    return resize(x, scales, mode=mode, version=10)


@translates("GridSample")
def grid_sample(
    x: Expression, grid: Expression, *, align_corners: int, mode: str, padding_mode: str
) -> Expression:
    mode = _OLD_MODES.get(mode, mode)
    return apply("grid_sample", x, grid, mode=mode, padding=padding_mode, align_corners=bool(align_corners))


@translates("DFT")
def dft(
    x: Expression, length: Setting = None, axis: Setting = -2, *, inverse: int, onesided: int
) -> Expression:
    return apply("fourier", x, axis=axis, length=length, inverse=bool(inverse), onesided=bool(onesided))


@translates("STFT", widens=True)
def stft(
    x: Expression, step: Setting, window: Slot = None, length: Setting = None, *, onesided: int
) -> Expression:
    return dft(apply("frames", x, window, step=step, length=length), inverse=0, onesided=onesided)


@translates("MelWeightMatrix")
def mel_weight_matrix(
    bands: Setting, length: Setting, rate: Setting, low: Expression, high: Setting, *, output_datatype: int
) -> Typed:
    dtype = element_of(output_datatype)
    weights = apply("mel_filters", low, bands=bands, length=length, rate=rate, low=low, high=high)
    return converted(typed(weights, np.float64), dtype)


# Draws come from Treadle's generator, which `td.random.seed` sets, so a node's own `seed` is refused.


def _draw(op: str, first: float, second: float, shape: Expression, dtype: np.dtype) -> Typed:
    """The shape is a symbol, so that the draw is a node and is not made while loading."""
    return converted(typed(call(op, first, second, shape, holder_of(dtype)), holder_of(dtype)), dtype)


@translates("RandomUniform")
def random_uniform(*, dtype: int, high: float, low: float, shape: Shape) -> Typed:
    return _draw("uniform", low, high, constant(shape, np.int64), element_of(dtype))


@translates("RandomNormal")
def random_normal(*, dtype: int, mean: float, scale: float, shape: Shape) -> Typed:
    return _draw("normal", mean, scale, constant(shape, np.int64), element_of(dtype))


@translates("RandomNormalLike")
def random_normal_like(
    x: Expression, *, mean: float, scale: float, dtypes: Sequence[np.dtype], dtype: int | None = None
) -> Typed:
    return _draw("normal", mean, scale, f.shape(x), dtypes[0] if dtype is None else element_of(dtype))


@translates("Multinomial", widens=True)
def multinomial(logits: Expression, *, dtype: int, sample_size: int) -> Expression:
    return cast(f.multinomial(f.softmax(logits), sample_size, replacement=True), dtype_of(dtype))
