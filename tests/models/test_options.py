"""The options that every model takes: residuals, norms, and doing without id embeddings."""

from dataclasses import replace

import pytest
import torch

from heddle.data.dataset import Features
from heddle.engine.layerwise import Inference
from heddle.models.embedding import learned_tables
from heddle.models.messages import root_rows
from heddle.runtime.errors import HeddleError
from tests.graphs import pipeline_of, random_dataset, settings_of
from tests.jobs import trainer_for

MODELS = {
    "rgcn": {},
    "one-hot": {"input": "one_hot"},
    "mlp": {"kind": "mlp"},
    "rgat": {"kind": "rgat", "heads": 2},
    "hgt": {"kind": "hgt", "heads": 2},
    "pyg": {"kind": "pyg", "layer": "SAGEConv"},
    "custom": {"kind": "custom", "layer": "tests.models.own_layers.Averaged"},
} | {aggr: {"kind": "graphsage", "aggr": aggr} for aggr in ("mean", "max", "gcn", "lstm")}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("residual", "norm"), [(False, False), (True, False), (True, True)])
def test_residual_and_norm_go_around_any_layer(name, residual, norm):
    options = {"num_layers": 3, "residual": residual, "norm": norm}
    pipeline = pipeline_of(random_dataset(), **MODELS[name] | options)
    model, nodes = pipeline.model, torch.arange(pipeline.dataset.graph.num_nodes)
    batch = pipeline.batch(nodes, 0)
    sources = model.encode(batch.inputs, nodes.device)
    for number, (layer, block) in enumerate(zip(model.layers, batch.blocks, strict=True)):
        out = layer(sources, block)
        if residual and number == 1:
            out = out + torch.cat(list(map(root_rows, sources, block.bags)))
        if number < 2:
            out = (model.norms[number](out) if norm else out).relu()
        sources = list(out.split(block.dst_counts))
    assert len(model.norms) == 2 * norm
    for found in (model(batch), Inference(pipeline)(nodes)):
        torch.testing.assert_close(found, out, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layers", [2, 3])
def test_training_says_when_there_is_no_layer_for_a_residual(layers, caplog):
    trainer_for("node_classification", model={"residual": True, "num_layers": layers})
    assert ("model.residual changes nothing" in caplog.text) == (layers == 2)


@pytest.mark.parametrize("model", [{"aggr": "sum"}, {"aggr": "max"}, {}, MODELS["rgat"]])
def test_without_id_embeddings_a_type_with_no_other_input_reads_a_constant(model):
    dataset = random_dataset()
    features = tuple(
        Features(torch.ones(count, 1) if own.dense is None else own.dense)
        for own, count in zip(dataset.features, dataset.graph.node_counts, strict=True)
    )
    found = pipeline_of(dataset, id_embeddings=False, **model)
    expected = pipeline_of(replace(dataset, features=features), **model)
    expected.model.load_state_dict(found.model.state_dict())
    nodes = torch.arange(dataset.graph.num_nodes)
    assert not learned_tables(found.model)
    torch.testing.assert_close(Inference(found)(nodes), Inference(expected)(nodes))


def test_one_hot_input_cannot_do_without_id_embeddings():
    with pytest.raises(HeddleError, match=r"model\.id_embeddings=False"):
        settings_of(model={"input": "one_hot", "id_embeddings": False})
