"""Treadle's own file: safetensors, with the graph as JSON in its metadata."""

import functools
import json
import os
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from treadle.graph import Graph, about, merge_shapes

from ._json import FAULTS, brief, listing, parse
from ._loaded import Loaded, ModelFileError
from ._own_graph import decode, encode

_KEY = "treadle"
_DTYPES = ("BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "F32", "F64")


def save_own(path: Path, graph: Graph, params: Mapping[str, np.ndarray]) -> None:
    """Write a model. Whatever happens, `path` holds either what it held before or the whole new file."""
    if "__metadata__" in params:
        raise ValueError("safetensors reserves the name '__metadata__', so no parameter may have it")
    document, constants = encode(graph, params)
    tensors = {key: np.asarray(array, order="C") for key, array in {**params, **constants}.items()}
    target = path.resolve()  # a link stays a link
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is there already, and is not a regular file")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".treadle-") as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode  # safetensors would make it private
        try:
            save_file(tensors, draft, {_KEY: json.dumps(document, separators=(",", ":"), allow_nan=False)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)


def _tensor(file: Any, keys: Collection[str], key: str) -> np.ndarray:
    if key not in keys:
        raise ValueError(f"tensor {brief(key)} is missing")
    if (dtype := file.get_slice(key).get_dtype()) not in _DTYPES:
        raise ValueError(f"tensor {brief(key)} has dtype {dtype}, which is not supported")
    array = file.get_tensor(key)
    return np.asarray(array.view(np.uint8) != 0) if dtype == "BOOL" else array  # kernels count on 0 or 1


def _read(file: Any) -> Loaded:
    text, keys = (file.metadata() or {}).get(_KEY), set(file.keys())
    if text is None:
        raise ValueError("it holds tensors but no graph, so Treadle did not write it; td.Model joins the two")
    tensor = functools.partial(_tensor, file, keys)
    graph, names = decode(parse(text), tensor)
    if missing := [name for name in names if name not in keys]:
        raise ValueError(f"missing parameters: {listing(missing)}")
    params = {name: tensor(name) for name in names}
    for name, array in params.items():
        dtype, shape = graph._declared[name]
        with about(f"parameter {brief(name)}"):
            merge_shapes(shape, array.shape)
            if dtype is not None and dtype != array.dtype:
                raise ValueError(f"expected {dtype}, got {array.dtype}")
    return Loaded(graph, params)


def load_own(path: Path) -> Loaded:
    """Read a model. Only registered ops are applied, and nothing is unpickled or evaluated."""
    try:
        # Mapping the file instead would double the peak memory, and crash if it were cut short meanwhile.
        with safe_open(path, framework="np", backend="pread") as file:
            return _read(file)
    except SafetensorError as error:
        named = path.suffix.lower() == ".safetensors"
        cause = (
            "it is cut short, damaged or not safetensors"
            if named
            else "expected .safetensors, .onnx or -symbol.json"
        )
        raise ModelFileError(f"{path}: {cause} ({error})") from None
    except FAULTS as error:
        raise ModelFileError(f"{path}: {error}") from None
