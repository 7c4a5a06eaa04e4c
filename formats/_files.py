"""Choosing the reader for a file. Each is imported only when it is needed."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from treadle.graph import Graph

from ._loaded import Loaded, ModelFileError

Source = str | os.PathLike[str]

_FOREIGN = (".json", ".onnx", ".params")
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive; unpack it, or if it is PyTorch's or Keras's, export the model to ONNX",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    b"\x89HDF\r\n": "an HDF5 file; export the model to ONNX",
    b"\x93NUMPY": "a NumPy array, not a model",
}


def checked_file(source: Source) -> Path:
    """Return the path of a file that could hold a model: not empty, and not a stand-in for the real one."""
    path = Path(source)
    if path.exists() and not path.is_file() and not path.is_dir():
        raise ModelFileError(f"{path}: expected a regular file, got a pipe or a device")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ModelFileError(f"{path}: the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"{path}: this is a Git LFS pointer; fetch the real file with `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ModelFileError(f"{path}: this is a web page, probably saved in place of a download")
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic) and start[8:9] != b"{":  # safetensors starts with any length
            raise ModelFileError(f"{path}: this is {kind}")
    return path


def read(source: Source, params: Source | Mapping[str, np.ndarray] | None = None) -> Loaded:
    """Read a model in the format that its suffix names. `params` is for MXNet's graphs only."""
    path, by_prefix = Path(source), Path(f"{os.fspath(source)}-symbol.json")
    path = checked_file(by_prefix if not path.is_file() and by_prefix.is_file() else path)
    suffix = path.suffix.lower()
    if suffix == ".json":
        from ._mxnet import load_mxnet

        return load_mxnet(path, params)
    if suffix == ".params":
        raise ModelFileError(f"{path}: this holds only parameters; load the -symbol.json that goes with it")
    if params is not None:
        raise ValueError(f"{path} holds its own parameters; only an MXNet -symbol.json takes them separately")
    if suffix == ".onnx":
        from ._onnx import load_onnx

        return load_onnx(path)
    from ._own import load_own

    return load_own(path)


def write(target: Source, graph: Graph, params: Mapping[str, np.ndarray]) -> None:
    """Write a model in Treadle's own format."""
    from ._own import save_own

    path = Path(target)
    if path.suffix.lower() in _FOREIGN:
        raise ValueError(f"Treadle writes only its own format: expected a .safetensors file, got {path}")
    save_own(path, graph, params)
