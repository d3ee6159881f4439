"""What a MAG-shaped sample and step ask of a GPU, counted on the simulated device.

TRITON_INTERPRET=1 python -m tests.devices.launches
"""

from collections import Counter
from functools import cache

import pytest

from heddle.dataset.assemble import assemble
from heddle.dataset.readers.synthetic import SyntheticReader
from heddle.ingest.read_options import ReadOptions
from heddle.training.setup import build_trainer
from tests.devices import simulated
from tests.graphs import settings_of


@cache
def dataset(name, task="auto"):
    return assemble(SyntheticReader(name, 0.001).read(ReadOptions(0, task)))


def mag_trainer(model="rgcn", task="auto", name="mag", batch_size=16, **sampler):
    """The job of scripts/benchmarks/steps.py on a small graph, all of it on the device."""
    settings = settings_of(
        model={"kind": model, "hidden_channels": 64, "dropout": 0.5, "norm": False},
        task={"kind": task},
        sampler={"batch_size": batch_size, "fanouts": [25, 20], "prefetch": 0} | sampler,
        devices=dict.fromkeys(["graph", "features", "compute"], "cuda"),
    )
    return build_trainer(settings, dataset(name, task))


def count_parts(trainer):
    """The count of each part of a step. The first step, which also sets things up, is left out."""
    first, step = trainer.loader.batches(range(2))
    trainer.train_step(first)
    pipeline, request = trainer.pipeline, trainer.task.request(trainer.loader.items(1), 1)
    counts, asked = {}, (request.seeds, 1, request.time, request.exclude)
    sample, counts["sample"] = simulated.counted(pipeline.sample, *asked)
    _, counts["fetch"] = simulated.counted(pipeline.fetch, sample, 1)
    loss, counts["forward"] = simulated.counted(trainer.module.summed_loss, step)
    _, counts["backward"] = simulated.counted(lambda: (loss / step.items).backward())
    _, counts["update"] = simulated.counted(trainer.optimizer.step)
    trainer.optimizer.zero_grad()
    _, counts["step"] = simulated.counted(trainer.train_step, step)
    return counts


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as patch:
        simulated.attach(patch)
        simulated.use_triton(patch, floats=False)
        for model in ("rgcn", "graphsage"):
            for part, count in count_parts(mag_trainer(model)).items():
                names = ", ".join(
                    f"{n} {name}" for name, n in Counter(count.launches).most_common()
                )
                totals = f"{len(count.launches)} launches, {count.read_backs} read-backs"
                print(f"{model} {part}: {totals}: {names}")
