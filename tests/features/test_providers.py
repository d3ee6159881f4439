"""A new statistic of history, added in one file, reaches all that reads history.

Every user makes eight purchases on the same days, so only the made-up provider can tell those who
bought two different items from those who bought six. That is the label.
"""

import html
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.config import compose
from heddle.features import provider, providers
from heddle.features.events import Windows
from heddle.tasks.base import PredictionRequest
from heddle.training.setup import build_trainer, training_data
from tests.reporting.graphs import analysed, edges

USERS, START = 240, pd.Timestamp("2024-01-01")
AT = "2024-01-15"
MODULE = f"{providers.__name__}.distinct_neighbours"
TITLE = "distinct neighbours of this user's items (bought)"
SETTINGS = {
    "model.history": True,
    "model.num_layers": 1,
    "model.hidden_channels": 16,
    "model.dropout": 0.0,
    "sampler.batch_size": 32,
    "trainer.epochs": 8,
    "trainer.lr": 0.02,
    "trainer.average": 0.0,
}


@contextmanager
def made_up_provider():
    folders = [*providers.__path__, str(Path(__file__).with_name("made_up"))]
    provider.registered()
    with patch.dict(provider.REGISTERED), patch.object(providers, "__path__", folders):
        provider._import_providers.cache_clear()
        try:
            yield
        finally:
            sys.modules.pop(MODULE, None)


def purchases(user, items):
    days = START + pd.to_timedelta(np.arange(len(items)), "D")
    return pd.DataFrame({"user": user, "item": items, "day": days})


