"""The run folder."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
import yaml
from filelock import FileLock, Timeout

from heddle.errors import HeddleError
from heddle.files import atomic_write
from heddle.launcher import process_name
from heddle.reporting.trackers import to_json
from heddle.settings import Settings

LOCK, LAUNCH = ".lock", ".launch"


def check_usable(settings: Settings) -> None:
    path = Path(settings.run_dir or "").expanduser()
    if not settings.run_dir or not path.exists():
        return
    if path.is_dir() and all(_is_ours(entry.name) for entry in path.iterdir()):
        return
    if not (path / "config.yaml").is_file():
        raise HeddleError(f"run_dir={path} is in use, and not by a run. Choose a new folder.")
    if not settings.resume:
        raise HeddleError(
            f"run_dir={path} is already in use. Choose a new folder, or continue with resume=true."
        )


def _is_ours(name: str) -> bool:
    """What a run that was killed before its first step may have left."""
    return name in (LOCK, LAUNCH) or name.startswith(".config.yaml.")


@contextmanager
def claim_folder(settings: Settings, launchers: list[str]) -> Iterator[Settings]:
    """Lock the run's folder for as long as the run lives. Yields the settings with its `run_dir`.

    `launchers` names the job's `torchrun` processes. Where one of them has started this run before,
    it continues.
    """
    launch = {"launchers": launchers, "rank": process_name(psutil.Process()), "job": repr(settings)}
    if launchers and (earlier := _earlier_attempt(settings, launch)):
        settings = replace(settings, run_dir=str(earlier), resume=True)
    check_usable(settings)
    folder = _create(settings)
    try:
        lock = FileLock(folder / LOCK, blocking=False).acquire()
    except Timeout:
        raise HeddleError(f"run_dir={folder} belongs to a run that is still going.") from None
    with lock:
        check_usable(settings)
        if launchers:
            (folder / LAUNCH).write_text(json.dumps(launch))
        yield replace(settings, run_dir=str(folder))


def _earlier_attempt(settings: Settings, launch: dict[str, Any]) -> Path | None:
    named = settings.run_dir and [Path(settings.run_dir).expanduser()]
    for folder in named or Path("runs").glob("*"):
        with suppress(OSError, ValueError):
            found = json.loads((folder / LAUNCH).read_text())
            restarted = found["rank"] != launch["rank"] and found["job"] == launch["job"]
            if restarted and set(found["launchers"]) & set(launch["launchers"]):
                return folder
    return None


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
