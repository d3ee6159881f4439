"""Guessing what a column holds, for `heddle-init`."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.tables import values
from heddle.data.tables.dates import dates
from heddle.data.tables.numbers import numbers
from heddle.data.tables.table import Table
from heddle.data.tables.vectors import vectors
from heddle.errors import HeddleError

SAMPLE_ROWS = 5000


@dataclass(frozen=True)
class Guess:
    type: str | None  # None for a column that would make a poor feature.
    doubt: str = ""


class Profile:
    """One column of one table."""

    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name = table, name
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
        self.words = re.findall(r"[^\W_]+", spaced.lower()) or [name]

    @cached_property
    def cells(self) -> values.Cells:
        try:
            return values.text(self.table, self.name)
        except HeddleError:  # Lists and binary data are no keys.
            return pa.nulls(len(self.table), values.TEXT)

    @cached_property
    def distinct(self) -> pa.Array:
        return pc.unique(self.cells).drop_null()

    @property
    def uniqueness(self) -> float:
        return len(self.distinct) / max(1, len(self.table))

    @property
    def named_like_an_id(self) -> bool:
        return self.words[-1] in ("id", "key", "uuid", "code", "no", "sku", "link", "url")

    @property
    def subject(self) -> str:
        """What the column refers to: `actor` for actor_id, actorId and actor_2_name."""
        plain = [w for w in self.words if not w.isdigit()]
        if len(plain) > 1 and (self.named_like_an_id or plain[-1] == "name"):
            plain = plain[:-1]
        return "_".join(plain or self.words)

    def share_found_in(self, other: "Profile") -> float:
        return float((values.codes(self.distinct, other.distinct) >= 0).sum()) / max(
            1, len(self.distinct)
        )

    @cached_property
    def guess(self) -> Guess:
        kind = self.table.columns[self.name].type
        if values.is_list(kind):
            return Guess("vector" if pa.types.is_floating(kind.value_type) else "tags")
        if len(self.distinct) < 2:
            return Guess(None, "has no two different plain values")
        if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
            return Guess("date")
        rows = np.flatnonzero(self.cells.is_valid().to_numpy(zero_copy_only=False))
        sample = self.table.take(rows[:: max(1, len(rows) // SAMPLE_ROWS)])
        return self._as_number_or_date(sample) or self._as_text(sample)

    def _as_number_or_date(self, sample: Table) -> Guess | None:
        cells = values.text(sample, self.name)
        if pc.any(pc.match_substring_regex(cells, r"^0\d+$")).as_py():
            return None  # Leading zeros make a code.
        timely = not {"date", "time", "timestamp", "at"}.isdisjoint(self.words)
        for kind, parse in (("numeric", numbers), ("date", dates)):
            try:
                parsed, invalid = parse(sample, self.name, invalid_is_missing=True)
            except HeddleError as error:  # Ambiguous, and the message names the key to set.
                return Guess(kind, str(error).partition("': ")[2])
            if np.isfinite(parsed).any() and invalid <= 0.05 * len(sample):
                if invalid:
                    return Guess(kind, f"some cells are not of type {kind}; see `invalid: missing`")
                if kind == "numeric" and timely and np.nanmin(parsed) > 1e7:
                    return Guess("date")
                few = kind == "numeric" and len(self.distinct) <= 10 and not (parsed % 1 > 0).any()
                return Guess(kind, "could also be a category" if few else "")
        return None

    def _as_text(self, sample: Table) -> Guess:
        cells = values.text(sample, self.name)
        if values.holds_json_arrays(cells):
            try:
                vectors(sample, self.name)
            except HeddleError:
                return Guess("tags")
            return Guess("vector")
        if pc.mean(pc.match_substring(cells, "|")).as_py() > 0.05:
            return Guess("tags")
        words = pc.mean(pc.count_substring(cells, " ")).as_py() + 1
        varied = len(self.distinct) > 0.5 * (len(self.table) - self.cells.null_count)
        if varied and words >= 2:
            return Guess("text")
        if varied and len(self.distinct) > 50:
            return Guess(None, "differs in most rows, so it would only help to memorise them")
        return Guess("category")
