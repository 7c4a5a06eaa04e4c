"""treadle bench over ranges of sizes, treadle run --fetch, and names in treadle inspect."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from support import assert_same

import treadle as td
from treadle.cli.main import main

TEXT = """
    <ir_version: 8, opset_import: ["" : 17]>
    masked (float[batch, length] ids, float[batch, length] mask) => (float[batch, length] y) {
        minus = Neg (ids)
        y = Mul (minus, mask)
    }
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(TEXT), "model.onnx")
    a, b = td.sym.Variable("a"), td.sym.Variable("b")
    td.Model(a + b).save("unnamed.safetensors")


@pytest.fixture
def treadle(capsys):
    def call(line):
        assert main(line.split()) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return call


@pytest.fixture
def fed(monkeypatch):
    """The shapes of each run's inputs."""
    shapes, run = [], td.Executor.run

    def watched(self, inputs):
        shapes.append([array.shape for array in inputs.values()])
        return run(self, inputs)

    monkeypatch.setattr(td.Executor, "run", watched)
    return shapes


def test_other_inputs_follow_a_range_by_name_in_a_seeded_stream(treadle, fed):
    report = treadle("bench model.onnx --shape ids=2,3:5 --runs 30 --json")
    assert all(ids == mask for ids, mask in fed)
    assert {ids for ids, _ in fed} == {(2, 3), (2, 4), (2, 5)}
    assert (report["runs"], report["shapes"]) == (30, 3)
    assert report["inputs"][1]["ranges"] == [{"axis": 1, "low": 3, "high": 5}]
    assert "float32[2, 3:5]" in treadle("bench model.onnx --shape ids=2,3:5 --runs 30")
    assert fed[:31] == fed[31:]


def test_equal_ranges_agree_between_inputs_and_not_within_one(treadle, fed):
    treadle("bench unnamed.safetensors --shape a=2:3,2:3 --shape b=2:3,2:3 --runs 30")
    assert all(a == b for a, b in fed)
    assert len({a for a, _ in fed}) == 4


def test_other_inputs_follow_a_file_or_a_fixed_shape(treadle, fed):
    np.save("ids.npy", np.ones((2, 3)))
    treadle("bench model.onnx --input ids=ids.npy --runs 1")
    treadle("bench model.onnx --shape mask=2,3 --runs 1")
    assert fed == [[(2, 3), (2, 3)]] * 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench model.onnx --shape ids=1,9:8", "lower end first"),
        ("bench model.onnx --shape ids=1,8:", "ids=1,8:256"),
        ("bench model.onnx --shape ids=1,2:3:4", "ids=1,8:256"),
        ("inspect model.onnx --shape ids=1,8:9", "only bench takes a range"),
    ],
)
def test_bad_ranges(line, message, capsys):
    with pytest.raises(SystemExit):
        main(line.split())
    assert message in capsys.readouterr().err


def test_bench_lists_time_by_node(treadle):
    assert "\nnode " in treadle("bench model.onnx --shape ids=2,3 --runs 1 --nodes")
    rows = treadle("bench model.onnx --shape ids=2,3 --runs 1 --nodes --backend none --json")["profile"]
    assert {"minus", "y"} <= {row["node"] for row in rows}


def test_run_fetches_values_by_name(treadle, capsys):
    ids = np.ones((2, 3), "float32")
    np.save("ids.npy", ids)
    treadle("run model.onnx --input ids=ids.npy --fetch minus --output out.npy")
    assert_same(np.load("out.npy"), -ids)
    treadle("run model.onnx --each ids.npy --fetch minus --fetch ids --output results")
    with np.load("results/ids.npz") as results:
        assert list(results) == ["minus", "ids"]
    assert main(["run", "model.onnx", "--fetch", "minos"]) == 1
    assert "did you mean 'minus'" in capsys.readouterr().err


def test_inspect_shows_the_names_of_sizes(treadle):
    assert "%ids: float32[batch, length]" in treadle("inspect model.onnx")
    assert "float32[2, 3]  declared as float32[batch, length]" in treadle(
        "inspect model.onnx --shape ids=2,3"
    )
    assert treadle("inspect model.onnx --json")["outputs"][0]["size_names"] == ["batch", "length"]
