"""Factor a matrix in place, tile by tile, with plain SciPy calls and no lock.

The loops are those of the serial algorithm. Each call says which views of one NDArray it reads and writes,
and the engine runs at once whatever that allows. Needs the `examples` extra.

    python examples/cholesky.py [--size 4096] [--tile 512] [--trace trace.json]
"""

import argparse
import time

import numpy as np
from scipy.linalg import solve_triangular
from threadpoolctl import threadpool_limits

import treadle as td


def factor_diagonal(tile: np.ndarray) -> None:
    tile[...] = np.linalg.cholesky(tile)


def solve(diagonal: np.ndarray, tile: np.ndarray) -> None:
    tile[...] = solve_triangular(diagonal, tile.T, lower=True, check_finite=False).T


def clear(tile: np.ndarray) -> None:
    tile[...] = 0


def update(left: np.ndarray, right: np.ndarray, tile: np.ndarray) -> None:
    tile -= left @ right.T


def cholesky(matrix: np.ndarray, tile: int) -> None:
    """Overwrite a symmetric positive definite `matrix` with L, where it was L @ L.T."""
    engine, whole = td.engine.get(), td.asarray(matrix)
    starts = range(0, len(matrix), tile)

    def push(fn, *reads, writes):
        *sources, goal = tiles = [whole[i : i + tile, j : j + tile] for i, j in (*reads, writes)]

        def task():
            fn(*(each.numpy() for each in tiles))  # in a task, that is the memory itself

        # The further left a tile is, the more is waiting for it.
        engine.push(task, sources, [goal], priority=-writes[1], name=fn.__name__)

    # The engine's workers are the parallelism: BLAS's own threads would only fight them for the cores.
    with threadpool_limits(limits=1, user_api="blas"):
        for k in starts:
            push(factor_diagonal, writes=(k, k))
            below = range(k + tile, len(matrix), tile)
            for i in below:
                push(solve, (k, k), writes=(i, k))
                push(clear, writes=(k, i))
            for j in below:
                for i in range(j, len(matrix), tile):
                    push(update, (i, k), (j, k), writes=(i, j))
        engine.wait_for_all()


def positive_definite(size: int) -> np.ndarray:
    """Return a random symmetric matrix whose diagonal dominates."""
    matrix = np.random.default_rng(0).random((size, size))
    for row in range(size):
        matrix[row, :row] = matrix[:row, row]
        matrix[row, row] += size
    return matrix


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--tile", type=int, default=512)
    parser.add_argument("--trace", help="write a trace for Perfetto here")
    options = parser.parse_args()
    if min(options.size, options.tile) < 1:
        parser.error("--size and --tile must be at least 1")

    matrix = positive_definite(options.size)
    expected = np.linalg.cholesky(matrix)
    start = time.perf_counter()
    with td.profile() as profile:
        cholesky(matrix, options.tile)
    print(f"{options.size} x {options.size} in {time.perf_counter() - start:.3f} s on {td.engine.get()}")
    print(f"largest difference from NumPy's factor: {np.abs(matrix - expected).max():.1e}\n")
    print(profile)
    if options.trace:
        profile.save(options.trace)


if __name__ == "__main__":
    main()
