"""How long the commands take to start, as whole processes.

python scripts/benchmarks/startup.py [--runs 9]
python scripts/benchmarks/startup.py --first [--runs 1] [--data DATA --tasks bundled dnf ...]

The first form times `heddle-predict` on the bundled graph beside `import torch`, in turns. The
second times a default run, and then `heddle-predict`, each with empty caches and once more. The
tasks and DATA are those of forecasts.py.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from forecasts import FORECASTS, write_graph
from peers import machine, table

ROOT = Path(__file__).parents[2]
# An installed package has its bytecode, as torch does.
ENV = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}


def seconds(*arguments: str | Path, **variables: str) -> float:
    started = time.perf_counter()
    command = [sys.executable, *arguments]
    job = subprocess.run(command, env=ENV | variables, capture_output=True, text=True)
    if job.returncode:
        sys.exit(job.stderr)
    return time.perf_counter() - started


def beside_torch(runs: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        run_dir = f"run_dir={folder}/run"
        quick = "trainer.epochs=1", "tracking=none", "report.enabled=false"
        seconds(ROOT / "train.py", run_dir, *quick)
        commands: dict[str, list[str | Path]] = {
            "`import torch`": ["-c", "import torch"],
            "`heddle-predict`": [ROOT / "predict.py", run_dir, f"output={folder}/scores.parquet"],
            "`heddle-predict --help`": [ROOT / "predict.py", "--help"],
        }
        # The first round fills the caches of the graph, the kernels and the bytecode.
        rounds = [[seconds(*own) for own in commands.values()] for _ in range(1 + runs)][1:]
    rows = []
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        ratio = statistics.median(own / each[0] for own, each in zip(times, rounds, strict=True))
        spread = f"{statistics.median(times):.2f} ({min(times):.2f}-{max(times):.2f})"
        rows.append([name, spread, f"{ratio:.2f}"])
    return table("command|median s (range)|median ratio", rows)


def first_and_later(data: Path, task: str) -> dict[str, tuple[float, float]]:
    """The caches are those of the kernels, the graph and matplotlib's fonts."""

    def timed(cache: str, *arguments: str | Path) -> float:
        return seconds(*arguments, HEDDLE_CACHE_DIR=cache, MPLCONFIGDIR=f"{cache}-matplotlib")

    with tempfile.TemporaryDirectory() as folder:
        train: list[str | Path] = [ROOT / "train.py"]
        if task != "bundled":
            train += "data=tables", f"data.path={write_graph(data, task, Path(folder))}"
            train += FORECASTS[task].overrides
        first, later = (timed(f"{folder}/used", *train, f"run_dir={folder}/{n}") for n in "ab")
        predict = ROOT / "predict.py", f"run_dir={folder}/a"
        after, usual, elsewhere = (
            timed(f"{folder}/{cache}", *predict, f"output={folder}/{number}.parquet")
            for number, cache in enumerate(("used", "used", "empty"))
        )
    return {
        "`heddle-train`": (first, later),
        "`heddle-predict` after it": (after, usual),
        "`heddle-predict` with empty caches": (elsewhere, usual),
    }


def first_runs(data: Path, tasks: list[str], runs: int) -> str:
    seconds("-m", "compileall", "-q", ROOT / "heddle")
    rows = []
    for task in tasks:
        rounds = [first_and_later(data, task) for _ in range(runs)]
        for name in rounds[0]:
            first, later = (statistics.median(own[name][n] for own in rounds) for n in (0, 1))
            rows.append([task, name, f"{first:.1f}", f"{later:.1f}", f"{first / later:.2f}"])
    return table("task|command|first, s|later, s|ratio", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", action="store_true")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--tasks", nargs="+", choices=["bundled", *FORECASTS], default=["bundled"])
    given = parser.parse_args()
    if given.first:
        found = first_runs(given.data, given.tasks, given.runs or 1)
    else:
        found = beside_torch(given.runs or 9)
    print(machine(), found, sep="\n\n")


if __name__ == "__main__":
    main()
