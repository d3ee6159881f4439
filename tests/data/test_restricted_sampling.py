"""Times, exclusion, recency and weights."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from heddle.data.graph import Edges, Relation, build_graph
from heddle.data.loader import Loader
from heddle.data.sampler import NeighborSampler
from heddle.ops import sampling
from heddle.runtime.errors import HeddleError
from tests.graphs import sampled_edges
from tests.helpers import tensors_in, threads

STRATEGIES = ["uniform", "recent", "weighted"]


def random_graph(seed, timed=True, nodes=8, size=60):
    random = np.random.default_rng(seed)
    edges = {
        Relation(src, name, dst): Edges(
            *random.integers(nodes, size=(2, size)),
            time=random.integers(10, size=size).astype(float) if timed else None,
            weight=random.random(size) ** 4,
        )
        for src, name, dst in ["ara", "asa", "atb", "bua"]
    }
    return build_graph({"a": nodes, "b": nodes}, edges)


def rows_by_hop(sampler, sample, seeds, times):
    """Follow the blocks' local indices: each hop's rows, as node, time and edges."""
    graph, first = sampler.graph, sample.blocks[0]
    nodes = torch.cat(
        [b.roots + start for b, start in zip(first.bags, graph.type_starts, strict=False)]
    )
    ids, hops = None, []
    for block in sample.blocks:  # The nodes come forward from the input layer.
        counts = [len(part) for part in ids] if ids else graph.node_counts
        table = torch.cat(ids) if ids else torch.arange(graph.num_nodes)
        starts = np.cumsum([0, *counts]).tolist()
        roots = torch.cat([b.roots + start for b, start in zip(block.bags, starts, strict=False)])
        nodes = table[roots]
        edges = sampled_edges(sampler, block, torch.arange(len(nodes)), starts)
        hops.insert(0, (nodes.tolist(), roots.tolist(), table.tolist(), edges))
        ids = nodes.split(block.dst_counts)
    assert [hops[0][0][row] for row in sample.seed_rows] == seeds.tolist()
    known = set(zip(sample.seed_rows.tolist(), times.tolist(), strict=True))
    for nodes, roots, table, edges in hops:  # The times go backward from the seeds.
        time = dict(known)
        assert len(time) == len(known) == len(nodes), "a row has exactly one time"
        yield [
            (node, time[row], [(table[s], r) for s, r, d in edges if d == row])
            for row, node in enumerate(nodes)
        ]
        known = {(s, time[d]) for s, _, d in edges} | {(s, time[d]) for d, s in enumerate(roots)}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("scope", ["total", "relation"])
@pytest.mark.parametrize("fanout", [-1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_no_hop_sees_the_future_or_an_excluded_edge(strategy, scope, fanout, seed):
    timed = seed > 0 or strategy == "recent"
    graph = random_graph(seed, timed)
    everything = graph.edge_list()
    edge_time = graph.time.tolist() if timed else [0] * everything.shape[1]
    exclude = everything[:, torch.randperm(everything.shape[1])[:40]]
    banned = set(map(tuple, exclude.T.tolist()))
    seeds = torch.tensor([3, 12, 3, 0, 3])
    times = torch.tensor([2.0, 5, 7, -1, 2] if timed else [0.0] * 5).double()
    sampler = NeighborSampler(graph, [fanout] * 3, scope=scope, strategy=strategy)
    sample = sampler.sample(seeds, 0, times, exclude)
    assert len(set(sample.seed_rows.tolist())) == 3 + timed  # One node at two times is two rows.
    for node, limit, drawn in itertools.chain(*rows_by_hop(sampler, sample, seeds, times)):
        allowed = [
            (t, s, r)
            for (s, r, d), t in zip(everything.T.tolist(), edge_time, strict=True)
            if d == node and t <= limit and (s, r, d) not in banned
        ]
        for group in range(4) if scope == "relation" else [None]:
            pool = sorted((e for e in allowed if group in (None, e[2])), reverse=True)
            own = Counter(edge for edge in drawn if group in (None, edge[1]))
            count = len(pool) if fanout < 0 else min(fanout, len(pool))
            assert own.total() == count
            if strategy == "recent" and count:
                assert not Counter(e[1:] for e in pool if e[0] > pool[count - 1][0]) - own
                pool = [e for e in pool if e[0] >= pool[count - 1][0]]
            assert not own - Counter(edge[1:] for edge in pool)


@pytest.mark.parametrize(
    ("strategy", "weights"),
    [("uniform", [1, 1, 1, 1]), ("weighted", [1, 2, 3, 6]), ("weighted", [1, 2, 3, 3000])],
)
def test_draws_follow_the_weights_among_the_allowed_edges(strategy, weights):
    """Leaf 4 is excluded and leaf 5 lies in the future, though they weigh the most."""
    hubs, all_weights = 6000, np.array([*weights, 50, 50], float)
    edges = {}
    for name, leaves in {"r": [0, 4, 1], "s": [2, 3, 5]}.items():
        src, dst = np.tile(leaves, hubs), np.arange(hubs).repeat(3)
        edges[Relation("leaf", name, "hub")] = Edges(src, dst, src * 1.0, all_weights[src])
    graph = build_graph({"hub": hubs, "leaf": 6}, edges)
    seeds = torch.arange(hubs)
    exclude = torch.stack([torch.full((hubs,), hubs + 4), seeds * 0, seeds])
    sampler = NeighborSampler(graph, [2], strategy=strategy, by_relation=False)
    sample = sampler.sample(seeds, 0, torch.full((hubs,), 4.5), exclude)
    counts = Counter(map(frozenset, sample.blocks[0].bags[1].index.view(-1, 2).tolist()))
    expected, total = Counter(), sum(weights)
    for a, b in itertools.permutations(range(4), 2):
        expected[frozenset((a, b))] += hubs * weights[a] / total * weights[b] / (total - weights[a])
    assert counts.keys() <= expected.keys()
    common = [pair for pair in expected if expected[pair] > 5]
    seen, wanted = (np.array([c[pair] for pair in common]) for c in (counts, expected))
    assert chisquare(seen, wanted * seen.sum() / wanted.sum()).pvalue > 0.001


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_thread_count_changes_nothing(strategy):
    graph = random_graph(0, nodes=2000, size=20_000)
    times, samples = torch.randint(10, (1500,)).double(), []
    for count in (1, 5):
        with threads(count):
            sampler = NeighborSampler(graph, [3, 3], strategy=strategy)
            samples.append(sampler.sample(torch.arange(1500), 0, times, graph.edge_list()[:, ::7]))
    assert all(torch.equal(*pair) for pair in zip(*map(tensors_in, samples), strict=True))


def test_a_sequential_model_reads_neighbours_oldest_first():
    edges = {
        Relation("n", "r", "n"): Edges(np.array([1, 2]), np.zeros(2, int), np.array([9.0, 1])),
        Relation("n", "s", "n"): Edges(np.array([3, 4]), np.zeros(2, int), np.array([5.0, 0])),
    }
    sampler = NeighborSampler(
        build_graph({"n": 5}, edges), [-1], by_relation=False, oldest_first=True
    )
    assert sampler.sample(torch.tensor([0]), 0).blocks[0].bags[0].index.tolist() == [4, 2, 3, 1]


def test_recent_needs_times():
    with pytest.raises(HeddleError, match="needs edges with a `time`"):
        NeighborSampler(random_graph(0, timed=False), [2], strategy="recent")


def test_a_window_keeps_a_batch_together_and_loses_no_item():
    batches = list(Loader(103, 5, lambda items, _: items, window=2).batches(range(21)))
    assert sorted(torch.cat(batches).tolist()) == list(range(103))
    starts = [int(batch.min()) // 10 for batch in batches]
    assert starts == [int(batch.max()) // 10 for batch in batches] and starts != sorted(starts)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("scope", ["total", "relation"])
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_the_kernels_draw_what_the_code_for_any_device_draws(strategy, scope, fixed, seed):
    """With tied times, repeated edges, isolated nodes, and more edges to a node than the bitmap of
    a draw holds. Each edge's id is its position."""
    nodes, size = [(8, 60), (50, 30), (2, 9000), (30, 900)][seed % 4]
    graph = random_graph(seed, seed % 3 > 0 or strategy == "recent", nodes, size)
    if graph.time is not None and seed % 2:
        graph.time[graph.edge_list()[1] == 1] = -torch.inf  # A relation without times.
    seeds, fanouts = torch.randint(2 * nodes, (7,)), [[3, 1], [0, 2], [25, -1], [6, 70]][seed // 3]
    times = torch.randint(-1, 10, (7,)).double() if seed % 5 else None
    exclude = graph.edge_list()[:, ::5][:, :30] if seed != 6 else None
    if exclude is not None:
        exclude[1, ::4] = 3  # Mostly edges that the graph lacks.
    options = {"by_relation": seed % 2 == 0, "oldest_first": seed % 4 == 1, "seed": seed}
    options |= {"fixed": fixed, "with_edges": fixed or seed % 2 == 1}
    keys = torch.randint(-(2**63), 2**63 - 1, (2 * nodes,))
    graph = replace(graph, node_key=keys, edge_id=torch.arange(len(graph.source)))
    sampler = NeighborSampler(graph, fanouts, scope=scope, strategy=strategy, **options)
    fast = sampler.sample(seeds, 3, times, exclude)
    sampler._code = sampling
    plain = sampler.sample(seeds, 3, times, exclude)
    torch.testing.assert_close(list(tensors_in(plain)), list(tensors_in(fast)), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("scope", ["total", "relation"])
@pytest.mark.parametrize("code", [None, sampling])
def test_a_fixed_draw_follows_neither_node_numbers_nor_later_edges(strategy, scope, code):
    """The newer graph has a node before all others, and later edges. Some of those give a node its
    first edge of a relation."""
    random, nodes, size, drawn = np.random.default_rng(0), 30, 300, []
    keys, tables = torch.randint(2**62, (nodes + 1,)), {}
    for number, name in enumerate("qrs"):
        time = random.integers(20 if name == "q" else 5, size=size).astype(float)
        values = {"time": time, "weight": random.random(size) ** 4}
        values["row"] = number * size + np.arange(size)
        tables[Relation("n", name, "n")] = Edges(*random.integers(nodes, size=(2, size)), **values)
    tables[Relation("n", "untimed", "n")] = replace(tables[Relation("n", "s", "n")], time=None)
    older = {r: own if own.time is None else own.take(own.time <= 2) for r, own in tables.items()}
    newer = {r: replace(own, src=own.src + 1, dst=own.dst + 1) for r, own in tables.items()}
    for edges, first in ((older, 0), (newer, 1)):
        graph = replace(build_graph({"n": nodes + first}, edges), node_key=keys[1 - first :])
        options = {"scope": scope, "strategy": strategy, "fixed": True, "with_edges": True}
        sampler = NeighborSampler(graph, [2, 2], **options)
        sampler._code = code or sampler._code
        sample = sampler.sample(torch.arange(nodes) + first, 0, torch.full((nodes,), 2.0))
        drawn.append([block.bags[0].edges.ids.tolist() for block in sample.blocks])
    assert drawn[0] == drawn[1] and len(drawn[0][1]) >= 2 * nodes
