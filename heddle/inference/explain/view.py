"""All that one prediction sees: the edges that its layers draw, and those that its history sums.

Reasons are chosen from these alone, so none can name an edge that the prediction could not see.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heddle.data.blocks import Block
from heddle.data.dataset import Dataset
from heddle.data.graph import Graph
from heddle.data.overlay_sampler import OverlaySampler
from heddle.data.sampler import NeighborSampler
from heddle.inference.explain.cases import Case
from heddle.ops.keys import stream_key
from heddle.tasks.link_forecast import LinkForecastTask


class Wires(NamedTuple):
    """Edges in the direction that they carry messages, in the order of the CSC."""

    src: np.ndarray
    relation: np.ndarray
    dst: np.ndarray
    time: np.ndarray
    row: np.ndarray  # As `Graph.edge_id`.
    edge: np.ndarray  # A number that both directions of one of the user's edges share.

    def take(self, which: np.ndarray | slice) -> "Wires":
        return Wires(*(part[which] for part in self))


@dataclass(frozen=True)
class View:
    """Here a node is a position in `nodes`, and a table's row is a position in `rows`."""

    nodes: np.ndarray  # Global ids, ascending.
    rows: np.ndarray  # Edge ids, ascending.
    seeds: np.ndarray
    layers: list[Wires]  # The input layer first.
    events: Wires  # What history sums.
    edges: Wires  # By `Wires.edge`, in the user's direction.

    @staticmethod
    def of(case: Case) -> "View":
        parts = [*_drawn(case), _events(case)]
        wires = _joined(parts)
        nodes, ends = np.unique(np.r_[wires.src, wires.dst, case.seeds], return_inverse=True)
        src, dst, seeds = np.split(ends, [len(wires.src), 2 * len(wires.src)])
        rows, row = np.unique(wires.row, return_inverse=True)
        wires = wires._replace(src=src, dst=dst, row=row)
        edges, numbers = _users_edges(case.task.dataset, wires)
        stops = np.cumsum([0, *(len(part.src) for part in parts)])
        *layers, events = (
            wires._replace(edge=numbers).take(slice(*span)) for span in pairwise(stops)
        )
        return View(nodes, rows, seeds, layers, events, edges)


def _joined(parts: list[Wires]) -> Wires:
    return Wires(*map(np.concatenate, zip(*parts, strict=True)))


def _in_order(parts: list[Wires]) -> Wires:
    wires = _joined(parts)
    return wires.take(np.lexsort((wires.relation, wires.dst)))


def _drawn(case: Case) -> list[Wires]:
    """The draws of `Inference`, by a sampler that tells which edges they are."""
    embed, like = case.embed, case.embed.sampler
    sampler = NeighborSampler(
        like.old_graph if isinstance(like, OverlaySampler) else like.graph,
        like.fanouts,
        scope=like.scope,
        strategy=like.strategy,
        with_edges=True,
        fixed=True,
        seed=like.seed,
    )
    if isinstance(like, OverlaySampler):
        sampler = OverlaySampler(sampler, like.overlay)
    sample = None
    if case.time is not None and like.graph.time is not None:
        time = torch.full((len(case.seeds),), case.time, dtype=torch.float64)
        sample = sampler.sample(case.seeds, -1, time)
    nodes, layers = np.unique(case.seeds.numpy()), []
    for layer, fanout in reversed(list(enumerate(embed.fanouts))):
        if sample is None:
            there = torch.from_numpy(nodes).to(like.graph.device)
            block = sampler.hop(there, fanout, stream_key("inference", layer))
        else:
            block = sample.blocks[layer]
        layers.append(_wires_of(block, nodes, like.graph))
        nodes = np.union1d(nodes, layers[-1].src)
    return layers[::-1]


def _wires_of(block: Block, nodes: np.ndarray, graph: Graph) -> Wires:
    def host(values: Tensor) -> np.ndarray:
        return values.cpu().numpy()

    parts, first = [], 0
    for bags, start, count in zip(
        block.bags, graph.type_starts, graph.relation_counts, strict=False
    ):
        edges, sizes = bags.edges, np.diff(host(bags.bag_ptr))
        assert edges is not None
        relation = np.arange(first, first + count).repeat(np.diff(host(bags.host_ptr)))
        src, row = host(edges.sources).astype(np.int64) + start, host(edges.ids)
        time = np.full(len(src), -np.inf) if edges.time is None else host(edges.time)
        dst = nodes[host(bags.dst)].repeat(sizes)
        parts.append(Wires(src, relation.repeat(sizes), dst, time, row, row))
        first += count
    return _in_order(parts)


def _events(case: Case) -> Wires:
    dataset, layout = case.embed.pipeline.dataset, case.embed.pipeline.shape.history
    relations = set(layout.relations if layout else ())
    if isinstance(case.task, LinkForecastTask):
        relations.add(case.task.pairs.relation)
    seeds, none = case.seeds.unique(), np.empty(0, np.int64)
    parts = [Wires(none, none, none, none.astype(np.float64), none, none)]
    for number in map(dataset.graph.relations.index, relations):
        seed, src, time, row, _ = dataset.edges_into(number, seeds)
        wires = Wires(src, np.full(len(src), number), seeds.numpy()[seed], time, row, row)
        parts.append(wires.take(time <= case.time))
    return _in_order(parts)


def _users_edges(dataset: Dataset, wires: Wires) -> tuple[Wires, np.ndarray]:
    """The distinct edges, and each wire's number among them."""
    relations = dataset.graph.relations
    is_reverse = np.array([own.reverse for own in relations], bool)[wires.relation]
    symmetric = np.array([own in dataset.symmetric for own in relations], bool)[wires.relation]
    turned = is_reverse | symmetric & (wires.src > wires.dst)
    edges = wires._replace(
        src=np.where(turned, wires.dst, wires.src),
        relation=np.where(turned, dataset.graph.reverses.numpy()[wires.relation], wires.relation),
        dst=np.where(turned, wires.src, wires.dst),
    )
    # The two directions of a symmetric edge may come from two rows.
    keys = edges.row * ~symmetric, edges.dst, edges.src, edges.time, edges.relation
    order, is_new = np.lexsort(keys), np.ones(len(turned), bool)
    is_new[1:] = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    numbers = np.empty_like(order)
    numbers[order] = is_new.cumsum() - 1
    return edges.take(order[is_new])._replace(edge=np.arange(is_new.sum())), numbers
