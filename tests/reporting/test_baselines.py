"""What the report sets the model beside, and what it concludes."""

import re

import numpy as np
import pandas as pd
import pytest
import torch

import heddle
from heddle.config import compose
from heddle.features.inputs import node_inputs
from heddle.reporting.report import write_report
from heddle.tasks.metrics import calibration
from heddle.training import breakdowns, label_analysis
from heddle.training.flat_table import flat_table
from heddle.training.setup import build_trainer, training_data
from heddle.training.shuffling import shuffled
from tests.reporting.graphs import analysed, edges, visits

USERS = 400


def headline(run):
    page = (run.run_dir / "report.html").read_text()
    return re.search(r'class="verdict (\w+)"><b>(.*?)</b>', page).groups()


def results(analysis):
    return {
        baseline["name"]: baseline["metrics"][analysis["metric"]]
        for baseline in analysis["baselines"]
    }


def users(label, counts=2, features=None, kind=None, **columns):
    """Users with some columns, who each like `counts` items at random."""
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"id": range(USERS), "noise": random.random(USERS), "y": label} | columns)
    features = {"noise": "numeric"} | (features or dict.fromkeys(columns, "numeric"))
    user = np.arange(USERS).repeat(counts)
    likes = {"user": user, "item": random.integers(50, size=len(user))}
    return {
        "nodes": {"user": {"file": frame, "id": "id", "features": features}},
        "edges": {"likes": edges(likes, "user", "item")},
        "predict": {"node": "user", "column": "y"} | ({"type": kind} if kind else {}),
    }


def trainer_of(spec, **settings):
    settings = compose(settings, "memory")
    return build_trainer(settings, training_data(settings, heddle.load_graph(spec)))


