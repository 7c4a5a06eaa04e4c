"""The processor that kernels are made for."""

import functools
import os
from typing import Any, NamedTuple

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_VARIABLE = "TREADLE_VECTORS"


class Target(NamedTuple):
    """A vector unit, and how LLVM names the processor that has it."""

    name: str
    width: int  # bytes in a vector register
    registers: int
    cpu: str
    features: str

    def lanes(self, dtype: Any) -> int:
        """Return how many elements of a NumPy dtype fill a register."""
        return self.width // dtype.itemsize


def target() -> Target:
    """Return the host's widest vector unit, or the narrower one that TREADLE_VECTORS names."""
    return _target(os.environ.get(_VARIABLE, "").lower())


@functools.cache
def _target(choice: str) -> Target:
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    host = llvm.get_host_cpu_name(), features.flatten()
    available = []
    if features.get("avx512bw"):
        available.append(Target("avx512", 64, 32, *host))
    if features.get("avx2") and features.get("fma"):
        available.append(Target("avx2", 32, 16, *(("x86-64-v3", "") if available else host)))
    # Any processor can run NEON's shape of tile, in its own instructions.
    available.append(Target("neon", 16, 32, *host))
    if "sse2" in features:
        available.insert(-1, Target("sse", 16, 16, *host))
    for candidate in available:
        if choice in ("", candidate.name):
            return candidate
    names = ", ".join(candidate.name for candidate in available)
    raise ValueError(f"{_VARIABLE} is {choice!r}; valid values on this processor are {names}")
