import itertools
import threading
from collections import Counter
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from heddle.data.graph import Edges, Relation, build_graph
from heddle.data.loader import Loader
from heddle.data.sampler import NeighborSampler
from heddle.dataset.assemble import assemble
from tests.graphs import pipeline_of, random_dataset, random_raw, sampled_edges
from tests.helpers import tensors_in, threads


def triples(graph):
    return list(zip(*(part.tolist() for part in graph.edge_list()), strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_the_graph_holds_every_edge_and_its_reverse(seed):
    raw = random_raw(seed)
    graph = assemble(raw).graph
    expected = Counter()
    for relation, edges in raw.edges.items():
        src, dst = (
            edges.src + graph.start_of(relation.src),
            edges.dst + graph.start_of(relation.dst),
        )
        for s, d in zip(src.tolist(), dst.tolist(), strict=True):
            expected[s, relation, d] += 1
            expected[d, relation.flipped(), s] += relation not in raw.mirrored
    assert Counter((s, graph.relations[r], d) for s, r, d in triples(graph)) == expected


def test_the_order_of_types_relations_and_edges_changes_nothing():
    raw = random_raw()
    edges = {r: Edges(e.src[::-1], e.dst[::-1]) for r, e in reversed(raw.edges.items())}
    other = assemble(replace(raw, nodes=dict(reversed(raw.nodes.items())), edges=edges))
    assert triples(other.graph) == triples(assemble(raw).graph)
    assert other.graph.relations == assemble(raw).graph.relations


def test_a_symmetric_relation_is_its_own_reverse():
    raw, like = random_raw(), Relation("item", "like", "item")
    raw = replace(raw, edges={like: Edges(np.array([0, 1, 2]), np.array([1, 0, 3]))})
    graph = assemble(raw, symmetric=["like"]).graph
    assert sorted(triples(graph)) == [(0, 0, 1), (1, 0, 0), (2, 0, 3), (3, 0, 2)]


@pytest.mark.parametrize("scope", ["total", "relation"])
@pytest.mark.parametrize("fanout", [-1, 0, 1, 3, 10**12])
@pytest.mark.parametrize("seed", range(3))
def test_a_hop_draws_the_fanout_without_replacement(scope, fanout, seed):
    graph = random_dataset(seed).graph
    sampler, nodes = NeighborSampler(graph, [fanout], scope=scope), torch.arange(graph.num_nodes)
    drawn = sampled_edges(sampler, sampler.hop(nodes, fanout, key=seed), nodes)
    assert not Counter(drawn) - Counter(triples(graph))

    def sizes(edges):
        return Counter((d, r if scope == "relation" else None) for _, r, d in edges)

    limit = fanout if fanout >= 0 else 10**9
    assert sizes(drawn) == Counter({k: min(n, limit) for k, n in sizes(triples(graph)).items()})


@pytest.mark.parametrize("vary", ["step", "node"])
def test_every_subset_of_neighbours_is_equally_likely(vary):
    hubs, sources = 3000, {"r": [0, 1], "s": [2, 3, 4, 5, 6]}
    edges = {
        Relation("leaf", name, "hub"): Edges(np.tile(ids, hubs), np.arange(hubs).repeat(len(ids)))
        for name, ids in sources.items()
    }
    sampler = NeighborSampler(build_graph({"hub": hubs, "leaf": 7}, edges), [3], by_relation=False)
    if vary == "step":
        samples = [sampler.sample(torch.tensor([0]), step) for step in range(1500)]
    else:
        samples = [sampler.sample(torch.arange(hubs), 0)]
    picks = torch.cat([sample.blocks[0].bags[1].index for sample in samples]).view(-1, 3)
    counts = Counter(map(tuple, picks.tolist()))
    assert set(counts) == set(itertools.combinations(range(7), 3))
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_a_sample_depends_on_seed_and_step_but_not_on_threads():
    random = np.random.default_rng(0)
    edges = {Relation("n", r, "n"): Edges(*random.integers(5000, size=(2, 30000))) for r in "abc"}
    graph = build_graph({"n": 5000}, edges)

    def draw(count, seed=0, step=0):
        with threads(count):
            sample = NeighborSampler(graph, [4, 3], seed=seed).sample(torch.arange(2000), step)
        return [tensor.tolist() for tensor in tensors_in(sample)]

    assert draw(1) == draw(2) == draw(7)
    assert draw(1, seed=1) != draw(1) != draw(1, step=1)


def test_seeds_outside_the_graph_are_refused():
    with pytest.raises(IndexError, match="holds 31"):
        NeighborSampler(random_dataset().graph, [2]).sample(torch.tensor([31]), 0)


def test_a_batch_maps_global_ids_to_local_ones():
    pipeline = pipeline_of(random_dataset(), num_layers=1)
    batch = pipeline.batch(torch.tensor([2]), 0)
    expected = sorted({2} | {s for s, _, d in triples(pipeline.dataset.graph) if d == 2})
    assert batch.unique_nids.tolist() == expected
    assert batch.global_to_local(torch.tensor(expected[::-1])).tolist()[0] == len(expected) - 1
    with pytest.raises(KeyError):
        batch.global_to_local(torch.tensor([13]))


def test_kept_batches_are_unchanged_and_prefetching_changes_nothing():
    pipeline = pipeline_of(random_dataset(), fanouts=2)
    copies = [deepcopy(batch) for batch in Loader(14, 4, pipeline.batch).batches(range(8))]
    kept = list(Loader(14, 4, pipeline.batch, prefetch=3).batches(range(8)))
    for a, b in zip(tensors_in(kept), tensors_in(copies), strict=True):
        assert torch.equal(a, b)


def test_each_epoch_has_every_item_once_in_a_new_order():
    batches = list(Loader(10, 4, lambda items, _: items).batches(range(6)))
    first, second = torch.cat(batches[:3]).tolist(), torch.cat(batches[3:]).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def test_an_error_in_the_loader_thread_reaches_the_caller_and_ends_the_thread():
    with pytest.raises(ZeroDivisionError):
        list(Loader(10, 1, lambda _, step: 1 / (step - 3), prefetch=2).batches(range(10)))
    assert not [t for t in threading.enumerate() if t.name.startswith("heddle-loader")]
