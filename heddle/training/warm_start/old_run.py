"""The run that `init_from` names: its checkpoint, its settings, and how it read its data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from heddle.data.dataset import Dataset, InputShape
from heddle.dataset.readers.base import ReaderSettings
from heddle.engine.checkpoint import BEST, Description, copy_checkpoint, load_checkpoint
from heddle.engine.newer_data import checked, last_example_time, refuse_time
from heddle.ingest.read_options import ReadOptions
from heddle.questions.changes import changes_to_predict
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import walk
from heddle.settings import CHECKS, Settings
from heddle.tasks.base import Task

INITIAL = BEST.with_name("initial.pt")  # A run's own copy of the checkpoint that it started from.
# Where a run is kept and what it runs on belong to that run alone.
_NOT_INHERITED = (
    "run_dir", "resume", "init_from", "accept",
    "tracking.", "devices.", "ops.", "report.", "data.cache_dir",
    "sampler.prefetch", "trainer.precision", "trainer.budget_minutes",
)  # fmt: skip
_OF_ANY_READER = {f"data.{entry.name}" for entry in fields(ReaderSettings)} - {"data.kind"}
# These restate graph.yaml. A new run makes its own.
_READ_ANEW = ("question", "recipe", "known", "loose_split")


@dataclass(frozen=True)
class OldRun:
    name: str  # As `init_from` spells it.
    description: Description
    weights: dict[str, Any]  # As `read_tensors` gives them lazily.
    accept: Collection[str] = ()  # The checks of newer data to skip.
    drop: Sequence[str] = ()  # The relations that the new run leaves out.

    @staticmethod
    def of(settings: Settings) -> "OldRun | None":
        """Refuses settings that do not fit its weights."""
        if not settings.init_from:
            return None
        path = _checkpoint(settings.init_from, settings.run_dir, settings.resume)
        accept = CHECKS if path.name == INITIAL.name else settings.accept  # It has begun.
        stored = load_checkpoint(path, lazily=True)
        old_run = OldRun(settings.init_from, *stored, accept, settings.data.drop_relations)
        old_run.check_settings(_by_key(settings))
        return old_run

    def check_settings(self, values: Mapping[str, Any]) -> None:
        old = _by_key(self.description.settings)
        for key in filter(_shapes_weights, ["model.kind", *old]):
            if values.get(key, old[key]) != old[key]:
                raise self._misfit(key.removesuffix(".kind"), old[key], values[key])

    def _misfit(self, key: str, before: Any, now: Any) -> HeddleError:
        return HeddleError(
            f"{key}={now} does not fit the weights of init_from={self.name}, which has "
            f"{key}={before}. Keep that value, or train without init_from."
        )

    @property
    def unit_of_time(self) -> float | None:
        layout = self.description.history or self.description.edges
        return layout.unit if layout else None

    def reading(self, options: ReadOptions) -> ReadOptions:
        """To read cells, encode features and split rows as this run did."""
        schema = self.description.schema
        readings = {key: value for key, value in schema.readings.items() if key not in _READ_ANEW}
        if "absolute" in (head := self.description.task.head):  # Its outputs keep their meaning.
            readings["totals"] = head["kind"] == "total" or not head.get("signed", True)
        return replace(options, encoders=schema.encoders, readings=readings, trains=True)

    def check_classes(self, dataset: Dataset) -> None:
        """Refuse labels that spell this run's classes anew, since both spellings would be kept."""
        old = tuple(self.description.schema.readings.get("label", {}).get("classes", ()))
        if not old or not (examples := dataset.examples) or not (labels := examples.labels):
            return
        if len(labels.classes) <= len(old) or labels.classes[: len(old)] != old:
            return
        values = labels.values[examples.split > 0]
        used = (values.any(0).nonzero()[:, 0] if labels.has_tags else values.unique()).tolist()
        splits_two = len(old) == len(used) == 2 and used != [0, 1] and not labels.has_tags
        if used and (used[0] >= len(old) or splits_two):
            before, now = (
                ", ".join(f"'{name}'" for name in names[:5]) + ", ..." * (len(names) > 5)
                for names in (old, [labels.classes[number] for number in used])
            )
            raise HeddleError(
                f"init_from={self.name} has the {'tags' if labels.has_tags else 'classes'} "
                f"{before}, but these labels have {now}. Spell them as that run did, or train "
                "without init_from."
            )

    def check(self, task: Task) -> None:
        """Refuse a task or a graph that is no newer version of this run's."""
        schema, dataset, graph = self.description.schema, task.dataset, task.dataset.graph
        if not schema.types.keys() & set(graph.node_types):
            raise HeddleError(
                f"init_from={self.name} has the node types {', '.join(schema.types)}, and this "
                f"data has {', '.join(graph.node_types)}. Give it newer data of the same tables."
            )
        if task.name != self.description.task.name:
            raise self._misfit("task", self.description.task.name, task.name)
        asked = dataset.readings.get("question", {}).get("predict")
        if changes := changes_to_predict(schema.readings, asked):
            raise HeddleError(
                f"init_from={self.name} was trained on another question: {changes}. "
                "Restore `predict`, or train without init_from."
            )
        kinds = {head.get("kind") for head in (self.description.task.head, task.head.describe())}
        if kinds == {"total", "regression"}:  # One learns a logarithm, and the other does not.
            metrics = self.description.settings.trainer.metric, task.job.metric
            raise self._misfit("trainer.metric", *metrics)
        for name, features in zip(graph.node_types, dataset.features, strict=True):
            # Only a table's columns have names, by which others could be told from the old ones.
            if name in schema.types and name not in dataset.encoders and not features.has_degrees:
                before, now = schema.types[name].inputs.dense, InputShape.of(features).dense
                if before and before != now:
                    raise HeddleError(
                        f"init_from={self.name} takes {before} fixed values for each {name}, and "
                        f"this graph gives {now or 0}. Give it the same features."
                    )
        dataset = checked(self.description, dataset, self.accept, self.drop, is_aligned=False)
        refuse_time(dataset, last_example_time(dataset))


