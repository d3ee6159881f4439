"""The forecasts of docs/performance.md, from the raw files, with the default settings.

python scripts/benchmarks/forecasts.py DATA [--seeds 3] [--tasks dnf ...] [OVERRIDE ...]

DATA holds f1/, with RelBench's three label tables under labels/, and online-retail/.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from peers import machine, table

HERE = Path(__file__).parent


class Forecast(NamedTuple):
    data: str
    metric: str
    predict: dict[str, Any]


def _of_drivers(name: str, metric: str, horizon: str, **keys: str) -> Forecast:
    columns = {"id": "driverId", "time": "date", "column": name, "split": "split"}
    labels = {"node": "driver", "file": f"labels/{name}.csv", "horizon": horizon}
    return Forecast("f1", metric, labels | columns | keys)


FORECASTS = {
    "dnf": _of_drivers("dnf", "roc_auc", "30d"),
    "top3": _of_drivers("top3", "roc_auc", "30d"),
    "position": _of_drivers("position", "mae", "60d", type="numeric"),
    "buys_again": Forecast(
        "online-retail",
        "roc_auc",
        {
            "node": "customer",
            "forecast": {"of": "bought", "aggregate": "any"},
            "horizon": "30d",
            "split": {"by": "time", "valid": "2011-09-10", "test": "2011-10-10"},
        },
    ),
    "products": Forecast(
        "online-retail",
        "recall@20",
        {
            "edge": "bought",
            "horizon": "30d",
            "repeats": True,
            "split": {"by": "time", "valid": "2011-10-10", "test": "2011-11-09"},
        },
    ),
}


def write_graph(data: Path, task: str, folder: Path) -> Path:
    forecast = FORECASTS[task]
    spec = yaml.safe_load((HERE / "graphs" / f"{forecast.data}.yaml").read_text())
    spec["predict"] = dict(forecast.predict)
    for entry in (*spec.get("nodes", {}).values(), *spec["edges"].values(), spec["predict"]):
        if "file" in entry:
            entry["file"] = str(data.resolve() / forecast.data / entry["file"])
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return folder / "graph.yaml"


def run_task(data: Path, task: str, seed: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """What the command prints, and its seconds. The graph is built afresh."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = {"data.path": write_graph(data, task, folder), "data.cache_dir": folder / "cache"}
        keys |= {"run_dir": folder / "run"}
        command = [sys.executable, str(HERE.parents[1] / "train.py"), "data=tables", f"seed={seed}"]
        command += [*(f"{key}={value}" for key, value in keys.items()), *overrides]
        started = time.perf_counter()
        job = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if job.returncode:
        sys.exit(job.stderr)
    return json.loads(job.stdout) | {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description="Mean metrics over seeds 0, 1, ...")
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", choices=FORECASTS, default=list(FORECASTS))
    arguments, rows = parser.parse_intermixed_args(), []
    for task in arguments.tasks:
        seeds, metric = range(arguments.seeds), FORECASTS[task].metric
        runs = [run_task(arguments.data, task, seed, arguments.overrides) for seed in seeds]
        valid, test = ([run[split][metric] for run in runs] for split in ("valid", "test"))
        seconds = statistics.median(run["seconds"] for run in runs)
        means = (f"{statistics.mean(values):.4f}" for values in (valid, test))
        rows.append([task, metric, *means, ", ".join(f"{v:.4f}" for v in test), f"{seconds:.0f}"])
    print(machine(), table("task|metric|valid|test|each seed|seconds", rows), sep="\n\n")


if __name__ == "__main__":
    main()
