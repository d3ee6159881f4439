"""The estimate of memory. scripts/benchmarks/memory.py compares it with real peaks."""

import logging

import numpy as np
import pytest
import torch

from heddle.data.blocks import ByLength
from heddle.data.dataset import Labels, NodeTarget, RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.data.sampler import NeighborSampler
from heddle.dataset.assemble import assemble
from heddle.engine import devices, footprint, layerwise
from heddle.engine.layerwise import Inference
from heddle.runtime.errors import HeddleError
from heddle.training.setup import build_trainer
from tests.graphs import pipeline_of, random_dataset, settings_of


def dataset_of(nodes=500, edges=5000, timed=False, hub=False, tags=0):
    random = np.random.default_rng(0)
    src, dst = (nodes * random.random((2, edges)) ** [[1], [1e9 if hub else 2]]).astype(np.int64)
    own = torch.from_numpy(random.uniform(1, 2, nodes)) if timed else None
    labels = Labels("binary", ("a", "b"), torch.arange(nodes) % 2)
    if tags:
        labels = Labels("multilabel", tuple(map(str, range(tags))), torch.eye(nodes, tags).bool())
    split = (1 + torch.arange(nodes) % 3).to(torch.int8)
    raw = RawGraph(
        {"n": RawNodes(nodes, dense=torch.ones(nodes, 8), time=own)},
        {Relation("n", "r", "n"): Edges(src, dst, random.random(edges) if timed else None)},
        NodeTarget("n", labels, split),
    )
    return assemble(raw)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize(("most_edges", "error"), [(10**9, 0.1), (2000, 0.5)])
def test_block_sizes_are_those_of_a_real_sample(timed, most_edges, error, monkeypatch):
    monkeypatch.setattr(footprint, "MOST_EDGES", most_edges)
    dataset, seeds = dataset_of(timed=timed), torch.arange(0, 500, 5)
    sampler, time = NeighborSampler(dataset.graph, [4] * 4), dataset.time_of("n", seeds)
    blocks = sampler.sample(seeds, 0, time).blocks[::-1]
    for size, block in zip(footprint.block_sizes(sampler, seeds, time), blocks, strict=True):
        real = len(block.degree), len(block.dst_bags), int(block.degree.sum())
        assert size[:3] == pytest.approx(real, rel=error)
    assert (size.rows > 5 * dataset.graph.num_nodes) == timed


def edge_bytes(**model):
    pipeline = pipeline_of(random_dataset(), hidden_channels=32, num_layers=3, **model)
    state = torch.get_rng_state()
    costs = footprint.layer_costs(pipeline.model, pipeline.dataset.graph.node_counts)
    assert torch.equal(torch.get_rng_state(), state)
    return costs[1].edge - footprint.INDEX_BYTES


def test_layers_that_keep_tensors_for_each_edge_are_found_out():
    row = 4 * 32
    assert edge_bytes(kind="rgcn") == 0
    assert edge_bytes(kind="graphsage", aggr="lstm") > 5 * row, "its input and four gates"
    assert edge_bytes(kind="pyg", layer="GraphConv") < row
    assert edge_bytes(kind="pyg", layer="GATv2Conv", heads=4) > 2 * 4 * row


def test_a_layer_too_wide_to_try_is_judged_by_its_weights(monkeypatch):
    monkeypatch.setattr(devices, "memory_limit", lambda: 10**9)
    tried = set()
    monkeypatch.setattr(footprint, "_trial", lambda layer, *_: tried.add(layer.shape) or 0)
    model = {"kind": "pyg", "layer": "GATv2Conv", "heads": 1024, "hidden_channels": 4096}
    with pytest.raises(HeddleError, match="This job needs about"):
        build_trainer(settings_of(model=model, devices={"compute": "cpu"}), dataset_of())
    assert [shape.out_channels for shape in tried] == [1], "only the narrow last layer"


LSTM = {"kind": "graphsage", "aggr": "lstm", "hidden_channels": 256}


@pytest.mark.parametrize(
    ("data", "fits", "too_large", "advice"),
    [
        ({}, {}, {"model": {"hidden_channels": 10**5, "num_layers": 3}}, "model.hidden_channels"),
        (
            {"timed": True},
            {"model": {"num_layers": 2}},
            {"model": {"num_layers": 7, "hidden_channels": 1024}},
            "sampler.fanouts",
        ),
        (
            {"hub": True, "edges": 100_000},
            {"model": LSTM},
            {"model": LSTM, "sampler": {"fanouts": -1, "batch_size": 1}},
            "sampler.fanouts",
        ),
        (
            {},
            {"task": {"kind": "unsupervised"}},
            {"task": {"kind": "unsupervised", "negatives": "uniform", "num_negatives": 10**8}},
            "fewer negatives",
        ),
        (
            {"nodes": 20_000, "edges": 20_000},
            {"task": {"kind": "unsupervised"}, "sampler": {"batch_size": 8192}},
            {
                "task": {"kind": "unsupervised", "negatives": "in_batch"},
                "sampler": {"batch_size": 8192},
            },
            "fewer negatives",
        ),
        (
            {"nodes": 9000, "tags": 4000},
            {"trainer": {"evaluate": False}},
            {},
            "Hold out fewer rows",
        ),
    ],
    ids=["width", "timed depth", "hub", "negatives", "scores", "tags"],
)
def test_a_job_that_cannot_fit_is_refused(data, fits, too_large, advice, monkeypatch, caplog):
    monkeypatch.setattr(devices, "memory_limit", lambda: 10**9)
    dataset, on_host = dataset_of(**data), {"compute": "cpu"}
    with caplog.at_level(logging.INFO):
        build_trainer(settings_of(devices=on_host, **fits), dataset)
    assert "Memory: about" in caplog.text
    with pytest.raises(HeddleError, match=f"may use 1.0 GB.*{advice}"):
        build_trainer(settings_of(devices=on_host, **too_large), dataset)


def test_wide_layers_get_smaller_chunks(monkeypatch):
    monkeypatch.setattr(layerwise, "CHUNK_BYTES", 1 << 20)
    settings = settings_of(model={"hidden_channels": 1024}, devices={"compute": "cpu"})
    pipeline, sizes = build_trainer(settings, dataset_of()).pipeline, []
    pipeline.model.layers[0].register_forward_hook(lambda *call: sizes.append(call[2].nbytes))
    Inference(pipeline)(torch.arange(500))
    assert sum(sizes) == 500 * 1024 * 4 and max(sizes) < 1 << 20


def test_bags_are_ordered_by_length_without_padding():
    """Padded to the hub's length, these would take 8 TB."""
    count = 10**6
    order = ByLength.of(torch.cat([torch.zeros(1).long(), torch.arange(count, 2 * count + 1)]))
    assert order.buckets == ((1, count), (count, 1))
    assert torch.equal(order.entries, torch.arange(2 * count).roll(count))
