"""`heddle-init`: a commented `graph.yaml` for a folder of tables."""

import json
import logging
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from heddle.data.tables.origin import Source
from heddle.data.tables.profile import Profile
from heddle.data.tables.sources import read_table
from heddle.errors import HeddleError

log = logging.getLogger(__name__)

_TABLE = re.compile(
    r"(?i)(.+?)(?:[-_](?:part[-_]?)?\d+)?\.(csv|tsv|txt|parquet|pq|jsonl|ndjson)(\.gz)?"
)
_LABEL_WORDS = ("label", "target", "class", "y", "churned", "churn", "fraud", "outcome")
_SPLIT_WORDS = {"train", "training", "valid", "val", "validation", "dev", "test", "testing"}


@dataclass
class _Table:
    name: str
    file: str
    columns: list[Profile]
    headerless: bool
    id: Profile | None = None
    keys: dict[str, list[Profile]] = field(default_factory=lambda: defaultdict(list))  # By type.

    @property
    def type(self) -> str:
        """`movie` for movies.csv. The id's name settles the singular where it can."""
        name = self.name.lower()
        if self.id and len(self.id.words) > 1 and self.id.subject[:4] == name[:4]:
            return self.id.subject if self.id.subject[:-1] in name else self.id.words[0]
        return re.sub(r"(?<=[^s])s$", "", re.sub(r"(?<=[rt])ies$", "y", name))

    @property
    def other_columns(self) -> list[Profile]:
        keys = [column for columns in self.keys.values() for column in columns]
        return [column for column in self.columns if column is not self.id and column not in keys]


def write_proposal(folder: Path, output: Path | None) -> Path:
    output = output or folder / "graph.yaml"
    if output.exists():
        raise HeddleError(f"{output} exists already. Remove it, or name another with --output.")
    if not folder.is_dir():
        raise HeddleError(f"{folder} is not a folder.")
    output.parent.mkdir(parents=True, exist_ok=True)
    proposal = _Proposal()
    text = proposal.text(_read_tables(folder, output.parent, proposal.doubts))
    output.write_text(text, encoding="utf-8")
    for doubt in proposal.doubts:
        log.info("Unsure: %s", doubt)
    log.info(
        "Check the file, set `predict`, and run: heddle-train data=tables data.path=%s", output
    )
    return output


def _read_tables(folder: Path, base: Path, doubts: list[str]) -> list[_Table]:
    groups: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        match = _TABLE.fullmatch(path.name)
        if match and not path.name.lower().startswith(("readme", "license", ".")):
            groups[match[1], path.name[match.start(2) :]].append(path)
    tables = []
    for (name, suffix), paths in groups.items():
        numbered = paths[0].with_name(f"{name}[-_]*[0-9].{suffix}")
        whole = len(paths) > 1 and sorted(folder.glob(numbered.name)) == paths
        for path in [numbered] if whole else paths:
            file = Path(os.path.relpath(path, base)).as_posix()
            try:
                tables.append(_read(name if whole else path.name.partition(".")[0], file, base))
            except HeddleError as error:
                doubts.append(f"left out, as it could not be read: {error}")
    if not tables:
        raise HeddleError("\n".join([f"{folder} holds no table that can be read.", *doubts]))
    return tables


def _read(name: str, file: str, base: Path) -> _Table:
    try:
        table = read_table(Source(base, file), None, [])
        names = table.columns.column_names
        headerless = 2 * sum(bool(re.fullmatch(r"[-+\d.]+", n)) for n in names) >= len(names)
    except HeddleError as error:
        if "columns named" not in str(error):  # A first row of data may repeat a value.
            raise
        headerless = True
    if headerless:
        table = read_table(Source(base, file, header=False), None, [])
    return _Table(name, file, [Profile(table, n) for n in table.columns.column_names], headerless)


