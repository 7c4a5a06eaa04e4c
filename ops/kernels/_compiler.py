"""Turning a kernel's Python function into an object file that loads without numba."""

import ctypes
import importlib
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types

from ._target import Target

_SIGNATURE = types.int64(types.CPointer(types.int64), types.int64, types.int64)


def compile_kernel(module: str, factory: str, unit: Target, options: tuple[Any, ...], name: str) -> bytes:
    """Return an object file whose only public symbol is the kernel, called `name`."""
    function = getattr(importlib.import_module(f"{__package__}.{module}"), factory)(unit, *options)
    function.__name__ = function.__qualname__ = name
    compiled = numba.cfunc(_SIGNATURE, error_model="numpy", forceinline=True, boundscheck=False)(function)

    code = llvm.parse_assembly(compiled.inspect_llvm())
    for symbol in (*code.functions, *code.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = name
            symbol.linkage = "external"
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=unit.cpu, features=unit.features, opt=3, jit=True
    )
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(code, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))

    # A symbol that only numba's runtime supplies would crash the first process that loads this from disk.
    process = ctypes.CDLL(None)
    for symbol in code.functions:
        if (
            symbol.is_declaration
            and not symbol.name.startswith("llvm.")
            and not hasattr(process, symbol.name)
        ):
            raise RuntimeError(f"kernel {factory} needs {symbol.name}: it may not raise or allocate")
    return machine.emit_object(code)
