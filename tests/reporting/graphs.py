"""Small graphs for the report, in which it is known what decides the label."""

from unittest.mock import patch

import numpy as np
import pandas as pd

import heddle
from heddle.reporting.report import write_report


def analysed(folder, spec, **settings):
    """A run, and the record that its report was written from."""
    settings = {"tracking": "none", "trainer.epochs": 1, "model.hidden_channels": 16} | settings
    with patch("heddle.training.run.write_report", wraps=write_report) as written:
        run = heddle.train(heddle.load_graph(spec), run_dir=folder / "run", **settings)
    return run, written.call_args.args[2]


def edges(frame, src, dst, **keys):
    """An edge table whose columns are named after the node types."""
    ends = {"src": {"type": src, "column": src}, "dst": {"type": dst, "column": dst}}
    return {"file": pd.DataFrame(frame), **ends, **keys}


def visits(customers=150):
    """A year of purchases, and the question of who buys in the next 30 days. Each customer has a
    rate of their own, which is higher for members, and some stop for good."""
    random = np.random.default_rng(0)
    member = random.random(customers) < 0.3
    buyer = np.arange(customers).repeat(random.poisson(random.gamma(1.5, 5 + 6 * member)))
    day = random.integers(365, size=len(buyer))
    stays = day < random.integers(60, 900, size=customers)[buyer]
    orders = {
        "customer": buyer[stays],
        "product": random.integers(20, size=stays.sum()),
        "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(day[stays], "D"),
        "amount": random.gamma(2, 20, stays.sum()).round(2),
    }
    people = {
        "id": np.arange(customers),
        "age": random.integers(18, 80, customers),
        "plan": np.where(member, "member", "guest"),
    }
    features = {"age": "numeric", "plan": "category"}
    return {
        "nodes": {"customer": {"file": pd.DataFrame(people), "id": "id", "features": features}},
        "edges": {
            "bought": edges(
                orders, "customer", "product", time="date", features={"amount": "numeric"}
            )
        },
        "predict": {
            "node": "customer",
            "forecast": {"of": "bought", "aggregate": "any"},
            "horizon": "30d",
            "split": {"by": "time", "valid": "2024-08-01", "test": "2024-09-30"},
        },
    }
