"""What machine code takes for granted: its sources, the interpreter, the processor and the C library."""

import importlib
import inspect
import platform
import shutil
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from kernel_cases import KERNELS
from support import assert_same, python, run

import treadle as td
from treadle import kernels
from treadle.kernels import Kernel, cache_folder, target
from treadle.kernels.jit.linker import undefined_symbols

FOLDER = Path(kernels.__file__).parent
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="concerns x86 processors")


@pytest.fixture
def copied(tmp_path):
    """Copy the kernels' package, and return the environment in which `import copied` finds it."""
    shutil.copytree(FOLDER, tmp_path / "copied")
    return {"PYTHONPATH": tmp_path, "TREADLE_CACHE_DIR": tmp_path / "cache", "PYTHONDONTWRITEBYTECODE": 1}


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ("", "loaded"),
        ("sys.hexversion += 1 << 16", "compiles"),
        ("importlib.machinery.EXTENSION_SUFFIXES.insert(0, '.free-threaded.so')", "compiles"),
        ("numpy.__version__ += '.post1'", "compiles"),
        ("llvm.get_host_cpu_name = lambda: 'another'; system.processor_identity = lambda: None", "compiles"),
        ("del sys.modules['llvmlite']; sys.path.insert(0, os.environ['OTHER'] + '/llvmlite')", "compiles"),
    ],
)
def test_another_installation_does_not_get_this_one_s_code(tmp_path, change, outcome):
    assert Kernel("replay", "alone").address
    (folder := tmp_path / "llvmlite" / "llvmlite").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "_version.py").write_text("version = '99'")
    script = f"""
        import importlib.machinery, os, sys, numpy, llvmlite.binding as llvm
        from treadle.kernels import Kernel, compiling
        from treadle.kernels.jit import system
        {change}
        with compiling(lambda name: print("compiles") or sys.exit()):
            Kernel("replay", "alone").address
        print("loaded")
    """
    assert python(script, OTHER=tmp_path) == outcome


def test_a_source_counts_however_it_is_imported(tmp_path, copied):
    (tmp_path / "copied" / "inner").mkdir()
    (tmp_path / "copied" / "cpu" / "_odd.py").write_text(
        "def answer(unit):\n"
        "    import copied.inner.number as source\n"
        "    number = source.NUMBER\n"
        "    def kernel(args, tile, scratch):\n"
        "        return number\n"
        "    return kernel\n"
    )
    script = """
        import ctypes, copied
        print(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(copied.Kernel("_odd", "answer").address)(0, 0, 0))
    """
    for number in "56":
        (tmp_path / "copied" / "inner" / "number.py").write_text(f"NUMBER = {number}")
        assert python(script, **copied) == number


def test_code_from_sources_that_changed_under_the_process_is_not_stored(tmp_path, copied):
    script = """
        import copied, pathlib
        odd = pathlib.Path(copied.__file__).parent / "cpu" / "_odd.py"
        source = "def kernel(a, b, c): return 2\\ndef two(unit): return kernel"
        with copied.compiling(lambda name: odd.write_text(source)):
            print(bool(copied.Kernel("_odd", "two").address))
    """
    assert python(script, **copied) == "True"
    assert not list(tmp_path.glob("cache/*.kernel"))


def test_every_kernel_is_among_the_cases():
    modules = [
        importlib.import_module(".".join([kernels.__name__, *path.relative_to(FOLDER).with_suffix("").parts]))
        for path in FOLDER.glob("cpu/**/[a-z]*.py")
    ]
    factories = {
        (module.__name__.partition(".cpu.")[2], name)
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if list(function.__annotations__.items())[:1] == [("unit", kernels.Target)]
        and function.__annotations__["return"] is not int
        and not name.startswith("_")
    }
    assert factories == {case[:2] for case in KERNELS}


