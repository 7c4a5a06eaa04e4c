"""What many tests share."""

import contextlib
import os
import queue
import subprocess
import sys
import textwrap

import numpy as np

import treadle as td


def normal(*shape, dtype="float32", seed=None):
    """Seeded data; the shape is the default seed."""
    return np.random.default_rng(shape if seed is None else seed).standard_normal(shape).astype(dtype)


def run(function, *arrays, backend=None, **options):
    """Bind `function` of one variable for each array, sharing their layouts, and return its results."""
    variables = [td.sym.Variable(f"v{index}") for index in range(len(arrays))]
    result = function(*variables)
    symbol = td.sym.Group(result) if isinstance(result, list | tuple) else result
    used = symbol.list_arguments() + symbol.list_auxiliary_states()
    given = {f"v{index}": td.asarray(array) for index, array in enumerate(arrays) if f"v{index}" in used}
    outputs = symbol.bind(given, backend=backend, **options).run()
    return outputs if len(outputs) > 1 or isinstance(result, list | tuple) else outputs[0]


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def assert_close(actual, expected, tolerance=1e-5, terms=0):
    """Equal shapes, and each value within `tolerance` of its own expected size.

    Where a value is a sum that may cancel, `terms` gives the size of what was summed, which counts too:
    `abs(a) @ abs(b)` for `a @ b`. No value gets more room than the largest one has.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    got, wanted = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    sizes = abs(wanted) + np.broadcast_to(terms, expected.shape)[finite]
    wrong = ~(abs(got - wanted) <= float(tolerance) * np.minimum(sizes, abs(wanted).max(initial=0)))
    assert not wrong.any(), (
        f"{wrong.sum()} of {actual.size} differ: got {got[wrong]}, expected {wanted[wrong]}"
    )


def assert_close_to_scale(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest expected value. Only for sums whose terms are not at hand."""
    assert_close(actual, expected, tolerance, terms=np.inf)


def start_python(code, **environment):
    """Start a script in a new interpreter. A variable that is None is unset."""
    variables = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """Return what a script printed, which must have succeeded."""
    output, errors = process.communicate(timeout=250)
    assert process.returncode == 0, errors
    return output.strip()


def python(code, **environment):
    return finish(start_python(code, **environment))


@contextlib.contextmanager
def held_back(*arrays):
    """Keep everything that is pushed on these arrays from starting until the block ends."""
    callbacks = queue.SimpleQueue()
    td.engine.get().push_async(callbacks.put, writes=arrays, name="held back")
    try:
        yield
    finally:
        callbacks.get(timeout=30)()
