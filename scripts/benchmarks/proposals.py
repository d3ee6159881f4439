"""What `heddle-init` proposes, against the graphs in graphs/, on the same questions.

python scripts/benchmarks/proposals.py DATA [OVERRIDE ...] [--seeds 0 1 2] [--tasks dnf ...]

DATA is as for forecasts.py. A proposal gets only the question.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import forecasts
import yaml
from forecasts import FORECASTS, Forecast
from peers import machine, table

import heddle
from heddle.ingest.init.proposal import write_proposal

_LABELS = {"file": "labels.csv", "id": "CustomerID", "time": "date", "horizon": "30d"}
FORECASTS |= {
    # The graph in graphs/ leaves out returns, so only a table of labels asks both sides the same.
    "retail_labels": Forecast(
        "online-retail",
        "roc_auc",
        {"node": "customer", **_LABELS, "column": "buys_again", "split": "split"},
    ),
    "rating": Forecast(
        "ml-latest-small", "rmse", {"edge": "rated", "column": "rating", "type": "numeric"}
    ),
}
TASKS = ["dnf", "retail_labels", "football", "rating", "films", "engagement"]
TABLES = {"rated": "ratings", "match": "matches"}  # The proposal names edges after their file.


def propose(data: Path, task: str, folder: Path) -> Path:
    name, question = FORECASTS[task].data, dict(FORECASTS[task].predict)
    source = data.resolve() / name
    if name == "football":  # The table with the label takes the place of the plain results.
        raw, source = source, folder / name
        shutil.copytree(raw, source, ignore=shutil.ignore_patterns("results.*"))
        source.chmod(0o700)
        forecasts.PREPARED[name](raw, source)
    if "file" in question:
        question["file"] = str(source / question["file"])
    if "edge" in question:
        question["edge"] = TABLES[question["edge"]]
    path = write_proposal(source, folder / "proposed.yaml")
    spec = yaml.safe_load(path.read_text())
    path.write_text(yaml.safe_dump(spec | {"predict": question}, sort_keys=False))
    return path


def scores(path: Path, metric: str, seeds: list[int], overrides: list[str]) -> list[float]:
    """The mean over the seeds, on validation and on test."""
    pairs = (override.split("=", 1) for override in overrides)
    keys = {key: yaml.safe_load(value) for key, value in pairs}
    keys |= {"tracking": "none", "data.cache_dir": str(path.with_name("cache"))}
    graph = heddle.load_graph(path)
    runs = [
        heddle.train(graph, seed=seed, run_dir=f"{path.with_suffix('')}{seed}", **keys).summary
        for seed in seeds
    ]
    return [statistics.fmean(run[split][metric] for run in runs) for split in ("valid", "test")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", choices=FORECASTS, default=TASKS)
    arguments, rows = parser.parse_intermixed_args(), []
    for task in arguments.tasks:
        metric = FORECASTS[task].metric
        overrides = [*FORECASTS[task].overrides, *arguments.overrides]
        with tempfile.TemporaryDirectory() as name:
            paths = (
                write(arguments.data, task, Path(name))
                for write in (propose, forecasts.write_graph)
            )
            sides = [scores(path, metric, arguments.seeds, overrides) for path in paths]
        figures = (f"{valid:.4f}, {test:.4f}" for valid, test in sides)
        rows.append([task, metric, *figures, f"{sides[0][1] - sides[1][1]:+.4f}"])
        print(" | ".join(rows[-1]), flush=True)
    header = "task|metric|proposed: valid, test|written: valid, test|difference on test"
    print(machine(), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
