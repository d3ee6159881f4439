"""The state from which a run continues exactly."""

import json
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from heddle.data.dataset import Dataset
from heddle.engine import migrate
from heddle.engine.checkpoint import (
    BEST,
    SUMMARY,
    Description,
    load_checkpoint,
    read_tensors,
    write_tensors,
)
from heddle.engine.stored_tables import check_tables
from heddle.features.history import HistoryLayout
from heddle.overrides import defaults_for, flattened
from heddle.reporting.compare import SEARCH_STATE
from heddle.runtime.errors import HeddleError, Stopped
from heddle.runtime.options import from_dict
from heddle.settings import Settings
from heddle.training.digests import data_digests
from heddle.training.folder import STATES, stored_config
from heddle.training.search_state import SearchState
from heddle.training.signals import Signals, stops_the_run
from heddle.training.stored_weights import (
    load_weights,
    remove_unused_tables,
    store_slices,
    weights_of,
)
from heddle.training.trainer import Progress, Trainer

log = logging.getLogger(__name__)

# What may change between the parts of a run. The data is compared by its contents, and the
# batch size as that of all ranks together.
_FREE = (
    "trainer.epochs", "trainer.max_steps", "trainer.patience", "trainer.log_every",
    "trainer.checkpoint_", "trainer.inference_memory_gb", "sampler.prefetch", "data.path",
    "data.cache_dir", "devices.", "tracking.", "report.", "run_dir", "resume", "accept",
    "trainer.budget_minutes", "trainer.decay_steps", "trainer.backtest", "sampler.batch_size",
)  # fmt: skip


