"""Events between two nodes are also judged by what the two have had to do with each other."""

import pandas as pd
import pytest

from tests.tables import graph_of, noise, table, train


def meetings():
    """A meeting goes well if the two have met before, which neither's own history tells."""
    rows = noise(1500, 45).sort_values("t", ignore_index=True)
    return rows.assign(y=rows.duplicated(["s", "d"]).astype(int))


def graph(rows):
    return graph_of({"e": table(rows, time="t")}, {"edge": "e", "column": "y"})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(graph(meetings()), tmp_path_factory.mktemp("run"), model="trees")


def test_trees_read_the_past_of_a_pair(run, tmp_path):
    plain = train(graph(meetings()), tmp_path, model="trees", **{"model.pair_features": False})
    assert plain.summary["test"]["roc_auc"] < 0.7 and run.summary["test"]["roc_auc"] > 0.99


def test_a_new_row_counts_and_the_pair_is_the_reason(run):
    rows = meetings()
    target = min(set(rows.d) - set(rows.d[rows.s == 0]))
    pair = pd.DataFrame({"s": [0], "d": target, "t": 1501})
    new = {"s": 0, "d": target, "t": 1500, "y": 0}
    before, after = (
        run.predict(pairs=pair, rows=added)["probability"][0].as_py()
        for added in (None, {"e": [new]})
    )
    whole = graph(pd.concat([rows, pd.DataFrame([new])]))
    assert before < 0.5 < after
    assert after == pytest.approx(run.predict(whole, pairs=pair)["probability"][0].as_py())
    reasons = run.explain(graph=whole, pairs=pair).to_pandas()
    assert reasons.column.dropna().iloc[0].startswith("this pair's links")
    assert reasons[reasons.kind == "edge"].dst.iloc[0] == str(target)
