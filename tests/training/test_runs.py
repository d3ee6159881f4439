"""Whole runs through the Python interface."""

import json
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from pyarrow import parquet
from sklearn import metrics
from torch_geometric.datasets import KarateClub

import heddle
from heddle.engine.checkpoint import load_checkpoint
from heddle.runtime.errors import HeddleError
from tests.helpers import threads
from tests.shop import SPEC, shop_frames, write_shop


def train(path, folder, trainer=None, **settings):
    settings = {"tracking": "none", "report.enabled": False, "sampler.batch_size": 64} | settings
    return heddle.train(path, run_dir=folder, trainer={"epochs": 4} | (trainer or {}), **settings)


def weights(run):
    return load_checkpoint(run.run_dir / "checkpoints" / "best.pt")[1]


def same_weights(a, b):
    return all(
        torch.equal(*pair) for pair in zip(weights(a).values(), weights(b).values(), strict=True)
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    return train(write_shop(folder), folder / "run")


def test_predictions_are_under_the_users_ids_and_agree_with_the_summary(run):
    table = parquet.read_table(run.run_dir / "predictions.parquet")
    frame, truth = table.to_pandas(), shop_frames()["customers.csv"]
    assert frame.id.tolist() == truth.customer_id.tolist()
    assert list(frame)[:5] == ["id", "prediction", "split", "confidence", "probability_garden"]
    np.testing.assert_allclose(frame.filter(like="probability_").sum(axis=1), 1, rtol=1e-5)
    for split in ("valid", "test"):
        right = (frame.prediction == truth.segment)[frame.split == split]
        assert len(right) == 30 and right.mean() == run.summary[split]["accuracy"] > 0.9
    assert heddle.Run(run.run_dir).predict().equals(table)


@pytest.fixture(scope="module")
def stopped_mlp(run):
    trainer = {"epochs": 50, "patience": 2, "metric": "loss"}
    return train(run.run_dir.parent, run.run_dir.parent / "mlp", trainer, model="mlp")


def test_the_graph_is_what_the_model_learns_from(run, stopped_mlp, tmp_path):
    assert stopped_mlp.summary["test"]["accuracy"] < 0.6
    assert train(run.run_dir.parent, tmp_path, model="graphsage").summary["test"]["accuracy"] > 0.9


def test_the_seed_alone_decides_the_run(run, tmp_path):
    path, settings = run.run_dir.parent, {"sampler.fanouts": 2, "model.input_dropout": 0.1}
    settings |= {"trainer": {"epochs": 2}}
    first = train(path, tmp_path / "a", **settings)
    with threads(1):
        assert same_weights(
            first, train(path, tmp_path / "b", **settings, **{"sampler.prefetch": 2})
        )
    assert not same_weights(first, train(path, tmp_path / "c", seed=1, **settings))


def test_evaluation_between_epochs_changes_no_weight(run, tmp_path):
    def losses(folder):
        records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [record["train/loss"] for record in records if "train/loss" in record]

    train(run.run_dir.parent, tmp_path, {"evaluate": False})
    assert losses(run.run_dir) == losses(tmp_path) and len(losses(tmp_path)) == 4
    assert not (tmp_path / "predictions.parquet").exists()


def test_the_learning_rate_can_decay(run, tmp_path):
    train(run.run_dir.parent, tmp_path, {"lr": 0.016, "lr_decay": True, "evaluate": False})
    rates = pd.read_json(tmp_path / "metrics.jsonl", lines=True)["train/lr"]
    assert rates.tolist() == pytest.approx([0.013, 0.009, 0.005, 0.001])


def test_early_stopping_keeps_the_best_checkpoint(stopped_mlp):
    summary, frame = stopped_mlp.summary, stopped_mlp.predict().to_pandas()
    assert summary["steps"] == 4 * (summary["best_epoch"] + 2) < 200
    valid = frame.split == "valid"
    truth = shop_frames()["customers.csv"].segment[valid]
    loss = metrics.log_loss(truth, frame[valid].filter(like="probability_"))
    assert loss == pytest.approx(summary["valid"]["loss"], rel=1e-5)


def test_a_newer_graph_is_mapped_by_name_and_id(run, tmp_path, caplog):
    frames, spec = shop_frames(), deepcopy(SPEC)
    new = {
        "customers.csv": {"customer_id": "new", "country": "Mars"},
        "products.csv": {"product_id": "a-new", "title": "sport thing", "maker_id": "a-new"},
        "orders.csv": {"customer_id": "new", "product_id": "a-new"},
    }
    for name, row in new.items():
        frames[name] = pd.concat([frames[name], pd.DataFrame([row])])[::-1]
    del frames["customers.csv"]["segment"]
    spec["edges"] = {"also": spec["edges"]["bought"], **dict(reversed(spec["edges"].items()))}
    graph = heddle.load_graph(write_shop(tmp_path, frames, spec))
    with pytest.raises(HeddleError, match=r"data.drop_relations=\[also\]"):
        run.predict(graph)
    newer = run.predict(graph, drop_relations=["also"]).to_pandas().set_index("id")
    older = run.predict().to_pandas().set_index("id")
    pd.testing.assert_frame_equal(newer.loc[older.index], older, atol=1e-5)
    assert len(newer) == 301 and pd.isna(newer.split["new"])
    assert "1 of 31 product ids have no learned embedding" in caplog.text


def test_a_missing_relation_is_an_empty_one(run, tmp_path):
    frames, spec = shop_frames(), deepcopy(SPEC)
    del spec["edges"]["made_by"]
    missing = run.predict(heddle.load_graph(write_shop(tmp_path / "a", frames, spec)))
    frames["products.csv"]["maker_id"] = None
    assert missing.equals(run.predict(heddle.load_graph(write_shop(tmp_path / "b", frames))))
    assert not missing.equals(run.predict())
    del spec["nodes"]["customer"]["features"]["age"]
    with pytest.raises(HeddleError, match="lacks `age: numeric`"):
        run.predict(heddle.load_graph(write_shop(tmp_path / "c", frames, spec)))


def test_embeddings_for_any_type(run):
    table = run.embed("maker")
    assert table["id"].to_pylist() == [f"m{i}" for i in range(7)]
    assert np.unique(table["embedding"].to_pylist(), axis=0).shape == (7, 64)
    with pytest.raises(HeddleError, match="Did you mean 'maker'"):
        run.embed("makers")


@pytest.mark.parametrize(
    "model", [{"kind": "graphsage", "aggr": "lstm"}, {"input": "one_hot"}, {"num_bases": 2}]
)
def test_other_models_export_one_row_for_each_node_and_load_again(run, tmp_path, model):
    trained = train(
        run.run_dir.parent, tmp_path, {"epochs": 1}, model=model, **{"sampler.fanouts": 2}
    )
    table = parquet.read_table(tmp_path / "predictions.parquet")
    assert len(set(table["id"].to_pylist())) == len(table) == 300
    assert trained.predict().equals(table)


def with_labels(folder, labels, customers=300, predict=None, **settings):
    frames = shop_frames(customers)
    truth = frames["customers.csv"]["segment"] = labels(frames["customers.csv"])
    spec = SPEC | {"predict": SPEC["predict"] | (predict or {})}
    run = train(write_shop(folder, frames, spec), folder / "run", {"epochs": 12}, **settings)
    frame = run.predict().to_pandas()
    return run.summary, frame, truth, frame.split == "test"


def test_regression_is_in_the_labels_units(tmp_path):
    summary, frame, truth, test = with_labels(tmp_path, lambda t: 1e6 + t.age * 1000.001)
    rmse = metrics.root_mean_squared_error(truth[test], frame.prediction[test])
    assert summary["test"]["rmse"] == pytest.approx(rmse) and rmse < 0.4 * truth.std()


def test_multi_label(tmp_path):
    summary, frame, truth, test = with_labels(
        tmp_path,
        lambda t: t.segment + np.where(t.country == "DE", "|de", ""),
        predict={"type": "tags"},
    )
    assert summary["test"]["macro_f1"] > 0.9
    right = [
        set(p) == set(t.split("|"))
        for p, t in zip(frame.prediction[test], truth[test], strict=True)
    ]
    assert np.mean(right) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("class_weights", [None, "balanced"])
def test_half_a_percent_of_positives(tmp_path, class_weights):
    def rare(table):
        table.loc[::200, "country"] = "XX"
        return table.country == "XX"

    settings = {"sampler.batch_size": 512, "task.class_weights": class_weights}
    summary, frame, truth, test = with_labels(tmp_path, rare, 6000, **settings)
    precision = metrics.average_precision_score(truth[test], frame.probability_True[test])
    assert summary["metric"] == "average_precision"
    assert summary["test"]["average_precision"] == pytest.approx(precision) and precision > 0.9
    assert summary["test"]["f1"] == metrics.f1_score(truth[test], frame.prediction[test] == "True")
    assert summary["valid"]["f1"] == 1


def test_a_pyg_object_without_validation_keeps_the_last_epoch(tmp_path):
    run = train(KarateClub()[0], tmp_path)
    assert (run.summary["valid"], run.summary["best_epoch"], len(run.predict())) == ({}, 4, 34)
    with pytest.raises(HeddleError, match="came from memory"):
        heddle.Run(tmp_path).predict()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.hidden_channels": 10**7}, r"needs about.*Lower"),
        ({"trainer": {"metric": "rmse"}}, "no such metric"),
        ({"task": "node_regression"}, "is not a finite number"),
        ({"task.class_weights": {"sprot": 2}}, "Did you mean 'sport'"),
    ],
)
def test_a_refused_job_leaves_no_folder(run, tmp_path, settings, message):
    with pytest.raises(HeddleError, match=message):
        train(run.run_dir.parent, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_used_folder_and_a_diverging_loss_are_refused(run, tmp_path):
    with pytest.raises(HeddleError, match="already in use"):
        train(run.run_dir.parent, run.run_dir)
    with pytest.raises(HeddleError, match=r"The loss is (nan|inf)|not finite"):
        train(run.run_dir.parent, tmp_path, {"lr": 1e30})


def test_foreign_and_damaged_checkpoints_are_refused(run, tmp_path):
    good, path = run.run_dir / "checkpoints" / "best.pt", tmp_path / "best.pt"
    stored = torch.load(good, weights_only=True)
    for contents, message in [
        (stored | {"format_version": 99}, "format version 99"),
        (stored | {"meta": tmp_path}, "not a Heddle checkpoint"),  # A pickled object.
        (stored | {"meta": "{}"}, "not a whole"),
    ]:
        torch.save(contents, path)
        with pytest.raises(HeddleError, match=message):
            load_checkpoint(path)
    content = good.read_bytes()
    middle = len(content) // 2
    for damaged in (content[:middle], content[:middle] + bytes(300) + content[middle + 300 :]):
        path.write_bytes(damaged)
        with pytest.raises(HeddleError, match="damaged"):
            load_checkpoint(path)
