"""Pair features and candidates against their definitions, on seeded random graphs."""

from dataclasses import replace

import numpy as np
import pytest

from heddle.data.dataset import RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.dataset.assemble import assemble
from heddle.features.pairs import item_scores
from heddle.features.pairs.item_scores import ItemScores
from heddle.features.pairs.provider import PairFeatures, Ragged
from tests.features.pair_reference import pair_columns
from tests.helpers import threads

SIZES = {"a": 14, "b": 9}
ASKED = Relation("a", "asked", "a"), Relation("a", "buys", "b")


def opened(seed, repeats=True):
    """Times repeat, and some edges have none."""
    random = np.random.default_rng(seed)

    def edges(relation, count, timed=True):
        ends = (random.integers(SIZES[end], size=count) for end in (relation.src, relation.dst))
        return relation, Edges(*ends, random.integers(30, size=count) / 2 if timed else None)

    found = [edges(r, 60) for r in ASKED] + [edges(Relation("a", "likes", "b"), 25)]
    found.append(edges(Relation("a", "knows", "a"), 12, timed=False))
    nodes = {name: RawNodes(count) for name, count in SIZES.items()}
    dataset = assemble(RawGraph(nodes, dict(found), None), symmetric=["asked"] * (seed % 2))
    provider = PairFeatures.fit(dataset, ASKED, 2.0, repeats)
    provider = replace(provider, fanout=(5, 48)[seed % 3 > 0], named=provider.named[: seed % 4])
    reader = provider.open(dataset)
    items = ItemScores.fit(reader.log, reader.tables.relations, np.full(23, 9.0))
    return dataset.graph, reader.with_items(items), random


def queries(graph, random, count):
    relation = random.choice([graph.relations.index(r) for r in ASKED], count)
    return random.integers(SIZES["a"], size=count), relation, random.integers(-1, 32, count) / 2


@pytest.mark.parametrize("seed", range(6))
def test_columns_equal_their_definitions(seed):
    graph, reader, random = opened(seed)
    source, relation, time = queries(graph, random, 40)
    edges = np.stack([source, relation, random.integers(*reader.rules.targets[relation].T)])
    owner, hidden = np.nonzero(random.random((20, len(reader.log.time))) < 0.2)
    found = reader(edges, time, Ragged.of(2 * owner, hidden, 40))
    assert found.shape[1] == len(reader.provider.columns)
    for at, row in enumerate(found):
        gone = set(hidden[2 * owner == at])
        expected = pair_columns(reader, graph, *edges[:, at], time[at], gone)
        np.testing.assert_allclose(row, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("wanted", [4, 50])
def test_candidates_are_allowed_distinct_and_independent_of_other_queries(repeats, wanted):
    graph, reader, random = opened(1, repeats)
    reader, log = reader.only_met(), reader.log
    source, relation, time = queries(graph, random, 70)
    with threads(2):
        found = reader.candidates(source, relation, time, wanted, time)
    asked = np.stack([source[found.query], relation[found.query], found.target])
    np.testing.assert_array_equal(found.columns, reader(asked, time[found.query]))
    for at in range(70):
        known = log.time <= time[at]
        allowed = set(log.target[known & np.isfinite(log.time)]) - {source[at]}
        allowed &= set(range(*reader.rules.targets[relation[at]]))
        if not repeats:
            allowed -= set(
                log.target[known & (log.source == source[at]) & (log.relation == relation[at])]
            )
        targets = found.target[found.query == at].tolist()
        assert set(targets) <= allowed
        assert len(set(targets)) == len(targets) == min(wanted, len(allowed))
        one = (part[at : at + 1] for part in (source, relation, time))
        assert reader.candidates(*one, wanted, time[at : at + 1]).target.tolist() == targets


def test_later_item_scores_serve_only_the_queries_from_their_time_on():
    graph, reader, random = opened(2)
    items = ItemScores.fit(reader.log, reader.tables.relations, np.full(23, 12.0))
    source, relation, time = queries(graph, random, 40)
    edges = np.stack([source, relation, random.integers(*reader.rules.targets[relation].T)])
    early, late = reader(edges, time), reader.with_items(items)(edges, time)
    assert not np.array_equal(early[time < 12], late[time < 12], equal_nan=True)
    found = reader.with_later_items(12.0, items)(edges, time)
    np.testing.assert_array_equal(found, np.where(time[:, None] >= 12, late, early))


def test_item_scores_are_ridge_regressions_on_the_edges_known_by_then():
    _, reader, _ = opened(0)
    log, tables = reader.log, reader.tables
    known = tables.relations[log.relation] & (log.time <= 9)
    linked = np.zeros((23, 23))
    linked[log.source[known], log.target[known]] = 1
    for item in np.flatnonzero(linked.any(0)):
        others = linked * (np.arange(23) != item)
        gram = others.T @ others + item_scores.PENALTY * np.eye(23)
        expected = np.linalg.solve(gram, others.T @ linked[:, item])
        weights = (tables.weights[0] * (tables.targets[0] == item)).sum(1)
        found = np.where(tables.row >= 0, weights[tables.row], 0)
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-6)


def test_popular_targets_that_an_earlier_question_found_change_no_candidate():
    graph, reader, random = opened(2)
    source, relation, time = queries(graph, random, 60)
    for at in map(slice, range(60), range(1, 61)):
        asked = source[at], relation[at], time[at] // 4 * 4, 4 + at.start % 2, time[at]
        fresh = replace(reader).candidates(*asked)
        np.testing.assert_array_equal(reader.candidates(*asked).target, fresh.target)
