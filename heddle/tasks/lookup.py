"""From the ids and dates of a user's question to nodes and times."""

from typing import Any

import torch
from torch import Tensor

from heddle.data.dataset import Dataset
from heddle.data.tables.questions import read_ids, read_moment
from heddle.errors import HeddleError


def find_nodes(dataset: Dataset, node_type: str, ids: Any) -> Tensor:
    """The global ids of these nodes in the order given, or of all in the order of their table."""
    if ids is None:
        return dataset.listed(node_type)
    wanted = read_ids(ids, node_type, dataset.readings)
    found = dataset.find(node_type, wanted)
    if (found < 0).any():
        raise HeddleError(
            f"ids: the graph has no {node_type} {wanted[int(found.argmin())].as_py()!r} "
            f"({(found < 0).sum():,} such ids). Remove it, or give a newer graph that has it."
        )
    return torch.from_numpy(found) + dataset.graph.start_of(node_type)


def moment_of(dataset: Dataset, at: Any) -> Tensor:
    """A float64 scalar: the time that `at` names, by default the data's last."""
    if dataset.last_time is None:
        raise HeddleError(
            "at: this graph has no times. Give its edges a `time`, or leave this out."
        )
    try:
        moment = dataset.last_time if at is None else read_moment(at, dataset.readings)
    except HeddleError as error:
        raise HeddleError(f"at: {error}") from error
    return torch.tensor(moment, dtype=torch.float64)
