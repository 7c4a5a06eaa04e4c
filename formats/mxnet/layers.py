"""MXNet's layers: products, pooling, normalisation and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from treadle.graph import Expression, apply, value_of
from treadle.ops import functions as f

from ..expressions import Slot, cast, constant, elu, typed
from ..loaded import ModelFileError
from .table import Axis, Ints, Results, along, deferred, operator, stated

Layout = Literal["NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"]
FloatType = Literal["float16", "float32", "float64"]


def _spatial(name: str, kernel: Ints) -> Callable[..., Expression]:
    if not 1 <= len(kernel) <= 3:
        raise ModelFileError(f"expected a kernel of one to three sizes, got {kernel}")
    return getattr(f, f"{name}{len(kernel)}d")


def _channels_first(x: Expression, layout: str | None) -> Expression:
    return f.moveaxis(x, -1, 1) if layout and layout.endswith("C") else x


def _in_layout(x: Expression, layout: str | None) -> Expression:
    return f.moveaxis(x, 1, -1) if layout and layout.endswith("C") else x


def _filters(
    weight: Expression, layout: str | None, first: int | None, second: int | None, kernel: Ints
) -> Expression:
    sizes = (*kernel, second) if layout and layout.endswith("C") else (second, *kernel)
    return _channels_first(stated(weight, "weight", first, *sizes), layout)


def checked_bias(bias: Slot, no_bias: bool, size: int) -> Slot:
    """Return the bias of a product, or None if it has none."""
    if bias is None and not no_bias:
        raise ModelFileError("expected a bias among the inputs, since no_bias is False")
    return None if bias is None or no_bias else stated(bias, "bias", size)


@operator("Convolution Convolution_v1")
def convolution(
    x: Expression,
    weight: Expression,
    bias: Slot = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    num_group: int = 1,
    no_bias: bool = False,
    layout: Layout | None = None,
) -> Expression:
    convolve, bias = _spatial("conv", kernel), checked_bias(bias, no_bias, num_filter)
    weight = _filters(weight, layout, num_filter, None, kernel)
    y = convolve(_channels_first(x, layout), weight, bias, stride or 1, pad or 0, dilate or 1, num_group)
    return _in_layout(y, layout)


@operator("Deconvolution")
def deconvolution(
    x: Expression,
    weight: Expression,
    bias: Slot = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    adj: Ints = (),
    target_shape: Ints = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: Layout | None = None,
) -> Expression:
    if num_group < 1 or num_filter % num_group:
        raise ModelFileError(f"expected num_group to divide {num_filter} filters, got {num_group}")
    x, bias = _channels_first(x, layout), checked_bias(bias, no_bias, num_filter)
    weight = _filters(weight, layout, None, num_filter // num_group, kernel)
    window: Any = {"stride": stride or 1, "dilation": dilate or 1, "groups": num_group}
    if any(target_shape):  # it overrides pad and adj
        whole = f.conv_transpose(x, weight, bias, **window)
        y = deferred("mx_crop", whole, sizes=target_shape, offsets="centre_late")
    else:
        y = f.conv_transpose(x, weight, bias, padding=pad or 0, output_padding=adj or 0, **window)
    return _in_layout(y, layout)


@operator("FullyConnected")
def fully_connected(
    x: Expression,
    weight: Expression,
    bias: Slot = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Expression:
    weight, bias = stated(weight, "weight", num_hidden, None), checked_bias(bias, no_bias, num_hidden)
    return f.linear(f.flatten(x) if flatten else x, weight, bias)


def _pool(
    x: Expression, mode: str, convention: str, kernel: Ints, stride: Ints, pad: Ints, counts_pad: bool
) -> Expression:
    largest, average = _spatial("max_pool", kernel), _spatial("avg_pool", kernel)
    if not len(kernel) == len(stride) == len(pad):
        raise ModelFileError(f"expected a stride and a pad for each size of {kernel}, got {stride} and {pad}")
    if convention == "same":
        if mode != "max" or len(kernel) != 1 or any(pad):
            raise ModelFileError(
                "MXNet has the convention 'same' only for max pooling in one dimension, with no pad"
            )
        return largest(x, kernel, stride, [(0, kernel[0] - 1)])
    full = convention == "full"
    beyond = [step - 1 if full else 0 for step in stride]
    padding = [(side, side + extra) for side, extra in zip(pad, beyond, strict=True)]
    if mode == "sum":
        return average(x, kernel, stride, padding) * math.prod(kernel)
    if not full or all(side + step <= size for side, step, size in zip(pad, stride, kernel, strict=True)):
        if mode == "max":
            return largest(x, kernel, stride, pad, full)
        return average(x, kernel, stride, pad, full, counts_pad)

    # MXNet keeps a last window that starts in the padding, which ceil_mode would drop. Being empty, it
    # gives the lowest finite number as its maximum and 0 as its mean.
    if mode == "max":
        y = largest(x, kernel, stride, padding)
        return f.maximum(y, float(np.finfo(x.dtype).min)) if x.dtype.kind == "f" else y
    if counts_pad and any(pad):
        x, padding = f.pad(x, [(0, 0), (0, 0), *zip(pad, pad, strict=True)]), [(0, n) for n in beyond]
    ones = f.ones_like(x[:1, :1])
    y, of_ones = (average(each, kernel, stride, padding, count_include_pad=False) for each in (x, ones))
    return typed(f.where(f.isnan(of_ones), 0, y), x.dtype)


@operator("Pooling")
def pooling(
    x: Expression,
    *,
    kernel: Ints = (),
    pool_type: Literal["max", "avg", "sum", "lp"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full", "same"] = "valid",
    stride: Ints = (),
    pad: Ints = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: Layout | None = None,
) -> Expression:
    x, mode = _channels_first(x, layout), {"avg": "mean", "lp": "sum"}.get(pool_type, pool_type)
    power = p_value if pool_type == "lp" else 1
    if power not in (1, 2, 3):
        raise ModelFileError(f"expected a p_value of 1, 2 or 3, got {p_value}")
    x = functools.reduce(f.multiply, [x] * power)
    if global_pool:
        y = deferred("mx_reduce_others", x, op=mode, kept=(0, 1), keepdims=True)
        y = apply("mx_ties", y, winners="first") if mode == "max" else y
    else:
        window = kernel, stride or (1,) * len(kernel), pad or (0,) * len(kernel)
        y = _pool(x, mode, pooling_convention, *window, count_include_pad is not False)
    return _in_layout(y if power == 1 else f.sqrt(y) if power == 2 else f.cbrt(y), layout)


@operator("Pooling_v1")
def pooling_v1(
    x: Expression,
    *,
    kernel: Ints = (),
    pool_type: Literal["max", "avg", "sum"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full"] = "valid",
    stride: Ints = (),
    pad: Ints = (),
) -> Expression:
    """Unlike its successor, it pads with zeros even for the maximum, and divides by the whole window."""
    if global_pool:
        return pooling(x, pool_type=pool_type, global_pool=True)
    padded = f.pad(x, [(0, 0), (0, 0), *zip(pad, pad, strict=True)]) if any(pad) else x
    mode: Literal["max", "sum"] = "max" if pool_type == "max" else "sum"
    y = pooling(padded, kernel=kernel, pool_type=mode, pooling_convention=pooling_convention, stride=stride)
    return y / math.prod(kernel) if pool_type == "avg" else y


@operator(
    "BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm",
    unused="output_mean_var ndev key min_calib_range max_calib_range",
)
def batch_norm(
    x: Expression,
    gamma: Expression,
    beta: Expression,
    moving_mean: Expression,
    moving_var: Expression,
    *,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    axis: Axis = 1,
) -> Expression:
    moved = x if axis == 1 else f.moveaxis(x, axis, 1)
    if fix_gamma and value_of(gamma).type.known:
        gamma = f.broadcast_to(constant(1, gamma.dtype), gamma.shape)
    elif fix_gamma:
        gamma = typed(f.ones_like(along(moved, gamma, 1)), gamma.dtype).ravel()
    rate, running = round(1 - momentum, 9), "frozen" if use_global_stats else "biased"
    operands = moved, gamma, beta, moving_mean, moving_var
    y = apply("batch_norm", *operands, eps=eps, momentum=rate, running=running)
    y = cast(y, x.dtype)  # float16 networks keep their statistics in float32
    return y if axis == 1 else f.moveaxis(y, 1, axis)


@operator("InstanceNorm")
def instance_norm(x: Expression, gamma: Expression, beta: Expression, *, eps: float = 1e-3) -> Expression:
    return deferred("instance_norm", x, gamma, beta, eps=eps)


@operator("GroupNorm", unused="output_mean_var")
def group_norm(
    x: Expression, gamma: Expression, beta: Expression, *, num_groups: int = 1, eps: float = 1e-5
) -> Expression:
    groups = deferred("mx_reshape", x, codes=(0, num_groups, -1))
    return deferred("mx_reshape_like", instance_norm(groups, gamma, beta, eps=eps), x)


@operator("LayerNorm", unused="output_mean_var")
def layer_norm(
    x: Expression, gamma: Expression, beta: Expression, *, axis: Axis = -1, eps: float = 1e-5
) -> Expression:
    y = f.layer_norm(x if axis == -1 else f.moveaxis(x, axis, -1), stated(gamma, "gamma", None), beta, eps)
    return y if axis == -1 else f.moveaxis(y, -1, axis)


@operator("L2Normalization")
def l2_normalization(
    x: Expression, *, eps: float = 1e-10, mode: Literal["instance", "channel", "spatial"] = "instance"
) -> Expression:
    if mode == "channel":
        return x / f.sqrt((x * x).sum(axis=1, keepdims=True) + eps)
    kept = (0,) if mode == "instance" else (0, 1)
    return x / f.sqrt(deferred("mx_reduce_others", x * x, op="sum", kept=kept, keepdims=True) + eps)


@operator("LRN")
def lrn(
    x: Expression, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2.0
) -> Expression:
    if nsize % 2 == 0:
        raise ModelFileError(f"expected an odd nsize, got {nsize}")
    return deferred("lrn", x, size=nsize, alpha=alpha, beta=beta, bias=knorm)


@operator("Dropout")
def dropout(
    x: Expression, *, p: float = 0.5, mode: Literal["training"] = "training", axes: Ints = ()
) -> Expression:
    return apply("dropout", x, p=p, axes=axes) if axes else f.dropout(x, p)


@operator("Activation")
def activation(
    x: Expression, *, act_type: Literal["relu", "sigmoid", "tanh", "softrelu", "softsign"]
) -> Expression:
    if act_type == "softsign":
        return x / (1 + abs(x))
    return {"relu": f.relu, "sigmoid": f.sigmoid, "tanh": f.tanh, "softrelu": f.softplus}[act_type](x)  # type: ignore[operator]


@operator("LeakyReLU", output="output mask")
def leaky_relu(
    x: Expression,
    gamma: Any = None,
    *,
    act_type: Literal["leaky", "prelu", "rrelu", "elu", "selu", "gelu"] = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Results:
    match act_type:
        case "prelu" if gamma is None:
            raise ModelFileError("expected the slopes of prelu as a second input")
        case "prelu":
            return f.prelu(x, gamma)
        case "elu":
            return elu(x, slope)
        case "selu":
            return elu(x, 1.6732632423543772) * 1.0507009873554805
        case "gelu":
            return f.gelu(x)
        case "rrelu":
            mean = constant((lower_bound + upper_bound) / 2, x.dtype)
            slopes = apply("mx_random_slopes", x, mean, low=lower_bound, high=upper_bound)
            return [f.leaky_relu(x, slopes), slopes]
    return f.leaky_relu(x, slope)


def _scaled(x: Expression, temperature: float | None, dtype: str | None) -> Expression:
    x = cast(x, dtype or x.dtype)
    return x if temperature in (None, 1) else x / temperature


@operator("softmax")
def softmax(
    x: Expression,
    length: Slot = None,
    *,
    axis: Axis = -1,
    temperature: float | None = None,
    dtype: FloatType | None = None,
    use_length: bool | None = False,
) -> Expression:
    x = _scaled(x, temperature, dtype)
    if not use_length:
        return f.softmax(x, axis)
    if length is None:
        raise ModelFileError("expected lengths as a second input, since use_length is True")
    x = f.moveaxis(x, axis, -1)
    inside = deferred("mx_arange_like", cast(x, "int64"), axis=-1) < cast(length, "int64")[..., None]
    return f.moveaxis(f.where(inside, f.softmax(f.where(inside, x, -math.inf)), 0), -1, axis)


@operator("softmin")
def softmin(
    x: Expression, *, axis: Axis = -1, temperature: float | None = None, dtype: FloatType | None = None
) -> Expression:
    return f.softmax(-_scaled(x, temperature, dtype), axis)


@operator("log_softmax", unused="use_length")
def log_softmax(
    x: Expression, *, axis: Axis = -1, temperature: float | None = None, dtype: FloatType | None = None
) -> Expression:
    return f.log_softmax(_scaled(x, temperature, dtype), axis)


@operator("SoftmaxActivation")
def softmax_activation(x: Expression, *, mode: Literal["instance", "channel"] = "instance") -> Expression:
    return f.softmax(x, 1 if mode == "channel" else -1)
