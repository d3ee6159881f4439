"""`rgat` and `hgt` beyond test_models.py: edge features, PyG's layers, and what they keep."""

from copy import deepcopy
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch_geometric.nn import GATConv, HGTConv

from heddle.data.dataset import RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.dataset.assemble import assemble
from heddle.engine import footprint
from heddle.models.hgt import HGTLayer
from heddle.models.registry import ModelSettings
from heddle.models.rgat import RGATLayer
from heddle.runtime.errors import HeddleError
from heddle.testing import check_layer, example_graph
from tests.graphs import pipeline_of, random_dataset
from tests.helpers import assert_close
from tests.models.oracle import attended_node

each_model = pytest.mark.parametrize("kind", ["rgat", "hgt"])


def first_layer(dataset, **model):
    """With its arguments on the whole graph."""
    pipeline, given = pipeline_of(dataset, **model), []
    layer = pipeline.model.layers[0]
    with layer.register_forward_pre_hook(lambda _, arguments: given.extend(arguments)):
        pipeline.model(pipeline.batch(torch.arange(dataset.graph.num_nodes), 0))
    return layer, [rows.detach().requires_grad_() for rows in given[0]], given[1]


def assert_same_gradients(out, ours, expected, theirs):
    assert_close(out, expected)
    grad = torch.randn_like(out)
    found = torch.autograd.grad(out, ours, grad)
    wanted = torch.autograd.grad(expected, theirs, grad.to(expected), materialize_grads=True)
    for actual, want in zip(found, wanted, strict=True):
        assert_close(actual, want)


@each_model
def test_edge_features_join_keys_and_values(kind):
    layer, sources, block = first_layer(assemble(example_graph(True)), kind=kind, heads=2)
    attrs = [bags.edge_attr.requires_grad_() for bags in block.bags if bags.edge_attr is not None]
    wide, into = deepcopy(layer).double(), [[[] for _ in rows] for rows in sources]
    for relation, edges in enumerate(layer.relation_edges(block)):
        own = relation - sum(layer.shape.segments()[: edges.src_type])
        for number, (j, i) in enumerate(edges.edge_index.T.tolist()):
            extra = [] if edges.edge_attr is None else [edges.edge_attr[number]]
            row = torch.cat([sources[edges.src_type][j], *extra]).double()
            into[edges.dst_type][i].append((edges.src_type, own, row))
    expected = [
        attended_node(wide, t, sources[t][i].double(), edges)
        for t, nodes in enumerate(into)
        for i, edges in enumerate(nodes)
    ]
    assert attrs
    assert_same_gradients(
        *(layer(sources, block), [*sources, *attrs, *layer.parameters()]),
        *(torch.stack(expected), [*sources, *attrs, *wide.parameters()]),
    )


