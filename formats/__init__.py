"""Model files to a graph and its parameters, and back: Treadle's own, MXNet's and ONNX. Not public."""

from .files import listing_reads, read, write
from .loaded import Loaded, ModelFileError
from .placeholders import START, message, placeholder
from .writing import check_folder, replacing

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
