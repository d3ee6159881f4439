"""`trainer.backtest`: each origin against a run that was given only its own past."""

import shutil
import signal

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.runtime.errors import HeddleError, Stopped
from heddle.training.resume import Resumer
from tests.reporting.graphs import visits
from tests.tables import graph_of, noise, table, train

SMALL = {"model.hidden_channels": 8, "model.trees": False}


def backtested(spec, folder, count=2, epochs=1, **settings):
    graph = heddle.load_graph(spec) if isinstance(spec, dict) else spec
    return train(graph, folder, epochs, **{"trainer.backtest": count} | SMALL | settings)


def predictions_of(run):
    folders = sorted((run.run_dir / "backtest").iterdir())
    return [pd.read_parquet(folder / "predictions.parquet") for folder in folders]


@pytest.fixture(scope="module")
def forecast(tmp_path_factory):
    return backtested(visits(), tmp_path_factory.mktemp("run"))


def test_the_origins_step_back_from_the_test(forecast):
    records = forecast.summary["backtest"]
    assert [record["origin"] for record in records] == ["2024-06-02", "2024-08-01"]
    for record, rows in zip(records, predictions_of(forecast), strict=True):
        times = dict(list(rows.groupby("split").time))
        assert f"{times['test'].min():%F}" == record["origin"]
        assert f"{times['test'].max():%F}" < record["until"]
        for earlier, later in (("train", "valid"), ("valid", "test")):
            assert times[earlier].max() + pd.Timedelta("30D") <= times[later].min()
        assert record["test"].keys() == forecast.summary["test"].keys()


def test_an_origin_equals_a_run_on_the_tables_as_they_then_were(forecast, tmp_path):
    spec = visits()
    bought = spec["edges"]["bought"]
    orders = bought["file"]
    # The last test window ends on 1 August. One later row tells that the data goes on till then.
    late = orders[orders.date > "2024-08-01"].nsmallest(1, "date").assign(amount=1e6)
    bought["file"] = pd.concat([orders[orders.date <= "2024-08-01"], late])
    spec["predict"]["split"] = {"by": "time", "valid": "2024-04-03", "test": "2024-06-02"}
    alone = backtested(spec, tmp_path, 0).summary["test"]
    assert forecast.summary["backtest"][0]["test"] == pytest.approx(alone, abs=1e-5)


def test_it_resumes_and_changes_nothing_of_the_run(forecast, tmp_path, monkeypatch):
    plain = backtested(visits(), tmp_path, 0).summary
    assert plain["test"] == forecast.summary["test"]
    after_step, stepped = Resumer.after_step, []

    def stop_once_in_the_last(self):
        after_step(self)
        stepped.append(self.folder.name[:10])
        if stepped.count("2024-08-01") == 1:
            self.save()
            raise Stopped("", signal.SIGTERM)

    monkeypatch.setattr(Resumer, "after_step", stop_once_in_the_last)
    with pytest.raises(Stopped, match=f"during the backtest. Add resume=true run_dir={tmp_path} "):
        backtested(visits(), tmp_path, resume=True)
    before = len(stepped)
    resumed = backtested(visits(), tmp_path, resume=True).summary
    assert set(stepped[before:]) == {"2024-08-01"}
    assert resumed["backtest"] == forecast.summary["backtest"] and resumed["test"] == plain["test"]


def test_a_longer_run_fits_its_origins_again(forecast, tmp_path):
    shutil.copytree(forecast.run_dir, tmp_path / "run")
    longer = backtested(visits(), tmp_path / "run", epochs=2, resume=True)
    folders = (longer.run_dir / "backtest").iterdir()
    assert all("epochs: 2" in (folder / "config.yaml").read_text() for folder in folders)
    assert not longer.summary["warnings"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "predict",
    [
        {"edge": "e", "column": "y", "type": "numeric", "split": "part"},
        {"edge": "e"},
        {"edge": "e", "horizon": 100},
    ],
    ids=["events", "links", "link_forecast"],
)
def test_questions_about_edges(tmp_path, predict):
    rows = noise(1000, 40)
    rows["part"] = np.select([rows.t >= 900, rows.t >= 800], ["test", "valid"], "train")
    rows.loc[rows.t % 10 == 5, "part"] = None
    run = backtested(graph_of({"e": table(rows, time="t")}, predict), tmp_path, 1)
    (record,) = run.summary["backtest"]
    assert (
        790 <= float(record["origin"]) <= 810
        and record["test"].keys() == run.summary["test"].keys()
    )
    if "column" in predict:
        (found,) = predictions_of(run)
        tested = found.time[found.split == "test"]
        assert set(tested) == {t for t in range(int(record["origin"]), 900) if t % 10 != 5}


def test_months(tmp_path):
    spec = visits()
    spec["predict"] |= {"horizon": "1mo", "split": None}
    run = backtested(spec, tmp_path)
    assert [record["origin"] for record in run.summary["backtest"]] == ["2024-09-01", "2024-10-01"]
    for record, rows in zip(run.summary["backtest"], predictions_of(run), strict=True):
        assert set(rows.time[rows.split == "test"].dt.round("s").astype(str)) == {record["origin"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainer.backtest": -1}, "trainer.backtest=-1: must be"),
        ({"trainer.backtest": 9}, r"trainer.backtest=9: .* only \d earlier origins"),
        ({"trainer.evaluate": False}, "trainer.backtest=2: .*trainer.evaluate"),
    ],
)
def test_a_bad_value_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(HeddleError, match=message):
        backtested(visits(), tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_it_needs_times(tmp_path):
    with pytest.raises(HeddleError, match=r"trainer.backtest=2: .* has times"):
        backtested(graph_of({"e": table(noise(300))}, {"edge": "e"}), tmp_path)


def test_a_loop_of_ones_own_has_none():
    with pytest.raises(HeddleError, match=r"trainer\.backtest=1 is for heddle\.train"):
        heddle.prepare(heddle.load_graph(visits()), **{"trainer.backtest": 1})
