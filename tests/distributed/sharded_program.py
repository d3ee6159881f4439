"""What the ranks of test_sharded.py run: `sharded_program.py FOLDER`. Each part leaves a result."""

import logging
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from heddle.config import compose
from heddle.engine import devices, stored_tables
from heddle.engine.paths import open_inference
from heddle.models.embedding import learned_tables, named_tables
from heddle.runtime import slices
from heddle.runtime.errors import HeddleError
from heddle.training import table_writer
from heddle.training.distributed import join_ranks
from heddle.training.run import run_training
from heddle.training.trainer import Trainer
from tests.jobs import PATH_JOBS, TASKS, gentle_adam, trainer_for, weights_after
from tests.training.test_resume import Crash
from tests.training.test_search import SOUND, STUCK, staged

GLOBAL_BATCH = 48
# Every task, and every way in which a model reads a table.
SHARDED_JOBS = [
    *TASKS,
    *PATH_JOBS,
    *(f"node_classification-{own}" for own in ("one-hot-bases", "lstm", "mlp")),
    "edge_regression-rgat",
]
# The job, where the features are, and the tables.
GPU_CASES = [
    ("edge_classification-own-features", "cpu", "sharded"),
    ("edge_classification-own-features", "cuda", "replicated"),
    ("node_classification-one-hot", "cuda", "sharded"),
]
RUN = {
    **{"data": "tables", "tracking": "none", "devices": "cpu", "report.enabled": False},
    **{"model.hidden_channels": 6, "model.dropout": 0.0, "sampler.fanouts": 2},
    **{"trainer.epochs": 3, "trainer.checkpoint_steps": 2, "trainer.metric": "loss"},
    **{"trainer.average": 0.5, "trainer.log_every": 100},
}


def outcome(job, ranks, **placement):
    """This rank's weights after some steps, the metrics, and the rows of each table."""
    trainer = trainer_for(
        job,
        ranks,
        model={"dropout": 0.0, "input_dropout": 0.0},
        sampler={"batch_size": 15 // ranks.size},  # The third step of nodes has 3 items.
        devices=placement,
    )
    weights = weights_after(trainer, 3)
    metrics = trainer.task.evaluate(open_inference(trainer.pipeline), "valid")
    tables = named_tables(trainer.module).items()
    return weights, metrics, {name: (own.rows, own.moments.shape[1]) for name, own in tables}


@gentle_adam
def train(data, run_dir, ranks=1, crash_at=None, **keys):
    """`keys` have __ for dots."""
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    own = {"data.path": str(data / "graph.yaml"), "sampler.batch_size": GLOBAL_BATCH // ranks}
    take_step = Trainer.train_step

    def train_step(trainer, step):
        if trainer.progress.step == crash_at:
            raise Crash
        return take_step(trainer, step)

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        patch.setattr(Trainer, "train_step", train_step)
        patch.setattr("heddle.training.run.abandon_ranks", lambda: None)
        return run_training(compose(RUN | own | {"run_dir": str(run_dir)} | keys, None))


@contextmanager
def noting_reads(shares):
    """The share of a table that each read takes outside a step, less a row for rounding."""
    read = slices.Slices.read

    def noted(table, ids):
        if not in_step:
            shares.append((len(ids) - 1) / table.shape[0])
        return read(table, ids)

    def train_step(trainer, step, take_step=Trainer.train_step):
        in_step.append(True)
        loss = take_step(trainer, step)
        in_step.clear()
        return loss

    in_step = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slices.Slices, "read", noted)
        patch.setattr(Trainer, "train_step", train_step)
        yield


@contextmanager
def with_a_gpu(free=10**12):
    from tests.devices import simulated

    with pytest.MonkeyPatch.context() as patch:
        simulated.attach(patch, free)
        yield


def runs(folder, ranks):
    shop, newer, found = folder / "shop", folder / "newer", {"shares": []}
    on = {"ranks": ranks.size, "devices__tables": "sharded"}
    with noting_reads(found["shares"]):
        report = {"report__enabled": True, "report__max_ablations": 1}
        found["summary"] = train(shop, folder / "sharded", **on, **report)
        (own := folder / f"host{ranks.rank}").mkdir()
        os.chdir(own)  # From here on, a relative folder is one that the hosts do not share.
        train(shop, "apart", **on, crash_at=5)
        with with_a_gpu():
            train(shop, "apart", **on, resume=True, devices="gpu")
    train(shop, folder / "to_one", **on, crash_at=5)
    train(shop, folder / "from_one", **on, resume=True, crash_at=5)
    train(shop, folder / "from_one", ranks.size, resume=True, devices__tables="replicated")
    for origin, where in (("whole", "gpu"), ("sharded", "cpu")):
        begin = {"init_from": str(folder / origin), "trainer__epochs": 1}
        with with_a_gpu():
            train(newer, folder / f"after_{origin}", **on, **begin, devices=where)
    with staged(STUCK, SOUND):
        train(shop, folder / "search", **on, model="auto", resume=True)

    def fail(planner, item, resolve=table_writer._Planner.resolve_data):
        if ranks.rank == 1:
            raise OSError(28, "No space left on device")
        return resolve(planner, item)

    train(shop, folder / "full", **on, crash_at=3)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(HeddleError) as error:
        patch.setattr(table_writer._Planner, "resolve_data", fail)
        train(shop, folder / "full", **on, resume=True)
    return found | {"full": str(error.value)}


def choices(ranks):
    """Whether `auto` shards, as one host's memory or every GPU's shrinks."""

    def shards(**placement):
        wide = {"embedding_channels": 256}
        trainer = trainer_for("node_classification", ranks, model=wide, devices=placement)
        tables = learned_tables(trainer.module)
        return trainer.pipeline.sharded, tables[0].weight.is_cpu, 3 * sum(t.nbytes for t in tables)

    estimates, choose = [], devices.choose_placement
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "choose_placement", lambda *a: estimates.append(a[1]) or choose(*a))
        roomy = shards()
        estimate, tables = estimates[-1], roomy[2]  # That of slices.
        if ranks.rank == 1:
            limit = (estimate.total + tables // 4) * ranks.local_size
            patch.setattr(devices, "memory_limit", lambda: limit)
        tight = shards()
    rest = estimate.layers + estimate.batch + estimate.features
    with with_a_gpu(free=int((rest + 0.7 * tables) / devices.COMFORTABLE)):
        return roomy[:2], tight[:2], shards(compute="auto")[:2]


def on_the_gpu(ranks):
    with with_a_gpu():
        return [
            outcome(job, ranks, compute="cuda", features=features, tables=tables)
            for job, features, tables in GPU_CASES
        ]


def main(folder):
    from tests.devices import simulated  # noqa: F401  Before the first backward pass.

    logging.disable(logging.WARNING)
    stored_tables.PIECE_BYTES = 2000  # So that a rank's rows make several pieces.
    ranks = join_ranks()
    found = {
        "gpu": on_the_gpu(ranks),
        "choices": choices(ranks),
        "jobs": {job: outcome(job, ranks, tables="sharded") for job in SHARDED_JOBS},
    }
    torch.save(found | runs(folder, ranks), folder / f"{ranks.rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