def _find_id(table: _Table) -> Profile | None:
    """A column that is filled and (almost) distinct. A table of only two keys is one of edges."""
    columns = [c for c in table.columns if c.cells.null_count == 0 and c.uniqueness > 0.9]
    named = [c for c in columns if c.named_like_an_id]
    own = [c for c in named if len(c.words) == 1 or c.subject[:4] == table.name.lower()[:4]]
    first = [c for c in columns if c is table.columns[0] and c.uniqueness == 1]
    if own:
        return own[0]
    if len(table.columns) == 2 and (
        table.headerless or all(c.named_like_an_id for c in table.columns)
    ):
        return None
    return next(iter(first + [c for c in named if c.words[-1] in ("link", "url")]), None)


def _is_split(column: Profile) -> bool:
    few = 0 < len(column.distinct) < 9
    return few and {value.lower() for value in column.distinct.to_pylist()} <= _SPLIT_WORDS


def _scalar(text: str) -> str:
    """Users' names stay text: anything but a plain word is quoted."""
    if re.fullmatch(r"[\w.][\w./-]*", text, re.ASCII) and text != "null":
        return text
    escaped = (c if c.isprintable() and c not in '"\\' else json.dumps(c)[1:-1] for c in text)
    return f'"{"".join(escaped)}"'.replace("\x7f", "\\x7f")


