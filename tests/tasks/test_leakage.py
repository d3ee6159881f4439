"""Whole runs on links and times. Where the answer is noise, only a leak could beat chance."""

import gzip
import logging

import numpy as np
import pandas as pd
import pytest
import torch
from pyarrow import parquet
from torch_geometric.datasets import KarateClub

import heddle
from heddle.data.dataset import TEST, TRAIN, UNUSED, VALID
from heddle.dataset.load import load_dataset
from heddle.dataset.readers.registry import DataSettings
from heddle.dataset.readers.triples import TriplesReader
from heddle.engine.assembly import job_of
from heddle.runtime.errors import HeddleError
from heddle.tasks.registry import build_task
from heddle.training.setup import build_trainer
from tests.graphs import sampled_edges, settings_of
from tests.tables import dataset_of, graph_of, noise, table, train

SMALL = {"model.hidden_channels": 16, "sampler.fanouts": 8}


def triples(edges):
    return set(map(tuple, edges.T.tolist()))


def test_repeats_and_both_directions_of_a_symmetric_edge_stay_in_one_split():
    frame = noise(600, 15)
    dataset = dataset_of(graph_of({"e": table(frame, "n", "n", symmetric=True)}, {"edge": "e"}))
    target, splits = dataset.examples, {}
    for (s, _, d), split in zip(target.edges.T.tolist(), target.split.tolist(), strict=True):
        assert splits.setdefault(frozenset((s, d)), split) == split
    in_graph = {frozenset((s, d)) for s, _, d in triples(dataset.graph.edge_list())}
    assert in_graph == {pair for pair, split in splits.items() if split == TRAIN} != set(splits)


def test_an_undirected_pyg_graph_holds_out_both_directions():
    dataset = dataset_of(heddle.load_graph(KarateClub()[0]), "link_prediction")
    held = dataset.examples.edges[:, dataset.examples.split > TRAIN]
    assert held.shape[1] and not triples(dataset.graph.edge_list()) & triples(
        torch.cat([held, held.flip(0)], 1)
    )


@pytest.mark.parametrize("predict", [{}, {"column": "y", "type": "numeric"}])
def test_a_batch_never_samples_its_own_edges(predict):
    frame = pd.concat([noise(200, 12)] * 2)  # Every edge has a duplicate.
    graph = graph_of({"e": table(frame, relation="y")}, {"edge": "e"} | predict)
    settings = settings_of(sampler={"fanouts": -1, "batch_size": 8})
    trainer = build_trainer(settings, dataset_of(graph))
    items, sampler = trainer.loader.items(0), trainer.pipeline.sampler
    drawn, hop = [], sampler.hop

    def recording(nodes, *args):
        block = hop(nodes, *args)
        drawn.append((set(nodes.tolist()), set(sampled_edges(sampler, block, nodes))))
        return block

    sampler.hop = recording
    next(trainer.loader.batches([0]))
    graph, examples = sampler.graph, trainer.pipeline.dataset.examples
    everything, own = triples(graph.edge_list()), set()
    batch = triples(examples.edges[:, examples.rows["train"][items]])
    for s, r, d in batch:
        # With a label, the pair goes under every relation. Without one, the others are history.
        copies = {e for e in everything if {e[0], e[2]} == {s, d}}
        name = graph.relations[r].name
        own |= {e for e in copies if predict or graph.relations[e[1]].name == name}
    assert len(own) >= 2 * len(batch)
    assert len(drawn) == 2
    for nodes, edges in drawn:
        assert edges == {edge for edge in everything - own if edge[2] in nodes}


