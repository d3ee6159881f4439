"""A layer of PyG and a user's own, on two ranks. The ranks run this file."""

import sys
from pathlib import Path

import pytest
import torch

from heddle.engine.layerwise import Inference
from heddle.runtime.ranks import ALONE
from heddle.training.distributed import join_ranks
from tests.jobs import trainer_for, weights_after

MODELS = {
    "pyg": {"kind": "pyg", "layer": "TransformerConv", "heads": 2},
    "custom": {"kind": "custom", "layer": "tests.models.own_layers.Averaged"},
}
pytestmark = pytest.mark.slow


def outcome(name, ranks, dropout=0.0):
    """The third step leaves one rank without items, and most steps lack a relation."""
    model = MODELS[name] | {"dropout": 0.0, "layer_options": {"dropout": dropout}}
    sampler = {"batch_size": 16 // ranks.size}
    trainer = trainer_for("node_classification", ranks, model=model, sampler=sampler)
    return weights_after(trainer, 4), trainer.task.evaluate(Inference(trainer.pipeline), "valid")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    from tests.distributed.test_ranks import torchrun

    folder = tmp_path_factory.mktemp("ranks")
    result = torchrun(__file__, folder, cwd=folder)
    assert result.returncode == 0, result.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_give_the_weights_and_metrics_of_one(outcomes, name):
    weights, metrics = outcome(name, ALONE)
    for found in outcomes:
        torch.testing.assert_close(found[name, 0.0][0], weights, atol=2e-6, rtol=0)
        assert found[name, 0.0][1] == pytest.approx(metrics, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_ranks_stay_equal(outcomes, name, dropout):
    torch.testing.assert_close(*(found[name, dropout][0] for found in outcomes), atol=0, rtol=0)


if __name__ == "__main__":
    joined = join_ranks()
    results = {(name, p): outcome(name, joined, p) for name in MODELS for p in (0.0, 0.3)}
    torch.save(results, Path(sys.argv[1], f"{joined.rank}.pt"))
