"""`td.load`. It imports the layers that run a model only once the file's weights are on their way."""

import functools
from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, BinaryIO, Union

import numpy as np

from treadle import formats
from treadle.host.collector import age_objects, collector_paused
from treadle.host.imports import import_module

if TYPE_CHECKING:
    from onnx import ModelProto

    from ._model import Model

ModelSource = Union[str, PathLike[str], bytes, bytearray, memoryview, BinaryIO, "ModelProto"]


@functools.cache
def _import_the_rest() -> None:
    """Import what runs a model, which defines the last of the ops that a file may hold."""
    import_module("._model", __package__)
    age_objects()


def _copied(params: Mapping[str, Any]) -> dict[str, np.ndarray]:
    from treadle.executor import NDArray
    from treadle.executor.array.snapshots import snapshot_of

    values = snapshot_of({name: value for name, value in params.items() if isinstance(value, NDArray)})
    return {name: values[name] if name in values else np.array(x, order="C") for name, x in params.items()}


def load(path: ModelSource, params: str | PathLike[str] | Mapping[str, Any] | None = None) -> "Model":
    """Read a model: Treadle's own .safetensors, an .onnx file, or MXNet's PREFIX-symbol.json.

    In the place of a path, it takes the bytes of an ONNX model or of Treadle's own, a binary file object, or
    an `onnx.ModelProto`.

    For MXNet, `params` is a .params file or a mapping of arrays. By default it is the PREFIX-NNNN.params
    with the highest number beside the graph. A file that cannot be used raises `ModelFileError`.
    """
    if isinstance(params, Mapping):
        params = _copied(params)
    prefaulters = []

    def meanwhile(bytes_to_pack: int) -> None:
        _import_the_rest()
        from treadle.executor.shared import prefault_for_loading

        prefaulters.extend(prefault_for_loading(bytes_to_pack))

    with collector_paused():
        if isinstance(path, str | PathLike):
            graph, arrays = formats.read(path, params, meanwhile)
        elif params is not None:
            raise ValueError(
                "only an MXNet -symbol.json takes parameters separately, and it is loaded by its path"
            )
        else:
            _import_the_rest()
            graph, arrays = formats.read_data(path)
        from treadle.executor import NDArray

        from ._model import assemble

        params = {name: NDArray(np.require(data, None, ["C", "A", "W"])) for name, data in arrays.items()}
        model = assemble(graph, params)
        model._shared.tentative = prefaulters
        return model