class _Proposal:
    def __init__(self) -> None:
        self.doubts: list[str] = []
        self.edge_names: set[str] = set()
        self.ids: dict[str, Profile] = {}  # The id column of each node type with a table.

    def text(self, tables: list[_Table]) -> str:
        for table in tables:
            table.id = _find_id(table)
            if table.id and self.ids.setdefault(table.type, table.id) is not table.id:
                table.id = None
        nodes = [table for table in tables if table.id]
        for table in tables:
            self._find_keys(table, nodes)
        predict, reserved = self._predict(nodes)
        edges = [line for table in tables for line in self._edges(table)]
        if not edges:
            self.doubts.append("found no column that links two rows. Add one under `edges`.")
        lines = [
            "# Proposed by heddle-init. Paths are relative to this file.",
            "# Remove any feature that would not be known when the prediction is needed.",
            *(["nodes:"] if nodes else []),
            *(line for table in nodes for line in self._node(table, reserved)),
            "",
            "edges:",
            *edges,
            "",
            *predict,
        ]
        return "\n".join(lines) + "\n"

    def _doubt(self, table: _Table, column: Profile, doubt: str) -> str:
        """Record a doubt, and return it as a comment."""
        if not doubt:
            return ""
        self.doubts.append(f"{table.file}, {column.name!r}: {doubt}")
        return "  # " + "".join(c if c.isprintable() else " " for c in doubt)

    def _find_keys(self, table: _Table, nodes: list[_Table]) -> None:
        for column in table.columns:
            if column is table.id or len(column.distinct) == 0:
                continue
            numeric = column.guess.type in ("numeric", "date")
            matches = [
                (column.subject.endswith(node.type), column.share_found_in(node.id), node.type)
                for node in nodes
                if node.id
            ]
            named, share, node_type = max(
                (m for m in matches if m[1] >= 0.5), default=(False, 0, "")
            )
            # Small numbers are found among any numeric ids, so for them the name must agree too.
            if named or (share >= 0.9 and not numeric):
                table.keys[node_type].append(column)
            elif table.headerless and table.id is None and column in table.columns[:2]:
                table.keys[f"{table.name}_{column.name}"].append(column)
                self._doubt(table, column, "name the node type that these ids belong to")
            elif self._names_things(table, column):
                table.keys[column.subject].append(column)
                if share >= 0.9 and len(column.words) == 1:
                    self._doubt(table, column, f"could also hold {node_type} ids")

    @staticmethod
    def _names_things(table: _Table, column: Profile) -> bool:
        if column.named_like_an_id and len(column.words) > 1:
            return table.id is None or column.uniqueness < 0.9
        if table.id is None:
            return column in table.columns[:2] and not table.headerless
        return column.words[-1] == "name" and len(column.words) > 1 and column.uniqueness < 0.9

    def _source(self, table: _Table) -> list[str]:
        return [f"    file: {_scalar(table.file)}", *(["    header: false"] * table.headerless)]

    def _node(self, table: _Table, reserved: list[Profile]) -> list[str]:
        assert table.id is not None
        guessed = "" if table.id.words[-1] == "id" else "taken as the id"
        lines = [f"  {_scalar(table.type)}:", *self._source(table)]
        lines.append(f"    id: {_scalar(table.id.name)}{self._doubt(table, table.id, guessed)}")
        if repeats := len(table.id.cells) - len(table.id.distinct):
            comment = self._doubt(table, table.id, f"{repeats:,} rows repeat an id")
            lines.append(f"    duplicates: first{comment}")
        lines.append("    features:")
        for column in table.other_columns:
            if column not in reserved:
                guess = column.guess
                entry = f"{_scalar(column.name)}: {guess.type or 'category'}"
                comment = self._doubt(table, column, guess.doubt)
                lines.append(f"      {'' if guess.type else '# '}{entry}{comment}")
        return lines

    def _edges(self, table: _Table) -> list[str]:
        ends = list(table.keys.items())
        if table.id:
            pairs = [((table.type, [table.id]), end) for end in ends]
        elif len(ends) == 1 and len(ends[0][1]) > 1:  # Both ends have one type.
            pairs = [((ends[0][0], ends[0][1][:1]), (ends[0][0], ends[0][1][1:]))]
        else:
            pairs = [(ends[0], end) for end in ends[1:]]
        if not table.id and not pairs:
            self.doubts.append(f"{table.file}: left out, as it has neither an id nor two keys")
        elif not table.id and table.other_columns:
            unused = ", ".join(repr(column.name) for column in table.other_columns)
            self.doubts.append(f"{table.file}: these columns of its edges are not used: {unused}")
        lines = []
        for src, dst in pairs:
            name = f"{src[0]}_{dst[0]}" if table.id or len(pairs) > 1 else table.name
            while name in self.edge_names:
                name += "_"
            self.edge_names.add(name)
            lines += [f"  {_scalar(name)}:", *self._source(table)]
            for key, (node_type, columns) in (("src", src), ("dst", dst)):
                names = ", ".join(_scalar(column.name) for column in columns)
                listed = names if len(columns) == 1 else f"[{names}]"
                lines.append(f"    {key}: {{type: {_scalar(node_type)}, column: {listed}}}")
            lines += self._dangling(table, [src, dst])
        return lines

    def _dangling(self, table: _Table, ends: list[tuple[str, list[Profile]]]) -> list[str]:
        for node_type, columns in ends:
            for column in columns:
                if node_type in self.ids and column.share_found_in(self.ids[node_type]) < 1:
                    comment = self._doubt(
                        table, column, f"some ids are not in the {node_type} file"
                    )
                    return [f"    dangling: add{comment}"]
        return []

    def _predict(self, nodes: list[_Table]) -> tuple[list[str], list[Profile]]:
        """The `predict` entry, and the columns that must not be features because of it."""
        for table in nodes:
            columns = table.other_columns
            splits = [column for column in columns if _is_split(column)]
            for label in (c for c in columns if c.words[-1] in _LABEL_WORDS and c not in splits):
                split = f", split: {_scalar(splits[0].name)}" if splits else ""
                keys = f"node: {_scalar(table.type)}, column: {_scalar(label.name)}{split}"
                entry = f"predict: {{{keys}}}"
                return [entry + self._doubt(table, label, "taken as the label")], [label, *splits]
        self.doubts.append("what to predict. Fill in `predict` at the end of the file.")
        node = _scalar(nodes[0].type) if nodes else "TYPE"
        return [
            "# Name the label, and remove it from the features above:",
            f"# predict: {{node: {node}, column: LABEL, type: category}}  # or tags, or numeric",
        ], []
