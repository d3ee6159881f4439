"""Helpers that are linked into a kernel as plain LLVM code, and optimised only there.

`numba.njit` optimises every function and makes machine code for it, and then does so again in each
caller. A helper five calls deep would be compiled six times.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import codegen, compiler
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable


class _HelperLibrary(codegen.JITCodeLibrary):
    """One function as Numba lowers it. What it calls is only listed, for a kernel to link."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def finalize(self) -> None:
        self._finalized = True

    def with_callees(self) -> list[Any]:
        """Each comes after a caller, because the linker takes only what is called so far."""
        return [*dict.fromkeys([self, *self._linking_libraries])]


class _OnePassLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class WithoutCounting(compiler.Compiler):
    """For a kernel that counts no references. It needs neither of the two rounds of optimisation
    with which Numba prepares to remove that counting."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _OnePassLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


@functools.cache
def lowered(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    """Numba's `CompileResult` for these types of arguments, without machine code."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    # Helpers never allocate, so they can do without the atomic counting of array references.
    flags.nrt, flags.error_model = False, "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _HelperLibrary(target.codegen(), function.__qualname__)
    return compiler.compile_extra(typing, target, function, kinds, None, flags, {}, library)


def helper(function: Callable[..., Any]) -> Any:
    """Let kernels call a function. It cannot allocate, call itself or have default arguments."""

    @functools.wraps(function)
    def signature_for(*kinds: Any) -> Any:
        return lowered(function, kinds).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = lowered(function, signature.args)
        context.add_linking_libs(result.library.with_callees())
        return context.call_internal(builder, result.fndesc, result.signature, args)

    type_callable(function)(lambda _: signature_for)
    return function
