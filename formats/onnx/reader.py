"""Reading ONNX models. The `onnx` package parses the file, and is imported only when one is read."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ..files import checked_file
from ..loaded import Loaded, ModelFileError

if TYPE_CHECKING:
    from onnx import ModelProto

    from .values import Interface


def require_onnx() -> ModuleType:
    """Return the `onnx` package, or say how to get it."""
    try:
        import onnx
        import onnx.backend.base
    except ImportError as error:
        raise ImportError("ONNX models need the onnx package: pip install 'treadle[onnx]'") from error
    return onnx


def translate(model: "ModelProto", path: str | os.PathLike[str] | None = None) -> Loaded:
    """Turn a ModelProto into a graph and its parameters. External data is looked for beside `path`."""
    require_onnx()
    from .translator import translate_model

    return translate_model(model, None if path is None else Path(path), True)[0]


def translate_with_types(model: "ModelProto") -> tuple[Loaded, "Interface"]:
    """As `translate`, with ONNX's types of the inputs and outputs, which may be sequences and optionals."""
    require_onnx()
    from .translator import translate_model

    return translate_model(model, None, False)


def load_onnx(path: str | os.PathLike[str]) -> Loaded:
    """Read an .onnx file and its external data."""
    file = checked_file(path)
    return parse_onnx(file.read_bytes, file, file)


def parse_onnx(contents: Callable[[], bytes], subject: object, path: Path | None = None) -> Loaded:
    """Read the bytes of an ONNX model, which errors call `subject`."""
    onnx = require_onnx()
    from google.protobuf.message import DecodeError

    try:
        loaded = translate(onnx.load_model_from_string(contents()), path)
    except DecodeError:
        got = "a file that is truncated, damaged or of another format"
        raise ModelFileError(f"{subject}: expected an ONNX model, got {got}") from None
    except ModelFileError as error:
        raise ModelFileError(f"{subject}: {error}") from None
    # Only now that the parsed file is freed are the weights made writable: never three copies at once.
    for name, array in loaded.params.items():
        if not array.flags.writeable:
            loaded.params[name] = array.copy()
    return loaded
