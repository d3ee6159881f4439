"""The stored model. docs/runs.md describes the format.

A checkpoint holds only tensors and one JSON text, so loading it unpickles no object, and nothing
that it names is imported or called.
"""

import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import torch
import xxhash
from pydantic import TypeAdapter
from torch import Tensor

from heddle.data.dataset import InputShape, TokenBags
from heddle.data.edge_inputs import EdgeLayout
from heddle.data.graph import Relation
from heddle.data.known_labels import KnownLabels
from heddle.data.transfer import map_tensors
from heddle.dataset.schema import GraphSchema, TypeSchema
from heddle.engine import migrate
from heddle.engine.out_of_memory import lacks_memory
from heddle.engine.stored_tables import (
    PIECE_BYTES,
    StoredTable,
    map_tables,
    mark_as_mapped,
    release,
    tables_in,
    with_tables,
)
from heddle.features.history import HistoryLayout
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import atomic_write, stamps
from heddle.runtime.options import from_dict
from heddle.settings import Settings
from heddle.tasks.base import TaskState
from heddle.tasks.blend import Blend

BEST, SUMMARY = Path("checkpoints", "best.pt"), "summary.json"  # In a run folder.
GRAPH = "graph.yaml"  # A run folder's copy of the one that it was trained on.
TABLES = ".tables"  # The ending of a folder of sharded tables, beside its checkpoint.
# A model that reads training labels needs them as it needs its weights, so a loaded checkpoint has
# them among those, under this prefix.
_LABELS = "known_labels."
# Columns of hashes and times, by a JSON text that says what they are of. See trained_rows.py.
TrainedRows = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Description:
    """All of a checkpoint but its weights. It does not change during a run."""

    settings: Settings
    schema: GraphSchema
    task: TaskState
    edges: EdgeLayout | None
    history: HistoryLayout | None
    trained_before: TrainedRows = field(default_factory=dict)  # By the runs that it started from.


def is_finished(folder: Path) -> bool:
    """A model that was kept without its log counts as finished too."""
    alone = (folder / BEST).exists() and not (folder / "metrics.jsonl").exists()
    return alone or (folder / SUMMARY).exists()


def save_checkpoint(
    path: Path, description: Description, weights: dict[str, Any], step: int
) -> None:
    schema, task = description.schema, description.task
    meta = {
        "settings": asdict(description.settings),
        "task": task.name,
        "head": task.head,
        "target": task.target,
        "blend": task.blend and task.blend.describe(),
        "types": {
            name: {"inputs": asdict(stored.inputs), "degrees": stored.degrees}
            for name, stored in schema.types.items()
        },
        "relations": list(map(astuple, schema.relations)),
        "symmetric": list(map(astuple, schema.symmetric)),
        "dropped": schema.dropped,
        "encoders": schema.encoders,
        "readings": schema.readings,
        "edges": description.edges and asdict(description.edges),
        "history": description.history and description.history.describe(),
    }
    embedded = {n: t.embedding_ids for n, t in schema.types.items() if t.embedding_ids is not None}
    write_tensors(
        path,
        {
            "meta": json.dumps(meta),
            "weights": weights,
            "step": step,
            "embedding_ids": {name: _text_tensors(ids) for name, ids in embedded.items()},
            "split_ids": _text_tensors(task.ids),
            "split": task.split,
            "split_time": task.time,
            "split_labels": task.labels,
            "trained_before": description.trained_before,
            "known_labels": _label_tensors(task.known) if task.known else {},
        },
    )


def load_checkpoint(path: Path, lazily: bool = False) -> tuple[Description, dict[str, Any]]:
    stored = read_tensors(path, lazily)
    try:
        meta = json.loads(stored["meta"])
        ids = {name: _text_array(*parts) for name, parts in stored["embedding_ids"].items()}
        types = {
            name: TypeSchema(InputShape(**entry["inputs"]), entry["degrees"], ids.get(name))
            for name, entry in meta["types"].items()
        }
        relations, symmetric = (
            tuple(Relation(*parts) for parts in meta[key]) for key in ("relations", "symmetric")
        )
        fitted = tuple(meta["dropped"]), meta["encoders"], meta["readings"]
        examples = stored["split"], stored["split_time"], stored["split_labels"]
        description = Description(
            from_dict(Settings, migrate.settings(meta["settings"])),
            GraphSchema(types, relations, symmetric, *fitted),
            TaskState(
                meta["task"],
                meta["head"],
                meta["target"],
                _text_array(*stored["split_ids"]),
                *examples,
                blend=meta.get("blend") and Blend.restore(meta["blend"]),
            ),
            TypeAdapter(EdgeLayout | None).validate_python(meta["edges"]),
            meta["history"] and HistoryLayout.restore(meta["history"]),
            stored.get("trained_before", {}),
        )
        labels = {f"model.{_LABELS}{k}": v for k, v in stored["known_labels"].items()}
        return description, stored["weights"] | labels
    except (KeyError, TypeError, ValueError) as error:
        raise HeddleError(f"{path} is not a whole Heddle checkpoint: {error!r}") from error


def _label_tensors(known: KnownLabels) -> dict[str, Tensor]:
    (id_ptr, id_text), bags = _text_tensors(known.ids), known.tokens
    return {
        "about": torch.tensor([known.node_type, bags.vocabulary_size, known.is_forecast]),
        "id_ptr": id_ptr,
        "id_text": id_text,
        "ptr": bags.ptr,
        "tokens": bags.tokens,
        "weights": bags.weights,
        **({} if known.known_at is None else {"known_at": known.known_at}),
    }


