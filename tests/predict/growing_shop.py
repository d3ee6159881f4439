"""A small shop whose tables use most of graph.yaml, and random new rows for them."""

import copy

import numpy as np
import pandas as pd
import torch
import yaml

import heddle
from heddle.engine.checkpoint import BEST, read_tensors, write_tensors

DAYS, WORDS = 120, ["red", "green", "cup", "pot", "big"]


def end(node_type, column=None, **keys):
    return {"type": node_type, "column": column or node_type, **keys}


SPEC = {
    "nodes": {
        "customer": {
            "file": "customers.csv",
            "id": "customer",
            "missing": ["unknown"],
            "features": {
                "age": "numeric",
                "tier": "category",
                "joined": {"type": "date", "known": "at_once"},
            },
        },
        "product": {
            "file": "products.csv",
            "id": "product",
            "features": {"title": "text", "tags": "tags"},
            "embedding": True,
        },
    },
    "edges": {
        "bought": {
            "file": "sales.csv",
            "src": end("customer"),
            "dst": end("product"),
            "weight": "weight",
            "features": {"amount": "numeric", "channel": "category"},
            "where": {"amount": {"above": 0}},
        },
        "made_by": {"file": "products.csv", "src": end("product"), "dst": end("maker")},
        "knows": {
            "file": "friends.csv",
            "src": end("customer", "a"),
            "dst": end("customer", "b"),
            "symmetric": True,
            "static": True,
        },
    },
}
SEGMENT = {"node": "customer", "column": "segment", "static": True}
FORECAST = {
    "node": "customer",
    "forecast": {"of": "bought", "aggregate": "count"},
    "horizon": "14d",
}
FILES = {"customer": "customers", "product": "products", "bought": "sales", "knows": "friends"}
FILES |= {"visit": "visits", "review": "reviews"}


def spec_of(predict, timed=False, **changes):
    """With times it has reviews, which take theirs from visits. `changes` go to entries by name."""
    spec = copy.deepcopy(SPEC) | {"predict": predict}
    if timed:
        spec["edges"]["bought"]["time"] = "day"
        spec["nodes"]["visit"] = {"file": "visits.csv", "id": "visit", "time": "day"}
        spec["nodes"]["review"] = {"file": "reviews.csv", "id": "review", "time": {"from": "visit"}}
        spec["nodes"]["review"]["features"] = {"stars": "numeric"}
        for other in ("visit", "customer"):
            ends = {"src": end("review"), "dst": end(other)}
            spec["edges"][f"review_{other}"] = {"file": "reviews.csv", **ends}
    for name, keys in changes.items():
        (spec["edges"] if name in spec["edges"] else spec["nodes"]).setdefault(name, {}).update(
            keys
        )
    return spec


def grown(tables, random, customers, products, sales, others, days=DAYS):
    """New rows for each table. Few days and ids make for ties and copies, and `p0` is a hub."""

    def pick(options):
        return options[random.integers(len(options))]

    def day():
        since = pd.Timedelta(days=4 * random.integers(days // 4))
        return f"{pd.Timestamp('2024-01-01') + since:%Y-%m-%d}"

    def ids(entry, count, spell):
        known = [row[entry] for row in tables.get(entry, [])]
        free = [name for name in map(spell, random.permutation(400)) if name not in known]
        return free[:count], known + free[:count]

    new_customers, all_customers = ids(
        "customer", customers, lambda n: str(n) if n % 3 else f"c{n}"
    )
    new_products, all_products = ids("product", products, "p{}".format)
    new_visits, all_visits = ids("visit", others, "v{}".format)

    def buyer():
        return pick(pick([all_customers, all_customers[:2], new_customers or all_customers]))

    return {
        "customer": [
            {
                "customer": name,
                "age": pick([20.5, 31, 64, "unknown", None]),
                "tier": pick([1.0, 2.0, 2.5]),
                "joined": day(),
                "segment": pick("ab"),
            }
            for name in new_customers
        ],
        "product": [
            {
                "product": name,
                "title": " ".join(random.choice(WORDS, 2)),
                "tags": "|".join(random.choice(WORDS, 2)),
                "maker": f"m{random.integers(4 if products > 5 else 12)}",
            }
            for name in new_products
        ],
        "bought": [
            {
                "customer": buyer(),
                "product": pick(pick([all_products, all_products[:1], all_products[-2:]])),
                "day": day(),
                "amount": pick([-1, 1, 2, 2.5, 30]),
                "channel": pick(["web", "shop"]),
                "weight": pick([0.1, 0.7]),
                "rating": int(random.integers(5)),
            }
            for _ in range(sales)
        ],
        "knows": [{"a": buyer(), "b": buyer()} for _ in range(others)],
        "visit": [{"visit": name, "day": day()} for name in new_visits],
        "review": [
            {"review": name, "visit": pick(all_visits), "customer": buyer(), "stars": pick([1, 5])}
            for name in ids("review", others, str)[0]
        ],
    }


TABLES = grown({}, np.random.default_rng(0), customers=60, products=15, sales=500, others=30)


def write(folder, spec, tables, rows=None):
    """The files, with `rows` appended. Returns the graph.yaml."""
    folder.mkdir(parents=True, exist_ok=True)
    for entry, own in tables.items():
        frame = pd.DataFrame(own + (rows or {}).get(entry, []), dtype=object)
        frame.to_csv(folder / f"{FILES[entry]}.csv", index=False)
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    return folder / "graph.yaml"


def trained(folder, spec, tables=TABLES, **settings):
    """With noise on its weights, so that every input matters, those that start at zero too."""
    settings |= {"model.hidden_channels": 8, "trainer.epochs": 1, "trainer.evaluate": False}
    run = heddle.train(write(folder / "data", spec, tables), run_dir=folder / "run", **settings)
    stored = read_tensors(run.run_dir / BEST)
    for name, weight in stored["weights"].items():
        if weight.is_floating_point() and not name.endswith("numbers"):
            weight += 0.2 * torch.randn_like(weight)
    write_tensors(run.run_dir / BEST, stored)
    return run


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found.to_pandas(), expected.to_pandas(), rtol=1e-4, atol=1e-4)
