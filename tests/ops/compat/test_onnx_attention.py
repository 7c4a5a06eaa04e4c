"""ONNX's Attention becomes the `attention` op. The standard's own cases are in test_conformance.py."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from support import assert_close_to_scale, normal

import treadle as td
from treadle.graph import apply


def stored_sample_onnx_attention():
    shapes = {"q": (2, 3, 8), "k": (2, 3, 4), "v": (2, 3, 6), "keys": (2, 2, 2, 2), "values": (2, 2, 2, 3)}
    inputs = {name: normal(*shape) for name, shape in (shapes | {"mask": (3, 2)}).items()}
    q, k, v, keys, values, mask = map(td.sym.Variable, inputs)
    attrs = {"heads": (4, 2), "causal": True, "scale": 0.5, "window": (3, -1), "pads_mask": True}
    cached = apply("onnx_attention", q, k, v, keys, values, mask, has_past=True, has_lengths=False, **attrs)
    padded = apply("onnx_attention", q, k, v, np.array([3, 2]), has_past=False, has_lengths=True, **attrs)
    return td.sym.Group([*cached, padded[0]]), inputs


def decoder(**attributes):
    shapes = {"q": (2, "new", 32), "k": (2, "new", 16), "v": (2, "new", 16)}
    shapes |= dict.fromkeys(["past_key", "past_value"], (2, 2, "old", 8))
    inputs, outputs = ["q", "k", "v", "", "past_key", "past_value"], ["y", "present_key", "present_value"]
    node = helper.make_node("Attention", inputs, outputs, q_num_heads=4, kv_num_heads=2, **attributes)
    graph = helper.make_graph(
        [node],
        "decoder",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 23)])


def feed(new, old):
    arrays = {"q": normal(2, new, 32), "k": normal(2, new, 16), "v": normal(2, new, 16, seed=0)}
    return arrays | {"past_key": normal(2, 2, old, 8, seed=1), "past_value": normal(2, 2, old, 8, seed=2)}


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_a_growing_cache_agrees_with_onnx_runtime(softcap):
    proto = decoder(is_causal=1, softcap=softcap)
    model, session = td.load(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    for inputs in (feed(3, 2), feed(21, 70), feed(4, 9)):
        for result, expected in zip(model.run(inputs), session.run(None, inputs), strict=True):
            assert_close_to_scale(result, expected)
    nodes = model.bind({name: x.shape for name, x in inputs.items()}).symbol.nodes
    found = [(node.attrs["causal"], len(node.inputs)) for node in nodes if node.op == "attention"]
    assert found == ([] if softcap else [(True, 3)])  # a causal one needs no mask
    assert softcap or model.statistics().lowerings == 1


def test_heads_that_do_not_divide_the_features_are_refused():
    proto = decoder()
    next(attribute for attribute in proto.graph.node[0].attribute if attribute.name == "q_num_heads").i = 6
    with pytest.raises(ValueError, match="features of Q to divide into 6 heads"):
        td.load(proto).run(feed(3, 2))
