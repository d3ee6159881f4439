"""Heddle's timed step for retail.py: `python retail_side.py GRAPH export|step`.

`export` leaves the inputs, the weights and the outputs to check by in arrays.npz beside GRAPH.
"""

import heddle  # noqa: F401  # Before torch, as in the commands.

# isort: split
import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import report, time_steps

from heddle.cli import tune_process
from heddle.config import compose
from heddle.data.dataset import Dataset
from heddle.dataset.readers.registry import open_reader
from heddle.features.history import HistoryLayout
from heddle.training.setup import build_trainer, training_data
from heddle.training.trainer import Trainer

CHECKED = 1000  # Examples, from all dates.


def sales_arrays(dataset: Dataset, history: HistoryLayout | None) -> dict[str, Any]:
    """The sales, in order of customer and time."""
    graph, sales = dataset.graph, dataset.edge_tables[0].features
    assert history and sales.dense is not None and sales.history_columns
    relation = graph.relations.index(history.relations[0])
    edges = dataset.edges_into(relation, graph.nodes_of("customer"))
    return {
        "customer": edges.row,
        "product": edges.source - graph.start_of("product"),
        "time": edges.time,
        "features": sales.dense.numpy()[edges.edge_id],
        "history_columns": sales.history_columns.values.numpy()[edges.edge_id],
    }


@torch.no_grad()
def export(trainer: Trainer, path: Path) -> None:
    pipeline, task, model = trainer.pipeline, trainer.task, trainer.pipeline.model.eval()
    request = task.request(torch.randperm(task.num_items), 0)
    assert request.time is not None
    for weight in model.parameters():  # Some start as zeros or ones, which would hide a mistake.
        weight.add_(torch.randn_like(weight), alpha=0.05)
    arrays: dict[str, Any] = sales_arrays(pipeline.dataset, pipeline.shape.history) | {
        "seeds": request.seeds,
        "seed_time": request.time,
        "labels": request.targets[0],
        "expected": model(pipeline.batch(request.seeds[:CHECKED], 0, request.time[:CHECKED])),
    }
    np.savez(path, **arrays, **model.state_dict())


def main(graph: Path, mode: str) -> None:
    tune_process()
    data = {"data": "tables", "data.path": graph, "data.cache_dir": graph.parent / "cache"}
    alike = {"model.history_width": None, "sampler.epoch_size": None}  # As on the side of PyG.
    settings = compose(data | alike | {"recipe": "forecast", "devices": "cpu"})
    trainer = build_trainer(settings, training_data(settings, open_reader(settings.data)))
    if mode == "export":
        export(trainer, graph.with_name("arrays.npz"))
        return
    batches = trainer.loader.batches(itertools.count())

    def step() -> int:
        trainer.train_step(prepared := next(batches))
        return prepared.batch.sample.num_edges

    report(**time_steps(step))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
