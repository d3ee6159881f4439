"""A small shop as tables. A customer's segment is the kind of product that they mostly buy."""

import numpy as np
import pandas as pd
import yaml

SPEC = {
    "nodes": {
        "customer": {
            "file": "customers.csv",
            "id": "customer_id",
            "features": {"age": "numeric", "country": "category", "joined": "date"},
        },
        "product": {
            "file": "products.csv",
            "id": "product_id",
            "features": {"title": "text", "tags": "tags"},
            "embedding": True,
        },
    },
    "edges": {
        "bought": {
            "file": "orders.csv",
            "src": {"type": "customer", "column": "customer_id"},
            "dst": {"type": "product", "column": "product_id"},
        },
        "made_by": {
            "file": "products.csv",
            "src": {"type": "product", "column": "product_id"},
            "dst": {"type": "maker", "column": "maker_id"},
        },
    },
    "predict": {"node": "customer", "column": "segment"},
}
KINDS = ["garden", "kitchen", "sport"]


def shop_frames(customers=300):
    random = np.random.default_rng(0)
    kind = np.arange(customers) % 3
    ids = np.array([f"{i:04}" for i in range(customers)])
    buyer = np.arange(customers).repeat(4)
    product = random.integers(10, size=len(buyer)) * 3 + kind[buyer]
    days = pd.to_timedelta(random.integers(900, size=customers), "D")
    return {
        "customers.csv": pd.DataFrame(
            {
                "customer_id": ids,
                "age": random.uniform(18, 80, customers).round(1),
                "country": random.choice(["NA", "DE", "Côte d'Ivoire"], customers),
                "joined": (pd.Timestamp("2021-01-01") + days).strftime("%Y-%m-%d"),
                "segment": np.array(KINDS)[kind],
            }
        ),
        "products.csv": pd.DataFrame(
            {
                "product_id": [f"p{i}" for i in range(30)],
                "title": [f"A {KINDS[i % 3]} thing, number {i}" for i in range(30)],
                "tags": [f"size{i % 4}|colour{i % 5}" for i in range(30)],
                "maker_id": [f"m{i % 7}" for i in range(30)],
            }
        ),
        "orders.csv": pd.DataFrame(
            {"customer_id": ids[buyer], "product_id": [f"p{i}" for i in product]}
        ),
    }


def write_shop(folder, frames=None, spec=SPEC):
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in (frames or shop_frames()).items():
        frame.to_csv(folder / name, index=False)
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return folder / "graph.yaml"
