"""`model.label_input` on two ranks. The ranks run this file."""

import sys
from pathlib import Path

import pytest
import torch

from heddle.engine.layerwise import Inference
from heddle.runtime.ranks import ALONE
from heddle.training.distributed import join_ranks
from tests.jobs import trainer_for, weights_after

JOBS = ("node_classification", "node_classification-forecast")


def outcome(job, ranks):
    """A rank that read the labels of the other's seeds would learn other weights."""
    model, sampler = {"label_input": True, "dropout": 0.0}, {"batch_size": 16 // ranks.size}
    trainer = trainer_for(job, ranks, model=model, sampler=sampler)
    weights, rows = weights_after(trainer, 4), trainer.task.examples.rows["train"]
    ((_, outputs),) = trainer.task.output_spans(Inference(trainer.pipeline), rows)
    return weights, outputs


@pytest.mark.slow
def test_two_ranks_give_the_weights_and_predictions_of_one(tmp_path):
    from tests.distributed.test_ranks import torchrun

    result = torchrun(__file__, tmp_path, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    expected = [outcome(job, ALONE) for job in JOBS]
    assert all(weights["model.label_term.weight"].any() for weights, _ in expected)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-5, rtol=0)


if __name__ == "__main__":
    joined = join_ranks()
    torch.save([outcome(job, joined) for job in JOBS], Path(sys.argv[1], f"{joined.rank}.pt"))
