"""Layouts and inspection for the tests of reductions."""

from fractions import Fraction

import numpy as np

import treadle as td
from treadle.graph import TensorType
from treadle.lowering import Lowering, Source


def layouts(x):
    """The same values in C order, in Fortran order, reversed, and with gaps."""
    yield x
    yield np.asfortranarray(x)
    yield np.flip(np.flip(x).copy())
    wide = np.zeros([2 * size + 1 for size in x.shape], x.dtype)
    gapped = wide[(slice(1, None, 2),) * x.ndim]
    gapped[...] = x
    yield gapped


def scrambled(rng, dtype="float32"):
    """Small whole numbers, with ties, in a random shape and a layout that may be reversed or broadcast."""
    sizes = [1, 2, 3, 5, 16, 17, 33, 70, 300, 5000]
    while np.prod(shape := rng.choice(sizes, rng.integers(1, 5))) > 200_000:
        pass
    steps = rng.choice([1, 1, 1, -1, 2, 0], len(shape))
    base = rng.integers(-9, 10, np.maximum(shape * abs(steps), 1)).astype(dtype)
    view = np.broadcast_to(base[tuple(slice(None, None, step or 1) for step in steps)], shape)
    return view.transpose(rng.permutation(len(shape)))


def lowered(op, x, **attrs):
    """The steps of one op on an array's layout."""
    lowering = Lowering()
    strides = tuple(stride // x.itemsize for stride in x.strides)
    results = getattr(td.nd, op)(lowering.input("x", TensorType(x.dtype, x.shape), strides), **attrs)
    lowering.require(list(results) if isinstance(results, tuple) else [results])
    return lowering.steps


def temporary_bytes(steps):
    buffers = {buffer for step in steps for buffer in step.writes if buffer.source is Source.TEMPORARY}
    return sum(buffer.high for buffer in buffers) + max(step.scratch for step in steps)


def exact_variance(x):
    values, counts = np.unique(x, return_counts=True)
    pairs = [(Fraction(value), count) for value, count in zip(values.tolist(), counts.tolist(), strict=True)]
    mean = sum(value * count for value, count in pairs) / len(x)
    return sum((value - mean) ** 2 * count for value, count in pairs) / len(x)


def awkward_samples(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    steps = rng.integers(-50, 50, 300_000)
    offset = (1 + steps * float(info.eps)).astype(dtype)
    yield "offset", offset
    yield "ascending", np.sort(offset)
    for name, place in (("first", 0), ("last", -1)):
        nearly_constant = np.full(1_000_000, 1.7, dtype)
        nearly_constant[place] = np.nextafter(nearly_constant[0], 2)
        yield f"one step, {name}", nearly_constant
        outlier = offset.copy()
        outlier[place] = 1e9
        yield f"outlier, {name}", outlier
    yield "squares overflow", (steps * (float(info.max) ** 0.5 / 40)).astype(dtype)
    yield "squares underflow", (steps * float(info.smallest_normal) ** 0.5).astype(dtype)
    yield "growing", np.repeat(np.logspace(-18, 18, 300), 100).astype(dtype)
