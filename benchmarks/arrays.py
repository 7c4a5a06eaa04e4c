"""NumPy programs with `treadle.numpy` in NumPy's place: our own, or those of a checkout of NPBench.

A time ends when all the work has. The first run is the first in this process, with the kernel cache as it is.
"""

import argparse
import builtins
import json
import runpy
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import numpy
from array_programs import PROGRAMS
from harness import PAUSE, duration, table

import treadle as td
import treadle.numpy

# NPBench's own limit for a program that magnifies rounding. As there, only its energies are compared: at
# size M, a change of one ulp in the inputs gives NumPy itself wholly different velocities.
CHAOTIC = {"nbody": 0.1}

PEERS = {"numba": ["numba_n", "numba_np", "numba_npr"], "JAX": ["jax"]}  # NPBench's versions; the best counts

# Given NumPy, its stand-in or a peer's version, this copies the arguments and returns the call to time.
Prepare = Callable[[ModuleType | str], Callable[[], list]]


def own_programs() -> Iterator[tuple[str, Callable[[], Prepare]]]:
    for program in PROGRAMS:
        yield program.__name__, lambda program=program: lambda np: lambda: [program(np)]


def loaded(path: Path, np: ModuleType) -> dict:
    """Run a file in which `import numpy` gives `np`, and return its names."""

    def redirected(name, *args, **kwargs):
        return np if name == "numpy" else __import__(name, *args, **kwargs)

    exec(path.read_text(), names := {"__builtins__": {**vars(builtins), "__import__": redirected}})
    return names


def jax_call(path: Path, about: dict, values: dict) -> Callable[[], list]:
    import jax

    jax.config.update("jax_enable_x64", True)
    function = module_of(path)[about["func_name"]]
    given = [
        jax.numpy.array(x) if isinstance(x, numpy.ndarray) else x
        for x in map(values.get, about["input_args"])
    ]
    return lambda: jax.tree.leaves(jax.block_until_ready(function(*given)))


module_of = cache(runpy.run_path)  # so that a peer compiles once


def npbench_program(root: Path, size: str, about: dict) -> Prepare:
    folder, name = root / "npbench/benchmarks" / about["relative_path"], about["module_name"]
    values = dict(about["parameters"][size])
    if start := about.get("init"):
        made = runpy.run_path(folder / f"{name}.py")[start["func_name"]](
            *map(values.get, start["input_args"])
        )
        values.update(zip(start["output_args"], made if isinstance(made, tuple) else [made], strict=False))

    def prepare(np):
        if np == "jax":
            return jax_call(folder / f"{name}_jax.py", about, values)
        names = (
            module_of(folder / f"{name}_{np}.py")
            if isinstance(np, str)
            else loaded(folder / f"{name}_numpy.py", np)
        )
        function, np = names[about["func_name"]], numpy if isinstance(np, str) else np
        given = {key: np.array(x) if isinstance(x, numpy.ndarray) else x for key, x in values.items()}

        def call():
            results = function(*map(given.get, about["input_args"]))
            results = [] if results is None else results if isinstance(results, tuple) else [results]
            return [*results, *map(given.get, [] if name in CHAOTIC else about["array_args"])]

        return call

    return prepare


def npbench(root: Path, size: str) -> Iterator[tuple[str, Callable[[], Prepare]]]:
    for path in sorted(root.glob("bench_info/*.json")):
        yield path.stem, partial(npbench_program, root, size, json.loads(path.read_text())["benchmark"])


def timed(call: Callable[[], list]) -> tuple[float, list]:
    td.engine.get().wait_for_all()
    start = time.perf_counter()
    results = call()
    td.engine.get().wait_for_all()
    return time.perf_counter() - start, results


def peak_bytes(call: Callable[[], list]) -> int:
    """Return the most memory that Python and NumPy hold during a call, beyond its arguments."""
    tracemalloc.start()
    timed(call)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def error_of(results: list, expected: list) -> float:
    """Return the largest length of a result's error, as a share of that result's length."""
    pairs = [
        (numpy.asarray(a, complex), numpy.asarray(b, complex)) for a, b in zip(results, expected, strict=True)
    ]
    assert all(a.shape == b.shape for a, b in pairs)
    return max(numpy.linalg.norm(a - b) / (numpy.linalg.norm(b) or 1) for a, b in pairs)


def works(prepare: Prepare, version: str, expected: list, limit: float) -> bool:
    """Return whether the suite has a peer's version, and each of its results is one of NumPy's."""
    try:
        results = timed(prepare(version))[1]
    except Exception:  # it is missing, or the peer cannot compile it
        return False
    alike = [[b for b in expected if numpy.shape(a) == numpy.shape(b)] for a in results]
    return all(
        any(error_of([a], [b]) < limit for b in found) for a, found in zip(results, alike, strict=True)
    )


def turn(prepare: Prepare, np: ModuleType | str) -> list[float]:
    time.sleep(PAUSE)
    times = [timed(prepare(np))[0]]
    while sum(times) < 0.3 and len(times) < 20:
        times.append(timed(prepare(np))[0])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only these programs")
    parser.add_argument("--npbench", type=Path, help="a checkout, whose programs run in place of ours")
    parser.add_argument("--size", default="M", help="NPBench's preset")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contestant")
    parser.add_argument("--memory", action="store_true", help="also trace the peak of memory")
    parser.add_argument("--peers", action="store_true", help="also race NPBench's numba and JAX versions")
    options, speed_ups = parser.parse_args(), []

    def row(name, prepare):
        first, results = timed(prepare(treadle.numpy))
        expected, limit = timed(prepare(numpy))[1], CHAOTIC.get(name, 1e-5)
        error = error_of(results, expected)
        assert error < limit, f"{name} is off by {error:.0e}"
        versions = [
            x for each in PEERS.values() for x in each if options.peers and works(prepare, x, expected, limit)
        ]
        del results, expected
        times = {np: [] for np in (treadle.numpy, numpy, *versions)}
        for np in [*times] * options.rounds:
            times[np] += turn(prepare, np)
        medians = {np: statistics.median(each) for np, each in times.items()}
        ours, theirs = medians[treadle.numpy], medians[numpy]
        best = [min((medians[x] for x in each if x in medians), default=None) for each in PEERS.values()]
        peers = [f"{theirs / time:.2f}" if time else "none" for time in best if options.peers]
        speed_ups.append(theirs / ours)
        peaks = [
            f"{peak_bytes(prepare(np)) / 2**20:.1f} MiB" for np in (treadle.numpy, numpy) if options.memory
        ]
        return (
            name,
            *map(duration, (first, ours, theirs)),
            f"{theirs / ours:.2f}",
            f"{error:.0e}",
            *peers,
            *peaks,
        )

    programs = npbench(options.npbench, options.size) if options.npbench else own_programs()
    header = ["program", "first run", "Treadle", "NumPy", "speed-up", "error"]
    header += [f"{peer}'s speed-up" for peer in PEERS if options.peers]
    header += ["Treadle's peak", "NumPy's peak"] * options.memory
    table(header, (row(name, make()) for name, make in programs if name in (options.names or [name])))
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(speed_ups):.2f}")


if __name__ == "__main__":
    main()
