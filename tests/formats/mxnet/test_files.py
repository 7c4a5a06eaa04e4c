"""MXNet's two files: every generation, and every way of being wrong."""

import json
import random
import struct
import tracemalloc

import numpy as np
import pytest
from model_helpers import (
    FIXTURES,
    TINY,
    copy_tiny,
    in_numpy,
    mutated,
    operator_cases,
    params_bytes,
    tiny_expected,
)
from support import assert_close, assert_same, normal

import treadle as td
from treadle.formats.mxnet.params import read_params


def node(op, name, inputs=(), key="attrs", **attrs):
    return {"op": op, "name": name, "inputs": [[number, 0] for number in inputs], key: attrs}


def write_graph(folder, *nodes, **fields):
    """Write an input called data, then `nodes`, of which the last is the output."""
    path = folder / "net-symbol.json"
    path.write_text(
        json.dumps({"nodes": [node("null", "data"), *nodes], "heads": [[len(nodes), 0]], **fields})
    )
    return path


def refusal(*arguments):
    with pytest.raises(td.ModelFileError) as caught:
        td.load(*arguments)
    return str(caught.value)


def test_a_gluon_export_matches_mxnet():
    model, (data, expected) = td.load(TINY), tiny_expected()
    assert (model.input_names, model.output_names) == (["data"], ["dense_fwd_output"])
    assert model.symbol.list_auxiliary_states() == ["norm_running_mean", "norm_running_var"]
    assert_close(model.run(data=data)[0], expected)


def test_a_checkpoint_may_be_named_by_its_prefix():
    assert td.load(FIXTURES / "tiny").output_names == ["dense_fwd_output"]


def test_the_highest_epoch_is_found_unless_a_file_is_named(tmp_path):
    graph = write_graph(tmp_path, node("null", "w"), node("_Mul", "y", [0, 1]))
    graph = graph.rename(tmp_path / "a[1]-symbol.json")
    for name, value in {"a[1]-10000": 1, "a[1]-9999": 2, "a[1]-b-99999": 3, "a[1]": 4}.items():
        (tmp_path / f"{name}.params").write_bytes(params_bytes({"arg:w": np.array([value])}))
    assert td.load(graph).params["w"].item() == 1
    assert td.load(graph, tmp_path / "a[1]-9999.params").params["w"].item() == 2


@pytest.mark.parametrize("generation", ["legacy", "V1", "V2"])
def test_each_generation_of_record_is_read(generation, tmp_path):
    (tmp_path / "p").write_bytes(params_bytes({"arg:é": normal(2, 3), "aux:b": normal(4)}, generation))
    arrays = read_params(tmp_path / "p")
    assert_same(arrays["é"], normal(2, 3))
    assert_same(arrays["b"], normal(4))


def test_every_dtype_and_the_records_of_numpy_mode_are_read():
    arrays = read_params(FIXTURES / "dtypes.params")
    assert len(arrays) == 8
    for name, array in arrays.items():
        assert_same(array, np.arange(6).reshape(2, 3).astype(name))
    arrays = read_params(FIXTURES / "scalars.params")
    assert (arrays["scalar"].shape, arrays["scalar"], arrays["empty"].shape) == ((), 2.5, (0, 2))


def test_the_oldest_graphs_gain_batch_norm_states_and_lose_their_label(tmp_path):
    norm = {
        **node("BatchNorm", "bn", [0, 1, 2], "param", eps="0.5"),
        "attr": {"ctx_group": "a", "gamma_lr_mult": "2"},
    }
    variables = node("null", "bn_gamma"), node("null", "bn_beta")
    graph = write_graph(tmp_path, *variables, norm, node("null", "out_label"), node("Softmax", "out", [3, 4]))
    beta, mean, var, x = normal(3), normal(3, seed=1), np.float32([1, 2, 3]), normal(2, 3)
    arrays = {
        "arg:bn_gamma": 7 * var,
        "arg:bn_beta": beta,
        "aux:bn_moving_mean": mean,
        "aux:bn_moving_var": var,
    }
    (tmp_path / "net-0001.params").write_bytes(params_bytes(arrays, "legacy"))
    model, powers = td.load(graph), np.exp((x - mean) / np.sqrt(var + 0.5) + beta)
    assert model.input_names == ["data"]
    assert_close(in_numpy(model, {"data": x})[0], powers / powers.sum(1, keepdims=True))
    assert td.load(graph, {}).symbol.infer_shape(data=(2, 3)) == (
        [(2, 3), (3,), (3,)],
        [(2, 3)],
        [(3,), (3,)],
    )