def split_labels(loaded: dict[str, Tensor]) -> tuple[dict[str, Tensor], KnownLabels | None]:
    """What a checkpoint holds of a model: its weights, and any labels that it reads."""
    labels = {k.removeprefix(_LABELS): v for k, v in loaded.items() if k.startswith(_LABELS)}
    if not labels:
        return loaded, None
    node_type, columns, is_forecast = labels["about"].tolist()
    known = KnownLabels(
        node_type,
        _text_array(labels["id_ptr"], labels["id_text"]),
        TokenBags(labels["ptr"], labels["tokens"], labels["weights"], columns),
        labels.get("known_at"),
        bool(is_forecast),
    )
    return {k: v for k, v in loaded.items() if not k.startswith(_LABELS)}, known


def write_tensors(path: Path, contents: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = {"format_version": migrate.FORMAT, **map_tables(contents, StoredTable.record)}
    contents = map_tensors(contents, lambda tensor: tensor.cpu())
    try:
        with atomic_write(path) as scratch, scratch.open("wb") as file:
            torch.save(contents | {"digest": _digest(contents)}, file)
    except (OSError, RuntimeError) as error:
        raise HeddleError(
            f"{path} could not be written, and any earlier version of it is intact. "
            f"Is the disk full? ({error.__context__ or error})"
        ) from error


def copy_checkpoint(source: Path, target: Path) -> None:
    """With its sharded tables, if it has any."""
    stored = read_tensors(source, lazily=True)
    if tables := tables_in(stored):
        folder = target.with_suffix(TABLES)
        shutil.copytree(tables[0].folder, folder, dirs_exist_ok=True)
        write_tensors(target, map_tables(stored, lambda table: replace(table, folder=folder)))
    else:
        target.parent.mkdir(exist_ok=True)
        with atomic_write(target) as scratch:
            shutil.copyfile(source, scratch)


def read_tensors(path: Path, lazily: bool = False) -> dict[str, Any]:
    """The file's contents, in today's format.

    `lazily` holds no table: tensors are mapped from the file and must not be written to, and a
    sharded table is a `StoredTable`, whose pieces are checked only when they are read.
    """
    maps = lazily and os.name == "posix"  # Windows cannot replace a file that is mapped.
    written = stamps([path])
    with path.open("rb") as file:
        try:
            _check_archive(file)
            stored = torch.load(path if maps else file, "cpu", weights_only=True, mmap=maps)
        except Exception as error:  # Damaged bytes can raise an error of any kind.
            if lacks_memory(error):
                raise
            raise HeddleError(f"{path} is damaged, or is not a Heddle checkpoint.") from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise HeddleError(f"{path} is not a Heddle checkpoint.")
    if version > migrate.FORMAT:
        raise HeddleError(
            f"{path} has format version {version}, and this Heddle reads up to {migrate.FORMAT}. "
            "Upgrade Heddle."
        )
    if maps:
        map_tensors(stored, mark_as_mapped)
    digest = stored.pop("digest", None)
    if (digest or migrate.needs_digest(version)) and digest != _digest(stored):
        raise HeddleError(f"{path} is damaged: by its digest, it is not a whole Heddle checkpoint.")
    try:
        stored = with_tables(migrate.upgraded(stored), path)
    except (KeyError, TypeError, ValueError) as error:
        raise HeddleError(f"{path} is not a whole Heddle checkpoint: {error!r}") from error
    try:
        return stored if lazily else map_tables(stored, StoredTable.whole)
    except HeddleError:
        if stamps([path]) == written:
            raise
    return read_tensors(path)  # A live run has replaced it, and removed these tables.


def _check_archive(file: BinaryIO) -> None:
    """torch does not check the checksums that it wrote."""
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            # torch takes an entry with DOS's mark for a folder, and leaves its tensor unread.
            if entry.external_attr & 0x10 or entry.compress_size > os.fstat(file.fileno()).st_size:
                raise zipfile.BadZipFile(entry.filename)
            with archive.open(entry) as content:
                while content.read(1 << 20):
                    pass
    file.seek(0)


def _digest(contents: dict[str, Any]) -> str:
    digest = xxhash.xxh3_128()
    for piece in _pieces(contents):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        flat = value.detach().contiguous().as_strided([value.numel()], [1])
        for block in flat.view(torch.uint8).split(PIECE_BYTES):
            yield block.numpy().data
            release(value)
    elif isinstance(value, dict | list | tuple):
        yield f"[{len(value)}]".encode()
        for item in value.items() if isinstance(value, dict) else value:
            yield from _pieces(item)
    else:
        yield ascii(value).encode()


def _text_tensors(text: pa.Array) -> list[Tensor]:
    """Offsets and UTF-8 bytes."""
    _, offsets, data = text.buffers()
    ptr = np.frombuffer(offsets, np.int64)[text.offset :][: len(text) + 1]
    content = np.frombuffer(data or b"", np.uint8)[ptr[0] : ptr[-1]]
    return [torch.from_numpy(ptr - ptr[0]), torch.from_numpy(content.copy())]


def _text_array(ptr: Tensor, content: Tensor) -> pa.Array:
    buffers = [None, pa.py_buffer(ptr.numpy()), pa.py_buffer(content.numpy())]
    text = pa.Array.from_buffers(pa.large_string(), len(ptr) - 1, buffers)
    text.validate(full=True)
    return text
