"""Heddle beside PyG on real data with times: a training step, and a whole job from the table.

python scripts/benchmarks/retail.py DATA [--only step|job] [--rounds 3] [--epochs 10]

DATA holds online-retail/sales.csv.gz. docs/performance.md has the method.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from forecasts import FORECASTS, run_task, write_graph
from peers import machine, python_of, run_side, table

TASK = "buys_again"
NO_REPORT = ["report.enabled=false", "tracking=none"]  # The peer writes none.
Result = dict[str, Any]


def median(results: list[Result], key: str) -> Result:
    return sorted(results, key=lambda result: result[key])[len(results) // 2]


def steps(data: Path, folder: Path, rounds: int) -> str:
    """The sides take turns, and the median run of each counts."""
    graph = write_graph(data, TASK, folder)
    run_side("heddle", "retail_side.py", graph, "export")
    runs: dict[str, list[Result]] = {"Heddle": [], "PyG": [], "PyG, allocator tuned": []}
    for _ in range(rounds):
        runs["Heddle"].append(ours := run_side("heddle", "retail_side.py", graph, "step"))
        for name in list(runs)[1:]:
            arrays = folder / "arrays.npz"
            theirs = run_side("pyg", "retail_pyg_side.py", arrays, tuned=name != "PyG")
            if not theirs["error"] < 1e-5:
                sys.exit(f"PyG computes another function (relative error {theirs['error']}).")
            if not 0.9 < ours["edges"] / theirs["edges"] < 1.1:
                sys.exit(f"{ours['edges']:,.0f} edges, and {theirs['edges']:,.0f} in PyG.")
            runs[name].append(theirs)
    found = {name: median(own, "ms") for name, own in runs.items()}
    rows = [
        [
            name,
            f"{own['ms']:.1f} ({own['low']:.1f}-{own['high']:.1f})",
            f"{own['ms'] / found['Heddle']['ms']:.1f}",
            f"{own['edges']:,.0f}",
            own.get("workers", ""),
        ]
        for name, own in found.items()
    ]
    header = "a step|ms (quartiles)|ratio|edges|workers"
    return f"{theirs['version']} on torch {theirs['torch']}.\n\n{table(header, rows)}"


def peer_job(data: Path, folder: Path, epochs: int, workers: int) -> Result:
    split, started = FORECASTS[TASK].predict["split"], time.perf_counter()
    files = data / "online-retail" / "sales.csv.gz", folder / "predictions.parquet"
    dates = split["valid"], split["test"]
    result = run_side("pyg", "retail_pyg_job.py", *files, *dates, epochs, workers, tuned=True)
    return result | {"seconds": time.perf_counter() - started}


def jobs(data: Path, folder: Path, epochs: int) -> str:
    """Heddle runs before each of the peer's two set-ups. The quicker run of each side counts."""
    run_task(data, TASK, 0, [*NO_REPORT, "trainer.max_steps=2"])  # This compiles the kernels.
    keys = [*NO_REPORT, f"trainer.epochs={epochs}", "trainer.patience=null"]
    keys += ["model.trees=false", "model.history_width=null", "sampler.epoch_size=null"]  # As PyG.
    runs = [(run_task(data, TASK, 0, keys), peer_job(data, folder, epochs, n)) for n in (0, 1)]
    ours, theirs = (min(side, key=lambda run: run["seconds"]) for side in zip(*runs, strict=True))
    rows = [
        [
            name,
            f"{own['seconds']:.1f}",
            f"{own['seconds'] / ours['seconds']:.1f}",
            *(f"{own[split]['roc_auc']:.3f}" for split in ("valid", "test")),
        ]
        for name, own in (("Heddle", ours), ("PyG, allocator tuned", theirs))
    ]
    return table(f"a job of {epochs} epochs|seconds|ratio|validation ROC AUC|test ROC AUC", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=("step", "job"))
    parser.add_argument("--rounds", type=int, default=3, help="of the step")
    parser.add_argument("--epochs", type=int, default=10, help="of the job")
    arguments = parser.parse_args()
    python_of("pyg")  # Installing the peer is not timed.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    print(f"{machine()}.\n")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "job":
            print(steps(arguments.data, Path(folder), arguments.rounds))
        if arguments.only != "step":
            print(jobs(arguments.data, Path(folder), arguments.epochs))


if __name__ == "__main__":
    main()
