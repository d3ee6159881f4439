"""From the ids and dates of a user's question to nodes and times."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Dataset
from heddle.dataset.prediction_inputs import (
    UnknownIds,
    latest_moment,
    read_ids,
    read_moment,
    refuse_times,
    show_times,
)
from heddle.runtime.errors import HeddleError


def find_nodes(dataset: Dataset, node_type: str, ids: Any) -> Tensor:
    """The global ids of these nodes in the order given, or of all in the order of their table."""
    if isinstance(ids, list):  # The usual question takes fewer steps.
        found = dataset.find(node_type, read_ids(ids, node_type, dataset.readings))
        if not np.count_nonzero(found < 0):
            return torch.from_numpy(found + dataset.graph.start_of(node_type))
    return find_in_types(dataset, [node_type], ids)[node_type]


def find_in_types(
    dataset: Dataset, types: Sequence[str], ids: Any, key: str = "ids"
) -> dict[str, Tensor]:
    """As `find_nodes`. An id stands for its node in each of the types that has one.

    `key` is that of the question which gave the ids.
    """
    if ids is None:
        return {name: dataset.listed(name) for name in types}
    wanted = [read_ids(ids, name, dataset.readings, key) for name in types]
    found = np.array(list(map(dataset.find, types, wanted)))
    if (unknown := (found < 0).all(axis=0)).any():
        first = wanted[0][int(unknown.argmax())].as_py()
        problem = (
            f"{key}: the graph has no {' or '.join(types)} {first!r} "
            f"({unknown.sum():,} such ids). Remove it, or give a newer graph that has it."
        )
        lacking = [texts.filter(unknown).to_pylist() for texts in wanted]
        by_type = dict(zip(types, lacking, strict=True))
        raise UnknownIds.of(problem, key, by_type, wanted[0].filter(~unknown))
    return {
        name: torch.from_numpy(local[local >= 0] + dataset.graph.start_of(name))
        for name, local in zip(types, found, strict=True)
    }


def existing(dataset: Dataset, node_type: str, nodes: Tensor, moment: Tensor | None) -> Tensor:
    """Those of the nodes whose own time, if they have one, is no later than `moment`."""
    born = dataset.time_of(node_type, nodes)
    return nodes if born is None or moment is None else nodes[born <= moment]


def require_existing(dataset: Dataset, node_type: str, nodes: Tensor, time: Tensor) -> None:
    """Refuse to score a node at a time before its own, when none of its cells was known."""
    born = dataset.time_of(node_type, nodes)
    if born is not None and (early := born > time).any():
        first = early.nonzero()[0]
        both = torch.cat([time[first], born[first]]).numpy()
        asked, exists = show_times(both, dataset.readings).to_pylist()
        raise HeddleError(
            f"The {node_type} {dataset.ids_at(nodes[first])[0].as_py()!r} does not exist yet at "
            f"{asked}: its time is {exists} ({int(early.sum()):,} such ids). Remove it, or ask at "
            "a later time."
        )


def moment_of(dataset: Dataset, at: Any) -> Tensor:
    """A float64 scalar: the time that `at` names, by default the data's last."""
    if dataset.last_time is None:
        raise HeddleError(
            "at: this graph has no times. Give its edges a `time`, or leave this out."
        )
    try:
        if at is None:
            moment = latest_moment(dataset.last_time, dataset.readings)
        else:
            moment = read_moment(at, dataset.readings)
    except HeddleError as error:
        raise HeddleError(f"at: {error}") from error
    return torch.from_numpy(refuse_times(np.array(moment, np.float64), dataset.readings))
