"""PyG's `BaseSampler` on Heddle's kernels.

A `Data` is treated as a graph with one node type and one edge type, both called None.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput
from torch_geometric.sampler.base import NumNeighbors, SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from heddle.loader.edge_types import EdgeType
from heddle.ops.checks import check_index, require
from heddle.ops.cpu.numbering import number_in_order
from heddle.ops.keys import stream_key

_NOTHING = np.empty(0, np.int64)


class SubgraphSampler(BaseSampler):
    """It takes the arguments of PyG's `NeighborSampler`, and gives the same subgraphs.

    It samples on the host, and each batch takes one number from torch's generator as its key.
    """

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Any,
        *,
        replace: bool,
        subgraph_type: SubgraphType | str,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
    ) -> None:
        require(
            isinstance(data, Data | HeteroData),
            "data must be a Data or HeteroData. A FeatureStore and GraphStore are not supported.",
        )
        require(temporal_strategy in ("uniform", "last"), "temporal_strategy is uniform or last")
        latest = temporal_strategy == "last" and time_attr is not None
        require(not (latest and weight_attr), "weight_attr does not go with temporal_strategy=last")
        self.is_hetero, self.replace = isinstance(data, HeteroData), replace
        self.subgraph_type = SubgraphType(subgraph_type)
        self.disjoint = disjoint or time_attr is not None
        require(
            not (self.disjoint and self.subgraph_type == SubgraphType.induced),
            "subgraph_type=induced does not go with disjoint or time_attr",
        )
        node_stores, edge_stores = stores_of(data)
        self.fanouts = _fanouts(num_neighbors, list(edge_stores) if self.is_hetero else None)
        self.hops = max(map(len, self.fanouts.values()), default=0)
        edges = {name: _edge_index(name, store) for name, store in edge_stores.items()}
        self.sizes = {name: store.num_nodes or 0 for name, store in node_stores.items()}
        for name, edge_index in edges.items():
            for end, ids in zip(ends_of(name), edge_index, strict=True):
                if end not in node_stores or node_stores[end].num_nodes is None:
                    self.sizes[end] = max(self.sizes.get(end, 0), ids.numpy().max(initial=-1) + 1)

        self.node_time = _values("time_attr", time_attr, node_stores, "is_node_attr", self.sizes)
        counts = {name: edge_index.shape[1] for name, edge_index in edges.items()}
        unclaimed = edge_stores if self.is_hetero or not self.node_time else {}
        edge_time = _values("time_attr", time_attr, unclaimed, "is_edge_attr", counts)
        weights = _values("weight_attr", weight_attr, edge_stores, "__contains__", counts)
        require(
            time_attr is None or bool(self.node_time) != bool(edge_time),
            f"time_attr {time_attr!r} must be an attribute of either nodes or edges",
        )
        require(weight_attr is None or bool(weights), f"no edges have weight_attr {weight_attr!r}")
        self.has_times, self.edge_types = time_attr is not None, {}
        for name, edge_index in edges.items():
            src, dst = ends_of(name)
            sizes, time = (self.sizes[src], self.sizes[dst]), edge_time.get(name)
            if src in self.node_time:
                time = self.node_time[src][edge_index[0]]
            self.edge_types[name] = EdgeType.of(
                _spelt(name), edge_index, sizes, time, weights.get(name), latest
            )

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> Any:
        return self._as_asked(node_sample(index, self._sample))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        sizes, times = self.sizes, self.node_time or None
        graph = (sizes, times) if self.is_hetero else (sizes[None], self.node_time.get(None))
        out = edge_sample(index, self._sample, graph[0], self.disjoint, graph[1], neg_sampling)
        return self._as_asked(out)

    def _as_asked(self, out: Any) -> Any:
        return out.to_bidirectional() if self.subgraph_type == SubgraphType.bidirectional else out

    def _sample(self, seeds: Any, seed_time: Any) -> SamplerOutput | HeteroSamplerOutput:
        if not self.is_hetero:
            seeds, seed_time = {None: seeds}, None if seed_time is None else {None: seed_time}
        for name, ids in seeds.items():
            require(name in self.sizes, f"the graph has no node type {name!r}")
            check_index(f"a batch's seeds in {_spelt(name)}", ids, self.sizes[name])
        subgraph = _Subgraph(self, seeds, self._times(seeds, seed_time))
        key = int(torch.randint(2**62, (), device="cpu"))
        for hop in range(self.hops):
            subgraph.expand({name: own[hop] for name, own in self.fanouts.items()}, key)
        if self.subgraph_type == SubgraphType.induced:
            subgraph.induce()
        fields = subgraph.fields()
        if self.is_hetero:
            return HeteroSamplerOutput(**fields)
        return SamplerOutput(**{name: by_type[None] for name, by_type in fields.items()})

    def _times(self, seeds: dict[Any, Tensor], given: dict[Any, Tensor] | None) -> Tensor | None:
        """The time of each seed's subgraph."""
        if not self.has_times:
            return None
        if given is None:
            untimed = [name for name in seeds if name not in self.node_time]
            require(not untimed, "the seeds have no time_attr of their own, so give input_time")
            given = {name: self.node_time[name][ids] for name, ids in seeds.items()}
        times = torch.cat([given[name] for name in seeds])
        require(not times.isnan().any(), "the seeds' times must not hold NaN")
        return times


