"""The time of a prediction on online-retail: against PyG, with new rows, and on a larger graph.

python scripts/benchmarks/one_prediction.py DATA RUNS [--calls 500] [--times 10]

DATA holds online-retail/. Three forecasts are trained for a few steps into the folder RUNS, unless
they are there already: R-GCN and GraphSAGE alone, with history over one join, as PyG's side has
them, and the defaults, in which both the GNN and the trees have weight. Each call asks about a
customer whom no earlier call asked about. The larger graph has `--times` copies of each customer,
who buy the same products, so every product has that many times its edges. 0 leaves it out.
"""

import argparse
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml
from forecasts import write_graph
from peers import machine, started_side, table
from pyarrow import csv, parquet

TURN, WARM_UP = 50, 10  # Calls. The sides take turns, since a shared machine's speed drifts.


def write_copies(graph: Path, times: int) -> Path:
    spec = yaml.safe_load(graph.read_text())
    columns = ["CustomerID", "StockCode", "InvoiceDate", "Quantity", "UnitPrice"]
    options = csv.ConvertOptions(include_columns=columns, column_types={"StockCode": pa.string()})
    sales = csv.read_csv(spec["edges"]["bought"]["file"], convert_options=options)
    ids = sales["CustomerID"].cast(pa.int64())
    copies = [sales.set_column(0, "CustomerID", pc.add(ids, 10**5 * n)) for n in range(times)]
    parquet.write_table(pa.concat_tables(copies), graph.with_name("copies.parquet"))
    spec["edges"]["bought"]["file"] = "copies.parquet"
    graph.with_name("copies.yaml").write_text(yaml.safe_dump(spec))
    return graph.with_name("copies.yaml")


def main() -> None:
    parser = argparse.ArgumentParser(description="Milliseconds for a few ids")
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--times", type=int, default=10)
    arguments = parser.parse_args()
    (runs := arguments.runs.resolve()).mkdir(parents=True, exist_ok=True)
    if not (graph := runs / "graph.yaml").exists():
        write_graph(arguments.data, "buys_again", runs)
    larger = [write_copies(graph, arguments.times)] if arguments.times else []
    ours, theirs = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    calls = arguments.calls
    with (
        started_side("heddle", "one_id_side.py", calls, graph, *larger) as (side, our_turn),
        started_side("pyg", "one_id_pyg_side.py", runs, tuned=True) as (peer, their_turn),
    ):
        for start, what in product(range(0, calls - TURN + 1, TURN), side["calls"]):
            ours[what] += our_turn(what, start, start + TURN)[WARM_UP:]
            if what in peer["calls"]:
                theirs[what] += their_turn(what, start, start + TURN)[WARM_UP:]
    rows = []
    for what, times in ours.items():
        median, slow = np.percentile(times, [50, 99])
        rows.append([what, f"{median:.2f}", f"{slow:.2f}", "", ""])
        if what in theirs:
            rows[-1][3:] = f"{(other := np.median(theirs[what])):.2f}", f"{other / median:.2f}"
    header = "call|median ms|99th percentile|PyG's median|times as fast"
    print(f"{machine()}; {peer['version']}", table(header, rows), sep="\n\n")
    print(f"PyG's largest error against Heddle's output: {peer['error']:.1e}")


if __name__ == "__main__":
    main()
