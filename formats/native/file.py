"""Treadle's own file: safetensors, with the graph as JSON in its metadata."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from treadle.graph import Graph, about, declared_types, merge_shapes

from ..checked_json import brief, listing, parse
from ..loaded import Loaded, ModelFileError
from ..refusals import reading
from ..writing import replacing
from .graph_json import decode, encode

_KEY = "treadle"
_DTYPES = ("BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "F32", "F64")
_DAMAGED = "it is cut short, too long, damaged or not safetensors"
_LONGEST_HEADER = 100_000_000  # bytes: safetensors reads no longer one


def save_file(tensors: Mapping[str, np.ndarray], path: Path, metadata: Mapping[str, str]) -> None:
    """Write C-ordered arrays as safetensors: the header's length, the header as JSON, and their bytes.

    The library's function of this name makes a temporary file of its own, which outlives a killed process.
    """
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))  # which aligns them all
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for key, array in ordered:
        start, end = end, end + array.nbytes
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(f"expected a graph of at most {_LONGEST_HEADER:,} bytes as JSON, got {len(text):,}")
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in ordered:
            little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
            file.write(little_endian.reshape(-1).view(np.uint8).data)


def save_own(path: Path, graph: Graph, params: Mapping[str, np.ndarray]) -> None:
    """Write a model. Whatever happens, `path` holds either what it held before or the whole new file."""
    if "__metadata__" in params:
        raise ValueError("safetensors reserves the name '__metadata__', so no parameter may have it")
    document, constants = encode(graph, params)
    tensors = {key: np.asarray(array, order="C") for key, array in {**params, **constants}.items()}
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is there already, and is not a regular file")
    with replacing(path) as draft:
        save_file(tensors, draft, {_KEY: json.dumps(document, separators=(",", ":"), allow_nan=False)})


def _tensor(dtypes: Mapping[str, str], read: Callable[[str], np.ndarray], key: str) -> np.ndarray:
    if key not in dtypes:
        raise ValueError(f"tensor {brief(key)} is missing")
    if (dtype := dtypes[key]) not in _DTYPES:
        raise ValueError(f"tensor {brief(key)} has dtype {dtype}, which is not supported")
    array = read(key)
    return np.asarray(array.view(np.uint8) != 0) if dtype == "BOOL" else array  # kernels count on 0 or 1


def _read(
    metadata: Mapping[str, str] | None, dtypes: Mapping[str, str], read: Callable[[str], np.ndarray]
) -> Loaded:
    if (text := (metadata or {}).get(_KEY)) is None:
        raise ValueError("it holds tensors but no graph, so Treadle did not write it; td.Model joins the two")
    tensor = functools.partial(_tensor, dtypes, read)
    graph, names = decode(parse(text), tensor)
    if missing := [name for name in names if name not in dtypes]:
        raise ValueError(f"missing parameters: {listing(missing)}")
    params = {name: tensor(name) for name in names}
    for name, array in params.items():
        dtype, shape = declared_types(graph)[name]
        with about(f"parameter {brief(name)}"):
            merge_shapes(shape, array.shape)
            if dtype is not None and dtype != array.dtype:
                raise ValueError(f"expected {dtype}, got {array.dtype}")
    return Loaded(graph, params)


def load_own(path: Path) -> Loaded:
    """Read a model. Only registered ops are applied, and nothing is unpickled or evaluated."""
    try:
        # Mapping the file instead would double the peak memory, and crash if it were cut short meanwhile.
        with reading(path), safe_open(path, framework="np", backend="pread") as file:
            dtypes = {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
            return _read(file.metadata(), dtypes, file.get_tensor)
    except SafetensorError as error:
        cause = _DAMAGED
        if path.suffix.lower() != ".safetensors":
            cause = "expected .safetensors, .onnx or -symbol.json"
        raise ModelFileError(f"{path}: {cause} ({error})") from None


def parse_own(data: bytes, subject: str) -> Loaded:
    """Read a model from the bytes of its file, which errors call `subject`."""
    try:
        tensors = dict(deserialize(data))  # which checks the header too
    except SafetensorError as error:
        raise ModelFileError(f"{subject}: {_DAMAGED} ({error})") from None

    def read(key: str) -> np.ndarray:
        code = tensors[key]["dtype"]
        dtype = "?" if code == "BOOL" else f"<{code[0].lower()}{int(code[1:]) // 8}"
        return np.frombuffer(tensors[key]["data"], dtype).reshape(tensors[key]["shape"])

    with reading(subject):
        header = parse(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return _read(header.get("__metadata__"), {key: each["dtype"] for key, each in tensors.items()}, read)
