"""The cache of built data sets: a folder of memory-mapped arrays for each key.

An entry is written under another name with ordinary writes, renamed into place, and never changed.
It is checked against its digests each time it is opened, because kernels trust what it holds.
"""

import dataclasses
import json
import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import xxhash
from filelock import FileLock

from heddle.data import dataset as records
from heddle.data.dataset import Dataset
from heddle.data.graph import Graph, Relation
from heddle.data.mapped import as_tensor, map_npy, save_npy
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import file_digest

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[1]
_BUILDERS = ("dataset", "features", "questions", "ingest", "data")  # The code that makes an entry.
_RECORDS = (Dataset, Graph, Relation, records.Features, records.TokenBags)
_TARGETS = (records.Labels, records.Examples, records.EdgeTable, records.Columns)
_CLASSES = {kind.__name__: kind for kind in (*_RECORDS, *_TARGETS)}


def cache_key(description: Any, files: Iterable[Path]) -> str:
    """A key over a JSON description, the files' contents and the code that reads them."""
    code = sorted(path for part in _BUILDERS for path in (PACKAGE / part).rglob("*.py"))
    contents = [file_digest(path) for path in (*files, *code)]
    return xxhash.xxh3_128_hexdigest(json.dumps([description, contents], default=str).encode())


def cached(folder: Path, key: str, build: Callable[[], Dataset]) -> Dataset:
    """The entry for `key`, built first if it is missing or damaged."""
    entry, scratch = folder / key, folder / f"{key}.partial"
    if dataset := _open(entry):
        return dataset
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{key}.lock"):
            if not _open(entry):  # Unless another run built it while this one waited.
                if entry.exists():
                    log.warning("The cached graph in %s is damaged. Rebuilding it.", entry)
                for stale in (entry, scratch):
                    shutil.rmtree(stale, ignore_errors=True)
                _write(build, scratch, entry)
    except OSError as error:
        raise HeddleError(
            f"The graph cannot be cached in {folder}: {error}. "
            "Free some space, or choose another folder with data.cache_dir."
        ) from error
    return _read(entry)


def _write(build: Callable[[], Dataset], scratch: Path, entry: Path) -> None:
    scratch.mkdir()
    try:
        tree = _encode(build(), scratch, [])
        (scratch / "dataset.json").write_text(json.dumps(tree))
        digests = {path.name: file_digest(path) for path in scratch.iterdir()}
        (scratch / "digests.json").write_text(json.dumps(digests))
        scratch.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _open(entry: Path) -> Dataset | None:
    try:
        digests = json.loads((entry / "digests.json").read_text())
        names = {path.name for path in entry.iterdir()} - {"digests.json"}
        if digests != {name: file_digest(entry / name) for name in names}:
            return None
        return _read(entry)
    except (OSError, ValueError):
        return None


def _read(entry: Path) -> Dataset:
    return _decode(json.loads((entry / "dataset.json").read_text()), entry)


def _encode(value: Any, folder: Path, written: list[str]) -> Any:
    if isinstance(value, torch.Tensor):
        written.append(f"{len(written)}.npy")
        save_npy(folder / written[-1], value.contiguous().numpy())
        return {"tensor": written[-1]}
    if isinstance(value, pa.Array):
        written.append(f"{len(written)}.arrow")
        table = pa.table({"values": value})
        with pa.ipc.new_file(str(folder / written[-1]), table.schema) as writer:
            writer.write_batch(pa.record_batch([value], schema=table.schema))
        return {"text": written[-1]}
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, folder, written) for item in value]}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        fields = {name: _encode(getattr(value, name), folder, written) for name in names}
        return {type(value).__name__: fields}
    return {"json": value}


def _decode(tree: dict[str, Any], folder: Path) -> Any:
    ((kind, value),) = tree.items()
    if kind == "tensor":
        return as_tensor(map_npy(folder / value))
    if kind == "text":
        return pa.ipc.open_file(pa.memory_map(str(folder / value))).get_batch(0).column(0)
    if kind == "tuple":
        return tuple(_decode(item, folder) for item in value)
    if kind == "json":
        return value
    return _CLASSES[kind](**{name: _decode(item, folder) for name, item in value.items()})
