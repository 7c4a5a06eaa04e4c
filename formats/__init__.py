"""Model files to a graph and its parameters, and back: Treadle's own, MXNet's and ONNX. Not public."""

from .bad_downloads import START, message, placeholder
from .dispatch import read, write
from .files import listing_reads
from .loaded import Loaded, ModelFileError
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
