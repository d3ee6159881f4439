"""Where the graph, the features and the computation live."""

from dataclasses import dataclass, replace

import torch

from heddle.data.dataset import Features
from heddle.data.disk import DiskTable
from heddle.data.graph import Graph
from heddle.data.transfer import map_tensors

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Placement:
    """Learned tables and their optimiser state go with the features."""

    graph: torch.device = HOST
    features: torch.device = HOST
    compute: torch.device = HOST
    storage: str | None = None  # Features on the host may be `pinned`, or left on `disk`.

    @property
    def gpu(self) -> torch.device | None:
        return next((d for d in (self.compute, self.features, self.graph) if d != HOST), None)

    def __str__(self) -> str:
        where = {None: f"on {self.features}", "pinned": "in pinned memory", "disk": "on disk"}
        text = f"graph on {self.graph}, features {where[self.storage]}, compute on {self.compute}"
        if self.graph != self.features:
            text += f"; each batch's ids go once from {self.graph} to {self.features}"
        return text

    def place_graph(self, graph: Graph) -> Graph:
        return map_tensors(graph, lambda tensor: tensor.to(self.graph))

    def place_features(self, features: Features) -> Features:
        if self.storage == "disk" and features.dense is not None:
            return replace(features, disk=DiskTable(features.dense))
        if self.storage == "pinned":
            return map_tensors(features, lambda tensor: tensor.pin_memory())
        return map_tensors(features, lambda tensor: tensor.to(self.features))