@pytest.mark.parametrize("predict", [{}, {"column": "y", "type": "numeric"}])
def test_a_timed_link_sees_nothing_from_its_own_time_on(predict):
    predict = {"edge": "e"} | (predict or {"repeats": True})
    dataset = dataset_of(graph_of({"e": table(noise(300, 20), time="t")}, predict))
    task = build_task(dataset, job_of(settings_of()))
    request = task.request(torch.arange(100, 110), 0)
    own = torch.arange(100.0, 110, dtype=torch.float64)  # The times are 0 to 299.
    assert task.num_items == 240 and (request.time[:20] < own.repeat(2)).all()
    assert (request.time[:10] > own - 1e-6).all() and (request.time[20:] < own.min()).all()


@pytest.mark.parametrize(
    ("split", "expected", "kept"),
    [
        ({"by": "time"}, [1] * 16 + [2, 2, 3, 3], 2),
        ({"by": "time", "valid": 5, "test": 12}, [1] * 5 + [2] * 7 + [3] * 8, 1),
        ({"by": "time", "per": "src"}, ([1] * 8 + [2, 3]) * 2, 1),
    ],
)
def test_history_is_frozen_across_all_timed_relations(split, expected, kept):
    rated = {"s": ["u"] * 10 + ["v"] * 10, "d": range(20), "t": range(20)}
    tagged = {"s": ["u", "u", "v"], "d": [0, 1, 2], "t": [3, 8, 18]}
    edges = {"rated": table(rated, time="t"), "tagged": table(tagged, time="t")}
    graph = graph_of(edges, {"edge": "rated", "split": split})
    dataset = load_dataset(graph, DataSettings(frozen_history="per" not in split))
    counts = dict(zip(map(str, dataset.graph.relations), dataset.graph.edge_counts, strict=True))
    assert dataset.examples.split.tolist() == expected
    assert (counts["user -rated-> item"], counts["user -tagged-> item"]) == (
        expected.count(1),
        kept,
    )


@pytest.mark.parametrize(
    ("keys", "predict", "message"),
    [
        ({"time": "t"}, {"split": "random"}, "would hold the future"),
        ({"time": "t"}, {"split": "fold"}, "would see its future"),
        ({}, {"split": {"by": "time"}}, "needs a `time`"),
        (
            {"time": "t"},
            {"split": {"by": "time", "test": "2020-01-01"}},
            "is not a number. The times are plain numbers",
        ),
        ({"time": "t"}, {"split": {"by": "time", "test": 9999}}, "test split empty"),
        ({"weight": "t"}, {}, "above zero"),
    ],
)
def test_unsafe_splits_are_refused(keys, predict, message):
    frame = noise(90, 5).assign(fold=["train", "valid", "test"] * 30)
    with pytest.raises(HeddleError, match=message):
        dataset_of(graph_of({"e": table(frame, **keys)}, {"edge": "e"} | predict))


def test_specs_that_would_show_the_answer_are_refused():
    frame, label = noise(50), {"edge": "e", "column": "y"}
    with pytest.raises(HeddleError, match="repeats the rows"):
        graph_of({"e": table(frame), "again": table(frame)}, {"edge": "e"})
    with pytest.raises(HeddleError, match=r"degrees.*is the label"):
        graph_of({"e": table(frame, relation="y")}, label, {"user": {"degrees": True}})


@pytest.mark.parametrize("keys", [{}, {"symmetric": True}, {"time": "t"}])
def test_links_that_are_noise_stay_at_chance(tmp_path, keys):
    frame = noise().drop_duplicates(["s", "d"])
    frame = (
        frame
        if "time" in keys
        else pd.concat([frame, frame.rename(columns={"s": "d", "d": "s"}) if keys else frame])
    )
    graph = graph_of({"e": table(frame, "n", "n", **keys)}, {"edge": "e"})
    summary = train(graph, tmp_path, 6, **SMALL | {"sampler.batch_size": 512}).summary
    chance = np.mean(1 / np.arange(1, 121))  # About 120 candidates are left after filtering.
    assert 0.6 * chance < summary["test"]["mrr"] < 1.4 * chance
    assert ("rolling" if "time" in keys else "carry no messages") in summary["protocol"]


