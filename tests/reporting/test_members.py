"""The GNN and the baselines as members, which score any rows and are measured by one code."""

import numpy as np
import pytest
import torch

from heddle.engine.paths import open_inference
from heddle.training.baselines import BaselineData, Constant, Member, Model, fit_baselines
from heddle.training.flat_table import flat_table
from tests.reporting.test_baselines import USERS, trainer_of, users

COUNTS = np.random.default_rng(0).integers(1, 10, USERS)
LABELS = {
    "binary": (COUNTS > 6, None),
    "multiclass": (np.array(["few", "some", "many", "many"])[COUNTS // 3], None),
    "regression": (COUNTS * 1.5, "numeric"),
    "multilabel": (np.array(["a", "a|b", "b|c", "c"])[COUNTS // 3], "tags"),
}


@pytest.fixture(scope="module", params=LABELS)
def trainer(request):
    label, kind = LABELS[request.param]
    return trainer_of(users(label, COUNTS, kind=kind), **{"model.hidden_channels": 8})


def test_the_gnn_as_a_member_has_the_metrics_of_its_task(trainer):
    task, rows = trainer.task, trainer.task.examples.rows["test"]
    measured = Model(task, trainer.pipeline).measure(rows)(np.arange(len(rows)))
    evaluated = task.evaluate(open_inference(trainer.pipeline), "test")
    assert measured == pytest.approx({key: evaluated[key] for key in measured})


def test_a_members_score_follows_the_example_and_not_its_place(trainer):
    task, splits = trainer.task, trainer.task.examples.rows
    train, valid, test = (splits[name].flip(0) for name in ("train", "valid", "test"))
    data = BaselineData(task, trainer.metric, train, valid, test)
    baselines, _ = fit_baselines(data, flat_table(trainer.pipeline, task.examples, data.rows))
    members = [
        *baselines.values(),
        Constant(task, trainer.metric),
        Model(task, trainer.pipeline),
    ]
    rows = torch.cat([splits["test"], splits["valid"]])
    some = np.random.default_rng(0).integers(len(rows), size=9)
    assert len(members) == 5
    for member in members:
        np.testing.assert_allclose(member.scores(rows[some]), member.scores(rows)[some], atol=1e-5)
    trees = baselines["Gradient boosting with edge counts"].measure(rows)(np.arange(len(rows)))
    assert trees["r2" if "r2" in trees else "macro_f1"] > 0.99


def test_a_new_member_needs_only_scores(trainer):
    class Oracle(Member):
        task, threshold = trainer.task, 0.5

        def scores(self, rows):
            targets = self.task.labels.targets(self.task.values[rows].numpy())
            return targets if self.task.labels.one_score else targets.toarray()

    rows = trainer.task.examples.rows["test"]
    metrics = Oracle().measure(rows)(np.arange(len(rows)))
    assert metrics["r2" if "r2" in metrics else "macro_f1"] == 1
