"""A model gives the same on a neighbourhood as on the graph that it was copied from."""

import pytest
import torch

from heddle.data.overlay import Overlay
from heddle.engine.layerwise import Inference
from heddle.engine.neighbourhood import Neighbourhood
from tests.jobs import FIRST_ID, trainer_for


@pytest.mark.parametrize("strategy", ["uniform", "recent", "weighted"])
@torch.no_grad()
def test_seeds_that_repeat_at_other_times_keep_their_draws(strategy):
    sampler = {"strategy": strategy, "fanouts": [3, 2]}
    whole = trainer_for("node_classification-forecast", sampler=sampler).pipeline
    for weight in whole.model.eval().parameters():
        weight += 0.3 * torch.randn_like(weight)
    starts = torch.tensor(whole.dataset.graph.type_starts[:-1])
    seeds = (starts[:, None] + FIRST_ID + torch.arange(3)).flatten().repeat(2)
    time, inference = torch.randint(25, seeds.shape).double(), Inference(whole)
    for dataset in (whole.dataset, Overlay.of(whole.dataset)):
        around = Neighbourhood.extract(dataset, seeds, time, inference.draws(2, timed=True))
        small = around.pipeline(whole, around.dataset(whole))
        found = whole.model(around.batch(small, whole.history(seeds, time)))
        torch.testing.assert_close(found, inference(seeds, time=time), rtol=1e-4, atol=1e-4)
