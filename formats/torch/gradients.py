"""The ops of AOTAutograd's backward graphs, on the gradient rules of our own ops.

Those rules need all sizes, so they run at bind, inside ops that are not registered and so cannot be saved.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from treadle.graph import UNKNOWN, Expression, NotKnown, Op, apply, constant_like, get
from treadle.graph.sizes import from_sizes
from treadle.ops import functions as f
from treadle.ops.indexing import getitem_gradient, take_gradient
from treadle.ops.nn.pooling import pool_gradient
from treadle.ops.shapes import filled

from ..expressions import constant
from .attention import masking
from .elementwise import promoting
from .layers import Ints, as_given, convolution_as, in_batch, label_weights, or_filled, per_axis, window
from .table import Call, Unsupported, translates
from .values import (
    Int,
    Slot,
    cast,
    counting,
    on_axis,
    reshaped,
    setting,
    size_of,
    sizes_of,
    spread,
    wide,
    with_an_axis,
)

# Two of torch's backward ops read results that only its own kernels need: each window's place, and each
# query's total. They are decomposed to these, so that the forward graph neither computes nor saves those.
_LIBRARY = torch.library.Library("treadle", "FRAGMENT")
_LIBRARY.define(
    "max_pool_backward(Tensor g, Tensor x, int rank, int[] kernel, int[] stride, int[] padding, "
    "int[] dilation, bool ceil_mode) -> Tensor"
)
_LIBRARY.define(
    "attention_backward(Tensor g, Tensor q, Tensor k, Tensor v, Tensor y, Tensor? mask, bool causal, "
    "float? scale) -> (Tensor, Tensor, Tensor)"
)


def _max_pool_backward_in_torch(
    g: torch.Tensor, x: torch.Tensor, rank: int, *options: object
) -> torch.Tensor:
    _, places = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")(x, *options)
    return getattr(torch.ops.aten, f"max_pool{rank}d_with_indices_backward")(g, x, *options, places)


def _attention_backward_in_torch(*arguments: Any) -> Sequence[torch.Tensor]:
    g, q, k, v, y, mask, causal, scale = arguments
    aten, options = torch.ops.aten, {"attn_mask": mask, "scale": scale}
    _, totals = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, **options)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(g, q, k, v, y, totals, 0.0, causal, **options)


_LIBRARY.impl("max_pool_backward", _max_pool_backward_in_torch, "CompositeExplicitAutograd")
_LIBRARY.impl("attention_backward", _attention_backward_in_torch, "CompositeExplicitAutograd")


def _at_bind(
    name: str, function: Callable[..., Any], dtypes: Sequence[np.dtype], *operands: Slot, **attrs: Any
) -> list[Expression]:
    """Apply a function once all sizes are known. It gives a sequence of results, for these `dtypes`."""

    def expand(*tensors: Expression, **given: object) -> list[Expression]:
        if any(size is UNKNOWN for x in tensors for size in x.shape):
            raise NotKnown
        return [cast(x, dtype) for x, dtype in zip(function(*tensors, **given), dtypes, strict=True)]

    op = Op(name, dtype=lambda *_, **__: dtypes, expand=expand, outputs=lambda **_: len(dtypes))
    return list(apply(op, *operands, **attrs))


def _summed_to(gradient: Expression, x: Expression) -> Expression:
    """Undo the broadcasting of an operand, which a rule leaves to its caller."""
    extra = 0 if gradient.shape is None else gradient.ndim - x.ndim
    return gradient.sum(axis=tuple(range(extra))) if extra else gradient


def _by_rule(op: str, count: int, g: Expression, *operands: Expression, **attrs: Any) -> list[Expression]:
    """Return the gradients of an op's first `count` operands. Its result is computed only if read."""

    def gradients(g: Expression, *operands: Expression) -> list[Expression]:
        answer = get(op).gradient(g, apply(op, *operands, **attrs), *operands, **attrs)  # type: ignore[misc]
        return [_summed_to(*pair) for pair in zip(answer[:count], operands, strict=False)]

    return _at_bind(f"{op}_backward", gradients, [x.dtype for x in operands[:count]], g, *operands)


# Elementwise

promoting("threshold_backward", lambda g, x, threshold: f.where(x <= threshold, 0, g))
promoting("sigmoid_backward", lambda g, y: g * y * (1 - y))
promoting("tanh_backward", lambda g, y: g * (1 - y * y))
promoting("silu_backward", lambda g, x: g * (gate := f.sigmoid(x)) * (1 + x * (1 - gate)))
promoting("native_dropout_backward", lambda g, kept, scale: g * (kept * scale))


