"""Operators whose shapes depend on values, and those of detectors, through the executor."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_cases import assert_same, graph_of, model_of, node
from support import normal

import treadle as td


def check(nodes, feeds, stored=None, outputs=("y",), tmp_path=None):
    """Run one model on several inputs in turn, so that a plan kept for other values would show."""
    proto = model_of(nodes, feeds[0], outputs, stored, symbolic=True)
    model = td.onnx_backend.prepare(proto).model
    if tmp_path:
        model.save(tmp_path / "model.safetensors")
        model = td.load(tmp_path / "model.safetensors")
    for feed in [*feeds, feeds[0]]:
        assert_same(model.run(feed), ReferenceEvaluator(proto).run(None, feed))
    return model


POSITIVES = [
    node("MatMul", ["x", "w"], ["h"]),
    node("Greater", ["h", "zero"], ["mask"]),
    node("NonZero", ["mask"], ["places"]),
    node("Transpose", ["places"], ["tuples"]),
    node("GatherND", ["h", "tuples"], ["y"]),
]
STORED = {"w": abs(normal(4, 4)), "zero": np.float32(0)}


def test_a_mask_selects_by_each_runs_values(tmp_path):
    inputs = [normal(3, 4, seed=1), normal(3, 4, seed=2), -abs(normal(3, 4)), normal(40_000, 4)]
    check(POSITIVES, [{"x": x} for x in inputs], STORED, tmp_path=tmp_path)


def test_a_mask_follows_a_changed_parameter():
    x = abs(normal(3, 4))
    model = check(POSITIVES, [{"x": x}], STORED)
    model.params["w"][:, 1:] = -1
    assert_same(model.run(x=x), [x @ STORED["w"][:, 0]])


def test_dtypes_are_known_before_the_values():
    model = td.onnx_backend.prepare(model_of(POSITIVES, {"x": normal(3, 4)}, ["y", "places"], STORED)).model
    assert model.symbol.infer_type()[1] == [np.float32, np.int64]
    assert model.symbol.infer_shape()[1] == [(None,), (2, None)]


def test_a_selection_inside_a_branch():
    then = graph_of([node("NonZero", ["x"], ["a"])], outputs=["a"])
    otherwise = graph_of([node("Shape", ["x"], ["b"])], outputs=["b"])
    nodes = [node("If", ["flag"], ["y"], then_branch=then, else_branch=otherwise)]
    check(nodes, [{"x": np.float32([0, 2, 3]), "flag": np.array(flag)} for flag in (True, False)])


@pytest.mark.parametrize("ascending", [0, 1])
def test_unique_and_compress(ascending):
    nodes = [
        node("Compress", ["x", "keep"], ["kept"]),
        node("Unique", ["kept"], ["y", "first", "which", "counts"], sorted=ascending),
    ]
    draws = [np.random.default_rng(seed).integers(0, 5, (2, 30)) for seed in range(2)]
    check(nodes, [{"x": x, "keep": keep > 1} for x, keep in draws], outputs=["y", "first", "which", "counts"])


def test_suppression():
    def feed(seed):
        start, size = np.random.default_rng(seed).random((2, 2, 30, 2), "float32")
        return {"boxes": np.concatenate([start, start + size], -1), "scores": normal(2, 3, 30, seed=seed)}

    limits = {"most": np.int64([7]), "overlap": np.float32([0.2]), "floor": np.float32([-0.5])}
    check([node("NonMaxSuppression", ["boxes", "scores", *limits], ["y"])], [feed(0), feed(1)], limits)


def test_max_roi_pool():
    x, regions = normal(2, 3, 8, 8), np.float32([[1, 4, 0, 10, 6]])
    pool = node("MaxRoiPool", ["x", "regions"], ["y"], pooled_shape=[2, 2], spatial_scale=0.5)
    expected = x[1:, :, 0:4, 2:6].reshape(1, 3, 2, 2, 2, 2).max(axis=(3, 5))
    assert_same(td.onnx_backend.run_node(pool, [x, regions]), [expected])


def test_col2im():
    fold = node(
        "Col2Im", ["x", "sizes", "kernel"], ["y"], pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]
    )
    stored = {"sizes": np.int64([6, 5]), "kernel": np.int64([3, 2])}
    check([fold], [{"x": normal(batch, 18, 16)} for batch in (1, 2)], stored)


@pytest.mark.parametrize("bias", ["", "bias"])
def test_deform_conv(bias):
    attrs = {"group": 2, "offset_group": 2, "pads": [1, 0, 1, 0], "strides": [2, 1]}
    conv = node("DeformConv", ["x", "w", "offsets", bias, "mask"], ["y"], **attrs)
    feed = {"x": normal(2, 4, 5, 4), "offsets": 2 * normal(2, 24, 3, 3), "mask": normal(2, 12, 3, 3)}
    check([conv], [feed], {"w": normal(6, 2, 3, 2), "bias": normal(6)})
