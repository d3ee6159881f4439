import io

import pytest
import torch
import torch_geometric
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric import nn as pyg
from torch_geometric.utils import add_self_loops

from heddle.data.dataset import RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.dataset.assemble import assemble
from heddle.models import RGCNConv
from tests.graphs import pipeline_of
from tests.helpers import assert_close, tensors_in


@pytest.fixture(autouse=True)
def mean_within_each_relation(monkeypatch):
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", False)


def assert_same_as_pyg(x, arguments, options, backend, num_dst=10, edges=60, dtype=torch.int64):
    theirs = pyg.RGCNConv(*arguments, **options).double()
    ours = RGCNConv(*arguments, **options, backend=backend).double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    edge_index = torch.stack([torch.randint(10, (edges,)), torch.randint(num_dst, (edges,))])
    edge_type = torch.tensor([3, 1])[torch.randint(2, (edges,))]  # 0, 2 and 4 are empty.
    out, expected = (
        ours(x, edge_index.to(dtype), edge_type.to(dtype)),
        theirs(x, edge_index, edge_type),
    )
    assert_close(out, expected)
    inputs, grad = [t for t in tensors_in([x]) if t.requires_grad], torch.randn_like(out)
    for actual, wanted in zip(
        torch.autograd.grad(out, [*inputs, *ours.parameters()], grad),
        torch.autograd.grad(expected, [*inputs, *theirs.parameters()], grad),
        strict=True,
    ):
        assert_close(actual, wanted)


def features(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("backend", ["grouped", "nested", "loop"])
@pytest.mark.parametrize("aggr", ["mean", "add", "max"])
@pytest.mark.parametrize("options", [{}, {"num_bases": 2}, {"num_blocks": 2}])
def test_rgcn_conv(backend, aggr, options):
    options = options | {"aggr": aggr}
    assert_same_as_pyg(features(10, 6), (6, 4, 5), options, backend)
    assert_same_as_pyg((features(10, 6), features(7, 3)), ((6, 3), 4, 5), options, backend, 7)
    # More bags than sources, so the sources are transformed first.
    assert_same_as_pyg((features(10, 6), features(80, 6)), (6, 4, 5), options, backend, 80, 400)


@pytest.mark.parametrize("backend", ["grouped", "nested", "loop"])
@pytest.mark.parametrize("options", [{}, {"num_bases": 2}, {"root_weight": False, "bias": False}])
@pytest.mark.parametrize("x", [None, torch.arange(10).flip(0)])
def test_rgcn_conv_without_features_and_with_int32_ids(backend, options, x):
    assert_same_as_pyg(x, (10, 4, 5), options, backend, dtype=torch.int32)


def test_rgcn_conv_without_edges_and_with_reversed_flow():
    assert_same_as_pyg(features(10, 6), (6, 4, 5), {}, "auto", edges=0)
    assert_same_as_pyg(features(10, 6), (6, 4, 5), {"flow": "target_to_source"}, "auto")


@pytest.mark.parametrize(
    ("options", "one_hot"),
    [({}, False), ({"num_blocks": 2, "aggr": "max"}, False), ({"num_bases": 2}, True)],
)
def test_rgcn_conv_is_exported_for_any_number_of_nodes_and_edges(options, one_hot):
    def graph(nodes, edges):
        x = torch.randint(6, (nodes,)) if one_hot else torch.randn(nodes, 6)
        return x, torch.randint(nodes, (2, edges)), torch.randint(5, (edges,))

    conv, (nodes, edges) = RGCNConv(6, 4, 5, **options), torch.export.dims("nodes", "edges")
    shapes = {0: nodes}, {1: edges}, {0: edges}
    saved = io.BytesIO()
    torch.export.save(torch.export.export(conv, graph(10, 30), dynamic_shapes=shapes), saved)
    exported = torch.export.load(saved).module()
    for other in (graph(3, 200), graph(50, 7), graph(1, 1), graph(4, 0)):
        assert_close(exported(*other), conv(*other))


def test_rgcn_conv_compiles_whole():
    conv = RGCNConv(6, 4, 5).double()
    compiled = torch.compile(conv, fullgraph=True, dynamic=True, backend="aot_eager")
    graph = features(10, 6), torch.randint(10, (2, 30)), torch.randint(5, (30,))
    leaves = [graph[0], *conv.parameters()]
    gradients = (torch.autograd.grad(f(*graph).square().sum(), leaves) for f in (compiled, conv))
    torch.testing.assert_close(*gradients)


def test_rgcn_conv_refuses_ids_out_of_range():
    conv, x = RGCNConv(2, 2, 3), torch.ones(4, 2)
    with pytest.raises(IndexError, match="edge_type holds 3"):
        conv(x, torch.tensor([[0], [1]]), torch.tensor([3]))
    with pytest.raises(IndexError, match="edge_index holds 4"):
        conv(x, torch.tensor([[0], [4]]), torch.tensor([0]))


@pytest.mark.parametrize("options", [{}, {"num_bases": 2}, {"num_blocks": 4}])
def test_no_tensor_holds_a_weight_for_each_edge(options):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            self.size = max([self.size, *(t.numel() for t in tensors_in([out]))])
            return out

    conv, x = RGCNConv(512, 512, 4, **options), torch.randn(2000, 512, requires_grad=True)
    with Largest() as largest:
        conv(x, torch.randint(2000, (2, 23_000)), torch.randint(4, (23_000,))).sum().backward()
    assert 0 < largest.size <= 23_000 * 512


def one_layer(relations, **model):
    """Every node has three in-edges of each relation, so PyG's LSTM reads no padding."""
    dst = torch.arange(12).repeat(3).numpy()
    edges = {Relation("n", r, "n"): Edges(torch.randint(12, (36,)).numpy(), dst) for r in relations}
    nodes = {"n": RawNodes(12, dense=torch.randn(12, 5))}
    dataset = assemble(RawGraph(nodes, edges, None, mirrored=frozenset(edges)))
    pipeline = pipeline_of(dataset, num_layers=1, **model)
    src, edge_type, dst = dataset.graph.edge_list()
    out = pipeline.model(pipeline.batch(torch.arange(12), 0))
    return pipeline.model.layers[0], out, nodes["n"].dense, torch.stack([src, dst]), edge_type


def test_the_rgcn_layer():
    layer, out, x, edge_index, edge_type = one_layer("abc")
    conv = pyg.RGCNConv(5, 4, 3)
    root = {"root": layer.root.weight[0], "bias": layer.root.bias[0]}
    conv.load_state_dict({"weight": layer.weights()[0], **root})
    assert_close(out, conv(x, edge_index, edge_type))


@pytest.mark.parametrize("aggr", ["mean", "max", "lstm", "gcn"])
def test_the_graphsage_layers(aggr):
    layer, out, x, edge_index, _ = one_layer("ab", kind="graphsage", aggr=aggr)
    if aggr == "gcn":
        conv, edge_index = pyg.SAGEConv(5, 4, root_weight=False), add_self_loops(edge_index)[0]
        state = {"lin_l.weight": layer.weight[0].T, "lin_l.bias": layer.bias[0]}
    else:
        conv = pyg.SAGEConv(5, 4, aggr)
        state = {"lin_l.weight": layer.weights()[0][0].T, "lin_l.bias": layer.root.bias[0]}
        state["lin_r.weight"] = layer.root.weight[0].T
    if aggr == "lstm":
        state |= layer.lstm[0].state_dict(prefix="aggr_module.lstm.")
    conv.load_state_dict(state)
    sources = layer.pool[0](x).relu() if aggr == "max" else x
    assert_close(out, conv((sources, x), edge_index))
