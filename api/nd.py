"""Run ops one at a time. Each pushes a task and returns an NDArray at once."""

from treadle.executor.array.ndarray import NDArray as NDArray
from treadle.executor.array.ndarray import array as array
from treadle.executor.array.ndarray import asarray as asarray
from treadle.executor.array.ndarray import from_dlpack as from_dlpack
from treadle.executor.array.ndarray import full as full
from treadle.executor.array.ndarray import ones as ones
from treadle.executor.array.ndarray import zeros as zeros
from treadle.ops.functions import *  # noqa: F403
from treadle.ops.user import offer_user_ops as _offer_user_ops

_offer_user_ops(globals())