@translates("gelu_backward")
def _gelu(g: Expression, x: Expression, *, approximate: str, call: Call) -> Expression:
    g, x = cast(g, wide(call.dtype)), cast(x, wide(call.dtype))
    return get("gelu").gradient(g, f.gelu(x, approximate), x, approximate=approximate)  # type: ignore[misc]


@translates("_softmax_backward_data")
def _softmax(g: Expression, y: Expression, dim: int, dtype: object, *, call: Call) -> Expression:
    g, y = (with_an_axis(cast(x, wide(y.dtype))) for x in (g, y))
    return y * (g - (g * y).sum(dim, keepdims=True))


@translates("_log_softmax_backward_data")
def _log_softmax(g: Expression, y: Expression, dim: int, dtype: object) -> Expression:
    g, y = (with_an_axis(cast(x, wide(y.dtype))) for x in (g, y))
    return g - f.exp(y) * g.sum(dim, keepdims=True)


@translates("nll_loss_backward nll_loss2d_backward")
def _negative_log_likelihood(
    g: Expression, x: Expression, labels: Expression, weights: Slot, reduction: int, ignored: Int,
    total: Expression,
) -> Expression:  # fmt: skip
    dtype, axis = wide(x.dtype), min(x.ndim - 1, 1)
    counts, classes, shares = label_weights(
        labels if x.ndim > 1 else reshaped(labels, ()), weights, ignored, dtype
    )
    g = cast(g, dtype) / cast(total, dtype) if reduction == 1 else cast(g, dtype)
    chosen = f.expand_dims(classes, axis) == on_axis(counting(size_of(x, axis)), axis, x.ndim)
    return f.where(chosen, f.expand_dims(f.where(counts, -g * shares, 0), axis), 0)


# Indexing


def _among_zeros(g: Expression, sizes: Ints, dim: int, *part: Int) -> Expression:
    def place(g: Expression, shape: tuple[int, ...], part: tuple[int, ...]) -> list[Expression]:
        index = (*[(None, None, None)] * (dim % len(shape)), part if len(part) > 1 else part[0])
        return [getitem_gradient(g, shape, index)]

    return _at_bind("slice_backward", place, [g.dtype], g, shape=setting(sizes), part=setting(part))[0]


translates("slice_backward select_backward")(_among_zeros)