def flat(spec, **settings):
    """Every example's columns, with its nodes' ids and its time."""
    trainer = trainer_of(spec, **settings)
    examples, dataset = trainer.task.examples, trainer.pipeline.dataset
    table = flat_table(trainer.pipeline, examples, torch.arange(len(examples.split)))
    ids = [np.array(dataset.all_ids.take(end.numpy()).to_pylist(), int) for end in examples.nodes]
    return table, ids, examples


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression", "multilabel"])
def test_a_count_beats_a_model_that_cannot_count(tmp_path, kind):
    counts = np.random.default_rng(0).integers(1, 10, USERS)
    label, declared = {
        "binary": (counts > 6, None),
        "multiclass": (np.array(["few", "some", "many", "many"])[counts // 3], None),
        "regression": (counts * 1e-6, "numeric"),
        "multilabel": (np.array(["a", "a|b", "b|c", "c"])[counts // 3], "tags"),
    }[kind]
    run, analysis = analysed(tmp_path, users(label, counts, kind=declared))
    found, best = results(analysis), 0 if kind == "regression" else 1
    close = 2e-7 if kind == "regression" else 0
    assert found["The best single column, “likes: count”"] == pytest.approx(best, abs=close)
    assert found["Gradient boosting with edge counts"] == pytest.approx(best, abs=close)
    assert abs(found["Gradient boosting on own columns"] - best) > (10 * close or 0.2)
    outcome, sentence = headline(run)
    assert outcome == "lost" and re.match("The model loses to .*count", sentence)
    assert analysis["model"] == pytest.approx(
        {key: run.summary["test"][key] for key in analysis["model"]}
    )


def test_a_label_two_hops_away_is_won_by_the_model(tmp_path):
    spec = users(0, 1)
    maker = spec["edges"]["likes"]["file"].item.to_numpy() % 10
    spec["nodes"]["user"]["file"]["y"] = maker < 5
    makers = pd.DataFrame({"id": range(10), "size": np.arange(10) < 5, "age": [1, 2] * 5})
    features = {"size": "category", "age": "numeric"}
    spec["nodes"]["maker"] = {"file": makers, "id": "id", "features": features}
    spec["nodes"]["item"] = {"embedding": False}
    spec["edges"]["made"] = edges({"maker": np.arange(50) % 10, "item": range(50)}, "maker", "item")
    run, analysis = analysed(tmp_path, spec, **{"trainer.epochs": 30})
    assert analysis["model"]["roc_auc"] == 1 and headline(run)[0] == "won"
    table, names, change = analysis["columns"][0]
    assert (table, names) == ("maker", ["size"]) and change < -0.1


def test_words_and_categories_reach_the_baselines_under_their_names(tmp_path):
    random = np.random.default_rng(0)
    label = random.integers(3, size=USERS)
    text = [f"w{random.integers(40)} {'abc'[y]}{random.integers(8)} and so on" for y in label]
    town = [f"t{n}" for n in random.integers(5, size=USERS)]
    spec = users(label, 2, {"bio": "text", "town": "category"}, "category", bio=text, town=town)
    found = results(analysed(tmp_path, spec)[1])
    assert found["The best single column, “bio”"] == found["Gradient boosting on own columns"] == 1


def test_no_baseline_learns_from_test_labels(tmp_path):
    """The column tells the label in training and validation, and its opposite in the test."""
    label, split = np.arange(USERS) % 2, np.repeat(["train", "train", "valid", "test"], 100)
    spec = users(label, hint=label ^ (split == "test"), truth=label * (split == "test"))
    spec["nodes"]["user"]["file"]["split"] = split
    spec["predict"]["split"] = "split"
    found = results(analysed(tmp_path, spec, **{"trainer.metric": "roc_auc"})[1])
    assert found["The best single column, “hint”"] == found["Gradient boosting on own columns"] == 0


@pytest.mark.parametrize("history", [True, False])
def test_the_baselines_history_ends_at_each_example(history):
    spec = visits(40)
    table, (ids,), examples = flat(spec, **{"model.history": history})
    orders = spec["edges"]["bought"]["file"]
    seconds = (orders.date - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    before = (orders.customer.to_numpy() == ids[:, None]) & (
        seconds <= examples.time.numpy()[:, None]
    )
    recent = before & (seconds > examples.time.numpy()[:, None] - 30 * 86_400)
    bought = "this customer's products (bought)"
    assert (table.history[f"count of {bought}"] == before.sum(1)).all()
    assert (table.history[f"count of {bought}, last 30 days"] == recent.sum(1)).all()
    assert f"mean amount in the last 3 of {bought}" in table.history
    assert set(table.plain) == {"age", "plan", "plan=guest", "plan=member"}
    graph = trainer_of(spec).pipeline.dataset.graph
    assert (
        breakdowns.degrees(graph, examples.nodes[0], examples.time).numpy() == before.sum(1)
    ).all()


def ratings(**keys):
    random = np.random.default_rng(0)
    frame = {name: random.integers(n, size=600) for name, n in (("user", 30), ("item", 40))}
    frame |= {"price": random.random(600), "step": random.integers(200, size=600)}
    frame["stars"] = np.where(frame["price"] > 0.5, "low", "high")
    rated = edges(frame, "user", "item", **keys)
    return {"edges": {"rated": rated}, "predict": {"edge": "rated", "column": "stars"}}


def test_an_edge_does_not_count_itself_even_where_its_relation_is_its_label():
    table, (user, item), examples = flat(ratings(relation="stars"))
    train, label = (examples.split == 1).numpy(), examples.labels.values.numpy()
    for number, stars in enumerate(examples.labels.classes):
        counted = train & (label == number)
        for name, own, other in (("user", user, item), ("item", item, user)):
            expected = ((own[:, None] == own) & (other[:, None] != other) & counted).sum(1)
            assert (table.history[f"{name} rated:{stars}: count"] == expected).all()


def test_a_timed_edge_sees_only_earlier_edges():
    price = {"type": "numeric", "known": "at_once"}
    spec = ratings(time="step", features={"stars": "category", "price": price})
    table, (user, _), examples = flat(spec)
    time, low = examples.time.numpy(), (examples.labels.values == 1).numpy()
    earlier = (user[:, None] == user) & (time[:, None] > time)
    assert examples.labels.classes[1] == "low" and set(table.plain) == {"price"}
    assert (table.history["count of the user's items (rated)"] == earlier.sum(1)).all()
    assert (
        table.history["count of the user's items (rated) with stars=low"] == (earlier & low).sum(1)
    ).all()


def test_an_edges_own_column_is_named_and_weighed(tmp_path):
    spec = ratings(features={"price": "numeric", "step": "numeric"})
    run, analysis = analysed(tmp_path, spec, **{"trainer.epochs": 25, "trainer.metric": "roc_auc"})
    assert results(analysis)["The best single column, “price”"] == 1 and headline(run)[0] != "won"
    assert analysis["columns"][0][:2] == ("rated (the edge itself)", ["price"])


def test_a_timed_model_of_edges_is_measured_without_any_edge(tmp_path):
    settings = {"model.history": True, "model.trees": False}
    _, analysis = analysed(tmp_path, ratings(time="step"), **settings)
    assert 0 < analysis["no_edges"]["roc_auc"] < 1
    assert [row[:2] for row in analysis["ablations"]] == [("user -rated-> item", 600)]
    assert "Gradient boosting with history" in results(analysis)


def test_a_model_of_random_rare_tags_does_not_win(tmp_path):
    random = np.random.default_rng(0)
    tags = ["|".join(f"t{n}" for n in random.integers(200, size=5)) for _ in range(USERS)]
    run, _ = analysed(tmp_path, users(tags, kind="tags"))
    assert headline(run)[0] == "tied"


def test_the_column_that_matters_is_found_among_many_in_few_passes(tmp_path):
    random = np.random.default_rng(0)
    columns = {f"c{n:02}": random.normal(size=USERS) for n in range(15)}
    spec = users(columns["c11"] > 0, **columns)
    settings = {"trainer.epochs": 40, "model": "mlp", "report.max_ablations": 5}
    weighed = analysed(tmp_path, spec, **settings)[1]["columns"]
    assert weighed[0][1] == ["c11"] and weighed[0][2] < -0.2 and len(weighed) == 5
    assert sorted(name for row in weighed for name in row[1]) == [*columns, "noise"]


def test_history_is_weighed_apart_from_own_and_edge_columns(tmp_path):
    weighed = analysed(tmp_path, visits(), **{"trainer.epochs": 8, "trainer.average": 0})[1][
        "columns"
    ]
    bought = "this customer's products (bought)"
    assert weighed[0][:2] == ("customer (history)", [f"counts of {bought}"])
    assert weighed[0][2] < -0.02
    assert {(table, *names) for table, names, _ in weighed[1:]} >= {
        ("customer", "age"),
        ("customer", "plan"),
        ("bought (edges)", "amount"),
        ("customer (history)", f"time since the first and last of {bought}"),
    }


def test_shuffling_a_column_leaves_the_others():
    random = np.random.default_rng(0)
    columns = {
        "a": np.where(random.random(USERS) < 0.2, np.nan, random.random(USERS)),
        "b": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(999, size=USERS), "D"),
        "c": [f"t{n}|u{n % 3}" for n in random.integers(9, size=USERS)],
        "d": [f"big{n}" for n in random.integers(60, size=USERS)],
        "e": random.choice(["x", "y", "z"], USERS),
    }
    types = dict(zip(columns, ["numeric", "date", "tags", "category", "category"], strict=True))
    spec = users(np.arange(USERS) % 2, 2, types, **columns)
    spec["nodes"]["user"]["degrees"] = True
    dataset = trainer_of(spec).pipeline.dataset
    inputs, features = node_inputs(dataset, "user"), dataset.features[1]
    assert [(own.name, len(own.dense)) for own in inputs] == [
        ("a", 2), ("b", 7), ("c", 0), ("d", 0), ("e", 3), ("noise", 1),
    ]  # fmt: skip

    def cells(of, own):
        bags = of.tokens.tokens.split(of.tokens.ptr.diff().tolist())
        return [
            (row[own.dense.start : own.dense.stop], [t for t in bag.tolist() if t in own.tokens])
            for row, bag in zip(of.dense.tolist(), bags, strict=True)
        ]

    for moved in inputs:
        after = shuffled(features, [moved])
        for own in inputs:
            old, new = cells(features, own), cells(after, own)
            assert sorted(old) == sorted(new) and (old == new) == (own is not moved)


@pytest.mark.parametrize("kind", ["category", "tags"])
def test_many_classes_leave_boosting_out_and_say_what_was_sampled(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(label_analysis, "MAX_TAG_SCORES", 1000)
    monkeypatch.setattr(label_analysis, "MAX_TRAINING_ROWS_BY_CLASS", 300)
    label = np.arange(USERS) % 40
    spec = users([f"k{n}" for n in label], kind=kind, half=label // 2)
    run, analysis = analysed(tmp_path, spec)
    assert results(analysis)["The best single column, “half”"] > 0.25
    page = (run.run_dir / "report.html").read_text()
    assert "Gradient boosting is left out: it grows trees for each of the 40" in page
    assert "learn from a random 300 of the 320 train rows" in page
    assert ("everything on a random 25 of the 40 test rows" in page) == (kind == "tags")


def test_lift_shares_the_last_places_among_ties():
    scores, truth = np.zeros(200), np.zeros(200)
    scores[:14], truth[[0, 1, 2, 4, 5, 199]] = [9, 8, 7, 6, *[5] * 10], 1
    expected = [(1, 2, 1), (5, 10, (3 + 6 * 2 / 10) / 10), (10, 20, (5 + 6 / 186) / 20)]
    np.testing.assert_allclose(breakdowns.top_means(scores, truth), expected)


def test_calibration_keeps_equal_predictions_together():
    predicted = np.repeat([0.05, 0.08, 0.75], [40, 40, 20])
    observed = np.isin(np.arange(100), [0, 40, 41, 42, *range(80, 90)])
    by_rows, by_width = (calibration(predicted, observed, even) for even in (False, True))
    np.testing.assert_allclose(by_rows, [[0.05, 1 / 40, 40], [0.08, 3 / 40, 40], [0.75, 0.5, 20]])
    np.testing.assert_allclose(by_width, [[0.065, 4 / 80, 80], [0.75, 0.5, 20]])


def test_a_link_forecast_is_set_beside_its_best_baseline(tmp_path):
    spec = visits()
    spec["predict"] = {"edge": "bought", "horizon": "30d", "repeats": True}
    run, analysis = analysed(tmp_path, spec, **{"task.k": 3})
    test, names = run.summary["test"], {"Recurrence": "own_history", "Popularity": "popularity"}
    names["Item-to-item"] = "item_to_item"
    assert {baseline["name"] for baseline in analysis["baselines"]} == names.keys()
    assert analysis["baselines"][0]["name"].lower() in headline(run)[1].lower()
    for baseline in analysis["baselines"]:
        value = test[f"{names[baseline['name']]}_recall@3"]
        assert baseline["metrics"]["recall@3"] == value
        assert baseline["interval"][0] <= test["recall@3"] - value <= baseline["interval"][1]


def test_the_headline_follows_the_interval(tmp_path):
    run, analysis = analysed(tmp_path, users(np.arange(USERS) / 7, kind="numeric"))
    for ends, mlp, expected in [
        ([-0.2, -0.1], None, "The model beats the training mean baseline."),
        ([-0.2, -0.1], {"rmse": 0}, "The model beats the training mean baseline, but does not"),
        ([-0.2, 0.1], None, "No clear difference between the model and the training mean"),
        ([0, 0], None, "No clear difference"),
        ([0.1, 0.2], None, "The model loses to the training mean baseline."),
        (None, None, "The model cannot be compared"),
    ]:
        baselines = [
            own | {"interval": ends} for own in analysis["baselines"] if own["is_simplest"]
        ]
        write_report(run.run_dir, run.summary, analysis | {"baselines": baselines, "mlp": mlp})
        assert headline(run)[1].startswith(expected)
