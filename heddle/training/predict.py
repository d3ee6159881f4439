"""Predictions and embeddings from a run folder."""

import itertools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from heddle.data.dataset import UNUSED, Dataset
from heddle.data.load import load_for_model, open_reader
from heddle.data.readers.base import Reader
from heddle.data.tables.values import codes
from heddle.errors import HeddleError, suggest
from heddle.models.build import ModelShape, build_model
from heddle.reporting.export import write_tables
from heddle.settings import DataSettings, PredictSettings
from heddle.tasks.labels import LabelHead
from heddle.tasks.node import node_embeddings, node_predictions
from heddle.training.checkpoint import Description, load_checkpoint
from heddle.training.folder import BEST
from heddle.training.inference import Inference
from heddle.training.pipeline import Pipeline

log = logging.getLogger(__name__)


class Run:
    """A trained run. `graph` is one from `heddle.load_graph`; by default, the one trained on."""

    def __init__(self, run_dir: str | os.PathLike[str], graph: Reader | None = None) -> None:
        self.run_dir, self._graph = Path(run_dir).expanduser(), graph
        if not (self.run_dir / BEST).is_file():
            raise HeddleError(f"run_dir={run_dir}: there is no {BEST} in it. Name a trained run.")

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return json.loads((self.run_dir / "summary.json").read_text())

    def predict(
        self, graph: Reader | None = None, *, drop_relations: Sequence[str] = ()
    ) -> pa.Table:
        """The table that `predict.py` writes. `.to_pandas()` makes it a data frame."""
        return pa.concat_tables(self._open(graph, drop_relations).predictions())

    def embed(
        self, node_type: str, graph: Reader | None = None, *, drop_relations: Sequence[str] = ()
    ) -> pa.Table:
        """The `id` and `embedding` of each node of a type."""
        return pa.concat_tables(self._open(graph, drop_relations).embeddings(node_type))

    def _open(
        self, graph: Reader | None, drop: Sequence[str], path: str | None = None
    ) -> "_Scorer":
        description, weights = load_checkpoint(self.run_dir / BEST)
        reader = graph or self._graph or open_reader(_data_at(description.settings.data, path))
        dataset = load_for_model(reader, description.schema, list(drop))
        for note in dataset.notes:
            log.warning("Note: %s", note)
        return _Scorer(description, weights, dataset)


def _data_at(trained: DataSettings, path: str | None) -> DataSettings:
    """A newer graph has the format of the one trained on, or else is a graph.yaml."""
    if path is None:
        return trained
    is_spec = path.lower().endswith((".yaml", ".yml")) or Path(path, "graph.yaml").is_file()
    if is_spec or not trained.path:
        return DataSettings("tables", path)
    return replace(trained, path=path)


class _Scorer:
    """A stored model on one graph."""

    def __init__(self, description: Description, weights: dict[str, Any], dataset: Dataset) -> None:
        self.description, self.dataset = description, dataset
        settings = description.settings
        self.head = LabelHead(**description.head)
        inputs = tuple(description.schema.types[name].inputs for name in dataset.graph.node_types)
        shape = ModelShape(inputs, dataset.graph.relation_counts, self.head.in_channels)
        with torch.device("meta"):
            model = build_model(settings.model, shape)
        try:
            nn.ModuleDict({"model": model, "head": self.head}).load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise HeddleError(f"The checkpoint's weights do not fit its model: {error}") from error
        self.embed = Inference(Pipeline.of(settings, dataset, model))

    def predictions(self) -> Iterator[pa.Table]:
        node_type = self.description.target["node_type"]
        known = codes(self.dataset.ids_of(node_type), self.description.split_ids)
        split = torch.from_numpy(np.append(self.description.split.numpy(), np.int8(UNUSED))[known])
        return node_predictions(self.dataset, node_type, split, self.head, self.embed)

    def embeddings(self, node_type: str) -> Iterator[pa.Table]:
        types = self.dataset.graph.node_types
        if node_type not in types:
            raise HeddleError(
                f"embeddings={node_type}: there is no such node type. {suggest(node_type, types)}"
            )
        return node_embeddings(self.dataset, node_type, self.embed, hidden=True)


def run_prediction(settings: PredictSettings) -> Path:
    """Write what the settings ask for, and return the file."""
    run = Run(str(settings.run_dir))
    scorer = run._open(None, settings.data.drop_relations, settings.data.path)
    tables = scorer.embeddings(settings.embeddings) if settings.embeddings else scorer.predictions()
    if settings.output:
        output = Path(settings.output).expanduser()
    else:  # Never over the predictions of training, or of an earlier call.
        stem = "embeddings" if settings.embeddings else "predictions"
        names = (f"{stem}{f'_{n}' if n > 1 else ''}.parquet" for n in itertools.count(1))
        output = next(run.run_dir / name for name in names if not (run.run_dir / name).exists())
    write_tables(output, tables)
    return output
