"""Trees as a second member: the blend, its storage, and refitting."""

import json
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import heddle
from heddle.engine.checkpoint import BEST, load_checkpoint, save_checkpoint
from heddle.models.gnn import Gnn
from heddle.models.trees import Trees
from heddle.runtime.errors import HeddleError
from heddle.tasks.label_kinds import label_head
from tests.tasks.test_forecasts import graph_of, question, sales_table, train

SALES = sales_table()
BUYS = question(aggregate="any")


def written(run, split=None):
    frame = pd.read_parquet(run.run_dir / "predictions.parquet")
    return frame if split is None else frame[frame.split == split].reset_index(drop=True)


def with_weight(run, folder, weight):
    """The same members in another blend."""
    description, weights = load_checkpoint(run.run_dir / BEST)
    blend = replace(description.task.blend, weight=weight, slope=1.0, shift=0.0)
    description = replace(description, task=replace(description.task, blend=blend))
    save_checkpoint(folder / BEST, description, weights, 1)
    return heddle.Run(folder, graph_of(SALES, BUYS))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(graph_of(SALES, BUYS), tmp_path_factory.mktemp("run"))


def test_the_summary_has_each_member_and_evaluation_repeats_the_blend(run, tmp_path):
    summary, members = run.summary, run.summary["members"]
    assert members["gnn"]["weight"] + members["trees"]["weight"] == pytest.approx(1)
    assert min(member["test"]["roc_auc"] for member in members.values()) > 0.7
    assert summary["test"]["calibration_error"] < 0.15
    for split, found in run.evaluate().items():
        rows = written(run, split)
        assert found == pytest.approx(summary[split])
        assert roc_auc_score(rows.label, rows.probability) == pytest.approx(found["roc_auc"])
    alone = train(graph_of(SALES, BUYS), tmp_path, **{"model.trees": False}).summary
    assert list(alone["members"]) == ["gnn"]
    assert alone["test"] == pytest.approx({k: members["gnn"]["test"][k] for k in alone["test"]})


@pytest.mark.parametrize(("weight", "name", "idle"), [(0.0, "gnn", Trees), (1.0, "trees", Gnn)])
def test_a_member_without_weight_is_never_run(run, tmp_path, monkeypatch, weight, name, idle):
    monkeypatch.setattr(idle, "__call__", None)
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    alone = with_weight(run, tmp_path, weight)
    expected = run.summary["members"][name]["test"]["roc_auc"]
    assert alone.evaluate()["test"]["roc_auc"] == pytest.approx(expected)
    assert len(alone.explain(["u003"])) > 0


def test_one_id_new_rows_and_explanations_give_the_blends_answer(run, tmp_path):
    blended, ids = with_weight(run, tmp_path, 0.5), ["u003", "u007"]
    everyone = blended.predict().to_pandas().set_index("id").probability
    for name in ids:
        assert blended.predict(ids=[name])["probability"][0].as_py() == pytest.approx(
            everyone[name], abs=1e-5
        )
        assert blended.explain([name])["score"][0].as_py() == pytest.approx(
            everyone[name], abs=1e-5
        )
    rows = SALES.tail(6).assign(user=["u003", "new"] * 3, day=SALES.day.max())
    whole = blended.predict(graph_of(pd.concat([SALES, rows]), BUYS), ids=["u003", "new"])
    added = blended.predict(ids=["u003", "new"], rows={"buys": rows.to_dict("records")})
    np.testing.assert_allclose(added["probability"], whole["probability"], atol=1e-5)
    assert abs(added["probability"][0].as_py() - everyone["u003"]) > 1e-4


def test_trees_that_learned_from_validation_score_only_later_examples(tmp_path):
    refitted, plain = (
        train(graph_of(SALES, BUYS), tmp_path / refit, model="trees", **{"trainer.refit": refit})
        for refit in ("auto", "none")
    )
    assert written(refitted, "valid").equals(written(plain, "valid"))
    assert not np.allclose(*(written(run, "test").probability for run in (refitted, plain)))
    assert refitted.evaluate()["valid"] == pytest.approx(plain.summary["valid"])
    assert list(plain.summary["members"]) == ["trees"] and plain.summary["steps"] == 0
    with pytest.raises(HeddleError, match="model=trees has none"):
        plain.embed("user")


@pytest.mark.parametrize("refit", ["valid", "all"])
def test_no_metric_comes_from_a_refit_that_saw_its_rows(run, tmp_path, refit):
    graph, keys = graph_of(SALES, BUYS), {"trainer.refit": refit}
    again = train(graph, tmp_path, **keys)
    assert again.summary["valid"] == pytest.approx(run.summary["valid"])
    assert again.summary["test"]["roc_auc"] > 0.7
    answers = again.predict()
    # At later times, the first fit's trees have learned from validation too.
    then = written(run, "valid").time.max()
    assert not np.allclose(*(one.predict(at=then)["probability"] for one in (again, run)))
    if refit == "valid":
        assert again.evaluate() == {"valid": {}, "test": pytest.approx(again.summary["test"])}
        summary = again.summary
        resumed = train(graph, tmp_path, resume=True, **keys)
        assert resumed.predict().equals(answers)
        assert all(resumed.summary[key] == summary[key] for key in ("valid", "test", "members"))
    else:
        assert again.summary["members"]["gnn"] == run.summary["members"]["gnn"]
        with pytest.raises(HeddleError, match="no labelled valid or test rows"):
            again.evaluate()


