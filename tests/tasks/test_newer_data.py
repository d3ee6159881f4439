"""A trained run is measured on other data, and a link run is asked about some sources at a time."""

import numpy as np
import pandas as pd
import pytest

from heddle.runtime.errors import HeddleError
from tests.tables import graph_of, noise, table, train

QUICK = {"model.hidden_channels": 8, "sampler.fanouts": -1}
ROWS = noise(300, 25).drop_duplicates(["s", "d"]).sort_values("t", ignore_index=True)
ROWS["fold"] = ["train"] * (len(ROWS) - 60) + ["valid"] * 30 + ["test"] * 30


@pytest.mark.parametrize("keys", [{}, {"time": "t"}])
@pytest.mark.parametrize("label", [{}, {"column": "y", "type": "numeric"}])
def test_edges_that_the_model_trained_on_are_not_tested(tmp_path, caplog, keys, label):
    """In the newer split, the last 20 training edges are for validation."""

    def graph(rows):
        return graph_of({"e": table(rows, **keys)}, {"edge": "e", "split": "fold"} | label)

    run, moved = train(graph(ROWS), tmp_path, 1, **QUICK), ROWS.index[-80:-60]
    assert run.evaluate()["valid"] == pytest.approx(run.summary["valid"])
    assert "the model trained on" not in caplog.text
    newer = ROWS.assign(fold=ROWS.fold.mask(ROWS.index.isin(moved), "valid"))
    found = run.evaluate(graph(newer))
    assert "Left out 20 held-out edges that the model trained on" in caplog.text
    if label:  # Their labels are not scored. With times they are history, as in the old split.
        y = newer.y.mask(newer.index.isin(moved), 1000)
        expected = run.evaluate(graph(ROWS.assign(y=y))) if keys else found
        assert run.evaluate(graph(newer.assign(y=y))) == expected
    with pytest.raises(HeddleError, match="no labelled valid or test rows"):
        run.evaluate(graph(ROWS[:100].assign(fold="test")), accept=["history"])
    only_new = run.evaluate(graph(ROWS[-30:]), accept=["history"])
    assert only_new["valid"] == {} and only_new["test"][run.summary["metric"]] > 0


@pytest.mark.parametrize("on", ["node", "edge"])
def test_a_new_class_counts_as_an_error(tmp_path, on):
    rows = ROWS.assign(id=ROWS.index, y=np.array(["b", "c", "d"])[ROWS.d % 3])

    def graph(rows):
        if on == "edge":
            edges = {"e": table(rows, features={"d": "category"})}
            return graph_of(edges, {"edge": "e", "column": "y", "split": "fold"})
        nodes = {"user": {"file": rows, "id": "id", "features": {"d": "category"}}}
        predict = {"node": "user", "column": "y", "split": "fold"}
        return graph_of({"e": table(rows[["s", "d"]])}, predict, nodes)

    run = train(graph(rows), tmp_path, 12, **{"trainer.lr": 0.05, "sampler.fanouts": 0})
    assert run.summary["test"]["accuracy"] == 1
    newer = rows.assign(y=rows.y.mask(rows.index >= len(rows) - 6, "a"))
    found = run.evaluate(graph(newer))
    assert found["test"]["accuracy"] == pytest.approx(24 / 30) and found["test"]["loss"] is None
    assert found["valid"] == pytest.approx(run.summary["valid"])


@pytest.mark.parametrize("history", [False, True])
def test_links_for_some_sources_at_a_time(tmp_path, history):
    items = pd.DataFrame({"d": range(25), "t": [0] * 24 + [200]})

    def graph(rows):
        nodes = {"item": {"file": items, "id": "d", "time": "t"}}
        return graph_of({"e": table(rows, time="t")}, {"edge": "e"}, nodes)

    run = train(graph(ROWS), tmp_path, 1, **QUICK | {"model.history": history})
    for at in (None, 150):
        everyone = run.predict(at=at, top_k=25).to_pandas()
        some = run.predict(ids=[7, "3"], at=at, top_k=25).to_pandas()
        expected = pd.concat([everyone[everyone.src == source] for source in "73"])
        pd.testing.assert_frame_equal(some, expected.reset_index(drop=True), atol=1e-4)
    past = ROWS[ROWS.t <= 150]
    assert set(some.dst[some.src == "7"].astype(int)) == set(range(24)) - set(past.d[past.s == 7])
    then = run.predict(graph(past), ids=[7, 3], at=150, top_k=25).to_pandas()
    pd.testing.assert_frame_equal(some, then, atol=1e-4)
    assert run.predict(ids=[], at=150).column_names == list(some)
    with pytest.raises(HeddleError, match="no user 'x'"):
        run.predict(ids=[7, "x"])


def test_an_id_names_its_node_in_each_type_of_source(tmp_path):
    """Only the shops' ids keep their point, so that `1.0` and `1` are two shops and one user."""
    shops = pd.DataFrame({"s": ["1", "1.0", "north"] * 10, "d": np.arange(30) % 11})
    edges = {"e": table(ROWS), "sells": table(shops, "shop")}
    run = train(graph_of(edges, {"edge": "all"}), tmp_path, 1, **QUICK)
    found = run.predict(ids=["1.0", "north", 2], top_k=1).to_pandas()
    expected = [("e", "1"), ("e", "2"), ("sells", "1.0"), ("sells", "north")]
    assert sorted(zip(found.relation, found.src, strict=True)) == expected
    with pytest.raises(HeddleError, match="no shop or user 'south'"):
        run.predict(ids=[2, "south"])
