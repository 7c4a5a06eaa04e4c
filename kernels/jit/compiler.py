"""Turning a kernel's Python function into an object file that loads without LLVM."""

import importlib

import llvmlite.binding as llvm
from llvmlite import ir

from ..arguments.declaration import DECLARATIONS, Declaration
from ..dsl.translator import translate
from .float16 import CONVERSIONS, conversions_module
from .linker import undefined_symbols
from .system import elf_target
from .target import Target

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
llvm.initialize_native_asmparser()


def compile_kernel(module: str, factory: str, unit: Target, options: tuple[object, ...], name: str) -> bytes:
    """Return an object file whose only public symbol is the kernel, called `name`."""
    function = getattr(importlib.import_module(f"..cpu.{module}", __package__), factory)(unit, *options)
    declared = function.__annotations__.get("args")
    declaration = declared if isinstance(declared, Declaration) else None
    if declaration and declaration is not DECLARATIONS.get(f"{module}.{factory}"):
        raise TypeError(
            f"{module}.{factory} takes {declaration.__name__}, which does not list it as a kernel"
        )
    triple, features = elf_target(llvm.get_process_triple(), unit.features)
    machine = llvm.Target.from_triple(triple).create_target_machine(unit.cpu, features, opt=3, jit=True)
    text = ir.Module(name, ir.Context())
    text.data_layout, text.triple = str(machine.target_data), machine.triple
    translate(function, text, name, declaration)
    code = llvm.parse_assembly(str(text))
    code.verify()
    for each in code.functions:
        if not each.is_declaration:
            each.add_function_attribute("nounwind")  # so that the file has no tables for unwinding
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Traced code has its vectors already. Looking for more would only add to the time to compile.
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(code, passes)

    # Only the object file shows every call: code generation adds one for each instruction that is lacking.
    result = machine.emit_object(code)
    if wanted := sorted(undefined_symbols(result) & CONVERSIONS.keys()):
        conversions = llvm.parse_assembly(conversions_module(wanted))
        conversions.data_layout, conversions.triple = code.data_layout, code.triple
        code.link_in(conversions)
        for symbol in wanted:
            code.get_function(symbol).linkage = "internal"
        result = machine.emit_object(code)
    return result
