"""Forecasts of labels and of links, from tables to answers."""

import datetime

import numpy as np
import pandas as pd
import pytest
from pyarrow import parquet
from sklearn import metrics

import heddle
from heddle.runtime.errors import HeddleError

START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)
ENDS = {"src": {"type": "user", "column": "user"}, "dst": {"type": "item", "column": "item"}}
DATES = {"by": "time", "valid": "2024-09-01", "test": "2024-10-01"}


def sales_table(seed=0, users=150, count=2500):
    """Each user has a pace, and mostly buys four favourites."""
    random = np.random.default_rng(seed)
    pace = random.gamma(0.7, size=users)
    user = random.choice(users, count, p=pace / pace.sum())
    favourite = random.integers(60, size=(users, 4))[user, random.integers(4, size=count)]
    item = np.where(random.random(count) < 0.8, favourite, random.integers(60, size=count))
    columns = {"user": [f"u{n:03}" for n in user], "item": [f"i{n}" for n in item]}
    return pd.DataFrame(
        columns
        | {"day": START + DAY * random.integers(310, size=count)}
        | {"paid": random.gamma(2, size=count).round(1), "shop": random.choice(list("abc"), count)}
    )


def graph_of(sales, predict, nodes=None):
    features = {"paid": "numeric", "shop": "category"}
    edges = {"buys": {"file": sales, "time": "day", "features": features} | ENDS}
    return heddle.load_graph({"nodes": nodes, "edges": edges, "predict": predict})


def question(**forecast):
    return {"node": "user", "forecast": {"of": "buys"} | forecast, "horizon": "30d", "split": DATES}


def train(graph, folder, epochs=2, **settings):
    settings = {"trainer.epochs": epochs, "model.hidden_channels": 32} | settings
    return heddle.train(
        graph, run_dir=folder, tracking="none", report={"enabled": False}, **settings
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(graph_of(sales_table(), question(aggregate="any")), tmp_path_factory.mktemp("run"))


def test_training_writes_each_example_under_its_id_and_time(run):
    frame, sales = pd.read_parquet(run.run_dir / "predictions.parquet"), sales_table()
    assert list(frame)[:6] == ["id", "time", "split", "label", "prediction", "probability"]
    test = frame[frame.split == "test"]
    window = sales[(sales.day > "2024-10-01") & (sales.day <= "2024-10-31")]
    assert set(test.time) == {pd.Timestamp("2024-10-01")}
    assert set(test.id) == set(sales.user[sales.day <= "2024-10-01"])
    assert ((test.label == "1") == test.id.isin(window.user)).all()
    summary = run.summary
    assert summary["metric"] == "roc_auc" and summary["test"]["roc_auc"] > 0.7
    assert metrics.roc_auc_score(test.label, test.probability) == pytest.approx(
        summary["test"]["roc_auc"]
    )
    assert ((frame.probability > summary["threshold"]) == (frame.prediction == "1")).all()
    assert run.evaluate()["test"] == pytest.approx(summary["test"])


def test_a_score_does_not_depend_on_how_it_is_asked_for(run):
    frame = pd.read_parquet(run.run_dir / "predictions.parquet").sample(40, random_state=0)
    again = run.predict(examples=frame[["id", "time"]]).to_pandas()
    pd.testing.assert_frame_equal(again, frame.reset_index(drop=True), atol=1e-6)
    first = frame.iloc[0]
    for at in (first.time, first.time.date(), str(first.time.date())):
        alone = run.predict(ids=[first.id], at=at)["probability"].to_pylist()
        assert alone == pytest.approx([first.probability], abs=1e-6)
    today = run.predict().to_pandas()
    assert set(today.time) == {sales_table().day.max()} and today.label.isna().all()
    assert sorted(today.id) == sorted(set(sales_table().user))


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"ids": ["nobody"]}, "no user 'nobody'"),
        ({"at": "soon"}, "at: .*soon"),
        ({"top_k": 3}, "top_k: a run of node_classification"),
        ({"ids": ["u001"], "examples": pd.DataFrame({"id": ["u001"]})}, "not both"),
    ],
)
def test_questions_that_do_not_fit_are_refused(run, asked, message):
    with pytest.raises(HeddleError, match=message):
        run.predict(**asked)


