"""Heddle beside RelBench's own GNN on the F1 tasks, both rolling, from tables to predictions.

python scripts/benchmarks/relbench_f1.py F1_FOLDER [--seeds 3] [--tasks dnf top3 position]

On two cores the peer needs about half an hour for one seed of the three tasks.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from forecasts import run_task
from peers import machine, python_of, run_side, table

from heddle.runtime.threads import core_budget

METRICS = {"dnf": "roc_auc", "top3": "roc_auc", "position": "mae"}
NO_REPORT = ["report.enabled=false", "tracking=none"]  # The peer writes none.
Result = dict[str, Any]


def run_peer(folder: Path, task: str, seed: int, epochs: list[int]) -> Result:
    started = time.perf_counter()
    result = run_side("pyg", "relbench_side.py", folder, task, seed, *epochs, tuned=True)
    return result | {"seconds": time.perf_counter() - started}


def mean(values: list[float], digits: int) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if values[1:] else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"


def rows(task: str, sides: dict[str, list[Result]]) -> list[list[str]]:
    metric, found = METRICS[task], []
    ours = statistics.fmean(run["seconds"] for run in sides["Heddle"])
    for side, runs in sides.items():
        scores = [mean([run[split][metric] for run in runs], 3) for split in ("valid", "test")]
        seconds = [run["seconds"] for run in runs]
        ratio = f"{statistics.fmean(seconds) / ours:.1f}"
        found.append([f"{task}, {metric}", side, *scores, mean(seconds, 1), ratio])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="named f1, with the raw tables and labels/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", choices=METRICS, default=list(METRICS))
    parser.add_argument("--peer-epochs", type=int, nargs=1, default=[], help="for a quick check")
    parser.add_argument("--output", type=Path, default=Path("runs", "benchmarks"))
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if folder.name != "f1":
        parser.error(f"{folder} must be named f1, as forecasts.py expects.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = str(core_budget())
    python_of("pyg")  # Installing the peer and compiling the kernels are not timed.
    found = []
    for task in arguments.tasks:
        run_task(folder.parent, task, 0, [*NO_REPORT, "trainer.max_steps=2"])
        sides: dict[str, list[Result]] = {"Heddle": [], "RelBench": []}
        for seed in range(arguments.seeds):
            sides["Heddle"].append(run_task(folder.parent, task, seed, NO_REPORT))
            with contextlib.chdir(arguments.output):
                sides["RelBench"].append(run_peer(folder, task, seed, arguments.peer_epochs))
            latest = {side: runs[-1] for side, runs in sides.items()}
            print(f"{task}, seed {seed}: {json.dumps(latest)}", file=sys.stderr)
        found += rows(task, sides)
    print(f"{machine()}; RelBench on torch {sides['RelBench'][0]['torch']}.")
    print(f"Rolling. Seeds: {arguments.seeds}, with their mean and deviation.\n")
    print(table("task|side|valid|test|seconds|times Heddle's", found))


if __name__ == "__main__":
    main()
