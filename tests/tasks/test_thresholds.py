"""Choosing the threshold on validation, and replacing it at prediction."""

import shlex

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.config import compose
from heddle.overrides import as_command
from heddle.runtime.errors import HeddleError
from heddle.tasks.thresholds import ThresholdRule, carried_over
from tests.commands import command
from tests.helpers import settings_from
from tests.reporting.graphs import visits
from tests.serving import serving
from tests.shop import SPEC, shop_frames, write_shop
from tests.tables import train


@pytest.mark.parametrize("seed", range(20))
def test_each_rule_gives_the_best_of_all_thresholds(seed):
    random = np.random.default_rng(seed)
    truth = np.r_[True, random.random(99) < 0.3]
    scores = (truth + random.normal(size=100)).round(seed % 3)  # With ties.

    def counts(threshold):
        return int((scores > threshold).sum()), int(truth[scores > threshold].sum())

    def chosen(**key):
        return counts(ThresholdRule(**key).choose(truth, scores))

    def cost(cut):
        return 2 * (cut[0] - cut[1]) + 3 * (truth.sum() - cut[1])

    cuts = [counts(threshold) for threshold in (-np.inf, *np.unique(scores))]
    assert chosen(flag_rate=0.29) == max(cut for cut in cuts if cut[0] <= 29)
    assert chosen(recall=0.8) == min(cut for cut in cuts if cut[1] >= 0.8 * truth.sum() - 1e-9)
    assert cost(chosen(cost={"fp": 2, "fn": 3})) == min(map(cost, cuts))
    for precision in (0.5, 1):
        least = min(precision, max(hits / flagged for flagged, hits in cuts if flagged))
        flagged, hits = chosen(precision=precision)
        assert hits / flagged >= least
        assert hits == max(hits for flagged, hits in cuts if flagged and hits / flagged >= least)


def test_a_threshold_follows_a_shift_of_the_scores_and_ignores_noise():
    scores = np.random.default_rng(0).normal(size=10_000)
    assert carried_over(1.0, scores, scores + 0.5) == pytest.approx(1.5, abs=0.02)
    assert carried_over(1.0, scores, scores - 0.5) == pytest.approx(0.5, abs=0.02)
    assert carried_over(1.0, scores, scores + 1e-4) == 1.0


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("task.threshold.flag_rate=10", "task.threshold.flag_rate=10"),
        ("task.threshold.precision=0", "task.threshold.precision=0"),
        ("task.threshold.recall=nan", "task.threshold.recall=nan"),
        ("task.threshold.cost={fp:1}", "task.threshold.cost=.*two positive"),
        ("task.threshold.cost={fp:1,fn:-2}", "task.threshold.cost=.*two positive"),
        ("task.threshold=0.2", "task.threshold"),
        ("task.threshold.recall=0.5 task.threshold.precision=0.5", "only one of"),
        ("task.threshold.recall=0.5 trainer.evaluate=false", "task.threshold.recall=0.5: valid"),
        ("task.threshold.recall=0.5 task=link_prediction", "task.threshold=.*does not use"),
    ],
)
def test_a_bad_rule_is_refused_by_name(word, message):
    with pytest.raises(HeddleError, match=message):
        settings_from(*word.split())


def test_the_command_reproduces_a_cost():
    settings = compose({"task.threshold.cost": {"fp": 1, "fn": 20}})
    assert settings_from(*shlex.split(as_command(settings))[1:]) == settings
    assert settings_from("task.threshold.cost={fp: 1, fn: 20}") == settings


def test_an_amount_has_no_threshold(tmp_path):
    spec = visits()
    spec["predict"]["forecast"]["aggregate"] = "count"
    with pytest.raises(HeddleError, match=r"task.threshold.recall=0.5: only two classes"):
        train(heddle.load_graph(spec), tmp_path / "run", **{"task.threshold.recall": 0.5})
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def budgeted(tmp_path_factory):
    settings = {"task.threshold.flag_rate": 0.1, "model.hidden_channels": 16}
    return train(heddle.load_graph(visits()), tmp_path_factory.mktemp("run"), 2, **settings)


def test_the_blend_flags_its_budget_and_stores_the_threshold(budgeted):
    assert "trees" in budgeted.summary["members"]
    valid = pd.read_parquet(budgeted.run_dir / "predictions.parquet").query("split == 'valid'")
    assert 0.09 <= (valid.prediction == "1").mean() <= 0.1
    again = budgeted.predict(examples=valid[["id", "time"]]).to_pandas()
    assert list(again.prediction) == list(valid.prediction)
    assert list(again.prediction == "1") == list(again.probability > budgeted.summary["threshold"])


def test_a_question_may_bring_its_own_threshold(budgeted):
    stored = budgeted.predict()
    for threshold in (0, float(np.median(stored["probability"])) + 1e-9, 1):
        table = budgeted.predict(threshold=threshold).to_pandas()
        assert list(table.probability) == stored["probability"].to_pylist()
        assert list(table.prediction == "1") == list(table.probability > threshold)
    assert budgeted.predict().equals(stored)
    assert budgeted.evaluate(threshold=0)["test"]["recall"] == 1
    for threshold in (1.5, "0.2", True, float("nan")):
        with pytest.raises(HeddleError, match=r"threshold=.*from 0 to 1"):
            budgeted.predict(threshold=threshold)


@pytest.mark.parametrize("refit", ["valid", "all"])
def test_a_refit_keeps_the_budget(budgeted, tmp_path, refit):
    """On the rows that both fits learned from, it flags about as many as the first fit did."""
    settings = {"task.threshold.flag_rate": 0.1, "model.hidden_channels": 16}
    run = train(heddle.load_graph(visits()), tmp_path, 2, **settings, **{"trainer.refit": refit})
    first = pd.read_parquet(budgeted.run_dir / "predictions.parquet").query("split == 'train'")
    again = run.predict(examples=first[["id", "time"]]).to_pandas()
    assert list(again.prediction == "1") == list(again.probability > run.summary["threshold"])
    flagged = (first.prediction == "1").sum()
    assert abs((again.prediction == "1").sum() - flagged) <= flagged**0.5


def test_a_precision_out_of_reach_is_a_warning():
    assert not ThresholdRule(precision=0.5).misses({"precision": 0.5})
    (warning,) = ThresholdRule(precision=0.9).misses({"precision": 0.5})
    assert warning.startswith("task.threshold.precision=0.9: no threshold") and "0.500" in warning


def test_the_command_and_the_server_take_a_threshold(tmp_path):
    frames = shop_frames()
    frames["customers.csv"]["segment"] = frames["customers.csv"].segment == "sport"
    run = train(write_shop(tmp_path, frames, SPEC), tmp_path / "run", 1)
    ids, keys = (
        run.predict()["id"].to_pylist()[:5],
        (f"run_dir={run.run_dir}", f"output={tmp_path}/o.csv"),
    )
    with serving(run.run_dir) as client:
        for threshold, flagged in ((0, True), (1, False)):
            command("predict", *keys, f"threshold={threshold}")
            assert set(pd.read_csv(tmp_path / "o.csv").prediction) == {flagged}
            answer = client.post("/predict", json={"ids": ids, "threshold": threshold}).json()
            assert {row["prediction"].lower() for row in answer["predictions"]} == {
                str(flagged).lower()
            }
        refused = client.post("/predict", json={"ids": ids, "threshold": 2})
    assert refused.status_code == 422 and refused.json()["detail"].startswith("threshold")
    assert "threshold=2.0: must be" in command("predict", *keys, "threshold=2", status=2).stderr
