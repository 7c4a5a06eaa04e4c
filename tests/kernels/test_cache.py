import shutil
from pathlib import Path

import pytest
from support import finish, python, start_python

import treadle.kernels

COMPUTE = """
    import sys, treadle as td
    result = td.nd.exp([1.0]).astype("float64").item()
    print(round(result, 3), "numba" in sys.modules or "llvmlite" in sys.modules)
"""


def test_imports_are_lazy():
    script = """
        import sys, treadle as td
        td.engine.get().push(int).result()
        print("numpy" in sys.modules)
        td.sym.exp(td.sym.Variable("x"))
        print("numba" in sys.modules, "llvmlite" in sys.modules)
    """
    assert python(script).split() == ["False"] * 3


def test_four_processes_share_an_empty_cache_and_damage_is_repaired(tmp_path):
    processes = [start_python(COMPUTE, TREADLE_CACHE_DIR=tmp_path) for _ in range(4)]
    assert {finish(process).split()[0] for process in processes} == {"2.718"}
    assert python(COMPUTE, TREADLE_CACHE_DIR=tmp_path) == "2.718 False"
    first, second, *_ = sorted(tmp_path.glob("*.kernel"))
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:200])
    assert python(COMPUTE, TREADLE_CACHE_DIR=tmp_path) == "2.718 True"
    assert python(COMPUTE, TREADLE_CACHE_DIR=tmp_path) == "2.718 False"


@pytest.mark.posix
def test_with_nowhere_to_write(tmp_path):
    (tmp_path / "file").touch()  # nothing can be made below a file, even by root
    script = f"""
        import os, pwd
        os.chdir({str(tmp_path)!r})
        pwd.getpwuid = {{}}.__getitem__
        {COMPUTE.replace(chr(10), chr(10) + "    ")}
    """
    nowhere = {"TREADLE_CACHE_DIR": None, "XDG_CACHE_HOME": None, "PYTHONDONTWRITEBYTECODE": 1}
    processes = [start_python(script, HOME=home, **nowhere) for home in (tmp_path / "file", None)]
    assert [finish(process) for process in processes] == ["2.718 True"] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_editing_a_helper_compiles_the_kernel_again(tmp_path):
    shutil.copytree(Path(treadle.kernels.__file__).parent, tmp_path / "copied")
    script = """
        import ctypes, numpy as np, copied
        formula = (("float32", False),), (("sigmoid(a)", ((0, "float32"),), "float32"),), ((1, "float32"),)
        address = copied.Kernel("elementwise", "rows", *formula).address
        kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(address)
        x = np.zeros(1, np.float32)
        args = np.array([1, 1, *[x.ctypes.data, 1, 0] * 2])
        kernel(args.ctypes.data, 0, 0)
        print(x[0])
    """
    environment = {
        "PYTHONPATH": tmp_path,
        "TREADLE_CACHE_DIR": tmp_path / "cache",
        "PYTHONDONTWRITEBYTECODE": 1,
    }
    assert python(script, **environment) == "0.5"
    helper = tmp_path / "copied" / "dsl" / "math.py"
    helper.write_text(helper.read_text().replace("scale, 2.0**64)\n", "scale, 3 * 2.0**64)\n"))
    assert python(script, **environment) == "0.25"
