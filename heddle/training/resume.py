"""The state from which a run continues exactly, and the signals that ask for it to be saved."""

import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from heddle.data.transfer import map_tensors
from heddle.errors import HeddleError, Stopped
from heddle.inference.checkpoint import read_tensors, write_tensors
from heddle.options import from_dict, walk
from heddle.settings import Settings
from heddle.training.digests import data_digests
from heddle.training.trainer import Progress, Trainer

log = logging.getLogger(__name__)

# What may change between the parts of a run. The data is compared by its contents.
_FREE = (
    "trainer.epochs", "trainer.max_steps", "trainer.patience", "trainer.log_every",
    "trainer.checkpoint_", "trainer.inference_memory_gb", "sampler.prefetch", "data.path",
    "data.cache_dir", "devices.", "tracking.", "report.", "run_dir", "resume",
)  # fmt: skip


class Resumer:
    """Keeps `last.pt`, and the one before it in case that is found damaged.

    Every rank calls its methods, and the first alone touches the files.
    """

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self.trainer, self.metrics = trainer, folder / "metrics.jsonl"
        self.paths = [folder / "checkpoints" / name for name in ("last.pt", "previous.pt")]
        self.data = data_digests(trainer.pipeline.dataset)
        self.ranks, self.saved_at, self.signal = trainer.ranks, time.monotonic(), 0
        if any(theirs != self.data for theirs in self.ranks.gather(self.data)):
            raise HeddleError("The ranks have read different data. Give every host the same files.")

    def save(self) -> None:
        self.ranks.lead(self._write)
        self.saved_at = time.monotonic()

    def _write(self) -> None:
        trainer, (last, previous) = self.trainer, self.paths
        meta = {
            "settings": asdict(trainer.pipeline.settings),
            "data": self.data,
            "by_id": trainer.pipeline.dataset.by_id,
            "ranks": self.ranks.size,
            "progress": asdict(trainer.progress),
            "metrics_bytes": self.metrics.stat().st_size,
        }
        state = {
            "weights": trainer.module.state_dict(),
            "optimizer": trainer.optimizer.state_dict(),
        }
        if last.exists():
            last.replace(previous)
        write_tensors(last, {"meta": json.dumps(meta), **state})

    def restore(self) -> None:
        """Take up the newest sound state. With none, the run starts afresh."""
        trainer, optimizer = self.trainer, self.trainer.optimizer
        state = self.ranks.lead(self._read)
        if not self.ranks.leads:
            trainer.progress, optimizer.steps, dense = state
            optimizer.dense.load_state_dict(dense)
        self.ranks.copy_lead_(
            [*trainer.module.state_dict().values(), *optimizer.moments, *optimizer.averages]
        )

    def _read(self) -> tuple[Progress, int, dict[str, Any]]:
        """Returns the small parts of the state, for the other ranks."""
        for scratch in self.paths[0].parent.glob(".*.tmp"):  # Left by a kill during a write.
            scratch.unlink()
        stored, length = self._newest(), 0
        if stored:
            meta = json.loads(stored["meta"])
            self._refuse_differences(meta)
            self.trainer.module.load_state_dict(stored["weights"])
            self.trainer.optimizer.load_state_dict(stored["optimizer"])
            self.trainer.progress, length = Progress(**meta["progress"]), meta["metrics_bytes"]
        log.info("Continuing from step %d.", self.trainer.progress.step)
        if self.metrics.exists() and self.metrics.stat().st_size > length:
            with self.metrics.open("r+") as file:  # The later steps are about to be taken again.
                file.truncate(length)
        optimizer = self.trainer.optimizer
        dense = map_tensors(optimizer.dense.state_dict(), lambda tensor: tensor.cpu())
        return self.trainer.progress, optimizer.steps, dense

    def _newest(self) -> dict[str, Any] | None:
        failures = []
        for path in filter(Path.exists, self.paths):
            try:
                stored = read_tensors(path)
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
        before, now = from_dict(Settings, meta["settings"]), self.trainer.pipeline.settings
        getters = {key: attrgetter(key) for key, _ in walk(Settings) if not key.startswith(_FREE)}
        changed = [
            f"{key} was {get(before)} and is now {get(now)}"
            for key, get in getters.items()
            if str(get(before)) != str(get(now))
        ]
        if (ranks := meta.get("ranks", 1)) != self.ranks.size:
            changed.append(f"the number of ranks was {ranks} and is now {self.ranks.size}")
        changed = changed or [
            f"the data differs in its {part}"
            for part in self.data
            if self.data[part] != meta["data"].get(part, self.data[part])
        ]
        if changed:
            raise HeddleError(
                f"resume=true: this is not the run in {self.metrics.parent}: {'; '.join(changed)}. "
                "Repeat its command on its data, or choose another run_dir."
            )

    def after_step(self) -> None:
        settings, step = self.trainer.settings, self.trainer.progress.step
        by_steps = settings.checkpoint_steps and step % settings.checkpoint_steps == 0
        overdue = time.monotonic() - self.saved_at > 60 * settings.checkpoint_minutes
        # Clocks and signals differ between ranks, so all act on what any has seen.
        overdue, number = self.ranks.max_(torch.tensor([int(overdue), self.signal])).tolist()
        if by_steps or overdue or number:
            self.trainer.require_finite_weights()
            self.save()
        if number:
            raise Stopped(
                f"Stopped at step {step}. Add resume=true run_dir={self.metrics.parent} to go on.",
                number,
            )

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """SIGINT and SIGTERM wait for the step to end. A second SIGINT acts as usual.

        A second SIGTERM does not: a scheduler sends one, and `torchrun` passes on its own.
        """
        main = threading.current_thread() is threading.main_thread()
        usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if main}

        def restore_handlers() -> None:
            for number, handler in usual.items():
                signal.signal(number, handler or signal.SIG_DFL)

        def note(number: int, _: Any) -> None:
            self.signal = number
            signal.signal(signal.SIGINT, usual[signal.SIGINT] or signal.SIG_DFL)

        for number in usual:
            signal.signal(number, note)
        try:
            yield
        finally:
            restore_handlers()


def follows_ids(folder: Path) -> bool:
    """`ReadOptions.by_id` of the run in a folder. A run keeps the splits that it started with."""
    for name in ("last.pt", "previous.pt"):
        with suppress(HeddleError, OSError):
            return json.loads(read_tensors(folder / "checkpoints" / name)["meta"]).get(
                "by_id", False
            )
    return True
