"""From a sampled subgraph to PyG's batch. Each attribute is gathered where it lies."""

import copy
import math
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import index_select

from heddle.data.transfer import send
from heddle.loader.sampler import stores_of
from heddle.ops.cpu import reduce_into

LARGE = 1 << 22  # Bytes.


class _Ids:
    """Ids from the host, which go to a device at most once."""

    def __init__(self, ids: Tensor) -> None:
        self.host, self._copies = ids, {ids.device: ids}

    def on(self, device: torch.device | None) -> Tensor:
        if device is not None and device not in self._copies:
            self._copies[device] = send(self.host, device)
        return self.host if device is None else self._copies[device]


def placed(value: Any, device: torch.device | None) -> Any:
    if device is None or not hasattr(value, "to"):
        return value
    return send(value, device) if type(value) is Tensor else value.to(device)


def by_type(field: Any) -> dict[Any, Any]:
    """A field of a sampler's output. The types of a `Data` are called None."""
    return field if isinstance(field, dict) else {} if field is None else {None: field}


class Gatherer:
    """Makes batches on `device`. Without one, each attribute's rows stay where it lies.

    Args:
        order: The sampler's `edge_permutation`.
    """

    def __init__(self, order: Any, device: torch.device | None) -> None:
        self._order, self._device = by_type(order), device
        self._spare: dict[tuple[Any, str], deque[np.ndarray]] = {}  # For each large attribute.

    def __call__(self, data: Data | HeteroData, out: Any) -> Any:
        """The nodes and edges of `out`, which is a sampler's output."""
        batch, device = copy.copy(data), self._device
        (node_stores, edge_stores), (nodes_into, edges_into) = stores_of(data), stores_of(batch)
        for name, node in by_type(out.node).items():
            store, ids = node_stores.get(name, {}), _Ids(node)
            into = nodes_into[name] if name in nodes_into else batch[name]
            for key in store:
                if key == "num_nodes":
                    into.num_nodes = node.shape[0]
                elif store.is_node_attr(key):
                    into[key] = self._rows(data, store, name, key, ids)
            if "n_id" not in store:
                into.n_id = ids.on(device)
            into.batch = placed(by_type(out.batch).get(name), device)
            into.num_sampled_nodes = by_type(out.num_sampled_nodes).get(name)
        for name, row in by_type(out.row).items():
            store, into, edge = edge_stores[name], edges_into[name], by_type(out.edge).get(name)
            if edge is not None and self._order.get(name) is not None:
                edge = self._order[name][edge]
            # `bidirectional` adds edges that the graph may lack, and then gives no ids.
            edge_ids = None if edge is None else _Ids(edge)
            for key, value in store.items():
                if key == "edge_index":
                    ends = torch.stack([row, by_type(out.col)[name]])
                    into.edge_index = send(ends.to(value.dtype), device or value.device)
                elif store.is_edge_attr(key):
                    into[key] = edge_ids and self._rows(data, store, name, key, edge_ids)
            if "e_id" not in store:
                into.e_id = edge_ids and edge_ids.on(device)
            into.num_sampled_edges = by_type(out.num_sampled_edges).get(name)
        return batch

    def _rows(self, data: Any, store: Any, name: Any, key: str, ids: _Ids) -> Any:
        value = store[key]
        dim, in_worker = data.__cat_dim__(key, value, store), get_worker_info() is not None
        is_plain = type(value) is Tensor and value.layout == torch.strided and value.is_cpu
        if not is_plain or value.requires_grad or in_worker:
            # PyG knows arrays and frames, and in a worker it writes into shared memory.
            index = ids.on(value.device if isinstance(value, Tensor) else None)
            return placed(index_select(value, index, dim), self._device)
        shape = list(value.shape)
        shape[dim] = count = ids.host.shape[0]
        out = self._room(shape, value.dtype, (name, key))
        is_table = dim == 0 and value.dim() == 2 and value.dtype == torch.float32
        if is_table and value.is_contiguous() and out.nbytes > LARGE:
            # Bags of one row. That kernel asks for rows ahead of their use.
            reduce_into(out, value, torch.arange(count + 1), ids.host, None, "sum")
        else:
            torch.index_select(value, dim, ids.host, out=out)
        return placed(out, self._device)

    def _room(self, shape: list[int], dtype: torch.dtype, attribute: tuple[Any, str]) -> Tensor:
        """Fresh pages cost more than the rows that are written to them, so the memory of a large
        attribute is used again once the last tensor on it is gone."""
        leaves = self._device is not None and self._device.type != "cpu"
        size = math.prod(shape) * dtype.itemsize
        if leaves or size <= LARGE:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=leaves)
        spare = self._spare.setdefault(attribute, deque(maxlen=2))
        memory = spare.pop() if spare else np.empty(0, np.uint8)
        if len(memory) < size + 64:
            memory = np.empty(size + size // 8, np.uint8)
        used = memory[-memory.ctypes.data % 64 :][:size]  # It starts on a cache line.
        weakref.finalize(used, spare.append, memory)
        return torch.from_numpy(used).view(dtype).view(shape)


def with_constants_on(data: Data | HeteroData, device: torch.device) -> Any:
    """`data`, with the attributes that belong to no node or edge on `device`."""
    data = copy.copy(data)
    for store in data.stores:
        has_rows = hasattr(type(store), "is_node_attr")
        for key, value in store.items():
            if not (has_rows and (store.is_node_attr(key) or store.is_edge_attr(key))):
                store[key] = placed(value, device)
    return data