def other_futures(sales, moment, seed):
    """The same past, with no future and with another one, in which new ids appear."""
    past, other = sales[sales.day <= moment], sales_table(seed + 100, users=200)
    other = other[other.day > moment].assign(paid=1e9, shop="z", item=lambda f: f.item + "x")
    return past, pd.concat([other, past]).sample(frac=1, random_state=seed)


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {}),
        (1, {"model": "graphsage", "sampler.strategy": "uniform", "sampler.fanout_scope": "total"}),
        (2, {"model": "graphsage", "model.aggr": "lstm", "sampler.fanouts": 2}),
    ],
)
def test_no_row_after_a_time_changes_a_prediction_at_it(tmp_path, seed, settings):
    sales, predict = sales_table(seed), question(aggregate="sum", column="paid")
    run = train(graph_of(sales, predict), tmp_path, 1, **settings)
    assert run.summary["metric"] == "deviance"
    moment = START + DAY * int(np.random.default_rng(seed).integers(60, 250))
    ids = sorted(set(sales.user[sales.day <= moment]))
    before = run.predict(ids=ids, at=moment)["prediction"].to_numpy()
    for changed in other_futures(sales, moment, seed):
        after = run.predict(graph_of(changed, None), ids=ids, at=moment, accept=["scale"])[
            "prediction"
        ].to_numpy()
        np.testing.assert_allclose(after, before, rtol=1e-5, atol=1e-6)
    later = run.predict(ids=ids, at=moment + 20 * DAY)["prediction"].to_numpy()
    assert np.abs(later - before).max() > 1e-3


QUICK = {"model.num_layers": 1, "sampler.batch_size": 64}
RULES = {
    "an event in the last 30 days": lambda ages: (ages <= 30 * DAY).any(),
    "at least three events": lambda ages: len(ages) >= 3,
}


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("model", "horizon"), [("rgcn", {"horizon": "30d"}), ("graphsage", {})])
def test_counting_and_recency_are_learned(tmp_path, rule, model, horizon):
    sales, random = sales_table(1, users=300, count=2000), np.random.default_rng(0)
    days = dict(list(sales.groupby("user").day))
    when = START + DAY * random.integers(30, 310, size=3000)
    labels = pd.DataFrame({"user": random.choice(list(days), 3000), "when": when})
    labels["y"] = [
        int(RULES[rule](t - days[user][days[user] < t])) for user, t in labels.itertuples(False)
    ]
    predict = {"node": "user", "file": labels, "id": "user", "time": "when", "column": "y"}
    run = train(
        graph_of(sales, predict | {"horizon": 0} | horizon), tmp_path, 10, model=model, **QUICK
    )
    assert run.summary["test"]["roc_auc"] >= 0.99


def test_labels_that_only_the_future_tells_stay_at_chance(tmp_path):
    random = np.random.default_rng(0)
    columns = {"user": random.integers(400, size=4000), "item": 0, "paid": 1.0, "shop": "a"}
    sales = pd.DataFrame(columns | {"day": START + DAY * random.integers(310, size=4000)})
    summary = train(graph_of(sales, question(aggregate="any")), tmp_path, 4).summary
    assert 0.42 < summary["test"]["roc_auc"] < 0.58


@pytest.mark.parametrize("kind", ["category", "tags"])
def test_label_tables_of_other_kinds(tmp_path, kind):
    sales = sales_table()
    labels = sales.drop_duplicates(["user", "day"], keep=False)[["user", "day", "shop"]]
    labels = labels.assign(
        day=labels.day + DAY, shop=labels.shop + ("|any" if kind == "tags" else "")
    )
    predict = {"node": "user", "file": labels, "id": "user", "time": "day", "column": "shop"}
    run = train(graph_of(sales, predict | {"type": kind, "horizon": 0}), tmp_path, 12)
    frame = parquet.read_table(tmp_path / "predictions.parquet").to_pandas()
    shown = (
        frame.label.map(lambda tags: "|".join(sorted(tags, key=len)))
        if kind == "tags"
        else frame.label
    )
    assert shown.tolist() == labels.shop.tolist()
    assert run.summary["test"]["macro_f1"] > 0.95  # The sale of the day before is the latest one.


