"""`report.by` against pandas, and what counts as doing much worse."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error

import heddle
from heddle.runtime.errors import HeddleError
from heddle.tasks.label_kinds import label_head
from heddle.training.weak_spots import weak_spots
from tests.reporting.graphs import visits
from tests.tables import graph_of, noise, table, train

QUICK = {"model.hidden_channels": 8, "model.trees": False}


def check(run, column, rows):
    """`rows` are the test rows, with the label `y`, the `prediction` and the column."""
    groups = rows.groupby(rows[column].fillna("(empty)").astype(str))
    wanted = {
        name: (len(part), mean_absolute_error(part.y, part.prediction)) for name, part in groups
    }
    found = run.summary["segments"][column]
    assert found.keys() == wanted.keys()
    for name, metrics in found.items():
        assert (metrics["count"], metrics["mae"]) == pytest.approx(wanted[name], abs=1e-5)


def of_test(run):
    rows = pd.read_parquet(run.run_dir / "predictions.parquet")
    return rows[rows.split == "test"]


def users():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"id": random.permutation(150).astype(str), "y": random.normal(size=150)})
    return frame.assign(region=random.choice(["north", "south", None], 150), age=np.arange(150))


def test_a_column_of_the_nodes(tmp_path):
    nodes = {"user": {"file": users(), "id": "id"}}
    graph = graph_of({"e": table(noise(500))}, {"node": "user", "column": "y"}, nodes)
    run = train(graph, tmp_path, 1, **QUICK, **{"report.by": ["region", "age"]})
    rows = of_test(run).merge(users())
    check(run, "region", rows)
    ranges = pd.cut(rows.age, [0, 29, 59, 89, 119, 150], right=False)
    names = ["0 to 28", "29 to 58", "59 to 88", "89 to 118", "119 to 149"]
    check(run, "age", rows.assign(age=ranges.cat.rename_categories(names).astype(str)))


def test_columns_of_a_table_of_labels_and_of_its_nodes(tmp_path):
    labels = noise(600, seed=1).assign(t=lambda rows: rows.t * 5, kind=lambda rows: rows.d % 3)
    labels.loc[::7, "s"] = 999
    predict = {"node": "user", "file": labels, "id": "s", "time": "t", "column": "y"}
    predict |= {"type": "numeric", "horizon": 0, "dangling": "drop"}
    graph = graph_of(
        {"e": table(noise(), time="t")}, predict, {"user": {"file": users(), "id": "id"}}
    )
    run = train(graph, tmp_path, 1, **QUICK, **{"report.by": ["kind", "region"]})
    rows = of_test(run).merge(labels, left_on="time", right_on="t").merge(users()[["id", "region"]])
    for column in ("kind", "region"):
        check(run, column, rows)


def test_a_column_of_edges_whose_pairs_repeat(tmp_path):
    events = noise(1000, 10).assign(kind=np.random.default_rng(0).choice(list("abc"), 1000))
    graph = graph_of(
        {"e": table(events, time="t")}, {"edge": "e", "column": "y", "type": "numeric"}
    )
    run = train(graph, tmp_path, 1, **QUICK, **{"report.by": ["kind"]})
    check(run, "kind", of_test(run).merge(events, left_on="time", right_on="t"))


def test_a_bad_column_is_refused_before_training(tmp_path):
    with pytest.raises(HeddleError, match=r"report.by=.* no column 'plna' .*'plan'"):
        train(heddle.load_graph(visits()), tmp_path / "run", **{"report.by": ["plna"]})
    links = graph_of({"e": table(noise(300))}, {"edge": "e"})
    with pytest.raises(HeddleError, match=r"report.by=.* predicts a column"):
        train(links, tmp_path / "run", **{"report.by": ["y"]})
    assert not (tmp_path / "run").exists()


def weak_groups(kind, truth, scores, metric, size):
    head = label_head(kind, ["0", "1"] * (kind == "binary"))
    groups = list(enumerate(np.arange(len(truth)).reshape(-1, size)))
    return [
        spot["name"]
        for spot in weak_spots(head.measure(truth, scores[:, None]), truth, groups, metric)
    ]


@pytest.mark.parametrize("metric", ["average_precision", "roc_auc"])
def test_a_group_without_signal_is_weak_and_an_unlucky_one_is_not(metric):
    random = np.random.default_rng(0)
    truth, chance = (random.random(2000) < 0.1).astype(int), random.normal(size=2000)
    assert weak_groups(
        "binary", truth, chance + 2 * truth * (np.arange(2000) >= 500), metric, 500
    ) == [0]
    assert not weak_groups("binary", truth[:400], (chance + truth)[:400], metric, 40)


def test_larger_errors_on_larger_amounts_are_no_weakness():
    random = np.random.default_rng(0)
    size, chance = np.repeat([1, 1, 1, 10], 500), random.normal(size=2000)
    assert not weak_groups("regression", size * (10 + chance), 10.0 * size, "mae", 500)
    assert weak_groups("regression", 50 + size * chance, np.full(2000, 50.0), "mae", 500) == [3]


def test_a_segment_with_few_right_flags_is_weak_whatever_its_roc_auc(tmp_path):
    random, rows = np.random.default_rng(0), noise(4000, 20)
    rows["kind"] = random.choice(["common", "rare"], len(rows))
    rows["y"] = random.random(len(rows)) < np.where(rows.kind == "rare", 0.02, 0.3)
    rows["size"] = random.normal(size=len(rows)) + 1.2 * rows.y
    predict = {"edge": "e", "column": "y", "split": {"by": "time", "valid": 1500, "test": 2000}}
    graph = graph_of({"e": table(rows, time="t", features={"size": "numeric"})}, predict)
    (spot,) = train(graph, tmp_path, model="trees", **{"report.by": ["kind"]}).summary["weak_spots"]
    assert (spot["name"], spot["metric"]) == ("rare", "average_precision")
