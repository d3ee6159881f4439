"""Where `heddle-predict` writes. The only file that it replaces is an earlier output of its own."""

import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from heddle.inference.explain.page import is_a_page
from heddle.inference.explain.table import SCHEMA
from heddle.ingest.cells.origin import Source
from heddle.ingest.readers.base import Reader
from heddle.ingest.readers.tables import TablesReader
from heddle.ingest.readers.triples import TriplesReader
from heddle.ingest.spec.table_spec import SPLIT_NAMES
from heddle.ingest.tables.source_paths import would_read
from heddle.reporting.export import written_columns
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import require_writable
from heddle.settings import PredictSettings

# A CSV file has no room for a mark, so an output is known by its columns, here joined by NUL.
_CLASSES = r"(\0probability)?(\0confidence(\0(probability_[^\0]*|class_\d+))+)?"
_OUTPUTS = re.compile(
    rf"id(\0time)?\0(prediction\0split|split\0label\0prediction){_CLASSES}"
    rf"|src\0dst(\0time)?\0prediction{_CLASSES}"
    r"|src\0relation\0dst(\0time)?(\0rank)?\0score"
    r"|id(\0embedding|(\0embedding_\d+)+)"
)


def choose_output(settings: PredictSettings, readers: Sequence[Reader]) -> Path:
    """The file to write. A link stays, and the file that it leads to is written.

    `readers` are that of the graph to score, and any others whose tables must stay as they are.
    """
    path = Path(settings.output).expanduser() if settings.output else _new_name(settings)
    real = path.resolve()
    asked = [Source(Path(), file) for file in (settings.pairs, settings.examples) if file]
    joined = next(filter(None, (joins_a_table(real, reader, *asked) for reader in readers)), None)
    if reason := joined or _why_kept(real, readers[0]):
        raise HeddleError(f"output={path}: {reason}. Choose another output.")
    require_writable(real.parent, f"output={path}")
    return real if path.is_symlink() or ".." in path.parts else path


def joins_a_table(file: Path, reader: Reader, *others: Source) -> str | None:
    """A sentence on the table that this file is, or would become a part of."""
    if isinstance(reader, TriplesReader) and file.name.lower().partition(".")[0] in SPLIT_NAMES:
        sources = [Source(Path(), str(reader.files["train"].parent)), *others]
    else:
        sources = list(others)
    if isinstance(reader, TablesReader):
        predict = reader.spec.predict
        sources += reader.spec.sources + ([predict.source] if predict and predict.source else [])
    found = (f"the table '{s.file}' is read from there" for s in sources if would_read(s, file))
    return next(found, None)


def is_an_output(file: Path) -> bool:
    names = written_columns(file)
    return bool(_OUTPUTS.fullmatch("\0".join(names))) or names == SCHEMA.names or is_a_page(file)


def _new_name(settings: PredictSettings) -> Path:
    stem = "embeddings" if settings.embeddings else "predictions"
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
    # An empty file, as mktemp makes it, holds nothing to lose.
    if file.stat().st_size and not is_an_output(file):
        return "this file exists, and is not as heddle-predict wrote it, so it is not replaced"
    return None


def _is_a_runs_own(file: Path) -> bool:
    """Training writes its table before its summary, and only if it evaluates."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((file.parent / "summary.json").read_text())
        own = "embeddings" if summary["task"] == "unsupervised" else "predictions"
        evaluated = "trainer.evaluate=false" not in summary["command"].split()
        return evaluated and file.samefile(file.with_name(f"{own}.parquet"))
    return False