def shop(*more):
    """Odd users have the label 1."""
    sales = [purchases(u, (u + np.arange(8) % (6 if u % 2 else 2)) % 20) for u in range(USERS)]
    labels = pd.DataFrame({"user": range(USERS), "at": pd.Timestamp(AT)})
    labels["varied"] = labels.user % 2
    labels["split"] = np.repeat(["train", "train", "valid", "test"], USERS // 4)
    question = {"node": "user", "file": labels, "id": "user", "time": "at", "column": "varied"}
    return {
        "nodes": {"user": {"embedding": False}, "item": {"embedding": False}},
        "edges": {"bought": edges(pd.concat([*sales, *more]), "user", "item", time="day")},
        "predict": question | {"horizon": "10d", "split": "split"},
    }


def probabilities(run, *graph, **question):
    return run.predict(*graph, at=AT, **question)["probability"].to_numpy()


def trainer_of(spec, **settings):
    settings = compose(SETTINGS | settings, "memory")
    return build_trainer(settings, training_data(settings, heddle.load_graph(spec)))


def pipeline_of(run):
    """Opened afresh."""
    run = heddle.Run(run.run_dir, heddle.load_graph(shop()))
    return run._predictor(None, ())._unlabelled(PredictionRequest([]))[1].pipeline


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with made_up_provider():
        return analysed(tmp_path_factory.mktemp("with"), shop(), **SETTINGS)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A run without the provider."""
    folder, settings = tmp_path_factory.mktemp("without"), SETTINGS | {"report.enabled": False}
    return heddle.train(heddle.load_graph(shop()), run_dir=folder, tracking="none", **settings)


@pytest.fixture
def run(trained):
    """Opened from its folder, with the provider's file in place."""
    with made_up_provider():
        yield heddle.Run(trained[0].run_dir, heddle.load_graph(shop()))


def test_it_reaches_training(trained, plain):
    assert trained[0].summary["test"]["roc_auc"] == 1
    assert plain.summary["test"]["roc_auc"] < 0.65


def test_it_reaches_prediction_on_newer_data(run):
    newer = shop(purchases(900, [1, 2] * 4), purchases(901, [1, 2, 3, 4, 5, 6, 1, 2]))
    graph = heddle.load_graph(newer)
    few, many = probabilities(run, graph, ids=["900", "901"])
    assert few < 0.5 < many
    assert probabilities(run, graph, ids=["901"]) == pytest.approx(many, abs=1e-5)


def test_it_reaches_new_rows(run):
    rows = pd.concat([purchases(0, [5, 6, 7, 8]), purchases(901, [1, 2, 3, 4, 5, 6, 1, 2])])
    found = probabilities(run, ids=["0", "901"], rows={"bought": rows})
    appended = probabilities(run, heddle.load_graph(shop(rows)), ids=["0", "901"])
    assert found == pytest.approx(appended, abs=1e-5)
    assert probabilities(run, ids=["0"])[0] < 0.5 < found.min()


def test_it_reaches_the_report(trained):
    run, analysis = trained
    table, names, change = analysis["columns"][0]
    assert (table, names) == ("user (history)", [TITLE]) and change < -0.2
    page = (run.run_dir / "report.html").read_text()
    assert f"The best single column, “{TITLE}, last 20 days”" in html.unescape(page)


def test_it_reaches_explanations(run, monkeypatch):
    monkeypatch.setattr("heddle.predict.explain.table.NEGLIGIBLE", 0)
    reasons = run.explain(ids=["2"], at=AT, top=100).to_pylist()  # The typical value is 6.
    column = next(reason for reason in reasons if reason["kind"] == "feature")
    assert column["column"] == f"{TITLE}, last 20 days"
    assert (column["relation"], column["value"]) == ("bought", "2") and column["effect"] < 0
    reasons = run.explain(ids=["1"], at=AT, top=100).to_pylist()
    # User 1 bought item 3 once, so without that edge the provider counts five.
    edge = next(reason for reason in reasons if reason["kind"] == "edge" and reason["dst"] == "3")
    spec = shop()
    sales = spec["edges"]["bought"]["file"]
    spec["edges"]["bought"]["file"] = sales[(sales.user != 1) | (sales.item != 3)]
    without = probabilities(run, heddle.load_graph(spec), ids=["1"])[0]
    assert edge["score_without"] == pytest.approx(without, abs=2e-5) and edge["effect"] > 0


def test_it_reaches_init_from(run):
    """The old columns stay, with their weights. Only a new relation adds any."""

    def readout_of(pipeline):
        readout = pipeline.model.readout
        weight, numbers = readout.weight[1], readout.scalers[1].numbers
        columns = enumerate(pipeline.shape.history.columns[1])
        return {column: [*weight[at].tolist(), *numbers[:, at].tolist()] for at, column in columns}

    old, spec = readout_of(pipeline_of(run)), shop()
    assert readout_of(trainer_of(spec, init_from=str(run.run_dir)).pipeline) == old
    spec["edges"]["asked"] = edges(purchases(3, [1, 2]), "user", "item", time="day")
    new = readout_of(trainer_of(spec, init_from=str(run.run_dir)).pipeline)
    assert {column: new[column] for column in old} == old
    added = new.keys() - old.keys()
    assert "distinct neighbours" in {column.statistic for column in added}
    assert all("asked" in {relation.name for relation in column.reach} for column in added)


def test_a_run_never_imports_a_provider_that_it_names(trained):
    with pytest.raises(heddle.HeddleError, match=r"provider 'distinct_neighbours'.*Upgrade"):
        probabilities(heddle.Run(trained[0].run_dir, heddle.load_graph(shop())), ids=["1"])
    assert MODULE not in sys.modules
    with pytest.raises(heddle.HeddleError, match="provider 'this'"):
        provider.restore_provider({"kind": "this"})
    assert "this" not in sys.modules


def test_a_run_keeps_its_providers_and_windows_when_the_defaults_change(run):
    before = pipeline_of(run).history.layout
    with patch.dict(provider.REGISTERED["distinct_neighbours"].fit.__globals__, WINDOW=1.0):
        new, stored = trainer_of(shop()).pipeline.history.layout, pipeline_of(run).history.layout
    assert stored == before
    assert {c.window for c in stored.columns[1]} == {2} and {c.window for c in new.columns[1]} == {
        1
    }


@pytest.mark.parametrize("sizes", [{"lengths": (3, 1)}, {"latest": (-1, 3)}])
def test_windows_that_the_kernels_cannot_take_are_refused(sizes):
    with pytest.raises(ValueError, match="ascend"):
        Windows(**sizes)
