"""softmax, log_softmax, layer_norm, rms_norm and the norms' gradients, over rows of adjacent elements.

A few rows at a time go through all the passes while they are cached. A result may take its operand's place.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from ..arguments.reductions import FOLD_SCRATCH, LayerNorm, Normalise, NormGradient, RmsNorm
from ..dsl.blocks import Rows, Spot, Vecs, loop
from ..dsl.math import log, sqrt
from ..dsl.memory import Memory
from ..dsl.record import Record
from ..dsl.reducers import Length, Moments, exp_below_zero, highest
from ..dsl.simd import Vec, branch, constant, fma, smaller, where
from ..dsl.trace import traced_kernel
from ..jit.target import Target

_ADDS = 32  # the most additions in one float32 lane whose rounding errors stay within the accuracy goal


def _over_groups(
    unit: Target, dtype: np.dtype, normalise: Callable[[Record, Rows, Rows, Rows], None]
) -> Callable[[Record, Vec, Vec], None]:
    """Return the body of a kernel: it calls `normalise(args, operand, spare, result)` for each group."""

    def work(args: Record, tile: Vec, scratch: Vec) -> None:
        y_step, first = args.length * dtype.itemsize, tile * args.tile_rows
        count, group = smaller(args.rows - first, args.tile_rows), smaller(args.group_rows, unit.width // 8)

        def some_rows(start: Vec) -> None:
            def rows(address: Vec, step: Vec) -> Rows:
                return Rows(dtype, address, step, args.length, left, unit.width // 8, scratch)

            row, left = first + start, smaller(count - start, group)
            x, y = rows(args.x + row * args.row_step, args.row_step), rows(args.y + row * y_step, y_step)
            normalise(args, x, rows(scratch + FOLD_SCRATCH, (y_step + 127) & -128), y)

        loop(count, group, some_rows)

    return work


def _put(y: Rows, spot: Spot, value: Vec) -> None:
    y.row(spot.row).store(spot.start, value, spot.count)


def _prefetch(rows: Rows, later: Vec | int, spot: Spot, lanes: int) -> None:
    """Prefetch `spot`, `later` rows on, so that this pass's arithmetic hides another's cache misses."""
    for line in range(0, lanes, 64 // rows.dtype.itemsize):
        rows.row(spot.row + later).prefetch(spot.start + line)


def softmax(unit: Target, dtype_name: str, logarithm: bool) -> Callable[..., int]:
    """Return the kernel of softmax or log_softmax."""
    dtype = np.dtype(dtype_name)

    def normalise(args: Record, x: Rows, spare: Rows, y: Rows) -> None:
        def weigh(value: Vec, spot: Spot, peak: Vec, total: Vec) -> Vecs:
            weight = exp_below_zero(value - peak)
            if not logarithm:
                # Whole vectors in padded rows: a load that overlaps a masked store would stall.
                spare.row(spot.row).store(spot.start, weight)
            _prefetch(y, 0, spot, value.lanes)
            _prefetch(x, x.count, spot, value.lanes)
            return [total + weight.astype(total.dtype)]

        def add_up(wide: DTypeLike) -> Vec:
            return x.fold([constant(0, wide)], weigh, operator.add, peak)[0].astype(dtype)

        peak = highest(x)
        if dtype == np.float64:
            total = add_up(dtype)
        else:
            short = x.size <= _ADDS * 2 * unit.lanes(dtype)
            total = branch(short, lambda: add_up(dtype), lambda: add_up("float64"))
        if logarithm:
            x.each(lambda value, spot, peak, shift: _put(y, spot, value - peak - shift), peak, log(total))
        else:
            spare.each(lambda weight, spot, scale: _put(y, spot, weight * scale), 1 / total)

    return traced_kernel(Normalise, _over_groups(unit, dtype, normalise))


def _standardising(x: Rows, eps: Vec) -> Vecs:
    """Return for each row the numbers with which `(x - centre) * scale + shift` has layer_norm's moments."""
    moments, unused = Moments(x.dtype), constant(0, "int64")
    state, count = moments.summarise(x, unused, unused), x.size.astype("float64")
    variance, mean, mean_low, *_ = moments.finish(state, count, constant(False, bool))
    deviation = sqrt(variance + eps)
    if moments.double:  # the variance may be out of range though its root is not
        alone = moments.finish(state, count, constant(True, bool))[0]
        deviation = where((deviation == math.inf) | (eps == 0).splat(x.lanes), alone, deviation)
    # The mean's rounding error is taken off after the subtraction, which is exact for a large offset.
    centre, scale = mean.astype(x.dtype), 1 / deviation
    shift = (centre.astype("float64") - mean - mean_low) * scale
    return centre, scale.astype(x.dtype), shift.astype(x.dtype)


