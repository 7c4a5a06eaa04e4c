"""Full-size models against ONNX Runtime: architectures with seeded weights, and four that are downloaded."""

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


def from_hub(repository, name):
    return downloaded(lambda: pytest.importorskip("huggingface_hub").hf_hub_download(repository, name))


def test_the_piper_voice():
    path = from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    model, reference, rng = td.load(path), session(path), np.random.default_rng(0)
    for length in (50, 61):
        inputs = {"input": rng.integers(3, 60, (1, length)), "input_lengths": np.array([length])}
        inputs["scales"] = np.float32([0, 1, 0])  # no noise
        (expected,), (result,) = reference.run(None, inputs), model.run(inputs)
        np.testing.assert_allclose(result, expected, 0, 2e-3, strict=True)
    lowerings = model.statistics().lowerings
    waves = [model.run(inputs | {"scales": np.float32([0.667, 1, 0.8])})[0] for _ in range(4)]
    assert len({wave.size for wave in waves}) > 1  # the durations follow from the noise
    assert model.statistics().lowerings <= lowerings + 2


def test_kokoro_stage_by_stage():
    """Its waveform follows the phase of bins that are all rounding, so both start from one spectrum."""
    proto = onnx.load(from_hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    (stft,) = [each for each in proto.graph.node if each.op_type == "STFT"]
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(name := stft.output[0]))
    rng = np.random.default_rng(0)
    inputs = {"input_ids": np.pad(rng.integers(16, 80, (1, 8)), [(0, 0), (1, 1)]), "speed": np.float32([1])}
    inputs["style"] = rng.normal(0, 0.1, (1, 256)).astype(np.float32)
    wave, spectrum = session(proto.SerializeToString()).run(None, inputs)
    ours, our_spectrum = td.load(proto).run(inputs)
    assert ours.shape == wave.shape and np.isfinite(ours).all()
    np.testing.assert_allclose(our_spectrum, spectrum, 0, 0.03 * abs(spectrum).max(), strict=True)
    proto.graph.node.remove(stft)
    proto.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    np.testing.assert_allclose(
        td.load(proto).run(inputs | {name: spectrum})[0], wave, 0, 1e-3 * abs(wave).max()
    )
