"""Make the fixtures of this folder with the released code.

    git worktree add /tmp/release 50f2915
    python tests/released/make.py /tmp/release [CASE ...]

It makes the cases that cases.py lists for that release, or only those named. The latest release
also writes interface.yaml.

The fixtures record what users already have on their disks. Run this to add a case, and never to
make a failing test pass.
"""

import csv
import datetime
import gzip
import importlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile
from contextlib import suppress
from functools import reduce
from pathlib import Path
from unittest import mock

import hydra
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import yaml
from omegaconf import OmegaConf

HERE = Path(__file__).resolve().parent
WORK = Path("/tmp/released")  # A run stores the absolute path of its data.
KEPT = ("config.yaml", "metrics.jsonl", "summary.json", "search.json", "best.pt", "last.pt")
LOOPBACK = "--nnodes=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"


def write_rows(path, rows, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)


def write_tables(folder):
    """A shop. Rows are in no order, times tie, and most degrees exceed the fanout."""
    draw = random.Random(0)
    customers, products = (
        [f"{kind}{n}" for n in draw.sample(range(200), count)]
        for kind, count in (("c", 48), ("p", 15))
    )
    taste = {node: draw.randrange(3) for node in customers + products}
    words = [["red", "wool", "warm"], ["steel", "sharp", "small"], ["paper", "blue", "thin"]]

    def day(first, last):
        return datetime.date(2020, 1, 1) + datetime.timedelta(3 * draw.randint(first, last))

    def text(node):
        return " ".join([*draw.sample(words[taste[node]], 2), draw.choice(draw.choice(words))])

    def alike(node, others):
        return draw.choices(others, [6 if taste[o] == taste[node] else 1 for o in others])[0]

    write_rows(
        folder / "customers.csv",
        [
            ["id", "age", "region", "born", "seen", "segment", "spend", "interests"],
            *(
                [
                    c,
                    draw.choice(["", *range(20 + 10 * taste[c], 45 + 10 * taste[c])]),
                    draw.choice(["north", "south", ""]),
                    day(-4000, -2000),
                    day(15, 45),
                    "abc"[taste[c]],
                    round(10 * taste[c] + draw.gauss(20, 3), 1),
                    text(c).replace(" ", "|"),
                ]
                for c in customers
            ),
        ],
    )
    write_rows(
        folder / "products.csv",
        [
            ["id", "price", "title"],
            *([p, round(draw.lognormvariate(taste[p], 0.5), 2), text(p)] for p in products),
        ],
    )
    orders = [(c, alike(c, products)) for c in draw.choices(customers, k=170)]
    write_rows(
        folder / "orders.csv",
        [
            ["customer", "product", "day", "quantity", "stars", "returned"],
            *(
                [
                    c,
                    p,
                    day(0, 40),
                    draw.randint(1, 5),
                    2 + taste[p] + draw.randint(-1, 1),
                    "yes" if taste[p] + draw.random() > 1.5 else "no",
                ]
                for c, p in orders
            ),
        ],
    )
    write_rows(
        folder / "friends.csv",
        [["a", "b"], *([c, alike(c, customers)] for c in draw.choices(customers, k=50))],
    )
    write_rows(
        folder / "stock.csv",
        [
            ["store", "product"],
            *([draw.choice([30, 4, 100]), p] for p in draw.choices(products, k=25)),
        ],
    )
    stock = pyarrow.csv.read_csv(folder / "stock.csv")
    stock = stock.set_column(0, "store", stock["store"].cast(pa.decimal128(21, 2)))
    pq.write_table(stock, folder / "stock.parquet")
    write_rows(
        folder / "pairs.csv",
        [
            ["customer", "product", "day", "quantity"],
            *(
                [c, p, day(20, 45), len(c)]
                for c, p in [*orders[:4], *zip(customers, products[:6], strict=False)]
            ),
        ],
    )
    entities = customers[:20]
    triples = list(
        dict.fromkeys(
            (e, draw.choice(["likes", "knows", "helps"]), alike(e, entities))
            for e in draw.choices(entities, k=150)
        )
    )
    (folder / "triples").mkdir()
    for split, rows in {
        "test": triples[:12],
        "valid": triples[12:24],
        "train": triples[24:],
    }.items():
        write_rows(folder / "triples" / f"{split}.txt", rows, "\t")