def test_timed_nodes_count_with_history_in_place_of_degrees(tmp_path):
    sales = sales_table(users=1000, count=5000)
    users = pd.DataFrame({"id": sorted(set(sales.user))})
    users["joined"] = START + DAY * np.random.default_rng(0).integers(310, size=len(users))
    so_far = sales.merge(users, left_on="user", right_on="id").query("day < joined").user
    users["y"] = (users.id.map(so_far.value_counts()).fillna(0) >= 2).astype(int)
    nodes = {"user": {"file": users, "id": "id", "time": "joined", "embedding": False}}
    predict = {"node": "user", "column": "y", "split": {"by": "time"}}
    settings = {"model.history": True, "sampler.batch_size": 64}
    assert (
        train(graph_of(sales, predict, nodes), tmp_path, 8, **settings).summary["test"]["roc_auc"]
        > 0.99
    )
    nodes["user"]["degrees"] = True
    with pytest.raises(HeddleError, match=r"its future.*model\.history=true"):
        train(graph_of(sales, predict, nodes), tmp_path / "refused")


def links(repeats):
    return {"edge": "buys", "horizon": "30d", "repeats": repeats, "split": DATES}


@pytest.fixture(scope="module")
def link_run(tmp_path_factory):
    graph = graph_of(sales_table(), links(repeats=True))
    return train(
        graph, tmp_path_factory.mktemp("links"), 6, **{"task.k": 4, "sampler.batch_size": 64}
    )


def test_a_link_forecast_recommends_repeats_and_is_measured_on_its_window(link_run):
    sales, test = sales_table(), link_run.summary["test"]
    window = sales[(sales.day > "2024-10-01") & (sales.day <= "2024-10-31")]
    truth = window.groupby("user").item.apply(set)
    top = link_run.predict(ids=list(truth.index), at="2024-10-01", top_k=4).to_pandas()
    recalls = [
        len(truth[user] & set(own)) / len(truth[user]) for user, own in top.groupby("src").dst
    ]
    assert np.mean(recalls) == pytest.approx(test["recall@4"])
    assert test["recall@4"] > 0.6 > 3 * test["popularity_recall@4"]
    written = pd.read_parquet(link_run.run_dir / "predictions.parquet").query("split == 'test'")
    assert written.label.tolist() == [
        dst in truth[src] for src, dst in written[["src", "dst"]].values
    ]
    scored = link_run.predict(pairs=top[["src", "dst", "time"]])
    np.testing.assert_allclose(scored["score"], top.score, atol=1e-4)
    assert link_run.evaluate()["test"] == pytest.approx(test)
    earlier = links(repeats=True) | {"split": DATES | {"valid": "2024-06-01"}}
    assert link_run.evaluate(graph_of(sales, earlier)) == {"valid": {}, "test": pytest.approx(test)}


def test_no_later_row_changes_a_link_forecast(link_run):
    sales, moment = sales_table(), datetime.datetime(2024, 1, 20)
    ids = sorted(set(sales.user[sales.day <= moment]))
    before = link_run.predict(ids=ids, at=moment, top_k=100).to_pandas()
    assert set(before.dst) == set(sales.item[sales.day <= moment]) != set(sales.item)
    for changed in other_futures(sales, moment, 0):
        after = link_run.predict(
            graph_of(changed, None), ids=ids, at=moment, accept=["scale"], top_k=100
        ).to_pandas()
        scores = (frame.set_index(["src", "dst"]).score.sort_index() for frame in (after, before))
        pd.testing.assert_series_equal(*scores, atol=1e-4)


def test_without_repeats_only_new_links_count_and_noise_stays_at_chance(tmp_path):
    sales = sales_table(count=4000).assign(item=np.random.default_rng(1).integers(200, size=4000))
    run = train(graph_of(sales, links(repeats=False)), tmp_path, 3, task={"num_negatives": 20})
    assert 0.05 < run.summary["test"]["recall@20"] < 0.2
    top = run.predict(top_k=200).to_pandas().astype({"dst": int})
    assert top.merge(sales, left_on=["src", "dst"], right_on=["user", "item"]).empty
    assert len(top) == sales.user.nunique() * 200 - len(sales.drop_duplicates(["user", "item"]))
