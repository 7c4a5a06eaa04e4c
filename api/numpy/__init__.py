"""NumPy's namespace on NDArrays: `import treadle.numpy as np`."""

import numpy as _numpy

from . import fft as fft
from . import linalg as linalg
from . import random as random
from ._arrays import OWN as _OWN
from ._mirror import mirror as _mirror
from ._mirror import mirror_module as _mirror_module

globals().update(_OWN)
emath = _mirror_module("emath", _numpy.emath)
lib = _mirror_module("lib", _numpy.lib)
vars(lib)["stride_tricks"] = _mirror_module("lib.stride_tricks", _numpy.lib.stride_tricks)
__getattr__, __dir__, __all__ = _mirror(globals(), _numpy)