def graph_of(name, is_first_release):
    def edges(file, src, dst):
        ends = {"src": src, "dst": dst}
        return {"file": file} | {k: {"type": t, "column": c} for k, (t, c) in ends.items()}

    customer = {"file": "customers.csv", "id": "id"}
    customer["features"] = {"age": "numeric", "region": "category", "born": "date"}
    product = {"file": "products.csv", "id": "id", "embedding": True}
    product["features"] = {"price": "numeric", "title": "text"}
    bought = edges("orders.csv", ("customer", "customer"), ("product", "product"))
    knows = edges("friends.csv", ("customer", "a"), ("customer", "b")) | {"symmetric": True}
    stocks = edges("stock.csv", ("store", "store"), ("product", "product"))
    if "decimal" in name:
        stocks["file"] = "stock.parquet"
    predict = {
        "node_classification": {"node": "customer", "column": "segment"},
        "unsupervised": {"node": "customer", "column": "segment"},
        "node_tags": {"node": "customer", "column": "interests", "type": "tags"},
        "node_regression": {"node": "customer", "column": "spend", "type": "numeric"},
        "node_forecast": {"node": "customer", "forecast": {"of": "bought", "aggregate": "any"}},
        "link_prediction": {"edge": "bought"},
        "link_forecast": {"edge": "bought", "repeats": True},
        "edge_classification": {"edge": "bought", "column": "returned"},
        "edge_regression": {"edge": "bought", "column": "stars", "type": "numeric"},
    }["_".join(name.split("_")[:2])]
    if name == "node_forecast_sum":
        predict["forecast"] |= {"aggregate": "sum", "column": "quantity"}
    if "forecast" in name:
        split = {"by": "time", "valid": "2020-03-27", "test": "2020-04-11"}
        bought["time"], predict = "day", predict | {"horizon": "15d", "split": split}
    if not is_first_release:
        bought["features"] = {"quantity": "numeric"}
    if "timed" in name:
        bought["time"], predict["split"] = "day", {"by": "time"}
    if name.startswith("node_regression") or "late_nodes" in name:
        customer["time"] = "seen"
    if name == "link_prediction_timed":
        product["degrees"] = customer["degrees"] = True
    if name == "edge_classification":
        bought["weight"] = "quantity"
    return {
        "nodes": {"customer": customer, "product": product},
        "edges": {"bought": bought, "knows": knows, "stocks": stocks},
        "predict": predict,
    }


def train_until_signal(cases, name, folder):
    from heddle.training.trainer import Trainer

    real, steps = Trainer.train_step, itertools.count(1)

    def signalling(trainer, step):
        if next(steps) == cases.STOPPED[name]:
            assert (trainer.progress.step + 1) % trainer.loader.steps_per_epoch
            signal.raise_signal(signal.SIGTERM)
        return real(trainer, step)

    with mock.patch.object(Trainer, "train_step", signalling), suppress(KeyboardInterrupt):
        cases.train(name, WORK / "tables", folder, **cases.LONGER)


def train_on_two_ranks(cases, name, folder):
    """Each takes half of the batch, so that one process can resume the run."""
    half = {"sampler.batch_size": cases.COMMON["sampler.batch_size"] // 2}
    program = f"cases.train({name!r}, pathlib.Path('tables'), {str(folder)!r}, **{half})"
    launch = ["-m", "torch.distributed.run", *LOOPBACK.split(), "--nproc-per-node=2", "--no-python"]
    path = os.pathsep.join([sys.path[0], str(HERE)])
    command = [sys.executable, *launch, sys.executable, "-c", f"import cases, pathlib; {program}"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})