def test_hgt_is_pygs_hgtconv():
    """Users are wider than the output, and so have no gate. The other types have one."""
    dataset = random_dataset()
    layer, sources, block = first_layer(dataset, kind="hgt", heads=2, hidden_channels=6)
    types = dataset.graph.node_types
    keys = [(r.src, f"r{number}", r.dst) for number, r in enumerate(dataset.graph.relations)]
    widths = dict(zip(types, layer.shape.in_channels, strict=True))
    theirs = HGTConv(widths, 6, (types, keys), heads=2)
    weights = {
        f"{name}_rel.weight": torch.cat([own.relation for own in maps], dim=1).flatten(0, 1)
        for name, maps in (("k", layer.keys), ("v", layer.values))
    }
    for key, prior in zip(keys, torch.cat(list(layer.priors), dim=1).T, strict=True):
        weights[f"p_rel.{'__'.join(key)}"] = prior[None]
    for t, name in enumerate(types):
        k, q, v, skip = layer.keys[t], layer.query, layer.values[t], layer.skips[t]
        weights |= {
            f"kqv_lin.lins.{name}.weight": torch.cat([k.weight, q.weight[t], v.weight], dim=1).T,
            f"kqv_lin.lins.{name}.bias": torch.cat([k.bias, q.bias[t], v.bias]),
            f"out_lin.lins.{name}.weight": layer.out.weight[t].T,
            f"out_lin.lins.{name}.bias": layer.out.bias[t],
            f"skip.{name}": skip if skip.dim() == 1 else torch.ones(1),
        }
        if skip.dim() == 2:
            torch.nn.init.zeros_(skip)
    edges = {k: e.edge_index for k, e in zip(keys, layer.relation_edges(block), strict=True)}
    rows = dict(zip(types, sources, strict=True))
    expected = torch.func.functional_call(theirs, weights, (rows, edges), strict=True)
    assert [own.dim() for own in layer.skips] == [1, 1, 1, 2] and "user" in expected
    out = dict(zip(types, layer(sources, block).split(block.dst_counts), strict=True))
    leaves = [*sources, *(p for n, p in layer.named_parameters() if "skips" not in n)]
    assert_same_gradients(
        *(torch.cat([out[name] for name in expected]), leaves),
        *(torch.cat(list(expected.values())), leaves),
    )


def one_relation(edges, width):
    relation, ends = Relation("n", "r", "n"), np.random.default_rng(0).integers(20, size=(2, edges))
    nodes = {"n": RawNodes(20, dense=torch.randn(20, width))}
    return assemble(RawGraph(nodes, {relation: Edges(*ends)}, None, mirrored=frozenset([relation])))


def test_rgat_on_one_relation_is_pygs_gatconv():
    layer, (x,), block = first_layer(one_relation(60, 5), kind="rgat", heads=2)
    for bias in (layer.root.bias, layer.of_relation[0]):
        torch.nn.init.zeros_(bias)
    theirs = GATConv((5, 5), 2, heads=2, add_self_loops=False, residual=True, bias=False)
    weights = {
        "lin_src.weight": layer.weights.by_type[0][0].T,
        "lin_dst.weight": layer.root.weight[0].T,
        "res.weight": layer.root.weight[0].T,
        "att_src": layer.of_message[0],
        "att_dst": layer.of_destination[0],
    }
    (edges,) = layer.relation_edges(block)
    expected = torch.func.functional_call(theirs, weights, ((x, x), edges.edge_index))
    leaves = [x, layer.weights.by_type[0], layer.of_message[0], layer.of_destination[0]]
    assert_same_gradients(layer([x], block), leaves, expected, leaves)


@each_model
def test_no_tensor_has_a_row_for_each_edge(kind):
    layer, sources, block = first_layer(one_relation(5000, 64), kind=kind, hidden_channels=64)
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(sources, block).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 4 * 5000 * layer.heads <= largest < 4 * 5000 * 64 / 4


@each_model
def test_the_estimate_of_memory_counts_no_row_for_an_edge(kind):
    pipeline = pipeline_of(one_relation(400, 32), kind=kind, hidden_channels=32, num_layers=3)
    cost = footprint.layer_costs(pipeline.model, (20,))[1]
    assert cost.edge - footprint.INDEX_BYTES == 2 * 4 * 4, "a score and a weight for each head"


@pytest.mark.parametrize("layer", [RGATLayer, HGTLayer])
def test_the_contract_holds_where_the_heads_do_not_divide_the_width(layer):
    check_layer(layer, heads=3, channels=16)


def test_each_kind_has_its_own_default_of_heads():
    def heads(**model):
        return pipeline_of(random_dataset(), **model).model.layers[0].heads

    assert (heads(kind="rgat"), heads(kind="hgt"), heads(kind="hgt", heads=1)) == (4, 4, 1)
    assert asdict(ModelSettings(heads=1)) == asdict(ModelSettings()), "as stored runs spell it"
    with pytest.raises(HeddleError, match="Add model=rgat or model=hgt"):
        ModelSettings(heads=2)
