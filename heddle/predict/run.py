"""`Run`: a trained run that answers questions."""

import copy
import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from torch import Tensor

from heddle.data.placement import DeviceSettings
from heddle.dataset.readers.base import Reader, Same
from heddle.dataset.readers.registry import DataSettings, as_reader, open_reader
from heddle.engine.checkpoint import BEST, Description, load_checkpoint
from heddle.engine.out_of_memory import memory_advice
from heddle.predict.explain.table import DEFAULT_TOP, as_table, explanations
from heddle.predict.predictor import Predictor
from heddle.predict.stored_graph import needed_by, stored_graph
from heddle.reporting.trackers import to_json
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import stamp_if_any, stamps
from heddle.settings import accepted
from heddle.tasks.base import PredictionRequest

T = TypeVar("T")


class Run:
    """A trained run. It loads at the first question, and again only when its checkpoint or its
    tables have changed.

    Args:
        graph: From `heddle.load_graph`, or the folder or database of the run's tables; by default,
            the graph trained on.
        devices: The keys `graph`, `features` and `compute`, as `heddle-predict` takes them.
        layer: For a run of `model=custom`, its class as `my.module.Layer`.
        accept: The checks of newer data to skip, such as `["stale"]`. Each question takes it too.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        graph: Reader | None = None,
        *,
        devices: Mapping[str, str] | None = None,
        layer: str | type | None = None,
        accept: Sequence[str] = (),
    ) -> None:
        self._accept = accepted(accept)
        self._devices, self._layer = DeviceSettings(**devices or {}), layer
        self.run_dir, self._graph = Path(run_dir).expanduser(), graph
        self._checkpoint_path()
        self._kept: dict[str, tuple[Any, Any]] = {}  # Its source's state, and then each value.
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_kept", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _kept={}, _lock=threading.RLock())

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        path = self.run_dir / "summary.json"
        if not path.is_file():
            raise HeddleError(f"There is no {path}. Finish the run with resume=true.")
        return json.loads(path.read_text())

    @memory_advice("prediction")
    def predict(
        self,
        graph: Reader | None = None,
        *,
        drop_relations: Sequence[str] = (),
        accept: Sequence[str] = (),
        pairs: Any = None,
        top_k: int | None = None,
        relation: str | None = None,
        ids: Any = None,
        at: Any = None,
        examples: Any = None,
        rows: Mapping[str, Any] | None = None,
        threshold: float | None = None,
        candidates: Any = None,
        exclude: Any = None,
        similar: Any = None,
        node_type: str | None = None,
        unknown: str = "error",
    ) -> pa.Table:
        """The table that `heddle-predict` writes for the same keys. `pairs` and `examples` may be
        data frames, and `at` a date. `candidates` and `exclude` may be frames or lists, and
        `node_type` is that of the ids of `similar`.

        `rows` is `{ENTRY: [{column: value}, ...]}`, where an entry is a node type or edge table of
        graph.yaml. They join the graph for this call only, as if their files had them.
        """
        asked = PredictionRequest(
            ids, at, examples, pairs, top_k, relation, candidates, exclude, similar, node_type
        )
        with self._lock:
            predictor = self._predictor(graph, drop_relations, accept=accept)
            first, *others = predictor.answer(asked, rows, threshold, unknown)
            return pa.concat_tables([first, *others]) if others else first

    @memory_advice("prediction")
    def embed(
        self,
        node_type: str,
        graph: Reader | None = None,
        *,
        drop_relations: Sequence[str] = (),
        accept: Sequence[str] = (),
        ids: Any = None,
        at: Any = None,
        rows: Mapping[str, Any] | None = None,
        unknown: str = "error",
    ) -> pa.Table:
        """The `id` and `embedding` of each node of a type. `rows` are as in `predict`."""
        asked = PredictionRequest(ids, at)
        with self._lock:
            predictor = self._predictor(graph, drop_relations, accept=accept)
            return pa.concat_tables(predictor.embeddings(node_type, asked, rows, unknown))

    @memory_advice("prediction")
    def evaluate(
        self,
        graph: Reader | None = None,
        *,
        drop_relations: Sequence[str] = (),
        accept: Sequence[str] = (),
        threshold: float | None = None,
    ) -> dict[str, dict[str, float | None]]:
        """The `valid` and `test` metrics on a graph's own labels. An undefined one is None."""
        with self._lock:
            return json.loads(
                to_json(self._predictor(graph, drop_relations, accept=accept).evaluate(threshold))
            )

    @memory_advice("prediction")
    def explain(
        self,
        ids: Any = None,
        graph: Reader | None = None,
        *,
        drop_relations: Sequence[str] = (),
        accept: Sequence[str] = (),
        pairs: Any = None,
        relation: str | None = None,
        at: Any = None,
        top: int = DEFAULT_TOP,
    ) -> pa.Table:
        """The `top` reasons for each id's prediction, or for each pair's, largest first."""
        asked = PredictionRequest(ids, at, pairs=pairs, relation=relation)
        with self._lock:
            return as_table(
                explanations(self._predictor(graph, drop_relations, accept=accept), asked, top)
            )

    def _checkpoint_path(self) -> Path:
        if not (best := _within(self.run_dir, BEST)).is_file():
            raise HeddleError(
                f"run_dir={self.run_dir}: there is no {BEST} in it. Name a trained run."
            )
        return best

    def _keep(self, name: str, state: Any, make: Callable[[], T]) -> T:
        if name not in self._kept or self._kept[name][0] != state:
            self._kept.pop(name, None)  # So that the old one's memory is free for the new one.
            self._kept[name] = state, make()
        return self._kept[name][1]

    def _predictor(
        self, graph: Any, drop: Sequence[str], path: str | None = None, accept: Sequence[str] = ()
    ) -> Predictor:
        """Where a few files tell all, a look at those spares the search for changes."""
        asked = Same(self._graph if graph is None else graph), list(drop), path, accepted(accept)
        before, files = self._kept.pop("watched", (None, []))
        now = asked, list(map(stamp_if_any, files))  # Before they are read.
        if now == before:
            self._kept["watched"] = now, files
            return self._kept["predictor"][1]
        predictor = self._searched_predictor(graph, drop, path, accept)
        if not isinstance(asked[0].value, str | os.PathLike):
            places = _places(_data_at(predictor.description.settings.data, path).path)
            if (tables := predictor.reader.fixed_files()) is not None:
                watched = list(map(str, [self.run_dir / BEST, *places, *tables]))
                self._kept["watched"] = now if watched == files else None, watched
        return predictor

    def _searched_predictor(
        self, graph: Any, drop: Sequence[str], path: str | None, accept: Sequence[str]
    ) -> Predictor:
        best, skipped = self._checkpoint_path(), self._accept | accepted(accept)
        written = stamps([best])
        description, weights = self._keep("checkpoint", written, lambda: _load(best))
        graph = self._graph if graph is None else graph
        if graph is None:
            data = _data_at(description.settings.data, path)
            files = [place for place in _places(data.path) if place.exists()]

            def opened() -> Reader:
                stored = stored_graph(self.run_dir, path, description.settings.data.path)
                try:
                    return stored or open_reader(data, trusted=bool(path))
                except HeddleError as error:
                    if any(map(Path.is_file, files)):
                        raise
                    raise HeddleError(f"{error}{needed_by(description.schema)}") from None

            reader = self._keep("reader", (data, stamps(files)), opened)
        elif isinstance(graph, str | os.PathLike):
            reader = stored_graph(self.run_dir, os.fspath(graph), None) or as_reader(graph)
        else:
            reader = as_reader(graph)
        return self._keep(
            "predictor",
            (written, reader.version(), list(drop), skipped),
            lambda: Predictor(
                description, weights, reader, drop, self._devices, self._layer, skipped
            ),
        )


