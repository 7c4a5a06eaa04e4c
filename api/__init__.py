"""Treadle: an asynchronous dependency engine and graph executor.

Everything but the engine loads on first use, so a program that only pushes tasks imports no NumPy.
"""

import typing as _typing

from treadle.host import fork as _fork
from treadle.host.collector import age_objects as _age_objects
from treadle.host.collector import collector_paused as _collector_paused
from treadle.host.imports import import_module as _import

with _collector_paused():
    from treadle import engine
    from treadle.engine import profile

    _age_objects()

if _typing.TYPE_CHECKING:
    from treadle import aio, cuda, dask, nd, onnx_backend, ops, optim, random, subgraph, sym
    from treadle import numpy as numpy
    from treadle._loading import load
    from treadle._model import Model
    from treadle._quantize import quantize
    from treadle._stream import Stream
    from treadle._symbol import Symbol
    from treadle._torch.exporting import from_torch
    from treadle._torch.fallbacks import torch_fallbacks
    from treadle.executor import Executor
    from treadle.executor.array.ndarray import NDArray, array, asarray, from_dlpack
    from treadle.formats import ModelFileError

# After the engine's hook, so that a fork waits for a compiler before it takes the engine's lock, which a
# finalizer on the compiler's thread may need.
_fork.install()

__version__ = "0.2.0"
__all__ = [
    "Executor",
    "Model",
    "ModelFileError",
    "NDArray",
    "Stream",
    "Symbol",
    "aio",
    "array",
    "asarray",
    "cuda",
    "dask",
    "engine",
    "from_dlpack",
    "from_torch",
    "load",
    "nd",
    "onnx_backend",
    "ops",
    "optim",
    "profile",
    "quantize",
    "random",
    "subgraph",
    "sym",
    "torch_fallbacks",
]

_MODULE_OF = {
    "Model": "_model",
    "ModelFileError": "formats",
    "Stream": "_stream",
    "Symbol": "_symbol",
    "from_torch": "_torch.exporting",
    "load": "_loading",
    "quantize": "_quantize",
    "torch_fallbacks": "_torch.fallbacks",
    "Executor": "executor",
    **dict.fromkeys(["NDArray", "array", "asarray", "from_dlpack"], "executor.array.ndarray"),
}


if not _typing.TYPE_CHECKING:  # a checker would let any misspelt name through

    def __getattr__(name: str) -> object:
        if name not in __all__ and name != "numpy":  # which `import *` must not put in the place of NumPy
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        with _collector_paused():
            module = _import(f"treadle.{_MODULE_OF.get(name, name)}")
            _age_objects()
        globals()[name] = value = getattr(module, name) if name in _MODULE_OF else module
        return value


def __dir__() -> list[str]:
    return __all__
