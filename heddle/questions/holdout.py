"""Splitting the edges to predict, and choosing those that the graph may hold.

Where all training edges come before all held-out ones, evaluation is *rolling*: every edge stays in
the graph, and only its time hides it. Otherwise the held-out edges are taken out.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import torch

from heddle.data.dataset import TRAIN, UNUSED, EdgeTarget, Examples, SplitRule
from heddle.data.graph import Edges, Relation
from heddle.data.hashing import mix, row_keys
from heddle.ops.keys import stream_key
from heddle.questions.splits import (
    first_empty,
    random_split,
    strata_of,
    time_split,
    without_repeats,
)
from heddle.runtime.errors import HeddleError

ROLLING = "a split by time, rolling: each held-out edge sees all that was known before it"


def hold_out(
    edges: dict[Relation, Edges],
    target: EdgeTarget,
    symmetric: Collection[Relation],
    seed: int,
    keys: Mapping[str, np.ndarray] | None,
    notes: list[str],
) -> tuple[Examples, dict[Relation, Edges]]:
    """The chosen edges as examples, and the edges that may carry messages.

    `keys` hash the nodes' ids. Nodes in the order of their files have none. Their edges are then
    split by position, and by time only if all of them have one.
    """
    target = replace(target, relations=tuple(sorted(edges.keys() & set(target.relations))))
    parts = [edges[relation] for relation in target.relations]
    if not sum(map(len, parts)):
        raise HeddleError("No edges to predict. Check predict.edge and data.drop_relations.")
    if keys:
        parts = _filled(_filled(parts, "time", -np.inf), "row", -1)
    columns = {key: [getattr(part, key) for part in parts] for key in vars(parts[0])}
    chosen = Edges(
        **{key: np.concatenate(c) for key, c in columns.items() if all(v is not None for v in c)}
    )
    relation = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    if chosen.time is not None and not (np.any if keys else np.all)(np.isfinite(chosen.time)):
        chosen = replace(chosen, time=None)
    given = np.full(len(chosen), TRAIN, np.int8) if chosen.split is None else chosen.split
    both_ways = np.array([r in symmetric for r in target.relations])[relation]
    # With a label, the relation may be that label, so a pair is one edge whatever its relation.
    same = _identities(chosen, relation * (target.labels is None), both_ways)

    messages = dict(edges)
    if chosen.time is None:
        if target.repeats:
            raise HeddleError("predict.repeats: this needs a `time` on the edges to predict.")
        hashes = _edge_keys(target, parts, symmetric, keys) if keys else None
        split, protocol = _untimed_split(chosen, target, given, same, seed, hashes, notes)
    else:
        # Nodes of different types must not be confused.
        types = sorted({r.src for r in target.relations})
        type_of = np.array([types.index(r.src) for r in target.relations])[relation]
        source, other = (
            n.astype(np.int64) * len(types) + type_of for n in (chosen.src, chosen.dst)
        )
        split = _timed_split(chosen.time, target.rule, given, source, notes)
        if _is_one_cut(chosen.time, split, target.rule) and not target.frozen:
            found = _examples(replace(chosen, split=split), relation, target, ROLLING, bool(keys))
            return replace(found, rolling=True), edges
        limits, protocol = _freeze(messages, chosen.time, split, source, types, target, notes)
        if keys:
            late = both_ways & (chosen.time >= limits[other.clip(max=len(limits) - 1)])
            split = _without_mirrors(split, same, chosen.time, late, notes)
    by_relation = np.split(split, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    for name, part, splits in zip(target.relations, parts, by_relation, strict=True):
        messages[name] = part.take(splits == TRAIN)
    protocol += "; held-out edges carry no messages, in validation or in test"
    return _examples(replace(chosen, split=split), relation, target, protocol, bool(keys)), messages


def _examples(
    edges: Edges, relation: np.ndarray, target: EdgeTarget, protocol: str, sort: bool
) -> Examples:
    """`relation` has each edge's position in `target.relations`. With `sort`, training takes the
    edges in an order that does not depend on that of their rows."""
    order = None
    if sort:
        # Copies of an edge come in the order of their features, which settles the last ties.
        label = None if edges.label is None else row_keys(edges.label)
        keys = [label, edges.weight, edges.dst, edges.src, edges.time, relation]
        order = np.lexsort([key for key in keys if key is not None])
        if edges.row is not None:
            as_in_file = edges.row.argsort(kind="stable")
            edges, relation = edges.take(as_in_file), relation[as_in_file]
            order = as_in_file.argsort()[order]
    return Examples(
        torch.from_numpy(np.stack([edges.src, relation, edges.dst])),
        torch.as_tensor(edges.split),
        None if edges.time is None else torch.from_numpy(edges.time),
        target.labels and replace(target.labels, values=torch.as_tensor(edges.label)),
        protocol=protocol,
        order=None if order is None else torch.from_numpy(order),
        split_at_random=edges.time is None and target.rule.by != "given",
        relations=target.relations,
        columns=target.columns,
        repeats=target.repeats,
        input_rows=torch.from_numpy(edges.row) if target.labels and edges.row is not None else None,
    )


def _filled(parts: list[Edges], name: str, value: float) -> list[Edges]:
    """If any part has this field, those that lack it get `value` for each edge."""
    if all(getattr(part, name) is None for part in parts):
        return parts
    return [
        replace(part, **{name: np.full(len(part), value)}) if getattr(part, name) is None else part
        for part in parts
    ]


def _identities(edges: Edges, relation: np.ndarray, both_ways: np.ndarray) -> np.ndarray:
    """One number for all copies of an edge, and for both directions of a symmetric one."""
    flip = both_ways & (edges.src > edges.dst)
    src, dst = np.where(flip, edges.dst, edges.src), np.where(flip, edges.src, edges.dst)
    pairs = np.unique(src.astype(np.int64) * (int(dst.max()) + 1) + dst, return_inverse=True)[1]
    return np.unique(pairs * (int(relation.max()) + 1) + relation, return_inverse=True)[1]


def _edge_keys(
    target: EdgeTarget,
    parts: list[Edges],
    symmetric: Collection[Relation],
    keys: Mapping[str, np.ndarray],
) -> np.ndarray:
    """A hash of each edge's ids, equal for the edges that `_identities` takes as one."""
    hashes = []
    for r, part in zip(target.relations, parts, strict=True):
        src, dst = keys[r.src][part.src], keys[r.dst][part.dst]
        name = np.uint64(stream_key("" if target.labels else r.name))
        hashes.append((src + (dst if r in symmetric else mix(dst))) ^ name)
    return np.concatenate(hashes)


