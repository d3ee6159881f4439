"""Heddle, through the trainer that `train.py` builds. Options are overrides, as `key=value`."""

import heddle  # noqa: F401  # Before torch, as in the commands.

# isort: split
import itertools
from pathlib import Path
from typing import Any

import torch
from common import BATCH_SIZE, DROPOUT, FANOUTS, HIDDEN, LR, Job, report, time_steps
from floor import work

from heddle.cli import tune_process
from heddle.config import compose
from heddle.dataset.readers.registry import open_reader
from heddle.engine.layerwise import Inference
from heddle.training.setup import build_trainer, training_data
from heddle.training.trainer import Trainer


def trainer_for(folder: Path, meta: dict[str, Any], model: str, **overrides: Any) -> Trainer:
    tune_process()
    settings = compose(
        {
            "data": "synthetic",
            "data.name": meta["name"],
            "data.scale": meta["scale"],
            "data.cache_dir": str(folder / "cache"),
            "task": meta["task"],
            "devices": "cpu",
            "model": {"kind": model, "hidden_channels": HIDDEN, "dropout": DROPOUT},
            "model.embedding_channels": 128,
            "model.norm": False,  # The peers have none.
            "sampler": {"batch_size": BATCH_SIZE, "fanouts": FANOUTS},
            "trainer.lr": LR,
        }
        | overrides
    )
    dataset = training_data(settings, open_reader(settings.data))
    return build_trainer(settings, dataset)


def time_trainer(trainer: Trainer, mode: str) -> dict[str, float]:
    steps = itertools.count()
    batches, graph = trainer.loader.batches(steps), trainer.pipeline.dataset.graph

    def train() -> int:
        step = next(batches)
        trainer.train_step(step)
        return step.batch.sample.num_edges

    def sample() -> int:
        step = next(steps)
        seeds = trainer.task.request(trainer.loader.items(step), step).seeds
        return trainer.pipeline.sampler.sample(seeds, step).num_edges

    def infer() -> int:
        Inference(trainer.pipeline)(torch.arange(*graph.type_starts[-2:]))
        return len(graph.source)

    if mode == "infer":
        return time_steps(infer, warm_up=1, fewest=2)
    if mode == "sample":
        return time_steps(sample)
    if trainer.pipeline.model.needs.each_edge:  # The floor does not count attention's work.
        return time_steps(train)
    return time_steps(train) | work(next(batches), [128, HIDDEN, trainer.task.head.in_channels])


def main() -> None:
    job = Job()
    overrides = dict(option.split("=") for option in job.options)
    report(**time_trainer(trainer_for(job.folder, job.meta, job.model, **overrides), job.mode))


if __name__ == "__main__":
    main()
