"""Pair features by their definitions, one pair at a time and with a loop over all edges."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from heddle.ops.cpu.pairs import ITEM_LIVES, LATEST_ITEMS, ORDER_LIFE


class Edge(NamedTuple):
    source: int
    relation: int
    target: int
    age: float


def tally(edges, provider):
    ages = np.array([edge.age for edge in edges])
    timed = ages[np.isfinite(ages)] / provider.unit
    decayed = [(0.5 ** (ages / life)).sum() for life in provider.lives]
    return [len(edges), *decayed, *([timed.min(), timed.max()] if len(timed) else [np.nan] * 2)]


def walks(edges, source, provider):
    """What reaches each node in two steps and in three, under each way of weighing edges."""
    reached, found, lives = {source: np.ones(3)}, [], np.array(provider.lives)[[1, -1]]
    for step in range(3):
        nodes = [node for node in reached if node != source or not step]
        nodes = sorted(nodes, key=lambda node: -reached[node].sum())[: provider.fanout]
        further = {}
        for node in nodes:
            latest = [edge for edge in edges if edge.source == node][::-1][: provider.fanout]
            weights = [
                np.r_[0.5 ** (edge.age / lives), 0.5 ** (place / ORDER_LIFE)]
                for place, edge in enumerate(latest)
            ]
            for edge, weight in zip(latest, weights, strict=True):
                share = reached[node] * weight / (1 + sum(weights))
                further[edge.target] = further.get(edge.target, 0) + share
        found.append(reached := further)
    return found[1:]


def item_scores(edges, source, target, tables):
    links = (e for e in edges[::-1] if e.source == source and tables.relations[e.relation])
    latest = list(dict.fromkeys(e.target for e in links if tables.row[e.target] >= 0))
    scores = Counter()
    for column, life in enumerate(ITEM_LIVES):
        table = int(column == len(ITEM_LIVES) - 1)
        for place, item in enumerate(latest[: LATEST_ITEMS[table]]):
            row = table, tables.row[item]
            weight = tables.weights[row][tables.targets[row] == target].sum()
            scores[column] += weight * 0.5 ** (place / life)
    return [scores[column] for column in range(len(ITEM_LIVES))]


def pair_columns(reader, graph, source, relation, target, now, hidden=()):
    provider, log = reader.provider, reader.log
    rows = zip(log.source, log.relation, log.target, now - log.time, strict=True)
    edges = [Edge(*row) for at, row in enumerate(rows) if row[3] >= 0 and at not in hidden]
    of_source = [e for e in edges if e.source == source]
    links = [e for e in of_source if e.relation == relation]
    of_target = tally([e for e in edges if e.source == target], provider)
    to_target = [e for e in edges if e.target == target and e.relation == relation]

    def channel(number):
        if number in (relation, graph.reverses[relation]):
            return int(number != relation)
        if (other := graph.relations[number]) in provider.named:
            return 4 + provider.named.index(other)
        return 2 + other.reverse

    between = [e for e in of_source if e.target == target]
    channels = [
        tally([e for e in between if channel(e.relation) == number], provider)
        for number in range(4 + len(provider.named))
    ]
    times, of_links = len({e.age for e in links}), tally(links, provider)
    degrees = np.array(of_target)[[2, 4, 0]]
    return np.concatenate(
        [
            tally(of_source, provider),
            of_links,
            of_target,
            tally(to_target, provider),
            [times, sum(e.age < provider.unit for e in to_target), relation],
            np.array(channels[0][:5]) / (1 + np.r_[times, of_links[1:5]]),
            *(w.get(target, 0) / np.sqrt(1 + degrees) for w in walks(edges, source, provider)),
            item_scores(edges, source, target, reader.tables),
            *channels,
        ]
    )
