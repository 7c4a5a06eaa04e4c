"""Model files to a graph and its parameters, and back: Treadle's own, MXNet's and ONNX. Not public."""

from ._files import read, write
from ._loaded import Loaded, ModelFileError
from ._own_graph import decode, encode

__all__ = ["Loaded", "ModelFileError", "decode", "encode", "read", "write"]
