"""Small graphs, and models on them, for tests."""

import numpy as np
import torch

from heddle.data.dataset import Labels, NodeTarget, RawGraph, RawNodes
from heddle.data.edge_inputs import EdgeLayout
from heddle.data.graph import Edges, Relation
from heddle.dataset.assemble import assemble
from heddle.engine.pipeline import Pipeline
from heddle.models.base import ModelShape
from heddle.models.registry import build_model, with_model_inputs
from heddle.runtime.options import from_dict
from heddle.settings import Settings

COUNTS = {"user": 9, "item": 14, "tag": 5, "shop": 3}
RELATIONS = [
    Relation("user", "buys", "item"),
    Relation("user", "views", "item"),
    Relation("item", "like", "item"),
    Relation("tag", "marks", "item"),
    Relation("shop", "sells", "item"),
    Relation("user", "empty", "tag"),
]


def random_raw(seed=0, dtype=torch.float32):
    """Types of different widths or none, an empty relation, repeated edges, an isolated item,
    and a type (shop) that is never a destination."""
    random, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    edges = {}
    for r in RELATIONS:
        size = 0 if r.name == "empty" else int(random.integers(5, 60))
        edges[r] = Edges(*(random.integers(COUNTS[t] - 1, size=size) for t in (r.src, r.dst)))

    def dense(name, width):
        return torch.randn(COUNTS[name], width, generator=generator, dtype=dtype)

    nodes = {
        "user": RawNodes(9, dense=dense("user", 3), embedding_min_degree=4),
        "item": RawNodes(14, dense=dense("item", 6)),
        "tag": RawNodes(5, embedding_min_degree=0),
        "shop": RawNodes(3, dense=dense("shop", 6)),
    }
    labels = Labels("multiclass", ("a", "b", "c"), torch.arange(14) % 3)
    target = NodeTarget("item", labels, torch.tensor([1] * 8 + [2] * 3 + [3] * 3, dtype=torch.int8))
    return RawGraph(nodes, edges, target, mirrored=frozenset([RELATIONS[4]]))


def random_dataset(seed=0, dtype=torch.float32):
    return assemble(random_raw(seed, dtype))


def settings_of(**groups):
    return from_dict(Settings, {"tracking": {"wandb": False}} | groups)


def pipeline_of(dataset, backend="auto", fanouts=-1, trainer=None, **model):
    """A model with weights of order one, so that no term is too small to matter."""
    model = {"hidden_channels": 4, "dropout": 0.0} | model
    settings = settings_of(model=model, sampler={"fanouts": fanouts}, trainer=trainer or {})
    dataset = with_model_inputs(dataset, settings.model)
    shape = ModelShape.of(dataset, 4, EdgeLayout.of(dataset, None))
    built = build_model(settings.model, shape, backend)
    for parameter in built.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return Pipeline.of(settings, dataset, shape, built)


def sampled_edges(sampler, block, nodes, starts=None):
    """A block's (source, segment, destination) triples. Each type's sources begin at `starts`."""
    dst_of_bag = torch.empty(len(block.dst_bags), dtype=torch.long)
    dst_of_bag[block.dst_bags.long()] = nodes.long().repeat_interleave(block.dst_ptr.diff())
    triples, bag, segment = [], 0, 0
    for bags, start in zip(block.bags, starts or sampler.graph.type_starts, strict=False):
        for local, own in enumerate(torch.repeat_interleave(bags.ptr.diff()).tolist()):
            sources = bags.index[bags.bag_ptr[local] : bags.bag_ptr[local + 1]] + start
            triples += [(s, segment + own, int(dst_of_bag[bag + local])) for s in sources.tolist()]
        bag, segment = bag + int(bags.ptr[-1]), segment + len(bags.ptr) - 1
    return triples
