"""Single functions on NDArrays beside NumPy's, and users' ops beside the same code in NumPy or numba.

    python benchmarks/array_functions.py [PART ...]

The parts are math, sort, random, products and user; all run by default. Treadle's time includes making the
result and getting it by `numpy()`.
"""

import argparse
import functools
import operator

import numba
import numpy as np
from harness import duration, race, table

import treadle as td

SIZE = 10**6
RANDOM = np.random.default_rng(0)


def row(name, ours, theirs, *arrays, tolerance=1e-15):
    """Check that two functions agree on some arrays, and race them."""
    mine = [td.asarray(array) for array in arrays]
    expected = theirs(*arrays)
    np.testing.assert_allclose(ours(*mine).numpy(), expected, rtol=tolerance, err_msg=name)
    return timed(name, lambda: ours(*mine), lambda: theirs(*arrays))


def timed(name, ours, theirs):
    times = race({"ours": lambda: ours().numpy(), "theirs": theirs}, rounds=2, seconds=0.1)
    return name, duration(times["ours"]), duration(times["theirs"]), f"{times['theirs'] / times['ours']:.2f}"


def math():
    x, y = RANDOM.uniform(0.01, 5, (2, SIZE))
    for name in ("exp", "log", "tanh", "power", "sin", "cos", "tan", "arctan", "arctan2", "arcsin", "arccos"):
        arrays = [x / 5] if name in ("arcsin", "arccos") else [x, y][: getattr(np, name).nin]
        yield row(f"{name}, float64", getattr(td.nd, name), getattr(np, name), *arrays)
    yield row("x ** 2, float64", lambda v: v**2, lambda v: v**2, x, tolerance=0)


def sort():
    for shape in (SIZE,), (1000, 1000):
        yield row(f"sort, float64 {shape}", td.nd.sort, np.sort, RANDOM.normal(size=shape), tolerance=0)


def random():
    for dtype in "float64", "float32":
        ours = functools.partial(td.random.normal, size=SIZE, dtype=dtype)
        np.testing.assert_allclose([ours().numpy().mean(), ours().numpy().std()], [0, 1], atol=0.01)
        yield timed(f"normal, {dtype}", ours, functools.partial(RANDOM.standard_normal, SIZE, dtype))


def products():
    for dtype, tolerance in ("float64", 1e-12), ("float32", 1e-4):
        a, x = RANDOM.random((2000, 2000), dtype), RANDOM.random(2000, dtype)
        cases = {
            "A @ x": (a, x),
            "x @ A": (x, a),
            "A.T @ x": (a.T, x),
            "x[1:] @ A[1:, 500:]": (x[1:], a[1:, 500:]),
            "dot": tuple(RANDOM.random((2, SIZE), dtype)),
        }
        for name, arrays in cases.items():
            yield row(f"{name}, {dtype}", operator.matmul, operator.matmul, *arrays, tolerance=tolerance)


def smooth(x, out):
    level = 0.0
    for i in range(len(x)):
        level += 0.1 * (x[i] - level)
        out[i] = level


def user():
    x, jitted = RANDOM.uniform(0.01, 5, SIZE), numba.njit(smooth)

    def in_numba(x):
        jitted(x, out := np.empty_like(x))
        return out

    softclip = td.ops.elementwise(lambda v: 3 * td.sym.tanh(v / 3))
    yield row("a formula", softclip, lambda v: 3 * np.tanh(v / 3), x, tolerance=2e-15)
    yield row("a loop, beside numba", td.ops.kernel(smooth), in_numba, x)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (math, sort, random, products, user)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts))
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - parts.keys():
        parser.error(f"no part is named {unknown.pop()}")
    table(["function", "Treadle", "NumPy", "speed-up"], (line for name in chosen for line in parts[name]()))
