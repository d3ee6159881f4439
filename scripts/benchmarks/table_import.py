"""Time the import of a CSV of edges with text ids, at two sizes, each in a process of its own.

python scripts/benchmarks/table_import.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

SPEC = """edges:
  bought:
    file: edges.csv
    src: {type: user, column: user}
    dst: {type: item, column: item}
"""


def write_graph(folder: Path, edges: int) -> None:
    """One user for ten edges and one item for twenty, with ids of about 16 characters."""
    random = np.random.default_rng(0)
    schema = pa.schema({"user": pa.string(), "item": pa.string()})
    with csv.CSVWriter(folder / "edges.csv", schema) as writer:
        for _ in range(edges // 1_000_000):
            columns = {}
            for name, count in (("user", edges // 10), ("item", edges // 20)):
                ranks = (count * random.random(1_000_000) ** 2).astype(np.int64)
                numbers = pa.array(ranks * 2_654_435_761 % 10**11).cast(pa.string())
                columns[name] = pc.binary_join_element_wise(name, numbers, "-")
            writer.write_table(pa.table(columns))
    (folder / "graph.yaml").write_text(SPEC)


def import_graph(folder: str) -> None:
    from heddle.cli import tune_process
    from heddle.dataset.load import load_dataset
    from heddle.dataset.readers.registry import DataSettings, open_reader

    tune_process()
    settings, started = (
        DataSettings(kind="tables", path=folder, cache_dir=folder),
        time.perf_counter(),
    )
    graph = load_dataset(open_reader(settings), settings).graph
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{graph.edge_counts[0]:,} edges, {graph.num_nodes:,} nodes: {seconds:.1f} s, {peak:.2f} GB"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        import_graph(sys.argv[1])
    else:
        for size in (2_000_000, 20_000_000):
            with tempfile.TemporaryDirectory() as scratch:
                write_graph(Path(scratch), size)
                subprocess.run([sys.executable, __file__, scratch], check=True)
