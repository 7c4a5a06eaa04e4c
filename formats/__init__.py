"""Model files to a graph and its parameters, and back: Treadle's own, MXNet's and ONNX. Not public."""

from ._files import read, write
from ._loaded import Loaded, ModelFileError

__all__ = ["Loaded", "ModelFileError", "read", "write"]
