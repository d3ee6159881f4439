"""Where a run's records go: the metrics file, the progress bar and the dashboards."""

import json
import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from heddle.reporting.tensorboard_tracker import TensorBoardTracker
from heddle.reporting.wandb_tracker import WandbTracker
from heddle.runtime.errors import exit_status

log = logging.getLogger(__name__)

Record = dict[str, Any]


class Tracker(Protocol):
    def log(self, record: Record) -> None:
        """`record` has `step`, `epoch` and values under names such as `train/loss`."""

    def summarise(self, summary: Record) -> None:
        """Called once, with the final results."""

    def close(self, status: int) -> None:
        """`status` is the exit status that the run ends with."""


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, with null for an undefined metric."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.file = path.open("a", buffering=1)

    def log(self, record: Record) -> None:
        self.file.write(to_json(record) + "\n")

    def summarise(self, summary: Record) -> None:
        pass

    def close(self, status: int) -> None:
        self.file.close()


class ProgressBar:
    """A bar on a terminal, and a line for each validation in a log file."""

    def __init__(self, steps: range, metric: str) -> None:
        self.bar = tqdm(
            initial=steps.start, total=steps.stop, unit="step", dynamic_ncols=True, disable=None
        )
        self.names = "train/loss", f"valid/{metric}"
        self.shown: dict[str, str] = {}
        self.last_line = time.monotonic()

    def log(self, record: Record) -> None:
        self.shown |= {name: f"{record[name]:.4f}" for name in self.names if name in record}
        status = ", ".join(f"{name} {value}" for name, value in self.shown.items())
        if not self.bar.disable:
            self.bar.set_description(f"Epoch {math.ceil(record['epoch'])}", refresh=False)
            self.bar.set_postfix_str(status, refresh=False)
        elif self.names[1] in record or time.monotonic() > self.last_line + 10:
            self.last_line = time.monotonic()
            log.info("Epoch %.4g, step %d: %s", record["epoch"], record["step"], status)

    def summarise(self, summary: Record) -> None:
        self.bar.close()

    def close(self, status: int) -> None:
        self.bar.close()


class Guarded:
    """A tracker whose failure costs one warning, and never the run."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self.name, self.failed = name, False
        self.tracker: Tracker | None = self._attempt(start)

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            if not self.failed:
                log.warning(
                    "Warning: %s failed, and the run goes on without it: %s", self.name, error
                )
            self.failed = True
            return None

    def log(self, record: Record) -> None:
        if (tracker := self.tracker) and not self.failed:
            self._attempt(lambda: tracker.log(record))

    def summarise(self, summary: Record) -> None:
        if (tracker := self.tracker) and not self.failed:
            self._attempt(lambda: tracker.summarise(summary))

    def close(self, status: int) -> None:
        if tracker := self.tracker:
            self._attempt(lambda: tracker.close(status))


class Trackers:
    """With no arguments it records nothing, as on the ranks after the first."""

    def __init__(
        self, trackers: Sequence[Tracker] = (), progress: ProgressBar | None = None
    ) -> None:
        self.trackers, self.progress = [*trackers, *filter(None, [progress])], progress
        self._callers_error = sys.exception()  # A run may be started from an `except` block.

    def count_step(self) -> None:
        if self.progress:
            self.progress.bar.update()

    def log(self, record: Record) -> None:
        for tracker in self.trackers:
            tracker.log(record)

    def summarise(self, summary: Record) -> None:
        for tracker in self.trackers:
            tracker.summarise(summary)

    def close(self) -> None:
        """Call it through `closing` or in `finally`, where it sees the error that ends a run."""
        error = sys.exception()
        status = exit_status(error) if error and error is not self._callers_error else 0
        for tracker in reversed(self.trackers):
            tracker.close(status)


def open_trackers(
    folder: Path, config: Record | None, steps: range, metric: str, replay: bool = False
) -> Trackers:
    """`config` is the run's settings, or None for no dashboards. `steps` are those still to take.

    With `replay`, the dashboards first get the records that the metrics file holds.
    """
    path, first = folder / "metrics.jsonl", 0 if replay else steps.start
    trackers: list[Tracker] = []
    if config and config["tracking"]["wandb"]:
        trackers.append(Guarded("wandb", lambda: WandbTracker(folder, config)))
    if config and config["tracking"]["tensorboard"]:
        trackers.append(Guarded("TensorBoard", lambda: TensorBoardTracker(folder, first)))
    for line in path.read_text().splitlines() if replay else ():
        known = {name: value for name, value in json.loads(line).items() if value is not None}
        Trackers(trackers).log(known)
    return Trackers([MetricsFile(path), *trackers], ProgressBar(steps, metric))
