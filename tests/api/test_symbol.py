import functools
from xml.etree import ElementTree

import numpy as np
import pytest

import treadle as td
from treadle.sym import Group, Variable


def test_print_shows_every_type_and_nests_regions():
    x = Variable("x", (8, 3))
    y = td.sym.exp(x / td.sym.std(x, axis=1, keepdims=True))
    assert str(y.optimize_for(td.subgraph.OpNames({"divide", "exp"}))).splitlines() == [
        "graph(%x: float32[8, 3]):",
        "  %0: float32[8, 1] = std(%x, axis=1, keepdims=True)",
        "  %1: float32[8, 3] = region[OpNames](%x, %0):",
        "    %2: float32[8, 3] = divide(%x, %0)",
        "    %3: float32[8, 3] = exp(%2)",
        "    return %3",
        "  return %1",
    ]
    assert (
        str(Variable("a b\n", (None, 2), "int8") + 1).splitlines()[1]
        == '  %0: int8[?, 2] = add(%"a b\\n", 1)'
    )


def test_lists_and_internals():
    hidden = td.sym.linear(Variable("x"), Variable("w"), name="fc")
    y = Group([td.sym.relu(hidden, name="out"), td.sym.split(hidden, 2, name="halves")])
    assert y.list_arguments() == ["x", "w"]
    assert y.list_outputs() == ["out_output", "halves_output0", "halves_output1"]
    assert [(node.op, node.name, node.subgraph) for node in y.nodes][:2] == [
        ("linear", "fc", None),
        ("relu", "out", None),
    ]
    assert y.get_internals()["fc_output"].outputs == hidden.outputs
    assert y[2].list_outputs() == ["halves_output1"]
    with pytest.raises(TypeError, match="one output, got 3"):
        y + 1


def test_parameters_shapes_follow_from_the_datas():
    gamma, beta, mean, var = map(Variable, ["gamma", "beta", "mean", "var"])
    y = td.sym.conv2d(Variable("x"), Variable("w", (8, None, 3, 3)), Variable("b"))
    y = td.sym.linear(td.sym.flatten(td.sym.batch_norm(y, gamma, beta, mean, var)), Variable("v", (10, None)))
    assert y.infer_shape(x=(None, 3, 6, 6)) == (
        [(None, 3, 6, 6), (8, 3, 3, 3), (8,), (8,), (8,), (10, 128)],
        [(None, 10)],
        [(8,), (8,)],
    )
    assert y.infer_shape()[1] == [None]
    assert y.infer_shape({"x": (2, 3, None, 6)})[0][-1] == (10, None)


def test_a_parameter_that_was_read_before_its_shape_was_learned():
    b = Variable("b")
    y = Group([-b, td.sym.linear(Variable("x"), Variable("w", (4, None)), b)])
    assert y.infer_shape(x=(2, 3))[1] == [(4,), (2, 4)]


def test_dtypes_follow_from_the_datas():
    loss = td.sym.cross_entropy(td.sym.linear(Variable("x"), Variable("w")) * 2, Variable("labels"))
    assert loss.infer_type() == ([np.float32, np.float32, np.int64], [np.float32], [])
    assert loss.infer_type(x="float64") == ([np.float64, np.float64, np.int64], [np.float64], [])


def test_an_inference_error_names_the_node_and_the_line():
    y = td.sym.add(Variable("a"), Variable("b"), name="total")
    line = y.nodes[0].origin[1]
    with pytest.raises(
        ValueError, match=rf"add \(node 'total'\).*\(\?, 3\) and \(4,\).*test_symbol.py, line {line}"
    ):
        y.infer_shape(a=(None, 3), b=(4,))


