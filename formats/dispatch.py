"""Choosing the reader or writer for a file. Each is imported only when it is needed."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from treadle.graph import Graph

from .files import Source, checked_file
from .loaded import Loaded, ModelFileError

_FOREIGN = (".json", ".onnx", ".params")


def _graph_of_prefix(source: Source) -> Path | None:
    """Return MXNet's PREFIX-symbol.json, whose ending may be in any case."""
    usual = Path(f"{os.fspath(source)}-symbol.json")
    if usual.is_file():
        return usual
    prefix = glob.escape(usual.name.removesuffix("-symbol.json"))
    others = usual.parent.glob(f"{prefix}-[sS][yY][mM][bB][oO][lL].[jJ][sS][oO][nN]")
    return max(filter(Path.is_file, others), default=None)


def read(source: Source, params: Source | Mapping[str, np.ndarray] | None = None) -> Loaded:
    """Read a model in the format that its suffix names. `params` is for MXNet's graphs only."""
    path = Path(source)
    path = checked_file(path if path.is_file() else _graph_of_prefix(source) or path)
    suffix = path.suffix.lower()
    if suffix == ".json":
        from .mxnet.reader import load_mxnet

        return load_mxnet(path, params)
    if suffix == ".params":
        raise ModelFileError(f"{path}: this holds only parameters; load the -symbol.json that goes with it")
    if params is not None:
        raise ValueError(f"{path} holds its own parameters; only an MXNet -symbol.json takes them separately")
    if suffix == ".onnx":
        from .onnx.reader import load_onnx

        return load_onnx(path)
    from .native.file import load_own

    return load_own(path)


def write(target: Source, graph: Graph, params: Mapping[str, np.ndarray]) -> None:
    """Write a model in Treadle's own format."""
    from .native.file import save_own

    path = Path(target)
    if path.suffix.lower() in _FOREIGN:
        raise ValueError(f"Treadle writes only its own format: expected a .safetensors file, got {path}")
    save_own(path, graph, params)
