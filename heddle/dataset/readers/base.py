"""What every reader takes and offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from heddle.data.dataset import RawGraph
from heddle.ingest.cells.origin import Source
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.tables.source_paths import would_read
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import stamps
from heddle.runtime.options import Choice, setting

# A description and some files, which together decide the contents of a table or a graph.
Fingerprint = tuple[Any, list[Path]]


class Reader(ABC):
    # The file of conf/recipe with the defaults that suit this data's question, if any.
    recipe: str | None = None

    @abstractmethod
    def inputs(self) -> Fingerprint | None:
        """None where changes to the data cannot be seen without reading it, as in memory."""

    @abstractmethod
    def read(self, options: ReadOptions) -> RawGraph: ...

    def version(self) -> Any:
        """A value that stays equal for as long as the graph does. It is quick to get."""
        inputs = self.inputs()
        return object() if inputs is None else (type(self), inputs[0], stamps(inputs[1]))

    def fixed_files(self) -> list[Path] | None:
        """Files whose `stamps` alone tell whether `version` has changed, if there are such."""
        return None

    def digest(self) -> str | None:
        """Of the values in memory, where some changes to them leave `version` as it was."""
        return None

    def joins_a_table(self, file: Path, *others: Source) -> str | None:
        """A sentence on the table, of the graph or of `others`, that would take in this file."""
        found = (s for s in (*others, *self._sources_for(file)) if would_read(s, file))
        return next((f"the table '{source.file}' is read from there" for source in found), None)

    def _sources_for(self, file: Path) -> list[Source]:
        """The graph's tables that might read a file of this name, if it lay among theirs."""
        return []


class Same:
    """Equal for the very same object. It holds that object, so no other can take its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@dataclass
class ReaderSettings(Choice):
    """The keys that every reader takes."""

    prefix: ClassVar[str] = "data."
    cache_dir: str | None = setting(None, "Where built graphs are kept; null for the user's cache.")
    split_seed: int = setting(0, "Seeds random splits, apart from `seed`.", least=0)
    drop_relations: list[str] = setting([], "Relations to leave out, with their reverses.")
    symmetric: list[str] = setting([], "Relations that are their own reverse.")
    frozen_history: bool = setting(
        False, "Evaluate timed edges on the graph as it was at the split, not each at its own time."
    )
    feature_dtype: str = setting(
        "auto",
        "How fixed features are stored; auto is float32, or a .npy file's float16.",
        choices=("auto", "float16"),
    )

    def open(self) -> Reader:
        raise HeddleError("This run's graph came from memory. Give the graph, or data.path, again.")

    def require(self, key: str) -> None:
        if not getattr(self, key):
            raise HeddleError(f"data={self.kind} needs data.{key}=...")


@dataclass
class FileReaderSettings(ReaderSettings):
    path: str | None = setting(
        None, "The graph.yaml, the folder of triples, the RDF file or folder, or PyG's root."
    )

    def check(self) -> None:
        self.require("path")

    @property
    def location(self) -> Path:
        return Path(self.path or "").expanduser()


@dataclass
class NamedReaderSettings(ReaderSettings):
    name: str | None = setting(
        None, "PyG: a class such as DBLP, or Planetoid/Cora. Synthetic: mag, kg or a variant."
    )

    def check(self) -> None:
        self.require("name")
