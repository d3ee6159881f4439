"""Heddle's part of one_prediction.py. It leaves the graph and weights for PyG beside GRAPH.

python one_id_side.py GRAPH LARGER_GRAPH CALLS
"""

import heddle  # Before torch, as in the commands.

# isort: split
import sys
from pathlib import Path
from typing import Any

import numpy as np
from common import report, time_calls
from retail_side import sales_arrays

from heddle.cli import tune_process
from heddle.predict.run import snapshot
from heddle.tasks.base import PredictionRequest

BEST_SELLERS = ("85123A", "22423", "85099B")


def invoice(customer: str) -> dict[str, Any]:
    """Three new lines, after all others, of the products that have the most edges."""
    line = {"CustomerID": customer, "InvoiceDate": "2011-12-09 13:00:00", "Quantity": 6}
    return {"bought": [line | {"StockCode": code, "UnitPrice": 2.5} for code in BEST_SELLERS]}


def export(run: heddle.Run, calls: int, folder: Path) -> list[str]:
    """Returns the customers to ask about."""
    predictor = snapshot(run)
    dataset, history = (
        predictor._unlabelled(PredictionRequest())[0].dataset,
        predictor.description.history,
    )
    assert history
    customers = dataset.graph.nodes_of("customer")
    asked = np.random.default_rng(0).permutation(len(customers))[:calls]
    ids = dataset.ids_at(customers[asked]).to_pylist()
    arrays = sales_arrays(dataset, history) | {
        "counts": dataset.graph.node_counts,
        "unit": history.unit,
        "asked": asked,
        "expected": np.array(run.embed("customer", ids=ids)["embedding"].to_pylist()),
    }
    np.savez(folder / "arrays.npz", **arrays, **predictor.weights)  # type: ignore[arg-type]
    return ids


def main(graph: Path, larger: Path, calls: int) -> None:
    settings: dict[str, Any] = {"run_dir": graph.parent / "run", "tracking": "none"}
    settings |= {"data.cache_dir": graph.parent / "cache", "devices": "cpu"}
    run = heddle.train(
        heddle.load_graph(graph), trainer={"max_steps": 20, "evaluate": False}, **settings
    )
    ids, devices = export(run, calls, graph.parent), {"compute": "cpu"}
    small = heddle.Run(run.run_dir, devices=devices)
    large = heddle.Run(run.run_dir, heddle.load_graph(larger), devices=devices)
    asks = {
        "one id": lambda own: small.predict(ids=[own]),
        "one id, larger graph": lambda own: large.predict(ids=[own]),
        "one id with new rows": lambda own: small.predict(ids=[own], rows=invoice(own)),
        "one id with new rows, larger graph": lambda own: large.predict(
            ids=[own], rows=invoice(own)
        ),
    }
    report(ms={what: time_calls(ask, ids) for what, ask in asks.items()})


if __name__ == "__main__":
    tune_process()
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
