"""From data settings to a data set, through the cache."""

import logging
from collections.abc import Callable
from dataclasses import replace
from os.path import abspath, commonpath
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from heddle.data.dataset import Dataset, EdgeTarget, RawGraph
from heddle.data.hashing import id_keys
from heddle.dataset import store
from heddle.dataset.activity import with_activity
from heddle.dataset.assemble import assemble, with_feature_dtype
from heddle.dataset.readers.base import Reader, ReaderSettings
from heddle.dataset.schema import GraphSchema, align
from heddle.ingest.read_options import ReadOptions
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import cache_root, stamps
from heddle.runtime.host import release_freed_memory

log = logging.getLogger(__name__)


def load_dataset(
    reader: Reader, settings: ReaderSettings, options: ReadOptions | None = None
) -> Dataset:
    """The data set to train on."""
    options = options or ReadOptions(settings.split_seed)
    relations = settings.drop_relations, settings.symmetric

    def make(raw: RawGraph) -> Dataset:
        return assemble(raw, *relations, options.split_seed)

    return _through_cache(reader, settings, options, relations, make)


def load_aligned(
    reader: Reader,
    settings: ReaderSettings,
    options: ReadOptions,
    schema: GraphSchema,
    drop: list[str],
) -> Dataset:
    """A data set for a trained model, read and numbered as its training data was."""
    options = replace(options, encoders=schema.encoders, readings=schema.readings)
    types = {
        name: (stored.inputs, stored.degrees, _digest(stored.embedding_ids))
        for name, stored in schema.types.items()
    }

    def make(raw: RawGraph) -> Dataset:
        return align(raw, schema, drop, options.split_seed)

    about = types, schema.relations, schema.symmetric, schema.dropped, drop
    return _through_cache(reader, settings, options, about, make)


def _digest(ids: pa.Array | None) -> str | None:
    return None if ids is None else xxhash.xxh3_128_hexdigest(id_keys(ids).tobytes())


def _through_cache(
    reader: Reader,
    settings: ReaderSettings,
    options: ReadOptions,
    about: Any,
    make: Callable[[RawGraph], Dataset],
) -> Dataset:
    """A data set that comes from files is built once. `about` is all that `make` depends on."""

    def read() -> Dataset:
        raw = with_activity(_for_task(reader.read(options), options), options.readings)
        if settings.frozen_history and isinstance(raw.target, EdgeTarget):
            raw = replace(raw, target=replace(raw.target, frozen=True))
        pa.default_memory_pool().release_unused()  # The tables' memory, for the CSC to use.
        return with_feature_dtype(make(raw), settings.feature_dtype)

    inputs = reader.inputs()
    if inputs is None:
        return read()
    description, files = inputs
    before = stamps(files)

    def build() -> Dataset:
        log.info("Building the graph. Later runs on the same data take it from the cache.")
        dataset = read()
        if stamps(files) != before:
            raise HeddleError("An input file changed while it was being read. Run again.")
        return dataset

    folder = (
        Path(settings.cache_dir).expanduser() if settings.cache_dir else cache_root() / "graphs"
    )
    named = getattr(settings, "path", None)
    places = named and Path(named).resolve(), files and commonpath([*map(abspath, files)])
    source = vars(settings) | {"path": places}, options, about
    dataset = store.cached(folder, store.cache_key(source, description, files), build)
    if pieces.is_long(len(dataset.graph.source)):  # It is mapped by now.
        release_freed_memory()
    return dataset


def _for_task(raw: RawGraph, options: ReadOptions) -> RawGraph:
    """Link prediction on data that names no edges to predict takes them all."""
    edges = raw.target if isinstance(raw.target, EdgeTarget) else None
    if not options.with_labels or (options.task == "unsupervised" and edges):
        return replace(raw, target=None)
    if options.task == "link_prediction":
        late = raw.late_relations
        edges = edges or EdgeTarget(tuple(r for r in raw.edges if r not in late))
        return replace(raw, target=replace(edges, labels=None))
    return raw