@lru_cache
def _within(folder: Path, name: Path) -> Path:
    """Making a path takes longer than looking at its file, which each answer does."""
    return folder / name


@lru_cache
def _places(path: str | None) -> tuple[Path, ...]:
    return (place := Path(path).expanduser(), place / "graph.yaml") if path else ()


def snapshot(run: Run, drop_relations: Sequence[str] = (), path: str | None = None) -> Predictor:
    """A new predictor, loaded from the checkpoint and the data as they are now. It never looks at
    either again, and shares nothing with `run`. `path` is `data.path`."""
    return copy.copy(run)._predictor(None, drop_relations, path).freeze()


def _load(path: Path) -> tuple[Description, dict[str, Tensor]]:
    """A run may predict on another machine, or in another folder, where its cache is not."""
    description, weights = load_checkpoint(path)
    data = description.settings.data
    if data.cache_dir and not os.access(Path(data.cache_dir).expanduser(), os.W_OK):
        settings = replace(description.settings, data=replace(data, cache_dir=None))
        description = replace(description, settings=settings)
    return description, weights


def _data_at(trained: DataSettings, path: str | None) -> DataSettings:
    """A newer graph has the format of the one trained on, or else is a graph.yaml."""
    if path is None:
        return trained
    is_spec = path.lower().endswith((".yaml", ".yml")) or Path(path, "graph.yaml").is_file()
    if is_spec or not (trained.path or trained.kind == "pyg"):
        return DataSettings(kind="tables", path=path)
    return replace(trained, path=path)