def test_ratings_that_are_noise_stay_at_chance_as_relation_and_weight(tmp_path):
    frame = noise(2000, 1500)  # So sparse that an edge which saw itself would give itself away.
    edges = {"e": table(frame, relation="y", weight="y")}
    nodes = {name: {"embedding": False} for name in ("user", "item")}
    graph = graph_of(edges, {"edge": "e", "column": "y", "type": "category"}, nodes)
    run = train(graph, tmp_path, 10, sampler={"strategy": "weighted", "batch_size": 128})
    assert run.summary["test"]["accuracy"] < 0.3
    losses = pd.read_json(tmp_path / "metrics.jsonl", lines=True)["train/loss"]
    assert losses.min() > 0.9 * np.log(5)
    scored = run.predict(pairs=frame[["s", "d"]][:300]).to_pandas()
    assert (scored.prediction == frame.y[:300].astype(str)).mean() < 0.3


@pytest.mark.parametrize(("delay", "low", "high"), [(1, 0.35, 0.65), (0, 0.99, 1)])
@pytest.mark.parametrize("strategy", ["uniform", "recent"])
def test_a_card_blocked_after_a_fraud_is_not_seen(tmp_path, strategy, delay, low, high):
    """The control, a block at the very time of the payment, is seen."""
    count = 1500
    fraud = np.random.default_rng(0).random(count) < 0.3
    payments = pd.DataFrame(
        {"s": range(count), "d": range(count), "t": np.arange(count) * 5, "y": fraud}
    )
    blocks = pd.DataFrame({"s": "bank", "d": payments.d[fraud], "t": payments.t[fraud] + delay})
    nodes = {
        "payment": {"file": payments, "id": "s", "time": "t", "embedding": False},
        "card": {"embedding": False},
    }
    edges = {
        "with": table(payments, "payment", "card"),
        "blocks": table(blocks, "bank", "card", time="t"),
    }
    graph = graph_of(edges, {"node": "payment", "column": "y", "split": {"by": "time"}}, nodes)
    run = train(graph, tmp_path, sampler={"strategy": strategy, "batch_size": 128})
    assert low <= run.summary["test"]["roc_auc"] <= high
    frame = run.predict().to_pandas()
    assert frame.split.tolist() == ["train"] * 1200 + ["valid"] * 150 + ["test"] * 150
    # Trees that were refitted with the valid rows score the test rows, and have another mean.
    spread = frame.probability_true.groupby(frame.split == "test").std()
    assert (spread.max() < 1e-6) == (delay > 0)
    assert len(run.embed("payment")) == count
    nodes["card"]["degrees"] = True
    with pytest.raises(HeddleError, match="its future"):
        dataset_of(graph_of(edges, {"node": "payment", "column": "y"}, nodes))


