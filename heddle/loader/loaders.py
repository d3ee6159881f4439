"""PyG's two neighbour loaders, with Heddle's sampler, gather and prefetching."""

import inspect
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
from torch_geometric import loader as pyg

from heddle.data.transfer import made_ahead
from heddle.loader.gather import Gatherer, placed, with_constants_on
from heddle.loader.sampler import SubgraphSampler
from heddle.ops.checks import require

AHEAD = 2  # Batches that are gathered and copied while the step runs.
_SAMPLER_OPTIONS = "replace subgraph_type disjoint temporal_strategy time_attr weight_attr"


class _OnHeddle(torch.utils.data.DataLoader):
    """What both loaders change. It comes before PyG's class, whose arguments it passes on."""

    data: Any
    input_data: Any
    transform: Any
    transform_sampler_output: Any

    def __init__(self, *args: Any, device: torch.device | str | int | None = None, **kwargs: Any):
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        # This also gives `cuda` its number, and fails at once where there is no such device.
        self.device = None if device is None else torch.empty(0, device=device).device
        self._prefetches = self.device is not None and self.device.type != "cpu"
        if self._prefetches:
            require(not given["filter_per_worker"], "filter_per_worker does not go with a device")
            given["filter_per_worker"] = False
        if given["neighbor_sampler"] is None:
            options = {name: given[name] for name in _SAMPLER_OPTIONS.split()}
            options |= {} if given["directed"] else {"subgraph_type": "induced"}
            sampler = SubgraphSampler(given["data"], given["num_neighbors"], **options)
            given["neighbor_sampler"] = sampler
        self._gather = Gatherer(given["neighbor_sampler"].edge_permutation, self.device)
        super().__init__(*call.args, **call.kwargs)

    def _seed_attributes(self, metadata: tuple[Any, ...]) -> list[tuple[Any, str, Any]]:
        """For each thing that a batch says of its seeds: its type, name and value."""
        raise NotImplementedError

    def _batch(self, data: Any, out: Any) -> Any:
        batch = self._gather(data, out)
        for name, key, value in self._seed_attributes(out.metadata):
            setattr(batch if name is None else batch[name], key, placed(value, self.device))
        return batch

    def _placed_data(self) -> Any:
        return self.data if self.device is None else with_constants_on(self.data, self.device)

    def filter_fn(self, out: Any) -> Any:
        out = _applied(self.transform_sampler_output, out)
        return _applied(self.transform, self._batch(self._placed_data(), out))

    def __iter__(self) -> Any:
        batches = super().__iter__()
        return self._prefetched(batches) if self._prefetches else batches

    def _prefetched(self, batches: Any) -> Iterator[Any]:
        """Sampling and transforms draw random numbers, so they stay on the caller's thread."""
        data = self._placed_data()
        values = [value for store in data.stores for value in store.values()]
        # A learned attribute must be read after the update of the step before.
        learns = any(getattr(value, "requires_grad", False) for value in values)

        def make(out: Any) -> tuple[Any, list[Any]]:
            batch = self._batch(data, out)
            return batch, [dict(store) for store in batch.stores]  # So its tensors can be found.

        calls = ((_applied(self.transform_sampler_output, out),) for out in batches.iterator)
        made = made_ahead(make, calls, *((0, None) if learns else (AHEAD, self.device)))
        with closing(made):
            yield from (_applied(self.transform, batch) for batch, _ in made)


def _applied(function: Any, value: Any) -> Any:
    return value if function is None else function(value)


class NeighborLoader(_OnHeddle, pyg.NeighborLoader):
    """Takes the arguments of `torch_geometric.loader.NeighborLoader`, and gives its batches.

    With `device`, batches arrive there: a thread gathers their rows and copies them ahead of the
    step, and `transform` gets them on that device.
    """

    def _seed_attributes(self, metadata: tuple[Any, ...]) -> list[tuple[Any, str, Any]]:
        values = {"input_id": metadata[0], "seed_time": metadata[1], "batch_size": len(metadata[0])}
        return [(self.input_data.input_type, key, value) for key, value in values.items()]


class LinkNeighborLoader(_OnHeddle, pyg.LinkNeighborLoader):
    """Takes the arguments of `torch_geometric.loader.LinkNeighborLoader`, and gives its batches.

    `device` is as in `NeighborLoader`.
    """

    def _seed_attributes(self, metadata: tuple[Any, ...]) -> list[tuple[Any, str, Any]]:
        edge_type = self.input_data.input_type
        if self.neg_sampling is None or self.neg_sampling.is_binary():
            keys = "input_id", "edge_label_index", "edge_label", "edge_label_time"
            return [(edge_type, key, value) for key, value in zip(keys, metadata, strict=True)]
        src, dst = (None, None) if edge_type is None else edge_type[::2]
        input_id, src_index, dst_pos_index, dst_neg_index, seed_time = metadata
        return [
            (edge_type, "input_id", input_id),
            (edge_type, "edge_label_index", None),  # The whole graph's own must not stay.
            (edge_type, "edge_label_time", None),
            (src, "src_index", src_index),
            (dst, "dst_pos_index", dst_pos_index),
            (dst, "dst_neg_index", dst_neg_index),
            (src, "seed_time", seed_time),
            (dst, "seed_time", seed_time),
        ]
