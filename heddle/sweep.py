"""The jobs of `heddle-train -m`, under any of Hydra's launchers."""

import functools
import json
import logging
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from heddle.config import job_overrides
from heddle.engine.checkpoint import is_finished
from heddle.overrides import literal
from heddle.reporting.compare import FAILURE, objective
from heddle.runtime.errors import HeddleError, exit_status
from heddle.runtime.files import require_writable
from heddle.training.folder import is_free, stored_config

log = logging.getLogger(__name__)


class _Refusal(BaseException):
    """Hydra makes a mere warning of any `Exception` in a callback."""


class Sweep(Callback):
    """A job's failure is recorded and not raised, so that the other jobs run.

    A launcher may run a copy of this object in another process or on another host. Each job
    therefore leaves its outcome in a file under the sweep's folder, which all of them share.
    """

    reports: Path | None = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        root = Path(config.hydra.sweep.dir)
        try:
            _check_root(root, config.resume)
        except HeddleError as error:
            raise _Refusal(error) from error
        self.reports = root.resolve() / f".jobs-{uuid.uuid4().hex[:8]}"

    def run_job(self, composed: DictConfig, train: Callable[[DictConfig], dict[str, Any]]) -> float:
        """Returns the value that a sweeper maximises."""
        hydra_config = HydraConfig.get()
        root, number = Path(hydra_config.sweep.dir), hydra_config.job.num
        folder = root / str(number)
        overrides = " ".join(job_overrides())
        log.info("Job %s: %s", number, overrides)
        composed.run_dir = literal(folder)
        group = composed.tracking.group or os.getenv("WANDB_RUN_GROUP", root.name)
        composed.tracking.group = literal(group)
        if composed.resume and _is_a_job(folder):
            (folder / FAILURE).unlink(missing_ok=True)
        try:
            value, status = objective(train(composed)), 0
        except Exception as error:
            value, status = -math.inf, exit_status(error)
            log.error("Job %s failed: %s", number, error, exc_info=status == 1)
            if (is_free(folder) or stored_config(folder)) and not is_finished(folder):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / FAILURE).write_text(f"{error}\n{overrides}\n", encoding="utf-8")
        assert self.reports
        self.reports.mkdir(parents=True, exist_ok=True)
        (self.reports / str(number)).write_text(json.dumps([str(folder), status]))
        return value

    @contextmanager
    def collecting(self) -> Iterator[dict[Path, int]]:
        """Yields a mapping that, after the block, holds each job's folder and exit status."""
        self.reports, outcomes = None, dict[Path, int]()
        try:
            yield outcomes
            entries: list[Path] = list(self.reports.glob("*")) if self.reports else []
            for entry in sorted(entries, key=lambda path: int(path.name)):
                folder, status = json.loads(entry.read_text())
                outcomes[Path(folder)] = status
        except _Refusal as refusal:
            raise refusal.args[0] from None
        finally:
            if self.reports:
                shutil.rmtree(self.reports, ignore_errors=True)


def _check_root(root: Path, resume: bool) -> None:
    """Before Hydra writes its own files there."""
    real = root.resolve()
    require_writable(real, f"run_dir={root}")
    jobs = [path for path in real.glob("[0-9]*") if path.name.isdigit()]
    ours = any(map(_is_a_job, jobs))
    if ours and not resume:
        raise HeddleError(f"{root} holds a sweep already. Choose another run_dir, or resume=true.")
    listing, results = real / "multirun.yaml", real / "optimization_results.yaml"
    foreign = (listing.exists() and not _lists_a_sweep(listing)) or (results.exists() and not ours)
    if foreign or stored_config(real):
        raise HeddleError(f"run_dir={root} is in use, and not by a sweep. Choose a new folder.")


def _is_a_job(folder: Path) -> bool:
    """A run, or what a job leaves that failed before it became one."""
    names = {path.name for path in folder.glob("[!.]*")}
    return names == {FAILURE} or bool(stored_config(folder))


def _lists_a_sweep(path: Path) -> bool:
    """Whether Hydra wrote this for a sweep of Heddle's."""
    with suppress(OSError, TypeError, yaml.YAMLError):
        return {"hydra", "sampler", "trainer", "run_dir"} <= set(yaml.safe_load(path.read_bytes()))
    return False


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
