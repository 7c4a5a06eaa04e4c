"""The docs' code runs, the examples that need no download run, and the generated files are current."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from renew import GENERATED
from support import assert_same

import treadle as td

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", text):
        assert (ROOT / path).exists(), path
    monkeypatch.chdir(tmp_path)
    exec(
        compile("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), page, "exec"),
        {"__name__": "__main__"},
    )


def example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_quickstart(monkeypatch, capsys):
    names = example("quickstart.py", monkeypatch)
    np.testing.assert_allclose(names["deviations"].ravel(), names["batch"].std(axis=1), rtol=1e-6)
    assert re.search(r"multinomial.*region\[.*lower bound", capsys.readouterr().out, re.DOTALL)


def test_heat(monkeypatch):
    expected, result = example("heat.py", monkeypatch, "--size", "150", "--steps", "20")["results"]
    np.testing.assert_array_equal(result, expected)
    assert 0 < result[5, 75] < 100


def test_custom_backend(monkeypatch):
    names = example("custom_backend.py", monkeypatch)
    np.testing.assert_allclose(names["executor"].run()[0], [100, 99.9995, 100 * np.log(2)], rtol=1e-6)


def test_train_digits_reaches_97_percent_with_the_same_weights_on_both_engines(monkeypatch, capsys, tmp_path):
    for name, engine in (
        ("naive", td.engine.NaiveEngine()),
        ("threaded", td.engine.ThreadedEngine(workers=3)),
    ):
        with engine:
            example("train_digits.py", monkeypatch, "--save", str(tmp_path / f"{name}.safetensors"))
        assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) >= 97
    naive, threaded = (td.load(tmp_path / f"{name}.safetensors").params for name in ("naive", "threaded"))
    for name, array in naive.items():
        assert_same(threaded[name], array.numpy())


@pytest.mark.parametrize("path", GENERATED)
def test_a_generated_file_is_current(path):
    assert (ROOT / path).read_text(encoding="utf-8") == GENERATED[path](), "run `python tests/renew.py`"
