"""How a forecast's costs grow: one example's history with its degree, and a run with its events.

python scripts/benchmarks/history.py [--degree 10000000] [--events 200000]
"""

import argparse
import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import yaml
from peers import machine, run_side, table
from pyarrow import csv

from heddle.cli import tune_process
from heddle.features.events import Events, Windows
from heddle.ops.cpu.ranges import EventColumns
from heddle.runtime.threads import core_budget

DAYS, HORIZON = 360, 30
COLUMNS, BATCH_SIZE, BATCHES = 8, 256, 200
EVENTS_PER_CUSTOMER, EVENTS_PER_PRODUCT = 100, 500
FEWEST_EVENTS = 6_000  # A run this small measures the fixed costs, such as importing torch.
SPEC = {
    "edges": {
        "bought": {
            "file": "sales.csv",
            "src": {"type": "customer", "column": "customer"},
            "dst": {"type": "product", "column": "product"},
            "time": "time",
            "features": {"quantity": "numeric", "price": "numeric"},
        }
    },
    "predict": {
        "node": "customer",
        "forecast": {"of": "bought", "aggregate": "count"},
        "horizon": f"{HORIZON}d",
    },
}


def microseconds(degree: int) -> float:
    """For one example of a node with so many events. Every example has a new time."""
    random, rows = np.random.default_rng(0), np.arange(degree)
    own, sources = (random.random((degree, COLUMNS // 2), np.float32) for _ in range(2))
    columns = EventColumns(own, rows, sources, random.permutation(rows))
    days = np.sort(DAYS * random.random(degree))
    events = Events(np.array([0, degree]), days, columns, HORIZON, Windows())
    nodes, times = np.zeros(BATCH_SIZE, np.int64), iter(DAYS * random.random((BATCHES, BATCH_SIZE)))
    seconds = timeit.repeat(lambda: events(nodes, next(times)), number=1, repeat=BATCHES)
    return 1e6 * statistics.median(seconds) / BATCH_SIZE


def by_degree(largest: int) -> str:
    costs = {power: microseconds(10**power) for power in range(1, len(str(largest)))}
    rows = [[f"{10**power:,}", f"{us:.2f}", f"{us / power:.2f}"] for power, us in costs.items()]
    return table("degree|µs an example|µs / log10(degree)", rows)


def write_tables(folder: Path, events: int) -> None:
    """A year of sales. Customers and products, and so examples, grow in step with the events."""
    random = np.random.default_rng(0)

    def ids(events_each: int) -> np.ndarray:
        return (events // events_each * random.random(events) ** 2).astype(np.int64)

    sales = {
        "customer": ids(EVENTS_PER_CUSTOMER),
        "product": ids(EVENTS_PER_PRODUCT),
        "time": np.datetime64("2024-01-01", "s") + random.integers(DAYS * 86_400, size=events),
        "quantity": random.integers(1, 10, events),
        "price": random.lognormal(size=events).round(2),
    }
    folder.mkdir()
    csv.write_csv(pa.table(sales), folder / "sales.csv")
    (folder / "graph.yaml").write_text(yaml.safe_dump(SPEC))


def measure(folder: Path, events: int) -> dict[str, Any]:
    def side(mode: str, name: str, *overrides: str) -> dict[str, Any]:
        return run_side("heddle", "forecast_side.py", mode, folder, name, *overrides)

    write_tables(folder, events)
    # Compiling is not timed, and a larger graph may need a kernel's parallel form.
    side("train", "warm-up", "trainer.max_steps=2", "trainer.evaluate=false")
    started = time.perf_counter()
    trained = side("train", "run", "trainer.epochs=1")
    return trained | {"seconds": time.perf_counter() - started} | side("predict", "run")


def by_events(events: int) -> str:
    sizes = FEWEST_EVENTS, events, 10 * events
    with tempfile.TemporaryDirectory() as scratch:
        results = [measure(Path(scratch, str(n)), size) for n, size in enumerate(sizes)]
    fixed, small, large = results
    formats = {"steps": ",", "seconds": ".1f", "peak_gb": ".2f"}
    formats |= dict.fromkeys(("first", "second", "later"), ",.1f")
    rows = [
        [f"{size:,}", *(format(result[key], how) for key, how in formats.items())]
        for size, result in zip(sizes, results, strict=True)
    ]
    rows.append(["ratio of the last two", *(f"{large[key] / small[key]:.1f}" for key in formats)])
    net = (f"{(large[k] - fixed[k]) / (small[k] - fixed[k]):.1f}" for k in ("seconds", "peak_gb"))
    rows.append(["the same, less the first row", "", *net, "", "", ""])
    header = "events|steps|run, s|peak GB|first predict of one id, ms|second, ms|later ones, ms"
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--degree", type=int, default=10_000_000, help="the largest")
    parser.add_argument("--events", type=int, default=200_000, help="of the smaller run")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(core_budget())
    tune_process()
    print(f"{machine()}.\n\n{by_degree(arguments.degree)}", flush=True)
    print(by_events(arguments.events))


if __name__ == "__main__":
    main()
