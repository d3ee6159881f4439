"""What one column holds. Most facts come from its distinct values, so long tables cost little."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import time_units, values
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
_DAY, _MONTH, _YEAR = r"(0[1-9]|[12]\d|3[01])", r"(0[1-9]|1[0-2])", r"\d\d"
_PACKED = {
    "%y%m%d": _YEAR + _MONTH + _DAY,
    "%d%m%y": _DAY + _MONTH + _YEAR,
    "%m%d%y": _MONTH + _DAY + _YEAR,
    "%d%m%Y": _DAY + _MONTH + "(19|20)" + _YEAR,
    "%m%d%Y": _MONTH + _DAY + "(19|20)" + _YEAR,
}
_AMOUNT = r"\d[.,]\d|[%\p{Sc}]|\d[eE][-+]\d|^\("
_FLAGS = r"(?i)^(true|false|t|f|yes|no|y|n)$"


@dataclass(frozen=True)
class Guess:
    type: str | None  # None for a column that would make a poor feature.
    doubt: str = ""
    separator: str | None = None
    invalid: bool = False  # Whether a few cells are not of the type.
    parsed: np.ndarray | None = None  # The number or date of each distinct value.


def sample(count: int) -> slice:
    return slice(None, None, max(1, count // SAMPLE_ROWS))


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
        self.parts: Sequence[Column] = ()  # Where it is one key of several columns.
        self.number: Column | None = None  # The part that counts within the others.
        self.left_out = ""  # Why it is no feature, for a reason beyond its own cells.
        self.refusal = ""  # Why its cells cannot be ids as they stand.

    @classmethod
    def of_parts(cls, parts: Sequence["Column"]) -> "Column":
        if len(parts) == 1:
            return parts[0]
        keys = [part.keys for part in parts]
        cells = pc.binary_join_element_wise(*keys, pa.scalar("|", values.TEXT))
        name = ", ".join(part.name for part in parts)
        joined = cls(replace(parts[0].table, columns=pa.table({name: cells})), name)
        joined.parts, joined.words = parts, parts[-1].words
        joined.guess = Guess("category")
        return joined

    @property
    def spelt(self) -> str | list[str]:
        """As graph.yaml names it."""
        return [part.name for part in self.parts] or self.name

    @cached_property
    def cells(self) -> values.Cells:
        try:
            return values.text(self.table, self.name)
        except HeddleError:  # Lists and binary data.
            return pa.nulls(len(self.table), values.TEXT)

    @cached_property
    def codes(self) -> np.ndarray:
        """For each row, its place among `distinct`, or -1."""
        return values.whole(self.cells).dictionary_encode().indices.fill_null(-1).to_numpy()

    @cached_property
    def firsts(self) -> np.ndarray:
        """The row in which each distinct value first occurs."""
        return np.flatnonzero(np.diff(np.maximum.accumulate(self.codes), prepend=-1))

    @cached_property
    def distinct(self) -> pa.Array:
        return values.whole(self.cells.take(self.firsts))

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1)[1:]

    @cached_property
    def _distinct_keys(self) -> pa.Array:
        try:
            return values.whole(values.ids(self._fresh(self.firsts), self.name))
        except HeddleError as error:
            self.refusal = re.sub(r" \([\d,]+ such rows\)", "", str(error).partition("': ")[2])
            return self.distinct

    def _fresh(self, rows: np.ndarray) -> Table:
        return replace(self.table.take(rows), readings={})

    @property
    def keys(self) -> pa.Array:
        """Its cells as they would join."""
        return self._distinct_keys.take(pa.array(self.codes, mask=self.codes < 0))

    @cached_property
    def items(self) -> tuple[np.ndarray, pa.Array]:
        """The row and the text of each item of its lists."""
        try:
            return values.lists(self.table, self.name, self.guess.separator)
        except HeddleError:
            return np.zeros(0, int), pa.nulls(0, values.TEXT)

    @cached_property
    def ids(self) -> pa.Array:
        """The distinct ids that it would give as a key: a list's items, and 7 for 7.0."""
        return pc.unique(self.items[1] if self.is_list else self._distinct_keys).drop_null()

    @cached_property
    def integers(self) -> np.ndarray | None:
        """Its ids that are whole numbers, in order, if most are."""
        whole = self.ids.filter(pc.match_substring_regex(self.ids, r"^-?(0|[1-9]\d{0,17})$"))
        return (
            np.sort(whole.cast(pa.int64()).to_numpy()) if 2 * len(whole) > len(self.ids) else None
        )

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """Each row's number, or its date in seconds. NaN where it has none."""
        parsed = self.guess.parsed
        return None if parsed is None else np.append(parsed, np.nan)[self.codes]

    def share_like(self, pattern: str) -> float:
        """Of its ids."""
        found = pc.match_substring_regex(self.ids[sample(len(self.ids))], pattern)
        return pc.mean(found).as_py() or 0.0

    @cached_property
    def is_dense(self) -> bool:
        """Whether its ids are numbers so close together that others match them by chance."""
        found = self.integers
        return found is not None and bool(len(found) < 2 or np.median(np.diff(found)) < 20)

    @cached_property
    def is_coded(self) -> bool:
        """Whether its values are spelt as codes are: `c17`, an address, or a long, odd number."""
        if (found := self.integers) is None or self.is_list:
            coded = self.share_like(r"^\S*[\d@]\S*$") - self.share_like(r"\d:\d")
            return coded > 0.9 and self.could_be_key
        repeats = len(found) < self.filled / 3 and self.smoothness < 0.5
        return bool(repeats and found[len(found) // 10] > 99_999 and (found % 10 > 0).mean() > 0.6)

    @cached_property
    def smoothness(self) -> float:
        """How much alike the counts of neighbouring numbers are: high for amounts, not for ids."""
        if self.guess.parsed is None or len(self.counts) < 8 or np.ptp(self.counts) < 2:
            return 0.0
        counts = np.log(self.counts[np.argsort(self.guess.parsed)])
        return correlation(counts[1:], counts[:-1])

    @property
    def is_list(self) -> bool:
        return self.guess.type == "tags"

    @property
    def filled(self) -> int:
        stored = self.table.columns[self.name]
        return len(self.table) - (stored if values.is_list(stored.type) else self.cells).null_count

    @property
    def empty_share(self) -> float:
        return 1 - self.filled / len(self.table)

    @property
    def uniqueness(self) -> float:
        return len(self.distinct) / len(self.table)

    @cached_property
    def is_flag(self) -> bool:
        few = 0 < len(self.ids) <= 4
        return few and self.share_like(f"{_FLAGS}|^(0|-?1)$") == 1

    @cached_property
    def could_be_key(self) -> bool:
        if self.guess.type in ("date", "vector") or not len(self.ids):
            return False
        if self.is_flag and self.share_like(_FLAGS):
            return False
        if self.refusal and self.says(names.IDS):  # Training stops on it, and says why.
            return True
        # Among invoice numbers, a few may start with a letter.
        return self.guess.type != "numeric" or not self.share_like(_AMOUNT)

    @cached_property
    def counts_rows(self) -> bool:
        if _COUNTER.fullmatch(self.name):
            return self.integers is not None
        rows, found = len(self.table), self.numbers
        if found is None or rows < 10 or found[0] not in (0, 1):
            return False
        return bool((found == np.arange(rows) + found[0]).all())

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

    @cached_property
    def named_like_an_id(self) -> bool:
        plain = [word for word in self.words if not word.isdecimal()] or self.words
        if plain[-1] in names.CODES:
            many = len(self.distinct) > 50 or self.noun in names.ENTITIES - names.PLACES
            return self.could_be_key and ((many and bool(self.subject)) or self.uniqueness == 1)
        return plain[-1] in names.IDS or (plain[0] in ("id", "fk") and len(plain) > 1)

    @property
    def names_an_end(self) -> bool:
        """As `source`, `to_user` and `node2` do."""
        return self.says(names.ENDS) and self.could_be_key and not self.is_split

    @cached_property
    def subject(self) -> str:
        """What it refers to: `actor` for actor_id, actorId and actor_2_name. Empty for `id`."""
        noise = names.IDS | names.CODES | {"name", "row"}
        plain = [word for word in self.words if not word.isdecimal() and word not in noise]
        return "" if self.is_nameless else "_".join(plain)

    @cached_property
    def noun(self) -> str:
        """The kind of thing that its name speaks of: `user` for from_user_id, none for `source`."""
        kept = [word for word in self.subject.split("_") if word not in names.ENDS]
        return names.singular(kept[-1]) if kept else ""

    def says(self, vocabulary: frozenset[str]) -> bool:
        return not vocabulary.isdisjoint(self.words)

    def missing_from(self, other: "Column") -> pa.Array:
        return self.ids.filter(values.codes(self.ids, other.ids) < 0)

    def share_found_in(self, other: "Column") -> float:
        """Of a sample of its ids."""
        if other.integers is not None:
            if self.integers is None:
                return 0.0
            return float(among(self.integers[sample(len(self.integers))], other.integers).mean())
        some = self.ids[sample(len(self.ids))]
        return (pc.sum(pc.is_in(other.ids, some)).as_py() or 0) / max(len(some), 1)

    def rows_in(self, key: "Column") -> np.ndarray:
        """For each row, the first row of `key` that has its id, or -1."""
        found = np.append(key.firsts, -1)[values.codes(self._distinct_keys, key._distinct_keys)]
        return np.append(found, -1)[self.codes]

    def follows(self, key: "Column") -> bool:
        """Whether rows with the same `key` nearly always agree on this column."""
        first = np.append(key.firsts, 0)[key.codes]
        repeats = (key.codes >= 0) & (first != np.arange(len(first)))
        return bool(repeats.sum() >= 10 and (self.codes == self.codes[first])[repeats].mean() > 0.9)

    @cached_property
    def guess(self) -> Guess:
        kind = self.table.columns[self.name].type
        if values.is_list(kind):
            if pa.types.is_nested(kind.value_type):
                return Guess(None, "holds nested values")
            return Guess("vector" if pa.types.is_floating(kind.value_type) else "tags")
        constant = Guess(None, "has no two different plain values")
        if len(self.distinct) == 0:
            return constant
        if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
            return Guess("date", parsed=dates(self._fresh(self.firsts), self.name, True)[0])
        rows = np.flatnonzero(self.codes >= 0)
        some = rows[sample(len(rows))]
        guess = self._as_list(some) or self._as_number_or_date(some) or self._as_text(some)
        return guess if len(self.distinct) > 1 or guess.type == "date" else constant

    def _as_list(self, rows: np.ndarray) -> Guess | None:
        """Codes with spaces or commas between them, and more of them in some rows."""
        if self.tag.endswith("_SEQ") and pc.any(pc.match_substring(self.distinct, " ")).as_py():
            is_vector = self.tag == "FLOAT_SEQ" and not self.says(names.TIMES)
            return None if is_vector else Guess("tags", separator=" ")
        cells = self.cells.take(rows)
        for mark in " ,":
            sizes = pc.unique(pc.count_substring(cells, mark)).to_numpy()
            patterns = rf"^([\w:-]*\d\w*({mark} ?|$))+$", rf"^\d{{1,3}}({mark}\d{{3}}){{0,3}}$"
            if len(sizes) > 2:
                codes, amounts = (pc.all(pc.match_substring_regex(cells, p)) for p in patterns)
                if codes.as_py() and not amounts.as_py():
                    return Guess("tags", separator=mark)
        return None

    def _as_number_or_date(self, rows: np.ndarray) -> Guess | None:
        cells = self.cells.take(rows)
        if pc.mean(pc.match_substring_regex(cells, r"(?i)\d|^(true|false)$")).as_py() < 0.2:
            return None
        readers = [("numeric", numbers), ("date", dates)]
        if self.table.source.date_format and self.packed_format:
            readers.pop(0)
        elif pc.any(pc.match_substring_regex(self.distinct, r"^0\d+$")).as_py():
            return None  # Leading zeros make a code.
        for kind, parse in readers:
            with suppress(HeddleError):  # A sample tells quickly what a long column is not.
                if parse(self._fresh(rows), self.name, True)[1] > 0.05 * len(rows):
                    continue
            try:
                parsed, invalid = parse(self._fresh(self.firsts), self.name, True)
                if kind == "numeric" and np.isfinite(parsed).any() and self._counts_time(parsed):
                    kind, (parsed, invalid) = (
                        "date",
                        dates(self._fresh(self.firsts), self.name, True),
                    )
            except HeddleError as error:  # Ambiguous, and the message names the key to set.
                return Guess(kind, str(error).partition("': ")[2])
            if np.isfinite(parsed).any():
                written = as_mask(values.without_missing_marks(self.distinct).is_valid())
                invalid = invalid and self.counts[written & np.isnan(parsed)].sum()
                doubt = f"cells that are not {kind} count as empty ({invalid:,})" if invalid else ""
                return Guess(kind, doubt, invalid=bool(invalid), parsed=parsed)
        return None

    @cached_property
    def packed_format(self) -> str | None:
        """The `date_format` of digits such as 970601 or 01061997, if all of them are dates.

        By chance, one number of six digits in 27 is. Of several formats, the right one keeps the
        dates closest together.
        """
        named, cells = self.says(names.DATED), self.distinct
        if len(cells) < 3 or not re.fullmatch(r"\d{3,8}", cells[0].as_py()):
            return None
        width = pc.max(pc.utf8_length(cells)).as_py()
        if width < 5 or (not named and (width == 5 or self.says(names.IDS | names.CODES))):
            return None
        if pc.all(pc.match_substring_regex(cells, f"^(19|20){_YEAR}{_MONTH}$")).as_py():
            return None  # Months, such as 201106.
        spans = {}
        for pattern, digits in _PACKED.items():
            padded = pc.utf8_lpad(cells, width + width % 2, "0")
            if pc.all(pc.match_substring_regex(padded, f"^{digits}$")).as_py():
                times = time_units.by_formats(padded, [pattern])
                months = len(np.unique(times.astype("datetime64[s]").astype("datetime64[M]")))
                # Five digits within a month or two could be a spreadsheet's day numbers.
                many = months > 2 and (len(cells) >= 10 or width == 6)
                if np.isfinite(times).all() and (many or (named and width > 5)):
                    spans[pattern] = np.ptp(times)
        return min(spans, key=spans.__getitem__, default=None)

    def _counts_time(self, parsed: np.ndarray) -> bool:
        """Whether numbers are dates, such as 20240325 or Unix time."""
        low, typical, high = np.nanquantile(parsed, [0, 0.5, 1])
        if self.says(names.DATED):
            spreadsheet = self.table.source.time_unit == "spreadsheet_days"
            return bool(typical > 1.9e7 or (spreadsheet and self._fits_day_numbers(parsed)))
        if typical < 1.9e7 or self.name in ("0", "1") or self.says(names.IDS | names.CODES):
            return False
        unit = time_units.infer_unit(parsed[sample(len(parsed))])
        if unit is None or (len(parsed) < 10 and not self.is_nameless):
            return False
        # Without a name to say so, every number must be a date of our own times.
        seconds = time_units.seconds(parsed[np.isfinite(parsed)], unit)
        recent = 6e8 < seconds.min() <= seconds.max() < 2.2e9
        return bool(recent and (self.is_nameless or (high - low) / len(parsed) > 1.5))

    @property
    def has_day_numbers(self) -> bool:
        """A spreadsheet's dates, such as 45292, which only their name tells from amounts."""
        return self.guess.type == "numeric" and self._fits_day_numbers(self.guess.parsed)

    def _fits_day_numbers(self, parsed: np.ndarray | None) -> bool:
        named = self.says(names.STARTS | {"date"}) or self.words[-1] in names.TIMES - {"month"}
        if parsed is None or not named:
            return False
        low, high = np.nanquantile(parsed, [0.1, 0.9])
        return bool(low > 25_000 and high < 60_000)  # The years 1968 to 2064.

    def _as_text(self, rows: np.ndarray) -> Guess:
        cells = self.cells.take(rows)
        if values.holds_json_arrays(cells):
            try:
                vectors(self._fresh(rows), self.name, None, None)
            except HeddleError:
                return Guess("tags")
            return Guess("tags" if self.says(names.IDS) else "vector")
        if pc.all(pc.match_substring_regex(cells, r"^(-?\d+\.\d[-+\deE]*(, ?| |$)){2,}$")).as_py():
            return Guess("vector")
        for separator, pattern in (("|", r"\|"), (";", r"^[^ ]+;[^ ]+$")):
            if pc.mean(pc.match_substring_regex(cells, pattern)).as_py() > 0.05:
                return Guess("tags", separator=separator)
        words = pc.mean(pc.count_substring(cells, " ")).as_py() + 1
        varied = len(self.distinct) > 0.5 * self.filled
        if words >= 2 and (varied or (words >= 3 and len(self.distinct) > 200)):
            return Guess("text")
        if varied and (len(self.distinct) > 50 or (self.uniqueness == 1 and len(self.table) > 9)):
            return Guess(None, "differs in most rows, so it would only help to memorise them")
        return Guess("category")


def among(numbers: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered[ordered.searchsorted(numbers).clip(max=len(ordered) - 1)] == numbers


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Over the rows that have both. It is 0 where those are too few, or do not vary."""
    both = np.isfinite(a) & np.isfinite(b)
    a, b = a[both], b[both]
    return float(np.corrcoef(a, b)[0, 1]) if len(a) > 6 and np.ptp(a) and np.ptp(b) else 0.0
