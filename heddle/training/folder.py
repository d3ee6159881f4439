"""The run folder."""

import itertools
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from heddle.errors import HeddleError
from heddle.files import atomic_write
from heddle.reporting.trackers import to_json
from heddle.settings import Settings

BEST = Path("checkpoints", "best.pt")


def check_unused(run_dir: str | None) -> None:
    path = Path(run_dir or "").expanduser()
    if run_dir and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise HeddleError(f"run_dir={run_dir} is already in use. Choose a new or empty folder.")


def create_folder(settings: Settings) -> Path:
    """The folder that the settings name, or a new one under runs/."""
    if settings.run_dir:
        check_unused(settings.run_dir)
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
