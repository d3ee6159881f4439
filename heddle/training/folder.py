"""The run folder. A run never takes one that holds other files, or a finished model."""

import itertools
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
import yaml
from filelock import FileLock, Timeout

from heddle.engine.checkpoint import BEST, GRAPH, SUMMARY, is_finished
from heddle.ingest.files.encoding import read_text
from heddle.ingest.spec.relocate import without_passwords
from heddle.reporting.compare import SEARCH_STATE
from heddle.reporting.trackers import to_json
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import atomic_write, require_writable
from heddle.runtime.launcher import process_name
from heddle.settings import Settings

LOCK, LAUNCH = ".lock", ".launch"
STATES = Path("checkpoints", "last.pt"), Path("checkpoints", "previous.pt")  # To resume from.
CANDIDATES = "candidates"  # Holds their folders while `model=auto` searches.
MLP = "mlp"  # The folder, inside a run's, of the model that `report.mlp` trains.


def check_usable(settings: Settings) -> None:
    if not settings.run_dir:
        return
    path = Path(settings.run_dir).expanduser()
    _check_folder(path, settings.resume)
    if settings.report.mlp and settings.report.enabled:
        _check_folder(path / MLP, settings.resume)
    cache = settings.data.cache_dir and Path(settings.data.cache_dir).expanduser().resolve()
    if cache and cache.is_relative_to(path.resolve()) and is_free(path):
        raise HeddleError(
            f"data.cache_dir={settings.data.cache_dir} is inside run_dir={path}, which a new run "
            "needs for itself. Keep the cache elsewhere."
        )


def _check_folder(spelt: Path, resume: bool) -> None:
    path = spelt.resolve()
    if not is_free(path):
        if not stored_config(path):
            raise HeddleError(f"run_dir={spelt} is in use, and not by a run. Choose a new folder.")
        if not resume:
            raise HeddleError(
                f"run_dir={spelt} is already in use. Choose a new folder, or continue with "
                "resume=true."
            )
        if is_finished(path) and not any((path / state).exists() for state in STATES):
            raise HeddleError(
                f"resume=true: the run in {spelt} is finished, and cannot go on without its "
                f"{STATES[0]}. Starting again would replace its model. Choose a new run_dir."
            )
    require_writable(path, f"run_dir={spelt}")


def is_free(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    return all(_is_ours(entry.name) for entry in folder.iterdir())


def stored_config(folder: Path) -> dict[str, Any] | None:
    """The settings of the run in a folder. None if it holds no run, but perhaps a config.yaml that
    is the user's own, or a copy of a run's."""
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        config = yaml.safe_load((folder / "config.yaml").read_text("utf-8"))
        trained = any((folder / name).is_file() for name in (BEST, SEARCH_STATE, *STATES))
        written_here = Path(config["run_dir"]).resolve().name == folder.resolve().name
        if config["model"]["kind"] and config["trainer"]["epochs"] and (trained or written_here):
            return config
    return None


def _is_ours(name: str) -> bool:
    """What a run that was killed before its first step may have left."""
    return name in (LOCK, LAUNCH) or name.startswith(".config.yaml.")


@contextmanager
def claim_folder(settings: Settings, launchers: list[str]) -> Iterator[Settings]:
    """Lock the run's folder for as long as the run lives. Yields the settings with its `run_dir`.

    `launchers` names the job's `torchrun` processes, or its submitit job. Where one of them has
    started this run before, it continues.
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
        folder.resolve().mkdir(parents=True, exist_ok=True)
        return folder if folder.exists() else folder.resolve()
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


def graph_text(settings: Settings) -> str | None:
    """What the run keeps of its graph.yaml, if it has one."""
    if settings.data.kind != "tables" or not settings.data.path:
        return None
    path = Path(settings.data.path).expanduser()
    with suppress(HeddleError, OSError):  # It may have gone since it was read.
        return without_passwords(read_text(path / GRAPH if path.is_dir() else path))
    return None


def write_graph(folder: Path, text: str | None) -> None:
    if text:
        with atomic_write(folder / GRAPH) as scratch:
            scratch.write_text(text, encoding="utf-8")


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    with atomic_write(folder / SUMMARY) as scratch:
        scratch.write_text(to_json(summary, indent=2) + "\n")


def prepare_subfolder(folder: Path) -> bool:
    """Whether a fit's subfolder has a state to go on from. If not, it is emptied."""
    if any((folder / state).exists() for state in STATES):
        return True
    make_empty(folder)
    return False


def make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
