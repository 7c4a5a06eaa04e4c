"""Choosing the reader for a file. Each is imported only when it is needed."""

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from treadle.graph import Graph

from . import placeholders as stand_ins
from .loaded import Loaded, ModelFileError

Source = str | os.PathLike[str]

_FOREIGN = (".json", ".onnx", ".params")
_reads: ContextVar[list[Path]] = ContextVar("reads")


@contextlib.contextmanager
def listing_reads() -> Iterator[list[Path]]:
    """Collect the files that models are read from inside the block, parameters and external data too."""
    token = _reads.set([])
    try:
        yield _reads.get()
    finally:
        _reads.reset(token)


def start_of(path: Path) -> bytes:
    """Return the first bytes of a file that a model is about to be read from."""
    _reads.get([]).append(path)
    with path.open("rb") as file:
        return file.read(stand_ins.START)


def checked_file(source: Source) -> Path:
    """Return the path of a file that could hold a model: not empty, and not a stand-in for the real one."""
    path = Path(source)
    if path.exists() and not path.is_file() and not path.is_dir():
        raise ModelFileError(f"{path}: expected a regular file, got a pipe or a device")
    start = start_of(path)
    if not start:
        raise ModelFileError(f"{path}: the file is empty")
    if start[8:9] == b"{" and b"\0" in start[:8]:  # safetensors starts with any length
        return path
    is_json = stand_ins.as_text(start).startswith(("{", "["))  # its reader says more
    if (
        kind := stand_ins.placeholder(start)
        or stand_ins.archive(start)
        or (not is_json and stand_ins.message(start))
    ):
        raise ModelFileError(f"{path}: this is {kind}")
    return path


def _graph_of_prefix(source: Source) -> Path | None:
    """Return MXNet's PREFIX-symbol.json, whose ending may be in any case."""
    usual = Path(f"{os.fspath(source)}-symbol.json")
    if usual.is_file():
        return usual
    pattern = (
        glob.escape(usual.name.removesuffix("-symbol.json")) + "-[sS][yY][mM][bB][oO][lL].[jJ][sS][oO][nN]"
    )
    return max(filter(Path.is_file, usual.parent.glob(pattern)), default=None)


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