@pytest.mark.parametrize("kernel", ["(3L,)", "[3]", "3", " ( 3 , ) ", 3])
def test_attributes_are_read_in_all_their_spellings(kernel, tmp_path):
    pool = node("Pooling", "y", [0], kernel=kernel, stride="(2,)", pooling_convention="same", global_pool="0")
    x = normal(1, 1, 7)
    expected = [x[0, 0, start : start + 3].max() for start in range(0, 7, 2)]
    assert_close(in_numpy(td.load(write_graph(tmp_path, pool)), {"data": x})[0], [[expected]])


def test_a_float16_network_takes_float16(tmp_path):
    graph = write_graph(
        tmp_path, node("null", "w"), node("FullyConnected", "y", [0, 1], num_hidden=2, no_bias=1)
    )
    assert td.load(graph, {"w": normal(2, 3, dtype="float16")}).input_types["data"].dtype == np.float16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved_loads_the_same(encoding, tmp_path):
    graph, _ = copy_tiny(tmp_path)
    graph.write_text(
        json.dumps(json.loads(TINY.read_text()), indent="\t", sort_keys=True), encoding, newline="\r\n"
    )
    assert str(td.load(graph).symbol) == str(td.load(TINY).symbol)


def test_odd_names_stay_text(tmp_path):
    name = "'''\n); import os # {0} \\ é"
    model = td.load(write_graph(tmp_path, node("relu", name, [0]), node("negative", name, [1])))
    assert model.output_names == [f"{name}_output"]
    assert_same(model.run(data=normal(4))[0], -np.maximum(normal(4), 0))


def test_a_long_chain_needs_no_recursion(tmp_path):
    graph = write_graph(tmp_path, *[node("negative", f"n{index}", [index]) for index in range(5000)])
    assert len(td.load(graph).symbol.nodes) == 5000


def test_all_that_is_unsupported_is_listed_with_its_nodes(tmp_path):
    nodes = [
        node("CTCLoss", "first", [0]),
        node("CTCLoss", "second", [1]),
        node("Custom", "third", [2], op_type="proposal"),
        node("Dropout", "fourth", [3], mode="always"),
        node("Activation", "fifth", [4], act_type="relu", novel="1"),
    ]
    message = refusal(write_graph(tmp_path, *nodes))
    for part in (
        "CTCLoss at 'first', 'second'",
        "'proposal' at 'third'",
        "mode='always'",
        "'novel' at 'fifth'",
    ):
        assert part in message


def test_what_only_a_label_needs_may_be_unsupported(tmp_path):
    graph = write_graph(
        tmp_path, node("_contrib_MultiBoxTarget", "t", [0]), node("SoftmaxOutput", "y", [0, 1])
    )
    assert td.load(graph).output_names == ["y_output"]


@pytest.mark.parametrize(
    ("nodes", "fields", "cause"),
    [
        ([node("relu", "a", [2]), node("relu", "b", [1])], {}, "cycle through node"),
        ([node("relu", "a", [1])], {}, "cycle through node 'a'"),
        ([node("relu", "a", [9])], {}, "node 9 is out of range"),
        ([node("relu", "a", [-1])], {}, "node -1 is out of range"),
        ([node("relu", "a", [0])], {"heads": [[1, 3]]}, "no result 3"),
        ([node("relu", "a", [0])], {"heads": []}, "no outputs"),
        ([node("relu", "a", [0, 0])], {}, "relu 'a': too many"),
        ([node("Activation", "a", [0])], {}, "'act_type'"),
        ([node("split", "a", [0], num_outputs="99999999")], {}, "at most 65536"),
        ([node("sum", "a", [0])], {"attrs": {"is_np_shape": ["int", 1]}}, "NumPy's shape rules"),
    ],
)
def test_a_broken_graph_is_refused(nodes, fields, cause, tmp_path):
    graph = write_graph(tmp_path, *nodes, **fields)
    assert cause in refusal(graph)
    assert str(graph) in refusal(graph)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "web page"),
    ],
)
@pytest.mark.parametrize("which", [0, 1])
def test_a_failed_download_is_recognised(which, contents, cause, tmp_path):
    paths = copy_tiny(tmp_path)
    paths[which].write_bytes(contents)
    assert refusal(paths[0]).startswith(str(paths[which]))
    assert cause in refusal(paths[0]).removeprefix(str(paths[which]))