def test_numba_s_settings_change_no_byte_of_any_kernel_and_stay_as_they_are(tmp_path):
    flags = "DISABLE_JIT BOUNDSCHECK DEBUGINFO DEBUG_JIT DEBUG_NRT EXTEND_VARIABLE_LIFETIMES SLP_VECTORIZE"
    settings = {f"NUMBA_{name}": 1 for name in flags.split()}
    settings |= {"NUMBA_OPT": 0, "NUMBA_CPU_NAME": "generic", "NUMBA_ENABLE_AVX": 0}
    script = """
        from kernel_cases import KERNELS
        from treadle.kernels import Kernel
        assert all(Kernel(*case).address for case in KERNELS)
        import numba
        print(numba.config.DISABLE_JIT, int(numba.config.OPT))
    """
    tests = Path(__file__).parents[1]
    assert python(script, PYTHONPATH=tests, TREADLE_CACHE_DIR=tmp_path, **settings) == "1 0"
    assert all(Kernel(*case).address for case in KERNELS)
    made = list(tmp_path.glob("*.kernel"))
    assert len(made) == len(KERNELS)
    assert [
        path.name for path in made if path.read_bytes() != (cache_folder() / path.name).read_bytes()
    ] == []


@pytest.mark.posix
def test_a_call_that_the_process_cannot_supply_is_an_error_whether_compiled_or_cached(tmp_path, copied):
    (tmp_path / "copied" / "cpu" / "_odd.py").write_text(
        "from ..dsl.simd import call\n"
        "from ..dsl.trace import traced\n"
        "def calls(unit):\n"
        "    version = traced(lambda x: x.like(call('LLVMPY_GetVersionInfo', x.value.type)))\n"
        "    def kernel(args, tile, scratch):\n"
        "        return version(tile)\n"
        "    return kernel\n"
    )
    script = """
        import ctypes, os, copied, llvmlite.binding as llvm
        if os.environ["SUPPLY"]:
            ctypes.CDLL(llvm.ffi.lib._name, ctypes.RTLD_GLOBAL)
        try:
            print(bool(copied.Kernel("_odd", "calls").address))
        except RuntimeError as error:
            print(error)
    """
    assert python(script, SUPPLY="yes", **copied) == "True"
    assert len(list(tmp_path.glob("cache/*.kernel"))) == 1
    assert "calls LLVMPY_GetVersionInfo" in python(script, SUPPLY="", **copied)


def test_undefined_symbols_include_those_of_code_generation():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly("""
        declare double @outside(double)
        define double @inside(double %x) {
            %y = call double @outside(double %x)
            %z = frem double %x, %y
            ret double %z
        }
    """)
    machine = llvm.Target.from_triple(
        f"{llvm.get_process_triple().split('-')[0]}-linux-gnu"
    ).create_target_machine()
    assert undefined_symbols(machine.emit_object(module)) == {"outside", "fmod"}


@pytest.fixture
def oldest_x86(monkeypatch):
    monkeypatch.setenv("TREADLE_VECTORS", "sse")
    assert (target().cpu, target().features) == ("x86-64", "") or not llvm.get_host_cpu_features()["avx2"]


def assert_same_bits(actual, expected):
    assert_same(actual, expected)
    assert_same(np.signbit(actual), np.signbit(expected))


@on_x86
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float16_converts_exactly_without_f16c(oldest_x86, dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = halves.astype(dtype)
        ties = np.append((wide[:-1] + wide[1:]) / 2, np.array([65520, -65520, 1e30, 1e-30], dtype))
        ties = ties[~np.isnan(ties)]
        values = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        expected = values.astype(np.float16)
    assert_same_bits(run(lambda x: x.astype(dtype), halves), wide)
    assert_same_bits(run(lambda x: x.astype("float16"), values), expected)


@on_x86
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_rounding_and_arithmetic_need_neither_sse4_nor_fma(oldest_x86, dtype):
    x = (np.arange(-2001, 2002) / 4).astype(dtype)
    results = run(lambda v: [td.sym.floor(v), td.sym.ceil(v), td.sym.rint(v), v * 3 + v, v.max()], x)
    for result, expected in zip(
        results, [np.floor(x), np.ceil(x), np.rint(x), x * 3 + x, x.max()], strict=True
    ):
        assert_same_bits(result, expected)


@on_x86
def test_a_width_that_the_processor_lacks_is_refused(tmp_path):
    script = """
        import llvmlite.binding as llvm, treadle as td
        features = llvm.get_host_cpu_features()
        features.update(avx2=False, avx512bw=False)
        llvm.get_host_cpu_features = lambda: features
        try:
            td.nd.exp([1.0]).numpy()
        except ValueError as error:
            print(error)
    """
    assert python(script, TREADLE_VECTORS="avx2", TREADLE_CACHE_DIR=tmp_path).endswith("are sse, neon")