@translates("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_pad(g: Expression, x: Expression, amounts: Ints) -> Expression:
    def added(g: Expression, shape: tuple[int, ...], amounts: tuple[int, ...]) -> list[Expression]:
        for axis, before in zip(range(g.ndim - 1, -1, -1), amounts[::2], strict=False):
            places = from_sizes(_nearest_inside, (g.shape[axis],), g.shape[axis], before, shape[axis])
            g = take_gradient(g, constant_like(g, places), (*g.shape[:axis], *shape[axis:]), axis)
        return [g]

    return _at_bind(
        "replication_pad_backward", added, [g.dtype], g, shape=f.shape(x), amounts=setting(amounts)
    )[0]


def _nearest_inside(count: int, before: int, size: int) -> np.ndarray:
    return np.clip(np.arange(count) - before, 0, size - 1)


@translates("embedding_dense_backward")
def _embedding(g: Expression, indices: Expression, rows: Int, padding: Int, by_frequency: bool) -> Expression:
    def added(g: Expression, indices: Expression, rows: int) -> list[Expression]:
        if by_frequency:
            counts = take_gradient(filled(g, indices.shape, 1), indices, (rows,), 0)
            g = g / f.take(counts, indices, 0)[..., None]
        return [take_gradient(g, indices, (rows, g.shape[-1]), 0)]

    terms = cast(g, wide(g.dtype))
    if not isinstance(padding, int) or padding >= 0:
        terms = f.where(f.equal(indices, padding)[..., None], 0, terms)
    return _at_bind("embedding_backward", added, [g.dtype], terms, indices, rows=rows)[0]


# Layers. Results that torch does not ask for are dropped by the translator, and never computed.


@translates("convolution_backward")
def _convolution(
    g: Expression, x: Expression, weight: Expression, bias: object, *options: Any
) -> list[Expression]:
    op, attrs = convolution_as(x.ndim - 2, *options[:-1])
    return [*_by_rule(op, 2, g, x, weight, **attrs), g.sum(axis=(0, *range(2, g.ndim)))]


@translates("treadle::max_pool_backward")
def _max_pool(g: Expression, x: Expression, rank: int, *options: Any) -> Expression:
    return as_given(pool_gradient(in_batch(g, rank), in_batch(x, rank), "max", **window(rank, *options)), x)


def _average_pool(rank: int) -> None:
    def translation(
        g: Expression, x: Expression, kernel: Ints, stride: Ints, padding: Ints, ceil_mode: bool,
        counts_padding: bool, divisor: int | None,
    ) -> Expression:  # fmt: skip
        if divisor is not None and ceil_mode:
            raise Unsupported("divisor_override with ceil_mode")
        if divisor is not None:  # a mean that counts the padding divides by the whole window
            g, counts_padding = g * (math.prod(per_axis(kernel, rank)) / divisor), True
        attrs = window(rank, kernel, stride, padding, [1], ceil_mode) | {"count_include_pad": counts_padding}
        blank = spread(constant(0, x.dtype), sizes_of(x))
        return as_given(pool_gradient(in_batch(g, rank), in_batch(blank, rank), "mean", **attrs), x)

    translates(f"avg_pool{rank}d_backward")(translation)


_average_pool(2)
_average_pool(3)


def _shares(size: int, count: int, dtype: np.dtype) -> np.ndarray:
    """Return the weight of each pixel in each bin of an adaptive pool."""
    bins, pixels = np.arange(count)[:, None], np.arange(size)
    starts, ends = bins * size // count, -(-(bins + 1) * size // count)
    return (((starts <= pixels) & (pixels < ends)) / (ends - starts)).astype(dtype)


@translates("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_pool(g: Expression, x: Expression, *, call: Call) -> Expression:
    rank = 2 if call.node.target is torch.ops.aten._adaptive_avg_pool2d_backward.default else 3

    def spread_back(g: Expression, shape: tuple[int, ...]) -> list[Expression]:
        for axis in range(-rank, 0):
            size, count = shape[axis], g.shape[axis]
            shares = constant_like(g, from_sizes(_shares, (count, size), size, count, g.dtype))
            g = (g.swapaxes(axis, -1) @ shares).swapaxes(axis, -1)
        return [g]

    return _at_bind("adaptive_pool_backward", spread_back, [g.dtype], g, shape=f.shape(x))[0]


@translates("native_layer_norm_backward")
def _layer_norm(
    g: Expression, x: Expression, sizes: Ints, mean: Expression, scale: Expression, gamma: Slot, *_: object
) -> list[Expression]:
    dtype, axes = wide(x.dtype), tuple(range(x.ndim - len(sizes), x.ndim))
    g, x, mean, scale = (cast(operand, dtype) for operand in (g, x, mean, scale))
    unit, scaled = (x - mean) * scale, g if gamma is None else g * cast(gamma, dtype)
    centred = scaled - scaled.mean(axes, keepdims=True)
    for_x = (centred - unit * (scaled * unit).mean(axes, keepdims=True)) * scale
    return [for_x, (g * unit).sum(tuple(range(axes[0]))), g.sum(tuple(range(axes[0])))]


@translates("_fused_rms_norm_backward")
def _rms_norm(
    g: Expression, x: Expression, sizes: Ints, scale: Expression, gamma: Slot, *_: object
) -> list[Expression]:
    dtype, axes = wide(x.dtype), tuple(range(x.ndim - len(sizes), x.ndim))
    g, x, scale = (cast(operand, dtype) for operand in (g, x, scale))
    unit, scaled = x * scale, g if gamma is None else g * cast(gamma, dtype)
    for_x = (scaled - unit * (scaled * unit).mean(axes, keepdims=True)) * scale
    return [for_x, (g * unit).sum(tuple(range(axes[0])))]


@translates("native_batch_norm_backward")
def _batch_norm(
    g: Expression, x: Expression, gamma: Slot, running_mean: Expression, running_var: Expression,
    mean: Expression, scale: Expression, training: bool, eps: float, wanted: object,
) -> list[Expression]:  # fmt: skip
    dtype = wide(x.dtype)
    gamma = cast(or_filled(gamma, 1, [size_of(x, 1)], dtype), dtype)
    statistics = (mean, 1 / f.square(cast(scale, dtype))) if training else (running_mean, running_var)
    g, x, mean, var = (cast(operand, dtype) for operand in (g, x, *statistics))
    op, attrs = ("batch_norm_training", {"eps": 0.0}) if training else ("batch_norm", {"eps": eps})
    return _by_rule(op, 3, g, x, gamma, gamma, mean, var, momentum=0.1, **attrs)


@translates("treadle::attention_backward")
def _attention(
    g: Expression, q: Expression, k: Expression, v: Expression, y: Expression, mask: Slot, causal: bool,
    scale: float | None, *, call: Call,
) -> list[Expression]:  # fmt: skip
    mask, attrs = masking(q, k, mask, causal, scale, call.node.args[1:3])
    return list(apply("attention_gradient", g, y, q, k, v, mask, **attrs))
