"""Kernels check no bounds, so here a stray access meets a forbidden page and ends the process."""

import os
import signal
import sys

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_close_to_scale, normal, run, start_python

import treadle as td
from treadle.graph import apply


def in_bytes(op, x, w, **attrs):
    x, w = (td.sym.clip(v * 40, -128, 127).astype("int8") for v in (x, w))
    return apply(op, x, w, np.int8(3), np.int8(-5), **attrs)


CASES = [
    (lambda a, b: in_bytes("integer_matmul", a, b), (7, 33), (33, 17)),
    (
        lambda x, w: in_bytes("integer_conv", x, w, stride=2, padding=2, dilation=1, groups=1),
        (2, 3, 5, 7),
        (5, 3, 3, 3),
    ),
    (lambda a, b: a @ b, (7, 33), (33, 17)),
    (lambda a, b, c: td.sym.relu(a - 1) @ b + c, (7, 97), (97, 128), (7, 128)),  # whose zeros are skipped
    (lambda x, w: td.sym.conv2d(td.sym.relu(x - 1), w, None, 2, 1), (1, 70, 5, 7), (128, 70, 3, 3)),
    (lambda a, b, c: td.sym.tanh(a @ b + c), (1, 33), (33, 83), (83,)),
    (lambda x, w: td.sym.linear(x, w), (1, 37), (5, 37)),
    (lambda x, w: td.sym.conv2d(x, w, padding=1), (1, 32, 13, 11), (48, 32, 3, 3)),
    (lambda x, w: td.sym.conv2d(x, w, stride=2, padding=4), (2, 3, 5, 7), (5, 3, 3, 3)),
    (lambda x, w: td.sym.conv2d(x, w, padding=1, groups=19), (1, 19, 4, 5), (19, 1, 3, 3)),
    (lambda x, w: td.sym.conv2d(x, w, None, 2, 2, groups=3), (1, 3, 9, 17), (3, 1, 5, 5)),
    (lambda x, w: td.sym.concatenate([x, td.sym.conv2d(x, w)], 1), (1, 3, 5, 5), (34, 3, 1, 1)),
    (lambda x: x.T.copy(), (3, 19)),
    (lambda x: td.sym.max_pool2d(x, 3, 2, 1, ceil_mode=True), (1, 19, 6, 8)),
    (lambda x: x.T.copy(), (37, 19)),
    (lambda a, b: a[::-1] + b, (5, 19), (19,)),
    (lambda x: x.sum(axis=0), (5, 19)),
    (lambda x: td.sym.softmax(x), (5, 19)),
    (lambda x: td.sym.cumsum(x, 1), (5, 19)),
    (lambda x: td.sym.topk(x, 3)[0], (5, 19)),
]


def compare_cases(at_end):
    for function, *shapes in CASES:
        arrays = [normal(*shape) for shape in shapes]
        expected = run(function, *arrays, backend="none")
        with pytest.MonkeyPatch.context() as patch:
            fence_working_memory(patch, at_end)
            assert_close_to_scale(run(function, *[fenced_copy(x, at_end) for x in arrays]), expected, 1e-4)


def outcome(request, statement):
    folders = f"{request.path.parent}{os.pathsep}{request.path.parents[1]}"
    process = start_python(f"from test_bounds import *; {statement}", PYTHONPATH=folders)
    _, errors = process.communicate(timeout=250)
    return process.returncode, errors


@pytest.mark.parametrize("at_end", [True, False])
def test_kernels_stay_inside_operands_and_working_memory(request, at_end):
    status, errors = outcome(request, f"compare_cases({at_end})")
    assert status == 0, errors


def test_the_fence_stops_a_read_one_byte_too_far(request):
    read = "import ctypes, guard_pages; x = guard_pages.fenced(5); ctypes.string_at(x.ctypes.data, 6)"
    if sys.platform == "win32":  # where ctypes makes an exception of it
        assert "access violation" in outcome(request, read)[1]
    else:
        status, _ = outcome(request, f"import resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); {read}")
        assert -status in (signal.SIGSEGV, signal.SIGBUS)
