"""`model=pyg`: each of PyG's layers is right on sampled blocks, or is refused."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import conv as pyg

from heddle.dataset.assemble import assemble
from heddle.engine.layerwise import Inference
from heddle.runtime.errors import HeddleError
from heddle.testing import check_layer, example_graph
from tests.graphs import pipeline_of, random_dataset
from tests.helpers import assert_close

WIDTH = 4
BY_HAND = {
    "GraphConv": lambda _: pyg.GraphConv(WIDTH, WIDTH),
    "GINConv": lambda _: pyg.GINConv(
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    ),
    "GATv2Conv": lambda edge_dim: pyg.GATv2Conv(
        WIDTH, WIDTH, heads=2, concat=False, add_self_loops=False, edge_dim=edge_dim
    ),
    "TransformerConv": lambda edge_dim: pyg.TransformerConv(
        WIDTH, WIDTH, heads=2, concat=False, edge_dim=edge_dim
    ),
}
ATTENTION = ["GATv2Conv", "TransformerConv"]
ACCEPTED = """CGConv EdgeConv FastRGCNConv FeaStConv FiLMConv GATConv GATv2Conv GENConv GINConv
GINEConv GMMConv GeneralConv GraphConv LEConv MFConv NNConv RGCNConv ResGatedGraphConv SAGEConv
SimpleConv TransformerConv WLConvContinuous""".split()  # noqa: SIM905


def whole_relation(raw, relation):
    """Its `edge_index` and `edge_attr`. Each table of the source type has columns of its own."""
    edges = raw.edges[relation.flipped()].flipped() if relation.reverse else raw.edges[relation]
    columns = [
        table.dense if name == relation.name else torch.zeros(len(edges), table.dense.shape[1])
        for name, table in raw.edge_tables.items()
        if relation.src in ("user", "item")
    ]
    edge_index = torch.stack([torch.from_numpy(edges.src), torch.from_numpy(edges.dst)])
    return edge_index, torch.cat(columns, dim=1) if columns else None


def by_hand(name, model, raw, graph):
    types = graph.node_types
    h = [
        encoder.embedding.weight if raw.nodes[t].dense is None else raw.nodes[t].dense
        for t, encoder in zip(types, model.encoders, strict=True)
    ]
    for number, layer in enumerate(model.layers):
        h = [rows.relu() for rows in h] if number else h
        out = [x @ w + b for x, w, b in zip(h, layer.root.weight, layer.root.bias, strict=True)]
        h = [project(x) for project, x in zip(layer.project, h, strict=True)]
        for at, (relation, ours) in enumerate(zip(graph.relations, layer.convs, strict=True)):
            src, dst = types.index(relation.src), types.index(relation.dst)
            edge_index, attr = whole_relation(raw, relation)
            conv = BY_HAND[name](None if attr is None else attr.shape[1])
            conv.load_state_dict(ours.conv.state_dict())
            extra = [attr] if name in ATTENTION else []
            out[dst] = out[dst] + conv((h[src], h[dst]), edge_index, *extra)
            if attr is not None and name not in ATTENTION:
                means = pyg.SimpleConv("mean").aggr_module(attr, edge_index[1], None, len(h[dst]))
                own = at - sum(graph.relation_counts[:src])
                out[dst] = out[dst] + means @ model.edge_terms[number].weights()[src][own]
        h = out
    return torch.cat(h)


@pytest.mark.parametrize("name", BY_HAND)
@pytest.mark.parametrize("edge_features", [False, True])
def test_a_layer_gives_what_it_gives_by_hand_on_the_whole_graph(name, edge_features):
    raw = example_graph(edge_features)
    heads = 2 if name in ATTENTION else 1
    pipeline = pipeline_of(assemble(raw), kind="pyg", layer=name, heads=heads)
    expected = by_hand(name, pipeline.model, raw, pipeline.dataset.graph)
    seeds = torch.tensor([17, 3, 7, 3, 8, 12])
    assert_close(pipeline.model(pipeline.batch(seeds, 0)), expected[seeds])
    assert_close(Inference(pipeline, chunk_edges=60)(torch.arange(len(expected))), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCEPTED)
def test_an_accepted_layer_keeps_the_contract(name):
    check_layer(name)


def test_every_other_layer_is_refused_by_name():
    dataset = random_dataset()
    for name in sorted({*pyg.__all__} - {*ACCEPTED, "MessagePassing"}):
        with pytest.raises(HeddleError, match=f"model.layer={name}: it .*Choose one such as"):
            pipeline_of(dataset, kind="pyg", layer=name)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("GATConv", {"layer_options": {"add_self_loops": True}}, "on their numbering"),
        ("SAGEConv", {"layer_options": {"aggr": "lstm"}}, "depends on the other nodes"),
        ("GraphConv", {"layer_options": {"flow": "target_to_source"}}, "does not work as a"),
        ("GATConv", {"heads": 2, "layer_options": {"concat": True}}, "gives the shape"),
        ("GENConv", {"layer_options": {"norm": "batch"}}, "use model.norm=true"),
        ("GraphConv", {"layer_options": {"agr": "max"}}, "'agr'.*Check model.layer_options"),
        ("GraphConv", {"heads": 2}, "has no heads"),
        ("GatV2Conv", {}, "Did you mean 'GATv2Conv'"),
        ("my.Layer", {}, "use model=custom"),
        (None, {}, "needs model.layer"),
    ],
)
def test_options_that_would_be_wrong_on_a_block_are_refused(name, keys, message):
    with pytest.raises(HeddleError, match=message):
        pipeline_of(random_dataset(), kind="pyg", layer=name, **keys)
