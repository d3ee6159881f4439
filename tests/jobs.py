"""One small job for each task and model, to run under each placement and number of ranks."""

from functools import cache
from unittest import mock

import numpy as np
import torch

from heddle.data.assemble import assemble
from heddle.data.dataset import EdgeChoice, Labels, NodeTarget, RawGraph, RawNodes, TokenBags
from heddle.data.graph import Edges, Relation
from heddle.ranks import ALONE
from heddle.training.setup import build_trainer
from tests.graphs import settings_of

# So many nodes of each type are isolated and come first. An integer this large is then an id, and
# never a position within a batch.
FIRST_ID = 5000
USERS, ITEMS, TAGS = 41, 30, 6
BUYS = Relation("user", "buys", "item")

TASKS = {
    "node_classification": {},
    "node_regression": {"timed": True},
    "link_prediction": {"task": {"negatives": "uniform", "decoder": "complex"}},
    "link_prediction-timed": {"timed": True, "task": {"num_negatives": 9, "loss": "bpr"}},
    "edge_classification": {"sampler": {"strategy": "weighted"}},
    "edge_regression": {"timed": True, "sampler": {"strategy": "recent"}},
    "unsupervised": {"task": {"negatives": "uniform"}},
}
MODELS = {
    "node_classification-bases": {"model": {"num_bases": 2, "aggr": "max"}},
    "node_classification-blocks": {"model": {"num_blocks": 2, "input_dropout": 0.2}},
    "node_classification-one-hot": {"model": {"input": "one_hot"}},
    "node_classification-one-hot-bases": {"model": {"input": "one_hot", "num_bases": 2}},
    "node_classification-mlp": {"model": {"kind": "mlp"}},
} | {
    f"node_classification-{aggr}": {"model": {"kind": "graphsage", "aggr": aggr}}
    for aggr in ("mean", "max", "gcn", "lstm")
}
JOBS = TASKS | MODELS


@cache
def dataset_for(task, timed=False):
    """Users have fixed features; items those, tokens and embeddings; tags only embeddings. One
    user alone follows a tag, so most batches lack that relation."""
    random, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    kind = "regression" if "regression" in task else "multiclass"

    def labels(count):
        if kind == "regression":
            return Labels(kind, (), torch.from_numpy(random.random(count)))
        return Labels(kind, ("a", "b", "c"), torch.from_numpy(random.integers(3, size=count)))

    def edges(sources, destinations, count, **values):
        ends = (FIRST_ID + random.integers(n, size=count) for n in (sources, destinations))
        time = random.integers(20, size=count).astype(float) if timed else None
        return Edges(*ends, time, random.random(count) + 0.1, **values)

    users, items, on_edges = FIRST_ID + USERS, FIRST_ID + ITEMS, labels(160)
    ptr = (torch.arange(items + 1) - FIRST_ID).clamp(min=0) * 2
    words = torch.randint(7, (2 * ITEMS,), generator=generator, dtype=torch.int32)
    time = torch.randint(5, (users,), generator=generator).double() + 9
    nodes = {
        "user": RawNodes(
            users,
            dense=torch.randn(users, 4, generator=generator),
            time=time if timed and task.startswith("node") else None,
        ),
        "item": RawNodes(
            items,
            dense=torch.randn(items, 2, generator=generator),
            tokens=TokenBags(ptr, words, torch.ones(2 * ITEMS), 7),
            embedding_min_degree=0,
        ),
        "tag": RawNodes(FIRST_ID + TAGS, embedding_min_degree=0),
    }
    relations = {
        BUYS: edges(USERS, ITEMS, 160, label=on_edges.values.numpy()),
        Relation("tag", "marks", "item"): edges(TAGS, 2, 3),
        Relation("user", "follows", "tag"): edges(1, TAGS, 2),
    }
    split = torch.tensor([0] * FIRST_ID + [1] * 33 + [2] * 4 + [3] * 4, dtype=torch.int8)
    target = NodeTarget("user", labels(users), split)
    if task.startswith(("link", "edge")):
        target = EdgeChoice((BUYS,), labels=on_edges if task.startswith("edge") else None)
    return assemble(RawGraph(nodes, relations, target))


# With Adam's own epsilon, a gradient's scale would not matter, and its rounding errors would.
gentle_adam = mock.patch("heddle.training.optim.EPS", 0.01)


@gentle_adam
def trainer_for(job, ranks=ALONE, **groups):
    task, options = job.partition("-")[0], JOBS[job]
    defaults = {
        "model": {"hidden_channels": 6},
        "sampler": {"batch_size": 16, "fanouts": 3},
        "task": {"kind": task},
        "devices": {"compute": "cpu"},
        "trainer": {},
        "ops": {},
    }
    merged = {k: own | options.get(k, {}) | groups.get(k, {}) for k, own in defaults.items()}
    return build_trainer(settings_of(**merged), dataset_for(task, options.get("timed")), ranks)


@gentle_adam
def weights_after(trainer, steps=3):
    for step in trainer.loader.batches(range(steps)):
        trainer.train_step(step)
    return {name: value.cpu() for name, value in trainer.module.state_dict().items()}
