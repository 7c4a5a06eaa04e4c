"""Symbols and Models through pickle."""

import copy
import pickle

import numpy as np
import pytest
from model_helpers import TINY, tiny_expected
from support import assert_close, assert_same, normal, python

import treadle as td
from treadle.graph import group


def again(item):
    return pickle.loads(pickle.dumps(item))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_symbol_keeps_its_text_and_its_values(protocol):
    x = td.sym.Variable("x", (None, 3))
    y = td.sym.clip(x * 2 + np.float32([1, 2, 3]), -np.inf, 4).sum(axis=(1,))
    restored = pickle.loads(pickle.dumps(y, protocol))
    assert (type(restored), str(restored)) == (td.Symbol, str(y))
    assert_close(restored.bind(x=normal(2, 3)).run()[0], np.minimum(normal(2, 3) * 2 + [1, 2, 3], 4).sum(1))


def test_a_ladder_of_20000_nodes_neither_recurses_nor_grows():
    y = td.sym.Variable("x")
    for _ in range(10_000):
        y = td.sym.sin(y) + y
    for restored in (again(y), copy.deepcopy(y), again(td.Model(y)).symbol):
        assert [node.name for node in restored.nodes] == [node.name for node in y.nodes]


def test_numbers_still_adapt_to_the_dtype_at_bind():
    assert_same(again(td.sym.Variable("x") + 1).bind(x=np.int8([1])).run()[0], np.int8([2]))


def test_a_group_of_one_stays_a_group_and_a_tensor_a_tensor():
    x = td.sym.Variable("x", (2, 3))
    assert again(group(td.Symbol, [x], ["out"]))[0].shape == (2, 3)
    assert again(group(td.Symbol, [x], ["out"])).list_outputs() == ["out"]
    assert again(x)[0].shape == (3,)


def test_a_group_shares_what_it_shared():
    noise = td.sym.uniform(size=5)
    first, second = again(td.sym.Group([noise + 0, noise * 1])).bind().run()
    assert_same(first, second)


def test_an_error_still_names_the_line_that_made_the_node():
    with pytest.raises(ValueError, match=r"test_pickling\.py, line"):
        again(td.sym.Variable("a") + td.sym.Variable("b")).infer_shape(a=(2,), b=(3,))


def test_a_partitioned_symbol_keeps_its_regions_states_and_pinned_shapes():
    model, (data, expected) = td.load(TINY), tiny_expected()
    shapes = {"data": data.shape, **{name: array.shape for name, array in model.params.items()}}
    symbol = model.symbol.optimize_for("cpu", shapes)
    restored = again(symbol)
    assert "region" in str(restored)
    assert (str(restored), restored.list_auxiliary_states()) == (str(symbol), symbol.list_auxiliary_states())
    executor = restored.bind({**model.params, "data": data})
    assert_close(executor.run()[0], expected)
    with pytest.raises(ValueError, match="expected shape"):
        executor.run(data=data[:1])


def test_a_model_runs_in_a_new_process_and_shares_nothing_with_its_original(tmp_path):
    model, (data, expected) = td.load(TINY), tiny_expected()
    model.run(data=data)
    again(model).params["dense_bias"][...] = 100
    (path := tmp_path / "model.pickle").write_bytes(pickle.dumps((model, data)))
    code = f"import pickle; m, x = pickle.load(open({str(path)!r}, 'rb')); print(*m.run(x)[0].ravel())"
    assert_close(np.array(python(code).split(), float), expected.ravel())


def test_a_users_op_goes_by_name_with_any_attributes():
    shifted = td.ops.register("pickled_shift", lambda x, by: x + by["amount"])
    packed = pickle.dumps(shifted(td.sym.Variable("x"), by={"amount": 2}))
    assert_same(pickle.loads(packed).bind(x=np.int8([1])).run()[0], np.int8([3]))
    code = f"""
        import pickle
        try:
            pickle.loads({packed!r})
        except ValueError as error:
            print(error)
    """
    assert "'pickled_shift'. Register your own" in python(code)
