"""Model files to a graph and its parameters, and back: Treadle's own, MXNet's and ONNX. Not public."""

from ._files import listing_reads, read, write
from ._loaded import Loaded, ModelFileError
from ._stand_ins import START, message, placeholder
from ._writing import check_folder, replacing

__all__ = [
    "START",
    "Loaded",
    "ModelFileError",
    "check_folder",
    "listing_reads",
    "message",
    "placeholder",
    "read",
    "replacing",
    "write",
]
