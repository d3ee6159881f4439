import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from heddle.tasks import metrics
from heddle.tasks.labels import label_head


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_gives_the_best_f1(seed):
    random = np.random.default_rng(seed)
    truth = random.random(60) < 0.3
    scores = (truth + random.normal(size=60)).round(1)
    best = max(f1_score(truth, scores >= level) for level in np.unique(scores))
    assert f1_score(truth, scores > metrics.best_threshold(truth, scores)) == pytest.approx(best)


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
