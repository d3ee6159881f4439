"""Sums and counts predict the mean, so that predictions add up."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import mean_poisson_deviance

import heddle
from heddle.tasks.label_kinds import TotalHead

ENDS = {"src": {"type": "user", "column": "user"}, "dst": {"type": "item", "column": "item"}}
START = pd.Timestamp("2024-01-01")


def steady_sales(users):
    """Each user has a pace, and most buy nothing in a given month. One row in ten is a return."""
    random = np.random.default_rng(0)
    user, day = (random.random((users, 181)) < random.uniform(0.003, 0.04, (users, 1))).nonzero()
    paid = random.lognormal(3, 1, len(day))
    return pd.DataFrame(
        {"user": user, "item": random.integers(30, size=len(day)), "paid": paid}
        | {"net": np.where(random.random(len(day)) < 0.1, -paid, paid)}
        | {"day": START + pd.to_timedelta(day, "D")}
    )


def train(folder, predict, users=3000, **settings):
    edges = {"buys": {"file": steady_sales(users), "time": "day"} | ENDS}
    predict = {"node": "user", "horizon": "30d"} | predict
    settings = {"trainer.epochs": 6, "model.hidden_channels": 32, "model.num_layers": 1} | settings
    graph = heddle.load_graph({"edges": edges, "predict": predict})
    run = heddle.train(
        graph, run_dir=folder, tracking="none", **settings, report={"enabled": False}
    )
    return run, pd.read_parquet(run.run_dir / "predictions.parquet")


@pytest.mark.parametrize("column", [None, "paid", "net"])
def test_predictions_add_up(tmp_path, column):
    amount = {"aggregate": "sum", "column": column} if column else {"aggregate": "count"}
    run, rows = train(tmp_path, {"forecast": {"of": "buys"} | amount})
    test = rows[rows.split == "test"]
    assert test.label.median() == 0
    assert test.prediction.sum() == pytest.approx(test.label.sum(), rel=0.12)
    assert run.summary["metric"] == "deviance"
    assert column == "net" or rows.prediction.min() >= 0
    assert run.evaluate()["test"]["deviance"] == pytest.approx(run.summary["test"]["deviance"])


def test_the_median_of_a_count_is_never_negative(tmp_path):
    predict = {"forecast": {"of": "buys", "aggregate": "count"}}
    _, rows = train(tmp_path, predict, users=300, **{"trainer.metric": "mae"})
    assert rows.prediction.min() == 0


@pytest.mark.parametrize(("power", "metric"), [(1, "mae"), (6, "deviance")])
def test_a_table_of_labels_holds_totals_if_they_are_skewed(tmp_path, power, metric):
    labels = steady_sales(100)[["user", "day"]]
    labels["y"] = np.random.default_rng(0).random(len(labels)) ** power
    predict = {"file": labels, "id": "user", "time": "day", "column": "y", "horizon": "1d"}
    run, _ = train(tmp_path, predict, users=100, **{"trainer.epochs": 1})
    assert run.summary["metric"] == metric


@pytest.mark.parametrize("values", [[0, 0, 0, 1, 90], [0, -40, 0, 1, 90], [0, 0, -3, -1, -9]])
def test_the_loss_is_least_at_the_mean(values):
    head, values = TotalHead([]), torch.tensor(values, dtype=torch.float64)
    head.fit(values, None)
    output = torch.zeros(1, 1, requires_grad=True)
    (loss := head.loss(output.expand(5, 1), values)).backward()
    scores = head.scores(output.detach().expand(5, 1))
    assert float(scores[0]) == pytest.approx(float(values.mean()))
    assert float(output.grad) == pytest.approx(0, abs=1e-5)
    assert head.summed_loss(scores, values) == pytest.approx(loss.item(), rel=1e-5)


def test_the_metric_is_the_poisson_deviance():
    random, head = np.random.default_rng(0), TotalHead([])
    truth, predicted = random.poisson(0.7, 200) * 9.0, random.uniform(1, 20, 200)
    head.fit(torch.from_numpy(truth), None)
    found = head.metrics(truth, predicted[:, None], predicted)["deviance"]
    assert found == pytest.approx(mean_poisson_deviance(truth, predicted), rel=1e-3)
