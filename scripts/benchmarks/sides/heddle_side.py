"""Heddle, through the trainer that `train.py` builds. Mode `export` writes the peers' arrays."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import BATCH_SIZE, DROPOUT, FANOUTS, HIDDEN, LR, Job, time_steps

from heddle.cli import tune_process
from heddle.config import compose
from heddle.data.dataset import Dataset
from heddle.data.load import load_dataset, open_reader
from heddle.training.inference import Inference
from heddle.training.run import build_trainer
from heddle.training.trainer import Trainer


def trainer_for(folder: Path, name: str, scale: float, model: str) -> Trainer:
    settings = compose(
        {
            "data": "synthetic",
            "data.name": name,
            "data.scale": scale,
            "data.cache_dir": str(folder / "cache"),
            "model": {"kind": model, "hidden_channels": HIDDEN, "dropout": DROPOUT},
            "model.embedding_channels": 128,
            "sampler": {"batch_size": BATCH_SIZE, "fanouts": FANOUTS},
            "trainer.lr": LR,
        }
    )
    return build_trainer(settings, load_dataset(open_reader(settings.data), settings.data))


def export(folder: Path, name: str, scale: float) -> None:
    trainer = trainer_for(folder, name, scale, "rgcn")
    dataset: Dataset = trainer.pipeline.dataset
    graph, request = dataset.graph, trainer.task.request(torch.arange(trainer.task.num_items), 0)
    run_lengths = graph.edge_ptr.diff()
    dst = torch.repeat_interleave(graph.run_ptr.diff()).int().repeat_interleave(run_lengths)
    arrays = {
        "edge_index": torch.stack([graph.source, dst]),
        "edge_type": graph.run_relation.short().repeat_interleave(run_lengths),
        "x": torch.cat([f.dense for f in dataset.features if f.dense is not None]),
        "seeds": request.seeds,
        "labels": request.targets[0],
    }
    if scale < 1:
        for model in ("rgcn", "graphsage"):
            arrays |= reference(trainer_for(folder, name, scale, model), model, request.seeds)
    for key, array in arrays.items():
        np.save(folder / f"{key}.npy", array.detach().numpy())
    meta = {"name": name, "scale": scale, "nodes": graph.num_nodes}
    meta |= {"relations": len(graph.relations), "classes": trainer.task.head.in_channels}
    # The types without features sort first.
    meta["first_with_features"] = graph.num_nodes - len(arrays["x"])
    (folder / "meta.json").write_text(json.dumps(meta))


@torch.no_grad()
def reference(trainer: Trainer, kind: str, seeds: torch.Tensor) -> dict[str, torch.Tensor]:
    """Weights and outputs for the check. The peers share among node types the weights that Heddle
    keeps for each, so those are tied here."""
    model: Any = trainer.pipeline.model
    arrays = {}
    for number, layer in enumerate(model.layers):
        layer.root.bias[:] = torch.randn(layer.root.bias.shape[1])
        for tied in [layer.root.weight] + [layer.weights.by_type] * (kind == "graphsage"):
            for weight in tied:
                weight.copy_(tied[0])
        arrays[f"{kind}.{number}.weight"] = torch.cat(list(layer.weights.by_type))
        arrays[f"{kind}.{number}.root"] = layer.root.weight[0]
        arrays[f"{kind}.{number}.bias"] = layer.root.bias[0]
    if tables := [e.embedding.weight.normal_() for e in model.encoders if e.embedding]:
        arrays[f"{kind}.embedding"] = torch.cat(tables)
    return arrays | {f"{kind}.expected": Inference(trainer.pipeline)(seeds)}


def main() -> None:
    tune_process()
    if sys.argv[1] == "export":
        export(Path(sys.argv[2]), sys.argv[3], float(sys.argv[4]))
        return
    job = Job()
    trainer = trainer_for(job.folder, job.meta["name"], job.meta["scale"], job.model)
    steps = iter(range(trainer.total_steps))
    batches = trainer.loader.batches(steps)

    def train() -> int:
        step = next(batches)
        trainer.train_step(step)
        return step.batch.sample.num_edges

    def sample() -> int:
        step = next(steps)
        seeds = trainer.task.request(trainer.loader.items(step), step).seeds
        return trainer.pipeline.sampler.sample(seeds, step).num_edges

    time_steps(train if job.mode == "step" else sample)


main()
