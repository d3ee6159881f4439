"""Small random PyG graphs, and a plain walk through them."""

import itertools

import torch
from torch_geometric.data import Data, HeteroData

SIZES = {"a": 14, "b": 9}


def random_graph(hetero, timed=None):
    """With repeated edges, loops, and nodes without edges. No two times of a type are the same."""
    sizes, data = (SIZES, HeteroData()) if hetero else ({"a": SIZES["a"]}, Data())
    for name, size in sizes.items():
        store = data[name] if hetero else data
        store.x = torch.randn(size, 3)
        store.time = torch.randperm(60)[:size] if timed == "node" else None
    for src, dst in itertools.product(sizes, repeat=2):
        store, count = data[src, "to", dst] if hetero else data, int(torch.randint(20, 40, ()))
        store.edge_index = torch.stack([torch.randint(sizes[end], (count,)) for end in (src, dst)])
        store.edge_attr = torch.randn(count, 2)
        if timed == "edge":
            store.time = torch.randperm(60)[:count]
    return data


def stores(data):
    """By node type and by edge type, also for a `Data`."""
    if isinstance(data, HeteroData):
        return dict(data.node_items()), dict(data.edge_items())
    return {"a": data}, {("a", "to", "a"): data}


def walk(data, seeds, fanouts, times=None, disjoint=False):
    """For each hop the new (type, subgraph, node) and the (edge type, subgraph, edge) it takes.

    A fanout other than -1 takes the latest edges.
    """
    node_stores, edge_stores = stores(data)
    nodes = [{("a", at * disjoint, int(seed)) for at, seed in enumerate(seeds)}]
    edges = []
    for hop in range(len(next(iter(fanouts.values())))):
        edges.append(set())
        met = set()
        for (kind, group, node), (name, store) in itertools.product(nodes[-1], edge_stores.items()):
            src, dst = store.edge_index.tolist()
            found = [e for e in range(len(dst)) if name[2] == kind and dst[e] == node]
            if times is not None:
                of_nodes = "time" in node_stores[name[0]] and len(node_stores[name[0]].time) < 20
                when = node_stores[name[0]].time[src] if of_nodes else store.time
                found = sorted((e for e in found if when[e] <= times[group]), key=when.__getitem__)
            fanout = fanouts[name][hop]
            for edge in found if fanout < 0 else found[::-1][:fanout]:
                edges[-1].add((name, group, edge))
                met.add((name[0], group, src[edge]))
        nodes.append(met.difference(*nodes))
    return nodes, edges


def hops_of(batch, data):
    """What `walk` gives, read from a batch. It checks that attributes follow their ids."""
    (node_stores, edge_stores), (all_nodes, all_edges) = stores(batch), stores(data)
    hops = len(node_stores["a"].num_sampled_nodes)
    nodes, edges = [set() for _ in range(hops)], [set() for _ in range(hops - 1)]
    groups = {}
    for name, store in node_stores.items():
        assert torch.equal(store.x, all_nodes[name].x[store.n_id])
        groups[name] = store["batch"] if "batch" in store else torch.zeros_like(store.n_id)
        parts = torch.stack([groups[name], store.n_id], 1).split(store.num_sampled_nodes)
        for found, part in zip(nodes, parts, strict=True):
            found |= {(name, *row) for row in part.tolist()}
    for name, store in edge_stores.items():
        row, col = store.edge_index
        ends = torch.stack([node_stores[name[0]].n_id[row], node_stores[name[2]].n_id[col]])
        assert torch.equal(ends, all_edges[name].edge_index[:, store.e_id])
        assert torch.equal(store.edge_attr, all_edges[name].edge_attr[store.e_id])
        assert torch.equal(groups[name[0]][row], groups[name[2]][col])
        parts = torch.stack([groups[name[2]][col], store.e_id], 1).split(store.num_sampled_edges)
        for found, part in zip(edges, parts, strict=True):
            found |= {(name, *row) for row in part.tolist()}
    assert sum(map(len, nodes)) == batch.num_nodes and sum(map(len, edges)) == batch.num_edges
    return nodes, edges
