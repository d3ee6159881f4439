"""The short path for one seed gives what the general one gives."""

import pytest
import torch

from heddle.engine.layerwise import Inference
from heddle.predict.loaded import LoadedInference
from heddle.predict.one_seed import OneSeed
from tests.jobs import FIRST_ID, trainer_for

FORECAST = "node_classification-forecast"
CASES = [
    (FORECAST, {}),
    (FORECAST, {"model": {"aggr": "sum", "num_layers": 3, "num_bases": 2, "norm": False}}),
    (FORECAST, {"model": {"history": False, "ages": False}, "sampler": {"strategy": "weighted"}}),
    ("node_regression", {}),
    ("link_forecast", {"model": {"num_layers": 1}}),
]


@pytest.mark.parametrize(("job", "groups"), CASES)
@torch.no_grad()
def test_one_seed_gets_the_output_of_the_general_path(job, groups, monkeypatch):
    pipeline = trainer_for(job, **groups).pipeline
    for weight in pipeline.model.parameters():
        weight += 0.3 * torch.randn_like(weight)
    starts = torch.tensor(pipeline.dataset.graph.type_starts[:-1])
    nodes = (starts[:, None] + FIRST_ID + torch.arange(-1, 4)).flatten()
    time = torch.randint(25, nodes.shape).double()
    expected = {hidden: Inference(pipeline)(nodes, time=time, hidden=hidden) for hidden in (0, 1)}
    monkeypatch.delattr(Inference, "_rows_of")
    loaded = LoadedInference(pipeline)
    for hidden, rows in expected.items():
        found = [
            loaded(n[None], time=t[None], hidden=hidden) for n, t in zip(nodes, time, strict=True)
        ]
        torch.testing.assert_close(torch.cat(found), rows, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model", [{"aggr": "max"}, {"num_blocks": 2}, {"kind": "graphsage"}])
def test_other_models_take_the_general_path(model):
    assert OneSeed.of(trainer_for(FORECAST, model=model).pipeline) is None
