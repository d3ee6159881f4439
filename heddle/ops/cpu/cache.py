"""Compiled kernels on disk: one file for each kernel, signature and processor.

Numba's own cache does not serve here. It ignores a folder that it cannot write in, it runs damaged
machine code unchecked, and its key misses an edit to a helper in another file.
"""

import functools
import gc
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numba
import xxhash
from filelock import FileLock
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from heddle.runtime.files import atomic_write, cache_root, chosen_cache_root

DIGEST_BYTES = 16


def kernel_folder() -> Path:
    """Where newly compiled kernels go."""
    return cache_root() / "kernels"


def keep_on_disk(dispatcher: Any, name: str) -> None:
    """Make a Numba function load its machine code from the cache, and save it there."""
    dispatcher._cache = cache = _KernelCache(dispatcher.py_func, name)
    compile_or_load = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        # Ranks start together. Under a kernel's lock, one process compiles it for all.
        with ExitStack() as stack:
            if not cache.read(signature, dispatcher.targetctx.codegen()):
                with suppress(OSError):
                    stack.enter_context(FileLock(kernel_folder() / f"{name}.lock"))
                if gc.isenabled():  # Its passes would free little: the compiler's objects live on.
                    gc.disable()
                    stack.callback(gc.enable)
            return compile_or_load(signature)

    dispatcher.compile = compile_once


class _KernelCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._folder, self._name = _version(function.__module__), name

    def _file(self, signature: Any, codegen: Any) -> Path:
        key = tuple(map(str, signature)), codegen.magic_tuple(), sys.implementation.cache_tag
        return Path(self._folder, f"{self._name}-{xxhash.xxh3_64_hexdigest(repr(key).encode())}")

    def read(self, signature: Any, codegen: Any) -> bytes | None:
        """The stored code, if it is undamaged. The user's cache comes first, even if read-only."""
        for root in (chosen_cache_root, cache_root):
            with suppress(OSError):
                stored = (root() / "kernels" / self._file(signature, codegen)).read_bytes()
                if xxhash.xxh3_128_digest(code := stored[DIGEST_BYTES:]) == stored[:DIGEST_BYTES]:
                    return code
        return None

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # `refresh` would also import all that only the compiler needs.
        code = self.read(signature, context.codegen())
        return code and compiler.CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # Such code holds addresses of this process.
            return
        code = serialize.dumps(result._reduce())
        with suppress(OSError):  # On a full disk, the next run compiles again.
            path = kernel_folder() / self._file(signature, result.codegen)
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as scratch:
                scratch.write_bytes(xxhash.xxh3_128_digest(code) + code)


@functools.cache
def _version(module: str) -> str:
    """A digest of Numba's version, a module of this folder, and those here that it imports."""
    digest, folder = xxhash.xxh3_64(numba.__version__.encode()), Path(__file__).parent
    files = [folder / f"{module.rpartition('.')[2]}.py"]
    for file in files:
        source = file.read_text()
        digest.update(source.encode())
        imports = " ".join(re.findall(rf"^from {__package__}(.*)", source, re.MULTILINE))
        named = {folder / f"{word}.py" for word in re.findall(r"\w+", imports)}
        files += sorted(other for other in named - set(files) if other.exists())
    return digest.hexdigest()
