"""The parts of MXNet's operators that depend on ranks or sizes, and so take their form only at bind."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from treadle.graph import Shape, T, apply, constant_like
from treadle.graph.checks import expect_rank, expect_shape, integer, one_axis, promoted, some_axes

from ..composite import dtype_of_reduction, integers, partial_composite
from ..indexing import take
from ..shapes import broadcast_to, repeat

Span = tuple[int | None, int | None]

_LARGEST_TABLE = 2**27  # elements of a constant that is made at bind


def check_table(count: int) -> None:
    """Refuse to make a constant of very many elements."""
    if count > _LARGEST_TABLE:
        raise ValueError(f"expected a result of at most {_LARGEST_TABLE} elements, got {count}")


def _decode(sizes: Shape, codes: Shape) -> Iterator[int]:
    rest, pending = list(sizes), iter(codes)
    for code in pending:
        used = {0: 1, -2: len(rest), -3: 2, -4: 1}.get(integer(code, "each code", -4))
        if used is None:  # a size or -1, each of which passes over one axis if any is left
            del rest[:1]
            yield code
            continue
        if used > len(rest):
            raise ValueError(f"code {code} in {codes} finds too few axes left of shape {sizes}")
        taken, rest = rest[:used], rest[used:]
        if code == -4:
            yield from _split(taken[0], next(pending, 0), next(pending, 0))
        else:
            yield from taken if code == -2 else [math.prod(taken)]


def _split(size: int, first: int, second: int) -> tuple[int, int]:
    if first == -1 and second > 0:
        first = size // second
    elif second == -1 and first > 0:
        second = size // first
    if min(first, second) < 1 or first * second != size:
        raise ValueError(f"expected two factors of {size} after code -4, got {first} and {second}")
    return first, second


@partial_composite()
def mx_reshape(x: T, codes: Shape, reverse: bool = False) -> T:
    """Reshape by codes: 0 copies a size, -1 infers one, -2 copies the rest, -3 joins two, -4 splits one."""
    step = -1 if reverse else 1
    return x.reshape(tuple(_decode(x.shape[::step], codes[::step]))[::step])


@partial_composite()
def mx_reshape_like(x: T, like: T, span: Span = (None, None), like_span: Span = (None, None)) -> T:
    """Replace a range of the sizes of `x` by a range of those of `like`."""
    shape = list(x.shape)
    shape[slice(*span)] = like.shape[slice(*like_span)]
    return x.reshape(tuple(shape))


@partial_composite()
def mx_at_least_1d(x: T) -> T:
    """MXNet has no scalars: where NumPy gives one, it gives a vector of one element."""
    return x.reshape(x.shape or (1,))


def _along_parameters(x: Shape, vector: Shape | None, axis: int) -> dict[int, Shape]:
    return {1: (x[min(axis, len(x) - 1)],)} if vector is None else {}


@partial_composite(dtype=lambda x, vector, **_: vector, parameters=_along_parameters)
def mx_along(x: T, vector: T, axis: int) -> T:
    """Shape a tensor of lower rank to broadcast against `x`, with its last axis on `axis`."""
    trailing = 0 if vector.ndim >= x.ndim else x.ndim - 1 - integer(axis, "axis", 0)
    return vector.reshape((*vector.shape, *[1] * trailing))


@partial_composite(dtype=dtype_of_reduction)
def mx_reduce_others(x: T, op: str, kept: Shape, keepdims: bool) -> T:
    """Reduce every axis but those in `kept`."""
    if op not in ("sum", "prod", "mean", "min", "max"):
        raise ValueError(f"expected sum, prod, mean, min or max, got {op!r}")
    spared = some_axes(kept, x.ndim)
    return getattr(x, op)(axis=tuple(i for i in range(x.ndim) if i not in spared), keepdims=keepdims)


@partial_composite()
def mx_broadcast(x: T, axes: Shape | None, sizes: Shape) -> T:
    """Stretch the listed axes, or all, to `sizes`. A size of 0 leaves its axis alone."""
    shape, chosen = list(x.shape), some_axes(axes, x.ndim)
    if len(chosen) != len(sizes):
        raise ValueError(f"expected {len(chosen)} sizes, got {sizes}")
    for axis, size in zip(chosen, sizes, strict=True):
        shape[axis] = shape[axis] if size == 0 else size
    return broadcast_to(x, tuple(shape))


@partial_composite()
def mx_broadcast_like(x: T, like: T, axes: Shape | None, like_axes: Shape | None) -> T:
    """Stretch axes of `x` to the sizes of axes of `like`."""
    return mx_broadcast(x, axes, tuple(like.shape[axis] for axis in some_axes(like_axes, like.ndim)))


@partial_composite()
def mx_slice_like(x: T, like: T, axes: Shape) -> T:
    """Cut the listed axes, or all, down to the sizes that they have in `like`."""
    if not axes:
        expect_rank("a second operand", like.shape, x.ndim)
    index = [slice(None)] * x.ndim
    for axis in some_axes(axes or None, x.ndim):
        size = like.shape[one_axis(axis, like.ndim)]
        if size > x.shape[axis]:
            raise ValueError(f"expected a size of at least {size} on axis {axis}, got {x.shape[axis]}")
        index[axis] = slice(size)
    return x[tuple(index)]


@partial_composite()
def mx_crop(x: T, like: T | None = None, *, sizes: Shape, offsets: Shape | str) -> T:
    """Cut the spatial axes to `sizes`, or to those of `like`.

    `offsets` may be "centre" or "centre_late", which differ in the side that loses an odd pixel.
    """
    sizes = sizes if like is None else like.shape[2:]
    expect_rank("data", x.shape, len(sizes) + 2)
    spare = [have - integer(size, "each size", 1) for have, size in zip(x.shape[2:], sizes, strict=True)]
    if offsets in ("centre", "centre_late"):
        offsets = tuple((extra + (offsets == "centre_late")) // 2 for extra in spare)
    starts = integers(offsets, "each offset")
    if len(starts) != len(spare) or not all(0 <= a <= b for a, b in zip(starts, spare, strict=True)):
        raise ValueError(f"expected a window inside {x.shape[2:]}, got sizes {sizes} at {offsets}")
    return x[..., *[slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]]


@partial_composite()
def mx_upsample_like(x: T, like: T) -> T:
    """Repeat the pixels of `x` to fill images of the size of `like`."""
    expect_rank("data", x.shape, 4)
    scale = like.shape[2] // max(x.shape[2], 1)
    expect_shape("enlarged images", (x.shape[2] * scale, x.shape[3] * scale), like.shape[2:])
    return repeat(repeat(x, scale, 3), scale, 2)


def _resized(size: int, mode: str, stated: int, scale: float | None) -> int:
    odd = size % 2
    if mode == "size":
        return stated if scale is None else int(np.float32(scale) * np.float32(size))
    if mode == "odd_scale" and scale is not None:
        return int(np.float32(scale) * np.float32(size - odd)) + odd
    changes = {"to_even_down": -odd, "to_even_up": odd, "to_odd_down": odd - 1, "to_odd_up": 1 - odd}
    if mode not in changes:
        raise ValueError(f"expected a mode that sets a size, got {mode!r} with a scale of {scale}")
    return size + changes[mode]


@partial_composite()
def mx_resize(
    x: T,
    like: T | None = None,
    *,
    mode: str,
    sizes: Shape,
    scales: Sequence[float | None],
    align_corners: bool,
) -> T:
    """Resize bilinearly, to the size of `like` or one that follows from that of `x`."""
    expect_rank("data", x.shape, 4)
    if like is None:
        if not all(scale is None or 0 < scale < 2**20 for scale in scales):
            raise ValueError(f"expected scales between 0 and 2**20, got {scales}")
        sizes = tuple(map(_resized, x.shape[2:], [mode] * 2, sizes, scales))
    size = sizes if like is None else like.shape[2:]
    x = x[..., *[slice(1 if count == 1 else None) for count in size]]  # MXNet takes the first, not the middle
    return apply("resize_bilinear", x, size=size, align_corners=align_corners)


@partial_composite(dtype=promoted)
def mx_dot(a: T, b: T) -> T:
    """Sum products over the last axis of `a` and the first of `b`."""
    if not a.ndim or not b.ndim:
        raise ValueError("expected operands with at least one dimension")
    product = a @ b.reshape(b.shape[0], math.prod(b.shape[1:]))
    return product.reshape(a.shape[:-1] + b.shape[1:])


@partial_composite()
def mx_arange_like(x: T, axis: int | None, start: float = 0, step: float = 1, repeats: int = 1) -> T:
    """Count through the elements of `x`, or along one of its axes, in its dtype."""
    shape = x.shape if axis is None else (x.shape[one_axis(axis, x.ndim)],)
    check_table(math.prod(shape))
    counts = np.arange(math.prod(shape)) // integer(repeats, "repeats", 1)
    with np.errstate(all="ignore"):
        return constant_like(x, (float(start) + counts * float(step)).astype(x.dtype).reshape(shape))


@partial_composite(expects={1: "int64"})
def mx_gather_nd(x: T, indices: T) -> T:
    """Return `x[tuple(indices)]`."""
    if not indices.ndim or not 1 <= indices.shape[0] <= x.ndim:
        raise ValueError(f"expected indices for 1 to {x.ndim} axes, got shape {indices.shape}")
    leading, flat = x.shape[: indices.shape[0]], 0
    for axis, size in enumerate(leading):
        check_table(size)
        # Looking an index up, rather than multiplying it, checks its range.
        flat = flat * size + take(constant_like(x, np.arange(size)), indices[axis], 0)
    return take(x.reshape(math.prod(leading), *x.shape[len(leading) :]), flat, 0)