def tastes():
    """Users rate the items of their own one of five groups."""
    frame = noise(2500, 100).assign(d=lambda f: f.d // 5 * 5 + f.s % 5)
    return frame.assign(y=1.5 + frame.d % 5).drop_duplicates(["s", "d"])


@pytest.mark.parametrize(
    "task",
    [
        {"decoder": "dot", "negatives": "uniform", "num_negatives": 4, "loss": "bpr"},
        {"decoder": "complex", "negatives": "all", "reciprocal": True},
        {"negatives": "in_batch", "loss": "binary"},
    ],
)
def test_recommendations_are_new_and_right(tmp_path, task):
    frame = tastes()
    run = train(
        graph_of({"e": table(frame)}, {"edge": "e"}),
        tmp_path,
        task=task,
        **{"sampler.batch_size": 128},
    )
    test = run.summary["test"]
    assert test["recall@20"] > 0.9 > 2 * test["popularity_recall@20"]
    top = run.predict(top_k=2).to_pandas().astype({"src": int, "dst": int})
    assert top.groupby("src")["rank"].apply(list).tolist() == [[1, 2]] * 100
    assert top.merge(frame, left_on=["src", "dst"], right_on=["s", "d"]).empty
    assert (top.src % 5 == top.dst % 5)[top["rank"] == 1].mean() > 0.9
    np.testing.assert_allclose(
        run.predict(pairs=top[["src", "dst"]])["score"], top.score, atol=1e-3
    )
    with pytest.raises(HeddleError, match="row 2, column 'd': the graph has no item 'x'"):
        run.predict(pairs=pd.DataFrame({"s": ["1", "1"], "d": ["1", "x"]}))


def test_edge_regression_learns_and_scores_pairs_at_their_time(tmp_path):
    frame = tastes()
    graph = graph_of({"e": table(frame, time="t")}, {"edge": "e", "column": "y"})
    run = train(graph, tmp_path, 10, **{"sampler.batch_size": 128})
    written = (
        parquet.read_table(tmp_path / "predictions.parquet").to_pandas().query("split == 'test'")
    )
    errors = written.prediction - (1.5 + written.dst.astype(int) % 5)
    assert np.sqrt((errors**2).mean()) == pytest.approx(run.summary["test"]["rmse"])
    assert run.summary["test"]["rmse"] < 0.5
    early = frame[frame.t < 1000]
    past = graph_of({"e": table(early, time="t")}, None)
    pairs = early[["s", "d", "t"]].sort_values("t")[-20:]
    assert run.predict(past, pairs=pairs).to_pandas().prediction.to_numpy() == pytest.approx(
        run.predict(pairs=pairs)["prediction"].to_numpy(), abs=1e-4
    )


def test_triples_with_an_audit_and_cold_sources(tmp_path, caplog):
    files = {
        "train.txt": "007\tr\tb\r\nb\ts\tc\r\nc\tr\t007\r\nb\tr\td\r\n",
        "valid.txt.gz": "b\tr\td\n",
        "test.tsv": "head\trelation\ttail\n007\ts\tb\nc\tr\tb\nnew\tr\tb\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(
            gzip.compress(text.encode()) if ".gz" in name else text.encode()
        )
    with caplog.at_level(logging.INFO, "heddle"):
        run = train(None, tmp_path / "run", 1, data="triples", **{"data.path": tmp_path})
    assert (
        "of 3 test edges, 1 join a pair that training joins too, and 1 mirror one; 1 name"
        in caplog.text
    )
    assert "Left out 1 training edges that repeat a held-out edge" in caplog.text
    assert run.summary["test"]["cold_sources"] == 1 and "warm_mrr" in run.summary["test"]
    splits = dataset_of(TriplesReader(tmp_path)).examples.split.bincount()
    assert splits[[UNUSED, TRAIN, VALID, TEST]].tolist() == [1, 3, 1, 3]
    assert set(run.predict(relation="s")["src"].to_pylist()) == {"007", "b", "c", "d", "new"}
    assert set(run.predict().to_pandas().query("relation == 's'").src) == {"007", "b"}


def test_unsupervised_embeddings_beat_their_baselines(tmp_path):
    users = pd.DataFrame({"id": range(100), "group": np.arange(100) % 5, "x": noise(100).t})
    nodes = {"user": {"file": users, "id": "id", "features": {"x": "numeric"}}}
    graph = graph_of({"e": table(tastes())}, {"node": "user", "column": "group"}, nodes)
    run = train(graph, tmp_path, task="unsupervised", **{"sampler.batch_size": 256})
    test = run.summary["test"]
    assert test["probe_accuracy"] == 1 > test["untrained_probe_accuracy"]
    assert test["raw_features_probe_accuracy"] <= 0.5
    written = parquet.read_table(tmp_path / "embeddings.parquet")
    assert written.to_pandas().type.value_counts().to_dict() == {"item": 100, "user": 100}
    assert run.embed("item")["embedding"].equals(written["embedding"][:100])