class Resumer:
    """Keeps `last.pt`, and the one before it in case that is found damaged.

    Every rank calls its methods, and the first alone touches the files.
    """

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self.trainer, self.folder, self.metrics = trainer, folder, folder / "metrics.jsonl"
        self.paths = [folder / state for state in STATES]
        self.data = data_digests(trainer.pipeline.dataset)
        self.ranks, self.saved_at, self.signals = trainer.ranks, time.monotonic(), Signals()
        # None for a run whose readings and encoders follow from its data. See `stored_reading`.
        self.readings: dict[str, Any] | None = None
        if any(theirs != self.data for theirs in self.ranks.gather(self.data)):
            raise HeddleError("The ranks have read different data. Give every host the same files.")

    def save(self) -> None:
        trainer = self.trainer
        losses = self.ranks.gather(float(trainer.progress.loss_sum))
        state = {"weights": weights_of(trainer.module), "optimizer": trainer.optimizer.state_dict()}
        state = store_slices(state, self.paths[0], self.ranks)
        self.ranks.lead(lambda: self._write(state, losses))
        self.saved_at = time.monotonic()

    def _write(self, state: dict[str, Any], losses: list[float]) -> None:
        trainer, (last, previous) = self.trainer, self.paths
        meta = {
            "settings": asdict(trainer.pipeline.settings),
            "data": self.data,
            "readings": self.readings,
            "providers": providers_of(trainer),
            "ranks": self.ranks.size,
            "progress": asdict(replace(trainer.progress, loss_sum=0.0)),
            "loss_sums": losses,
            "metrics_bytes": self.metrics.stat().st_size,
        }
        if last.exists():
            last.replace(previous)
        write_tensors(last, {"meta": json.dumps(meta), **state})
        remove_unused_tables(last.parent)

    def restore(self) -> None:
        """Take up the newest sound state, from any number of ranks. With none, start afresh."""
        trainer, stored = self.trainer, dict[str, Any]()
        progress, losses, is_found = self.ranks.lead(lambda: self._read(stored))
        trainer.progress = replace(progress, loss_sum=losses[self.ranks.rank])
        if is_found:
            load_weights(trainer.module, stored.get("weights", {}), self.ranks)
            trainer.optimizer.load_state_dict(stored.get("optimizer", {}))

    def _read(self, stored: dict[str, Any]) -> tuple[Progress, list[float], bool]:
        """Fills `stored`. Returns what the other ranks need to know."""
        stored.update(self._newest() or {})
        meta = json.loads(stored["meta"]) if stored else {}
        progress, length = Progress(**meta.get("progress", {})), meta.get("metrics_bytes", 0)
        if stored:
            self._refuse_differences(meta)
            self._refuse_going_back(progress.step)
            self.readings = meta["readings"]
        elif (self.folder / BEST).exists() or (self.folder / SEARCH_STATE).exists():
            # config.yaml does not give the number of ranks, so take any that makes the same batch.
            config: Any = stored_config(self.folder)
            items = self.trainer.loader.batch_size // self.trainer.settings.accumulate
            ranks, left = divmod(items, config["sampler"]["batch_size"])
            before = {"settings": config, "data": {}, "ranks": self.ranks.size if left else ranks}
            self._refuse_differences(before)
        if progress.best:
            try:
                check_tables(read_tensors(self.folder / BEST, lazily=True))
            except (HeddleError, FileNotFoundError) as error:
                log.warning("Warning: %s The best model is chosen anew from here on.", error)
                progress.best, progress.stale = None, 0
        log.info("Continuing from step %d.", progress.step)
        for scratch in self.paths[0].parent.glob(".*.pt.*.tmp"):  # Left by a kill during a write.
            scratch.unlink()
        if self.metrics.exists() and self.metrics.stat().st_size > length:
            with self.metrics.open("r+") as file:  # The later steps are about to be taken again.
                file.truncate(length)
        if len(losses := meta.get("loss_sums", [])) != self.ranks.size:
            losses = [float(sum(losses))] + [0.0] * (self.ranks.size - 1)
        return progress, losses, bool(stored)

    def _refuse_going_back(self, step: int) -> None:
        """From a state older than its end, a shorter run would replace a finished run's model."""
        with suppress(FileNotFoundError, ValueError):
            ended = json.loads((self.folder / SUMMARY).read_text())["steps"]
            if max(step, self.trainer.total_steps) < ended:
                raise HeddleError(
                    f"resume=true: the run in {self.folder} finished at step {ended}, and its "
                    f"state is that of step {step}. Let it run as long again, or choose a new "
                    "run_dir."
                )

    def _newest(self) -> dict[str, Any] | None:
        failures = []
        for path in filter(Path.exists, self.paths):
            try:
                check_tables(stored := read_tensors(path, lazily=True))
            except HeddleError as error:
                failures.append(error)
                continue
            if failures:
                log.warning("Warning: %s Using %s.", failures[0], path.name)
                path.replace(self.paths[0])
            return stored
        if failures:
            raise failures[0]
        return None

    def _refuse_differences(self, meta: dict[str, Any]) -> None:
        settings = self.trainer.pipeline.settings
        refuse_differences(self.folder, meta, settings, self.data, self.ranks.size)

    def after_step(self) -> None:
        settings, step = self.trainer.settings, self.trainer.progress.step
        by_steps = settings.checkpoint_steps and step % settings.checkpoint_steps == 0
        overdue = time.monotonic() - self.saved_at > 60 * settings.checkpoint_minutes
        # Clocks and signals differ between ranks, so all act on what any has seen.
        seen = torch.tensor([int(overdue), self.signals.take()])
        overdue, number = self.ranks.max_(seen).tolist()
        if by_steps or overdue or number:
            self.trainer.require_finite_weights()
            self.save()
        if number and stops_the_run(number):
            raise Stopped(
                f"Stopped at step {step}. Add resume=true run_dir={self.folder} to go on.",
                number,
            )


def refuse_differences(
    folder: Path, meta: dict[str, Any], now: Settings, data: dict[str, str], ranks: int
) -> None:
    """`meta` has the settings, the digests of the data and the ranks of the run in `folder`."""
    before = flattened(from_dict(Settings, migrate.settings(meta["settings"])))
    changed = [
        f"{key} was {before[key]} and is now {value}"
        for key, value in flattened(now).items()
        if not key.startswith(_FREE) and str(before[key]) != str(value)
    ]
    changed += _another_batch(
        before["sampler.batch_size"], meta["ranks"], now.sampler.batch_size, ranks
    )
    changed = changed or _data_differences(meta, data)
    if changed:
        raise HeddleError(
            f"resume=true: this is not the run in {folder}: {'; '.join(changed)}. "
            "Repeat its command on its data, or choose another run_dir."
        )


