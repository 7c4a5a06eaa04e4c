"""Arrays on the GPU, for executors bound with `backend="cuda"`."""

from treadle.executor.array.device_array import DeviceArray, array, asarray
from treadle.kernels.cuda import CudaUnavailableError
from treadle.kernels.cuda import gpu as _gpu

__all__ = ["CudaUnavailableError", "DeviceArray", "array", "asarray", "is_available"]


def is_available() -> bool:
    """Return whether `backend="cuda"` can run here."""
    try:
        _gpu()
    except CudaUnavailableError:
        return False
    return True
