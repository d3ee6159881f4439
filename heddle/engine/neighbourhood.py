"""What some seeds can see, copied out of the graph so that it can differ from the graph.

New rows, hidden pairs and explanations all run the model this way. The copy is an ordinary small
data set, and it goes through an ordinary `Pipeline`, so no layer or feature table knows of it.
History is not copied, because a node may have millions of events: the caller brings the seeds'.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import Batch, SeedHistory
from heddle.data.blocks import Block, Sample
from heddle.data.dataset import Dataset, Features
from heddle.data.drawing import Drawer
from heddle.data.graph import Graph
from heddle.data.known_labels import LabelTable
from heddle.data.merged_runs import Draw
from heddle.data.overlay import Overlay, node_features
from heddle.data.placement import HOST
from heddle.data.sampler import NeighborSampler
from heddle.data.stacked import rows_of
from heddle.data.transfer import map_tensors, send
from heddle.engine.pipeline import Pipeline, edge_fetcher, with_labels
from heddle.ops import deduplicate
from heddle.ops.segments import ranges, segment_ids


class EdgeList(NamedTuple):
    """Edges in the direction of their messages, by destination and relation, oldest first."""

    src: np.ndarray
    relation: np.ndarray
    dst: np.ndarray
    time: np.ndarray
    row: np.ndarray  # As `Graph.edge_id`.

    def take(self, which: np.ndarray) -> "EdgeList":
        return EdgeList(*(part[which] for part in self))

    @staticmethod
    def joined(lists: Sequence["EdgeList"]) -> "EdgeList":
        return EdgeList(*map(np.concatenate, zip(NO_EDGES, *lists, strict=True)))


_NO_IDS = np.empty(0, np.int64)
NO_EDGES = EdgeList(_NO_IDS, _NO_IDS, _NO_IDS, np.empty(0), _NO_IDS)


@dataclass(frozen=True)
class Neighbourhood:
    """Its nodes are positions in `nodes`, and its edges' rows are positions in `rows`.

    Both may list an id several times, such as a node once for each time at which it is seen.
    """

    nodes: np.ndarray  # Global ids, ascending.
    time: np.ndarray | None  # Up to when each node sees.
    rows: np.ndarray  # Edge ids, ascending.
    seeds: np.ndarray
    layers: list[EdgeList]  # The input layer first. Each layer has its own draw.
    events: EdgeList  # Edges that no layer reads, for a caller that wants to edit history too.

    @staticmethod
    def extract(
        dataset: Dataset,
        seeds: Tensor,
        time: Tensor | None,
        draws: Sequence[Draw],
        events: EdgeList = NO_EDGES,
    ) -> "Neighbourhood":
        """Draw as the sampler does in inference. `draws` go from the seeds outward. `events` are
        in global ids, and need all seeds to have the same time."""
        # As in the sampler, a key is `node * period + slot`, and the slot numbers a time.
        keys, period, times = seeds.numpy().astype(np.int64), 1, None
        if time is not None:
            times, slots = np.unique(time.numpy(), return_inverse=True)
            keys, period = keys * len(times) + slots, max(1, len(times))
        reached, lists, drawer = np.unique(keys), [events], Drawer(dataset)
        for hop, draw in enumerate(draws, 1):
            nodes, slots = np.divmod(reached, period)
            drawn = drawer(nodes, None if times is None else times[slots], draw)
            assert drawn is not None
            # The farthest sources draw nothing, so one copy serves all times.
            src = drawn.source * period + (slots[drawn.row] if hop < len(draws) else 0)
            dst = reached[drawn.row]
            lists.insert(0, EdgeList(src, drawn.relation, dst, drawn.time, drawn.edge_id))
            if hop < len(draws):
                reached, _ = numbered([reached, src])
        reached, (local_seeds, *sources) = numbered([keys, *(edges.src for edges in lists)])
        rows, places = numbered([edges.row + 1 for edges in lists])  # An edge without a row has -1.
        *layers, events = (
            edges._replace(src=src, dst=reached.searchsorted(edges.dst), row=row)
            for edges, src, row in zip(lists, sources, places, strict=True)
        )
        now = None if times is None else times[reached % period]
        return Neighbourhood(reached // period, now, rows - 1, local_seeds, layers, events)

    def dataset(self, whole: Pipeline, inputs: Tensor | None = None) -> Dataset:
        """Its own copy of the features, with the input layer's edges as its graph.

        `inputs`, a row for each node, replace the features: they are a lower layer's output.
        """
        real, features, tables = whole.dataset, [], []
        bounds = self.nodes.searchsorted(real.graph.type_starts).tolist()
        for number, (first, stop) in enumerate(pairwise(bounds)):
            nodes = self.nodes[first:stop]
            if inputs is None:
                features.append(node_features(real, number, nodes))
            else:  # The edges still read their sources' dates.
                dates = Features(dates=real.features[number].dates)
                dates = rows_of(dates, torch.from_numpy(nodes - real.graph.type_starts[number]))
                features.append(replace(dates, dense=inputs[first:stop]))
        for table in real.edge_tables:
            first, stop = self.rows.searchsorted([table.start, table.start + table.count]).tolist()
            rows = rows_of(table.features, torch.from_numpy(self.rows[first:stop] - table.start))
            tables.append(replace(table, start=first, count=stop - first, features=rows))
        like = replace(whole.sampler.graph, node_counts=tuple(np.diff(bounds).tolist()))
        nothing = (None,) * len(features)
        return replace(
            real.old if isinstance(real, Overlay) else real,
            graph=graph_of(self.layers[0], like),
            features=tuple(features),
            edge_tables=tuple(tables),
            ids=nothing,
            times=nothing,
            file_order=nothing,
            examples=None,
        )

    def pipeline(
        self, whole: Pipeline, dataset: Dataset, unlabelled: Sequence[int] = ()
    ) -> Pipeline:
        """The same model on this neighbourhood's `dataset`, which the caller may have edited.
        The `unlabelled` nodes lose their training labels."""
        placement, like = replace(whole.placement, graph=HOST, storage=None), whole.sampler
        labels = self._labels(whole, dataset.graph, unlabelled)
        sampler = NeighborSampler(
            dataset.graph,
            [-1],  # The draws are made, so it takes every edge.
            by_relation=whole.model.needs.by_relation,
            oldest_first=like.oldest_first,
            with_edges=like.with_edges,
        )
        return replace(
            whole,
            dataset=dataset,
            placement=placement,
            features=with_labels(tuple(map(placement.place_features, dataset.features)), labels),
            sampler=sampler,
            edges=edge_fetcher(dataset, whole.shape, whole.model, placement),
            history=None,
            label_table=labels,
        )

    def _labels(
        self, whole: Pipeline, graph: Graph, unlabelled: Sequence[int]
    ) -> LabelTable | None:
        table, placed = whole.label_table, whole.placed_labels
        if table is None or placed is None:
            return None
        start, stop = graph.type_starts[table.node_type : table.node_type + 2]
        ids = torch.from_numpy(self.nodes[start:stop]) - table.start
        # A new node lies past the table's end, and gets an empty range.
        first, last = (table.ptr[(ids + at).clamp(max=len(table.ptr) - 1)] for at in (0, 1))
        counts = last - first
        counts[[node - start for node in unlabelled]] = 0
        rows, ptr = ranges(first, counts)
        slots = 1 if table.times is None else len(table.times)
        keys = segment_ids(ptr, len(rows)) * slots + table.keys[rows] % slots
        items, hidden = table.items[rows], placed.hidden.cpu()
        return replace(table, start=start, ptr=ptr, items=items, keys=keys, hidden=hidden)

    def sample(self, pipeline: Pipeline) -> Sample:
        """The blocks of all its layers. `pipeline` is this neighbourhood's."""
        graph, sampler = pipeline.dataset.graph, copy.copy(pipeline.sampler)
        seeds = torch.from_numpy(self.seeds)
        nodes, seed_rows = seeds.unique(return_inverse=True)
        blocks: list[Block] = []
        for layer, edges in reversed(list(enumerate(self.layers))):
            if blocks:
                bags, ids = zip(*(bags.deduplicated() for bags in blocks[0].bags), strict=True)
                blocks[0] = replace(blocks[0], bags=bags)
                nodes = torch.cat(list(map(torch.add, ids, graph.type_starts)))
            sampler.graph = graph_of(edges, graph) if layer else graph
            blocks.insert(0, sampler.hop(nodes, -1, row_time=self._time_of(nodes)))
        time = self._time_of(seeds)
        return Sample(tuple(blocks), seed_rows.int(), graph.type_starts, seeds, time)

    def batch(self, pipeline: Pipeline, history: SeedHistory | None) -> Batch:
        history = map_tensors(history, lambda part: send(part, pipeline.placement.compute))
        return replace(pipeline.fetch(self.sample(pipeline), -1), history=history)

    def _time_of(self, nodes: Tensor) -> Tensor | None:
        return None if self.time is None else torch.from_numpy(self.time[nodes.numpy()])


def numbered(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct ids of all parts, ascending, and each part as positions among them."""
    distinct, places = deduplicate(torch.from_numpy(np.concatenate(parts)))
    stops = np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64)
    return distinct.numpy(), np.split(places.numpy().astype(np.int64), stops)


def graph_of(edges: EdgeList, like: Graph) -> Graph:
    """A graph with the nodes and relations of `like`, and only these edges."""
    dst, relation = edges.dst, edges.relation
    runs = np.flatnonzero(np.diff(dst * len(like.relations) + relation, prepend=-1))
    return Graph(
        like.node_types,
        like.node_counts,
        like.relations,
        tuple(np.bincount(relation, minlength=len(like.relations)).tolist()),
        run_ptr=torch.from_numpy(dst[runs].searchsorted(np.arange(like.num_nodes + 1))),
        run_relation=torch.from_numpy(relation[runs].astype(np.int32)),
        edge_ptr=torch.from_numpy(np.append(runs, len(dst))),
        source=torch.from_numpy(edges.src.astype(np.int32)),
        time=None if like.time is None else torch.from_numpy(edges.time.copy()),
        weight_sums=None,
        edge_id=torch.from_numpy(edges.row.astype(np.int32)),
    )
