"""Installing the peers, each in an environment of its own, and running a side in one."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
import torch

from heddle.runtime.files import cache_root
from heddle.runtime.threads import SPINS, core_budget

# Importing Heddle may have set this. A peer or a release must run with its own default.
if os.environ.get("GOMP_SPINCOUNT") == str(SPINS):
    del os.environ["GOMP_SPINCOUNT"]

SIDES = Path(__file__).parent / "sides"
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
# pyg-lib is not on PyPI. DGL's last release there needs an old torch.
# relbench 2.1.2 is the last release that builds its F1 database from the raw files.
CONDA = {"pyg": ["pyg-lib", "pytorch=*=cpu*"], "dgl": []}
PIP = {
    "pyg": "torch-geometric==2.8.1 relbench==2.1.2 pytorch-frame==0.3.0 pandas==2.3.3",
    "dgl": "torch==2.2.1 numpy<2 dgl==2.1.0 torchdata==0.7.1 pandas pydantic pyyaml setuptools",
}


def python_of(library: str) -> str:
    if library not in PIP:
        return sys.executable
    folder = cache_root() / "peers" / library
    python, ready = str(folder / "bin" / "python"), folder / "ready"
    if not ready.exists() or ready.read_text() != PIP[library]:
        if not shutil.which("micromamba"):
            sys.exit("The peers are installed with micromamba, which is not on the PATH.")
        create = ["micromamba", "create", "-qy", "-p", str(folder), "-c", "conda-forge"]
        subprocess.run([*create, "python=3.11", "pip", *CONDA[library]], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PIP[library].split()], check=True)
        ready.write_text(PIP[library])
    return python


def _command_and_env(
    library: str, script: str | Path, arguments: tuple[Any, ...], tuned: bool
) -> tuple[list[str], dict[str, str]]:
    command = [python_of(library), str(SIDES / script), *map(str, arguments)]
    env = os.environ | {"DGLBACKEND": "pytorch"} | (KEEP_FREED_MEMORY if tuned else {})
    return command, env


def run_side(
    library: str,
    script: str | Path,
    *arguments: Any,
    tuned: bool = False,
    tree: Path | None = None,
) -> Any:
    """The JSON that the script prints last.

    `tuned` gives a peer Heddle's allocator settings. `tree` is the checkout to import Heddle from.
    """
    command, env = _command_and_env(library, script, arguments, tuned)
    env |= {"PYTHONPATH": str(tree)} if tree else {}
    job = subprocess.run(command, env=env, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{job.stderr}")
    return json.loads(job.stdout.splitlines()[-1]) if job.stdout else None


@contextmanager
def started_side(
    library: str, script: str, *arguments: Any, tuned: bool = False
) -> Iterator[tuple[Any, Callable[[str, int, int], list[float]]]]:
    """For a side that calls `take_turns`: its first report, and what times some of its calls."""
    command, env = _command_and_env(library, script, arguments, tuned)
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as job:
        reports = (json.loads(line) for line in job.stdout or () if line.startswith("{"))

        def turn(what: str, start: int, stop: int) -> list[float]:
            print(json.dumps([what, start, stop]), file=job.stdin, flush=True)
            return next(reports)["ms"]

        yield next(reports, None) or sys.exit(f"{' '.join(command)} failed."), turn


def machine() -> str:
    widest = os.environ.get("ATEN_CPU_CAPABILITY") or torch.backends.cpu.get_cpu_capability()
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{core_budget()} cores of {names[0] if names else platform.machine()} "
        f"({widest.upper()}); "
        f"Heddle on torch {torch.__version__} and Numba {numba.__version__}"
    )


def table(header: str, rows: list[list[Any]]) -> str:
    """Markdown. The header's cells are parted by bars."""
    cells = [header.split("|"), *rows]
    lines = [f"| {' | '.join(map(str, row))} |" for row in cells]
    return "\n".join([lines[0], "|---" * len(cells[0]) + "|", *lines[1:]]) + "\n"


def spread(result: dict[str, float]) -> str:
    return f"{result['ms']:,.0f} ({result['low']:,.0f}-{result['high']:,.0f})"
