"""The estimate of memory beside the measured peak. docs/performance.md has the results.

    python scripts/benchmarks/memory.py [part of a case's name ...]

Each case runs the real commands on generated tables, for a few steps, under `ulimit -d` of 6 GB.
The exit code is 1 if a case fails, or if its estimate is off by more than a factor of two.
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import yaml
from pyarrow import parquet

ROOT = Path(__file__).parents[2]
MEMORY_LIMIT = 6 * 10**9
COMMON = "data=tables devices=cpu tracking=none trainer.max_steps=2 report.enabled=false"


class Shop(NamedTuple):
    """Customers who buy products, a few of which are very popular."""

    customers: int = 100_000
    orders: int = 1_000_000
    width: int = 64  # Of the features.
    classes: int = 10
    timed: bool = False
    hub: bool = False  # Whether one customer made all of the orders.


class Case(NamedTuple):
    shop: Shop
    predict: dict[str, Any]
    train: str
    ask: str | None = None  # The keys of a prediction to measure too.


SHOP, TIMED, SMALL = Shop(), Shop(timed=True), Shop(20_000, 200_000)
NODES, TAGS = {"node": "customer", "column": "kind"}, {"node": "customer", "column": "tags"}
LINKS, STARS = {"edge": "bought"}, {"edge": "bought", "column": "stars"}
FORECAST = {"node": "customer", "forecast": {"of": "bought", "aggregate": "any"}, "horizon": 100}
WIDE = "model.hidden_channels=256 sampler.batch_size=4096 model.num_layers=3"
STEPS, LSTM = "trainer.evaluate=false", "model=graphsage model.aggr=lstm"
CASES = {
    "R-GCN": Case(SHOP, NODES, "", ask=""),
    "R-GCN, wide": Case(SHOP, NODES, WIDE),
    "R-GCN, bases and max": Case(SHOP, NODES, f"{WIDE} {STEPS} model.num_bases=2 model.aggr=max"),
    "R-GCN, blocks and norms": Case(
        SHOP, NODES, f"{WIDE} {STEPS} model.num_blocks=4 model.norm=true model.residual=true"
    ),
    "R-GCN, one-hot": Case(SHOP, NODES, f"{WIDE} {STEPS} model.input=one_hot"),
    "GraphSAGE, mean": Case(SHOP, NODES, f"{WIDE} {STEPS} model=graphsage"),
    "GraphSAGE, gcn": Case(SHOP, NODES, f"{WIDE} {STEPS} model=graphsage model.aggr=gcn"),
    "GraphSAGE, max": Case(SHOP, NODES, f"{WIDE} {STEPS} model=graphsage model.aggr=max"),
    "LSTM, 3 layers": Case(SHOP, NODES, f"{LSTM} model.num_layers=3 sampler.batch_size=128"),
    "LSTM, a hub of a million": Case(
        Shop(2_000, width=16, hub=True),
        NODES,
        f"{LSTM} model.num_layers=1 sampler.fanouts=-1 sampler.batch_size=2000 trainer.max_steps=1",
    ),
    "RGAT, wide": Case(SHOP, NODES, f"{WIDE} {STEPS} model=rgat"),
    "HGT, wide": Case(SHOP, NODES, f"{WIDE} {STEPS} model=hgt"),
    "HGT, a hub of a million": Case(Shop(2_000, width=16, hub=True), NODES, "model=hgt"),
    "MLP, wide": Case(SHOP, NODES, "model=mlp model.hidden_channels=2048 sampler.batch_size=16384"),
    "PyG's GraphConv": Case(SHOP, NODES, f"{WIDE} {STEPS} model=pyg model.layer=GraphConv"),
    "PyG's GATv2Conv, 4 heads": Case(
        SHOP, NODES, "model=pyg model.layer=GATv2Conv model.heads=4", ask=""
    ),
    "50,000 classes": Case(
        Shop(150_000, 300_000, 8, 50_000), NODES, "model.hidden_channels=8", ask=""
    ),
    "5,000 tags": Case(SMALL._replace(classes=5_000), TAGS, "", ask=""),
    "timed nodes, 4 layers": Case(
        TIMED, NODES, f"{STEPS} recipe=none model.num_layers=4 sampler.batch_size=256"
    ),
    "forecast, with history and ages": Case(TIMED, FORECAST, "sampler.batch_size=4096", ask=""),
    "edge labels": Case(SHOP, STARS, "model.hidden_channels=256 sampler.batch_size=4096"),
    "links, uniform negatives": Case(
        SHOP, LINKS, f"{STEPS} task.negatives=uniform task.num_negatives=256"
    ),
    "links, against all nodes": Case(
        Shop(20_000, 20_000), LINKS, "task.negatives=all", ask="top_k=10"
    ),
    "timed links": Case(TIMED, LINKS, f"{STEPS} recipe=none sampler.batch_size=4096"),
    "link forecast": Case(
        SMALL._replace(timed=True),
        LINKS | {"horizon": 100, "repeats": True},
        "sampler.batch_size=8192",
        ask="top_k=10",
    ),
    "unsupervised": Case(
        SMALL, NODES, "task=unsupervised sampler.batch_size=16384", ask="embeddings=customer"
    ),
}


def write_tables(folder: Path, shop: Shop) -> None:
    random, products = np.random.default_rng(0), shop.customers // 5
    folder.mkdir()
    for name, count in (("customer", shop.customers), ("product", products)):
        tags = random.integers(shop.classes, size=3 * count).astype(str)
        columns = {
            "id": np.arange(count),
            "kind": np.char.add("kind ", (np.arange(count) % shop.classes).astype(str)),
            "tags": pa.ListArray.from_arrays(np.arange(0, len(tags) + 1, 3), tags),
            "time": random.uniform(500, 1000, count),
        }
        parquet.write_table(pa.table(columns), folder / f"{name}.parquet")
        np.save(folder / f"{name}.npy", random.standard_normal((count, shop.width), np.float32))
    orders = {
        "customer": random.integers(1 if shop.hub else shop.customers, size=shop.orders),
        "product": (products * random.random(shop.orders) ** 3).astype(np.int64),
        "time": random.uniform(0, 1000, shop.orders),
        "price": random.random(shop.orders),
        "stars": random.uniform(1, 5, shop.orders),
    }
    parquet.write_table(pa.table(orders), folder / "bought.parquet")


def write_graph(root: Path, case: Case) -> Path:
    """Timed orders have a feature too. Customers have times where their own column is predicted."""
    folder = root / "_".join(map(str, case.shop))
    if not folder.exists():
        write_tables(folder, case.shop)
    nodes: dict[str, Any] = {
        name: {
            "file": f"{name}.parquet",
            "id": "id",
            "features": {"x": {"type": "vector", "file": f"{name}.npy"}},
        }
        for name in ("customer", "product")
    }
    bought: dict[str, Any] = {
        "file": "bought.parquet",
        "src": {"type": "customer", "column": "customer"},
        "dst": {"type": "product", "column": "product"},
    }
    if case.shop.timed:
        bought |= {"time": "time", "features": {"price": "numeric"}}
        nodes["customer"] |= {"time": "time"} if case.predict is NODES else {}
    spec = {"nodes": nodes, "edges": {"bought": bought}, "predict": case.predict}
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    return folder / "graph.yaml"


def measure(name: str, script: str, keys: list[str]) -> bool:
    """Run a command and print its row. Returns whether the estimate was close enough."""
    with subprocess.Popen(
        [sys.executable, ROOT / script, *keys],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT)),
    ) as process:
        log = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    print(log, file=sys.stderr, flush=True)
    found = re.search(r"Memory: about ([\d,.]+) ([MG])B", log)
    if status or not found:
        print(f"| {name} | failed | | |", flush=True)
        return False
    estimate = float(found[1].replace(",", "")) / (1000 if found[2] == "M" else 1)
    peak = usage.ru_maxrss * 1024 / 1e9
    print(f"| {name} | {estimate:.1f} | {peak:.1f} | {estimate / peak:.2f} |", flush=True)
    return 0.5 <= estimate / peak <= 2


def main(wanted: list[str]) -> bool:
    print("| case | estimate, GB | peak, GB | ratio |\n|---|---|---|---|", flush=True)
    close = []
    with tempfile.TemporaryDirectory() as root:
        for number, (name, case) in enumerate(CASES.items()):
            if wanted and not any(part in name for part in wanted):
                continue
            run = f"run_dir={root}/{number}"
            data = f"data.path={write_graph(Path(root), case)}", f"data.cache_dir={root}/cache"
            keys = [*COMMON.split(), *data, run, *case.train.split()]
            close.append(measure(name, "train.py", keys))
            if case.ask is not None:
                keys = [run, "devices=cpu", *case.ask.split()]
                close.append(measure(f"{name}: prediction", "predict.py", keys))
    return all(close)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
