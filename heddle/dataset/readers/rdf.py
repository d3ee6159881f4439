"""The reader for RDF: every term is a node, and every predicate a relation under its full IRI."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heddle.data.dataset import SPLITS, Labels, NodeTarget, RawGraph
from heddle.data.graph import Edges, Relation
from heddle.dataset.readers.base import FileReaderSettings, Reader
from heddle.dataset.readers.triples import NODE_TYPE, triples_graph
from heddle.ingest.cells import values
from heddle.ingest.cells.origin import Source
from heddle.ingest.cells.table import as_mask
from heddle.ingest.files.encoding import read_text
from heddle.ingest.files.file_source import find_files
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.sources import read_table
from heddle.questions.labels import doubtful_labels
from heddle.runtime.errors import HeddleError, SuspectDataError
from heddle.runtime.options import Group, setting

_SUFFIXES = (".nt", ".ttl", ".nt.gz", ".ttl.gz")
_AS_WRITTEN = {"keeps_point": True}  # A term is never a number that gained its `.0` in an export.


@dataclass
class LabelFiles(Group):
    prefix: ClassVar[str] = "data.labels."
    train: str | None = setting(None, "RDF: the table of training labels, beside the graph.")
    valid: str | None = setting(None, "RDF: the table of validation labels.")
    test: str | None = setting(None, "RDF: the table of test labels.")
    id: str | None = setting(None, "RDF: the column of IRIs.")
    column: str | None = setting(None, "RDF: the column of labels.")
    literal_classes: bool = setting(False, "RDF: take `NA`, or `Yes` beside `yes`, as classes.")

    def check(self) -> None:
        if self.train or self.valid or self.test:
            for key in ("train", "id", "column"):
                if getattr(self, key) is None:
                    raise self.error(key, "label files need this key.")


@dataclass
class RdfSettings(FileReaderSettings):
    labels: LabelFiles = field(default_factory=LabelFiles)

    def open(self) -> Reader:
        return RdfReader(self.location, self.labels, self.drop_relations)


class RdfReader(Reader):
    """`path` is an N-Triples or Turtle file, or a folder of them. Label files lie beside them."""

    def __init__(self, path: Path, labels: LabelFiles, dropped: list[str]) -> None:
        candidates = sorted(path.iterdir()) if path.is_dir() else [path]
        self.files = [p for p in candidates if p.name.lower().endswith(_SUFFIXES) and p.is_file()]
        if not self.files:
            raise HeddleError(f"data.path: found no {' or '.join(_SUFFIXES)} file at {path}.")
        self.labels, self.dropped = labels, dropped
        named = {split: getattr(labels, split) for split in SPLITS[1:]}
        folder = self.files[0].parent
        self.sources = {split: Source(folder, file) for split, file in named.items() if file}

    def inputs(self) -> tuple[Any, list[Path]]:
        label_files = [path for source in self.sources.values() for path in find_files(source)]
        return [self.files, self.labels], [*self.files, *label_files]

    def read(self, options: ReadOptions) -> RawGraph:
        notes: list[str] = []
        columns = list(zip(*self._triples(), strict=True))
        if not columns:
            raise HeddleError(f"{self.files[0]} holds no triples.")
        entities, edges = triples_graph([pa.array(column, values.TEXT) for column in columns])
        target = None
        if self.sources and options.with_labels:
            target = self._target(entities.ids, notes)
            is_new = options.encoders is None and not options.accepts_suspect
            if is_new and not self.labels.literal_classes:
                self._refuse_doubtful_classes(target.labels.classes)
            self._refuse_labels_in_graph(target, entities.ids, edges)
        readings = {"ids": {NODE_TYPE: dict(_AS_WRITTEN)}}
        return RawGraph({NODE_TYPE: entities}, edges, target, notes=tuple(notes), readings=readings)

    def _triples(self) -> dict[tuple[str, str, str], None]:
        """An RDF graph is a set, so a repeated triple counts once."""
        blanks: dict[tuple[Path, str], str] = {}
        return dict.fromkeys(triple for path in self.files for triple in _parse(path, blanks))

    def _target(self, ids: pa.Array, notes: list[str]) -> NodeTarget:
        id_column, column = str(self.labels.id), str(self.labels.column)
        as_written = {id_column: dict(_AS_WRITTEN)}
        split = np.zeros(len(ids), np.int8)
        names = np.full(len(ids), None, object)
        for name, source in self.sources.items():
            table = replace(read_table(source, [id_column, column], notes), readings=as_written)
            terms = pc.utf8_trim(values.ids(table, id_column), "<>")
            nodes, cells = values.codes(terms, ids), values.text(table, column)
            repeated = values.codes(terms, values.whole(terms)) != np.arange(len(nodes))
            for rows, where, problem in (
                (nodes < 0, id_column, "is not in the graph. Give its full IRI"),
                (repeated | (split[nodes] > 0), id_column, "is labelled twice. Keep one row"),
                (as_mask(cells.is_null()), column, "has no label. Give it one, or remove the row"),
            ):
                if rows.any():
                    row = int(rows.argmax())
                    raise table.error(row, where, f"{terms[row].as_py()!r} {problem}.")
            if len(table) == 0:
                raise table.column_error(column, f"the {name} split is empty.")
            split[nodes], names[nodes] = SPLITS.index(name), cells.to_pylist()
        cells = pa.array(names, values.TEXT)
        classes = values.distinct(cells)
        numbers = torch.from_numpy(values.codes(cells, classes).clip(min=0)).long()
        labels = Labels("multiclass", tuple(classes.to_pylist()), numbers)
        return NodeTarget(NODE_TYPE, labels, torch.from_numpy(split))

    def _refuse_doubtful_classes(self, classes: tuple[str, ...]) -> None:
        for names, problem in doubtful_labels(classes):
            if len(names) == 1:
                problem = f"'{names[0]}' is a class. If it stands for no label, remove its rows."
            raise SuspectDataError(
                f"data.labels.column={self.labels.column}: {problem} If every class is meant as "
                "written, set data.labels.literal_classes=true."
            )

    def _refuse_labels_in_graph(
        self, target: NodeTarget, ids: pa.Array, edges: dict[Relation, Edges]
    ) -> None:
        """Label files are often made from a predicate, which then gives the answer away."""
        lexical = pc.replace_substring_regex(ids, r'(?s)^"(.*)"(\^\^<.*>|@[\w-]+)?$', r"\1")
        as_class = values.codes(lexical, pa.array(target.labels.classes, values.TEXT))
        labelled = target.split.numpy() > 0
        label = np.where(labelled, target.labels.values.numpy(), -2)
        telling: Counter[str] = Counter()
        for relation, pairs in edges.items():
            for way in (pairs, pairs.flipped()):
                linked = way.src[as_class[way.dst] >= 0]
                right = np.unique(way.src[label[way.src] == as_class[way.dst]])
                if len(right) > 0.9 * labelled[linked].sum():
                    telling[relation.name] += len(right)
        leaks = [n for n, count in telling.items() if count > labelled.sum() / 2]
        if any(name not in self.dropped for name in leaks):
            raise HeddleError(
                f"{self.files[0]} links most labelled nodes straight to their label, so the model "
                f"would be given the answer. Set data.drop_relations=[{','.join(leaks)}]"
            )


def _parse(path: Path, blanks: dict[tuple[Path, str], str]) -> Iterator[tuple[str, str, str]]:
    import pyoxigraph as ox

    def name(term: Any) -> str:
        if isinstance(term, ox.BlankNode):  # The parser names an anonymous node at random.
            return blanks.setdefault((path, term.value), f"_:b{len(blanks)}")
        return term.value if isinstance(term, ox.NamedNode) else str(term)

    turtle = ".ttl" in map(str.lower, path.suffixes[-2:])
    text = read_text(path).rstrip("\x1a")
    syntax = ox.RdfFormat.TURTLE if turtle else ox.RdfFormat.N_TRIPLES
    try:
        for quad in ox.parse(text, syntax, lenient=True):
            yield name(quad.subject), quad.predicate.value, name(quad.object)
    except SyntaxError as error:
        raise HeddleError(f"{path}: not valid {syntax.name}: {error.msg}") from error
