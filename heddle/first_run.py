"""On the first run, a second process compiles the usual kernels. This imports no torch.

It starts with those that a run needs last, so the two processes meet in the middle. They share only
the cache and its locks: whatever the second one fails to compile, the run compiles itself.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, Popen

import xxhash

from heddle.runtime.files import cache_root, chosen_cache_root
from heddle.runtime.helper_process import start_module
from heddle.runtime.host import memory_limit
from heddle.runtime.imports import uncollected
from heddle.runtime.threads import core_budget

LEAST_MEMORY = 3_000_000_000  # The second process takes about 500 MB.


def _has_room() -> bool:
    one_core = core_budget() == 1 or os.environ.get("OMP_NUM_THREADS") == "1"
    return not one_core and memory_limit() >= LEAST_MEMORY


def _start(command: str) -> tuple[Popen[bytes], Path] | None:
    """The second process, and the file which says that these kernels have had their first run."""
    digest = xxhash.xxh3_64(sys.version.encode())
    for file in sorted(Path(__file__).parent.glob("ops/cpu/*.py")):
        digest.update(file.read_bytes())
    name = Path("kernels", f"{digest.hexdigest()}.started")
    if (chosen_cache_root() / name).exists() or not _has_room():
        return None
    mark = cache_root() / name
    mark.parent.mkdir(exist_ok=True)
    mark.touch(exist_ok=False)  # Of the commands that start together, only one gets past this.
    return start_module(__name__, command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL), mark


@contextmanager
def compiling_ahead(command: str) -> Iterator[None]:
    """`command` is "train" or "predict". The second process ends with this block at the latest."""
    started = None
    with suppress(OSError):
        started = _start(command)
    if not started:
        yield
        return
    process, mark = started
    try:
        yield
    except BaseException:
        if process.poll() is None:  # After `--help` or a typo, the next run is still the first.
            with suppress(OSError):
                mark.unlink()
        raise
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    with uncollected():
        from heddle.ops.cpu.usual import compile_usual

    compile_usual(sys.argv[1])
