"""Questions about events: each row of a timed table is asked at its own time."""

import numpy as np
import pandas as pd
import pytest
import yaml
from pyarrow import parquet

import heddle
from heddle.engine.checkpoint import BEST, load_checkpoint
from heddle.runtime.errors import HeddleError
from tests.helpers import ROOT
from tests.serving import serving
from tests.tables import graph_of, table, train

START, PLAYED = pd.Timestamp("2024-01-01"), 1500
FIXTURE = {"home": "t1", "away": "t2", "day": "2024-11-02", "due": "2024-11-04"}


def matches():
    """The teams' strengths turn round before validation, so only recent results tell them.
    The last three matches are still to be played."""
    random, count = np.random.default_rng(0), PLAYED + 3
    home, day = random.integers(12, size=count), np.arange(count) // 5
    away = (home + random.integers(1, 12, count)) % 12
    lead = np.where(day // 70 % 2, away - home, home - away) + random.normal(0, 2, count)
    frame = pd.DataFrame({"home": home, "away": away}).map("t{}".format)
    frame["day"] = START + pd.to_timedelta(day, "D")
    frame["due"] = frame.day + pd.to_timedelta(random.integers(4, size=count), "D")
    frame["lead"], frame["won"] = lead.round(), np.where(lead > 0, "yes", "no")
    frame.loc[PLAYED:, ["lead", "won"]] = None
    return frame


def write_league(folder):
    features = {"lead": {"type": "numeric", "known": "after"}}
    features["due"] = {"type": "date", "known": "at_once"}
    ends = {"src": {"type": "team", "column": "home"}, "dst": {"type": "team", "column": "away"}}
    match = {"file": "matches.csv", "time": "day", "features": features} | ends
    spec = {"edges": {"match": match}, "predict": {"edge": "match", "column": "won"}}
    matches().to_csv(folder / "matches.csv", index=False)
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    return folder / "graph.yaml"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("league")
    return train(write_league(folder), folder / "run", epochs=6)


def test_a_held_out_event_learns_from_those_before_it_but_not_from_its_own_row(run):
    assert 0.8 < run.summary["test"]["roc_auc"] < 0.98 and "rolling" in run.summary["protocol"]
    written = parquet.read_table(run.run_dir / "predictions.parquet").to_pandas()
    held = matches()[-len(written) :]
    assert written.time.tolist() == held.day.tolist()
    asked = run.predict(pairs=held.drop(columns=["lead", "won"]))
    np.testing.assert_allclose(asked["probability"], written.probability_yes, atol=1e-5)


def test_the_events_without_an_outcome_are_those_to_predict(run, tmp_path):
    found, fixtures = run.predict().to_pandas(), matches()[PLAYED:]
    assert found.src.tolist() == fixtures.home.tolist()
    pd.testing.assert_frame_equal(found, run.predict(pairs=fixtures).to_pandas())
    result = FIXTURE | {"day": "2024-10-30", "won": "yes", "lead": 9}
    new = run.predict(rows={"match": [result, FIXTURE, FIXTURE | {"away": "new"}]}).to_pandas()
    assert new.dst.tolist() == ["t2", "new"] and set(new.time) == {pd.Timestamp(FIXTURE["day"])}
    assert (
        new.probability[0] != run.predict(pairs=pd.DataFrame([FIXTURE]))["probability"][0].as_py()
    )
    with pytest.raises(HeddleError, match=r"Every new row of edges\.match has its 'won' already"):
        run.predict(rows={"match": [result]})


def test_an_events_dates_count_from_its_time(run):
    due = load_checkpoint(run.run_dir / BEST)[0].schema.readings["edge_encoders"]["match"][0]
    assert due["column"] == "due" and 0 < due["scale"][0] < 4 * 86_400
    with pytest.raises(HeddleError, match="counts from its event's time"):
        run.predict(pairs=pd.DataFrame([FIXTURE]).drop(columns="day"))


def test_an_event_is_served_and_explained(run):
    expected = run.predict(pairs=pd.DataFrame([FIXTURE]))["probability"][0].as_py()
    with serving(run.run_dir) as client:
        (answer,) = client.post("/predict", json={"pairs": [FIXTURE]}).json()["predictions"]
        reasons = client.post("/explain", json={"pairs": [FIXTURE]}).json()["reasons"]
    assert answer["probability"] == pytest.approx(expected, abs=1e-5)
    assert answer["time"].startswith(FIXTURE["day"])
    assert any("won" in str(reason) or "lead" in str(reason) for reason in reasons)


def test_a_node_event_reads_the_outcomes_that_its_parent_knew(tmp_path):
    """Each depot is late for days on end. An order's own `hours` would give it away."""
    random, count = np.random.default_rng(0), 1600
    orders = pd.DataFrame({"s": range(count), "d": random.integers(4, size=count)})
    orders["t"], orders["done"] = orders.s, orders.s + random.integers(1, 9, count)
    is_slow = random.random((4, count // 80)) < 0.5
    orders["late"] = is_slow[orders.d, orders.t // 80] ^ (random.random(count) < 0.1)
    orders["hours"] = orders.late * 10 + random.random(count)
    features = {"hours": {"type": "numeric", "known": "done"}}
    nodes = {"order": {"file": orders, "id": "s", "time": "t", "features": features}}
    predict = {"node": "order", "column": "late", "known": "done"}
    run = train(graph_of({"at": table(orders, "order", "depot")}, predict, nodes), tmp_path, 6)
    assert 0.7 < run.summary["test"]["roc_auc"] < 0.95
    new = run.predict(ids=["new"], rows={"order": [{"s": "new", "d": 1, "t": count + 5}]})
    assert new["time"].to_pylist() == [count + 5] and 0 < new["probability"][0].as_py() < 1
    reasons = run.explain(ids=[count - 1]).to_pandas()
    assert reasons.astype(str).stack().str.contains("hours|late").any()


@pytest.mark.slow
def test_events_resume_and_run_on_two_ranks(tmp_path):
    from tests.distributed.test_ranks import torchrun

    keys = {"model.dropout": 0, "model.trees": False, "trainer.max_steps": 4}
    graph = write_league(tmp_path)
    whole = train(graph, tmp_path / "whole", **keys)
    train(graph, tmp_path / "resumed", **keys | {"trainer.max_steps": 2})
    train(graph, tmp_path / "resumed", resume=True, **keys)
    keys |= {"data": "tables", "data.path": graph, "sampler.batch_size": 128, "tracking": "none"}
    words = [f"{key}={value}" for key, value in keys.items()]
    result = torchrun(ROOT / "train.py", *words, "run_dir=ranks", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for name in ("resumed", "ranks"):
        found = heddle.Run(tmp_path / name).predict()["probability"]
        np.testing.assert_allclose(found, whole.predict()["probability"], atol=1e-3)
