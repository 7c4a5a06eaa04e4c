"""Ops are imported when they are first needed, and a saved plan needs few."""

import sys
import threading

import pytest
from support import normal, python

import treadle as td
from treadle.graph import Op
from treadle.graph.registry import Registry
from treadle.sym import Variable


@pytest.mark.posix
def test_each_op_can_be_the_first_that_a_process_asks_for():
    script = """
        import os, warnings, treadle.ops
        from treadle.graph.registry import registry, retired_ops
        warnings.simplefilter("ignore")
        for ops in registry, retired_ops:
            for home in set(ops.homes.values()):
                if not os.fork():
                    os._exit(any(ops[name].name != name for name in ops if ops.homes[name] == home))
                assert os.wait()[1] == 0, home
        print(len(registry))
    """
    assert int(python(script)) > 250


def test_no_thread_gets_an_op_whose_module_is_still_running(tmp_path, monkeypatch):
    ops, defined, may_end, found = Registry(), threading.Event(), threading.Event(), []
    monkeypatch.setattr(Op, "define_slowly", lambda: (ops.add(Op("x")), ops["x"], defined.set()), False)
    monkeypatch.setattr(Op, "pause", may_end.wait, False)
    (tmp_path / "slow_ops.py").write_text("from treadle.graph import Op; Op.define_slowly(); Op.pause()")
    monkeypatch.syspath_prepend(tmp_path)
    ops.homes["x"] = "slow_ops"
    first, second = (threading.Thread(target=lambda: found.append(ops["x"].name)) for _ in range(2))
    first.start()
    assert defined.wait(60)
    second.start()
    second.join(0.2)
    early = list(found)
    may_end.set()
    first.join()
    second.join()
    del sys.modules["slow_ops"]
    assert (early, found) == ([], ["x", "x"]) and "y" not in ops


def test_a_saved_plan_runs_without_the_backend_and_the_other_ops(tmp_path):
    y = td.sym.lrn(td.sym.conv2d(Variable("x", ("n", 128, "h", "w")), Variable("w"), padding=1), 3)
    td.Model(td.sym.softmax(y.mean((2, 3))), w=normal(256, 128, 3, 3)).save(tmp_path / "m.safetensors")
    script = f"""
        import sys, numpy as np, treadle as td
        x = np.linspace(0, 0.01, 128 * 144, dtype="f4").reshape(1, 128, 12, 12)
        print(td.load({str(tmp_path / "m.safetensors")!r}).run(x)[0].tolist())
        print([f"treadle.{{name}}" in sys.modules for name in ("subgraph.cpu.backend", "ops.functions")])
        assert "treadle.executor.array.fusion.terms" not in sys.modules
    """
    settings = {"TREADLE_SAVE_PLANS": "1", "TREADLE_CACHE_DIR": tmp_path}
    (lowered, first), (restored, second) = (python(script, **settings).splitlines() for _ in range(2))
    assert lowered == restored and (first, second) == ("[True, True]", "[False, False]")


def test_methods_have_their_ops_docstrings_whatever_has_been_imported():
    assert td.nd.cumsum.__doc__ in python("import treadle as td; print(td.array([1]).cumsum.__doc__)")
