"""Calling a function in another process, so that this one keeps its file locks.

On POSIX, closing any descriptor of a file drops every lock that the process has on that file. If
the calling program has a SQLite or DuckDB database open, even a look at its first bytes would let
other programs write under it, or delete its log. On macOS, trees are fitted in a helper too.

`multiprocessing` does not serve: it either copies a process that has threads, or runs the user's
script again.
"""

import atexit
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from subprocess import PIPE, Popen
from typing import Any, TypeVar

from heddle.runtime.errors import HeddleError

T = TypeVar("T")

_idle: list[Popen[bytes]] = []  # Kept for later calls, since one takes a second to start.


def call_in_helper(function: Callable[..., T], *arguments: Any) -> T:
    """The function must be importable, and any path absolute. What it raises is raised here."""
    helper = _take_helper()
    assert helper.stdin and helper.stdout
    try:
        pickle.dump((function, arguments), helper.stdin)
        helper.stdin.flush()
        result, error = pickle.load(helper.stdout)
    except BaseException as failure:
        _end(helper)
        if isinstance(failure, EOFError | BrokenPipeError | pickle.UnpicklingError):
            raise HeddleError(
                "The process that read the database or fitted the trees was ended, perhaps for "
                "lack of memory. Use fewer rows or columns, or more memory."
            ) from failure
        raise
    _idle.append(helper)
    if error:
        raise error
    return result


def _take_helper() -> Popen[bytes]:
    with suppress(IndexError):
        while (helper := _idle.pop()).poll() is not None:
            _end(helper)
        return helper
    return start_module(__name__, stdin=PIPE, stdout=PIPE)


def start_module(module: str, *arguments: str, **streams: Any) -> Popen[bytes]:
    """Run a module in a new Python, which finds the same packages as this one."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    if torch := sys.modules.get("torch"):  # On macOS, LightGBM needs an OpenMP and brings none.
        env.setdefault("DYLD_FALLBACK_LIBRARY_PATH", f"{torch.__path__[0]}/lib")
    return Popen([sys.executable, "-P", "-m", module, *arguments], env=env, **streams)


def _end(helper: Popen[bytes]) -> None:
    with suppress(BrokenPipeError), helper:
        helper.kill()


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.pop())


def _answer_calls() -> None:
    """The helper's loop, which ends when the calling process does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller to handle.
    with suppress(EOFError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # What a library prints must not get among the answers.
        while True:
            pickle.dump(_outcome(*pickle.load(sys.stdin.buffer)), answers, protocol=5)
            answers.flush()


def _outcome(function: Callable[..., Any], arguments: Any) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except Exception as error:
        if not isinstance(error, HeddleError):
            error.add_note(f"In the helper process:\n{traceback.format_exc()}")
        return None, error


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # Two callers cannot share a helper's pipes.

if __name__ == "__main__":
    _answer_calls()
