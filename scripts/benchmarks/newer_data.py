"""Totals, the checks of newer data and the cost of the audits, on real tables.

python scripts/benchmarks/newer_data.py DATA [totals] [months] [audits]

`totals` compares predicted and true totals over the test rows of online-retail. `months` trains for
one step on the first part of online-retail and of stack-travel, and scores each later month's
export. A refusal ends it. `audits` times those of training, on one task of each data set.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from forecasts import FORECASTS, HERE, write_graph

import heddle
from heddle.dataset.raw_graph import graph_of
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.spec.parse import load_spec
from heddle.ingest.tables.entries import Entries
from heddle.ingest.tables.joined import Joined
from heddle.questions.audits import refuse_overlapping_files
from heddle.questions.leak_audit import refuse_leaks
from heddle.questions.question import describe_question
from heddle.questions.stray_times import refuse_stray_times

QUIET: dict[str, Any] = {"tracking": "none", "report.enabled": False}


def retail(data: Path, **forecast: str) -> dict[str, Any]:
    spec = yaml.safe_load((HERE / "graphs" / "online-retail.yaml").read_text())
    sales = pd.read_csv(data / "online-retail" / "sales.csv.gz", dtype={"StockCode": str})
    spec["edges"]["bought"]["file"] = sales.assign(revenue=sales.Quantity * sales.UnitPrice)
    predict = FORECASTS["buys_again"].predict | {"forecast": {"of": "bought"} | forecast}
    return spec | {"predict": predict}


def stack(data: Path) -> dict[str, Any]:
    spec = yaml.safe_load((data / "stack-travel" / "graph.yaml").read_text())
    entries = [*spec["nodes"].values(), *spec["edges"].values()]
    frames = {
        name: pd.read_csv(data / "stack-travel" / name) for name in {e["file"] for e in entries}
    }
    for entry in entries:
        entry["file"] = frames[entry["file"]]
    for entry in spec["edges"].values():  # A row may name one that is dated after it.
        entry["dangling"] = "drop"
    forecast = {"of": "post_user", "aggregate": "any"}
    return spec | {"predict": {"node": "user", "forecast": forecast, "horizon": "30d"}}


def dates(frame: pd.DataFrame) -> pd.Series:
    return frame[next(name for name in ("CreationDate", "InvoiceDate", "Date") if name in frame)]


def exported(spec: dict[str, Any], end: pd.Timestamp) -> Any:
    """The graph of the rows before `end`."""
    cut: dict[int, pd.DataFrame] = {}

    def before(frame: pd.DataFrame) -> pd.DataFrame:
        return cut.setdefault(id(frame), frame[dates(frame) < f"{end:%Y-%m-%d}"])

    parts = {
        part: {name: e | {"file": before(e["file"])} for name, e in spec.get(part, {}).items()}
        for part in ("nodes", "edges")
    }
    predict = {key: value for key, value in spec["predict"].items() if key != "split"}
    return heddle.load_graph(parts | {"predict": predict})


def totals(data: Path, folder: Path) -> None:
    for name, forecast in (("count", {}), ("sum", {"column": "revenue"})):
        graph = heddle.load_graph(retail(data, aggregate=name, **forecast))
        run = heddle.train(graph, run_dir=folder / name, **QUIET)
        sums = pd.read_parquet(run.run_dir / "predictions.parquet").groupby("split")
        ratios = sums.prediction.sum() / sums.label.sum()
        print(f"{name}: predicted over true total: {ratios.round(3).to_dict()}", flush=True)


def months(data: Path, folder: Path) -> None:
    for name, spec, count in (
        ("retail", retail(data, aggregate="any"), 8),
        ("stack", stack(data), 12),
    ):
        frame = next(iter(spec["edges"].values()))["file"]
        last = pd.Timestamp(dates(frame).max())
        first, *later = pd.date_range(
            end=last + pd.offsets.MonthBegin(), periods=count + 1, freq="MS"
        )
        brief = {"trainer.max_steps": 1, "trainer.evaluate": False, "model.hidden_channels": 8}
        run = heddle.train(exported(spec, first), run_dir=folder / name, **QUIET | brief)
        for end in later:
            run.predict(exported(spec, end), ids=[])
        print(f"{name}: trained up to {first:%Y-%m}, and {count} later months pass", flush=True)


def audits(data: Path, folder: Path) -> None:
    for task in ("badge", "top3", "buys_again", "football"):
        spec = load_spec(write_graph(data, task, folder))
        entries = Entries(spec, ReadOptions())
        entries.readings["question"] = describe_question(spec, "auto")
        joined = Joined(entries)
        graph, started = graph_of(joined), time.process_time()
        refuse_overlapping_files(joined)
        refuse_stray_times(joined)
        refuse_leaks(joined, graph)
        print(f"{task}: the audits take {time.process_time() - started:.2f} CPU s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["totals", "months", "audits"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts:
            parts = {"totals": totals, "months": months, "audits": audits}
            parts[part](arguments.data, Path(scratch))
