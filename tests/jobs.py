"""One small job for each task and model, to run under each placement and number of ranks."""

from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import torch

from heddle.data.dataset import (
    Columns,
    EdgeTarget,
    Features,
    Labels,
    NodeTarget,
    RawEdgeTable,
    RawGraph,
    RawNodes,
    SplitRule,
    TokenBags,
)
from heddle.data.graph import Edges, Relation
from heddle.dataset.assemble import assemble
from heddle.runtime.ranks import ALONE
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
TIMED = {"history": True, "ages": True, "residual": True, "norm": True}
RECENT = {"strategy": "recent", "fanout_scope": "relation"}
TASKS |= {
    "node_classification-forecast": {
        "timed": True,
        "rich": True,
        "model": TIMED,
        "sampler": RECENT,
    },
    "link_forecast": {"timed": True, "rich": True, "model": TIMED, "task": {"num_negatives": 5}},
}
MODELS |= {
    "node_classification-edge-features": {"rich": True},
    "node_regression-forecast-sage": {
        "timed": True,
        "rich": True,
        "model": TIMED | {"kind": "graphsage"},
    },
    "edge_classification-own-features": {"rich": True, "model": {"kind": "graphsage"}},
    "link_forecast-whole": {
        "timed": True,
        "rich": True,
        "model": TIMED | {"pair_features": False},
        "task": {"num_negatives": 5},
    },
    "link_prediction-history": {
        "timed": True,
        "rich": True,
        "model": TIMED,
        "task": {"num_negatives": 9},
    },
}
RICH = {"timed": True, "rich": True}
MODELS |= {
    "node_classification-rgat": {"model": {"kind": "rgat", "heads": 2}},
    "link_prediction-hgt": {"model": {"kind": "hgt", "heads": 3}},
    "edge_regression-rgat": RICH | {"model": TIMED | {"kind": "rgat"}},
    "node_regression-forecast-hgt": RICH | {"model": TIMED | {"kind": "hgt", "heads": 2}},
}
PATHS = {"kind": "paths", "num_layers": 3, "frontier": 12, "residual": True, "norm": True}
PATH_JOBS = {
    "link_prediction-paths": {"timed": True, "model": PATHS, "task": {"num_negatives": 9}},
    "edge_classification-paths": {"rich": True, "model": PATHS},
    "link_forecast-paths": RICH | {"model": PATHS, "task": {"num_negatives": 5}},
}
JOBS = TASKS | MODELS | PATH_JOBS


@cache
def dataset_for(task, timed=False, rich=False):
    """Users have fixed features; items those, tokens and embeddings; tags only embeddings. One
    user alone follows a tag, so most batches lack that relation. A `rich` graph also has edge
    features, dates, and with times a table of labels."""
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
        target = EdgeTarget((BUYS,), labels=on_edges if task.startswith("edge") else None)
    if not rich:
        return assemble(RawGraph(nodes, relations, target))

    def columns(rows, names, dtype):
        values = 20 * torch.rand(rows, len(names), generator=generator, dtype=dtype)
        return Columns(tuple(names), values.masked_fill(values < 2, torch.nan))

    for name in ("user", "item"):
        count = nodes[name].count
        history_columns, dates = (
            columns(count, "x", torch.float32),
            columns(count, "d", torch.float64),
        )
        nodes[name] = replace(nodes[name], history_columns=history_columns, dates=dates, time=None)
    relations[BUYS] = replace(relations[BUYS], row=np.arange(160))
    notes = TokenBags(torch.arange(161), torch.arange(160).int() % 4, torch.ones(160), 4)
    own = Features(torch.randn(160, 3, generator=generator), notes)
    extras = columns(160, "ab", torch.float32), columns(160, "e", torch.float64)
    table = RawEdgeTable((BUYS,), 160, own.dense, own.tokens, *extras, own)
    if task == "link_forecast":
        target = EdgeTarget((BUYS,), SplitRule("time", False, 12, 15), horizon=3, repeats=True)
    elif timed and task.startswith("node"):
        who, when = FIRST_ID + torch.arange(41) % 30, torch.arange(41).double() // 3 + 5
        target = NodeTarget("user", labels(41), split[FIRST_ID:], who, when, horizon=3)
    return assemble(RawGraph(nodes, relations, target, edge_tables={"buys": table}))


# With Adam's own epsilon, a gradient's scale would not matter, and its rounding errors would.
gentle_adam = mock.patch("heddle.training.dense_adam.EPS", 0.01)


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
    dataset = dataset_for(task, options.get("timed"), options.get("rich"))
    return build_trainer(settings_of(**merged), dataset, ranks)


@gentle_adam
def weights_after(trainer, steps=3):
    for step in trainer.loader.batches(range(steps)):
        trainer.train_step(step)
    return {name: value.cpu() for name, value in trainer.module.state_dict().items()}
