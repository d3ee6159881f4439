"""How the cost of links with times grows with the catalogue: ten steps, with their evaluation.

python scripts/benchmarks/catalogue.py [--items 20000 200000] [OVERRIDE ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import yaml
from peers import machine, table
from pyarrow import parquet

USERS, DAYS, SALES = 10_000, 120, 400_000
SPEC = {
    "edges": {
        "bought": {
            "file": "sales.parquet",
            "src": {"type": "user", "column": "user"},
            "dst": {"type": "item", "column": "item"},
            "time": "day",
        }
    },
    "predict": {"edge": "bought", "horizon": 7, "repeats": True},
}


def seconds(items: int, overrides: list[str]) -> list[str]:
    """Every item sells once, and the other sales favour popular ones."""
    random = np.random.default_rng(0)
    popular = (items * random.random(SALES - items) ** 4).astype(int)
    sales = {"user": random.integers(USERS, size=SALES), "item": np.r_[np.arange(items), popular]}
    with tempfile.TemporaryDirectory() as name:
        folder, sales["day"] = Path(name), random.integers(DAYS, size=SALES)
        parquet.write_table(pa.table(sales), folder / "sales.parquet")
        (folder / "graph.yaml").write_text(yaml.safe_dump(SPEC))
        command = [sys.executable, str(Path(__file__).parents[2] / "train.py"), "data=tables"]
        command += [f"data.path={folder}/graph.yaml", f"data.cache_dir={folder}/cache"]
        command += [f"run_dir={folder}/run", "tracking=none", "trainer.max_steps=10"]
        command += ["report.enabled=false", "model.trees=false", *overrides]
        started, before = time.perf_counter(), os.times()
        job = subprocess.run(command, capture_output=True, text=True)
        spent = time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4])
    if job.returncode:
        sys.exit(job.stderr)
    return [f"{part:.0f}" for part in spent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--items", type=int, nargs="+", default=[20_000, 200_000])
    arguments = parser.parse_intermixed_args()
    rows = [[f"{items:,}", *seconds(items, arguments.overrides)] for items in arguments.items]
    print(machine(), table("items|seconds|CPU seconds", rows), sep="\n\n")


if __name__ == "__main__":
    main()
