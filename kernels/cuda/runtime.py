"""Finding the GPU, or saying why there is none."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..jit.exclusive import once

if TYPE_CHECKING:
    from .hardware import Gpu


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
        from .simulator import Simulator

        return Simulator()
    if not cuda.is_available() or not len(cuda.gpus):
        reason = " ".join(str(cuda.cuda_error() or "no device is visible, or NVVM is missing").split())
        raise CudaUnavailableError(f"the cuda backend needs an NVIDIA GPU and found none: {reason}")
    from .hardware import Gpu

    return Gpu()