class _Subgraph:
    """Grows hop by hop. A node's key is its id or, where each seed has a subgraph of its own,
    `seed * size + id`."""

    def __init__(
        self, sampler: SubgraphSampler, seeds: dict[Any, Tensor], times: Tensor | None
    ) -> None:
        self.sampler, self.times = sampler, None if times is None else times.numpy()
        self.keys: dict[Any, np.ndarray] = dict.fromkeys(sampler.sizes, _NOTHING)
        self.count = 0 if sampler.disjoint else 1  # Of subgraphs.
        for name, ids in seeds.items():
            self.keys[name] = ids.numpy().astype(np.int64)
            if sampler.disjoint:
                self.keys[name] += (self.count + np.arange(len(ids))) * sampler.sizes[name]
                self.count += len(ids)
        self.node_counts = {name: [len(keys)] for name, keys in self.keys.items()}
        # For each edge type and hop, the edges' sources, destinations and ids.
        self.edges: dict[Any, list[tuple[np.ndarray, ...]]] = {
            name: [] for name in sampler.edge_types
        }
        self.is_induced = False

    def expand(self, fanouts: dict[Any, int], key: int) -> None:
        """Draw the neighbours of the nodes that the last hop found."""
        sampler = self.sampler
        met: dict[Any, dict[Any, tuple[np.ndarray, ...]]] = {name: {} for name in self.keys}
        for number, (name, edge_type) in enumerate(sampler.edge_types.items()):
            src, dst = ends_of(name)
            first, fanout = len(self.keys[dst]) - self.node_counts[dst][-1], fanouts[name]
            nodes, time = self.keys[dst][first:], None
            if not (len(nodes) and fanout and edge_type.edge_id.shape[0]):
                self.edges[name].append((_NOTHING,) * 3)
                continue
            if sampler.disjoint:
                seed, nodes = np.divmod(nodes, sampler.sizes[dst])
                time = None if self.times is None else self.times[seed]
            stream = stream_key(key, len(self.edges[name]), number)
            replace = sampler.replace and not self.is_induced
            counts, sources, ids = edge_type.draw(nodes, time, fanout, stream, replace)
            if sampler.disjoint:
                sources = (seed * sampler.sizes[src]).repeat(counts) + sources
            col = np.arange(first, first + len(nodes)).repeat(counts)
            met[src][name] = sources, col, ids
        for src, drawn in met.items():
            before = len(self.keys[src])
            if drawn:
                found = [parts[0] for parts in drawn.values()]
                bound = self.count * sampler.sizes[src]
                self.keys[src], rows = number_in_order(self.keys[src], found, bound)
                for (name, (_, col, ids)), row in zip(drawn.items(), rows, strict=True):
                    self.edges[name].append((row, col, ids))
            self.node_counts[src].append(len(self.keys[src]) - before)

    def induce(self) -> None:
        """Replace the drawn edges by all edges among the nodes."""
        keys, self.is_induced = dict(self.keys), True
        self.node_counts = {name: [len(own)] for name, own in keys.items()}
        self.expand(dict.fromkeys(self.edges, -1), 0)
        self.keys = keys
        for name, hops in self.edges.items():
            inside = hops[-1][0] < len(keys[ends_of(name)[0]])
            hops[:] = [tuple(part[inside] for part in hops[-1])]

    def fields(self) -> dict[str, dict[Any, Any]]:
        """Those of PyG's sampler output, by type."""
        nodes = {name: torch.from_numpy(keys) for name, keys in self.keys.items()}
        fields: dict[str, dict[Any, Any]] = {"node": nodes}
        for at, field in enumerate(("row", "col", "edge")):
            fields[field] = {n: _joined(h[at] for h in hops) for n, hops in self.edges.items()}
        if self.sampler.disjoint:
            sizes = {name: max(1, size) for name, size in self.sampler.sizes.items()}
            fields["batch"] = {name: keys // sizes[name] for name, keys in nodes.items()}
            fields["node"] = {name: keys % sizes[name] for name, keys in nodes.items()}
        if not self.is_induced:
            fields["num_sampled_nodes"] = self.node_counts
            fields["num_sampled_edges"] = {
                name: [len(hop[0]) for hop in hops] for name, hops in self.edges.items()
            }
        return fields


def _joined(parts: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([_NOTHING, *parts]))


def stores_of(data: Data | HeteroData) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The attributes of each node type, and of each edge type."""
    if isinstance(data, HeteroData):
        return dict(data.node_items()), dict(data.edge_items())
    return {None: data.stores[0]}, {None: data.stores[0]}


def ends_of(edge_type: tuple[str, str, str] | None) -> tuple[str | None, str | None]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[2])


def _spelt(name: Any) -> str:
    return "the graph" if name is None else repr(name)


def _fanouts(num_neighbors: Any, edge_types: list[Any] | None) -> dict[Any, list[int]]:
    if not isinstance(num_neighbors, NumNeighbors):
        require(isinstance(num_neighbors, list | tuple | dict), "num_neighbors must be a list")
        num_neighbors = NumNeighbors(num_neighbors)
    values = num_neighbors.get_values(edge_types)
    require(edge_types is not None or not isinstance(values, dict), "a Data has no edge types")
    by_type = {None: values} if edge_types is None else values
    return {name: [int(count) for count in counts] for name, counts in by_type.items()}


def _edge_index(name: Any, store: Any) -> Tensor:
    for key in ("adj", "adj_t"):
        require(key not in store, f"{key} is not supported. Give {_spelt(name)} an edge_index.")
    edge_index = store.get("edge_index", torch.empty(2, 0, dtype=torch.int64))
    require(
        edge_index.dim() == 2 and len(edge_index) == 2 and not edge_index.is_floating_point(),
        f"the edge_index of {_spelt(name)} must be integers of the shape [2, E]",
    )
    return getattr(edge_index, "as_tensor", lambda: edge_index)().cpu()


def _values(
    option: str, key: str | None, stores: dict[Any, Any], test: str, counts: dict[Any, int]
) -> dict[Any, Tensor]:
    """The attribute `key` of each store that passes `test`, on the host."""
    found = {}
    for name, store in stores.items():
        if key in store and (name is not None or getattr(store, test)(key)):
            found[name] = torch.as_tensor(store[key]).detach().cpu().flatten()
            require(
                len(found[name]) == counts[name],
                f"{option} {key!r} of {_spelt(name)} must be one number for each node or edge",
            )
    return found
