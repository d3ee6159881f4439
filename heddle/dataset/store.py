"""The cache of built data sets: a folder of memory-mapped arrays for each key.

An entry is written under another name with ordinary writes, renamed into place, and never changed.
It is checked against its digests each time it is opened, because kernels trust what it holds.
Only its owner can read it, since the tables that it was made from may be private.
"""

import dataclasses
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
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
from heddle.dataset.eviction import HALF_BUILT, Lease, evict
from heddle.runtime.files import file_digest

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[1]
_BUILDERS = ("dataset", "features", "questions", "ingest", "data")  # The code that makes an entry.
_RECORDS = (Dataset, Graph, Relation, records.Features, records.TokenBags)
_TARGETS = (records.Labels, records.Examples, records.EdgeTable, records.Columns)
_CLASSES = {kind.__name__: kind for kind in (*_RECORDS, *_TARGETS)}


def cache_key(source: Any, description: Any, files: Iterable[Path]) -> str:
    """A name for an entry. `source` says where the graph comes from and how it is read, and stays
    the same for newer data. The rest covers the contents, and the code that reads them."""
    code = sorted(path for part in _BUILDERS for path in (PACKAGE / part).rglob("*.py"))
    contents = [description, [file_digest(path) for path in (*files, *code)]]
    start, end = (json.dumps(part, default=str).encode() for part in (source, contents))
    return f"{xxhash.xxh3_64_hexdigest(start)}-{xxhash.xxh3_128_hexdigest(end)}"


def cached(folder: Path, key: str, build: Callable[[], Dataset]) -> Dataset:
    """The entry for `key`, built first if it is missing or damaged. Where the cache cannot be
    written, the data set stays in memory."""
    entry = folder / key
    if dataset := _open(entry):
        return dataset
    with ExitStack() as stack:
        with suppress(OSError):  # The lock only spares runs that start together from building too.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(lock := folder / f"{key}.lock", mode=0o600))
            stack.callback(lock.unlink, missing_ok=True)
        if dataset := _open(entry):
            return dataset
        dataset = build()
        try:
            evict(folder, key)  # First, to make room.
            return _write(dataset, entry)
        except OSError as error:
            log.warning(
                "Warning: the graph cannot be cached in %s, so the next run builds it again: %s. "
                "Free some space, or choose a folder with HEDDLE_CACHE_DIR or data.cache_dir.",
                *(folder, error),
            )
            return dataset


def _write(dataset: Dataset, entry: Path) -> Dataset:
    if entry.exists():
        log.warning("The cached graph in %s is damaged. Replacing it.", entry)
        shutil.rmtree(entry)
    scratch = Path(tempfile.mkdtemp(HALF_BUILT, f"{entry.name}.", entry.parent))
    try:
        lease = Lease(scratch)
        (scratch / "dataset.json").write_text(json.dumps(_encode(dataset, scratch, [])))
        digests = {path.name: file_digest(path) for path in scratch.iterdir()}
        (scratch / "digests.json").write_text(json.dumps(digests))
        for path in scratch.iterdir():
            path.chmod(0o600)
        scratch.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    evict(entry.parent, entry.name)
    return _read(entry, lease)


def _open(entry: Path) -> Dataset | None:
    try:
        lease = Lease(entry)
        digests = json.loads((entry / "digests.json").read_text())
        names = {path.name for path in entry.iterdir()} - {"digests.json"}
        if digests != {name: file_digest(entry / name) for name in names}:
            return None
        with suppress(OSError):
            os.utime(entry)  # The time of its last use.
        return _read(entry, lease)
    except (OSError, ValueError):
        return None


def _read(entry: Path, lease: Lease) -> Dataset:
    return _decode(json.loads((entry / "dataset.json").read_text()), entry, lease)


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


def _decode(tree: dict[str, Any], folder: Path, lease: Lease) -> Any:
    ((kind, value),) = tree.items()
    if kind == "tensor":
        array: Any = map_npy(folder / value)
        array.lease = lease  # The entry is in use for as long as any of its arrays is.
        return as_tensor(array)
    if kind == "text":
        return pa.ipc.open_file(pa.memory_map(str(folder / value))).get_batch(0).column(0)
    if kind == "tuple":
        return tuple(_decode(item, folder, lease) for item in value)
    if kind == "json":
        return value
    return _CLASSES[kind](**{name: _decode(item, folder, lease) for name, item in value.items()})
