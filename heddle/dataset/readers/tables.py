"""The reader for tables that a `graph.yaml` describes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heddle.data.dataset import RawGraph
from heddle.dataset.raw_graph import read_graph
from heddle.dataset.readers.base import (
    FileReaderSettings,
    Fingerprint,
    Reader,
    ReaderSettings,
    Same,
)
from heddle.features.text.folder import folder_revision
from heddle.ingest.cells.origin import Source
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.sources import fingerprint
from heddle.ingest.spec.parse import load_spec
from heddle.ingest.spec.spec import GraphSpec
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import stamps

WORDNET = Path(__file__).parents[2] / "datasets" / "wordnet" / "graph.yaml"


@dataclass
class TablesSettings(FileReaderSettings):
    def open(self) -> Reader:
        return TablesReader(load_spec(self.location))


@dataclass
class WordnetSettings(ReaderSettings):
    def open(self) -> Reader:
        return TablesReader(load_spec(WORDNET))


class TablesReader(Reader):
    def __init__(self, spec: GraphSpec) -> None:
        self.spec = spec
        self.recipe = spec.recipe
        labels = [spec.predict.source] if spec.predict and spec.predict.source else []
        self._tables = spec.sources + labels
        self._spelt = repr(spec)

    def inputs(self) -> Fingerprint | None:
        return self._fingerprint(lambda source: True)

    def version(self) -> Any:
        """A frame is a copy that never changes, so only the other tables can."""
        if all(source.frame is None for source in self._tables):
            return super().version()
        found = self._fingerprint(lambda source: source.frame is None)
        return object() if found is None else (Same(self.spec), found[0], stamps(found[1]))

    def fixed_files(self) -> list[Path] | None:
        """None where files may join a table, or a database or a text model must be asked."""
        features = [feature for entry in self.spec.entries.values() for feature in entry.features]
        sources = [source for source in self._tables if source.frame is None]
        if any(s.database or s.parts for s in sources) or any(f.folder for f in features):
            return None
        files = [s.folder / s.file for s in sources] + [f.file for f in features if f.file]
        return files if all(map(Path.is_file, files)) else None

    def _fingerprint(self, counts: Callable[[Source], bool]) -> Fingerprint | None:
        spec = self.spec
        try:
            found = fingerprint(list(filter(counts, self._tables)))
        except HeddleError:
            if self._tables == spec.sources:
                raise
            # Prediction needs no table of labels.
            found = fingerprint(list(filter(counts, spec.sources)))
        if found is None:
            return None
        vectors = [f.file for entry in spec.entries.values() for f in entry.features if f.file]
        for path in vectors:
            if not path.is_file():
                raise HeddleError(f"{spec.origin}: there is no vector file {path}.")
        description, files = found
        features = (feature for entry in spec.entries.values() for feature in entry.features)
        models = [folder_revision(feature.folder) for feature in features if feature.folder]
        return [self._spelt, description, models], [*files, *vectors]

    def _sources_for(self, file: Path) -> list[Source]:
        return self._tables

    def read(self, options: ReadOptions) -> RawGraph:
        return read_graph(self.spec, options)
