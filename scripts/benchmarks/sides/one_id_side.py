"""Heddle's part of one_prediction.py. It leaves its runs and arrays beside GRAPH.

python one_id_side.py CALLS GRAPH [LARGER_GRAPH]
"""

import heddle  # Before torch, as in the commands.

# isort: split
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import take_turns
from retail_side import sales_arrays

from heddle.cli import tune_process

BEST_SELLERS = ("85123A", "22423", "85099B")
ALIKE = {"model.history_width": None, "model.trees": False}  # As on the side of PyG.
MODELS: dict[str, dict[str, Any]] = {
    "rgcn": ALIKE,
    "graphsage": ALIKE | {"model": "graphsage"},
    "defaults": {},
}
FEW = 8


def invoice(customer: str) -> dict[str, Any]:
    """Three new lines, after all others, of the products that have the most edges."""
    line = {"CustomerID": customer, "InvoiceDate": "2011-12-09 13:00:00", "Quantity": 6}
    return {"bought": [line | {"StockCode": code, "UnitPrice": 2.5} for code in BEST_SELLERS]}


def trained(graph: Path, name: str) -> Path:
    if not ((run_dir := graph.parent / name) / "summary.json").exists():
        settings: dict[str, Any] = {"tracking": "none", "devices": "cpu", "report.enabled": False}
        settings |= {"data.cache_dir": graph.parent / "cache", **MODELS[name]}
        short = {"max_steps": 20, "evaluate": False}
        heddle.train(heddle.load_graph(graph), run_dir=run_dir, trainer=short, **settings)
    return run_dir


def export(run: heddle.Run, calls: int) -> list[str]:
    """Returns the customers to ask about."""
    predictor = run._predictor(None, ())
    dataset, history = predictor._task.dataset, predictor.description.history
    customers = dataset.graph.nodes_of("customer")
    asked = np.random.default_rng(0).permutation(len(customers))[:calls]
    ids = dataset.ids_at(customers[asked]).to_pylist()
    if blend := predictor._task.blend:
        assert 0 < blend.weight < 1, "a member without weight is never run"
        return ids
    assert history
    arrays = sales_arrays(dataset, history) | {
        "counts": dataset.graph.node_counts,
        "unit": history.unit,
        "asked": asked,
        "expected": np.array(run.embed("customer", ids=ids)["embedding"].to_pylist()),
    }
    np.savez(run.run_dir.with_suffix(".npz"), **arrays, **predictor.weights)  # type: ignore[arg-type]
    return ids


def calls_to(run: heddle.Run, ids: list[str], name: str) -> dict[str, Callable[[int], Any]]:
    return {
        f"{name}, one id": lambda at: run.predict(ids=ids[at : at + 1]),
        f"{name}, {FEW} ids": lambda at: run.predict(ids=ids[at : at + FEW]),
        f"{name}, one id with three new rows": lambda at: run.predict(
            ids=ids[at : at + 1], rows=invoice(ids[at])
        ),
    }


def main(calls: int, graph: Path, *larger: Path) -> None:
    asks, devices = dict[str, Any](), {"compute": "cpu"}
    for name in MODELS:
        run = heddle.Run(trained(graph, name), devices=devices)
        asks |= calls_to(run, ids := export(run, calls + FEW), name)
    for path in larger:
        run = heddle.Run(run.run_dir, heddle.load_graph(path), devices=devices)
        asks |= calls_to(run, ids, "defaults, larger graph")
    take_turns(asks)


if __name__ == "__main__":
    tune_process()
    main(int(sys.argv[1]), *map(Path, sys.argv[2:]))
