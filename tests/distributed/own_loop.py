"""A user's loop with a loss of its own, on however many ranks: `own_loop.py GRAPH FOLDER`."""

import os
import sys
from pathlib import Path

import torch

import heddle

CASES = {
    "heddles": {"trainer": {"optimizer": "sgd", "accumulate": 2, "grad_clip": 0.05}},
    "torchs": {},
}


def outcomes(graph, folder, ranks=1, tables="auto"):
    found = {}
    for name, settings in CASES.items():
        shared = {"sampler.batch_size": 8 // ranks, "model.dropout": 0.0, "devices.tables": tables}
        quick = {"tracking": "none", "devices": "cpu", "report.enabled": False}
        job = heddle.prepare(graph, **settings, **shared, **quick)
        optimizer = job.optimizer() if settings else torch.optim.SGD(job.model.parameters(), 0.01)
        for _, batch in zip(range(4), job.loader("train"), strict=False):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(job.model(batch), *batch.targets).backward()
            optimizer.step()
        found[name] = job.evaluate("valid")["loss"], job.save(folder / tables / name).run_dir
    return found


if __name__ == "__main__":
    graph, folder = sys.argv[1], Path(sys.argv[2])
    found = [outcomes(graph, folder, 2, tables) for tables in ("replicated", "sharded")]
    torch.save(found, folder / f"{os.environ['RANK']}.pt")
