"""Finding the GPU, or saying why there is none."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..kernels._exclusive import once

if TYPE_CHECKING:
    from ._hardware import Gpu
    from ._offload import Offload


class CudaUnavailableError(RuntimeError):
    """The CUDA backend was asked for, but numba-cuda or a GPU is missing."""

    __module__ = "treadle.cuda"


def gpu() -> "Gpu":
    """Return the first visible GPU, or numba's simulator under NUMBA_ENABLE_CUDASIM=1."""
    return _find()


@once
def _find() -> "Gpu":
    if find_spec("numba_cuda") is None:
        raise CudaUnavailableError('the cuda backend needs numba-cuda: pip install "treadle[cuda]"')
    from numba import cuda

    if cuda.config.ENABLE_CUDASIM:
        from ._simulator import Simulator

        return Simulator()
    if not cuda.is_available() or not len(cuda.gpus):
        reason = " ".join(str(cuda.cuda_error() or "no device is visible, or NVVM is missing").split())
        raise CudaUnavailableError(f"the cuda backend needs an NVIDIA GPU and found none: {reason}")
    from ._hardware import Gpu

    return Gpu()


def offload() -> "Offload":
    """Return what `Lowering.on` takes to put work on the GPU. Raise if there is none."""
    gpu()
    return _import_offload()


@once
def _import_offload() -> "Offload":
    from ._offload import OFFLOAD

    return OFFLOAD
