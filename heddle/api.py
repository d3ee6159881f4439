"""The Python interface: what the commands do, for notebooks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heddle.config import compose
from heddle.data.readers.base import Reader
from heddle.data.readers.pyg import PygReader
from heddle.data.readers.tables import TablesReader
from heddle.data.tables.parse import load_spec, parse_spec
from heddle.errors import HeddleError
from heddle.training.predict import Run
from heddle.training.run import run_training


def load_graph(source: Any, *, target: str | None = None) -> Reader:
    """A graph to train on or to score. Its tables are read when it is used.

    Args:
        source: The path of a `graph.yaml`; the same contents as a dictionary, where a `file` may
            be a pandas, Polars or Arrow frame; or a PyG `Data` or `HeteroData`.
        target: For PyG, the node type to predict where several have `y`.
    """
    if isinstance(source, str | os.PathLike):
        return TablesReader(load_spec(Path(source).expanduser().resolve()))
    if hasattr(source, "edge_stores"):
        return PygReader(source, target)
    if isinstance(source, Mapping):
        return TablesReader(parse_spec(source, "the spec", Path.cwd()))
    raise HeddleError(
        f"load_graph takes a path, a dictionary or a PyG graph, not {type(source).__name__}."
    )


def train(graph: Reader | None = None, /, **settings: Any) -> Run:
    """Train as `train.py` does, and return the run.

    Args:
        graph: From `load_graph`. Without one, the `data` settings apply.
        settings: A group's option (`model="graphsage"`), a group's keys (`trainer={"epochs": 5}`),
            or one key (`seed=1`, `**{"model.dropout": 0.2}`).
    """
    if graph is not None and not hasattr(graph, "inputs"):
        graph = load_graph(graph)
    if graph is None:
        composed = compose(settings)
    elif isinstance(graph, TablesReader) and Path(graph.spec.origin).is_file():
        # A run remembers a graph.yaml, so that `predict.py` finds the graph again.
        composed = compose({"data.path": graph.spec.origin} | settings, "tables")
    else:
        composed = compose(settings, "memory")
    return Run(run_training(composed, graph)["run_dir"], graph, devices=vars(composed.devices))