def test_files_that_are_swapped_or_of_another_kind_are_recognised(tmp_path):
    graph, params = copy_tiny(tmp_path)
    assert "-symbol.json" in refusal(params, graph)
    assert "looks like JSON" in refusal(graph, graph)
    for contents, cause in [
        (params.read_bytes(), "are the two swapped"),
        (b'{"a": 1}', "not an MXNet graph"),
        (b"[" * 10**6, "too deeply"),
        (TINY.read_bytes()[:900], "cut short"),
    ]:
        graph.write_bytes(contents)
        assert cause in refusal(graph)


def test_missing_and_misshapen_parameters_are_named(tmp_path):
    graph, params = copy_tiny(tmp_path)
    arrays = read_params(params)
    params.write_bytes(params_bytes({**arrays, "conv_weight": normal(4, 3, 5, 5)}))
    assert "'conv_weight': expected shape (4, None, 3, 3), got (4, 3, 5, 5)" in refusal(graph)
    params.write_bytes(params_bytes({name: a for name, a in arrays.items() if name != "norm_running_var"}))
    assert "missing parameters of tiny-symbol.json: 'norm_running_var'" in refusal(graph)
    params.unlink()
    assert "no tiny-NNNN.params beside it" in refusal(graph)


def test_parameters_cut_at_any_byte_are_refused(tmp_path):
    whole = params_bytes({"arg:a": normal(2, 2), "b": normal(1)})
    for size in range(len(whole)):
        (tmp_path / "p").write_bytes(whole[:size])
        with pytest.raises(td.ModelFileError, match="cut short"):
            read_params(tmp_path / "p")


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("offset", [16, 36, 68], ids=["arrays", "size", "name"])
def test_a_false_size_allocates_nothing(offset, tmp_path):
    graph, params = copy_tiny(tmp_path)
    damaged = bytearray(params_bytes({"a": normal(1)}))
    struct.pack_into("<Q", damaged, offset, 2**30)
    params.write_bytes(damaged)
    assert "bytes are needed" in refusal(graph)
    assert peak_bytes(lambda: refusal(graph)) < 2**20


def test_loading_holds_one_copy_of_the_weights(tmp_path):
    graph = write_graph(tmp_path, node("null", "w"), node("dot", "y", [0, 1]))
    (tmp_path / "net-0000.params").write_bytes(params_bytes({"w": np.ones((1024, 2048))}))
    td.load(graph)
    assert peak_bytes(lambda: td.load(graph)) < 1.1 * 2**23


def test_fuzzed_parameters_load_or_are_refused(tmp_path):
    graph, params = copy_tiny(tmp_path)
    whole, draw, refused = params.read_bytes(), random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            damaged[draw.randrange(len(whole))] = draw.choice([0, 1, 0x7F, 0x80, 0xFF, draw.randrange(256)])
        params.write_bytes(damaged)
        try:
            td.load(graph)
        except td.ModelFileError:
            refused += 1
    assert 0 < refused < 500


def test_fuzzed_graphs_load_or_are_refused(tmp_path):
    graph, draw, refused = tmp_path / "net-symbol.json", random.Random(0), 0
    for case in draw.choices(operator_cases(), k=1500):
        graph.write_text(json.dumps(mutated(case.graph, draw)))
        try:
            td.load(graph, case.params)
        except td.ModelFileError:
            refused += 1
    assert 0 < refused < 1500
