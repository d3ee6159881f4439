"""One case of everything.py through the Python interface: `python python_side.py CASE FOLDER`."""

import heddle  # Before torch, as in the commands.

# isort: split
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
from cases import CASES, cost, customers, request, request_cost
from common import report


def main(name: str, folder: Path) -> None:
    case, run_dir, process = CASES[name], folder / "python", psutil.Process()
    train, keys = heddle.train, {"tracking": "none", "data.cache_dir": folder / "python-cache"}
    settings = keys | (case.settings or {}) | {"run_dir": run_dir}
    costs = {"train": cost(lambda _: train(folder / "graph.yaml", **settings), process)}
    run, newer = heddle.Run(run_dir), folder / "newer" / "graph.yaml"
    jobs: dict[str, Callable[[int], Any]] = {
        "predict": lambda _: run.predict(),
        "evaluate": lambda _: run.evaluate(),
        "refresh": lambda _: train(newer, init_from=run_dir, run_dir=folder / "next", **keys),
    }
    ids = customers(folder)

    def send(method: str, keys: dict[str, Any]) -> Any:
        frames = {"pairs": pa.Table.from_pylist(keys["pairs"])} if "pairs" in keys else {}
        return getattr(run, method)(**keys | frames)

    for ask in case.asks:
        if request(ask, ids):
            costs[ask] = request_cost(ask, ids, send, process)
        else:
            costs[ask] = cost(jobs[ask], process)
    report(costs=costs)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
