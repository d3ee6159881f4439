"""release.py's time of one prediction. It uses only the public interface, so any tree can run it.

python one_id_release.py FOLDER. The first call makes a table of sales there, and trains a forecast.
"""

import heddle  # Before torch, as in the commands.

# isort: split
import sys
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
from common import report, time_calls
from pyarrow import parquet

SPEC = """
edges:
  bought:
    {file: sales.parquet, src: {type: user, column: u}, dst: {type: item, column: i}, time: t,
     features: {price: numeric}}
predict: {node: user, forecast: {of: bought, aggregate: any}, horizon: 30}
"""


def train(folder: Path, count: int = 200_000) -> None:
    random = np.random.default_rng(0)
    columns = {"u": 20_000, "i": 2_000, "t": 365, "price": 100}
    sales = pa.table({name: random.integers(high, size=count) for name, high in columns.items()})
    parquet.write_table(sales, folder / "sales.parquet")
    (folder / "graph.yaml").write_text(SPEC)
    settings: dict[str, Any] = {"run_dir": folder / "run", "data.cache_dir": folder / "cache"}
    trainer = {"max_steps": 5, "evaluate": False}
    graph = heddle.load_graph(folder / "graph.yaml")
    heddle.train(graph, tracking="none", trainer=trainer, **settings)


def main(folder: Path) -> None:
    if not (folder / "run").exists():
        train(folder)
    run = heddle.Run(folder / "run", devices={"compute": "cpu"})
    users = parquet.read_table(folder / "sales.parquet")["u"].unique().to_pylist()[:1000]
    times = time_calls(lambda user: run.predict(ids=[user]), users)
    report(ms=median(times[20:]))  # The first calls warm up.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