def _untimed_split(
    edges: Edges,
    target: EdgeTarget,
    given: np.ndarray,
    same: np.ndarray,
    seed: int,
    hashes: np.ndarray | None,
    notes: list[str],
) -> tuple[np.ndarray, str]:
    if target.rule.by == "time":
        raise HeddleError("predict.split: a split by time needs a `time` on the edges to predict.")
    if target.rule.by == "given":
        what = "edges that repeat a held-out edge"
        return without_repeats(given, same, what, notes), "the data's own split"
    usable, strata = given == TRAIN, np.full(same.max() + 1, -1)
    strata[same[usable]] = 0
    if target.labels:
        labels = replace(target.labels, values=torch.as_tensor(edges.label))
        strata[same[usable]] = strata_of(labels)[usable]
        if hashes is not None:  # Copies may differ in their labels.
            np.maximum.at(strata, same[usable], strata_of(labels)[usable])
    if hashes is not None:
        hashes = hashes[np.unique(same, return_index=True)[1]]
    split = random_split(strata, seed, hashes)[same] * usable
    return _complete(split, "at random"), "a random split"


def _timed_split(
    time: np.ndarray, rule: SplitRule, given: np.ndarray, source: np.ndarray, notes: list[str]
) -> np.ndarray:
    timeless = ~np.isfinite(time)
    if rule.by == "given":
        if held := int((timeless & (given > TRAIN)).sum()):
            raise HeddleError(
                f"predict.split: {held:,} held-out edges have no time, and other edges to predict "
                "have one. Give all of them a `time`, or predict the timed tables on their own."
            )
        return given
    if rule.by == "random":
        raise HeddleError(
            "predict.split: with a random split of timed edges, the graph would hold the future of "
            "the held-out ones. Use `split: {by: time}`, or remove `time` if order does not matter."
        )
    usable, split = (given == TRAIN) & ~timeless, (given * timeless).astype(np.int8)
    if count := int((split == TRAIN).sum()):
        notes.append(
            f"{count:,} edges to predict have no time. They have always existed, and train."
        )
    split[usable] = time_split(time[usable], rule, source[usable] if rule.per_source else None)
    return _complete(split, "by time")


def _complete(split: np.ndarray, how: str) -> np.ndarray:
    if empty := first_empty(split):
        raise HeddleError(
            f"predict.split: splitting the edges {how} leaves the {empty} split empty. "
            "It needs more rows, or other `valid` and `test` dates."
        )
    return split


def _is_one_cut(time: np.ndarray, split: np.ndarray, rule: SplitRule) -> bool:
    """Whether one moment parts the training edges of all sources from the held-out ones."""
    first_held = time[split > TRAIN].min(initial=np.inf)
    return not rule.per_source and bool((time[split == TRAIN] < first_held).all())


def _freeze(
    messages: dict[Relation, Edges],
    time: np.ndarray,
    split: np.ndarray,
    source: np.ndarray,
    types: list[str],
    target: EdgeTarget,
    notes: list[str],
) -> tuple[np.ndarray, str]:
    """Cut the other relations' history where the held-out edges begin.

    Returns that time for each source, and the protocol.
    """
    held, train = split > TRAIN, split == TRAIN
    boundary = time[held].min(initial=np.inf)
    overall = _is_one_cut(time, split, target.rule)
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
        if edges.time is None or relation in target.relations:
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
    return limits, f"a split by time, with history frozen at {where}"


def _without_mirrors(
    split: np.ndarray, same: np.ndarray, time: np.ndarray, late: np.ndarray, notes: list[str]
) -> np.ndarray:
    """A symmetric edge belongs to both of its ends, which a split by source treats apart.

    So an event counts only in the last split that holds it, and an edge does not train if it is
    `late` for its destination.
    """
    moments = np.unique(time, return_inverse=True)[1]
    event = np.unique(same * (int(moments.max()) + 1) + moments, return_inverse=True)[1]
    last = np.zeros(event.max() + 1, np.int8)
    np.maximum.at(last, event, split)
    leaks = (split > UNUSED) & (split < last[event]) | (split == TRAIN) & late
    if leaks.any():
        notes.append(f"Left out {leaks.sum():,} edges that mirror or follow a held-out edge.")
    return np.where(leaks, UNUSED, split).astype(np.int8)
