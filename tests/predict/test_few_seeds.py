"""The short path for a few seeds gives what the general one gives."""

import pytest
import torch

from heddle.engine.layerwise import Inference
from heddle.predict.few_seeds import FewSeeds
from heddle.predict.loaded import LoadedInference
from tests.jobs import FIRST_ID, trainer_for

FORECAST = "node_classification-forecast"
CASES = [
    (FORECAST, {}),
    (FORECAST, {"model": {"kind": "graphsage"}}),
    (FORECAST, {"model": {"aggr": "sum", "num_layers": 3, "num_bases": 2, "norm": False}}),
    (FORECAST, {"model": {"history": False, "ages": False}, "sampler": {"strategy": "weighted"}}),
    ("node_regression", {}),
    ("node_regression", {"model": {"kind": "graphsage"}}),
    ("link_forecast", {"model": {"num_layers": 1}}),
]


def shaken(job, **groups):
    """A pipeline with no weight left at 0 or 1, and some nodes of each type."""
    pipeline = trainer_for(job, **groups).pipeline
    with torch.no_grad():
        for weight in pipeline.model.parameters():
            weight += 0.3 * torch.randn_like(weight)
    starts = torch.tensor(pipeline.dataset.graph.type_starts[:-1])
    return pipeline, (starts[:, None] + FIRST_ID + torch.arange(-1, 4)).flatten()


@pytest.mark.parametrize(("job", "groups"), CASES)
def test_timed_seeds_get_the_output_of_the_general_path(job, groups, monkeypatch):
    pipeline, nodes = shaken(job, **groups)
    nodes = nodes.repeat(2).flip(0)
    time = torch.randint(25, nodes.shape).double()
    expected = {hidden: Inference(pipeline)(nodes, time=time, hidden=hidden) for hidden in (0, 1)}
    monkeypatch.delattr(Inference, "_rows_of")
    loaded = LoadedInference(pipeline)
    for hidden, rows in expected.items():
        found = loaded(nodes, time=time, hidden=hidden)
        torch.testing.assert_close(found, rows, rtol=1e-4, atol=1e-4)
        alone = [
            loaded(n[None], time=t[None], hidden=hidden) for n, t in zip(nodes, time, strict=True)
        ]
        assert torch.equal(torch.cat(alone), found)


@pytest.mark.parametrize("kind", ["rgcn", "graphsage"])
@pytest.mark.parametrize("job", ["node_classification", "node_regression"])
def test_seeds_without_times_get_it_too(job, kind, monkeypatch):
    pipeline, nodes = shaken(job, model={"kind": kind})
    expected = Inference(pipeline)(nodes)
    monkeypatch.delattr(Inference, "_layer")
    loaded = LoadedInference(pipeline, remember=True)
    found = torch.cat([loaded(node[None]) for node in nodes])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("job", ["node_classification", FORECAST])
def test_seeds_that_reach_many_edges_take_the_general_path(job, monkeypatch):
    monkeypatch.setattr("heddle.predict.few_seeds.MOST_EDGES", 2)
    pipeline, nodes = shaken(job)
    found = LoadedInference(pipeline, remember=True)(nodes)
    torch.testing.assert_close(found, Inference(pipeline)(nodes), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "model", [{"aggr": "max"}, {"num_blocks": 2}, {"kind": "graphsage", "aggr": "gcn"}]
)
def test_other_models_take_the_general_path(model):
    assert FewSeeds.of(trainer_for(FORECAST, model=model).pipeline) is None
