"""What everything.py asks of the made-up shop, and how a cost is measured."""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import yaml

VALID, TEST = "2024-10-31", "2024-11-30"
SPLIT = {"split": {"by": "time", "valid": VALID, "test": TEST}}
ANY = {"node": "customer", "forecast": {"of": "bought", "aggregate": "any"}, "horizon": "30d"}
SUM = ANY | {"forecast": {"of": "bought", "aggregate": "sum", "column": "Quantity"}}
SEGMENT = {"node": "customer", "column": "segment"}
TEN_EPOCHS = {"trainer.epochs": 10, "trainer.patience": None, "report.enabled": False}
AS_PYG = {"model.trees": False, "model.history_width": None, "sampler.epoch_size": None}
SALE = {"InvoiceDate": "2024-12-31 23:59:59", "Quantity": 6, "UnitPrice": 2.5}


class Case(NamedTuple):
    predict: dict[str, Any]
    settings: dict[str, Any] | None = None
    asks: tuple[str, ...] = ("predict", "one id")  # Besides training.
    timed: bool = True
    peer: str | None = None  # A program that trains on the sales alone, as Heddle then does.


REQUESTS = ("one id", "100 ids", "three new rows", "explain", "embed")
CASES = {
    "forecast": Case(ANY | SPLIT, asks=("predict", *REQUESTS, "evaluate", "refresh")),
    "amount": Case(SUM | SPLIT),
    "event": Case({"edge": "bought", "column": "returned"} | SPLIT, asks=("one pair",)),
    "link forecast": Case({"edge": "bought", "horizon": "30d", "repeats": True} | SPLIT),
    "timed links": Case({"edge": "bought", "repeats": True} | SPLIT),
    "links": Case({"edge": "bought"}, timed=False),
    "edge label": Case({"edge": "bought", "column": "returned"}, None, ("one pair",), False),
    "unsupervised": Case(SEGMENT, {"task": "unsupervised"}, ("embed",), False),
    **{
        model: Case(SEGMENT, {"model": model}, timed=False)
        for model in ("rgcn", "graphsage", "rgat", "hgt", "mlp")
    },
    "pyg": Case(SEGMENT, {"model": "pyg", "model.layer": "GATConv"}, timed=False),
    "paths": Case({"edge": "bought"}, {"model": "paths", "trainer.max_steps": 100}, timed=False),
    "search": Case(SEGMENT, {"model": "auto", "trainer.budget_minutes": 0.5}, (), False),
    "trees": Case(ANY | SPLIT, {"model": "trees", "report.enabled": False}, peer="by_hand_job.py"),
    "GNN alone": Case(ANY | SPLIT, TEN_EPOCHS | AS_PYG, peer="retail_pyg_job.py"),
}


def write_graph(case: Case, folder: Path) -> Path:
    ends = {"src": ("customer", "CustomerID"), "dst": ("product", "StockCode")}
    bought: dict[str, Any] = {end: {"type": t, "column": c} for end, (t, c) in ends.items()}
    bought |= {"file": "sales.csv", "features": {"Quantity": "numeric", "UnitPrice": "numeric"}}
    bought |= {"time": "InvoiceDate"} if case.timed else {}
    nodes = {
        "customer": {"file": "customers.csv", "id": "CustomerID", "features": {"age": "numeric"}},
        "product": {"file": "products.csv", "id": "StockCode", "features": {"title": "text"}},
    }
    spec = {"edges": {"bought": bought}, "predict": case.predict}
    (folder / "graph.yaml").write_text(
        yaml.safe_dump(spec | ({} if case.peer else {"nodes": nodes}))
    )
    return folder / "graph.yaml"


def request(ask: str, ids: list[str]) -> tuple[str, dict[str, Any]] | None:
    """The method or route, and its arguments, about the first of `ids`. None for a whole job."""
    new = [SALE | {"CustomerID": ids[0], "StockCode": f"p{n}"} for n in range(3)]
    requests: dict[str, tuple[str, dict[str, Any]]] = {
        "one id": ("predict", {"ids": ids[:1]}),
        "100 ids": ("predict", {"ids": ids[:100]}),
        "one pair": ("predict", {"pairs": [new[0]]}),
        "three new rows": ("predict", {"ids": ids[:1], "rows": {"bought": new}}),
        "explain": ("explain", {"ids": ids[:1]}),
        "embed": ("embed", {"node_type": "customer", "ids": ids[:1]}),
    }
    return requests.get(ask)


def customers(folder: Path) -> list[str]:
    """Those of the latest sales, each once."""
    lines = (folder / "sales.csv").read_text().splitlines()[:-2000:-1]
    return list(dict.fromkeys(line.partition(",")[0] for line in lines))


def cost(call: Callable[[int], Any], process: psutil.Process, calls: int = 1) -> list[float]:
    """The median seconds of some numbered calls, their mean CPU seconds, and the peak MB."""
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # The peak starts afresh.
    used, seconds = sum(process.cpu_times()[:4]), []
    for number in range(calls):
        started = time.perf_counter()
        call(number)
        seconds.append(time.perf_counter() - started)
    [peak] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return [median(seconds), (sum(process.cpu_times()[:4]) - used) / calls, int(peak) / 1000]


def request_cost(
    ask: str, ids: list[str], send: Callable[[str, dict[str, Any]], Any], process: psutil.Process
) -> list[float]:
    """After one call that may load or compile, each is about a customer not yet asked about."""

    def call(number: int) -> None:
        send(*request(ask, ids[number:] + ids) or sys.exit(f"{ask} is no request."))

    call(-1)
    return cost(call, process, 20)
