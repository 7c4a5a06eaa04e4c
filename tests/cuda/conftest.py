"""These tests run on a GPU or, with NUMBA_ENABLE_CUDASIM=1, on numba's simulator. Otherwise most skip."""

import sys

import pytest


@pytest.fixture(autouse=True)
def quick_turns():
    """The simulator polls its threads, and would keep the GIL for 5 ms at every barrier."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
