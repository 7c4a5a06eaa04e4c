"""Model files to a graph and its parameters, and back: Treadle's own, MXNet's and ONNX. Not public."""

from .bad_downloads import START, message, placeholder
from .dispatch import read, read_data, write
from .file_names import FileNames, file_names, give_names
from .files import listing_reads
from .loaded import Loaded, ModelFileError
from .writing import check_folder, replacing

__all__ = [
    "START",
    "FileNames",
    "Loaded",
    "ModelFileError",
    "check_folder",
    "file_names",
    "give_names",
    "listing_reads",
    "message",
    "placeholder",
    "read",
    "read_data",
    "replacing",
    "write",
]
