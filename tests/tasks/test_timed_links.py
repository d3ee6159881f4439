"""Links with times, from tables to answers: what is learned, how it is measured, what is scored."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.runtime.errors import HeddleError
from heddle.tasks.timed_links.scoring import Ranked, Scores
from heddle.tasks.timed_links.task import TimedLinkTask
from tests.tables import graph_of, noise, table, train
from tests.training.test_resume import assert_same_run

NODES, DAYS = 40, 60
SPLIT = {"by": "time", "valid": 46, "test": 53}
QUESTIONS = {
    "repeats": {"repeats": True, "split": SPLIT},
    "new links": {"split": SPLIT},
    "forecast": {"horizon": 3, "repeats": True, "split": SPLIT},
    "by source": {"split": {"by": "time", "per": "src"}},
}
SMALL = {"model.hidden_channels": 8, "sampler.batch_size": 128, "task.k": 3, "trainer.lr": 0.01}


def letters():
    """A random node asks another, which answers on the next day. Only the pair's past tells."""
    random = np.random.default_rng(0)
    s, step = random.integers(NODES, size=500), random.integers(1, NODES, 500)
    asks = pd.DataFrame({"s": s, "d": (s + step) % NODES, "t": random.integers(DAYS, size=500)})
    answers = asks.assign(s=asks.d, d=asks.s, t=asks.t + 1)
    return pd.concat([asks.assign(kind="asks"), answers.assign(kind="answers")], ignore_index=True)


def graph(question, rows=None):
    edges = table(letters() if rows is None else rows, "n", "n", time="t", relation="kind")
    return graph_of({"e": edges}, {"edge": "e"} | QUESTIONS[question])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    found = {}

    def run_of(question):
        if question not in found:
            found[question] = train(graph(question), tmp_path_factory.mktemp("run"), 3, **SMALL)
        return found[question]

    return run_of


def all_pairs(sources):
    pairs = [(s, "e:answers", d) for s in sources for d in range(NODES) if s != d]
    return pd.DataFrame(pairs, columns=["src", "relation", "dst"])


def test_both_members_learn_from_the_past_of_a_pair(runs):
    summary = runs("repeats").summary
    assert "rolling" in summary["protocol"] and summary["test"]["missed_by_candidates"] == 0
    assert sum(member["weight"] for member in summary["members"].values()) == pytest.approx(1)
    # Half of the links are answers, and chance gives the others 0.11.
    assert all(0.4 < member["test"]["mrr"] < 0.62 for member in summary["members"].values())
    assert summary["test"]["popularity_mrr"] < 0.25


def test_a_forecast_of_many_relations_is_measured_as_its_scores_rank(runs):
    run, rows = runs("forecast"), letters()
    window = rows[(rows.t > 53) & (rows.t <= 56)].drop_duplicates(["s", "d", "kind"])
    recalls = []
    for kind, own in window.groupby("kind"):
        best = run.predict(at=53, top_k=3, relation=f"e:{kind}").to_pandas()
        best = best.astype({"src": int, "dst": int})
        recalls += [true.d.isin(best.dst[best.src == s]).mean() for s, true in own.groupby("s")]
    assert run.summary["test"]["recall@3"] == pytest.approx(np.mean(recalls), abs=0.02)


def test_a_true_link_that_is_no_candidate_counts_as_missed(tmp_path):
    edges = {"e": table(noise(1500, 200), time="t")}
    keys = SMALL | {"task.num_candidates": 8, "task.k": 4, "model.trees": False}
    test = train(graph_of(edges, {"edge": "e"}), tmp_path, 1, **keys).summary["test"]
    assert 0.85 < test["missed_by_candidates"] < 1  # About ten of 200 are candidates.
    assert test["hits@10"] == pytest.approx(1 - test["missed_by_candidates"])


@pytest.mark.parametrize(
    "question", ["repeats", *(pytest.param(q, marks=pytest.mark.slow) for q in list(QUESTIONS)[1:])]
)
def test_shuffled_targets_stay_at_chance(question, tmp_path):
    rows = noise(2400, NODES).assign(kind="any").query("s != d")
    rows["t"] %= DAYS
    rows = rows if "repeats" in QUESTIONS[question] else rows[:500]
    summary = train(graph(question, rows), tmp_path, 3, **SMALL | {"task.k": 10}).summary
    allowed = NODES - 1 - ("repeats" not in QUESTIONS[question]) * 10
    for scores in (summary, *summary["members"].values()):
        assert scores["test"]["recall@10"] == pytest.approx(10 / allowed, abs=0.15)


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_pairs_score_is_that_of_top_k_whatever_else_is_listed(runs, question):
    run, asked = runs(question), {"at": 55}
    best = run.predict(ids=[1, 2], top_k=NODES, relation="e:answers", **asked).to_pandas()
    pairs = best[["src", "relation", "dst"]]
    assert len(best) > NODES
    np.testing.assert_allclose(run.predict(pairs=pairs, **asked)["score"], best.score, atol=1e-4)
    one = run.predict(pairs=pairs[5:6], **asked)["score"]
    np.testing.assert_allclose(one, best.score[5:6], atol=1e-4)
    some = [str(node) for node in range(0, NODES, 3)]
    asked |= {"ids": [1, 2], "top_k": NODES, "relation": "e:answers"}
    for key, kept in (("candidates", best.dst.isin(some)), ("exclude", ~best.dst.isin(some))):
        found = run.predict(**asked, **{key: some}).to_pandas()
        assert found.dst.tolist() == best.dst[kept].tolist()
        np.testing.assert_allclose(found.score, best.score[kept], atol=1e-4)


