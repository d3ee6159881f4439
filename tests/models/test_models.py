"""One contract for every model: sampled with fanout -1, it is the full-graph equation."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from heddle.data.batch import Lookup
from heddle.data.dataset import TokenBags
from heddle.dataset.assemble import assemble
from heddle.engine.layerwise import Inference
from heddle.models import registry
from heddle.models.embedding import LearnedTable, dense_parameters, learned_tables
from heddle.models.registry import ModelSettings
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import own_kind
from heddle.settings import TrainerSettings
from heddle.testing import check_model
from heddle.training.optim import Optimizer
from tests.graphs import pipeline_of, random_dataset, random_raw
from tests.helpers import assert_close
from tests.models.oracle import full_graph

MODELS = {
    "rgcn": {},
    "rgcn-3-layers": {"num_layers": 3},
    "rgcn-sum": {"aggr": "sum"},
    "rgcn-max": {"aggr": "max"},
    "rgcn-bases": {"num_bases": 2},
    "rgcn-blocks": {"num_blocks": 2},
    "rgcn-one-hot": {"input": "one_hot"},
    "rgcn-one-hot-bases": {"input": "one_hot", "num_bases": 3, "aggr": "sum"},
    "rgcn-residual": {"num_layers": 3, "residual": True},
    "rgcn-norm": {"norm": True},
    "sage-residual-norm": {"kind": "graphsage", "num_layers": 3, "residual": True, "norm": True},
    "mlp": {"kind": "mlp"},
    "rgat-residual-norm": {
        "kind": "rgat",
        "heads": 3,
        "num_layers": 3,
        "residual": True,
        "norm": True,
    },
    "hgt-residual-norm": {
        "kind": "hgt",
        "heads": 2,
        "num_layers": 3,
        "residual": True,
        "norm": True,
    },
} | {f"sage-{a}": {"kind": "graphsage", "aggr": a} for a in ("mean", "max", "gcn", "lstm")}


def dataset_with_tokens(seed):
    raw = random_raw(seed)
    ptr = torch.tensor([0, 2, 2, 5, 6, 6])
    tokens = TokenBags(ptr, torch.tensor([0, 3, 1, 3, 2, 0]).int(), torch.rand(6), 5)
    return assemble(
        replace(raw, nodes=raw.nodes | {"tag": replace(raw.nodes["tag"], tokens=tokens)})
    )


def oracle(model, dataset, name):
    return full_graph(model, dataset, MODELS[name].get("residual"), MODELS[name].get("norm"))


def gradients(model):
    for table in learned_tables(model):
        rows, grad = table.take_gradient()
        if len(rows):
            table.weight.grad = torch.zeros_like(table.weight).index_copy(0, rows.long(), grad)
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("seed", "backend"), [(0, "grouped"), (1, "nested"), (2, "loop")])
def test_outputs_and_gradients_match_the_oracle(name, seed, backend):
    pipeline = pipeline_of(dataset_with_tokens(seed), backend, **MODELS[name])
    wide = deepcopy(pipeline.model).double()
    # Unsorted and of mixed types, with a repeat, an isolated item and a shop.
    seeds = torch.tensor([25, 3, 13, 3, 15, 0, 18, 7], dtype=torch.int32)
    out = pipeline.model(pipeline.batch(seeds, 0))
    expected = oracle(wide, pipeline.dataset, name)[seeds]
    assert_close(out, expected)
    grad = torch.randn_like(out)
    out.backward(grad)
    expected.backward(grad.double())
    for actual, wanted in zip(gradients(pipeline.model), gradients(wide), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seeds", [[13], [15], [13, 13]])
@pytest.mark.parametrize("backend", ["grouped", "loop"])
def test_a_batch_without_edges_gives_one_finite_row_for_each_seed(name, seeds, backend):
    pipeline = pipeline_of(random_dataset(), backend, fanouts=2, **MODELS[name])
    out = pipeline.model(pipeline.batch(torch.tensor(seeds), 0))
    out.sum().backward()
    assert out.shape == (len(seeds), 4) and out.isfinite().all()
    assert all(grad.isfinite().all() for grad in gradients(pipeline.model))
    skips = any(p.grad is None for p in dense_parameters(pipeline.model))
    assert skips == pipeline.model.needs.ordered


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("chunk_edges", "memory"), [(10**6, 1.0), (20, 0.0)])
def test_inference_is_exact_in_chunks_and_on_disk(name, chunk_edges, memory):
    pipeline = pipeline_of(
        dataset_with_tokens(3),
        fanouts=-1 if name == "sage-lstm" else 1,
        trainer={"inference_memory_gb": memory},
        dropout=0.5,
        **MODELS[name],
    )
    expected = oracle(deepcopy(pipeline.model).double(), pipeline.dataset, name)
    for nodes in (torch.arange(31), torch.tensor([20, 4, 4]), torch.tensor([13])):
        assert_close(Inference(pipeline, chunk_edges)(nodes), expected[nodes])
    assert pipeline.model.training


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_our_models_keep_the_public_contract(name):
    check_model(own_kind(ModelSettings(**MODELS[name]), registry.MODELS))


def test_an_lstm_result_does_not_depend_on_the_other_nodes_asked_for():
    embed = Inference(pipeline_of(random_dataset(), fanouts=3, **MODELS["sage-lstm"]))
    assert_close(embed(torch.tensor([5])), embed(torch.arange(31))[5:6])


def test_blocks_that_fit_no_layer_are_refused():
    with pytest.raises(HeddleError, match="divides the widths of no layer"):
        pipeline_of(random_dataset(), hidden_channels=5, embedding_channels=3, num_blocks=5)


def test_sparse_updates_match_torch_and_sum_repeated_rows():
    table, plain = LearnedTable(6, 3, std=1), torch.nn.Embedding(6, 3, sparse=True)
    plain.load_state_dict(table.state_dict())
    module = torch.nn.ModuleList([table, torch.nn.Linear(1, 1)])
    ours, theirs = (
        Optimizer(module, TrainerSettings()),
        torch.optim.SparseAdam([plain.weight], 0.01),
    )
    untouched = table.weight[5].clone()
    for _ in range(5):
        for ids in torch.randint(5, (2, 4)):  # Rows repeat within a lookup and across lookups.
            rows, index = ids.unique(return_inverse=True)
            table(Lookup(rows, torch.arange(5), index, None)).sin().sum().backward()
            plain(ids).sin().sum().backward()
        ours.step()
        theirs.step()
        theirs.zero_grad()
    assert_close(table.weight, plain.weight)
    assert table.weight.grad is None and torch.equal(table.weight[5], untouched)
