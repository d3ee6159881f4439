"""The vectors of texts, each computed once and kept on disk for the model's revision.

Where two processes encode the same text at once, both use the vector that was stored first. A
vector's last bits depend on the texts in its batch, and ranks must agree on their features.
"""

import logging
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diskcache
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from tqdm import tqdm

from heddle.data.mapped import RowWriter
from heddle.features.text.model import TextModel
from heddle.runtime.files import cache_root

log = logging.getLogger(__name__)

CHUNK = 256  # Texts in one commit. An interrupted run loses at most these.
_SETTINGS = {
    "eviction_policy": "none",
    "disk_min_file_size": 2**30,  # All vectors stay in the database.
    "sqlite_journal_mode": "truncate",  # A write-ahead log fails on a network file system.
    "sqlite_mmap_size": 0,
    "sqlite_busy_timeout": 120_000,  # Milliseconds to wait for another process, on opening too.
}


class _PlainBytes(diskcache.Disk):
    def fetch(self, mode: int, filename: str, value: bytes, read: bool) -> bytes:
        """As it is stored. The library's own method would unpickle what is marked as a pickle."""
        return value


def text_vectors(model: TextModel, texts: pa.Array, title: str) -> np.ndarray:
    """`[texts, width]` in float32, for one or more distinct texts."""
    path = cache_root() / "texts" / _key(model.revision).hex()
    try:
        try:
            return _through(path, model, texts, title)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise
        log.warning("The cache of texts in %s is damaged. Rebuilding it.", path)
        shutil.rmtree(path)
        return _through(path, model, texts, title)
    except (sqlite3.Error, diskcache.Timeout, OSError) as error:
        log.warning("Warning: the vectors of %s cannot be cached in %s: %s.", title, path, error)
    matrix = RowWriter(len(texts))
    for chunk in _chunks(texts):
        matrix.append(torch.from_numpy(model.encode(chunk)))
    return matrix.finish().numpy()


def _through(path: Path, model: TextModel, texts: pa.Array, title: str) -> np.ndarray:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with diskcache.Cache(path, disk=_PlainBytes, **_SETTINGS) as cache:
        matrix = RowWriter(len(texts))
        for chunk in _chunks(texts):
            if None in (vectors := _stored(cache, chunk)):
                _add_lacking(cache, model, texts, title)
                vectors = _stored(cache, chunk)
            rows = torch.frombuffer(bytearray().join(vectors), dtype=torch.float32)
            matrix.append(rows.view(len(chunk), -1))
        return matrix.finish().numpy()


def _add_lacking(cache: diskcache.Cache, model: TextModel, texts: pa.Array, title: str) -> None:
    texts = texts.filter([v is None for chunk in _chunks(texts) for v in _stored(cache, chunk)])
    # Texts of like length share a batch, so that little of it is padding.
    texts = texts.take(pc.array_sort_indices(pc.binary_length(texts), order="descending"))
    is_long = len(texts) > CHUNK
    if is_long:
        log.info("Encoding %s new texts of %s with %s.", f"{len(texts):,}", title, model.name)
    with tqdm(total=len(texts), unit="text", disable=None if is_long else True) as bar:
        for chunk in _chunks(texts):
            # Another process may have added some by now.
            found = zip(chunk, _stored(cache, chunk), strict=True)
            if new := [text for text, vector in found if vector is None]:
                vectors = model.encode(new)
                with cache.transact():
                    for text, vector in zip(new, vectors, strict=True):
                        cache.add(_key(text), vector.tobytes())
            bar.update(len(chunk))


def _chunks(texts: pa.Array) -> Iterator[list[str]]:
    return (texts[start : start + CHUNK].to_pylist() for start in range(0, len(texts), CHUNK))


def _key(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode())


def _stored(cache: diskcache.Cache, texts: list[str]) -> list[Any]:
    """The bytes of each text's vector, or None."""
    with cache.transact():  # One lock for all, which is much quicker than one for each.
        return [cache.get(_key(text)) for text in texts]
