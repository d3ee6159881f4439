"""The jobs of `heddle-train -m`, under any of Hydra's launchers."""

import functools
import json
import logging
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from heddle.errors import HeddleError, exit_status
from heddle.reporting.compare import FAILURE, objective

log = logging.getLogger(__name__)


class Sweep(Callback):
    """A job's failure is recorded and not raised, so that the other jobs run.

    A launcher may run a copy of this object in another process or on another host. Each job
    therefore leaves its outcome in a file under the sweep's folder, which all of them share.
    """

    ledger: Path | None = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self.ledger = Path(config.hydra.sweep.dir, f".jobs-{uuid.uuid4().hex[:8]}").resolve()

    def run_job(self, composed: DictConfig, train: Callable[[DictConfig], dict[str, Any]]) -> float:
        """Returns the value that a sweeper maximises."""
        hydra_config = HydraConfig.get()
        root, number = Path(hydra_config.sweep.dir), hydra_config.job.num
        folder = root / str(number)
        if folder.exists() and not composed.resume:
            raise HeddleError(
                f"{root} holds a sweep already. Choose another run_dir, or resume=true."
            )
        overrides = " ".join(hydra_config.overrides.task)
        log.info("Job %s: %s", number, overrides)
        composed.run_dir = str(folder)
        composed.tracking.group = composed.tracking.group or os.getenv("WANDB_RUN_GROUP", root.name)
        (folder / FAILURE).unlink(missing_ok=True)
        try:
            value, status = objective(train(composed)), 0
        except Exception as error:
            value, status = -math.inf, exit_status(error)
            log.error("Job %s failed: %s", number, error, exc_info=status == 1)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / FAILURE).write_text(f"{error}\n{overrides}\n", encoding="utf-8")
        assert self.ledger
        self.ledger.mkdir(exist_ok=True)
        (self.ledger / str(number)).write_text(json.dumps([str(folder), status]))
        return value

    @contextmanager
    def collecting(self) -> Iterator[dict[Path, int]]:
        """Yields a mapping that, after the block, holds each job's folder and exit status."""
        self.ledger, outcomes = None, dict[Path, int]()
        try:
            yield outcomes
            entries: list[Path] = list(self.ledger.glob("*")) if self.ledger else []
            for entry in sorted(entries, key=lambda path: int(path.name)):
                folder, status = json.loads(entry.read_text())
                outcomes[Path(folder)] = status
        finally:
            if self.ledger:
                shutil.rmtree(self.ledger, ignore_errors=True)


@functools.cache
def current_sweep() -> Sweep:
    """The command and Hydra both call this, and get the same object."""
    return Sweep()


def with_sweep_callback(arguments: list[str]) -> list[str]:
    """Hydra's parser takes overrides only in one unbroken run, so this one joins the others."""
    overrides = (i for i, word in enumerate(arguments) if "=" in word and word[0] != "-")
    at = next(overrides, len(arguments))
    callback = f"++hydra.callbacks.heddle._target_={__name__}.current_sweep"
    return [*arguments[:at], callback, *arguments[at:]]
