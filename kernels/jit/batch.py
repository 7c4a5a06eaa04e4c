"""Getting many kernels at once. llvmlite has one lock, so only other processes can compile side by side.

They hand their results over through the cache. Whatever they fail to leave there, this process compiles.
"""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .cache import Kernel, compiling, is_watched, report_compiling
from .target import CORES

_EACH = 3  # kernels that repay a process's start
_MOST_HELPERS = 7  # each takes about 100 MB
_PATIENCE = 30  # seconds that this process waits for one of a helper's kernels
_HELPER = f"""
import pickle, sys
with open(sys.argv[1] + "/job", "rb") as job:
    sys.path[:] = pickle.load(job)
    from {__name__} import _help
    _help(pickle.load(job), sys.argv[1])
"""


def load_all(
    kernels: Iterable[Kernel], around: Callable[[Kernel], contextlib.AbstractContextManager]
) -> None:
    """Load or compile the kernels that this process lacks, each inside `around(kernel)`."""
    missing = []
    for kernel in dict.fromkeys(kernel for kernel in kernels if not kernel.is_loaded):
        with around(kernel):
            missing += [] if kernel.is_at_hand else [kernel]
    is_shown = len(missing) > 1 and not is_watched() and os.isatty(2)
    progress = showing_progress(total=len(missing), delay=1) if is_shown else contextlib.nullcontext()
    with progress, contextlib.closing(_in_turn(missing)) as ordered:
        for kernel in ordered:
            with around(kernel):
                _ = kernel.address


def _in_turn(kernels: Sequence[Kernel]) -> Generator[Kernel]:
    """Yield the kernels: first each that no helper has claimed, and then the others, as they are done."""
    count = min(CORES - 1, len(kernels) // _EACH - 1, _MOST_HELPERS)
    if count < 1 or getattr(sys, "frozen", False) or not sys.executable:  # a frozen one is the application
        yield from kernels
        return
    with contextlib.ExitStack() as stack:
        theirs, helpers, folder = [], list[Any](), None
        with contextlib.suppress(OSError):
            folder = _start(kernels, count, helpers, stack)
        for index, kernel in enumerate(kernels):
            if folder is None or _claim(folder, index):
                yield kernel
            else:
                theirs.append(kernel)
        for kernel in reversed(theirs):
            end = time.monotonic() + _PATIENCE
            while not kernel.is_at_hand and time.monotonic() < end and None in [x.poll() for x in helpers]:
                time.sleep(0.01)
            if kernel.is_at_hand:
                report_compiling(kernel)
            yield kernel


def _start(kernels: Sequence[Kernel], count: int, helpers: list[Any], stack: contextlib.ExitStack) -> str:
    """Add processes to `helpers`, which end with the stack. Return the folder of the job and the claims."""
    import pickle
    import subprocess
    import tempfile

    folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    Path(folder, "job").write_bytes(pickle.dumps(sys.path) + pickle.dumps(kernels))
    quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    for _ in range(count):
        helpers.append(
            stack.enter_context(subprocess.Popen([sys.executable, "-P", "-c", _HELPER, folder], **quiet))
        )
        stack.callback(helpers[-1].kill)
    return folder


def _claim(folder: str, index: int) -> bool:
    try:
        os.mkdir(os.path.join(folder, str(index)))
    except OSError:
        return False
    return True


def _help(kernels: Sequence[Kernel], folder: str) -> None:
    """Compile from the end of the list, so as to share few helper functions with the main process."""
    gc.disable()
    from . import compiler  # noqa: F401 (so that a claim is never held through the slow imports)

    for index in reversed(range(len(kernels))):
        if _claim(folder, index):
            _ = kernels[index].address


@contextlib.contextmanager
def showing_progress(**options: object) -> Iterator[None]:
    """Count the kernels that this thread compiles inside the block, on a bar with these options of tqdm's."""
    from tqdm import tqdm

    bar = tqdm(desc="compiling kernels (first use only)", unit=" kernels", leave=False, **options)
    with bar, compiling(lambda name: bar.update()):
        yield
