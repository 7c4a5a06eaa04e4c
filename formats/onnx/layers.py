"""ONNX's convolutions, pools and normalisations."""

from typing import Any

from treadle.graph import apply
from treadle.ops import functions as f

from ..dtypes import cast, typed, widened
from ..loaded import ModelFileError
from .table import Setting, Tensor, choice, dtype_of, scalar_of, translates

_AUTO_PAD = {"NOTSET": None, "": None, "VALID": 0, "SAME_UPPER": "same_upper", "SAME_LOWER": "same_lower"}


def padding_of(auto_pad: str, pads: Any) -> Any:
    """Return the padding as a (before, after) pair for each axis, as 0, or as the name of a rule."""
    automatic = choice("auto_pad", auto_pad, _AUTO_PAD)
    if automatic is not None and any(pads or ()):
        raise ModelFileError(f"expected either auto_pad or pads, got {auto_pad} and {pads}")
    if automatic is not None or not pads:
        return automatic or 0
    if len(pads) % 2:
        raise ModelFileError(f"expected two pads for each axis, got {pads}")
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def check_kernel(weight: Tensor, kernel_shape: Any) -> None:
    """Refuse a `kernel_shape` that is not the weight's."""
    sizes = weight.shape and weight.shape[2:]
    if sizes and kernel_shape and None not in sizes and sizes != kernel_shape:
        raise ModelFileError(f"expected a kernel_shape of {sizes}, as the weight has, got {kernel_shape}")


@translates("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Any = None,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    check_kernel(weight, kernel_shape)
    padding = padding_of(auto_pad, pads)
    rank = len(kernel_shape or (weight.shape or ())[2:])
    op = f"conv{rank}d" if 1 <= rank <= 3 and not isinstance(padding, str) else "conv_any"
    return apply(
        op, x, weight, bias, stride=strides or 1, padding=padding, dilation=dilations or 1, groups=group
    )


@translates("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Any = None,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    check_kernel(weight, kernel_shape)
    padding = padding_of(auto_pad, None if output_shape else pads)  # an output_shape overrides the pads
    attrs: Any = {"stride": strides or 1, "dilation": dilations or 1, "output_padding": output_padding or 0}
    if not output_shape and not isinstance(padding, str):
        return f.conv_transpose(x, weight, bias, padding=padding, groups=group, **attrs)
    attrs |= {"sizes": output_shape or None, "odd_at_end": padding == "same_upper"}
    return apply("conv_transpose_to", x, weight, bias, groups=group, **attrs)


def _window(kernel: Any, strides: Any, dilations: Any, padding: Any, ceil_mode: int) -> dict[str, Any]:
    steps = {"stride": strides or 1, "dilation": dilations or 1}
    return {"kernel": kernel, "padding": padding, "ceil_mode": bool(ceil_mode), **steps}


def _pool(kind: str, x: Tensor, window: dict[str, Any], **attrs: Any) -> Tensor:
    rank = len(window["kernel"])
    if 1 <= rank <= 3 and not isinstance(window["padding"], str):
        return apply(f"{kind}_pool{rank}d", x, **window, **attrs)
    return apply("pool_any", x, kind=kind, **window, **attrs)


@translates("MaxPool")
def max_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Any,
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
    outputs: int,
) -> Any:
    window = _window(kernel_shape, strides, dilations, padding_of(auto_pad, pads), ceil_mode)
    if outputs == 1:
        return _pool("max", x, window)
    return _pool("max", x, window), apply("max_pool_indices", x, column_major=bool(storage_order), **window)


@translates("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Any,
    count_include_pad: int,
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    window = _window(kernel_shape, strides, dilations, padding_of(auto_pad, pads), ceil_mode)
    if ceil_mode and count_include_pad and max(dilations or (1,)) > 1:
        raise ModelFileError(
            "ceil_mode with count_include_pad and dilations has no settled meaning: "
            "ONNX's reference counts what a window overhangs, and ONNX Runtime does not"
        )
    return _pool("avg", x, window, count_include_pad=bool(count_include_pad))


def _root(total: Tensor, p: int) -> Tensor:
    if p < 1:
        raise ModelFileError(f"expected p to be at least 1, got {p}")
    return total if p == 1 else f.sqrt(total) if p == 2 else f.power(total, 1 / p)


@translates("LpPool", widens=True)
def lp_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Any,
    p: int,
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    window = _window(kernel_shape, strides, dilations, padding_of(auto_pad, pads), ceil_mode)
    return _root(typed(apply("sum_pool", abs(x) ** p, **window), x.dtype), p)


@translates("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    shape: Setting = None,
    *,
    kernel_shape: Any,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    padding = padding_of("NOTSET", pads)
    return apply("unpool", x, indices, kernel=kernel_shape, stride=strides or 1, padding=padding, shape=shape)


@translates("Col2Im", widens=True)
def col2im(
    x: Tensor,
    sizes: Setting,
    kernel: Setting,
    *,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    window = {"stride": strides or 1, "padding": padding_of("NOTSET", pads), "dilation": dilations or 1}
    return apply("overlap_add", x, sizes=sizes, kernel=kernel, **window)


@translates("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return apply("global_pool", x, op="mean")


@translates("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return apply("global_pool", x, op="max")


@translates("GlobalLpPool", widens=True)
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return _root(typed(apply("global_pool", abs(x) ** p, op="sum"), x.dtype), p)


# Normalisations


@translates("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> Any:
    # A vector is a batch of one channel.
    may_be_vector = x.ndim == 1 if x.shape is not None else scale.shape in (None, (None,), (1,))
    batch = typed(apply("with_channels", x), x.dtype) if may_be_vector else x
    if training_mode:
        channels = apply("as_matrix", f.swapaxes(widened(batch), 0, 1), axis=1)
        own = channels.mean(axis=1), channels.var(axis=1)
        y = f.batch_norm(batch, scale, bias, *own, eps=epsilon)
        pairs = zip((mean, var), own, strict=True)
        running = [cast(widened(old) * momentum + new * (1 - momentum), old.dtype) for old, new in pairs]
    else:
        y, running = f.batch_norm(batch, scale, bias, mean, var, eps=epsilon, momentum=1 - momentum), []
    y = cast(y, x.dtype)
    return apply("shaped_like", y, x) if may_be_vector else y, *running


@translates("InstanceNormalization", widens=True)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return f.instance_norm(x, scale, bias, eps=epsilon)


@translates("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor = None, *, axis: int, epsilon: float, stash_type: int
) -> Any:
    y = apply("trailing_norm", x, scale, bias, start=axis, eps=epsilon)
    mean, inverse = apply("trailing_moments", cast(x, dtype_of(stash_type)), start=axis, eps=epsilon)
    return y, typed(mean, dtype_of(stash_type)), typed(inverse, dtype_of(stash_type))


@translates("LRN", widens=True)
def lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    return f.lrn(x, size, alpha, beta, bias)


@translates("Dropout")
def dropout(
    x: Tensor, ratio: Setting = 0.5, training_mode: Tensor = None, *, seed: int = 0, version: int
) -> Any:
    mask = f.ones_like(x, bool if version >= 10 else x.dtype)
    if training_mode is not None and scalar_of(training_mode) is not False:
        x = apply("without_dropout", x, p=0.5 if ratio is None else ratio, training=training_mode)
    return x, mask
