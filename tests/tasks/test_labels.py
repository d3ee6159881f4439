from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from heddle.data.dataset import Labels
from heddle.dataset.assemble import assemble
from heddle.engine.layerwise import Inference
from heddle.tasks import metrics
from heddle.tasks.label_kinds import label_head
from heddle.tasks.thresholds import ThresholdRule
from heddle.training.setup import build_trainer
from tests.graphs import random_raw, settings_of


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_gives_the_best_f1(seed):
    random = np.random.default_rng(seed)
    truth = random.random(60) < 0.3
    scores = (truth + random.normal(size=60)).round(1)
    best = max(f1_score(truth, scores >= level) for level in np.unique(scores))
    assert f1_score(truth, scores > ThresholdRule().choose(truth, scores)) == pytest.approx(best)


def test_single_label_f1_matches_scikit_learn():
    truth, predicted = np.random.default_rng(0).integers(6, size=(2, 12)) * 2
    assert metrics.multiclass(truth, predicted)["macro_f1"] == pytest.approx(
        f1_score(truth, predicted, average="macro")
    )
    assert metrics.binary(truth > 4, truth, predicted > 4)["f1"] == pytest.approx(
        f1_score(truth > 4, predicted > 4)
    )


def test_multilabel_f1_matches_scikit_learn():
    truth, scores = np.random.default_rng(0).random((2, 50, 4))
    found = metrics.multilabel(truth > 0.6, scores, scores > 0.5)
    for average in ("macro", "micro"):
        expected = f1_score(truth > 0.6, scores > 0.5, average=average)
        assert found[f"{average}_f1"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("weights", "expected"), [("balanced", [0.5, 2, 2]), ({"b": 5}, [1, 5, 1])]
)
def test_class_weights_scale_each_rows_loss(weights, expected):
    head = label_head("multiclass", ["a", "b", "c"])
    head.fit(torch.tensor([0, 0, 0, 0, 1, 2]), weights)
    losses = [head.loss(torch.zeros(1, 3), torch.tensor([c])) / np.log(3) for c in range(3)]
    assert losses == pytest.approx(expected)


def test_many_classes_give_only_the_top_few():
    columns = label_head("multiclass", [f"c{i}" for i in range(60)]).columns(
        torch.arange(60.0)[None]
    )
    assert len(columns) == 12
    assert [columns[f"class_{rank}"][0].as_py() for rank in (1, 5)] == ["c59", "c55"]


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_ranking_metrics_match_scikit_learn_with_ties(decimals):
    random = np.random.default_rng(decimals)
    truth = random.random((80, 5)) < [0.05, 0.5, 0.9, 0, 1]
    scores = (truth + random.normal(size=truth.shape)).round(decimals)
    found = metrics.multilabel(truth, scores, scores > 0)
    for name, score in (("average_precision", average_precision_score), ("roc_auc", roc_auc_score)):
        assert found[name] == pytest.approx(score(truth[:, :3], scores[:, :3]), abs=1e-12)


def trainer_with(kind, **model):
    random, classes = np.random.default_rng(0), tuple(f"c{number}" for number in range(60))
    labels = {
        "multiclass": Labels(kind, classes, torch.from_numpy(random.integers(60, size=14))),
        "multilabel": Labels(kind, classes, torch.from_numpy(random.random((14, 60)) < 0.4)),
        "binary": Labels(kind, classes[:2], torch.arange(14) % 2),
        "regression": Labels(kind, (), torch.from_numpy(random.random(14))),
    }[kind]
    raw = random_raw()
    raw = replace(raw, target=replace(raw.target, labels=labels))
    if model.get("ages"):
        timed = {r: replace(own, time=random.random(len(own))) for r, own in raw.edges.items()}
        raw = replace(raw, edges=timed)
    settings = settings_of(model={"hidden_channels": 4} | model, devices={"compute": "cpu"})
    return build_trainer(settings, assemble(raw))


@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "binary", "regression"])
@pytest.mark.parametrize("model", [{}, {"num_layers": 1}, {"ages": True}], ids=str)
def test_spans_of_rows_give_the_results_of_all_at_once(kind, model, monkeypatch):
    trainer = trainer_with(kind, **model)
    task, embed = trainer.task, Inference(trainer.pipeline)

    def results():
        valid, outcomes = task.evaluate(embed, "valid"), task.outcomes(embed, "test")
        numbers = (
            valid | {"threshold": task.threshold or 0},
            outcomes.overall(),
            outcomes.baseline(np.arange(len(outcomes.degree))),
        )
        return numbers, list(task.predictions(embed))

    whole, (table,) = results()
    monkeypatch.setattr("heddle.tasks.base.VALUES_PER_TABLE", 2 * task.labels.in_channels)
    parted, tables = results()
    assert list(map(len, tables)) == [2] * 7
    assert list(parted) == [pytest.approx(part, rel=1e-5) for part in whole]
    pd.testing.assert_frame_equal(pa.concat_tables(tables).to_pandas(), table.to_pandas())


def test_spans_share_the_lower_layers(monkeypatch):
    trainer, rows = trainer_with("multiclass"), {0: [], 1: []}
    for number, layer in enumerate(trainer.pipeline.model.layers):
        layer.register_forward_hook(lambda *call, own=rows[number]: own.append(len(call[2])))
    monkeypatch.setattr("heddle.tasks.base.VALUES_PER_TABLE", 5 * 60)
    for _ in trainer.task.predictions(Inference(trainer.pipeline)):
        assert trainer.pipeline.model.training and torch.is_grad_enabled()
    assert len(rows[0]) == 1 and rows[1] == [5, 5, 4]


@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "binary", "regression"])
def test_scores_from_elsewhere_are_measured_and_answered_as_the_networks_are(kind):
    task = trainer_with(kind).task
    head, truth = task.labels, task.values[task.examples.rows["valid"]]
    targets = sparse.csr_array(head.targets(truth.numpy())).toarray()
    scores = torch.from_numpy(20 * targets - 10 if head.classes else targets)
    found = task.evaluate_scores([(slice(0, len(truth)), scores)], "valid")
    assert found["loss"] == pytest.approx(0, abs=1e-3)
    assert found[head.probe_metric] == (1 if head.classes else 0)
    assert pa.array(head.columns(scores)["prediction"]).equals(head.shown(truth))
