"""A short way through numba: from a Python function to LLVM's text, and no further.

numba's own way optimises each function and makes machine code of it, then does both again in every caller.
Here LLVM sees a kernel once, with its helpers. The passes for arrays, closures and objects are left out.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

_TYPING, _MACHINE = cpu_target.typing_context, cpu_target.target_context
_ARGUMENTS = (types.CPointer(types.int64), types.int64, types.int64)
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = PassManager("kernel")
        for step in _PASSES:
            manager.add_pass(step)
        manager.finalize()
        return [manager]


class _Texts(CodeLibrary):
    """The modules of a function and of all that it calls, each once."""

    def __init__(self, name: str) -> None:
        super().__init__(_MACHINE.codegen(), name)
        self.texts: dict[str, None] = {}

    def add_ir_module(self, module: Any) -> None:
        self.texts[str(module)] = None

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, _Texts):
            self.texts.update(library.texts)
        elif library is not rtsys.library:  # a built-in, such as `min`, that numba compiled its own way
            self.texts[library.get_llvm_str()] = None

    def finalize(self) -> None:
        pass

    get_function = get_llvm_str = get_asm_str = None


@global_compiler_lock
def translate(function: Callable[..., Any], kinds: Sequence[Any], result: Any = None) -> Any:
    """Return numba's record of a function compiled for these types. `library.texts` holds its code."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.boundscheck = "numpy", False
    library = _Texts(function.__name__)
    return compiler.compile_extra(
        _TYPING, _MACHINE, function, tuple(kinds), result, flags, {}, library, _Pipeline
    )


@global_compiler_lock
def kernel_modules(function: Callable[..., Any], name: str) -> list[str]:
    """Return the modules of a kernel whose C entry point is `name`. If it raises, it returns 1."""
    kernel = translate(function, _ARGUMENTS, types.int64)
    module, word = _MACHINE.create_module(name), ir.IntType(64)
    entry = ir.Function(module, ir.FunctionType(word, [word.as_pointer(), word, word]), name)
    builder = ir.IRBuilder(entry.append_basic_block())
    status, result = _MACHINE.call_internal_no_propagate(builder, kernel.fndesc, kernel.signature, entry.args)
    builder.ret(builder.select(status.is_error, word(1), result))
    return [str(module), *kernel.library.texts]
