"""What the engine's tests share."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

PATIENCE = 30  # seconds after which a test takes something for hung


def nothing():
    pass


def boom():
    raise ValueError("boom")


def eventually(condition):
    """Wait for something that another thread is about to bring about."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def in_threads(count, fn):
    """Return `[fn(0), fn(1), ...]`, called on that many threads at once."""
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait(PATIENCE)
        return fn(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def run_script(source, **environment):
    """Run Python source in a process of its own, with `td` imported."""
    source = "import os, sys, threading, time\nimport treadle as td, treadle.engine\n" + textwrap.dedent(
        source
    )
    names = ("TREADLE_ENGINE", "MXNET_ENGINE_TYPE", "TREADLE_NUM_THREADS")
    environment = {name: value for name, value in os.environ.items() if name not in names} | environment
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source]  # 3.12 warns of fork
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
