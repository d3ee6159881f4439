"""The time to rank some candidates, against the time to rank the whole catalogue.

python scripts/benchmarks/candidates.py [--items 100000] [--sources 100]

The sales are made up, and each model is trained for two steps. `first` is the first question to a
loaded run about these candidates, which embeds them. `again` is the same question once more.
"""

import heddle  # Before torch, as in the commands.

# isort: split
import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from peers import machine, table

QUESTIONS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "links": ({}, {}),
    "link forecast": ({"time": "day"}, {"horizon": 10, "repeats": True}),
}


def train(question: str, items: int, folder: Path) -> heddle.Run:
    random, (keys, asked) = np.random.default_rng(0), QUESTIONS[question]
    sales = {
        "user": random.integers(items // 10, size=2 * items),
        "item": np.arange(2 * items) // 2,
    }
    ends = {"src": {"type": "user", "column": "user"}, "dst": {"type": "item", "column": "item"}}
    file = pa.table(sales | {"day": random.integers(100, size=2 * items)})
    spec = {
        "edges": {"bought": {"file": file} | ends | keys},
        "predict": {"edge": "bought"} | asked,
    }
    short: dict[str, Any] = {"trainer": {"max_steps": 2, "evaluate": False}, "tracking": "none"}
    short |= {"task.max_queries": 500} if keys else {}
    return heddle.train(heddle.load_graph(spec), run_dir=folder, devices="cpu", **short)


def cpu_ms(run: heddle.Run, **keys: Any) -> str:
    start = time.process_time()
    run.predict(**keys)
    return f"{1000 * (time.process_time() - start):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Milliseconds by the number of candidates")
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--sources", type=int, default=100)
    arguments, rows = parser.parse_args(), []
    items, ids = arguments.items, list(range(arguments.sources))
    order = np.random.default_rng(0).permutation(items)
    for question in QUESTIONS:
        with tempfile.TemporaryDirectory() as folder:
            run = train(question, items, Path(folder))
            run.predict(ids=ids, candidates=order[-10:])  # This loads it.
            for count in (100, 1000, 10_000, None):
                some = count and order[count : 2 * count]
                times = [cpu_ms(run, ids=ids, candidates=some) for _ in range(2)]
                rows.append([question, f"{count:,}" if count else "no list", *times])
    print(machine(), table("question|candidates|first, CPU ms|again, CPU ms", rows), sep="\n\n")


if __name__ == "__main__":
    main()
