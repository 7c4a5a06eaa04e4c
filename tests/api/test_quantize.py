"""`td.quantize`, judged by the model that it was given."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx_cases import model_of, node
from support import assert_close_to_scale, assert_same, normal

import treadle as td
from treadle import sym

IDS = np.int64([[3, 49, 7], [0, 1, 2]])
PARAMS = {
    "embed.weight": normal(50, 64),
    "layers.1.up": normal(96, 64) / 8,
    "layers.10.down": normal(96, 64) / 9,
}
PARAMS |= {"bias": normal(96), "small": normal(4, 64)}


def language_model(dtype="float32"):
    table, up, down, bias, small = map(sym.Variable, PARAMS)
    x = table[sym.Variable("ids", ("batch", "length"), "int64")]
    x = x + sym.matmul(sym.relu(sym.linear(x, up, bias)), down, name="project")
    outputs = sym.Group([sym.matmul(x, table.T, name="lm_head"), sym.linear(x, small)])
    return td.Model(outputs, {name: value.astype(dtype) for name, value in PARAMS.items()})


@pytest.mark.parametrize(
    ("format", "bytes_each", "tolerance"),
    [("int8", 1.07, 0.01), ("int4", 0.7, 0.1), ("bfloat16", 2, 0.005), ("float16", 2, 0.001)],
)
def test_a_quantized_model_is_smaller_close_and_the_same_when_saved(format, bytes_each, tolerance, tmp_path):
    model, layers = language_model(), []
    small = td.quantize(model, format, report=layers.append)
    assert [layer.name for layer in layers] == [*PARAMS][:3]
    assert sum(x.packed_bytes for x in layers) < 1.1 * bytes_each * sum(x.original_bytes / 4 for x in layers)
    assert sum(x.nbytes for x in small.params.values()) == sum(x.packed_bytes for x in layers) + 4 * (
        96 + 256
    )
    assert (small.input_names, small.output_names) == (model.input_names, model.output_names)
    assert small.input_types == model.input_types
    small.save(tmp_path / "small.safetensors")
    results = small.run(IDS)
    for result, expected in zip(results, model.run(IDS), strict=True):
        assert_close_to_scale(result, expected, tolerance)
    for other in (td.load(tmp_path / "small.safetensors"), pickle.loads(pickle.dumps(small))):
        assert_same(other.run(IDS)[0], results[0])


def test_no_weight_is_ever_widened():
    x = sym.Variable("x")
    hidden = sym.linear(x, w := sym.Variable("w")) * 0.5 + 1
    model = td.Model(w[sym.flatnonzero(hidden > 30)], w=normal(512, 512))  # which is cut between the uses
    small = td.quantize(model, "int8")
    small.run(normal(1, 512))  # which loads the kernels
    tracemalloc.start()
    try:
        again = td.Model(small.symbol, small.params)
        again.run(normal(1, 512))
        assert tracemalloc.get_traced_memory()[1] < 512 * 512 * 2
    finally:
        tracemalloc.stop()


def test_the_reported_error_is_that_of_the_weights():
    weights, layers = normal(40, 100), []
    model = td.Model(sym.linear(sym.Variable("x"), sym.Variable("w")), w=weights)
    identity = np.eye(100, dtype="f4")
    (seen,) = td.quantize(model, "int4", block=16, activations="float32", report=layers.append).run(identity)
    assert layers[0].error == pytest.approx(np.linalg.norm(seen.T - weights) / np.linalg.norm(weights), 1e-4)
    assert str(layers[0]).startswith("w (40, 100): int4, 16,000 -> ")
    assert_same(
        td.quantize(model, "bfloat16").run(identity)[0].T, weights.astype(ml_dtypes.bfloat16).astype("f4")
    )
    td.quantize(model, "int4", block=None, report=layers.append)
    assert layers[1].error > layers[0].error


@pytest.mark.parametrize(
    ("keep", "packed"),
    [
        (["lm_head"], [1, 2]),
        ("layers.1", [0, 2]),
        (["layers"], [0]),
        (["project", "embed"], [1]),
        (["bias"], [0, 1, 2]),
    ],
)
def test_keep_takes_whole_words_of_parameters_and_nodes(keep, packed):
    layers = []
    td.quantize(language_model(), "int4", keep=keep, report=layers.append)
    assert [layer.name for layer in layers] == [[*PARAMS][index] for index in packed]
    assert all((layer.format == "int8") == ("embed" in layer.name) for layer in layers)


def test_the_models_do_not_share_parameters():
    model = language_model()
    small = td.quantize(model, "int8")
    before = small.run(IDS)[0]
    model.params["bias"][...] = 9
    assert_same(small.run(IDS)[0], before)


def test_float16_models_keep_their_dtype_and_other_readers_see_the_rounded_weights():
    model = language_model("float16")
    result = td.quantize(model, "int8").run(IDS)[0]
    assert result.dtype == np.float16
    assert_close_to_scale(result, language_model().run(IDS)[0], 0.02)
    assert_close_to_scale(model.run(IDS)[0], language_model().run(IDS)[0], 0.003)
    x, w = sym.Variable("x"), sym.Variable("w")
    small = td.quantize(
        td.Model(sym.Group([x @ w, sym.linear(x, w), w]), w=normal(40, 40)), "int4", activations="float32"
    )
    first, second, weights = small.run(np.eye(40, dtype="f4"))
    assert "w" not in small.params
    assert_same(first, weights)
    assert_same(second, weights.T)


def test_convolutions_and_the_names_of_a_file():
    stored = {"filter": normal(16, 4, 3, 3), "dense": normal(8, 64)}
    nodes = [
        node("Conv", ["x", "filter"], ["image"]), node("Flatten", ["image"], ["flat"]),
        node("Transpose", ["dense"], ["turned"]), node("MatMul", ["flat", "turned"], ["y"]),
    ]  # fmt: skip
    model = td.load(model_of(nodes, {"x": (x := normal(2, 4, 4, 4))}, stored=stored))
    small = td.quantize(model, "int8")
    assert not set(stored) & set(small.params)
    for name in ("y", "image", "turned"):
        assert_close_to_scale(small.run(x, outputs=name)[0], model.run(x, outputs=name)[0], 0.03)
    assert small.output_types == model.output_types


def test_what_cannot_be_quantized_is_refused_by_name():
    model = language_model()
    for options, message in [
        ({"block": 24}, "power of two"),
        ({"keep": ["layer"]}, "'layer'"),
        ({"activations": "int4"}, "activations"),
    ]:
        with pytest.raises(ValueError, match=message):
            td.quantize(model, "int8", **options)
    with pytest.raises(ValueError, match=r"int4.*'int3'"):
        td.quantize(model, "int3")
    with pytest.raises(TypeError, match="expected a Model"):
        td.quantize("model.onnx", "int8")
    model.params["layers.1.up"][3, 3] = 1e6
    with pytest.raises(ValueError, match=r"'layers\.1\.up' has weights beyond the range of float16"):
        td.quantize(model, "float16")
    model.params["layers.1.up"][3, 3] = np.nan
    with pytest.raises(ValueError, match=r"'layers\.1\.up' has NaN"):
        td.quantize(model, "int4")
