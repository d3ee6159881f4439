"""What the ranks of a test run: `rank_program.py PART FOLDER [OVERRIDES]`."""

import os
import signal
import sys
from pathlib import Path

import torch

from heddle import cli
from heddle.engine.layerwise import Inference
from heddle.engine.paths import open_inference
from heddle.tasks.timed_links.head import CandidateHead
from heddle.training.distributed import join_ranks
from heddle.training.trainer import Trainer
from tests.jobs import JOBS, trainer_for, weights_after

GLOBAL_BATCH = 16  # 33 training nodes then leave a last step of one, and a rank with none.


def outcome(job, ranks):
    groups = {"model": {"dropout": 0.0, "input_dropout": 0.0}}
    trainer = trainer_for(job, ranks, sampler={"batch_size": GLOBAL_BATCH // ranks.size}, **groups)
    if isinstance(head := trainer.task.head, CandidateHead):
        # Among the many candidates' inputs of a ReLU, rounding would now and then flip one's sign.
        head.out[0] = head.out[2] = torch.nn.Softplus()
    weights = weights_after(trainer, 4)
    return weights, trainer.task.evaluate(open_inference(trainer.pipeline), "valid")


def every_job(folder):
    ranks = join_ranks()
    torch.save({job: outcome(job, ranks) for job in JOBS}, folder / f"{ranks.rank}.pt")


def counted(folder):
    """Train as usual, and note the steps taken and the nodes that this rank infers."""
    steps, nodes, take_step, block = [], [], Trainer.train_step, Inference._block
    Trainer.train_step = lambda self, step: steps.append(step.items) or take_step(self, step)
    Inference._block = lambda self, chunk, layer: nodes.append(chunk) or block(self, chunk, layer)
    cli.train()
    found = {"steps": steps, "nodes": torch.cat(nodes), "threads": torch.get_num_threads()}
    torch.save(found, folder / f"{os.environ['RANK']}.pt")


def disturbed(folder):
    """Train as usual, but for what FAULT=rank,step,kind does to one rank, once."""
    rank, at, kind = os.environ["FAULT"].split(",")
    take_step, done = Trainer.train_step, folder / "fault-done"

    def train_step(trainer, step):
        loss = take_step(trainer, step)
        if (os.environ["RANK"], trainer.progress.step) == (rank, int(at)) and not done.exists():
            done.touch()
            if kind == "full":
                raise torch.OutOfMemoryError
            if kind == "nan":
                return loss * torch.nan
            os.kill(os.getpid(), signal.Signals[kind])
        return loss

    Trainer.train_step = train_step
    cli.train()


if __name__ == "__main__":
    globals()[sys.argv.pop(1)](Path(sys.argv.pop(1)))
