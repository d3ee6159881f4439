"""Where `heddle-predict` writes. By default, it replaces only the run's own unchanged output."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from heddle.dataset.readers.base import Reader
from heddle.ingest.cells.origin import Source
from heddle.ingest.databases.address import is_new
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import atomic_write, cache_root, file_digest, require_writable
from heddle.settings import PredictSettings

RECORDS = "outputs"  # In a run folder: an empty file for each output, named by its path and digest.


def choose_output(settings: PredictSettings, readers: Sequence[Reader]) -> Path:
    """The file to write. A link stays, and the file that it leads to is written.

    `readers` are that of the graph to score, and any others whose tables must stay as they are.
    """
    path = Path(settings.output).expanduser() if settings.output else _new_name(settings)
    real = path.resolve()
    files = settings.pairs, settings.examples, settings.candidates, settings.exclude
    asked = [Source(Path(), file) for file in files if file]
    joined = next(filter(None, (reader.joins_a_table(real, *asked) for reader in readers)), None)
    if reason := joined or _why_kept(real, readers[0]) or _why_foreign(real, settings):
        raise HeddleError(f"output={path}: {reason}. Choose another output.")
    require_writable(real.parent, f"output={path}")
    return real if path.is_symlink() or ".." in path.parts else path


@contextmanager
def recorded_write(path: Path, settings: PredictSettings) -> Iterator[Path]:
    """Yield a scratch path. Once it is written, it replaces `path`, and the run records that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as scratch:
        yield scratch
        if reason := _why_foreign(path, settings):  # A prediction can take hours.
            raise HeddleError(f"output={path}: {reason}. Choose another output.")
        with suppress(OSError):  # Without the record, the next write asks for overwrite=true.
            record = _record(path, scratch, settings)
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    with suppress(OSError):
        record = _record(path, path, settings)
        for earlier in set(record.parent.glob(f"{record.stem}.*")) - {record}:
            earlier.unlink()


def _record(path: Path, contents: Path, settings: PredictSettings) -> Path:
    """The file whose presence says that this run wrote these contents to `path`."""
    folder = Path(str(settings.run_dir)).expanduser().resolve()
    run, place = (xxhash.xxh3_64_hexdigest(bytes(each)) for each in (folder, path.resolve()))
    records = folder / RECORDS if os.access(folder, os.W_OK) else cache_root() / RECORDS / run
    return records / f"{place}.{file_digest(contents)}"


def _new_name(settings: PredictSettings) -> Path:
    stem = "embeddings" if settings.embeddings else "predictions"
    stem = stem if settings.similar is None else "similar"
    stem = stem if settings.explain is None else "reasons"
    names = (f"{stem}{f'_{n}' if n > 1 else ''}.parquet" for n in itertools.count(1))
    paths = (Path(str(settings.run_dir)).expanduser() / name for name in names)
    return next(path for path in paths if not (path.exists() or path.is_symlink()))


def _why_kept(file: Path, reader: Reader) -> str | None:
    if not file.exists():
        return None
    if not file.is_file():
        return "this is not a file"
    if any(map(file.samefile, (reader.inputs() or (None, []))[1])):
        return "the graph is read from this file"
    if _is_a_runs_own(file):
        return "training wrote this file, and its run's summary describes it"
    return None


def _why_foreign(file: Path, settings: PredictSettings) -> str | None:
    if is_new(file) or settings.overwrite or _record(file, file, settings).exists():
        return None
    return (
        "this file exists, and is not as this run wrote it, so it is replaced only with "
        "overwrite=true"
    )


def _is_a_runs_own(file: Path) -> bool:
    """Training writes its table before its summary, and only if it evaluates."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((file.parent / "summary.json").read_text())
        stem = "embeddings" if summary["task"] == "unsupervised" else "predictions"
        evaluated = "trainer.evaluate=false" not in summary["command"].split()
        return evaluated and file.samefile(file.with_name(f"{stem}.parquet"))
    return False
