"""td.Model: binding on first use, inputs, and the sharing of parameters."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from model_helpers import TINY, tiny_expected
from support import assert_close, assert_same, normal, python

import treadle as td

WEIGHT = normal(3, 4)


def linear_model(shape=None):
    return td.Model(
        td.sym.linear(td.sym.Variable("x", shape), td.sym.Variable("w"), name="fc"), {"w": WEIGHT}
    )


def test_the_variables_without_parameters_are_the_inputs():
    model = linear_model()
    assert (model.input_names, model.output_names, list(model.params)) == (["x"], ["fc_output"], ["w"])
    assert model.input_types == {"x": (np.float32, None)}
    assert repr(model) == "<Model x -> fc_output; 12 parameters>"


def test_inputs_come_by_mapping_keyword_or_position_and_in_any_batch():
    model = linear_model()
    for batch, run in [
        (2, lambda x: model.run({"x": x})),
        (5, lambda x: model.run(x=x)),
        (1, lambda x: model.run([x])),
        (3, lambda x: model.run(x)),
    ]:
        assert_close(run(normal(batch, 4))[0], normal(batch, 4) @ WEIGHT.T)


async def test_a_run_can_be_awaited():
    (result,) = await linear_model().run_async(x=normal(2, 4))
    assert_close(result, normal(2, 4) @ WEIGHT.T)


def test_a_stated_batch_size_is_free_from_the_first_run_on_but_other_sizes_are_not():
    assert linear_model((1, 4)).run(x=normal(6, 4))[0].shape == (6, 3)
    assert linear_model((1, 4)).bind(x=(6, 4)).run()[0].shape == (6, 3)
    with pytest.raises(ValueError, match=r"'x'.*\(1, 4\).*\(1, 5\)"):
        linear_model((1, 4)).run(x=normal(1, 5))


def test_float64_and_integers_are_converted_for_a_float32_model():
    for dtype in ("float64", "uint8"):
        (result,) = linear_model().run(x=np.ones((2, 4), dtype))
        assert result.dtype == np.float32
        assert_close(result, np.ones((2, 4)) @ WEIGHT.T)


def test_floats_are_refused_for_integer_ids_on_the_first_run_and_later():
    model = td.Model(td.sym.take(td.sym.Variable("table"), td.sym.Variable("ids"), 0), table=WEIGHT)
    for _ in range(2):
        with pytest.raises(TypeError, match=r"'ids'.*expected int64, got float64"):
            model.run(ids=np.array([1.5]))
        assert_same(model.run(ids=np.array([2], np.int32))[0], WEIGHT[[2]])


def test_no_run_falls_back_on_an_earlier_input():
    model = td.Model(td.sym.Variable("a") + td.sym.Variable("b"))
    model.run(a=normal(2), b=normal(2))
    with pytest.raises(ValueError, match="missing input 'b'"):
        model.run(a=normal(2))
    with pytest.raises(ValueError, match="unknown input 'c'"):
        model.run(a=normal(2), b=normal(2), c=normal(2))


def test_a_failed_first_run_leaves_the_model_usable():
    model = linear_model()
    with pytest.raises(ValueError, match="fc"):
        model.run(x=normal(2, 9))
    assert model.run(x=normal(2, 4))[0].shape == (2, 3)


def test_an_input_may_hold_a_shape():
    model = td.Model(td.sym.reshape(td.sym.Variable("x"), td.sym.Variable("to", dtype="int64")))
    for shape in [(2, 3), (6, 1)]:
        assert_same(model.run(x=normal(6), to=np.array(shape))[0], normal(6).reshape(shape))


def test_many_threads_may_make_the_first_run_and_it_binds_once():
    model = linear_model()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda batch: model.run(x=normal(batch, 4))[0], range(1, 17)))
    for batch, result in enumerate(results, 1):
        assert_close(result, normal(batch, 4) @ WEIGHT.T)
    assert model.statistics().reasons.count("bind") == 1


def test_all_executors_share_one_copy_of_the_parameters():
    model, x = linear_model(), normal(2, 4)
    executor = model.bind({"x": (2, 4)}, backend="none")
    model.run(x=x)
    assert executor.arg_dict["w"] is model.params["w"]
    model.params["w"][...] = 2 * WEIGHT
    for (result,) in (model.run(x=x), executor.run(x=x)):
        assert_close(result, x @ (2 * WEIGHT).T)


def test_numpy_parameters_are_copied():
    weight = WEIGHT.copy()
    model = td.Model(linear_model().symbol, {"w": weight})
    weight[...] = 0
    assert_same(model.params["w"], WEIGHT)


def test_wrong_parameters_and_shapes_are_named():
    with pytest.raises(ValueError, match=r"'w'.*\(2,\)"):
        td.Model(td.sym.Variable("w", (2,)) + 1, {"w": normal(3)})
    with pytest.raises(TypeError, match=r"td\.load"):
        td.Model("model.onnx")
    with pytest.raises(ValueError, match="missing the shape of input 'x'"):
        linear_model().bind()


def test_an_inner_result_makes_a_model_of_its_own():
    model, (data, expected) = td.load(TINY), tiny_expected()
    body = td.Model(model.symbol.get_internals()["features_fwd_output"], model.params)
    weight, bias = (model.params[name].numpy() for name in ("dense_weight", "dense_bias"))
    assert "dense_weight" not in body.params
    assert_close(body.run(data=data)[0].reshape(2, -1) @ weight.T + bias, expected)


def test_loading_imports_nothing_heavy():
    code = f"""
        import sys, treadle
        treadle.load({str(TINY)!r})
        print([name for name in ("numba", "llvmlite", "onnx", "trio", "safetensors") if name in sys.modules])
    """
    assert python(code) == "[]"


@pytest.mark.parametrize("name", ["model.onnx", "model.pt", "model-symbol.json"])
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: np.savez(file, w=[1]), "zip archive"),
        (lambda file: file.write(gzip.compress(b"model")), "gzip"),
        (lambda file: np.save(file, [1]), "NumPy array"),
    ],
)
def test_a_file_of_another_kind_is_named_as_such(name, write, cause, tmp_path):
    with (tmp_path / name).open("wb") as file:
        write(file)
    with pytest.raises(td.ModelFileError, match=cause):
        td.load(tmp_path / name)
