"""Arithmetic on shapes and strides. Strides count elements."""

import itertools
import operator
from collections.abc import Sequence

from treadle.graph import Shape
from treadle.graph.sizes import is_surely, remembered


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Return the strides of a gapless array whose axes lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def canonical_strides(shape: Shape, strides: Sequence[int]) -> Shape:
    """Return `strides` with those that are never used, which NumPy leaves arbitrary, as in C order."""
    if 0 in shape:
        return dense_strides(shape)
    result, step = list(strides), 1
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            result[axis] = step
        step = result[axis] * shape[axis]
    return tuple(result)


@remembered
def memory_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    """Return the axes from outermost to innermost. Those that do not move keep their places."""
    moving = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]]
    if len(moving) < 2 or all(strides[a] >= strides[b] > 0 for a, b in itertools.pairwise(moving)):
        return tuple(range(len(shape)))
    ranked = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))


def channels_last(rank: int) -> tuple[int, ...]:
    """Return the order in which images are kept: batch, space, channels."""
    return (0, *range(2, rank), 1)


def merge_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]], for_speed: bool = False
) -> tuple[list[int], list[list[int]]]:
    """Drop axes of size 1 and join neighbours that every operand walks as one. `strides` is by operand.

    If that is only `for_speed`, axes that would join at some sizes alone stay apart, which needs no guard.
    """
    equal = is_surely if for_speed else operator.eq
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        joins = bool(sizes) and all(
            equal(m[-1], s[axis] * size) for m, s in zip(merged, strides, strict=True)
        )
        sizes.append(sizes.pop() * size if joins else size)
        for steps, original in zip(merged, strides, strict=True):
            steps[len(sizes) - 1 :] = [original[axis]]
    return sizes, merged


@remembered
def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Return strides that show the same elements in `new_shape`, or None if that takes a copy."""
    sizes, (steps,) = merge_axes(shape, [strides])
    result, left, step = [], 1, 1
    for size in reversed(new_shape):
        if size != 1 and left == 1:
            left, step = sizes.pop(), steps.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))


def reshaped_order(shape: Shape, strides: Shape, new_shape: Shape) -> tuple[int, ...]:
    """Return the layout of a reshaped copy that is closest to the original's.

    A reshape regroups runs of axes. Each run is C-ordered in the copy, and the runs keep their places in
    memory, so an image whose channels are shuffled still has them last.
    """
    old = iter([(size, abs(stride)) for size, stride in zip(shape, strides, strict=True) if size > 1])
    runs: list[tuple[list[int], list[int]]] = []  # (old strides, new axes)
    before = after = 1
    for axis, size in enumerate(new_shape):
        if before == after and (size > 1 or not runs):
            runs.append(([], []))
        runs[-1][1].append(axis)
        after *= size
        while before < after:
            old_size, stride = next(old)
            before *= old_size
            runs[-1][0].append(stride)
    runs.sort(key=lambda run: -min(run[0], default=2**62))
    return tuple(axis for _, axes in runs for axis in axes)


def ceil_div(total: int, size: int) -> int:
    """Return how many pieces of `size` cover `total`."""
    return (total + (size - 1)) // size
