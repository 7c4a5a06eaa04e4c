"""Training a loaded MXNet graph, against the gradients and states that MXNet 1.9.1 computed."""

import json

import numpy as np
import pytest
from model_helpers import TINY, operator_cases

import treadle as td
from treadle.graph import TensorType, differentiate, evaluate, for_training, infer

# Where MXNet's backward pass has a fault of its own, which docs/mxnet.md lists and Treadle does not copy.
DEPARTURES = (
    '| Pooling(a, kernel=(3,3), stride=(2,2), pool_type="avg", pooling_convention="full")',
    "2,3,2,2 | Group([SoftmaxActivation",
    '"selu"',
    "a % 0,",
    '"int8"',
    '"uint8"',
    "Group([a, a + 1, a])",
)
REFUSED = ("Sampler", "SpatialTransformer", "Deformable", "ROI", "box_nms", "box_iou", "SparseReg")
# The gradients of these have no NumPy reference, and tests of their own. Of the rest, some run compiled too.
KERNELS_ONLY = ("onvolution", "Pooling(a, kernel", "Pooling_v1", "LRN", '"bilinear"', "RNN(", "gluon_rnn(")
COMPILED = ("BlockGrad", "MakeLoss", "_ste", "multiplier", "use_global", "1,3 | BatchNorm", "12 #", "4,4 #")


def cases(*words, without=()):
    found = [case for case in operator_cases() if any(word in case.line for word in words)]
    assert found
    return [pytest.param(c, id=c.line[:70]) for c in found if not any(word in c.line for word in without)]


def trained(*words, without=DEPARTURES + REFUSED):
    return [item for item in cases(*words, without=without) if item.values[0].training]


def load(case, folder):
    """Return a case's model, after a trip through Treadle's own format."""
    (folder / "case-symbol.json").write_text(json.dumps(case.graph))
    td.load(folder / "case-symbol.json", case.params).save(folder / "own.safetensors")
    return td.load(folder / "own.safetensors")


def bind(case, folder):
    model = load(case, folder)
    return model.symbol.bind({**model.params, **case.inputs}, grad_req="write")


def check(case, results, gradients, states):
    found = dict(zip(case.training[1], results, strict=True)), gradients, states
    tolerance = 1e-2 if " h | BatchNorm" in case.line else 1e-3 if " h |" in case.line else 1e-4
    for arrays, expected in zip(found, case.training[1:], strict=True):
        for name, array in expected.items():
            np.testing.assert_allclose(
                arrays[name], array, tolerance, tolerance / 10, err_msg=name, strict=True
            )


def check_compiled(case, executor):
    results = executor.forward(is_train=True)
    executor.backward(list(case.training[0].values()))
    gradients, states = (
        {n: a.numpy() for n, a in d.items()} for d in (executor.grad_dict, executor.aux_dict)
    )
    check(case, [result.numpy() for result in results], gradients, states)


@pytest.mark.parametrize("case", trained("|", without=DEPARTURES + REFUSED + KERNELS_ONLY))
def test_a_step_matches_mxnet(case, tmp_path):
    heads, _, gradients, _ = case.training
    model = load(case, tmp_path)
    arrays = {**{name: array.numpy() for name, array in model.params.items()}, **case.inputs}
    graph = for_training(infer(model.symbol, {n: TensorType(a.dtype, a.shape) for n, a in arrays.items()}))
    backward, saved, _ = differentiate(graph, graph.outputs[: len(heads)], list(gradients))
    forward = evaluate([*saved, *graph.outputs], arrays.__getitem__)
    given = dict(zip([value.name for value in backward.inputs], [*heads.values(), *forward], strict=False))
    found = dict(zip(gradients, evaluate(backward.outputs, given.__getitem__), strict=True))
    check(case, forward[len(saved) :][: len(heads)], found, arrays)


@pytest.mark.parametrize("case", trained(*COMPILED, "RNN(", "gluon_rnn("))
def test_a_compiled_step_matches_mxnet(case, tmp_path):
    check_compiled(case, bind(case, tmp_path))


@pytest.mark.parametrize("case", trained(*REFUSED, without=["SparseReg"]))
def test_an_operator_without_a_gradient_is_refused(case, tmp_path):
    with pytest.raises(ValueError, match="this op has no gradient"):
        bind(case, tmp_path)


@pytest.mark.parametrize("case", cases("Output(", "Softmax(", "SparseReg"))
def test_a_gradient_that_needs_labels_is_refused_even_behind_stop_gradient(case, tmp_path):
    model = load(case, tmp_path)
    assert model.input_names == ["a"]
    for output in model.symbol:
        for loss in (output, output.argmax() + td.sym.Variable("a")):
            with pytest.raises(
                ValueError, match=r"MXNet's \w+ takes its gradient from its (label|moving aver)"
            ):
                loss.bind(case.inputs, grad_req="write")


def one_node(folder, op, **attrs):
    nodes = [
        {"op": "null", "name": "x", "inputs": []},
        {"op": op, "name": "y", "inputs": [[0, 0]], "attrs": attrs},
    ]
    graph = {"nodes": nodes, "heads": [[1, 0]]}
    return load(operator_cases()[0]._replace(graph=graph, params={}), folder).symbol


def test_the_result_before_an_output_layer_can_be_trained(tmp_path):
    before = one_node(tmp_path, "SoftmaxOutput").get_internals()["x"]
    executor = (before * 2).bind({"x": np.ones((1, 2), "f4")}, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    assert executor.grad_dict["x"].tolist() == [[2, 2]]


def random_step(symbol, x):
    td.random.seed(0)
    executor = symbol.bind({"x": x}, grad_req="write")
    (y,) = executor.forward(is_train=True)
    executor.backward()
    np.testing.assert_allclose(executor.grad_dict["x"].numpy() * x, y.numpy(), 1e-6)
    return y.numpy() / x


def test_dropout_shares_its_mask_along_its_axes(tmp_path):
    factors = random_step(one_node(tmp_path, "Dropout", p="0.5", axes="(0, 2)"), np.ones((3, 400, 5), "f4"))
    assert (factors == factors[:1, :, :1]).all()
    assert set(factors.ravel()) == {0, 2} and 0.85 < factors.mean() < 1.15


def test_rrelu_draws_a_slope_for_each_element(tmp_path):
    symbol = one_node(tmp_path, "LeakyReLU", act_type="rrelu", lower_bound="0.25", upper_bound="0.5")
    positive, negative = random_step(symbol, np.repeat(np.float32([[2], [-2]]), 1000, 1))
    assert (positive == 1).all()
    assert 0.25 <= negative.min() < 0.26 and 0.49 < negative.max() <= 0.5


@pytest.mark.parametrize("case", trained("BlockGrad(MakeLoss", "Group([max(a), max", "a, use_global_stats"))
def test_a_partitioned_graph_trains_alike(case, tmp_path):
    model = load(case, tmp_path)
    arrays = {**model.params, **case.inputs}
    symbol = model.symbol.optimize_for("cpu", {name: array.shape for name, array in arrays.items()})
    check_compiled(case, symbol.bind(arrays, grad_req="write"))


def test_running_statistics_stay_auxiliary_states():
    states = td.load(TINY).symbol.list_auxiliary_states()
    assert states == ["norm_running_mean", "norm_running_var"]
