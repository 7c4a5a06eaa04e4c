"""Matmul and convolution as a share of the measured peak of fused multiply-adds."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from harness import THREADS, race, table
from numba.extending import intrinsic

import treadle as td
from treadle.kernels import target
from treadle.kernels.dsl.blocks import loop
from treadle.kernels.dsl.simd import Vec, constant, emitting, fma

LANES, CHAINS, ROUNDS = target().width // 4, 12, 4_000_000
POOL = ThreadPoolExecutor(THREADS)

# rows, depth, columns, and the share of zeros in the left operand
MATMULS = [
    (2048, 2048, 2048, 0),
    (2048, 384, 1536, 0),
    (128, 1536, 384, 0),
    (512, 1024, 512, 0.5),
    (512, 1024, 512, 0.8),
]
# batch, channels in and out, size, kernel, stride
CONVOLUTIONS = [
    (16, 256, 64, 56, 1, 1),
    (16, 128, 256, 56, 3, 2),
    (1, 1024, 256, 14, 1, 1),
    (1, 3, 64, 224, 7, 2),
    (1, 256, 256, 56, 3, 1),
]


@intrinsic
def multiply_adds(typing_context, seed):
    def emit(context, builder, signature, values):
        with emitting(builder):
            factor = Vec(values[0], "float64").astype("float32").splat(LANES)

            def advance(_, *sums):
                return [fma(factor, factor, total) for total in sums]

            sums = loop(constant(ROUNDS, "int64"), 1, advance, [factor + chain for chain in range(CHAINS)])
            return sum(sums).fold(Vec.__add__).value

    return numba.float32(numba.float64), emit


@numba.njit(nogil=True)
def spin(seed):
    return multiply_adds(seed)


def spin_all():
    list(POOL.map(spin, [0.5] * THREADS))


def row(name, flops, executor, theirs):
    expected = theirs().numpy()
    assert np.abs(executor.run()[0].reshape(expected.shape) - expected).max() < 1e-4 * np.abs(expected).max()
    times = race({"peak": spin_all, "ours": executor.run, "theirs": theirs})
    peak = 2 * LANES * CHAINS * ROUNDS * THREADS / times["peak"]
    ours, peer = flops / times["ours"], flops / times["theirs"]
    return name, f"{peak / 1e9:.0f}", f"{ours / 1e9:.0f}", f"{ours / peak:.0%}", f"{peer / peak:.0%}"


def rows():
    rng, x, w = np.random.default_rng(0), td.sym.Variable("x"), td.sym.Variable("w")
    for m, k, n, zeros in MATMULS:
        a, b = torch.from_numpy(rng.random((m, k), "f4")), torch.from_numpy(rng.random((k, n), "f4"))
        a[a < zeros] = 0
        name = f"matmul {m}x{k}x{n}" + f", {zeros:.0%} zeros" * bool(zeros)
        executor = (x @ w).bind(x=a.numpy(), w=b.numpy())
        yield row(name, 2 * m * k * n, executor, lambda a=a, b=b: a @ b)
    for batch, inner, outer, size, kernel, stride in CONVOLUTIONS:
        # Channels last on both sides, as between the layers of a network.
        a = torch.from_numpy(rng.random((batch, size, size, inner), "f4")).permute(0, 3, 1, 2)
        b = torch.from_numpy(rng.random((outer, kernel, kernel, inner), "f4")).permute(0, 3, 1, 2)
        attrs = {"stride": stride, "padding": kernel // 2}
        executor = (
            td.sym.conv2d(x, w, **attrs).transpose(0, 2, 3, 1).bind(x=td.asarray(a.numpy()), w=b.numpy())
        )
        flops = 2 * batch * (size // stride) ** 2 * b.numel()
        name = f"conv {kernel}x{kernel}/{stride}, {batch}x{inner}x{size}x{size} to {outer}"
        yield row(
            name,
            flops,
            executor,
            lambda a=a, b=b, attrs=attrs: torch.conv2d(a, b, **attrs).permute(0, 2, 3, 1),
        )


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    table(
        [f"{THREADS} threads, {target().name}", "peak GFLOP/s", "Treadle", "share", "PyTorch's share"], rows()
    )
