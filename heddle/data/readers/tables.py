"""The reader for tables that a `graph.yaml` describes."""

from dataclasses import dataclass
from pathlib import Path

from heddle.data.dataset import RawGraph
from heddle.data.readers.base import Fingerprint, PathSettings, Reader, ReaderSettings, ReadOptions
from heddle.data.tables.parse import load_spec
from heddle.data.tables.raw_graph import read_graph
from heddle.data.tables.sources import fingerprint
from heddle.data.tables.spec import GraphSpec
from heddle.errors import HeddleError

WORDNET = Path(__file__).parents[2] / "datasets" / "wordnet" / "graph.yaml"


@dataclass
class TablesSettings(PathSettings):
    def open(self) -> Reader:
        return TablesReader(load_spec(self.location))


@dataclass
class WordnetSettings(ReaderSettings):
    def open(self) -> Reader:
        return TablesReader(load_spec(WORDNET))


class TablesReader(Reader):
    def __init__(self, spec: GraphSpec) -> None:
        self.spec = spec
        self.recipe = spec.predict.recipe if spec.predict else None

    def inputs(self) -> Fingerprint | None:
        spec = self.spec
        labels = [spec.predict.source] if spec.predict and spec.predict.source else []
        try:
            found = fingerprint(spec.sources + labels)
        except HeddleError:
            if not labels:
                raise
            found = fingerprint(spec.sources)  # Prediction needs no table of labels.
        if found is None:
            return None
        vectors = [f.file for entry in spec.entries.values() for f in entry.features if f.file]
        for path in vectors:
            if not path.is_file():
                raise HeddleError(f"{spec.origin}: there is no vector file {path}.")
        description, files = found
        return [repr(spec), description], [*files, *vectors]

    def read(self, options: ReadOptions) -> RawGraph:
        return read_graph(self.spec, options)
