"""Whole transformers models through `td.from_torch`, with changing shapes."""

import numpy as np
import pytest
from lowering_helpers import steps_made

import treadle as td

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch_models  # noqa: E402
from torch.export import Dim  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def assert_like_eager(module, dynamic_shapes, batches):
    """The first batch is the example. All share one lowering, in which no step is left to NumPy."""
    model = td.from_torch(module, batches[0], dynamic_shapes)
    with steps_made() as steps:
        found = [model.run([x.numpy() for x in inputs]) for inputs in batches]
    for inputs, results in zip(batches, found, strict=True):
        with torch.no_grad():
            expected = module(*inputs)
        assert model.output_names == list(expected)
        for ours, theirs in zip(results, expected.values(), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5)
    assert model.statistics().lowerings == 1
    assert steps and [step.op for step in steps if step.kernel is None] == []


def test_an_encoder():
    module, sizes = torch_models.encoder(), {0: Dim("batch"), 1: Dim("length", max=512)}
    shapes = (2, 9), (3, 20), (5, 13)
    assert_like_eager(
        module, (sizes, sizes), [(torch.randint(50, s), (torch.rand(s) > 0.2).long()) for s in shapes]
    )


def test_a_vision_transformer():
    module = torch_models.vision_transformer()
    assert_like_eager(module, ({0: Dim.AUTO},), [(torch.randn(n, 3, 32, 32),) for n in (2, 3, 5)])


def test_a_convolutional_network():
    module, shapes = torch_models.convolutional_network(), [(2, 3, 64, 64), (3, 3, 70, 50), (4, 3, 81, 97)]
    assert_like_eager(module, (dict.fromkeys((0, 2, 3), Dim.AUTO),), [(torch.randn(s),) for s in shapes])


def test_a_decoder_streams_from_a_file_and_quantised(tmp_path):
    module = torch_models.Cached(torch_models.decoder())
    td.from_torch(module, *module.examples()).save(tmp_path / "decoder.safetensors")
    model, ids = td.load(tmp_path / "decoder.safetensors"), torch.randint(128, (1, 14))
    assert sum(x.size for x in model.params.values()) == sum(x.numel() for x in module.parameters())
    with torch.no_grad():
        expected = module.model(ids).logits.numpy()

    def streamed(model):
        stream = model.stream()
        return np.hstack([stream.run(ids=part.numpy())[0] for part in ids.split([6, *[1] * 8], 1)])

    np.testing.assert_allclose(streamed(model), expected, atol=1e-4)
    assert model.statistics().lowerings <= 2
    packed = td.quantize(model, "int8")
    assert sum(x.nbytes for x in packed.params.values()) < sum(x.nbytes for x in model.params.values()) / 2
    assert np.linalg.norm(streamed(packed) - expected) < 0.1 * np.linalg.norm(expected)
