import signal
import sys

import pytest
from support import python

from treadle.host.imports import LateModule


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "imported_late.py").write_text
    sys.modules.pop("imported_late", None)


def test_a_module_is_imported_when_a_name_is_first_read(write_module):
    write_module("answer = 42")
    module = LateModule("imported_late")
    assert not hasattr(module, "__wrapped__") and "imported_late" not in sys.modules
    assert module.answer == 42 and not hasattr(module, "question")


def test_ctrl_c_waits_for_the_end_of_an_import(write_module):
    write_module(f"import signal; signal.raise_signal({signal.SIGINT}); answer = 42")
    with pytest.raises(KeyboardInterrupt):
        LateModule("imported_late").answer  # noqa: B018
    assert sys.modules["imported_late"].answer == 42


def test_threads_may_each_begin_with_another_kind_of_op():
    script = """
        import sys, threading, numpy as np, treadle as td
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        data = np.arange(6.0)
        uses = [
            lambda x: x + 1, lambda x: x[x > 2], lambda x: x.sum(), lambda x: x.copy(), lambda x: x.argsort(),
            lambda x: x[1:], np.gradient, np.sqrt,
        ]
        arrays, barrier = [td.array(data) for _ in uses], threading.Barrier(len(uses))
        def check(use, x):
            barrier.wait()
            return np.array_equal(np.asarray(use(x)), use(data))
        print(all(ThreadPoolExecutor(len(uses)).map(check, uses, arrays)))
    """
    assert python(script) == "True"
