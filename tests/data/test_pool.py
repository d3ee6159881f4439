from dataclasses import replace

import pytest
import torch

from heddle.data.pool import PooledSample
from heddle.training import pooling
from heddle.training.setup import build_trainer
from tests.helpers import assert_same_batch, threads
from tests.jobs import RECENT, TIMED, trainer_for, weights_after

FORECAST = "node_classification-forecast"


def assert_as_if_sampled(trainer, steps):
    """Returns how many of the batches came from a pool."""
    pooled = 0
    for step, found in enumerate(trainer.loader.batches(range(steps))):
        request = trainer.task.request(trainer.loader.items(step), step)
        expected = trainer.pipeline.batch(request.seeds, step, request.time, request.exclude)
        assert_same_batch(found.batch, expected)
        pooled += isinstance(found.batch.sample, PooledSample)
    return pooled


@pytest.mark.parametrize(
    "groups",
    [
        {},
        {"model": {"kind": "graphsage", "num_layers": 3}, "sampler": {"fanout_scope": "total"}},
        {"model": {"num_layers": 1, "history": False}, "sampler": {"fanouts": -1}},
        {"sampler": {"epoch_size": 12, "batch_size": 4, "prefetch": 2}},
    ],
)
def test_a_batch_from_a_pool_is_the_one_that_sampling_gives(groups):
    groups = groups | {"sampler": {"batch_size": 7} | groups.get("sampler", {})}
    assert assert_as_if_sampled(trainer_for(FORECAST, **groups), 12) == 12


def test_pairs_of_two_types_are_pooled_unless_they_hide_edges():
    trainer = trainer_for("edge_regression", model=TIMED, sampler=RECENT)
    assert assert_as_if_sampled(trainer, 9) == 9
    dataset = trainer.pipeline.dataset
    hiding = replace(dataset, examples=replace(dataset.examples, rolling=False))
    assert assert_as_if_sampled(build_trainer(trainer.pipeline.settings, hiding), 3) == 0


@pytest.mark.parametrize(("batches", "pools"), [(None, 1), (3, 3), (0, 0)])
def test_examples_are_sampled_once_if_they_fit(batches, pools, monkeypatch):
    made, real = [], pooling._pool_of
    monkeypatch.setattr(pooling, "_pool_of", lambda *args: made.append(args) or real(*args))
    if batches:
        monkeypatch.setattr(pooling, "_batches_in_pool", lambda *_: batches)
    elif batches == 0:
        monkeypatch.setattr(pooling, "POOL_BYTES", 1000)
    trainer = trainer_for(FORECAST, sampler={"batch_size": 4})
    assert_as_if_sampled(trainer, trainer.loader.steps_per_epoch * (1 if batches else 2))
    assert len(made) == pools


def test_a_relation_without_times_is_drawn_afresh_at_every_step():
    trainer = trainer_for(FORECAST)
    dataset = trainer.pipeline.dataset
    graph, time = dataset.graph, dataset.graph.time.clone()
    is_bought = torch.tensor([r.name == "buys" for r in graph.relations])[graph.run_relation]
    time[is_bought.repeat_interleave(graph.edge_ptr.diff())] = -torch.inf
    static = replace(dataset, graph=replace(graph, time=time))
    assert assert_as_if_sampled(build_trainer(trainer.pipeline.settings, static), 4) == 0


def test_accumulated_batches_from_a_pool_give_the_weights_of_sampled_ones():
    def weights(batches):
        trainer = trainer_for(FORECAST, trainer={"accumulate": 2}, sampler={"batch_size": 4})
        trainer._sampler._batches = batches
        return weights_after(trainer, 7)

    torch.testing.assert_close(weights(3), weights(0), rtol=0, atol=0)


def test_a_small_step_runs_on_one_thread_and_leaves_the_setting_as_it_was():
    trainer, seen = trainer_for(FORECAST), []
    trainer.pipeline.model.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    with threads(3):
        weights_after(trainer, 1)
        assert (seen, torch.get_num_threads()) == ([1], 3)
