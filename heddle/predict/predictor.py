"""A stored model on a graph, old or new, loaded once."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import Dataset, RawGraph
from heddle.data.ids import IdIndex
from heddle.data.placement import DeviceSettings
from heddle.dataset.active_nodes import ActiveNodes, activity_rule
from heddle.dataset.activity import with_activity
from heddle.dataset.assemble import with_feature_dtype
from heddle.dataset.cold_nodes import ColdIds, marked, with_cold_nodes
from heddle.dataset.load import load_aligned
from heddle.dataset.new_rows import NewRows, RowReader
from heddle.dataset.overlay_building import ChangesOldRows, NewPart, overlay_of
from heddle.dataset.readers.base import Reader
from heddle.dataset.readers.tables import TablesReader
from heddle.dataset.schema import align
from heddle.engine import migrate
from heddle.engine.assembly import assemble_pipeline, job_of
from heddle.engine.checkpoint import Description
from heddle.engine.newer_data import checked, last_example_time, readings_with_rows, refuse_time
from heddle.engine.paths import open_inference
from heddle.engine.trained_rows import without_trained_rows
from heddle.features.text.model import encoding_on
from heddle.ingest.read_options import ReadOptions
from heddle.models.base import ModelShape
from heddle.models.custom import layer_name
from heddle.predict.explain.cells import Cells
from heddle.predict.lists import checked_lists
from heddle.predict.loaded import LoadedInference
from heddle.predict.similar import Neighbours, type_of
from heddle.predict.threshold import at_threshold, check_threshold
from heddle.predict.unknown_ids import despite_unknown_ids
from heddle.questions.changes import changes_to_predict, describe_predict
from heddle.runtime.errors import HeddleError
from heddle.settings import OpsSettings, Settings
from heddle.tasks.base import Embed, PredictionRequest, Task
from heddle.tasks.node import NodeTask
from heddle.tasks.outcomes import Metrics
from heddle.tasks.registry import build_task

log = logging.getLogger(__name__)


class Predictor:
    """For answers, all of the graph's edges carry messages, those that training held out too.

    `layer` names the class of a run of `model=custom`. The name in a checkpoint is never imported.
    """

    def __init__(
        self,
        description: Description,
        weights: dict[str, Tensor],
        reader: Reader,
        drop: Sequence[str],
        devices: DeviceSettings,
        layer: str | type | None = None,
        accept: Collection[str] = (),
    ) -> None:
        _refuse_another_question(description, reader)
        self.description, self.weights, self.reader, self.drop = description, weights, reader, drop
        self.settings = _for_prediction(description.settings, devices, layer_name(layer))
        self._loaded: tuple[Task, LoadedInference] | None = None
        self._neighbours: Neighbours | None = None  # Of the loaded graph,
        self._active: ActiveNodes | None = None  # as is this.
        self._digest: str | None = None
        self._frozen, self.accept = False, accept

    def freeze(self) -> "Predictor":
        """Load the data now, and answer from it whatever becomes of its source."""
        version = self.reader.version()
        self._loaded, self._frozen = self._load(with_labels=False), True
        if isinstance(self.reader, TablesReader):
            rows = self._row_reader
            if rows.may_change_old_rows or not self._takes_overlays:
                rows.prepare()
                if self.reader.version() != version:  # Its tables may be newer than the graph.
                    rows.dataset = self._whole({}, {})
                    self._loaded = self._assemble(rows.dataset)
        return self

    def answer(
        self,
        asked: PredictionRequest,
        rows: Any = None,
        threshold: float | None = None,
        unknown: str = "error",
    ) -> Iterator[pa.Table]:
        """`rows` is `{ENTRY: [{column: value}]}`. They join the graph for this question only."""
        check_threshold(threshold, self.description.task.head)
        asked = checked_lists(asked, self.description)

        def tables(asked: PredictionRequest, cold: ColdIds) -> Iterator[pa.Table]:
            task, embed, asked = self._edited(asked, rows, cold, may_ask_events=True)
            if asked.similar is None:
                task = self._of_active_nodes(at_threshold(task, threshold), asked, rows)
                return task.answer(asked, embed)
            if task is not self._task:
                return Neighbours(task, embed)(asked)
            self._neighbours = self._neighbours or Neighbours(task, embed)
            return self._neighbours(asked)

        with encoding_on(self.settings.devices.compute):
            if asked.similar is not None:  # Before any id is skipped or made cold.
                asked = replace(asked, node_type=type_of(self._edited(asked, rows, {})[0], asked))
            return despite_unknown_ids(asked, unknown, tables)

    def embeddings(
        self, node_type: str, asked: PredictionRequest, rows: Any = None, unknown: str = "error"
    ) -> Iterator[pa.Table]:
        def tables(asked: PredictionRequest, cold: ColdIds) -> Iterator[pa.Table]:
            task, embed, asked = self._edited(asked, rows, cold)
            return task.embeddings(node_type, asked, embed)

        with encoding_on(self.settings.devices.compute):
            return despite_unknown_ids(asked, unknown, tables)

    def _edited(
        self, asked: PredictionRequest, rows: Any, cold: ColdIds, may_ask_events: bool = False
    ) -> tuple[Task, Embed, PredictionRequest]:
        """The task and the model on the graph with these rows and cold nodes, and the question.
        For a run on the events of edges, an empty one asks about those that have no label."""
        task, embed = self._unlabelled(asked)
        new = {} if _is_nothing(rows) else self._row_reader.parse(rows)
        is_empty = may_ask_events and all(key is None for key in vars(asked).values())
        if is_empty and self._asks_edge_events:
            asked = PredictionRequest(pairs=self._row_reader.open_events(new))
        if not (new or cold):
            _refuse_default_time(task.dataset, asked)
            return task, embed, asked
        if self._takes_overlays:
            with suppress(ChangesOldRows):
                part = self._row_reader.part(new) if new else NewPart(RawGraph({}, {}, None), {})
                readings = readings_with_rows(task.dataset, part.graph)
                part = replace(part, graph=with_cold_nodes(part.graph, cold, task.dataset))
                overlay = overlay_of(task.dataset, part, self._embedded)
                overlay = marked(replace(overlay, readings=readings), cold)
                _refuse_default_time(overlay, asked)
                return task.on(overlay), embed.on(overlay), asked
        if not isinstance(self.reader, TablesReader):
            raise HeddleError("unknown=cold: this run needs a graph.yaml for that. Use skip.")
        task, embed = self._assemble(self._whole(new, cold))
        _refuse_default_time(task.dataset, asked)
        return task, embed, asked

    def _of_active_nodes(self, task: Task, asked: PredictionRequest, rows: Any) -> Task:
        """A question that names no node is about those that meet a forecast's `active_within`."""
        if not (asked.ids is None and asked.examples is None and isinstance(task, NodeTask)):
            return task
        reader, readings = self.reader, task.dataset.readings
        if not (task.timed and isinstance(reader, TablesReader)):
            return task
        if not activity_rule(reader.spec, readings):
            return task
        if not _is_nothing(rows):
            return task.among(self._row_reader.active_nodes(self._row_reader.parse(rows)))
        self._active = self._active or self._row_reader.active_nodes({})
        return task.among(self._active)

    def require_data_of(self, other: "Predictor") -> None:
        """Refuse data that cannot serve its own last time, or that of the `other`. A file that is
        half copied looks like older data."""
        for predictor in (self, other):
            refuse_time(self._task.dataset, predictor._task.dataset.last_time)

    def dataset_with(self, rows: Any) -> Dataset:
        """The whole data set, built again with `rows` at the ends of its tables."""
        return self._whole(self._row_reader.parse(rows), {})

    @property
    def _task(self) -> Task:
        return (self._loaded or self._unlabelled(PredictionRequest()))[0]

    @property
    def _asks_edge_events(self) -> bool:
        label = (self.description.schema.readings.get("known") or {}).get("label")
        return bool(label and label["entry"].startswith("edges."))

    @property
    def _takes_overlays(self) -> bool:
        """Without keys, draws follow the nodes' numbers, which new nodes may shift.
        The kernels of `model=paths` walk one whole graph."""
        task = self._task
        return task.embeds_nodes and task.dataset.graph.node_key is not None

    @cached_property
    def _row_reader(self) -> RowReader:
        if not isinstance(self.reader, TablesReader):
            raise HeddleError("rows: new rows go only with a graph that a graph.yaml describes.")
        dropped = [*self.description.schema.dropped, *self.drop]
        return RowReader(self.reader.spec, self._task.dataset, dropped)

    @cached_property
    def cells(self) -> Cells:
        """What explanations quote from the user's tables."""
        return Cells(self.reader, self._task.dataset)

    @cached_property
    def _embedded(self) -> dict[str, IdIndex]:
        ids = {name: stored.embedding_ids for name, stored in self.description.schema.types.items()}
        return {name: IdIndex(known) for name, known in ids.items() if known is not None}

    def _whole(self, rows: NewRows, cold: ColdIds) -> Dataset:
        raw, schema = self._row_reader.whole(rows), self.description.schema
        raw = with_cold_nodes(with_activity(raw, schema.readings), cold, self._task.dataset)
        dataset = marked(align(raw, schema, []), cold)
        # The rows may fill a gap. The ids were judged without the cold ones.
        dataset = checked(self.description, dataset, {*self.accept, "ids"}, self.drop)
        return with_feature_dtype(dataset, self.settings.data.feature_dtype)

    def evaluate(self, threshold: float | None = None) -> dict[str, Metrics]:
        """On the data's own labels and splits, by the protocol of training."""
        check_threshold(threshold, self.description.task.head)
        task, embed = self._load(with_labels=True)
        task = at_threshold(task, threshold)
        refuse_time(task.dataset, last_example_time(task.dataset))
        if not task.splits:
            raise HeddleError(
                "This data has no labelled valid or test rows to measure the model on."
            )
        found = {split: task.evaluate(embed, split) for split in task.splits}
        return {"valid": {}, "test": {}} | found

    def _unlabelled(self, asked: PredictionRequest) -> tuple[Task, LoadedInference]:
        """A question about the whole graph can afford to look for changes in all of its values."""
        if self._loaded is None or (
            asked.ids is None and asked.similar is None and not self._frozen
        ):
            digest = self.reader.digest()
            if self._loaded is None or digest != self._digest:
                # So that its memory is free for the new one.
                self._loaded = self._neighbours = self._active = None
                self._loaded, self._digest = self._load(with_labels=False), digest
        return self._loaded

    def _load(self, with_labels: bool) -> tuple[Task, LoadedInference]:
        return self._assemble(self._dataset(with_labels), remember=not with_labels)

    def _assemble(self, dataset: Dataset, remember: bool = True) -> tuple[Task, LoadedInference]:
        settings, stored = self.settings, self.description
        with torch.random.fork_rng([]):  # Making weights must not move the caller's generator.
            task = build_task(dataset, job_of(settings), stored.task)
            shape = replace(
                ModelShape.of(dataset, task.head.in_channels, stored.edges, stored.history),
                rates=task.head.reads_rates,
                inputs=tuple(stored.schema.types[name].inputs for name in dataset.graph.node_types),
            )
            seeds, weights = settings.sampler.batch_size, self._weights_of("model.")
            pipeline = assemble_pipeline(settings, dataset, shape, seeds, weights=weights)
        try:
            task.head.load_state_dict(self._weights_of("head."))
        except RuntimeError as error:
            raise HeddleError(f"The checkpoint's weights do not fit its task: {error}") from error
        pipeline.model.eval()
        task.head.to(pipeline.placement.compute)
        return task, open_inference(pipeline, partial(LoadedInference, remember=remember))

    def _dataset(self, with_labels: bool) -> Dataset:
        data, model, stored = self.settings.data, self.settings.model, self.description
        options = ReadOptions(
            data.split_seed,
            self.settings.task.kind,
            with_labels=with_labels,
            history=model.history,
            relative_dates=model.ages,
        )
        reader = migrate.reader(self.reader, stored.schema.readings)
        with encoding_on(self.settings.devices.compute):
            dataset = load_aligned(reader, data, options, stored.schema, list(self.drop))
        dataset = checked(stored, dataset, self.accept, self.drop)
        dataset = without_trained_rows(dataset, stored)
        for note in (*dataset.notes, *dataset.warnings):
            log.warning("Note: %s", note)
        if stored.history and dataset.graph.time is None:
            raise HeddleError("The model reads the times of edges, and this graph's have none.")
        return dataset

    def _weights_of(self, prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in self.weights.items() if k.startswith(prefix)}