def test_a_resumed_run_ends_with_the_same_blend(run, tmp_path):
    graph = graph_of(SALES, BUYS)
    train(graph, tmp_path, epochs=1)
    assert train(graph, tmp_path, resume=True).predict().equals(run.predict())


def labelled_users(kind, timed):
    """Each label follows a word and a number of the user's own row."""
    random = np.random.default_rng(0)
    size, word = random.uniform(1, 3, 900), random.choice(["red", "blue"], 900)
    level = (size > 2) + 2 * (word == "red")
    label = {
        "binary": np.isin(level, [1, 2]),
        "multiclass": np.array(list("abcd"))[level],
        "tags": np.array(["a", "a|b", "c", "b|c"])[level],
        "amount": 1e6 + level,
        "total": np.array([0, 0, 1, 30])[level],
    }[kind]
    users = pd.DataFrame({"id": range(900), "size": size, "bio": [f"so {w}" for w in word]})
    labels = pd.DataFrame({"id": range(900), "y": label, "t": 100 + np.arange(900) // 90})
    visits = pd.DataFrame({"id": range(900), "page": np.arange(900) % 7, "t": np.arange(900) % 111})
    ends = {"src": {"type": "user", "column": "id"}, "dst": {"type": "page", "column": "page"}}
    types = {"tags": "tags", "amount": "numeric", "total": "numeric"}
    predict = {"node": "user", "file": labels, "id": "id", "column": "y"}
    predict |= {"type": types.get(kind, "category")} | (
        {"time": "t", "horizon": 1} if timed else {}
    )
    features = {"size": "numeric", "bio": "text"}
    if timed:
        features = {name: {"type": kind, "known": "at_once"} for name, kind in features.items()}
    return heddle.load_graph(
        {
            "nodes": {"user": {"file": users, "id": "id", "features": features}},
            "edges": {"visit": {"file": visits} | ends | ({"time": "t"} if timed else {})},
            "predict": predict,
        }
    )


@pytest.mark.parametrize("kind", ["binary", "multiclass", "tags", "amount", "total"])
def test_trees_learn_every_kind_of_label(tmp_path, kind):
    run = train(labelled_users(kind, timed=True), tmp_path, epochs=1)
    test = run.summary["members"]["trees"]["test"]
    assert test["r2" if "r2" in test else "macro_f1"] > 0.9
    assert run.evaluate()["test"] == pytest.approx(run.summary["test"])
    if kind == "total":
        rows = written(run, "test")
        assert rows.prediction.sum() == pytest.approx(rows.label.sum(), rel=0.1)


def test_without_times_trees_come_only_when_asked_for(tmp_path):
    graph = labelled_users("multiclass", timed=False)
    assert "members" not in train(graph, tmp_path / "paper").summary
    asked = train(graph, tmp_path / "both", **{"model.trees": True}).summary
    assert asked["members"]["trees"]["weight"] > 0 and asked["test"]["accuracy"] > 0.9
    alone = heddle.train(graph, run_dir=tmp_path / "trees", tracking="none", model="trees")
    assert alone.summary["test"]["accuracy"] > 0.9
    page = (alone.run_dir / "report.html").read_text()
    assert "Boosted trees" in page and "calibration error" in page
    assert "Gradient boosting" not in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.trees": "often"}, "expected auto, true or false"),
        ({"model": "trees", "model.trees": False}, "has nothing else"),
        ({"model.trees": True, "task": "unsupervised"}, "no columns for trees"),
    ],
)
def test_trees_that_cannot_be_had_are_refused(tmp_path, settings, message):
    with pytest.raises(HeddleError, match=message):
        train(labelled_users("binary", timed=False), tmp_path, **settings)


def test_calibration_mends_many_rows_and_distrusts_a_few():
    head, generator = label_head("binary", ["no", "yes"]), torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 1, generator=generator, dtype=torch.float64)
    labels = torch.bernoulli(logits[:, 0].sigmoid(), generator=generator).long()
    slope, shift = head.calibration(2 * logits + 1, labels)
    assert slope == pytest.approx(0.5, abs=0.05) and shift == pytest.approx(-0.5, abs=0.15)
    slope, shift = head.calibration(logits[:4], (logits[:4, 0] > 0).long())
    assert 1 <= slope < 1.2 and abs(shift) < 0.2


def test_the_checkpoint_holds_lightgbms_own_text(run):
    import lightgbm

    meta = json.loads(torch.load(run.run_dir / BEST, weights_only=True)["meta"])
    assert lightgbm.Booster(model_str=meta["blend"]["trees"][0]["text"]).num_trees() > 0