@pytest.mark.parametrize("question", ["repeats", "new links"])
def test_new_rows_give_what_appending_them_gives(runs, question):
    run, new = runs(question), [{"s": 7, "d": 1, "t": 60, "kind": "asks"}]
    new.append({"s": 99, "d": 1, "t": 30, "kind": "asks"})
    whole = graph(question, pd.concat([letters(), pd.DataFrame(new)]))
    for asked in ({"ids": [1], "top_k": 5}, {"pairs": all_pairs([1])[:12]}):
        found = run.predict(rows={"e": new}, **asked).to_pandas()
        pd.testing.assert_frame_equal(found, run.predict(whole, **asked).to_pandas(), atol=1e-4)
        assert not found.equals(run.predict(**asked).to_pandas())


def test_an_answer_is_explained_by_the_question(runs):
    run, rows = runs("repeats"), letters()
    asked = rows[(rows.kind == "asks") & (rows.t == 55)].iloc[:1]
    pair = pd.DataFrame({"src": asked.d, "relation": "e:answers", "dst": asked.s, "time": 56})
    reasons = run.explain(pairs=pair).to_pandas()
    assert reasons.score[0] == pytest.approx(run.predict(pairs=pair)["score"][0].as_py(), abs=1e-4)
    assert reasons.column.dropna().iloc[0].startswith("this pair's other edges the other way, ")
    edge = reasons[reasons.kind == "edge"].iloc[0]
    assert (edge.src, edge.relation, edge.dst) == (
        str(asked.s.item()),
        "e:asks",
        str(asked.d.item()),
    )
    without = run.predict(graph("repeats", rows.drop(asked.index)), pairs=pair)["score"][0].as_py()
    assert edge.effect > 0.5 and edge.score_without == pytest.approx(without, abs=0.1)


def test_it_resumes_exactly_and_evaluates_as_in_training(runs, tmp_path):
    whole = runs("repeats")
    train(graph("repeats"), tmp_path, 1, **SMALL)
    run = train(graph("repeats"), tmp_path, 3, resume=True, **SMALL)
    assert_same_run(whole.run_dir, tmp_path)
    assert run.summary["test"] == whole.summary["test"]
    assert run.evaluate()["test"] == pytest.approx(whole.summary["test"], nan_ok=True)


def test_a_warm_start_keeps_the_columns_and_fits_item_scores_afresh(runs, tmp_path):
    old, later = runs("repeats"), letters().assign(t=lambda rows: rows.t + DAYS)
    edges = table(pd.concat([letters(), later[later.s < 30]]), "n", "n", time="t", relation="kind")
    newer = graph_of({"e": edges}, {"edge": "e", "repeats": True})
    run = train(newer, tmp_path, 1, init_from=str(old.run_dir))
    assert run.summary["members"]["gnn"]["test"]["mrr"] > 0.4
    assert run.evaluate()["test"] == pytest.approx(run.summary["test"], nan_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"model": "trees", "report.enabled": True},
        {"model": "paths", "model.num_layers": 2, "trainer.max_steps": 60},
        {"trainer.refit": "valid", "report.enabled": True},
        {"data.frozen_history": True},
    ],
)
@pytest.mark.parametrize("question", ["repeats", "forecast"])
def test_other_models_and_plans_rank_and_explain(question, keys, tmp_path):
    run = train(graph(question), tmp_path, 2, **keys)
    best = heddle.Run(tmp_path, graph(question)).predict(ids=[1], top_k=1).to_pandas()
    assert run.summary["test"]["recall@20"] > 0.35 and len(best) == 2
    assert run.explain([1])["score"][0].as_py() == pytest.approx(best.score.max(), abs=1e-4)


def test_what_needs_times_or_pair_features_is_refused(tmp_path):
    off = {"model.pair_features": False}
    for asked, keys, message in [
        (graph("new links"), off, "Add data.frozen_history=true"),
        (graph("repeats"), off | {"data.frozen_history": True}, "needs model.pair_features"),
        (graph("forecast"), off, "many relations"),
        (graph_of({"e": table(noise(99))}, {"edge": "e", "repeats": True}), {}, "needs a `time`"),
    ]:
        with pytest.raises(HeddleError, match=message):
            train(asked, tmp_path, **keys)


def test_the_best_of_many_tied_candidates_are_those_of_a_full_sort():
    random = np.random.default_rng(0)
    target = random.permuted(np.tile(np.arange(200), (5, 1)), axis=1)
    target[0, 2:], scores = -1, random.integers(30, size=target.shape).astype(np.float32)
    for rows in (slice(None), slice(1, None)):
        ranked = Ranked(None, target[rows], target[rows] >= 0, Scores(scores[rows], None))
        query, found, _ = TimedLinkTask._top(SimpleNamespace(blend=None), ranked, 10)
        for at, (nodes, values) in enumerate(zip(target[rows], scores[rows], strict=True)):
            best = sorted((-value, node) for node, value in zip(nodes, values, strict=True))
            assert found[query == at].tolist() == [node for _, node in best if node >= 0][:10]
