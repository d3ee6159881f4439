import json

import pytest
import torch

import heddle
from heddle.models.embedding import learned_tables
from tests.shop import write_shop

QUICK = {"tracking": "none", "devices": "cpu", "sampler.batch_size": 32, "report.enabled": False}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("shop"))


def one_epoch(job, optimizer):
    for batch in job.loader("train"):
        optimizer.zero_grad()
        job.loss(batch).backward()
        optimizer.step()


@pytest.mark.parametrize(
    "trainer", [{}, {"accumulate": 2, "average": 0.9, "grad_clip": 0.1, "warmup_steps": 2}]
)
def test_the_plain_loop_makes_the_run_that_the_trainer_makes(shop, tmp_path, trainer):
    settings = QUICK | {"trainer": trainer | {"epochs": 2, "eval_every": 2}}
    trained = heddle.train(shop, run_dir=str(tmp_path / "trained"), **settings)
    job = heddle.prepare(shop, **settings)
    optimizer = job.optimizer()
    assert isinstance(optimizer, torch.optim.Optimizer) and isinstance(job.model, torch.nn.Module)
    one_epoch(job, optimizer)
    job.save(tmp_path / "own")  # It goes on as if it had not saved.
    one_epoch(job, optimizer)
    valid, test = job.evaluate("valid"), job.evaluate("test")
    run = job.save(tmp_path / "own")
    assert valid == run.summary["valid"] == trained.summary["valid"]
    assert test == run.summary["test"] == trained.summary["test"]
    assert run.summary["steps"] == trained.summary["steps"]
    assert run.predict().equals(trained.predict())
    last = (run.run_dir / "metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["valid/loss"] == valid["loss"]
    with pytest.raises(heddle.HeddleError, match="already in use"):
        job.save(trained.run_dir)


@pytest.mark.parametrize("task", ["auto", "unsupervised"])
def test_any_optimiser_updates_the_learned_tables(shop, task):
    def weights(make):
        job = heddle.prepare(shop, **QUICK, **{"trainer.optimizer": "sgd", "task.kind": task})
        before = [table.weight.detach().clone() for table in learned_tables(job.model)]
        one_epoch(job, make(job))
        pairs = zip(before, learned_tables(job.model), strict=True)
        assert before and not any(torch.equal(old, table.weight) for old, table in pairs)
        return job.model.state_dict()

    theirs = weights(lambda job: torch.optim.SGD(job.model.parameters(), 0.01))
    torch.testing.assert_close(theirs, weights(lambda job: job.optimizer()))


def test_another_optimiser_cannot_skip_the_tables_in_silence(shop):
    job = heddle.prepare(shop, **QUICK)
    job.optimizer()
    with pytest.raises(heddle.HeddleError, match="the learned tables were not"):
        one_epoch(job, torch.optim.Adam(job.model.parameters()))


def test_each_pass_is_a_new_epoch_even_after_one_that_was_left(shop):
    def labels(batches):
        return [batch.targets[0].tolist() for batch in batches]

    whole, left = (heddle.prepare(shop, **QUICK).loader("train") for _ in range(2))
    first, second = labels(whole), labels(whole)
    next(iter(left))
    assert len(first) == len(whole) and first != second == labels(left)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"model": "auto"}, "model=auto is for"), ({"trainer.refit": "all"}, "trainer.refit=all")],
)
def test_settings_of_heddles_own_loops_are_refused(shop, settings, message):
    with pytest.raises(heddle.HeddleError, match=message):
        heddle.prepare(shop, **settings)


def test_a_split_that_cannot_be_had_is_refused(shop):
    job = heddle.prepare(shop, **QUICK)
    for ask in (lambda: job.loader("valid"), lambda: job.evaluate("train")):
        with pytest.raises(heddle.HeddleError, match=r"job\.(loader|evaluate)"):
            ask()
