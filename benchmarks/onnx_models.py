"""ONNX models for the benchmarks: the onnx package's nine image classifiers, and all-MiniLM-L6-v2.

Run as a script, it checks the models that it is given (by default, all) against ONNX Runtime.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

LIGHT = (
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
)
TOLERANCE = 1e-4  # of the largest output


def _weight(rng: np.random.Generator, shape: tuple[int, ...], op: str, position: int) -> np.ndarray:
    """Draw values that keep activations near 1, given the operator and the input that they feed."""
    if op in ("Conv", "Gemm") and position == 1:
        weight = rng.standard_normal(shape, np.float32)
        rows = next(size for size in shape if size > 1)
        weight *= np.float32(math.sqrt((1.5 if op == "Conv" else 1) * rows / weight.size))
        return weight
    if op == "Mul" or (op == "BatchNormalization" and position in (1, 4)):
        low, high = (1.0, 1.5) if position == 4 else (0.8, 1.2)
        return rng.uniform(low, high, shape).astype(np.float32)
    return rng.normal(0, 0.05, shape).astype(np.float32)


def _consumer(name: str, readers: dict[str, onnx.NodeProto]) -> tuple[str, int]:
    while readers[name].op_type in ("Unsqueeze", "Reshape"):
        name = readers[name].output[0]
    return readers[name].op_type, list(readers[name].input).index(name)


def light_model(name: str, seed: int = 0) -> onnx.ModelProto:
    """Return one of `LIGHT` with random weights as initializers. It takes a batch of any size."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light" / f"light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(seed)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    data = [info for info in graph.input if info.name not in stored]
    # The package's files are small because most weights are a constant, spread over a stored shape.
    shapes = {name: array.shape for name, array in stored.items() if array.dtype == np.float32}
    shapes |= {n.output[0]: tuple(stored[n.input[0]]) for n in graph.node if n.op_type == "ConstantOfShape"}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    readers = {name: node for node in nodes for name in node.input}
    for node in nodes:
        if node.op_type == "Reshape" and node.input[0] not in shapes:
            stored[node.input[1]] = np.array([-1, *stored[node.input[1]][1:]])
    for info in (*data, *graph.output):
        info.type.tensor_type.shape.dim[0].dim_param = "batch"

    result = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, name, data, graph.output),
        opset_imports=model.opset_import,
        ir_version=4,
    )
    for value in readers:
        array = (
            _weight(rng, shapes[value], *_consumer(value, readers)) if value in shapes else stored.get(value)
        )
        if array is not None:
            result.graph.initializer.append(numpy_helper.from_array(array, value))
    return result


def light_inputs(model: onnx.ModelProto, batch: int = 1) -> dict[str, np.ndarray]:
    """Return random images for one of the light models."""
    (info,) = model.graph.input
    shape = [batch, *(dim.dim_value for dim in info.type.tensor_type.shape.dim[1:])]
    return {info.name: np.random.default_rng(1).standard_normal(shape, np.float32)}


def minilm_path() -> str:
    """Return the path of all-MiniLM-L6-v2, downloading it the first time."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_inputs(batch: int, length: int) -> dict[str, np.ndarray]:
    """Return random tokens. Every row but the first ends in some padding."""
    rng = np.random.default_rng(1)
    lengths = np.array([length, *rng.integers((length + 1) // 2, length + 1, batch - 1)])
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _compare(name: str, folder: str):
    import onnxruntime

    import treadle as td

    if name == "minilm":
        path = minilm_path()
        batches = [minilm_inputs(*shape) for shape in ((1, 1), (1, 16), (3, 37), (16, 128), (1, 512))]
    else:
        path, proto = f"{folder}/model.onnx", light_model(name)
        onnx.save(proto, path)
        batches = [light_inputs(proto, batch) for batch in (1, 3)]
    model, session = td.load(path), onnxruntime.InferenceSession(path)
    for inputs in batches:
        (expected,), (result,) = session.run(None, inputs), model.run(inputs)
        error = np.abs(result - expected).max() / np.abs(expected).max()
        if result.shape != expected.shape or not error <= TOLERANCE:
            raise SystemExit(f"{name} differs from ONNX Runtime by {error:.1e} of the largest output")
        yield name, next(iter(inputs.values())).shape, f"{np.abs(expected).max():.3g}", f"{error:.1e}"


def main() -> None:
    import tempfile

    from harness import table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"among {', '.join(LIGHT)} and minilm")
    names = parser.parse_args().models or [*LIGHT, "minilm"]
    with tempfile.TemporaryDirectory() as folder:
        rows = (row for name in names for row in _compare(name, folder))
        table(["model", "input", "largest output", "error over that"], rows)


if __name__ == "__main__":
    main()
