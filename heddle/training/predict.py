"""Predictions and embeddings from a run folder."""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from heddle.data.readers.base import Reader
from heddle.data.readers.registry import DataSettings, open_reader
from heddle.errors import HeddleError
from heddle.reporting.export import write_tables
from heddle.settings import DeviceSettings, PredictSettings
from heddle.training.checkpoint import load_checkpoint
from heddle.training.folder import BEST
from heddle.training.scorer import Scorer


class Run:
    """A trained run. `graph` is one from `heddle.load_graph`; by default, the one trained on.

    `devices` has the keys `graph`, `features` and `compute`, as `predict.py` takes them.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        graph: Reader | None = None,
        *,
        devices: Mapping[str, str] | None = None,
    ) -> None:
        self._devices = DeviceSettings(**devices or {})
        self.run_dir, self._graph = Path(run_dir).expanduser(), graph
        if not (self.run_dir / BEST).is_file():
            raise HeddleError(f"run_dir={run_dir}: there is no {BEST} in it. Name a trained run.")

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return json.loads((self.run_dir / "summary.json").read_text())

    def predict(
        self,
        graph: Reader | None = None,
        *,
        drop_relations: Sequence[str] = (),
        pairs: Any = None,
        top_k: int | None = None,
        relation: str | None = None,
    ) -> pa.Table:
        """The table that `predict.py` writes for the same keys. `pairs` may be a data frame."""
        scorer = self._open(graph, drop_relations)
        return pa.concat_tables(scorer.predictions(pairs, top_k, relation))

    def embed(
        self, node_type: str, graph: Reader | None = None, *, drop_relations: Sequence[str] = ()
    ) -> pa.Table:
        """The `id` and `embedding` of each node of a type."""
        return pa.concat_tables(self._open(graph, drop_relations).embeddings(node_type))

    def _open(self, graph: Reader | None, drop: Sequence[str], path: str | None = None) -> Scorer:
        description, weights = load_checkpoint(self.run_dir / BEST)
        reader = graph or self._graph or open_reader(_data_at(description.settings.data, path))
        return Scorer(description, weights, reader, list(drop), self._devices)


def _data_at(trained: DataSettings, path: str | None) -> DataSettings:
    """A newer graph has the format of the one trained on, or else is a graph.yaml."""
    if path is None:
        return trained
    is_spec = path.lower().endswith((".yaml", ".yml")) or Path(path, "graph.yaml").is_file()
    if is_spec or not trained.path:
        return DataSettings(kind="tables", path=path)
    return replace(trained, path=path)


def run_prediction(settings: PredictSettings) -> Path:
    """Write what the settings ask for, and return the file."""
    run = Run(str(settings.run_dir), devices=vars(settings.devices))
    scorer = run._open(None, settings.data.drop_relations, settings.data.path)
    if settings.embeddings:
        tables = scorer.embeddings(settings.embeddings)
    else:
        tables = scorer.predictions(settings.pairs, settings.top_k, settings.relation)
    if settings.output:
        output = Path(settings.output).expanduser()
    else:  # Never over the predictions of training, or of an earlier call.
        stem = "embeddings" if settings.embeddings else "predictions"
        names = (f"{stem}{f'_{n}' if n > 1 else ''}.parquet" for n in itertools.count(1))
        output = next(run.run_dir / name for name in names if not (run.run_dir / name).exists())
    write_tables(output, tables)
    return output
