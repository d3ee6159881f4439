"""The run folder."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from heddle.errors import HeddleError
from heddle.files import atomic_write
from heddle.reporting.trackers import to_json
from heddle.settings import Settings

BEST = Path("checkpoints", "best.pt")
LOCK = ".lock"


def check_usable(settings: Settings) -> None:
    path = Path(settings.run_dir or "").expanduser()
    if not settings.run_dir or not path.exists():
        return
    if path.is_dir() and {entry.name for entry in path.iterdir()} <= {LOCK}:
        return
    if not (path / "config.yaml").is_file():
        raise HeddleError(f"run_dir={path} is in use, and not by a run. Choose a new folder.")
    if not settings.resume:
        raise HeddleError(
            f"run_dir={path} is already in use. Choose a new folder, or continue with resume=true."
        )


@contextmanager
def claim_folder(settings: Settings) -> Iterator[Path]:
    """The run's folder, locked for as long as the run lives."""
    folder = _create(settings)
    try:
        lock = FileLock(folder / LOCK, blocking=False).acquire()
    except Timeout:
        raise HeddleError(f"run_dir={folder} belongs to a run that is still going.") from None
    with lock:
        check_usable(settings)
        yield folder


def _create(settings: Settings) -> Path:
    """The folder that the settings name, or a new one under runs/."""
    if settings.run_dir:
        folder = Path(settings.run_dir).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{settings.model.kind}"
    for attempt in itertools.count(1):
        folder = Path("runs", name if attempt == 1 else f"{name}_{attempt}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder


def write_config(folder: Path, settings: Settings) -> None:
    text = yaml.safe_dump(asdict(settings), sort_keys=False, allow_unicode=True)
    with atomic_write(folder / "config.yaml") as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    with atomic_write(folder / "summary.json") as scratch:
        scratch.write_text(to_json(summary, indent=2) + "\n")
