"""Splitting off the edges to predict, before the graph is built from the rest."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch

from heddle.data.dataset import TRAIN, UNUSED, EdgeChoice, EdgeTarget, SplitRule
from heddle.data.graph import Edges, Graph, Relation
from heddle.data.splits import random_split, require_all_splits, strata_of, time_split
from heddle.errors import HeddleError


@dataclass(frozen=True)
class HeldOut:
    choice: EdgeChoice
    edges: Edges  # All chosen edges, relation after relation, with their split.
    relation: np.ndarray  # Each edge's position in `choice.relations`.
    messages: dict[Relation, Edges]  # What the graph may hold.
    protocol: str

    def target(self, graph: Graph) -> EdgeTarget:
        edges, choice = self.edges, self.choice
        return EdgeTarget(
            graph.number_edges(choice.relations, self.relation, edges.src, edges.dst),
            choice.relations,
            torch.as_tensor(edges.split),
            None if edges.time is None else torch.from_numpy(edges.time),
            choice.labels and replace(choice.labels, values=torch.as_tensor(edges.label)),
            self.protocol,
            choice.columns,
        )


def hold_out(
    edges: dict[Relation, Edges],
    choice: EdgeChoice,
    symmetric: Collection[Relation],
    seed: int,
    notes: list[str],
) -> HeldOut:
    choice = replace(choice, relations=tuple(sorted(edges.keys() & set(choice.relations))))
    parts = [edges[relation] for relation in choice.relations]
    if not sum(map(len, parts)):
        raise HeddleError("No edges to predict. Check predict.edge and data.drop_relations.")
    columns = {key: [getattr(part, key) for part in parts] for key in vars(parts[0])}
    chosen = Edges(
        **{key: np.concatenate(c) for key, c in columns.items() if all(v is not None for v in c)}
    )
    relation = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    if chosen.time is not None and not np.isfinite(chosen.time).all():
        chosen = replace(chosen, time=None)
    given = np.full(len(chosen), TRAIN, np.int8) if chosen.split is None else chosen.split
    # Sources of different types must not be confused.
    types = sorted({r.src for r in choice.relations})
    source = (
        chosen.src.astype(np.int64) * len(types)
        + np.array([types.index(r.src) for r in choice.relations])[relation]
    )

    messages = dict(edges)
    if chosen.time is None:
        both_ways = np.array([r in symmetric for r in choice.relations])[relation]
        # With a label, the relation may be that label, so a pair is one edge whatever its relation.
        same = _identities(chosen, relation * (choice.labels is None), both_ways)
        split, protocol = _untimed_split(chosen, choice, given, same, seed, notes)
    else:
        split = _timed_split(chosen.time, choice.rule, given, source)
        protocol = _freeze(messages, chosen.time, split, source, types, choice, notes)
    by_relation = np.split(split, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    for name, part, own in zip(choice.relations, parts, by_relation, strict=True):
        messages[name] = part.take(own == TRAIN)
    protocol += "; held-out edges carry no messages, in validation or in test"
    return HeldOut(choice, replace(chosen, split=split), relation, messages, protocol)


def _identities(edges: Edges, relation: np.ndarray, both_ways: np.ndarray) -> np.ndarray:
    """One number for all copies of an edge, and for both directions of a symmetric one."""
    flip = both_ways & (edges.src > edges.dst)
    src, dst = np.where(flip, edges.dst, edges.src), np.where(flip, edges.src, edges.dst)
    pairs = np.unique(src.astype(np.int64) * (int(dst.max()) + 1) + dst, return_inverse=True)[1]
    return np.unique(pairs * (int(relation.max()) + 1) + relation, return_inverse=True)[1]


def _untimed_split(
    edges: Edges,
    choice: EdgeChoice,
    given: np.ndarray,
    same: np.ndarray,
    seed: int,
    notes: list[str],
) -> tuple[np.ndarray, str]:
    if choice.rule.by == "time":
        raise HeddleError("predict.split: a split by time needs a `time` on the edges to predict.")
    if choice.rule.by == "given":
        repeats = (given == TRAIN) & np.isin(same, same[given > TRAIN])
        if repeats.any():
            notes.append(f"Left out {repeats.sum():,} training edges that repeat a held-out edge.")
        return np.where(repeats, UNUSED, given).astype(np.int8), "the data's own split"
    usable, strata = given == TRAIN, np.full(same.max() + 1, -1)
    strata[same[usable]] = 0
    if choice.labels:
        labels = replace(choice.labels, values=torch.as_tensor(edges.label))
        strata[same[usable]] = strata_of(labels)[usable]
    split = random_split(strata, seed)[same] * usable
    require_all_splits(split, "edges at random")
    return split, "a random split"


def _timed_split(
    time: np.ndarray, rule: SplitRule, given: np.ndarray, source: np.ndarray
) -> np.ndarray:
    if rule.by == "given":
        return given
    if rule.by == "random":
        raise HeddleError(
            "predict.split: with a random split of timed edges, the graph would hold the future of "
            "the held-out ones. Use `split: {by: time}`, or remove `time` if order does not matter."
        )
    usable, split = given == TRAIN, np.zeros(len(time), np.int8)
    split[usable] = time_split(time[usable], rule, source[usable] if rule.per_source else None)
    require_all_splits(split, "edges by time")
    return split


def _freeze(
    messages: dict[Relation, Edges],
    time: np.ndarray,
    split: np.ndarray,
    source: np.ndarray,
    types: list[str],
    choice: EdgeChoice,
    notes: list[str],
) -> str:
    """Cut the other relations' history where the held-out edges begin. Returns the protocol."""
    held, train = split > TRAIN, split == TRAIN
    boundary = time[held].min(initial=np.inf)
    overall = not choice.rule.per_source and (time[train] < boundary).all()
    # The last place stands for every node that is the source of no chosen edge.
    limits = np.full(source.max() + 2, boundary if overall else np.inf)
    np.minimum.at(limits, source[held], time[held])
    if late := int((time[train] >= limits[source[train]]).sum()):
        raise HeddleError(
            f"predict.split: {late:,} training edges are no earlier than a held-out edge of their "
            "source, which would see its future. Use `split: {by: time}`, or remove `time`."
        )
    cut = 0
    for relation, edges in messages.items():
        if edges.time is None or relation in choice.relations:
            continue
        limit = np.full(len(edges), limits[-1])
        for name, ids in ((relation.src, edges.src), (relation.dst, edges.dst)):
            if name in types:
                places = ids.astype(np.int64) * len(types) + types.index(name)
                limit = np.minimum(limit, limits[places.clip(max=len(limits) - 1)])
        messages[relation] = edges.take(edges.time < limit)
        cut += len(edges) - len(messages[relation])
    if cut:
        notes.append(f"Left out {cut:,} edges of other relations that come after the split.")
    where = "the first held-out edge" if overall else "each source's first held-out edge"
    return f"a split by time, with history frozen at {where}"
