"""Edge features, history columns and dates, and what a trained model keeps of them."""

import json
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch

from heddle.features.history_columns import MAX_HISTORY_COLUMNS
from heddle.runtime.errors import HeddleError
from tests.specs import edge, node, read, read_again


def ratings(**changes):
    columns = {
        "user": list("abcd") * 5,
        "film": list("vwxyz") * 4,
        "day": pd.date_range("2024-01-13", periods=20).strftime("%d/%m/%Y"),
        "stars": [1.5, 2, 4, 5] * 5,
        "paid": [3, None, 1, 2, 8] * 4,
        "how": ["web", "web", "app", None] * 5,
        "mood": [["sad"], ["sad", "glad"], [], []] * 5,
    } | changes
    features = {"stars": "numeric", "paid": "numeric", "how": "category", "mood": "tags"}
    table = edge(columns, "user", "film", time="day", features=features)
    return {"edges": {"rated": table}, "predict": {"edge": "rated", "column": "stars"}}


def test_edges_are_encoded_as_nodes_are_and_know_their_rows():
    table = ratings()["edges"]["rated"] | {"time": None, "relation": "user"}
    rows = node(table["file"].assign(id=range(20)), features=table["features"])
    raw = read({"nodes": {"row": rows}, "edges": {"rated": table}})
    found = raw.edge_tables["rated"]
    assert (found.count, found.relations, found.pair_features) == (20, tuple(raw.edges), None)
    assert torch.equal(found.dense, raw.nodes["row"].dense)
    assert torch.equal(found.tokens.tokens, raw.nodes["row"].tokens.tokens)
    assert [edges.row.tolist() for edges in raw.edges.values()] == [
        [*range(i, 20, 4)] for i in range(4)
    ]


def test_an_edges_label_is_never_among_its_own_features():
    spec = ratings()
    before, after = (read(s).edge_tables["rated"] for s in (spec, ratings(stars=[0.5, 9] * 10)))
    assert torch.equal(before.pair_features.dense, after.pair_features.dense) and not torch.equal(
        before.dense, after.dense
    )
    assert before.pair_features.dense.shape[1] == before.dense.shape[1] - 1
    asked = read_again({"edges": spec["edges"]}, read(spec), with_labels=False)
    assert torch.equal(asked.edge_tables["rated"].pair_features.dense, before.pair_features.dense)
    for keys in ({"features": {"Stars": "numeric"}}, {"where": {"stars": {"above": 3}}}):
        spec["edges"]["used"] = edge(spec["edges"]["rated"]["file"], "user", "how", **keys)
        with pytest.raises(HeddleError, match=r"edges.used.*is the label"):
            read(spec)


def test_history_columns_are_named_columns_in_their_own_units():
    assert read(ratings()).edge_tables["rated"].history_columns is None
    summed = read(ratings(), history=True).edge_tables["rated"].history_columns
    expected = {
        "how is empty": [0, 0, 0, 1], "how=web": [1, 1, 0, 0], "how=app": [0, 0, 1, 0],
        "mood is empty": [0, 0, 1, 1], "mood=sad": [1, 1, 0, 0], "mood=glad": [0, 1, 0, 0],
        "paid": [3, np.nan, 1, 2], "paid is empty": [0, 1, 0, 0], "stars": [1.5, 2, 4, 5],
    }  # fmt: skip
    assert summed.names == tuple(expected)
    np.testing.assert_array_equal(summed.values[:4].T, list(expected.values()))


def test_history_columns_have_a_limit_that_every_column_gets_a_share_of():
    columns = {f"c{i}": list("abcdefgh") for i in range(10)}
    users = node(columns | {"id": list("abcdefgh")}, features=dict.fromkeys(columns, "category"))
    spec = {
        "nodes": {"user": users},
        "edges": {"e": edge({"user": ["z"], "b": [1]}, "user", "b", dangling="add")},
    }
    summed = read(spec, history=True).nodes["user"].history_columns
    assert len(summed.names) == MAX_HISTORY_COLUMNS and {"c0=a", "c9=c"} <= set(summed.names)
    assert summed.values[8].isnan().all()


@pytest.mark.parametrize(("times", "relative"), [(None, True), (range(20), False)])
def test_dates_are_relative_only_on_a_calendar(times, relative):
    spec = ratings(**({"day": times} if times else {}))
    users = {"id": list("abcd"), "born": ["1970-01-02", None, "1980-01-01", "1990-01-01"]}
    spec["nodes"] = {"user": node(users, features={"born": "date"})}
    trained = read(spec, relative_dates=True)
    for found in (trained.nodes["user"], read_again(spec, trained).nodes["user"]):
        assert (found.dense is None, found.dates is not None) == (relative, relative)
        if relative:
            np.testing.assert_array_equal(found.dates.values[:2, 0], [86_400, np.nan])


@pytest.mark.parametrize(
    "predict",
    [
        {"edge": "rated", "column": "stars"},
        {"edge": "rated", "horizon": "2d"},
        {"node": "user", "forecast": {"of": "rated", "aggregate": "count"}, "horizon": "2d"},
    ],
)
def test_rows_after_training_do_not_reach_the_encoders(predict):
    def fitted(last_paid, last_how):
        spec = ratings(paid=[*range(18), last_paid, last_paid], how=["web"] * 19 + [last_how])
        table = spec["edges"]["rated"]["file"].assign(id=range(20))
        spec["nodes"] = {
            "row": node(table, time="day", features={"paid": "numeric", "how": "category"})
        }
        raw = read(spec | {"predict": predict}, history=True)
        return raw.encoders, raw.readings["edge_encoders"], raw.readings["history_columns"]

    assert fitted(99, "web") == fitted(None, "new")


def test_newer_data_is_read_as_training_was():
    trained = read(ratings(), history=True)
    stored = deepcopy(trained.readings)
    assert json.loads(json.dumps(stored)) == stored
    newer = ratings(day=["02/03/2024"] * 20, how=["app"] * 20)  # Alone, the day could come second.
    raw = read_again(newer, trained, with_labels=False)
    assert set(next(iter(raw.edges.values())).time) == {pd.Timestamp("2024-03-02").timestamp()}
    old, new = trained.edge_tables["rated"], raw.edge_tables["rated"]
    assert new.history_columns.names == old.history_columns.names and torch.equal(
        new.dense[:, 3:], old.dense[:, 3:]
    )
    assert trained.readings == stored
    assert any("'day'" in note and "day_first" in note for note in trained.notes)
    del newer["edges"]["rated"]["features"]["how"]
    with pytest.raises(HeddleError, match=r"edges.rated.features lacks `how: category`"):
        read_again(newer, trained)
