"""The Python interface: what the commands do, for notebooks."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from heddle.config import compose
from heddle.dataset.readers.base import Reader
from heddle.dataset.readers.registry import as_reader, open_reader
from heddle.dataset.readers.tables import TablesReader
from heddle.engine.out_of_memory import memory_advice
from heddle.first_run import compiling_ahead
from heddle.models.custom import layer_name
from heddle.predict.run import Run
from heddle.prepared import PreparedJob
from heddle.runtime.threads import throttle_spinning
from heddle.settings import Settings
from heddle.training.run import check_run_dir, run_training

throttle_spinning()


def load_graph(source: Any, *, target: str | None = None) -> Reader:
    """A graph to train on or to score. Its tables are read when it is used.

    Args:
        source: The path of a `graph.yaml`; the same contents as a dictionary, where a `file` may
            be a pandas, Polars or Arrow frame; or a PyG `Data` or `HeteroData`.
        target: For PyG, the node type to predict where several have `y`.
    """
    return as_reader(source, target)


@memory_advice("training")
def train(graph: Any = None, /, **settings: Any) -> Run:
    """Train as `train.py` does, and return the run.

    Args:
        graph: From `load_graph`, or any source that it takes. Without one, the `data` settings
            apply.
        settings: A group's option (`model="graphsage"`), a group's keys (`trainer={"epochs": 5}`),
            or one key (`seed=1`, `**{"model.dropout": 0.2}`).
    """
    composed, reader, named, open_run = _request(graph, settings)
    with compiling_ahead("train"):
        return open_run(run_training(composed, reader, named)["run_dir"])


@memory_advice("training")
def prepare(graph: Any = None, /, **settings: Any) -> PreparedJob:
    """The model, loader, loss, optimiser and evaluation that `train` would use, for a training
    loop of one's own. It takes the arguments of `train`."""
    return PreparedJob(*_request(graph, settings))


def _request(
    graph: Reader | None, settings: dict[str, Any]
) -> tuple[Settings, Reader, set[str], Callable[[str], Run]]:
    """All settings, the data, the keys that the user gave, and what opens the finished run."""
    settings = _with_layer_named(settings)
    is_path = isinstance(graph, str | os.PathLike)
    graph, data_kind = None if graph is None else as_reader(graph), None
    if isinstance(graph, TablesReader) and Path(graph.spec.origin).is_file():
        # A run remembers a graph.yaml, so that `heddle-predict` finds the graph again.
        settings, data_kind = {"data.path": graph.spec.origin} | settings, "tables"
    elif graph is not None:
        data_kind = "memory"
    composed = compose(settings, data_kind)
    check_run_dir(composed)
    reader = graph or open_reader(composed.data)
    if reader.recipe and "recipe" not in settings and not composed.init_from:
        composed = compose(settings | {"recipe": reader.recipe}, data_kind)
    layer = composed.model.layer if composed.model.kind == "custom" else None
    if is_path and isinstance(reader, TablesReader) and composed.data.path == reader.spec.origin:
        graph = None  # The run then opens the graph.yaml itself, and notices when it is edited.
    open_run = partial(Run, graph=graph, devices=vars(composed.devices), layer=layer)
    return composed, reader, _keys_of(settings), open_run


def _keys_of(settings: dict[str, Any]) -> set[str]:
    groups = {name: keys for name, keys in settings.items() if isinstance(keys, Mapping)}
    return {*settings, *(f"{name}.{key}" for name in groups for key in groups[name])}


def _with_layer_named(settings: dict[str, Any]) -> dict[str, Any]:
    """`model.layer` may be the class itself."""
    named = {key: layer_name(value) for key, value in settings.items()}
    if isinstance(group := named.get("model"), dict):
        named["model"] = _with_layer_named(group)
    return named