def _rms_scale(x: Rows, eps: Vec) -> Vec:
    """Return what rms_norm multiplies each row by."""
    length, unused = Length(x.dtype), constant(0, "int64")
    state, count = length.summarise(x, unused, unused), x.size.astype("float64")
    if length.double:  # the mean square may be out of range though its root is not
        squares = where(state[0] < math.inf, state[0] + state[1], state[0])
        alone = sqrt(squares / count) * state[2]
        root = sqrt(fma(alone, alone, eps))
        root = where((root == math.inf) | (eps == 0).splat(x.lanes), alone, root)
    else:
        root = sqrt(state[0] / count + eps)
    return (1 / root).astype(x.dtype)


def layer_norm(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel of layer_norm."""
    dtype = np.dtype(dtype_name)

    def normalise(args: Record, x: Rows, spare: Rows, y: Rows) -> None:
        gamma, beta = Memory(args.gamma, dtype), Memory(args.beta, dtype)

        def write(value: Vec, spot: Spot, centre: Vec, scale: Vec, shift: Vec) -> None:
            factor, offset = (memory.load(spot.start, value.lanes, spot.count) for memory in (gamma, beta))
            _prefetch(y, y.count, spot, value.lanes)
            _put(y, spot, fma(fma(value - centre, scale, shift), factor, offset))

        x.each(write, *_standardising(x, args.eps))

    return traced_kernel(LayerNorm, _over_groups(unit, dtype, normalise))


def rms_norm(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel of rms_norm."""
    dtype = np.dtype(dtype_name)

    def normalise(args: Record, x: Rows, spare: Rows, y: Rows) -> None:
        gamma = Memory(args.gamma, dtype)

        def write(value: Vec, spot: Spot, scale: Vec) -> None:
            def weighted() -> Vec:
                return scaled * gamma.load(spot.start, value.lanes, spot.count)

            scaled = value * scale
            _prefetch(y, y.count, spot, value.lanes)
            _put(y, spot, branch(args.gamma != 0, weighted, lambda: scaled))

        x.each(write, _rms_scale(x, args.eps))

    return traced_kernel(RmsNorm, _over_groups(unit, dtype, normalise))


def norm_gradient(unit: Target, dtype_name: str, centres: bool) -> Callable[..., int]:
    """Return the kernel of the gradients of layer_norm, which `centres`, or of rms_norm."""
    dtype = np.dtype(dtype_name)
    lanes = unit.lanes(dtype)

    def differentiate(shares: Memory, args: Record, x: Rows, spare: Rows, y: Rows) -> None:
        g, gamma = replace(y, address=args.g + (y.address - args.y)), Memory(args.gamma, dtype)

        def terms(value: Vec, spot: Spot, numbers: Vecs) -> Vecs:
            """Return the normalised element, its result's gradient, and its own."""
            given, factor = (
                each.load(spot.start, value.lanes, spot.count) for each in (g.row(spot.row), gamma)
            )
            standard = fma(value - numbers[0], *numbers[1:]) if centres else value * numbers[0]
            return standard, given, given * factor

        def add(value: Vec, spot: Spot, *rest: Vec) -> Vecs:
            *numbers, total, along = rest
            standard, given, own = terms(value, spot, numbers)
            for share, term in (shares, given * standard), (shares.skip(x.size), given):
                share.store(spot.start, share.load(spot.start, value.lanes, spot.count) + term, spot.count)
            _prefetch(y, 0, spot, value.lanes)
            return [total + own.astype(total.dtype), along + (own * standard).astype(total.dtype)]

        def write(value: Vec, spot: Spot, mean: Vec, along: Vec, *numbers: Vec) -> None:
            standard, _, own = terms(value, spot, numbers)
            _prefetch(g, g.count, spot, value.lanes)
            _put(y, spot, ((own - mean if centres else own) - standard * along) * numbers[int(centres)])

        numbers = _standardising(x, args.eps) if centres else [_rms_scale(x, args.eps)]
        sums = x.fold([constant(0, "float64")] * 2, add, operator.add, *numbers)
        x.each(write, *[(total / x.size.astype("float64")).astype(dtype) for total in sums], *numbers)

    def work(args: Record, tile: Vec, scratch: Vec) -> None:
        shares, count = Memory(args.shares, dtype).skip(2 * tile * args.length), 2 * args.length
        loop(count, lanes, lambda at: shares.store(at, constant(0, dtype, lanes), count - at))
        _over_groups(unit, dtype, functools.partial(differentiate, shares))(args, tile, scratch)

    return traced_kernel(NormGradient, work)
