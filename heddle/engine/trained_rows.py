"""The rows that a model's weights have learned, in its own run or in any that it started from.

Newer data is split afresh, so `init_from` and `evaluate` must keep those out of its held-out rows.
"""

import json
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import TRAIN, UNUSED, Dataset, Examples
from heddle.data.graph import Relation
from heddle.data.hashing import id_keys
from heddle.engine.checkpoint import Description, TrainedRows
from heddle.ingest.cells.months import later
from heddle.questions.splits import share_outcomes
from heddle.tasks.edges import edge_hashes


def trained_rows(model: Description) -> TrainedRows:
    """Its own, added to those of the runs before it."""
    state, found = model.task, dict(model.trained_before)
    about: dict[str, Any] = {}
    own: dict[str, np.ndarray] = {}
    if "trained_until" in state.target:
        about, own = {"until": "links"}, {"time": np.array([state.target["trained_until"]])}
    elif "node_type" in state.target:
        trained = (state.split == TRAIN).numpy()
        about = {"nodes": state.target["node_type"], "timed": state.time is not None}
        own = {"keys": id_keys(state.ids.filter(trained)).view(np.int64)}
        if state.time is not None:
            time = state.time.numpy()
            own["time"], last = time[trained], time[trained].max()
            if (time[~trained] > last).all():  # Split by time, it has learned that whole period.
                _add(found, {"until": "labels"}, {"time": np.array([last])})
    elif state.target and state.labels is not None:
        # The hashes hold the relations' numbers, which another run may assign otherwise.
        about = {
            "edges": list(map(astuple, model.schema.relations)),
            "timed": state.target["timed"],
        }
        own = {"keys": state.labels.numpy()}
    if own:
        _add(found, about, own)
    return found


def _add(found: TrainedRows, about: dict, columns: dict[str, np.ndarray]) -> None:
    if before := found.get(name := json.dumps(about)):
        columns = {key: np.r_[before[key].numpy(), cells] for key, cells in columns.items()}
        order = np.lexsort(list(columns.values()))
        differs = np.any([c[order[1:]] != c[order[:-1]] for c in columns.values()], axis=0)
        columns = {key: cells[order[np.r_[True, differs]]] for key, cells in columns.items()}
    found[name] = {key: torch.from_numpy(cells.copy()) for key, cells in columns.items()}


def without_trained_rows(dataset: Dataset, model: Description) -> Dataset:
    """With no held-out example whose outcome the model has learned."""
    if (examples := dataset.examples) is None or not model.task.target:
        return dataset
    held = (examples.split > TRAIN).nonzero().squeeze(1)
    seen = np.zeros(len(held), bool)
    for about, columns in trained_rows(model).items():
        seen |= _seen(dataset, examples, held, json.loads(about), columns)
    if not seen.any():
        return dataset
    # A link that is not held out must still count as true when others are ranked.
    is_link = examples.labels is None and examples.horizon is None
    split = examples.split.index_fill(0, held[seen], TRAIN if is_link else UNUSED)
    what = "edges" if examples.relations else "rows"
    note = f"Left out {seen.sum():,} held-out {what} that the model trained on."
    return replace(dataset, examples=replace(examples, split=split), notes=(*dataset.notes, note))


def _seen(
    dataset: Dataset, examples: Examples, held: Tensor, about: dict, trained: dict[str, Tensor]
) -> np.ndarray:
    time = None if examples.time is None else examples.time[held].numpy()
    horizon = None if "loose_split" in dataset.readings else examples.horizon
    if "until" in about and time is not None:
        end = float(trained["time"].max())
        return time < (later(end, horizon or 0) if about["until"] == "labels" else end)
    if examples.node_type and about.get("nodes") == examples.node_type:
        keys = id_keys(dataset.all_ids.take(examples.nodes[0, held].numpy())).view(np.int64)
        if time is None or not about["timed"]:
            return np.isin(keys, trained["keys"].numpy())
        return share_outcomes(keys, time, trained["keys"].numpy(), trained["time"].numpy(), horizon)
    if examples.relations and "edges" in about and dataset.graph.node_key is not None:
        relations, graph = tuple(Relation(*parts) for parts in about["edges"]), dataset.graph
        numbers = {relation: number for number, relation in enumerate(relations)}
        edges = examples.edges.clone()
        edges[1] = torch.tensor([numbers.get(r, -1) for r in graph.relations])[edges[1]]
        graph, examples = replace(graph, relations=relations), replace(examples, subjects=edges)
        hashes = edge_hashes(graph, examples, held, about["timed"])
        return (torch.isin(hashes, trained["keys"]) & (edges[1, held] >= 0)).numpy()
    return np.zeros(len(held), bool)
