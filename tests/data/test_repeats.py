"""Overlapping exports count each row once, or are refused. Real repeats stay."""

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.runtime.errors import HeddleError
from tests.specs import edge, named_edges, read
from tests.tables import train

DRAW = np.random.default_rng(0)
ORDERS = pd.DataFrame(
    {
        "order": range(2000),
        "user": DRAW.integers(20, size=2000),
        "item": DRAW.integers(9, size=2000),
        "day": np.arange(2000) // 20,
        "paid": DRAW.integers(2, size=2000),
    }
)
BARE = ORDERS.drop(columns="order")


@pytest.fixture
def exported(tmp_path):
    def spec(*parts, **keys):
        for number, part in enumerate(parts):
            part.to_csv(tmp_path / f"{number}.csv", index=False)
        bought = edge({}, "user", "item", time="day", features={"paid": "numeric"})
        return {"edges": {"bought": bought | {"file": tmp_path} | keys}}

    return spec


@pytest.mark.parametrize("start", [0, 980, 999])
def test_files_that_share_ids_are_refused_until_unique_says_what_to_do(exported, start):
    parts = ORDERS[:1000].assign(exported=1), ORDERS[start:].assign(exported=2)
    message = f"1.csv, row 2.*0.csv, row {start + 2}.* {1000 - start:,} .*`unique: order`"
    with pytest.raises(HeddleError, match=message):
        read(exported(*parts))
    assert len(named_edges(read(exported(*parts, unique="order")))) == 2000
    assert len(named_edges(read(exported(*parts, unique=False)))) == 3000 - start


@pytest.mark.parametrize(("start", "keys"), [(0, {"time": None}), (960, {})])
def test_files_without_ids_that_overlap_are_refused(exported, start, keys):
    with pytest.raises(HeddleError, match="`unique: false`"):
        read(exported(BARE[:1000], BARE[start:], **keys))


@pytest.mark.parametrize("time", ["day", None])
@pytest.mark.parametrize(
    "parts",
    [
        [BARE[start::4] for start in range(4)],
        [BARE[:1010], BARE[1010:]],
        [ORDERS[:1000], ORDERS[1000:]],
        [BARE[at : at + 1000].assign(row=range(1000)) for at in (0, 1000)],
        [BARE.assign(shop=shop) for shop in "ab"],
    ],
    ids=["dealt out", "cut within a day", "with ids", "with row numbers", "of two shops"],
)
def test_real_repeats_stay(exported, parts, time):
    assert BARE.duplicated().sum() > 30
    assert len(named_edges(read(exported(*parts, time=time)))) == sum(map(len, parts))


def test_rows_with_one_id_must_agree_and_an_empty_id_repeats_none(exported):
    with pytest.raises(HeddleError, match=r"1.csv, row 2, column 'paid'.*order of .*0.csv, row 2"):
        read(exported(ORDERS, ORDERS[:1].assign(paid=7), unique="order"))
    more = ORDERS[:3].astype({"paid": float}), ORDERS.iloc[[5, 5]].assign(order=None)
    assert len(named_edges(read(exported(ORDERS, *more, unique=["order", "user"])))) == 2002


def test_a_table_of_nodes_takes_unique_too(exported):
    spec = exported(ORDERS[:1000], ORDERS[900:], src={"type": "order", "column": "order"})
    orders = {"file": spec["edges"]["bought"]["file"], "id": "order", "unique": "order"}
    assert len(named_edges(read(spec | {"nodes": {"order": orders}}))) == 2000


@pytest.mark.slow
def test_a_request_s_row_that_the_table_has_counts_once(exported, tmp_path_factory):
    question = {"node": "user", "forecast": {"of": "bought", "aggregate": "count"}, "horizon": 10}
    graph = heddle.load_graph(exported(ORDERS, unique="order") | {"predict": question})
    alone = {"model.trees": False}  # One more row need not move the answer of trees.
    run, row = train(graph, tmp_path_factory.mktemp("run"), 1, **alone), ORDERS.iloc[-1].to_dict()
    before, again, new = (
        run.predict(ids=[row["user"]], rows=rows)["prediction"][0].as_py()
        for rows in (None, {"bought": [row]}, {"bought": [row | {"order": 5000}]})
    )
    assert again == pytest.approx(before, 1e-5) != new
