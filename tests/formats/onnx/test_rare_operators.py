"""Dropout in training mode, features of text and sound, and attributes that are refused at load."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx_cases import assert_same, model_of, node
from support import normal

import treadle as td
from treadle.formats import ModelFileError


def model_for(op, *arrays, **attrs):
    inputs = {f"x{i}": np.asarray(x) for i, x in enumerate(arrays)}
    model = model_of([node(op, list(inputs), ["y"], **attrs)], inputs, symbolic=True)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model, inputs


def assert_as_onnx_runtime(op, *arrays, **attrs):
    model, inputs = model_for(op, *arrays, **attrs)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert_same(td.load(model).run(inputs), expected)


def test_dropout_draws_afresh_for_each_node_and_run():
    nodes = [node("Dropout", ["x", "p", "mode"], names) for names in (["y", "mask"], ["z"])]
    inputs = {"x": normal(4000), "mode": np.array(True)}
    model = td.load(model_of(nodes, inputs, ["y", "mask", "z"], {"p": np.float32(0.25)}, symbolic=True))
    td.random.seed(1)
    y, mask, z = model.run(inputs)
    assert_same([y], [inputs["x"] * mask / 0.75])
    assert 0.7 < mask.mean() < 0.8
    assert (y != z).any()
    assert (model.run(inputs)[1] != mask).any()
    td.random.seed(1)
    assert (model.run(inputs)[1] == mask).all()
    assert_same(model.run(inputs | {"mode": np.array(False)})[:2], [inputs["x"], np.ones(4000, bool)])


def test_a_fixed_ratio_out_of_range_is_refused_at_load():
    stored = {"p": np.float32(1), "mode": True}
    nodes = [node("Dropout", ["x", "p", "mode"], ["y"])]
    with pytest.raises(ModelFileError, match="below 1"):
        td.load(model_of(nodes, {"x": normal(2)}, stored=stored, symbolic=True))


@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("mapping", ["half_pixel", "output_half_pixel"])
def test_roi_align_takes_the_largest_term(samples, mapping):
    corners = np.float32([[0.3, 1.1, 9.2, 7.7], [-6, -5, 4.2, 30], [3, 3, 3.4, 3.2], [11, 9, 14, 12]])
    attrs = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": samples}
    arrays = normal(2, 3, 6, 7) - 1, corners, [0, 1, 1, 0]
    assert_as_onnx_runtime("RoiAlign", *arrays, mode="max", coordinate_transformation_mode=mapping, **attrs)


@pytest.mark.parametrize("settings", [(80, 400, 16000, 0, 8000), (40, 512, 22050, 125, 7600)])
def test_mel_filters(settings):
    assert_as_onnx_runtime("MelWeightMatrix", *settings[:3], *np.float32(settings[3:]))


NGRAMS = {"pool_int64s": [1, 3, 0, 1, 2, 2, 1, 0, 2], "ngram_counts": [0, 2, 6], "max_skip_count": 2}
NGRAMS |= {"ngram_indexes": [4, 0, 2, 1, 3], "min_gram_length": 1, "max_gram_length": 3, "mode": "TF"}


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shape", "shortest"), [((30,), 1), ((3, 20), 2), ((2, 1), 1)])
def test_ngrams(mode, shape, shortest):
    attrs = NGRAMS | {"mode": mode, "min_gram_length": shortest, "weights": [0.5, 2.0, 3.0, 4.0, 5.0]}
    assert_as_onnx_runtime("TfIdfVectorizer", np.random.default_rng(0).integers(0, 4, shape), **attrs)


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5)])
def test_features_are_selected(shape):
    assert_as_onnx_runtime("ArrayFeatureExtractor", normal(*shape), [[4, 0], [1, 1]], domain="ai.onnx.ml")


@pytest.mark.parametrize(
    ("op", "arrays", "attrs", "cause"),
    [
        ("TfIdfVectorizer", [[1]], NGRAMS | {"ngram_counts": [0, 1, 6]}, "whole n-grams"),
        ("TfIdfVectorizer", [[1]], NGRAMS | {"ngram_indexes": [0]}, "each of the pool's 5"),
        ("TfIdfVectorizer", [[1]], NGRAMS | {"max_gram_length": 4}, "lengths in order"),
        ("TfIdfVectorizer", [[1]], NGRAMS | {"mode": "IDF", "weights": [1.0]}, "a weight for each"),
        ("Upsample", [normal(2), normal(1)], {"mode": "area"}, "got 'area'"),
        ("Einsum", [normal(2)], {"equation": "i,i"}, "subscripts for 1 tensors"),
        ("Conv", [normal(1, 1, 2)] * 2, {"strides": [0]}, "strides to be at least 1"),
        ("DepthToSpace", [normal(1, 4, 1, 1)], {"blocksize": 0}, "blocksize to be at least 1"),
    ],
)
def test_bad_attributes_are_refused_at_load_though_shapes_are_open(op, arrays, attrs, cause):
    with pytest.raises(ModelFileError, match=cause):
        td.load(model_for(op, *arrays, **attrs)[0])
