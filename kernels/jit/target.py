"""The processor that kernels are made for."""

import functools
import os
from typing import NamedTuple

import numpy as np

from treadle.host.collector import age_objects, collector_paused
from treadle.host.cores import usable_cores

from . import store, system
from .exclusive import exclusively

CORES = usable_cores()

_VARIABLE = "TREADLE_VECTORS"


class Target(NamedTuple):
    """A vector unit, and how LLVM names the processor that has it."""

    name: str
    width: int  # bytes in a vector register
    registers: int
    cpu: str
    features: str

    def lanes(self, dtype: np.dtype) -> int:
        """Return how many elements of a NumPy dtype fill a register."""
        return self.width // dtype.itemsize

    def masks(self, dtype: np.dtype) -> bool:
        """Return whether one instruction loads some lanes of a vector of this dtype."""
        return self.width == 64 or (self.width == 32 and dtype.itemsize >= 4)

    @property
    def is_zen(self) -> bool:
        """Whether this is one of AMD's, whose cores share their last cache only in small groups."""
        return self.cpu.startswith("znver")

    @property
    def is_late_zen(self) -> bool:
        """Whether this is a Zen with AVX-512. Zen 5 was measured, and Zen 4 is taken to be like it."""
        return self.is_zen and self.width == 64

    @property
    def byte_dots(self) -> str:
        """The instruction that multiplies bytes: "vpdpbusd", "pmaddubsw", "sdot", or "" for none."""
        features = self.features.split(",")
        if self.name == "neon":
            return "sdot" if "+dotprod" in features else ""
        if "+avx512vnni" in features or ("+avxvnni" in features and self.width <= 32):
            return "vpdpbusd"
        return "pmaddubsw" if self.name != "sse" or "+ssse3" in features else ""


def target() -> Target:
    """Return the host's widest vector unit, or the narrower one that TREADLE_VECTORS names."""
    return _target(os.environ.get(_VARIABLE, "").lower())


@functools.cache
def _target(choice: str) -> Target:
    available = available_targets()
    for candidate in available:
        if choice in ("", candidate.name):
            return candidate
    names = ", ".join(candidate.name for candidate in available)
    raise ValueError(f"{_VARIABLE} is {choice!r}; valid values on this processor are {names}")


def _ask_llvm() -> str:
    with collector_paused():
        import llvmlite.binding as llvm

        age_objects()
    features = llvm.get_host_cpu_features()
    if system.numpys_features().get("ASIMDDP"):  # Arm's dot products, which LLVM does not look for
        features["dotprod"] = True
    return f"{llvm.get_host_cpu_name()} {features.flatten()}"


def _host() -> tuple[str, str]:
    """Return LLVM's name for this processor, and its features. The cache spares later processes LLVM."""
    identity = system.processor_identity()
    name = f"{store.name_of('host', identity)}.processor"
    answer = (store.read(name) or b"").decode()
    if not answer:
        answer = exclusively(_ask_llvm)
        if identity:
            store.write(name, answer.encode())
    cpu, _, features = answer.partition(" ")
    return cpu, features


def available_targets() -> list[Target]:
    """Return the units that the host can run. A narrower x86 unit gets only its generation's instructions."""
    host = _host()
    features = {each[1:]: each[0] == "+" for each in host[1].split(",") if each}
    lacking = ",".join(f"-{name}" for name, present in sorted(features.items()) if not present)
    available = []
    if features.get("avx512bw"):
        available.append(Target("avx512", 64, 32, *host))
    if features.get("avx2") and features.get("fma"):
        available.append(Target("avx2", 32, 16, *(("x86-64-v3", lacking) if available else host)))
    if "sse2" in features:
        available.append(Target("sse", 16, 16, *(("x86-64", "") if available else host)))
    # Any processor can run NEON's shape of tile, in its own instructions.
    return [*available, Target("neon", 16, 32, *host)]
