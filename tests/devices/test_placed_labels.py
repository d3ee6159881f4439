"""`model.label_input` under each placement: on a GPU, or else on the simulated device."""

import pytest
import torch

from heddle.engine.layerwise import Inference
from tests.devices.test_placement import GPU, HOST_FEATURES, placed, results, simulated
from tests.jobs import trainer_for

MODEL = {"label_input": True, "id_embeddings": False}
PLACEMENTS = [GPU, HOST_FEATURES, ("cuda", "pinned", "cuda"), ("cuda", "disk", "cpu")]


def outcome(trainer):
    batch, weights, _ = results(trainer)
    rows = trainer.task.examples.rows["train"]
    ((_, outputs),) = trainer.task.output_spans(Inference(trainer.pipeline), rows)
    return batch, weights, outputs


@pytest.mark.slow
@pytest.mark.parametrize("job", ["node_classification", "node_regression"])
def test_the_same_batches_weights_and_predictions(job, monkeypatch):
    if simulated:
        simulated.attach(monkeypatch)
    expected = outcome(trainer_for(job, model=MODEL))
    assert expected[1]["model.label_term.weight"].any()
    for placement in PLACEMENTS:
        found = outcome(placed(job, placement, model=MODEL))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
