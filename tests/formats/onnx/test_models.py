"""Full-size models against ONNX Runtime: architectures with seeded weights, and two that are downloaded."""

import os
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_cases import model_of, node

import treadle as td

ROOT = Path(__file__).parents[3]
MODELS = runpy.run_path(str(ROOT / "benchmarks" / "onnx_models.py"))


def downloaded(download):
    try:
        return download()
    except OSError as error:  # the hub's errors are all of this kind
        if os.environ.get("TREADLE_TEST_REQUIRE_DOWNLOADS"):
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


# Between them: residual and dense blocks, branches, grouped and depthwise convolution, and LRN.
@pytest.mark.parametrize("name", ["resnet50", "densenet121", "inception_v1", "shufflenet", "squeezenet"])
def test_a_classifier_with_seeded_weights(name, tmp_path):
    path, proto = tmp_path / "model.onnx", MODELS["light_model"](name)
    onnx.save(proto, path)
    model, reference = td.load(path), session(path)
    for batch in (1, 2):
        inputs = MODELS["light_inputs"](proto, batch)
        (expected,), (result,) = reference.run(None, inputs), model.run(inputs)
        # Probabilities are right to a share of themselves, and logits to a share of their spread.
        floor = 1e-30 if expected.min() >= 0 else 1e-4 * expected.std()
        np.testing.assert_allclose(result, expected, 5e-4, floor, strict=True)
    assert not np.allclose(expected[0], expected[1], 5e-4, floor)  # so the comparison sees the image


def resnet18_in_onnx(weights, image):
    nodes = []

    def add(op, *inputs, **attrs):
        nodes.append(node(op, inputs, [f"v{len(nodes)}"], **attrs))
        return nodes[-1].output[0]

    def conv_norm(x, conv, norm, stride=1):
        pads = [weights[f"{conv}.weight"].shape[-1] // 2] * 4
        y = add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=pads)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", y, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", conv_norm("image", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = add("Relu", conv_norm(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = add("Relu", add("Add", x, conv_norm(y, f"{block}.conv2", f"{block}.bn2")))
    logits = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    return model_of(nodes, {"image": image}, [logits], weights)


def test_the_pretrained_resnet18_as_the_example_builds_it_and_from_onnx(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "classify_image.py"))
    weights, image = downloaded(example["load_weights"]), example["load_photo"](None)
    path = tmp_path / "model.onnx"
    onnx.save(resnet18_in_onnx(weights, image), path)
    (expected,) = session(path).run(None, {"image": image})
    assert 281 <= expected.argmax() <= 285  # ImageNet's domestic cats
    for model in (td.Model(example["resnet18"](), weights), td.load(path)):
        np.testing.assert_allclose(model.run(image=image)[0], expected, 0, 2e-4, strict=True)


def test_the_pretrained_minilm():
    path = downloaded(MODELS["minilm_path"])
    model, reference = td.load(path), session(path)
    for shape in ((1, 1), (3, 37), (1, 256)):
        inputs = MODELS["minilm_inputs"](*shape)
        (expected,), (result,) = reference.run(None, inputs), model.run(inputs)
        np.testing.assert_allclose(result, expected, 1e-4, 2e-5, strict=True)
