"""The engine's examples, run small."""

import json
import random
import runpy
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize(("size", "tile"), [(1, 4), (64, 16), (70, 16)])
def test_cholesky_matches_numpy_in_place(engine, size, tile):
    factor = np.random.default_rng(size).normal(size=(size, 2 * size))
    matrix = factor @ factor.T
    expected = np.linalg.cholesky(matrix)
    load("cholesky")["cholesky"](matrix, tile)
    np.testing.assert_allclose(matrix, expected, atol=1e-11)


def test_cholesky_reports_an_indefinite_matrix(engine):
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        load("cholesky")["cholesky"](np.diag([1.0] * 10 + [-1.0] * 10), 4)


async def test_the_pipeline_matches_a_plain_loop(engine, tmp_path):
    rng = random.Random(0)
    contents = {tmp_path / f"{size}": bytes(rng.choices(b"abc", k=size)) for size in (0, 1, 256, 9000)}
    for path, data in contents.items():
        path.write_bytes(data)
    sizes = await load("trio_pipeline")["compressed_sizes"](list(contents), block=256)
    for path, data in contents.items():
        assert sizes[path] == sum(len(zlib.compress(data[at : at + 256])) for at in range(0, len(data), 256))


@pytest.mark.parametrize(
    ("name", "arguments", "ops"),
    [
        ("cholesky", ["--size", "48", "--tile", "16"], {"factor_diagonal", "solve", "update"}),
        ("trio_pipeline", [__file__], {"read", "compress", "tally"}),
    ],
)
def test_an_example_prints_its_profile_and_saves_a_trace(name, arguments, ops, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments, "--trace", str(tmp_path / "trace.json")])
    load(name)["main"]()
    assert ops <= set(capsys.readouterr().out.split())
    assert ops <= {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
