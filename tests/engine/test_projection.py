"""Multiplying before summing changes no result of inference."""

import pytest
import torch

from heddle.engine import projection
from heddle.engine.layerwise import Inference
from tests.graphs import pipeline_of, random_dataset
from tests.helpers import assert_close


@pytest.fixture
def made(monkeypatch):
    """The size of each product. So small a graph then gets some."""
    sizes, linear = [], projection.linear

    def counted(*args):
        sizes.append((out := linear(*args)).nbytes)
        return out

    monkeypatch.setattr(projection, "linear", counted)
    monkeypatch.setattr(projection, "LEAST_EDGES", 25)
    monkeypatch.setattr(projection, "MOST_SHARE", 10)
    return sizes


def without_products(pipeline, nodes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(projection, "LEAST_EDGES", 10**9)
        return Inference(pipeline)(nodes)


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize(
    ("model", "is_linear"),
    [
        ({}, True),
        ({"aggr": "sum", "num_bases": 2}, True),
        ({"num_layers": 3, "residual": True, "norm": True, "input_dropout": 0.5}, True),
        ({"kind": "graphsage"}, True),
        ({"aggr": "max"}, False),
        ({"kind": "graphsage", "aggr": "max"}, False),
    ],
)
def test_results_stay_the_same(model, is_linear, backend, made, monkeypatch):
    pipeline = pipeline_of(random_dataset(), backend, **model)
    for nodes in (torch.arange(31), torch.arange(2, 13)):
        expected = without_products(pipeline, nodes, monkeypatch)
        assert_close(Inference(pipeline, chunk_edges=30)(nodes), expected)
    assert bool(made) == is_linear


def test_products_are_made_once_and_keep_to_the_budget(made):
    counts, nodes = [], torch.arange(31)
    for chunk_edges, budget in ((10**6, 2**30), (20, 2**30), (20, 600)):
        trainer = {"inference_memory_gb": budget / 2**30}
        Inference(pipeline_of(random_dataset(), trainer=trainer, num_layers=1), chunk_edges)(nodes)
        assert sum(made) <= budget / 2
        counts.append(len(made))
        made.clear()
    assert counts[0] == counts[1] > counts[2] > 0