def _another_batch(before: int, ranks_before: int, now: int, ranks: int) -> list[str]:
    """A step must have the same items as before, however many ranks divide them."""
    if (total := before * ranks_before) == now * ranks:
        return []
    if ranks == ranks_before:
        return [f"sampler.batch_size was {before} and is now {now}"]
    fix = f"sampler.batch_size={total // ranks}"
    return [
        f"the number of ranks was {ranks_before} and is now {ranks}, and to keep its {total} items "
        f"a step it needs {'a number of ranks that divides them' if total % ranks else fix}"
    ]


def _data_differences(meta: dict[str, Any], data: dict[str, str]) -> list[str]:
    return [
        f"the data differs in its {part}"
        for part in data
        if data[part] != meta["data"].get(part, data[part])
    ]


# What a resumed run takes from its folder before it is built.


def stored_defaults(
    settings: Settings, recipe: str | None, named: Collection[str]
) -> dict[str, Any]:
    """The resumed run's values for the settings that were added after it began, and for those of
    a recipe that it began without.

    Its command does not name those, and their defaults may have changed since.
    """
    folder = resumed_folder(settings)
    search = folder and settings.model.kind == "auto" and SearchState.read(folder)
    if not (config := search.settings if search else folder and stored_config(folder)):
        return {}
    now, defaults = flattened(settings), defaults_for(settings.model.kind, recipe)
    stored = flattened(from_dict(Settings, migrate.settings(config)))
    plain = defaults_for(settings.model.kind, None)
    unset = {key: value for key, value in plain.items() if stored[key] == value != defaults[key]}
    return {
        key: value
        for key, value in (migrate.settings_as_before(config) | unset).items()
        if key not in named and value != now[key] == defaults[key]
    }


def stored_reading(settings: Settings) -> dict[str, Any]:
    """The `readings` and `encoders` with which the run that `settings` resume must read its data.

    Most runs need neither, since their data gives the same again, and so find their graph in the
    cache. A state that holds `readings` needs its model's, or those if it has no model yet.
    """
    if not (folder := resumed_folder(settings)):
        return {}
    if (search := SearchState.read(folder)) and search.readings:
        return {"readings": search.readings, "encoders": None}
    if (readings := _state_meta(folder).get("readings")) is None:
        return {}
    if model := _stored_model(folder):
        return {"readings": model.schema.readings, "encoders": model.schema.encoders}
    return {"readings": readings, "encoders": None}


def stored_providers(folder: Path, dataset: Dataset) -> dict[str, Any]:
    """The feature providers of the state in `folder`, or else of its model, as `_providers`.

    There are none for other data, which they might not fit, and which `Resumer` refuses.
    """
    if not (meta := _state_meta(folder)):
        return {}
    providers = meta["providers"]
    if providers is None and (model := _stored_model(folder)):
        providers = _providers(model.history, model.task.head)
    return providers if providers and not _data_differences(meta, data_digests(dataset)) else {}


def providers_of(trainer: Trainer) -> dict[str, Any]:
    return _providers(trainer.pipeline.shape.history, trainer.task.head.describe())


def _providers(history: HistoryLayout | None, head: dict[str, Any]) -> dict[str, Any]:
    """The descriptions of those of the `nodes` and of the `pairs`, where a model has any."""
    found = {"nodes": history and history.describe(), "pairs": head.get("provider")}
    return {key: described for key, described in found.items() if described}


def resumed_folder(settings: Settings) -> Path | None:
    return Path(settings.run_dir).expanduser() if settings.resume and settings.run_dir else None


def has_begun(settings: Settings) -> bool:
    """Whether `settings` resume a run that has saved something to go on from."""
    folder = resumed_folder(settings)
    return bool(folder and (_state_meta(folder) or SearchState.read(folder)))


def _state_meta(folder: Path) -> dict[str, Any]:
    for state in STATES:
        with suppress(HeddleError, OSError):
            return json.loads(read_tensors(folder / state, lazily=True)["meta"])
    return {}


def _stored_model(folder: Path) -> Description | None:
    with suppress(HeddleError, OSError):
        return load_checkpoint(folder / BEST, lazily=True)[0]
    return None
