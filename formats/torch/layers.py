"""ATen's convolutions, pools, norms and resampling. Each stays one op of ours where we have one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import Expression, apply
from treadle.ops import functions as f

from ..expressions import constant
from .indexing import from_the_start
from .table import Call, Unsupported, translates
from .values import (
    Int,
    Slot,
    cast,
    counting,
    fixed,
    on_axis,
    product,
    reshaped,
    setting,
    size_of,
    sizes_of,
    spread,
    stated,
    wide,
)

Ints = Sequence[Int]

# Convolutions and pools


def per_axis(sizes: Ints, rank: int) -> tuple[int, ...]:
    """Return a window's sizes, of which torch lets one stand for all."""
    return fixed(sizes, "a window") * (rank if len(sizes) == 1 else 1)


def convolution_as(
    rank: int, stride: Ints, padding: Ints, dilation: Ints, transposed: bool, extra: Ints, groups: Int
) -> tuple[str, dict[str, Any]]:
    """Return the op and the attributes of a convolution over `rank` axes."""
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    given |= {"output_padding": extra} if transposed else {}
    attrs: dict[str, Any] = {name: per_axis(sizes, rank) for name, sizes in given.items()}
    return "conv_transpose" if transposed else f"conv{rank}d", attrs | {
        "groups": fixed([groups], "groups")[0]
    }


@translates("convolution")
def _convolution(x: Expression, weight: Expression, bias: Slot, *options: Any) -> Expression:
    if x.dtype.kind != "f":
        raise Unsupported("a convolution of integers")
    op, attrs = convolution_as(x.ndim - 2, *options)
    return apply(op, x, weight, bias, **attrs)


