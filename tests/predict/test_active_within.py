"""A question about all nodes leaves out those that `active_within` left out of training."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import heddle
from tests.predict.growing_shop import FORECAST, TABLES, grown, spec_of, write

RATED = {"of": "bought", "aggregate": "sum", "column": "amount", "where": {"rating": {"above": 2}}}
SPLIT = {"by": "time", "valid": "2024-03-01", "test": "2024-04-01"}
MORE = grown(TABLES, np.random.default_rng(1), 0, 0, 300, 0, days=200)["bought"]
SHOP = TABLES | {"bought": TABLES["bought"] + MORE}
QUESTIONS = {
    "days": FORECAST | {"forecast": RATED, "active_within": "10d"},  # `rating` is no feature.
    "months": FORECAST | {"horizon": "1mo", "active_within": "1mo", "split": SPLIT},
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @cache
    def train(name):
        folder, keys = tmp_path_factory.mktemp(name), {"tracking": "none", "report.enabled": False}
        graph = write(folder / "data", spec_of(QUESTIONS[name], timed=True), SHOP)
        return heddle.train(graph, model="trees", run_dir=folder / "run", **keys)

    return train


def scored(run, *graph, **keys):
    return set(run.predict(*graph, **keys)["id"].to_pylist())


@pytest.mark.parametrize("name", QUESTIONS)
def test_all_nodes_are_those_that_were_examples_at_that_time(run_of, name):
    run = run_of(name)
    examples = pd.read_parquet(run.run_dir / "predictions.parquet")
    assert examples["time"].nunique() > 1
    for time, rows in examples.groupby("time"):
        assert scored(run, at=time) == set(rows["id"]) < {c["customer"] for c in TABLES["customer"]}


def test_a_node_that_is_named_or_gets_a_matching_row_is_scored(run_of, tmp_path, caplog):
    run, spec = run_of("days"), spec_of(QUESTIONS["days"], timed=True)
    active, everyone = scored(run), {row["customer"] for row in TABLES["customer"]}
    assert f"leaves out {60 - len(active)} of 60 customer nodes" in caplog.text
    gone, also_gone, *_ = sorted(everyone - active)
    assert scored(run, ids=[gone]) == {gone}

    last = TABLES["bought"][0] | {"day": max(row["day"] for row in SHOP["bought"]), "amount": 1}
    sales = [last | {"customer": gone, "rating": 4}, last | {"customer": also_gone, "rating": 1}]
    assert scored(run, rows={"bought": sales}) == active | {gone}

    del spec["predict"]
    assert scored(run, heddle.load_graph(write(tmp_path / "without", spec, SHOP))) == active
    spec["predict"] = QUESTIONS["days"] | {"active_within": None}
    assert scored(run, heddle.load_graph(write(tmp_path / "for all", spec, SHOP))) == everyone