def _refuse_another_question(trained: Description, reader: Reader) -> None:
    if isinstance(reader, TablesReader):
        asked = describe_predict(reader.spec, trained.settings.task.kind)
        if changes := changes_to_predict(trained.schema.readings, asked):
            raise HeddleError(
                f"{reader.spec.origin}: the model was trained on another question: {changes}. "
                "Restore `predict`, or train a new model."
            )


def _refuse_default_time(dataset: Dataset, asked: PredictionRequest) -> None:
    """The times that a question names are checked as they are read."""
    if asked.at is None and asked.examples is None and asked.pairs is None:
        refuse_time(dataset, dataset.last_time)


def _is_nothing(rows: Any) -> bool:
    return rows is None or (isinstance(rows, Mapping) and not rows)


def _for_prediction(trained: Settings, devices: DeviceSettings, layer: str | None) -> Settings:
    model = trained.model
    if model.kind == "custom" and not layer:
        raise HeddleError(
            f"This run has a layer of your own, {model.layer!r}. A checkpoint never runs code, so "
            "name it again if you trust it: model.layer=CLASS, or Run(..., layer=CLASS)."
        )
    if model.kind != "custom" and layer not in (None, model.layer):
        raise HeddleError(f"model.layer={layer}: this goes only with a run of model=custom.")
    return replace(
        trained,
        model=replace(model, layer=layer or model.layer),
        devices=devices,
        ops=OpsSettings(),
        trainer=replace(trained.trainer, precision="fp32"),
    )
