"""General ops beyond the core set. Those that are not exported here serve the model readers."""

from . import _control, _late, _late_windows, _recurrent, _resampling, _scatter  # noqa: F401 - they define ops
from ._einsum import einsum
from ._rare import cumprod, det

__all__ = ["cumprod", "det", "einsum"]
