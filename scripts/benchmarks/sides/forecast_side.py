"""One part of history.py, in a process of its own. FOLDER holds graph.yaml.

python forecast_side.py train FOLDER NAME [KEY=VALUE ...]
python forecast_side.py predict FOLDER NAME
"""

import heddle  # Before torch, as in the commands.

# isort: split
import json
import statistics
import sys
import time
from pathlib import Path

from common import peak_memory, report

from heddle.cli import tune_process

LATER_CALLS = 50


def train(folder: Path, run_dir: Path, overrides: list[str]) -> None:
    settings = {key: json.loads(value) for key, value in (o.split("=") for o in overrides)}
    settings |= {"run_dir": str(run_dir), "data.cache_dir": f"{run_dir}-cache", "devices": "cpu"}
    settings |= {"tracking": "none", "report.enabled": False}
    run = heddle.train(heddle.load_graph(folder / "graph.yaml"), **settings)
    report(steps=run.summary["steps"], peak_gb=peak_memory() / 1e9)


def predict(run_dir: Path) -> None:
    """Each call asks about another customer. The first one loads the run."""
    run, ms = heddle.Run(run_dir), []
    for customer in range(2 + LATER_CALLS):
        started = time.perf_counter()
        run.predict(ids=[customer])
        ms.append(1000 * (time.perf_counter() - started))
    report(first=ms[0], second=ms[1], later=statistics.median(ms[2:]))


if __name__ == "__main__":
    mode, folder, name, *overrides = sys.argv[1:]
    tune_process()
    if mode == "train":
        train(Path(folder), Path(folder, name), overrides)
    else:
        predict(Path(folder, name))
