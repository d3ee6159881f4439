"""What inference and ranking leave on the device: a GPU, or else the simulated one."""

from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pytest
import torch

from heddle.data import mapped
from heddle.engine.layerwise import Inference
from heddle.tasks import ranking
from heddle.tasks.base import PredictionRequest
from heddle.tasks.scorers.embeddings import NodeVectors
from tests.devices.test_placement import HOST_FEATURES, logged, needs_the_log, placed, simulated
from tests.jobs import FIRST_ID, ITEMS, USERS, trainer_for

AUTO = "cpu", "cuda", "cuda"
NO_MEMORY = {"inference_memory_gb": 1e-9}


@pytest.fixture(autouse=True)
def second_device(monkeypatch):
    if simulated:
        simulated.attach(monkeypatch)


@pytest.fixture
def files(monkeypatch):
    """Those that outputs have been spilled to."""
    found = []
    monkeypatch.setattr(mapped, "_remember", lambda array, backing: found.append(backing.file))
    yield found
    for file in found:
        file.close()


def sizes_that_come_down(events):
    return [event.values.numel() for event in events if event.kind == "down"]


@pytest.mark.parametrize("placement", [AUTO, HOST_FEATURES], ids="/".join)
def test_outputs_are_spilled_only_if_they_do_not_fit_on_the_device(placement, files):
    nodes = FIRST_ID + torch.arange(USERS).flip(0)
    expected = Inference(trainer_for("link_prediction").pipeline)(nodes)
    pipeline = placed("link_prediction", placement, trainer=NO_MEMORY).pipeline
    found = Inference(pipeline, chunk_edges=100).on_device(nodes)
    assert not found.is_cpu and not files
    torch.testing.assert_close(found.cpu(), expected)

    full = replace(pipeline, placement=replace(pipeline.placement, spare=expected.nbytes))
    torch.testing.assert_close(Inference(full, chunk_edges=100).on_device(nodes), expected)
    assert len(files) == 2, "one for each layer"


@pytest.mark.parametrize("sampled", [None, 2000])
def test_only_the_counts_of_a_ranking_come_back(sampled, monkeypatch):
    monkeypatch.setattr(ranking, "CHUNK_SCORES", 2000)  # Several chunks.
    options = {"eval_negatives": sampled}
    on_host = trainer_for("link_prediction", task=options)
    expected = on_host.task.evaluate(Inference(on_host.pipeline), "valid")
    trainer = placed("link_prediction", AUTO, task=options)
    task, embed = trainer.task, Inference(trainer.pipeline)
    assert task.evaluate(embed, "valid") == pytest.approx(expected, abs=2e-3, nan_ok=True)
    if simulated:
        nodes = torch.arange(task.dataset.graph.num_nodes)
        vectors, embedding = logged(NodeVectors, nodes, embed, task.head)
        assert not sizes_that_come_down(embedding)
        for score in (vectors.against, task._popularity):
            _, events = logged(task.query_values, score, "valid")
            # Four counts for each query, once for each direction.
            assert sizes_that_come_down(events) == [4 * task.ranked_edges("valid").shape[1]] * 2
            assert all(e.overlaps for e in events if e.kind != "down"), "a chunk waits"


@needs_the_log
@pytest.mark.parametrize("job", ["link_prediction", "link_forecast-whole"])
def test_only_the_best_targets_come_back(job):
    def best(trainer):
        question = PredictionRequest(ids=list(range(FIRST_ID, FIRST_ID + USERS)), top_k=3)
        tables = trainer.task.answer(question, Inference(trainer.pipeline))
        return pa.concat_tables(tables).to_pandas()[["src", "rank", "score"]]

    found, events = logged(best, placed(job, AUTO))
    assert 0 < max(sizes_that_come_down(events)) <= 3 * USERS < USERS * ITEMS
    pd.testing.assert_frame_equal(found, best(trainer_for(job)), atol=1e-5)