def _by_key(settings: Settings) -> dict[str, Any]:
    return {key: attrgetter(key)(settings) for key, _ in walk(Settings)}


def _shapes_weights(key: str) -> bool:
    """Or decides what they mean."""
    free = "dropout", "frontier", "trees", "history_width"
    of_model = key.startswith("model.") and not key.endswith(free)
    return of_model or key in ("task.decoder", "task.reciprocal")


def _checkpoint(init_from: str, run_dir: str | None, resume: bool) -> Path:
    source, folder = Path(init_from).expanduser(), Path(run_dir or "").expanduser()
    if run_dir and folder.resolve().is_relative_to(source.resolve()) and (source / BEST).exists():
        raise HeddleError(
            f"run_dir={run_dir} would change the folder of init_from={init_from}. Choose a new "
            "one, or continue that run with resume=true and without init_from."
        )
    if resume and (folder / INITIAL).is_file():
        return folder / INITIAL
    if not (source / BEST).is_file():
        raise HeddleError(f"init_from={init_from}: there is no {BEST} in it. Name a trained run.")
    return source / BEST


def keep_initial_weights(settings: Settings) -> None:
    """Copy the checkpoint into the new run's folder, so that resuming does not need the old run."""
    target = Path(str(settings.run_dir), INITIAL)
    if settings.init_from and not target.exists():
        copy_checkpoint(Path(settings.init_from).expanduser() / BEST, target)


def inherited_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The old run's value for each dotted key that is not among those `given`."""
    path = _checkpoint(given["init_from"], given.get("run_dir"), given.get("resume", False))
    old_run = OldRun(given["init_from"], *load_checkpoint(path, lazily=True))
    old_run.check_settings(given)  # Before the inherited values can clash with these.
    old = old_run.description.settings
    values = {
        key: value for key, value in _by_key(old).items() if not key.startswith(_NOT_INHERITED)
    }
    if old.model.kind == "custom" and not given.get("model.layer"):
        raise HeddleError(
            f"init_from={old_run.name} has a layer of your own, {old.model.layer!r}. A "
            "checkpoint never runs code, so name it again if you trust it: model.layer=CLASS."
        )
    kind = given.get("data.kind") or _kind_of_data(given, old)
    if kind == old.data.kind == "pyg" and not given.get("data.path"):
        if not given.get("data.name"):
            raise HeddleError(
                f"init_from={old_run.name} names a data set of PyG, whose files can run code. "
                "Name it again if you trust it: data.path=FOLDER, or data.name=NAME."
            )
        del values["data.path"]
    if kind != old.data.kind:
        of_old_reader = {key for key in values if key.startswith("data.")} - _OF_ANY_READER
        values = {key: values[key] for key in values.keys() - of_old_reader} | {"data.kind": kind}
    return {key: value for key, value in values.items() if key not in given}


def _kind_of_data(given: Mapping[str, Any], old: Settings) -> str:
    """Newer data has the format of the old, or else is a graph.yaml."""
    path = given.get("data.path")
    has_files = old.data.path or old.data.kind == "pyg"
    is_spec = path and (Path(path).suffix.lower() in (".yaml", ".yml") or not has_files)
    return "tables" if is_spec else old.data.kind
