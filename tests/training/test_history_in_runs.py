"""A cause that lies two joins away, through all that a run does. The ranks run this file."""

import html
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import heddle
from tests.serving import serving

USERS, POSTS, VOTES = 150, 500, 5000
START, AT = pd.Timestamp("2024-01-01"), "2024-08-28"
CAUSE = "votes with kind=up on this user's posts"


def tables(shuffled=False):
    """A user is praised after three upvotes on their posts within 30 days."""
    random = np.random.default_rng(0)
    posts = pd.DataFrame({"id": range(POSTS), "user": random.integers(USERS, size=POSTS)})
    votes = pd.DataFrame({"id": range(VOTES), "post": random.integers(POSTS, size=VOTES)})
    votes["kind"] = random.choice(["up", "down"], VOTES)
    votes["t"] = START + pd.to_timedelta(random.integers(1, 270 * 24 * 60, size=VOTES), "min")
    ups, labels = votes[votes.kind == "up"], []
    for number in range(1, 9):
        at = START + pd.Timedelta(days=30 * number)
        lately = ups[(ups.t > at - pd.Timedelta(days=30)) & (ups.t <= at)]
        praised = np.bincount(posts.user[lately.post], minlength=USERS) >= 3
        split = {7: "valid", 8: "test"}.get(number, "train")
        columns = {"id": range(USERS), "at": at, "split": split}
        labels.append(pd.DataFrame(columns | {"y": praised.astype(int)}))
    labels = pd.concat(labels, ignore_index=True)
    if shuffled:
        labels["y"] = random.permutation(labels.y)
    users = pd.DataFrame({"id": range(USERS)})
    return {"user": users, "post": posts, "vote": votes, "labels": labels}


def write_graph(folder, frames):
    def key(table, to):
        ends = {"src": {"type": table, "column": "id"}, "dst": {"type": to, "column": to}}
        return {"file": f"{table}.csv"} | ends

    folder.mkdir(exist_ok=True)
    for name, frame in frames.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    nodes = {name: {"file": f"{name}.csv", "id": "id"} for name in ("user", "post", "vote")}
    nodes["vote"] |= {"time": "t", "features": {"kind": "category"}}
    labels = {"node": "user", "file": "labels.csv", "id": "id", "time": "at", "column": "y"}
    spec = {
        "nodes": nodes,
        "edges": {"post_user": key("post", "user"), "vote_post": key("vote", "post")},
        "predict": labels | {"horizon": "30d", "split": "split"},
    }
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    return folder / "graph.yaml"


def train(graph, folder, **keys):
    """With one layer, no message carries a vote. Epochs are samples of the 900 training rows."""
    small = {"model.hidden_channels": 16, "model.num_layers": 1, "trainer.lr": 0.02}
    small |= {"trainer.epochs": 4, "sampler.epoch_size": 512, "sampler.batch_size": 64}
    small |= {"report.enabled": False}
    return heddle.train(graph, run_dir=folder, tracking="none", **small | keys)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return write_graph(tmp_path_factory.mktemp("data"), tables())


@pytest.fixture(scope="module")
def run(graph, tmp_path_factory):
    return train(graph, tmp_path_factory.mktemp("run"), **{"report.enabled": True})


@pytest.mark.parametrize("model", ["rgcn", "graphsage", "rgat", "hgt", "mlp"])
def test_every_layer_reads_the_columns(graph, tmp_path, model):
    summary = train(graph, tmp_path, model=model, **{"model.trees": False}).summary
    assert summary["test"]["roc_auc"] > 0.95


def test_shuffled_outcomes_stay_at_chance(tmp_path):
    """The validation rows choose, so only the test shows chance. Its deviation is 0.05."""
    summary = train(write_graph(tmp_path / "data", tables(True)), tmp_path / "run").summary
    for one in (summary, *summary["members"].values()):
        assert one["test"]["roc_auc"] == pytest.approx(0.5, abs=0.13)


def test_the_report_and_the_reasons_name_the_cause(run):
    page = html.unescape((run.run_dir / "report.html").read_text())
    assert f"The best single column, “count of {CAUSE}, last 30 days”" in page
    assert all(name in page for name in ("The GNN", "Boosted trees", "The blend"))
    top = run.predict(at=AT).to_pandas().nlargest(1, "probability").id.item()
    columns = run.explain([top], at=AT, top=50).to_pandas().dropna(subset="column")
    assert columns.column.str.contains("on this user's posts").any()


def test_served_new_rows_two_joins_away_give_the_answer_of_the_whole_tables(run, tmp_path):
    frames, before = tables(), run.predict(at=AT).to_pandas().set_index("id").probability
    user = before[frames["post"].user.astype(str).unique()].idxmin()
    post = int(frames["post"].query(f"user == {user}").id.iloc[0])
    when = pd.Timestamp(AT) - pd.to_timedelta(np.arange(1, 6) * 61, "min")
    new = pd.DataFrame({"id": VOTES + np.arange(5), "post": post, "kind": "up", "t": when})
    rows = {"vote": new.astype({"t": str}).to_dict("records")}
    with serving(run.run_dir) as client:
        reply = client.post("/predict", json={"ids": [user], "at": AT, "rows": rows})
    (answer,) = reply.json()["predictions"]
    whole = write_graph(tmp_path, frames | {"vote": pd.concat([frames["vote"], new])})
    expected = run.predict(heddle.load_graph(whole), ids=[user], at=AT)["probability"][0].as_py()
    assert answer["probability"] == pytest.approx(expected, abs=1e-5)
    assert before[user] < 0.5 < expected


def test_a_resumed_run_draws_the_same_samples(graph, run, tmp_path):
    train(graph, tmp_path, **{"trainer.epochs": 1})
    assert train(graph, tmp_path, resume=True).predict().equals(run.predict())


@pytest.mark.parametrize("trees", [True, False])
def test_the_summary_is_of_all_validation_rows(graph, tmp_path, monkeypatch, trees):
    monkeypatch.setattr("heddle.tasks.labelled.WATCHED_RARE_ROWS", 1)
    run = train(graph, tmp_path, **{"sampler.epoch_size": 128, "model.trees": trees})
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    watched = [record["valid/loss"] for record in records if "valid/loss" in record]
    assert watched and run.summary["members"]["gnn"]["valid"]["loss"] not in watched
    for split, found in run.evaluate().items():
        assert found == pytest.approx(run.summary[split], abs=1e-6)


@pytest.mark.slow
def test_two_ranks_give_the_members_of_one(graph, tmp_path):
    from tests.distributed.test_ranks import torchrun

    result = torchrun(__file__, graph, tmp_path / "two", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    two, one = heddle.Run(tmp_path / "two"), train(graph, tmp_path / "one", **{"model.dropout": 0})
    assert two.summary["ranks"] == 2
    for name, member in one.summary["members"].items():
        assert two.summary["members"][name]["test"] == pytest.approx(member["test"], abs=1e-3)
    written = pd.read_parquet(two.run_dir / "predictions.parquet").query("split == 'test'")
    np.testing.assert_allclose(written.probability, two.predict(at=AT)["probability"], atol=1e-5)


if __name__ == "__main__":
    halves = {"sampler.batch_size": 32, "model.dropout": 0, "report.enabled": True}
    train(Path(sys.argv[1]), Path(sys.argv[2]), **halves)
