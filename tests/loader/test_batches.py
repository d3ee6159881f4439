"""PyG's loaders need pyg-lib, so scripts/benchmarks/loaders.py compares with those."""

import pickle

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NeighborLoader as PygLoader
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import is_undirected, subgraph, trim_to_layer

from heddle.loader import LinkNeighborLoader, NeighborLoader
from heddle.ops.cpu.numbering import number_in_order
from tests.loader.pyg_graphs import hops_of, random_graph, stores, walk

TIMED = "node", "edge"


def star(edges=6, **attributes):
    """Every other node has an edge to node 0."""
    edge_index = torch.stack([torch.arange(1, edges + 1), torch.zeros(edges, dtype=torch.int64)])
    return Data(edge_index=edge_index, num_nodes=edges + 1, **attributes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("timed", [None, "disjoint", "node", "edge"])
def test_a_batch_is_what_a_plain_walk_finds(seed, hetero, timed):
    torch.manual_seed(seed)
    data, seeds, has_times = random_graph(hetero, timed), torch.randperm(14)[:4], timed in TIMED
    choices = torch.tensor([-1, 0, 1, 2] if has_times else [-1, -1, 0])
    fanouts = {
        name: choices[torch.randint(len(choices), (3,))].tolist() for name in stores(data)[1]
    }
    times = torch.randint(60, (4,)) if has_times else None
    (batch,) = NeighborLoader(
        data,
        fanouts if hetero else fanouts["a", "to", "a"],
        ("a", seeds) if hetero else seeds,
        times,
        disjoint=timed == "disjoint",
        time_attr="time" if has_times else None,
        temporal_strategy="last",
        batch_size=4,
    )
    assert hops_of(batch, data) == walk(data, seeds, fanouts, times, disjoint=bool(timed))
    own = stores(batch)[0]["a"]
    assert own.batch_size == 4 and torch.equal(own.n_id[:4], seeds)


@pytest.mark.parametrize("bound", [90, 10**12])
def test_numbering_agrees_with_a_dictionary(bound):
    known, met = torch.randint(50, (20,)), [torch.randint(90, (n,)) for n in (0, 70, 200)]
    keys = known.tolist()
    for key in torch.cat(met).tolist():
        keys += [key] * (key not in keys)
    found, numbers = number_in_order(known.numpy(), [part.numpy() for part in met], bound)
    assert found.tolist() == keys
    assert [part.tolist() for part in numbers] == [list(map(keys.index, m.tolist())) for m in met]


@pytest.mark.parametrize(
    ("options", "fanout", "expected"),
    [
        ({}, 2, [1 / 3] * 6),
        ({"replace": True}, 12, [2] * 6),
        ({"weight_attr": "weight"}, 1, [0, 0.1, 0.1, 0.2, 0.2, 0.4]),
        ({"weight_attr": "weight", "replace": True}, 5, [0, 0.5, 0.5, 1, 1, 2]),
        ({"time_attr": "edge_time"}, 1, [1 / 4] * 4 + [0, 0]),
        ({"time_attr": "edge_time", "replace": True}, 4, [1] * 4 + [0, 0]),
    ],
)
def test_each_subgraph_draws_by_the_right_odds(options, fanout, expected):
    data = star(weight=torch.tensor([0.0, 1, 1, 2, 2, 4]), edge_time=torch.arange(6))
    seeds = torch.zeros(8000, dtype=torch.int64)
    times = seeds + 3 if "time_attr" in options else None
    (batch,) = NeighborLoader(
        data, [fanout], seeds, times, disjoint=True, batch_size=8000, **options
    )
    assert (batch.e_id.bincount(minlength=6) / 8000).tolist() == pytest.approx(expected, rel=0.1)


def test_draws_follow_torchs_seed_and_differ_between_epochs():
    loader = NeighborLoader(star(40), [5], torch.tensor([0]))

    def epochs(seed):
        torch.manual_seed(seed)
        return [batch.e_id.tolist() for _ in range(2) for batch in loader]

    assert epochs(1) == epochs(1) != epochs(2) and epochs(1)[0] != epochs(1)[1]


def test_times_in_nanoseconds_are_not_rounded():
    now = 1_700_000_000 * 10**9
    data, seeds = star(edge_time=now + torch.arange(6)), torch.tensor([0])
    (batch,) = NeighborLoader(data, [-1], seeds, seeds + now + 1, time_attr="edge_time")
    assert batch.e_id.tolist() == [0, 1]


def test_a_seed_without_a_given_time_has_its_own():
    data = star(time=torch.tensor([3, 1, 9, 3, 4, 0, 7]))
    (batch,) = NeighborLoader(data, [-1], torch.tensor([0]), time_attr="time")
    assert sorted(batch.n_id.tolist()) == [0, 1, 3, 5]


def test_a_repeated_seed_gets_its_neighbours_each_time():
    (batch,) = NeighborLoader(star(2), [-1], torch.tensor([0, 0, 1]), batch_size=3)
    assert batch.n_id.tolist() == [0, 0, 1, 2]
    assert batch.edge_index.tolist() == [[2, 3, 2, 3], [0, 0, 1, 1]]


def test_a_trimmed_model_gives_the_outputs_of_the_whole_graph():
    data, convs = random_graph(False), [SAGEConv(3, 3) for _ in range(2)]
    expected = convs[1](convs[0](data.x, data.edge_index), data.edge_index)
    for batch in NeighborLoader(data, [-1, -1], batch_size=5, shuffle=True):
        x, edges, counts = batch.x, batch.edge_index, batch.num_sampled_nodes
        for layer, conv in enumerate(convs):
            x, edges, _ = trim_to_layer(layer, counts, batch.num_sampled_edges, x, edges)
            x = conv(x, edges)
        torch.testing.assert_close(x[: batch.batch_size], expected[batch.input_id])


def test_induced_and_bidirectional_subgraphs():
    data = random_graph(False)
    for batch in NeighborLoader(data, [2], subgraph_type="induced", batch_size=3, replace=True):
        inside = subgraph(batch.n_id, data.edge_index, return_edge_mask=True)[2]
        assert sorted(batch.e_id.tolist()) == inside.nonzero().flatten().tolist()
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    for graph, seeds in ((data, None), (random_graph(True), "a")):
        batch = NeighborLoader(graph, [2], seeds, subgraph_type="bidirectional")([0, 1, 2])
        assert is_undirected(stores(batch)[1]["a", "to", "a"].edge_index)


@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_links_and_their_negatives(hetero, disjoint, mode):
    data, pairs = random_graph(hetero), torch.randint(9, (2, 7))
    name, negatives = ("a", "to", "b" if hetero else "a"), {"mode": mode, "amount": 2}
    links = (name, pairs) if hetero else pairs
    options = {"neg_sampling": negatives, "disjoint": disjoint, "batch_size": 4, "shuffle": True}
    for batch in LinkNeighborLoader(data, [2, 2], links, **options):
        nodes, edges = stores(batch)
        src, dst, own = nodes[name[0]], nodes[name[2]], edges[name]
        count = len(own.input_id)
        if mode == "binary":
            ends = own.edge_label_index[:, :count]
            assert own.edge_label.tolist() == [1] * count + [0] * 2 * count
        else:
            ends = src.src_index, dst.dst_pos_index
            assert dst.dst_neg_index.shape == (count, 2)
        found = torch.stack([src.n_id[ends[0]], dst.n_id[ends[1]]])
        assert torch.equal(found, pairs[:, own.input_id])


def test_other_attributes_and_transforms():
    data = random_graph(False)
    data.edge_index = EdgeIndex(data.edge_index, sparse_size=(14, 14))
    data.counts, data.name, data.scale = torch.arange(14).numpy(), "mine", torch.ones(2)
    data.x.requires_grad_()
    loader = NeighborLoader(
        data, [-1], transform=lambda batch: (batch, "seen"), transform_sampler_output=lambda s: s
    )
    batch, mark = loader([3, 5])
    assert isinstance(loader, PygLoader) and mark == "seen"
    assert torch.equal(batch.counts, batch.n_id) and batch.name == "mine" and len(batch.scale) == 2
    batch.x.sum().backward()
    assert data.x.grad[:, 0].nonzero().flatten().tolist() == sorted(batch.n_id.tolist())


def test_the_memory_of_large_features_is_used_again_only_when_it_is_free():
    data = star(x=torch.randn(7, 300_000))
    loader = NeighborLoader(data, [3], torch.tensor([0]))
    first = loader([0])
    address, kept, node = first.x.data_ptr(), first.x[1].detach(), first.n_id[1]
    del first
    assert all(loader([0]).x.data_ptr() != address for _ in range(3))
    assert torch.equal(kept, data.x[node])
    del kept
    last = loader([0])
    assert last.x.data_ptr() == address and torch.equal(last.x, data.x[last.n_id])


def test_types_without_attributes_or_edges():
    data = HeteroData()
    data["a"].num_nodes, data["alone"].x = 3, torch.ones(2, 1)
    data["b", "to", "a"].edge_index = torch.tensor([[7, 2], [1, 1]])
    data["a", "to", "a"].edge_index = torch.empty(2, 0, dtype=torch.int64)
    batch = NeighborLoader(data, [-1, 2], "a")([1])
    assert batch["b"].n_id.tolist() == [7, 2] and batch["alone"].x.shape == (0, 1)
    assert batch["a"].num_nodes == 1 and batch["a", "to", "a"].num_sampled_edges == [0, 0]


@pytest.mark.parametrize("filter_per_worker", [False, True])
def test_workers_give_the_same_batches(filter_per_worker):
    data = random_graph(True)
    alone = NeighborLoader(data, [-1, -1], "a", batch_size=4)
    options = {"num_workers": 1, "persistent_workers": True, "filter_per_worker": filter_per_worker}
    copied = pickle.loads(pickle.dumps(alone.node_sampler))  # As a spawned worker gets it.
    loader = NeighborLoader(data, [-1, -1], "a", batch_size=4, neighbor_sampler=copied, **options)
    for _ in range(2):
        assert [hops_of(batch, data) for batch in loader] == [hops_of(b, data) for b in alone]


@pytest.mark.parametrize(
    ("attributes", "options", "message"),
    [
        ({"adj_t": torch.eye(7)}, {}, "adj_t is not supported"),
        ({}, {"time_attr": "when"}, "time_attr 'when' must be an attribute"),
        ({}, {"weight_attr": "w"}, "no edges have weight_attr 'w'"),
        ({"w": -torch.ones(6)}, {"weight_attr": "w"}, "must be finite, and not negative"),
        ({"w": torch.ones(6, 2)}, {"weight_attr": "w"}, "weight_attr 'w' .* one number"),
        ({"t": torch.ones(6) * torch.nan}, {"time_attr": "t"}, "must not hold NaN"),
        ({"t": torch.ones(6)}, {"time_attr": "t"}, "give input_time"),
        ({}, {"temporal_strategy": "first"}, "temporal_strategy is uniform or last"),
        ({}, {"subgraph_type": "induced", "disjoint": True}, "induced does not go with disjoint"),
        ({}, {"input_nodes": torch.tensor([7])}, "seeds in the graph holds 7"),
        ({"num_nodes": 3}, {}, "edge_index of the graph holds 6"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(attributes, options, message):
    with pytest.raises((ValueError, IndexError), match=message):
        list(NeighborLoader(star().update(attributes), [2], **options))


def test_a_feature_store_is_refused():
    with pytest.raises(ValueError, match="FeatureStore and GraphStore are not supported"):
        NeighborLoader((star(), star()), [2])