def test_variables_of_one_name_are_one_argument():
    y = Variable("x", (2, None)) * Variable("x", (None, 3))
    assert y.infer_shape() == ([(2, 3)], [(2, 3)], [])
    with pytest.raises(ValueError, match="two variables named 'x'"):
        (Variable("x", (2,)) * Variable("x", (1,))).infer_shape()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Variable(""), TypeError, "name"),
        (lambda: Variable("x", (2, -1)), ValueError, "'x'.*not negative"),
        (lambda: Variable("x", (2.5,)), TypeError, "integers"),
        (lambda: Variable("x", (1,) * 33), ValueError, "32 dimensions"),
        (lambda: Variable("x", dtype="complex64"), TypeError, "complex64"),
        (lambda: bool(Variable("x") > 0), TypeError, "where"),
        (lambda: Group([1]), TypeError, "symbols"),
        (lambda: Variable("data").infer_shape(date=(1,)), ValueError, "did you mean 'data'"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_drawing_has_clusters_and_keeps_names_as_text():
    name = '<b>"&lt;\\N'
    y = td.sym.exp(Variable(name, (2,)) * 2).sum().optimize_for(td.subgraph.OpNames({"exp", "multiply"}))
    assert y.draw().source.count("subgraph cluster_") == 1
    if svg := y._repr_svg_():  # there is none without Graphviz's dot program
        texts = [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]
        assert {'"<b>\\"&lt;\\\\N"', "multiply(2.0)", "float32[2]", "OpNames"} <= set(texts)


def test_drawing_to_a_file(tmp_path):
    (-Variable("x")).draw(tmp_path / "graph.dot")
    assert "negative" in (tmp_path / "graph.dot").read_text()
    with pytest.raises(ValueError, match=r"\.svg"):
        Variable("x").draw(tmp_path / "graph.txt")


@pytest.mark.parametrize("shape", [None, (None, 3)])
def test_ops_that_expand_at_bind_have_a_dtype_before_it(shape):
    x = Variable("x", shape)
    y = Group(
        [td.sym.dot(x, Variable("w")) + 1, td.sym.dot(x, 2.0), td.sym.einsum("ij->j", x), td.sym.shape(x)]
    )
    assert y.infer_type(x="float32")[1] == [np.float32, np.float32, np.float32, np.int64]


def test_a_specialised_symbol_keeps_its_shapes_inside_another():
    x = Variable("x")
    y = Group([x * 2, td.sym.shape(x).optimize_for("cpu", x=(2,)) + x.optimize_for("cpu", x=(2,)).sum()])
    with pytest.raises(ValueError, match=r"expected shape \(2,\), got \(3,\)"):
        y.bind(x=np.ones(2, "float32")).run(x=np.ones(3))


def test_a_pure_op_may_take_any_attribute():
    scale = td.ops.register("scale_by_table", lambda a, table: a * table["k"], pure=True)
    x = Variable("x")
    assert (scale(x, table={"k": 2}) + scale(x, table={"k": 3})).bind(x=[1.0]).run()[0].tolist() == [5]
    with pytest.raises(TypeError, match="kept for regions"):
        scale(x, subgraph=1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.ndim, "shape is not known"),
        (lambda x: Variable("x", (None, 2)).size, "size is not known"),
        (lambda x: Group([x, x])[2], "output 2 is out of range for a group of 2"),
        (lambda x: Group([x, x])[[0]], "position or name"),
        (lambda x: x.simple_bind(x=(2, 3)).reshape(x=(None, 3)), "'x': expected every size"),
        (lambda x: td.subgraph.OpNames({td.sym.sin}), "names of ops as strings"),
    ],
)
def test_mistakes_with_symbols_name_their_cause(mistake, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        mistake(Variable("x"))


@pytest.mark.parametrize(
    ("name", "shown"),
    [("输入", "输入"), ("Досо µm ✅", '"Досо µm ✅"'), ("a\x1b\n\u202e\ud800", r'"a\u001b\n\u202e\ud800"')],
)
def test_names_are_printed_as_typed_unless_they_cannot_be_seen(name, shown):
    y = -Variable(name)
    assert f"negative(%{shown})" in str(y)
    assert "输入" in (y + Variable("输入")).draw().source


def test_mxnets_var_points_to_variable():
    with pytest.raises(TypeError, match=r"td\.sym\.Variable\('data'\)"):
        td.sym.var("data")


def test_an_op_may_have_a_fixed_shape():
    assert td.ops.register("middle", np.median, shape=())(td.array([1.0, 9.0, 2.0])).item() == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "abs"}, ValueError, "built-in"),
        ({"gradient": 3}, TypeError, "function for gradient"),
        ({"mutates": 0}, TypeError, "list of positions"),
        ({"shape": "wide"}, TypeError, "shape of integers"),
        ({"name": None, "function": functools.partial(np.sin)}, TypeError, "an identifier"),
    ],
)
def test_a_wrong_registration(arguments, error, message):
    with pytest.raises(error, match=message):
        td.ops.register(**{"name": "wrong", "function": np.sin, **arguments})
