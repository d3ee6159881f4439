"""The commands, run in this process, which spares each of them the import of torch."""

import contextlib
import io
import logging
import sys
from types import SimpleNamespace

import pytest

from heddle import cli


def command(name, *arguments, cwd=".", status=0):
    """Run heddle-NAME, check its exit status, and return its `stdout` and `stderr`."""
    log, out, errors, ended = logging.getLogger("heddle"), io.StringIO(), io.StringIO(), 0
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
    ):
        patch.chdir(cwd)
        patch.setattr(sys, "argv", [f"heddle-{name}", *map(str, arguments)])
        patch.setattr(cli, "tune_process", lambda: None)
        patch.setenv("HYDRA_FULL_ERROR", "1")
        patch.setattr(log, "handlers", [])
        patch.setattr(log, "propagate", True)
        level = log.level
        try:
            getattr(cli, name)()
        except SystemExit as end:
            ended = end.code or 0
        finally:
            log.setLevel(level)
    assert ended == status, errors.getvalue()
    return SimpleNamespace(stdout=out.getvalue(), stderr=errors.getvalue())


def quick(path):
    """The overrides for a run of one step on a graph.yaml."""
    short = "tracking=none", "report.enabled=false", "trainer.max_steps=1"
    return "data=tables", f"data.path={path}", *short