def make_run(cases, name):
    import heddle

    tables, folder = WORK / "tables", WORK / "runs" / name
    if not name.startswith("triples"):
        graph = graph_of(name, name in cases.FIRST)
        (tables / f"{name}.yaml").write_text(yaml.safe_dump(graph, sort_keys=False))
    if name in cases.STOPPED:
        train_until_signal(cases, name, folder)
    elif name.endswith("sharded"):
        train_on_two_ranks(cases, name, folder)
    else:
        cases.train(name, tables, folder)
    with zipfile.ZipFile(HERE / "runs" / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("*")):
            if path.name in KEPT or path.suffix == ".distcp":
                archive.write(path, path.relative_to(folder))
    stored = cases.answers(heddle.Run(folder), name, tables) if name in cases.WITH_MODEL else None
    run = cases.train(name, tables, folder, resume=True, **cases.LONGER)
    resumed = cases.outcome(run, name, tables)
    if name not in cases.NOT_BETTERED:
        assert resumed["answers"] != stored, f"Resuming {name} found no better model."
    text = json.dumps({"stored": stored, "resumed": resumed})
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.6g}"))
    packed = gzip.compress(json.dumps(rounded).encode(), mtime=0)
    (HERE / "expected" / f"{name}.json.gz").write_bytes(packed)


def interface(cases, checkout):
    import heddle
    from heddle import config
    from heddle.runtime.options import walk

    modules = "heddle", "heddle.ops", "heddle.models", "heddle.testing"
    names = {module: importlib.import_module(module).__all__ for module in modules}
    functions = {
        f"{module}:{name}": getattr(importlib.import_module(module), name)
        for module in names
        for name in names[module]
        if name != "HeddleError"
    } | {
        "heddle:Run.predict": heddle.Run.predict,
        "heddle:Run.embed": heddle.Run.embed,
        "heddle:Run.explain": heddle.Run.explain,
        "heddle:Run.evaluate": heddle.Run.evaluate,
        "heddle.models:Layer.forward": heddle.models.Layer.forward,
        "heddle.models:Layer.relation_edges": heddle.models.Layer.relation_edges,
        "heddle.models:RGCNConv.forward": heddle.models.RGCNConv.forward,
    }

    def settings(command, *overrides):
        with hydra.initialize_config_dir(str(config.CONF), version_base="1.3"):
            composed = OmegaConf.to_container(hydra.compose(command, list(overrides)))
        keys = (key for key, _ in walk(config.SCHEMAS[command]))
        return {key: reduce(dict.__getitem__, key.split("."), composed) for key in keys}

    defaults = settings("train")
    options = {
        f"{group}={option}": {
            key: value
            for key, value in settings("train", f"{group}={option}").items()
            if value != defaults[key]
        }
        for group in config.GROUPS
        for option in config.group_options(group)
    }
    return {
        "commands": list(
            tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]
        ),
        "names": names,
        "parameters": {name: cases.parameters(function) for name, function in functions.items()},
        "train": defaults,
        "predict": settings("predict"),
        "serve": settings("serve"),
        "options": options,  # What each changes of the defaults.
    }


def main():
    checkout = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(checkout))
    cases = importlib.import_module("cases")
    assert Path(cases.heddle.__file__).is_relative_to(checkout)
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)[:7]
    (WORK / "tables").mkdir(parents=True)
    try:
        os.chdir(WORK)
        write_tables(WORK / "tables")
        for name in sys.argv[2:] or cases.RELEASES[commit]:
            make_run(cases, name)
        shutil.copytree(WORK / "tables", HERE / "tables", dirs_exist_ok=True)
        if commit == list(cases.RELEASES)[-1]:
            listed = yaml.safe_dump(
                interface(cases, checkout), sort_keys=False, default_flow_style=None
            )
            (HERE / "interface.yaml").write_text(listed)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
