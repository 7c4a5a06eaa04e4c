"""The names of sizes: how they print, compare and travel, and what they promise."""

import copy
import math
import pickle
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from onnx_cases import info, model_of, node
from support import assert_same, normal

import treadle as td
from treadle import sym
from treadle.executor.arguments import check_new_shapes, with_free_batches
from treadle.graph import declared_types


def masked():
    x, mask = sym.Variable("x", ("batch", "length", 4)), sym.Variable("mask", ("batch", "length"))
    return (x * mask[..., None]).sum(1) / x.shape[1]


def labelled():
    """A file that calls two sizes "n", though its graph lets them differ."""
    proto = model_of([node("Concat", ["a", "b"], ["y"], axis=0)])
    proto.graph.input.extend(info(name, np.float32(0), ["n", 2]) for name in "ab")
    proto.graph.output[0].CopyFrom(info("y", np.float32(0), ["n + n", 2]))
    return td.load(proto)


def test_a_shape_equals_both_of_its_spellings():
    x = sym.Variable("x", ("batch", None, 3), "float32")
    for shape in (x.shape, x.outputs[0].shape, td.Model(x + 1).input_types["x"].shape):
        assert shape == (None, None, 3) and shape == ("batch", None, 3) and shape == x.shape
        assert shape != ("other", None, 3) and shape != (1, None, 3) and shape != (None, 3)
        assert shape.names == ("batch", None, None)
    assert x.outputs[0].shape[0] is None
    assert repr(x) == "<Symbol x: float32[batch, ?, 3]>"
    assert str(x.shape) == "(batch, ?, 3)"
    assert x.shape[0] == (x + 1).shape[0] == "batch"
    assert (x.ndim, x.shape[2], x.shape[0] - x.shape[0]) == (3, 3, 0)


def test_symbols_without_names_give_none():
    assert (sym.Variable("x", (None, 3)) + 1).shape[0] is None
    assert labelled().symbol.get_internals()["a"].shape[0] is None


@pytest.mark.parametrize(
    "use", [int, bool, range, float, math.sqrt, np.asarray, lambda n: max(n, 1), lambda n: bool(n == 3)]
)
def test_python_cannot_count_with_a_size(use):
    with pytest.raises(TypeError, match="has no value until the graph runs"):
        use(sym.Variable("x", ("length",)).shape[0])


def test_a_size_can_be_an_output_an_index_and_part_of_a_declaration():
    x = sym.Variable("x", ("batch", "length"))
    b, n = pickle.loads(pickle.dumps(x.shape))
    assert sym.Variable("y", (n, b * n, 2)).shape.names == ("length", None, None)
    results = td.Model(sym.Group([b * n, sym.getitem(np.arange(9), slice(b, n))])).run(x=np.ones((2, 4)))
    assert_same(results[0], np.int64(8))
    assert_same(results[1], np.array([2, 3]))


@pytest.mark.parametrize("shape", ["batch", ("", 3), ("3", 4), ("n", 1.5)])
def test_bad_declarations(shape):
    with pytest.raises(TypeError, match="variable 'x': expected a shape of integers"):
        sym.Variable("x", shape)


def test_variables_of_one_name_pool_their_names():
    y = sym.Variable("x", (None, None)) + sym.Variable("x", ("n", None)) + sym.Variable("x", (None, "m"))
    assert declared_types(y)["x"].shape.names == ("n", "m")
    with pytest.raises(ValueError, match=r"declared as \?\[n\] and \?\[m\]"):
        declared_types(sym.Variable("x", ("n",)) + sym.Variable("x", ("m",)))


def test_names_survive_every_journey(tmp_path):
    model = td.Model(masked())
    model.save(tmp_path / "model.safetensors")
    for other in (
        td.load(tmp_path / "model.safetensors"),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        td.Model(model.symbol.optimize_for("cpu")),
    ):
        assert str(other.input_types["x"]) == "float32[batch, length, 4]"
        assert [str(type) for type in other.output_types.values()] == ["float32[batch, 4]"]
        assert str(other.symbol.shape[0]) == "batch"
        assert_same(other.run(x=np.ones((2, 4, 4)), mask=np.ones((2, 4)))[0], np.ones((2, 4), "float32"))
    freed = with_free_batches(sym.Variable("x", (1, "length")) + 1, {"x": (3, 5)})
    assert declared_types(freed)["x"].shape.names == (None, "length")


def test_a_stated_size_holds_for_every_input_with_its_name():
    assert masked().infer_shape(mask=(2, None))[0] == [(2, "length", 4), (2, "length")]
    assert masked().simple_bind(mask=(2, 3)).arg_dict["x"].shape == (2, 3, 4)
    assert td.Model(masked()).bind(x=(2, 3, 4)).arg_dict["mask"].shape == (2, 3)


def test_a_name_is_a_promise_even_where_the_sizes_would_broadcast():
    message = r"size 'length', got 3 on axis 1 of argument 'x'.* and 1 on axis 1 of argument 'mask'"
    model, bad = td.Model(masked()), {"x": np.ones((2, 3, 4)), "mask": np.ones((2, 1))}
    for _ in range(2):  # at bind, and then for a new shape
        with pytest.raises(ValueError, match=message):
            model.run(bad)
        model.run(x=np.ones((2, 4, 4)), mask=np.ones((2, 4)))
    with pytest.raises(ValueError, match=r"size 'n', got 2 on axis 0 .* and 3 on axis 1"):
        check_new_shapes(sym.Variable("square", ("n", "n")), {"square": (2, 3)})


def test_a_files_names_are_only_labels(tmp_path):
    labelled().save(tmp_path / "model.safetensors")
    for model in (
        labelled(),
        td.load(tmp_path / "model.safetensors"),
        pickle.loads(pickle.dumps(labelled())),
    ):
        assert model.input_types["a"] == (np.float32, (None, 2))
        assert "%a: float32[n, 2]" in str(model.symbol)
        assert str(model.output_types["y"]) == 'float32["n + n", 2]'
        assert model.output_types["y"].shape.names == ("n + n", None)
        assert_same(model.run(a=normal(1, 2), b=normal(3, 2))[0], np.vstack([normal(1, 2), normal(3, 2)]))


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot program")
def test_names_stay_text_in_a_drawing():
    y = sym.Variable("x", ('<b>"\\N&lt;', 3)) + 1
    texts = [element.text for element in ElementTree.fromstring(y._repr_svg_()).iter() if element.text]
    assert texts.count(r'float32["<b>\"\\N&lt;", 3]') == 2
