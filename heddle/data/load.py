"""From data settings to a data set, through the cache."""

import logging
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from heddle.data import store
from heddle.data.assemble import assemble, with_feature_dtype
from heddle.data.dataset import Dataset, EdgeChoice, RawGraph
from heddle.data.readers.base import Reader, ReadOptions
from heddle.data.readers.pyg import PygReader, load_pyg_dataset
from heddle.data.readers.rdf import RdfReader
from heddle.data.readers.synthetic import SyntheticReader
from heddle.data.readers.tables import TablesReader
from heddle.data.readers.triples import TriplesReader
from heddle.data.tables.parse import load_spec
from heddle.errors import HeddleError
from heddle.files import cache_root
from heddle.settings import DataSettings

log = logging.getLogger(__name__)

WORDNET = Path(__file__).parents[1] / "datasets" / "wordnet" / "graph.yaml"


def open_reader(settings: DataSettings) -> Reader:
    path = Path(settings.path or "").expanduser()
    match settings.kind:
        case "wordnet":
            return TablesReader(load_spec(WORDNET))
        case "tables":
            return TablesReader(load_spec(path))
        case "triples":
            return TriplesReader(path)
        case "rdf":
            return RdfReader(path, settings.labels, settings.drop_relations)
        case "synthetic":
            return SyntheticReader(str(settings.name), settings.scale)
        case "pyg":
            root = path if settings.path else None
            data = load_pyg_dataset(str(settings.name), root, settings.options)
            return PygReader(data, settings.target, settings.normalize)
    raise HeddleError("This run's graph came from memory. Give the graph, or data.path, again.")


def load_dataset(reader: Reader, settings: DataSettings, task: str = "auto") -> Dataset:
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
