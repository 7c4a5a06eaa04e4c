"""`numpy.fft` on NDArrays."""

import numpy as _numpy

from ._mirror import mirror as _mirror

__getattr__, __dir__, __all__ = _mirror(globals(), _numpy.fft)
