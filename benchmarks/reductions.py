"""Reductions of float32 beside NumPy, PyTorch and jitted JAX.

    python benchmarks/reductions.py [PART ...] [--cases N ...] [--rounds N]

The parts are var (the default), sum, layers and others; cases count from 0 within a part. Treadle runs a
bound graph, and a speed-up is over the fastest peer. Bandwidth is the input's bytes over Treadle's time, as a
share of what the same number of threads reach, in the same race, when each takes NumPy's maximum of its
own slice of 256 MiB. Small inputs stay in the caches, and so can pass 100%.
"""

import argparse
import functools
import statistics
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import torch
from cases import REDUCTIONS
from harness import THREADS, duration, race, table

import treadle as td

K = 50
POOL = ThreadPoolExecutor(THREADS)


def layer_norm(library, x, axis):
    centred = x - x.mean(axis, keepdims=True)
    return centred / library.sqrt((centred * centred).mean(axis, keepdims=True) + 1e-5)


def spellings(op: str, length: int) -> list:
    """Return the op as a function of data and axis, in Treadle, NumPy, PyTorch and JAX."""
    if op == "layer_norm":
        gamma, beta = np.ones(length, np.float32), np.zeros(length, np.float32)
        weights = torch.from_numpy(gamma), torch.from_numpy(beta)
        return [
            lambda x, axis: td.sym.layer_norm(x, gamma, beta),
            lambda x, axis: layer_norm(np, x, axis) * gamma + beta,
            lambda x, axis: torch.nn.functional.layer_norm(x, (length,), *weights),
            lambda x, axis: layer_norm(jnp, x, axis) * gamma + beta,
        ]
    if op == "topk":
        return [
            lambda x, axis: td.sym.topk(x, K)[0],
            lambda x, axis: np.sort(np.partition(x, -K)[:, -K:])[:, ::-1],
            lambda x, axis: torch.topk(x, K)[0],
            lambda x, axis: jax.lax.top_k(x, K)[0],
        ]
    hosts = (scipy.special, jax.nn) if op in ("softmax", "logsumexp") else (np, jnp)
    in_torch = {"var": functools.partial(torch.var, correction=0), "max": torch.amax}.get(
        op, getattr(torch, op)
    )
    return [getattr(td.sym, op), getattr(hosts[0], op), in_torch, getattr(hosts[1], op)]


@functools.cache
def samples() -> np.ndarray:
    return np.random.default_rng(0).random(2**26, np.float32)


def read_memory() -> None:
    """Read all the samples as fast as the threads can."""
    list(POOL.map(np.max, np.array_split(samples().view(np.int32), THREADS)))


def measure(op: str, shape: tuple[int, ...], axis, rounds: int) -> dict[str, float]:
    data = samples()[: np.prod(shape)].reshape(shape)
    ours, in_numpy, in_torch, in_jax = spellings(op, shape[-1])
    executor = ours(td.sym.Variable("x"), axis).bind({"x": td.asarray(data)})
    tensor, on_device, jitted = torch.from_numpy(data), jnp.asarray(data), jax.jit(lambda x: in_jax(x, axis))
    contestants = {
        "Treadle": lambda: executor.run()[0],
        "NumPy": lambda: in_numpy(data, axis),
        "PyTorch": lambda: in_torch(tensor, axis),
        "JAX": lambda: jitted(on_device).block_until_ready(),
    }
    expected = in_numpy(data.astype(np.float64), axis)
    for name, call in contestants.items():
        # A peer that adds millions of float32 one by one is right to only a few digits.
        tolerance = 1e-5 if name == "Treadle" else 5e-2
        np.testing.assert_allclose(call(), expected, tolerance, tolerance / 10, err_msg=name)
    return race(contestants | {"memory": read_memory}, rounds, 0.1)


def rows(cases: list, rounds: int):
    speed_ups = []
    for op, shape, axis in cases:
        times = measure(op, shape, axis, rounds)
        peak = samples().nbytes / times.pop("memory")
        ours, *peers = times.values()
        speed_ups.append(min(peers) / ours)
        share = 4 * np.prod(shape) / ours / peak
        yield (
            op,
            shape,
            axis,
            *map(duration, times.values()),
            f"{speed_ups[-1]:.2f}",
            f"{share:.0%} of {peak / 1e9:.0f} GB/s",
        )
    yield "geometric mean", *[""] * 6, f"{statistics.geometric_mean(speed_ups):.2f}", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["var"], metavar="PART")
    parser.add_argument("--cases", nargs="+", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(REDUCTIONS):
        parser.error(f"expected parts among {', '.join(REDUCTIONS)}, got {', '.join(unknown)}")
    torch.set_num_threads(THREADS)
    header = ["op", "shape", "axis", "Treadle", "NumPy", "PyTorch", "JAX", "speed-up", "bandwidth"]
    for part in options.parts:
        cases = [
            case for i, case in enumerate(REDUCTIONS[part]) if options.cases is None or i in options.cases
        ]
        table(header, rows(cases, options.rounds))


if __name__ == "__main__":
    main()
