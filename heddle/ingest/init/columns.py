"""What one column holds."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.dates import dates
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.init import names
from heddle.ingest.spec.table_spec import SPLIT_NAMES
from heddle.ingest.tables.vectors import vectors
from heddle.runtime.errors import HeddleError

SAMPLE_ROWS = 5000
_COUNTER = re.compile(r"(?i)unnamed: \d+|_+index_level_\d+_+|level_0|index|row(_?(num\w*|no))?|#")
# The type that Neo4j (`age:int`, `:START_ID(Person)`) or RecBole (`age:float`) puts in a header.
_TYPED = re.compile(r"(.*):([A-Za-z_]+)(?:\[\])?(?:\((.*)\))?")


@dataclass(frozen=True)
class Guess:
    type: str | None  # None for a column that would make a poor feature.
    doubt: str = ""
    separator: str | None = None
    invalid: bool = False  # Whether a few cells are not of the type.


class Column:
    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name = replace(table, columns=table.columns.select([name])), name
        typed = _TYPED.fullmatch(name) if not _COUNTER.fullmatch(name) else None
        self.tag = typed[2].upper() if typed else ""
        plain = name
        if typed:
            plain = f"{typed[3]} id" if typed[3] and self.tag != "ID" else typed[1] or typed[2]
        self.words = names.words(plain)
        self.id_space = (typed and typed[3]) or ""
        self.is_end = False  # Whether its place in a table of edges says that it holds ids.
        self.left_out = ""  # Why it is no feature, for a reason beyond its own cells.

    @cached_property
    def cells(self) -> values.Cells:
        try:
            return values.text(self.table, self.name)
        except HeddleError:  # Lists and binary data.
            return pa.nulls(len(self.table), values.TEXT)

    @cached_property
    def distinct(self) -> pa.Array:
        return pc.unique(self.cells).drop_null()

    @cached_property
    def keys(self) -> values.Cells:
        """Its cells as they would join."""
        try:
            return values.ids(self.table, self.name)
        except HeddleError:
            return pa.nulls(len(self.table), values.TEXT)

    @cached_property
    def ids(self) -> pa.Array:
        """The distinct ids that it would give as a key: a list's items, and 7 for 7.0."""
        if self.is_list:
            with suppress(HeddleError):
                return pc.unique(values.lists(self.table, self.name, self.guess.separator)[1])
        return pc.unique(self.keys).drop_null()

    @cached_property
    def integers(self) -> np.ndarray | None:
        """Its ids that are whole numbers, in order, if most are."""
        whole = self.ids.filter(pc.match_substring_regex(self.ids, r"^-?\d{1,18}$"))
        return (
            np.sort(whole.cast(pa.int64()).to_numpy()) if 2 * len(whole) > len(self.ids) else None
        )

    @property
    def is_dense(self) -> bool:
        """Whether its ids are numbers so close together that others match them by chance."""
        found = self.integers
        return found is not None and bool(len(found) < 2 or np.median(np.diff(found)) < 20)

    @property
    def is_list(self) -> bool:
        return self.guess.type == "tags"

    @property
    def empty_share(self) -> float:
        return self.cells.null_count / len(self.table)

    @property
    def uniqueness(self) -> float:
        return len(self.distinct) / len(self.table)

    @property
    def could_be_key(self) -> bool:
        if self.guess.type == "numeric":  # Among invoice numbers, a few may start with a letter.
            return not pc.any(pc.match_substring_regex(self.ids, r"\d[.,]\d|[%$]")).as_py()
        return self.guess.type not in ("date", "vector") and len(self.ids) > 0

    @cached_property
    def counts_rows(self) -> bool:
        if _COUNTER.fullmatch(self.name):
            return self.integers is not None
        rows, found = len(self.table), self.integers
        if found is None or len(found) != rows or rows < 10 or found[0] not in (0, 1):
            return False
        return bool((values.floats(self.cells) == np.arange(rows) + found[0]).all())

    @property
    def is_index(self) -> bool:
        """Whether it is the row counter that pandas and R write."""
        return bool(_COUNTER.fullmatch(self.name)) and self.counts_rows

    @property
    def is_nameless(self) -> bool:
        return self.name.isdecimal() or bool(_COUNTER.fullmatch(self.name))

    @cached_property
    def is_split(self) -> bool:
        few = 0 < len(self.distinct) < 9
        return few and {value.lower() for value in self.distinct.to_pylist()} <= SPLIT_NAMES.keys()

    @property
    def named_like_an_id(self) -> bool:
        plain = [word for word in self.words if not word.isdecimal()] or self.words
        if plain[-1] in names.CODES:
            return (len(self.distinct) > 50 and bool(self.subject)) or self.uniqueness == 1
        return plain[-1] in names.IDS or (plain[0] in ("id", "fk") and len(plain) > 1)

    @cached_property
    def subject(self) -> str:
        """What it refers to: `actor` for actor_id, actorId and actor_2_name. Empty for `id`."""
        noise = names.IDS | names.CODES | {"name", "row"}
        plain = [word for word in self.words if not word.isdecimal() and word not in noise]
        return "" if self.is_nameless else "_".join(plain)

    @property
    def noun(self) -> str:
        """The kind of thing that its name speaks of: `user` for from_user_id, none for `source`."""
        kept = [word for word in self.subject.split("_") if word not in names.ENDS]
        return names.singular(kept[-1]) if kept else ""

    def says(self, vocabulary: frozenset[str]) -> bool:
        return not vocabulary.isdisjoint(self.words)

    def missing_from(self, other: "Column") -> pa.Array:
        return self.ids.filter(values.codes(self.ids, other.ids) < 0)

    def share_found_in(self, other: "Column") -> float:
        return 1 - len(self.missing_from(other)) / len(self.ids) if len(self.ids) else 0

    def follows(self, key: "Column") -> bool:
        """Whether rows with the same `key` nearly always agree on this column."""
        first = values.codes(key.cells, values.whole(key.cells))
        codes = values.codes(self.cells, self.distinct)
        repeats = as_mask(key.cells.is_valid()) & (first != np.arange(len(first)))
        return bool(repeats.sum() >= 10 and (codes == codes[first])[repeats].mean() > 0.9)

    @cached_property
    def guess(self) -> Guess:
        kind = self.table.columns[self.name].type
        if values.is_list(kind):
            if pa.types.is_nested(kind.value_type):
                return Guess(None, "holds nested values")
            return Guess("vector" if pa.types.is_floating(kind.value_type) else "tags")
        if len(self.distinct) and (pa.types.is_date(kind) or pa.types.is_timestamp(kind)):
            return Guess("date")
        constant = Guess(None, "has no two different plain values")
        if len(self.distinct) == 0:
            return constant
        rows = np.flatnonzero(as_mask(self.cells.is_valid()))
        sample = self.table.take(rows[:: max(1, len(rows) // SAMPLE_ROWS)])
        guess = self._as_number_or_date(sample) or self._as_text(sample)
        return guess if len(self.distinct) > 1 or guess.type == "date" else constant

    def _as_number_or_date(self, sample: Table) -> Guess | None:
        if pc.any(pc.match_substring_regex(self.distinct, r"^0\d+$")).as_py():
            return None  # Leading zeros make a code.
        digits = pc.match_substring_regex(values.text(sample, self.name), r"(?i)\d|^(true|false)$")
        if pc.mean(digits).as_py() < 0.2:
            return None
        for kind, parse in (("numeric", numbers), ("date", dates)):
            with suppress(HeddleError):  # A sample tells quickly what a long column is not.
                if parse(replace(sample, readings={}), self.name, True)[1] > 0.05 * len(sample):
                    continue
            try:
                parsed, invalid = parse(replace(self.table, readings={}), self.name, True)
            except HeddleError as error:  # Ambiguous, and the message names the key to set.
                return Guess(kind, str(error).partition("': ")[2])
            if np.isfinite(parsed).any():
                kind = "date" if kind == "numeric" and self._counts_time(parsed) else kind
                doubt = f"cells that are not {kind} count as empty ({invalid:,})" if invalid else ""
                return Guess(kind, doubt, invalid=bool(invalid))
        return None

    def _counts_time(self, parsed: np.ndarray) -> bool:
        """Whether numbers are dates, such as 20240325 or Unix time."""
        typical = np.nanmedian(parsed)
        if self.name.isdecimal():  # Without a header, only Unix time in a later column is plain.
            return int(self.name) > 1 and 6e8 < np.nanmin(parsed) <= np.nanmax(parsed) < 2.2e9
        return bool(self.says(names.TIMES | names.STARTS | names.BIRTHS) and typical > 1.9e7)

    def _as_text(self, sample: Table) -> Guess:
        cells = values.text(sample, self.name)
        if values.holds_json_arrays(cells):
            try:
                vectors(sample, self.name, None, None)
            except HeddleError:
                return Guess("tags")
            return Guess("tags" if self.named_like_an_id else "vector")
        if pc.all(pc.match_substring_regex(cells, r"^(-?\d+\.\d[-+\deE]*(, ?| |$)){2,}$")).as_py():
            return Guess("vector")
        for separator, pattern in (("|", r"\|"), (";", r"^[^ ]+;[^ ]+$")):
            if pc.mean(pc.match_substring_regex(cells, pattern)).as_py() > 0.05:
                return Guess("tags", separator=separator)
        if self.tag == "TOKEN_SEQ":
            return Guess("tags", separator=" ")
        words = pc.mean(pc.count_substring(cells, " ")).as_py() + 1
        varied = len(self.distinct) > 0.5 * (len(self.table) - self.cells.null_count)
        if words >= 2 and (varied or (words >= 3 and len(self.distinct) > 200)):
            return Guess("text")
        if varied and (len(self.distinct) > 50 or (self.uniqueness == 1 and len(self.table) > 9)):
            return Guess(None, "differs in most rows, so it would only help to memorise them")
        return Guess("category")