def window(rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Any:
    """Return the attributes of a pool."""
    given = {"kernel": kernel, "stride": stride or kernel, "padding": padding, "dilation": dilation}
    return {name: per_axis(sizes, rank) for name, sizes in given.items()} | {"ceil_mode": bool(ceil_mode)}


def in_batch(x: Expression, rank: int) -> Expression:
    """Return data with `rank` spatial axes as a batch, since a pool also takes one item alone."""
    return x if x.ndim == rank + 2 else x[None]


def as_given(y: Expression, x: Expression) -> Expression:
    """Undo `in_batch` for a result."""
    return y if y.ndim == x.ndim else y[0]


def _pools(rank: int) -> None:
    def largest(x: Expression, *options: Any) -> list[Expression]:
        batch, attrs = in_batch(x, rank), window(rank, *options)
        y = apply(f"max_pool{rank}d", batch, **attrs)
        places = stated(apply("max_pool_indices", batch, column_major=False, **attrs), y.shape)
        return [as_given(y, x), as_given(places % product(sizes_of(batch)[2:]), x)]

    def average(
        x: Expression, kernel: Ints, stride: Ints, padding: Ints, ceil_mode: bool, counts_padding: bool,
        divisor: int | None,
    ) -> Expression:  # fmt: skip
        if x.dtype.kind != "f":
            raise Unsupported("a mean of integers")
        batch, attrs = in_batch(x, rank), window(rank, kernel, stride, padding, [1], ceil_mode)
        if divisor is None:
            return as_given(apply(f"avg_pool{rank}d", batch, count_include_pad=counts_padding, **attrs), x)
        return as_given(stated(apply("sum_pool", batch, **attrs), [None] * batch.ndim) / divisor, x)

    translates(f"max_pool{rank}d_with_indices")(largest)
    translates(f"avg_pool{rank}d")(average)


_pools(2)
_pools(3)


@translates("_adaptive_avg_pool2d")
def _adaptive_pool(x: Expression, sizes: Ints) -> Expression:
    return as_given(stated(f.adaptive_avg_pool2d(in_batch(x, 2), setting(sizes)), [None] * 4), x)


@translates("_adaptive_avg_pool3d")
def _adaptive_pool_of_volumes(x: Expression, sizes: Ints) -> Expression:
    """A bin is a box, so its mean is that of its planes' means."""
    *leading, depth, height, width = sizes_of(x)
    count = product(leading)
    planes = _adaptive_pool(reshaped(cast(x, wide(x.dtype)), [count, depth, height, width]), sizes[1:])
    area = sizes[1] * sizes[2]
    return reshaped(
        _adaptive_pool(reshaped(planes, [count, 1, depth, area]), [sizes[0], area]), [*leading, *sizes]
    )


@translates("col2im")
def _fold(
    x: Expression, sizes: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Expression:
    attrs = window(2, kernel, stride, padding, dilation, False)
    del attrs["ceil_mode"]
    images = apply("overlap_add", cast(in_batch(x, 1), wide(x.dtype)), sizes=setting(sizes), **attrs)
    return images if x.ndim == 3 else images[0]


# Norms. Their further results are for torch's backward pass, and cost nothing unless they are read.


def or_filled(vector: Slot, value: float, sizes: Ints, dtype: np.dtype) -> Expression:
    """Return a norm's scale or shift, or what stands for a missing one."""
    return spread(constant(value, dtype), sizes) if vector is None else vector


def _moments(x: Expression, axes: Sequence[int], keep: bool) -> Sequence[Expression]:
    """Return the variance and the mean."""
    return list(f.var_mean(x, tuple(axes), keepdims=keep, dtype=wide(x.dtype)))


@translates("native_layer_norm")
def _layer_norm(x: Expression, sizes: Ints, gamma: Slot, beta: Slot, eps: float) -> list[Expression]:
    variance, mean = _moments(x, range(-len(sizes), 0), True)
    return [f.layer_norm(x, or_filled(gamma, 1, sizes, x.dtype), beta, eps), mean, 1 / f.sqrt(variance + eps)]


def _rms_eps(x: Expression, eps: float | None) -> float:
    """Return the `eps` of an RMS norm."""
    return float(np.finfo(wide(x.dtype)).eps) if eps is None else eps


@translates("rms_norm")
def _rms_norm(x: Expression, sizes: Ints, gamma: Slot, eps: float | None) -> Expression:
    return f.rms_norm(x, gamma, tuple(range(-len(sizes), 0)), _rms_eps(x, eps))


@translates("_fused_rms_norm")
def _rms_norm_and_scale(x: Expression, sizes: Ints, gamma: Slot, eps: float | None) -> list[Expression]:
    squares = f.square(cast(x, wide(x.dtype))).mean(tuple(range(-len(sizes), 0)), keepdims=True)
    return [_rms_norm(x, sizes, gamma, eps), 1 / f.sqrt(squares + _rms_eps(x, eps))]


@translates("native_group_norm")
def _group_norm(
    x: Expression, gamma: Slot, beta: Slot, batch: Int, channels: Int, pixels: Int, groups: int, eps: float
) -> list[Expression]:
    """Channels and pixels stay apart, so that an image keeps its layout."""
    dtype, (_, _, *sizes) = wide(x.dtype), sizes_of(x)
    grouped = reshaped(cast(x, dtype), [batch, groups, channels // groups, *sizes])
    variance, mean = _moments(grouped, range(2, grouped.ndim), True)
    scale = 1 / f.sqrt(variance + eps)

    def by_group(vector: Expression) -> Expression:
        return reshaped(cast(vector, dtype), [groups, channels // groups, *[1] * len(sizes)])

    y = (grouped - mean) * (scale if gamma is None else scale * by_group(gamma))
    y = y if beta is None else y + by_group(beta)
    return [reshaped(y, [batch, channels, *sizes]), *(reshaped(s, [batch, groups]) for s in (mean, scale))]


def _scale_and_shift(x: Expression, gamma: Slot, beta: Slot) -> list[Expression]:
    return [or_filled(vector, value, [size_of(x, 1)], x.dtype) for vector, value in ((gamma, 1), (beta, 0))]


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Expression, gamma: Slot, beta: Slot, mean: Expression, var: Expression, momentum: float, eps: float
) -> list[Expression]:
    nothing = constant(np.zeros(0, np.float32))
    scale, shift = _scale_and_shift(x, gamma, beta)
    return [f.batch_norm(x, scale, shift, mean, var, eps), nothing, nothing]


def _by_the_batch(x: Expression, gamma: Slot, beta: Slot, eps: float) -> list[Expression]:
    """Return the result, and the batch's mean, reciprocal of the standard deviation and variance."""
    variance, mean = _moments(x, [0, *range(2, x.ndim)], False)
    y = apply(
        "batch_norm_training", x, *_scale_and_shift(x, gamma, beta), mean, variance, eps=eps, momentum=0.1
    )
    return [y, mean, 1 / f.sqrt(variance + eps), variance]


@translates("_native_batch_norm_legit.no_stats")
def _batch_norm_without_states(
    x: Expression, gamma: Slot, beta: Slot, training: bool, momentum: float, eps: float
) -> list[Expression]:
    return _by_the_batch(x, gamma, beta, eps)[:3]


@translates("_native_batch_norm_legit_functional")
def _batch_norm_with_updates(
    x: Expression, gamma: Slot, beta: Slot, mean: Expression, var: Expression, training: bool,
    momentum: float, eps: float,
) -> list[Expression]:  # fmt: skip
    if not training:
        return [*_batch_norm(x, gamma, beta, mean, var, momentum, eps), mean, var]
    y, batch_mean, scale, variance = _by_the_batch(x, gamma, beta, eps)
    count = cast(product([size_of(x, 0), *sizes_of(x)[2:]]), variance.dtype)
    pairs = (mean, batch_mean), (var, variance * (count / (count - 1)))
    return [y, batch_mean, scale, *(old * (1 - momentum) + new * momentum for old, new in pairs)]


# Resampling


def _new_sizes(x: Expression, sizes: Ints | None, factors: Sequence[float] | None) -> Ints:
    if sizes is not None:
        return sizes
    pairs = zip(sizes_of(x)[2:], fixed(factors or (), "a scale"), strict=True)  # type: ignore[arg-type]
    return [
        n * int(k) if k == int(k) else int(n * k) if isinstance(n, int) else cast(n * k, np.int64)
        for n, k in pairs
    ]


def _ratio(x: Expression, axis: int, count: Int, factor: float | None, dtype: np.dtype) -> Expression:
    """Return how many input pixels there are to one of the output. torch rounds that to `dtype`."""
    return cast(1 / factor, dtype) if factor else cast(size_of(x, axis), dtype) / cast(count, dtype)


def _nearest(x: Expression, sizes: Ints, factors: Sequence[float | None], offset: float) -> Expression:
    single = np.dtype(np.float32)
    for axis, count, factor in reversed(list(zip(range(2, x.ndim), sizes, factors, strict=True))):
        places = (counting(count, dtype=single) + offset) * _ratio(x, axis, count, factor, single)
        x = f.take(x, f.minimum(cast(places, np.int64), size_of(x, axis) - 1), axis)
    return x


def _linear(x: Expression, sizes: Ints, corners: bool, factors: Sequence[float | None]) -> Expression:
    if x.dtype.kind != "f":
        raise Unsupported("interpolation of integers")
    if x.ndim == 4 and (corners or all(factor is None for factor in factors)):
        return f.resize_bilinear(x, setting(sizes), corners)
    x = cast(x, dtype := wide(x.dtype))
    for axis, count, factor in reversed(list(zip(range(2, x.ndim), sizes, factors, strict=True))):
        steps, last = counting(count, dtype=dtype), size_of(x, axis) - 1
        if corners:
            at = steps * (cast(last, dtype) / f.maximum(cast(count - 1, dtype), 1))
        else:
            at = f.maximum((steps + 0.5) * _ratio(x, axis, count, factor, dtype) - 0.5, 0)
        below = f.minimum(cast(at, np.int64), last)
        share = on_axis(f.minimum(at - cast(below, dtype), 1), axis, x.ndim)
        x = f.take(x, below, axis) * (1 - share) + f.take(x, f.minimum(below + 1, last), axis) * share
    return x


def _resampling(rank: int, linear: str) -> None:
    none = [None] * rank
    for name, offset in ((f"upsample_nearest{rank}d", 0.0), (f"_upsample_nearest_exact{rank}d", 0.5)):
        translates(name)(lambda x, sizes, *factors, offset=offset: _nearest(x, sizes, factors, offset))
        translates(f"{name}.vec")(
            lambda x, sizes, k, *, offset=offset: _nearest(x, _new_sizes(x, sizes, k), k or none, offset)
        )
    translates(linear)(lambda x, sizes, corners, *factors: _linear(x, sizes, corners, factors))
    translates(f"{linear}.vec")(
        lambda x, sizes, corners, k: _linear(x, _new_sizes(x, sizes, k), corners, k or none)
    )


_resampling(1, "upsample_linear1d")
_resampling(2, "upsample_bilinear2d")
_resampling(3, "upsample_trilinear3d")


@translates("grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Expression, grid: Expression, mode: int, padding: int, corners: bool) -> Expression:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return apply("grid_sample", x, grid, mode=modes[mode], padding=paddings[padding], align_corners=corners)


# Losses


def label_weights(labels: Expression, weights: Slot, ignored: Int, dtype: np.dtype) -> list[Expression]:
    """Return whether each label counts, the labels with 0 for those that do not, and each one's weight."""
    counts = f.not_equal(cast(labels, np.int64), ignored)
    classes = from_the_start(f.where(counts, cast(labels, np.int64), 0))
    shares = (
        cast(counts, dtype)
        if weights is None
        else f.where(counts, cast(f.take(weights, classes, 0), dtype), 0)
    )
    return [counts, classes, shares]


@translates("nll_loss_forward nll_loss2d_forward")
def _negative_log_likelihood(
    x: Expression, labels: Expression, weights: Slot, reduction: int, ignored: Int, *, call: Call
) -> list[Expression]:
    """The reduction is 0 for none, 1 for the mean and 2 for the sum."""
    dtype, axis = wide(call.dtype), min(x.ndim - 1, 1)
    counts, classes, shares = label_weights(
        labels if x.ndim > 1 else reshaped(labels, ()), weights, ignored, dtype
    )
    chosen = cast(f.squeeze(f.take_along_axis(x, f.expand_dims(classes, axis), axis), axis), dtype)
    losses, total = f.where(counts, -chosen if weights is None else -chosen * shares, 0), shares.sum()
    if reduction == 0:
        return [losses, total if x.ndim == 1 else constant(0, dtype)]
    return [losses.sum() / total if reduction == 1 else losses.sum(), total]
