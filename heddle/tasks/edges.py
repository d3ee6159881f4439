"""What the tasks on pairs share: their stored target, embedding both ends, and the audit."""

import logging
import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import SPLITS, TEST, TRAIN, Dataset, Examples, Features
from heddle.data.graph import Relation
from heddle.data.hashing import mix
from heddle.ingest.readers.pyg_pairs import asking_for_edge_attr, own_edge_attr
from heddle.ingest.tables.prediction_inputs import read_pairs
from heddle.tasks.base import Embed, Question, Task, TaskState, ids_column
from heddle.tasks.lookup import moment_of

log = logging.getLogger(__name__)


def just_before(time: Tensor) -> Tensor:
    """The latest time that a link at `time` may see: nothing from that moment on."""
    return torch.nextafter(time, time.new_tensor(-math.inf))


def pair_target(task: Task) -> dict[str, Any]:
    """The `TaskState.target` of a task on pairs."""
    if task.stored:
        return task.stored.target
    examples = task.examples
    return {
        "relations": list(map(astuple, examples.relations)),
        "columns": examples.columns,
        "timed": examples.time is not None,
    }


def target_relations(task: Task) -> tuple[Relation, ...]:
    return tuple(Relation(*parts) for parts in pair_target(task)["relations"])


def pair_state(task: Task) -> TaskState:
    """Its `labels` are a hash of each training edge, for `without_trained`."""
    trained = _edge_hashes(task, task.examples, task.examples.split == TRAIN)
    keys = None if trained is None else torch.from_numpy(np.unique(trained))
    return TaskState(task.name, task.head.describe(), pair_target(task), labels=keys)


def without_trained(task: Task, examples: Examples) -> Examples:
    """Newer data is split afresh, and that must not test a trained model on what it learned."""
    if task.stored is None or task.stored.labels is None:
        return examples
    held = (examples.split > TRAIN).nonzero().squeeze(1)
    trained = np.isin(_edge_hashes(task, examples, held), task.stored.labels.numpy())
    seen = held[torch.from_numpy(trained)]
    if len(seen):
        log.warning("Left out %s held-out edges that the model trained on.", f"{len(seen):,}")
    return replace(examples, split=examples.split.index_fill(0, seen, TRAIN))


def _edge_hashes(task: Task, examples: Examples, rows: Tensor) -> Any:
    """Of the ends' ids, the time, and the relation unless that may be the label. None where the
    nodes have no keys."""
    graph, edges = task.dataset.graph, examples.edges[:, rows]
    if graph.node_key is None:
        return None
    src, dst = graph.node_key[edges[::2]].numpy().view(np.uint64)
    keys = mix(src + np.where((graph.reverses[edges[1]] == edges[1]).numpy(), dst, mix(dst)))
    if examples.labels is None:
        keys = mix(keys + edges[1].numpy().astype(np.uint64))
    if examples.time is not None and pair_target(task)["timed"]:
        keys += mix((examples.time[rows] + 0.0).numpy().view(np.uint64))
    return keys.view(np.int64)


@dataclass(frozen=True)
class AskedPairs:
    edges: Tensor  # [3, pairs]
    time: Tensor | None  # Of the pairs themselves.
    own: Features | None  # A row for each pair.


def asked_pairs(task: Task, question: Question, by_relation: bool) -> AskedPairs:
    question.allow_only(("pairs", "at"), "this goes without pairs.")
    dataset, relations = task.dataset, target_relations(task)
    columns, readings = pair_target(task)["columns"], asking_for_edge_attr(dataset)
    pairs = read_pairs(question.pairs, relations, columns, by_relation, dataset.find, readings)
    edges = dataset.graph.number_edges(relations, pairs.relation, pairs.src, pairs.dst)
    if pairs.time is not None:
        question.allow_only(
            ("pairs",), "these pairs have times of their own. Give one or the other."
        )
    return AskedPairs(edges, pairs.time, own_edge_attr(dataset, pairs.own))


def hidden_from_themselves(
    task: Task, pairs: AskedPairs, at: Any, embed: Embed
) -> tuple[Embed, Tensor | None]:
    """A pair must not see itself. With a time it sees only what came before, and without one it
    is removed from the graph under all of the task's relations, as in training.

    Returns what to embed the pairs with, and up to when each may see.
    """
    dataset, edges, target = task.dataset, pairs.edges, pair_target(task)
    time = None if pairs.time is None else just_before(pairs.time)
    if at is not None:
        time = moment_of(dataset, at).expand(edges.shape[1])
    if pairs.time is not None and target["timed"]:
        return embed, time
    numbers = torch.tensor([dataset.graph.relations.index(r) for r in target_relations(task)])
    return embed.without(under_all(edges, numbers)), time


def under_all(edges: Tensor, relations: Tensor) -> Tensor:
    """The pairs of `[3, edges]` under each of the relations."""
    return torch.stack(torch.broadcast_tensors(edges[0], relations[:, None], edges[2])).flatten(1)


def frozen_times(task: Task) -> Tensor | None:
    """For a timed model, when each node is seen in evaluation: a source just before its first
    held-out edge, as in training, and any other node at the end of the frozen history."""
    examples, graph = task.examples, task.dataset.graph
    if not task.job.timed_model or examples.time is None or graph.time is None:
        return None
    held, times = examples.split > TRAIN, graph.time.max().repeat(graph.num_nodes)
    return times.scatter_reduce_(
        0, examples.nodes[0, held], just_before(examples.time[held]), "amin"
    )


def edge_columns(
    dataset: Dataset, edges: Tensor, with_relation: bool = True
) -> dict[str, pa.Array]:
    columns = {"src": ids_column(dataset, edges[0])}
    if with_relation:
        names = pa.array([r.name for r in dataset.graph.relations], pa.string())
        columns["relation"] = names.take(edges[1].numpy())
    return columns | {"dst": ids_column(dataset, edges[2])}


def audit(dataset: Dataset, examples: Examples, protocol: str) -> Iterator[str]:
    """How much of the test split training has already met, and how much it cannot know."""
    graph, sizes = dataset.graph, examples.split.bincount(minlength=len(SPLITS)).tolist()
    yield "Split: " + ", ".join(f"{sizes[i]:,} {SPLITS[i]}" for i in (1, 2, 3, 0)) + " edges"
    yield f"Protocol: {protocol}"
    src, _, dst = examples.edges[:, examples.split == TEST]
    if len(src) == 0:
        return
    # Under any relation of the graph, and not only those to predict.
    known_src, relation, known_dst = graph.edge_list()
    own = torch.tensor([not r.reverse for r in graph.relations])[relation]
    pairs = (known_src * graph.num_nodes + known_dst)[own].numpy()
    repeated, mirrored = (
        np.isin((a * graph.num_nodes + b).numpy(), pairs).sum() for a, b in ((src, dst), (dst, src))
    )
    seen = torch.zeros(graph.num_nodes, dtype=torch.bool)
    seen[examples.edges[::2, examples.split == TRAIN].flatten()] = True
    ends = torch.cat([src, dst]).unique()
    yield (
        f"Audit: of {len(src):,} test edges, {repeated:,} join a pair that training joins too, and "
        f"{mirrored:,} mirror one; {int((~seen[src] | ~seen[dst]).sum()):,} name one of "
        f"{int((~seen[ends]).sum()):,} nodes that no training edge names"
    )
