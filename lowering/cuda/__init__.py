"""Lowering elementwise loops, reductions and multinomial for an NVIDIA GPU."""

from typing import TYPE_CHECKING

from treadle.kernels.cuda import gpu
from treadle.kernels.jit.exclusive import once

if TYPE_CHECKING:
    from .offload import Offload


def device() -> "Offload":
    """Return what `Lowering.on` takes to put work on the GPU. Raise if there is none."""
    gpu()
    return _import_offload()


@once
def _import_offload() -> "Offload":
    from .offload import OFFLOAD

    return OFFLOAD
