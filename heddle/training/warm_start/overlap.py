"""Which held-out rows of the new data the old run trained on."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import TRAIN
from heddle.data.ids import IdIndex
from heddle.engine.checkpoint import Description
from heddle.tasks.base import Task, TaskState
from heddle.tasks.edges import edge_hashes
from heddle.training.warm_start.names import Match
from heddle.training.warm_start.old_run import OldRun

ADVICE = "Keep the old split, or hold out only rows that are newer than that run's data."


def overlap_warnings(old_run: OldRun, task: Task) -> list[str]:
    old, warnings = old_run.description.task, []
    if not old.target or not task.splits:  # An unsupervised run has seen no label.
        return []
    if old.labels is None and not {"node_type", "trained_until"} & old.target.keys():
        return [
            f"init_from={old_run.name} does not record which edges it trained on. If the test "
            f"edges are among them, the test scores are too good. {ADVICE}"
        ]
    for split in task.splits:
        rows = task.examples.rows[split]
        if seen := _count_seen(old_run.description, task, rows):
            warnings.append(
                f"{seen:,} of the {len(rows):,} {split} rows were training rows of "
                f"init_from={old_run.name}, so the {split} scores may be too good. {ADVICE}"
            )
    return warnings


def _count_seen(model: Description, task: Task, rows: Tensor) -> int:
    old, time = model.task, task.examples.time
    if "trained_until" in old.target:
        assert time is not None
        return int((time[rows] < old.target["trained_until"]).sum())
    if "node_type" in old.target:
        return int(_seen_nodes(old, task, rows).sum())
    return _count_seen_edges(model, task, rows)


def _seen_nodes(old: TaskState, task: Task, rows: Tensor) -> np.ndarray:
    examples, trained = task.examples, (old.split == TRAIN).numpy()
    if examples.node_type != old.target["node_type"]:
        return np.zeros(len(rows), bool)
    known = IdIndex(old.ids.filter(trained).unique())
    before = known.find(old.ids.filter(trained))
    now = known.find(task.dataset.all_ids.take(examples.nodes[0, rows].numpy()))
    if old.time is None or examples.time is None:
        return now >= 0
    old_time, time = old.time.numpy(), examples.time[rows].numpy()
    seen = np.isin(now + 1j * time, before + 1j * old_time[trained])
    last = old_time[trained].max()
    if (old_time[~trained] > last).all():
        # Split by time, it learned all up to the end of its last window, whatever the new dates.
        seen |= (now >= 0) & (time < last + (examples.horizon or 0))
    return seen


def _count_seen_edges(model: Description, task: Task, rows: Tensor) -> int:
    """By the hashes that a task keeps of its training edges. They hold the relations' numbers, so
    the rows are first numbered as in the old run."""
    examples, graph, relations = task.examples, task.dataset.graph, model.schema.relations
    edges = examples.edges.clone()
    edges[1] = Match.of(relations, graph.relations).positions[edges[1]]
    graph, examples = replace(graph, relations=relations), replace(examples, subjects=edges)
    hashes = edge_hashes(graph, examples, rows[edges[1, rows] >= 0], timed=True)
    assert model.task.labels is not None
    return int(torch.isin(hashes.unique(), model.task.labels).sum())
