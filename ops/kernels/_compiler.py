"""Turning a kernel's Python function into an object file that loads without numba."""

import ctypes
import importlib
from typing import Any

import llvmlite.binding as llvm

from ._pipeline import kernel_modules
from ._target import Target


def compile_kernel(module: str, factory: str, unit: Target, options: tuple[Any, ...], name: str) -> bytes:
    """Return an object file whose only public symbol is the kernel, called `name`."""
    function = getattr(importlib.import_module(f"{__package__}.{module}"), factory)(unit, *options)
    code, *others = map(llvm.parse_assembly, kernel_modules(function, name))
    for other in others:
        code.link_in(other)
    code.verify()
    for symbol in (*code.functions, *code.global_variables):
        if symbol.name != name and not symbol.is_declaration:
            symbol.linkage = "internal"
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=unit.cpu, features=unit.features, opt=3, jit=True
    )
    code.data_layout = str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Traced code has its vectors already. Looking for more would only add to the time to compile.
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(code, passes)

    # A symbol that only numba's runtime supplies would crash the first process that loads this from disk.
    process = ctypes.CDLL(None)
    for symbol in code.functions:
        if (
            symbol.is_declaration
            and not symbol.name.startswith("llvm.")
            and not hasattr(process, symbol.name)
        ):
            raise RuntimeError(f"kernel {factory} needs {symbol.name}: it may not allocate")
    return machine.emit_object(code)
