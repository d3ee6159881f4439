"""From data settings to a data set, through the cache."""

import logging
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from heddle.data import store
from heddle.data.assemble import assemble, with_feature_dtype
from heddle.data.dataset import Dataset, EdgeChoice, RawGraph
from heddle.data.readers.base import Reader, ReaderSettings, ReadOptions
from heddle.errors import HeddleError
from heddle.files import cache_root

log = logging.getLogger(__name__)


def load_dataset(reader: Reader, settings: ReaderSettings, task: str = "auto") -> Dataset:
    """The data set to train on. One that comes from files is built once and cached."""
    options = ReadOptions(settings.split_seed, task)
    relations = settings.drop_relations, settings.symmetric

    def read() -> Dataset:
        raw = _for_task(reader.read(options), task)
        pa.default_memory_pool().release_unused()  # The tables' memory, for the CSC to use.
        dataset = assemble(raw, *relations, settings.split_seed)
        return with_feature_dtype(dataset, settings.feature_dtype)

    inputs = reader.inputs()
    if inputs is None:
        return read()
    description, files = inputs
    before = _stamps(files)

    def build() -> Dataset:
        log.info("Building the graph. Later runs on the same data take it from the cache.")
        dataset = read()
        if _stamps(files) != before:
            raise HeddleError("An input file changed while it was being read. Run again.")
        return dataset

    folder = (
        Path(settings.cache_dir).expanduser() if settings.cache_dir else cache_root() / "graphs"
    )
    key = store.cache_key([description, options, relations, settings.feature_dtype], files)
    return store.cached(folder, key, build)


def _for_task(raw: RawGraph, task: str) -> RawGraph:
    """Link prediction on data that names no edges to predict takes them all."""
    choice = raw.target if isinstance(raw.target, EdgeChoice) else None
    if task == "link_prediction":
        choice = choice or EdgeChoice(tuple(raw.edges))
        return replace(raw, target=replace(choice, labels=None))
    return replace(raw, target=None) if task == "unsupervised" and choice else raw


def _stamps(files: list[Path]) -> list[tuple[int, int]]:
    return [(status.st_mtime_ns, status.st_size) for status in map(Path.stat, files)]
