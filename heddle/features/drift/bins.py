"""A feature column's values in a few bins, whose counts can be stored and compared.

Each kind of bins keeps its bounds in a `profile` of plain JSON, and fills an empty one in.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from heddle.data.mapped import row_blocks
from heddle.features.encoders import MAX_ONE_HOT, FeatureColumn, commonest
from heddle.ingest.init import names
from heddle.runtime import pieces

UNSEEN = 0  # The bin of values unlike any in training.
EMPTY = 1  # The bin of `Emptiness` for empty cells.
COMMON_VALUES = 20  # So many of a category's values have a bin each. The others share one.
_QUANTILES = [0, 0.01, *np.linspace(0.05, 0.95, 19), 0.99, 1]
_CALENDAR = (names.TIMES | names.STEPS | {"quarter", "season", "weekday"}) - {"time", "on"}
_RATES = {"per", "last", "next", "this", "past"}  # As in `orders_last_month`.


class Bins(ABC):
    """`rows` and `bins` have an entry for each value. A row of tags or words holds several."""

    rows: np.ndarray
    bins: np.ndarray
    size: int
    profile: dict[str, Any]

    def counts(self, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        return pieces.count_each(self.bins[chosen], self.size)

    def moved(self, change: np.ndarray) -> np.ndarray:
        """The known bins that together gain or lose the most, given each bin's change of share."""
        known = np.arange(self.size) != UNSEEN
        return max(known & (change > 0), known & (change < 0), key=lambda b: abs(change[b].sum()))

    def shares(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each bin: among the chosen values, and in training."""
        now, before = self.counts(chosen), np.array(self.profile["counts"])
        return now / now.sum(), before / before.sum()

    @abstractmethod
    def describe(self, chosen: np.ndarray) -> str:
        """How the chosen values differ from those of training."""

    def unseen(self, chosen: np.ndarray) -> str:
        """What the chosen values in the bin `UNSEEN` are."""
        return f"far outside the range of training: {self.describe(chosen)}"


class Emptiness(Bins):
    size = 3

    def __init__(self, column: FeatureColumn, profile: dict[str, Any]) -> None:
        self.profile, self.rows = profile, np.arange(len(column.table), dtype=np.int32)
        self.bins = np.full(len(self.rows), EMPTY, np.int8)
        self.bins[column.filled] = 2

    def describe(self, chosen: np.ndarray) -> str:
        now, before = self.shares(chosen)
        return f"{now[EMPTY]:.0%} of the cells are empty, against {before[EMPTY]:.0%} in training"


class Amounts(Bins):
    """Each quantile of training has a bin, and so has each gap between two."""

    subject = "the value"

    def __init__(self, rows: np.ndarray, amounts: np.ndarray, profile: dict[str, Any]) -> None:
        self.rows, self.amounts, self.profile = rows, amounts, profile
        if "bounds" not in profile:
            profile["bounds"] = np.unique(np.quantile(amounts, _QUANTILES, method="lower")).tolist()
            profile["summary"] = _summary(amounts)
        low, high = profile["bounds"][0], profile["bounds"][-1]
        bounds = np.array([*profile["bounds"], np.inf])

        def bins_of(part: np.ndarray) -> np.ndarray:
            gap = bounds.searchsorted(part).astype(np.int8)
            bins = 1 + 2 * gap + (bounds[gap] == part)
            bins[(part < low - (high - low)) | (part > high + (high - low))] = UNSEEN
            return bins

        self.size, self.bins = 2 * len(bounds), pieces.rowwise(bins_of, amounts)

    def moved(self, change: np.ndarray) -> np.ndarray:
        """A range of values, so that a change of spread counts as a shift does."""
        total, bins = np.cumsum(change), np.arange(self.size)
        start, stop = sorted((total.argmin(), total.argmax()))
        return (bins > start) & (bins <= stop)

    def describe(self, chosen: np.ndarray) -> str:
        now, before = _summary(self.amounts[chosen]), self.profile["summary"]
        return f"{self.subject} has {now}, against {before} in training"


class Distances(Amounts):
    """Vectors, by how far each lies from the mean of training."""

    subject = "the vectors' distance from the mean of training"

    def __init__(self, rows: np.ndarray, matrix: np.ndarray, profile: dict[str, Any]) -> None:
        if "mean" not in profile:
            total = sum(block.sum(0, np.float64) for block in row_blocks(matrix))
            profile["mean"] = np.divide(total, len(rows)).tolist()  # Empty rows are zero.
        found = [np.linalg.norm(block - profile["mean"], axis=1) for block in row_blocks(matrix)]
        # Three digits, so that a text encoded in another batch stays in its bin.
        digits, exponent = np.frexp(np.concatenate(found)[rows])
        super().__init__(rows, np.ldexp(digits.round(3), exponent), profile)


class Tokens(Bins):
    """Categories, tags or words."""

    def __init__(self, column: FeatureColumn, profile: dict[str, Any]) -> None:
        assert column.tokens is not None
        self.column, self.rows, self.profile = column, column.filled, profile
        (self.items, self.tokens), self.vocabulary = column.tokens, column.state["vocabulary"]
        if "common" not in profile:
            counts = np.bincount(self.tokens[self.tokens >= 0])
            profile["common"] = np.argsort(-counts, kind="stable")[:COMMON_VALUES].tolist()
        self.size = len(profile["common"]) + 2
        bin_of = np.full(len(self.vocabulary) + 1, self.size - 1, np.int8)
        bin_of[profile["common"]], bin_of[-1] = range(1, self.size - 1), UNSEEN
        self.bins = bin_of[self.tokens]

    def describe(self, chosen: np.ndarray) -> str:
        now, before = self.shares(chosen)
        most = 1 + int(np.abs(now - before)[1:].argmax())
        named = [f"{self.vocabulary[token][:60]!r} makes" for token in self.profile["common"]]
        name = [*named, "the rarer values make"][most - 1]
        return f"{name} up {now[most]:.0%} of the values, against {before[most]:.0%} in training"

    def unseen(self, chosen: np.ndarray) -> str:
        common = commonest(self.items.filter(chosen & (self.bins == UNSEEN)), 3)
        examples = ", ".join(repr(value[:60]) for value in common)
        return f"unseen in training, such as {examples}, and the model ignores them"

    def usually_unseen(self, time: np.ndarray | None) -> float:
        """The share of unseen values to expect of more such data. It is that of the values which
        occur once, or that of the latest fifth of training's rows which no earlier row holds."""
        fitted, known = self.column.fit_rows[self.rows], self.tokens >= 0
        counts = np.bincount(self.tokens[known & fitted], minlength=len(self.vocabulary) + 1)
        share = float(np.mean(counts[self.tokens] <= 1))
        if time is None and _is_id(self.column) and len(self.vocabulary) > MAX_ONE_HOT:
            time = np.arange(len(self.column.table), dtype=np.float64)
        if time is None or not (timed := fitted & np.isfinite(time[self.rows])).any():
            return share
        time, tokens = time[self.rows[timed]], self.tokens[timed]
        late = time > np.quantile(time, 0.8)
        return max(
            share, float(np.mean(~np.isin(tokens[late], tokens[~late]))) if late.any() else 0
        )


def value_bins(column: FeatureColumn, profile: dict[str, Any]) -> Bins:
    if column.tokens is not None:
        return Tokens(column, profile)
    if column.vectors is not None:
        return Distances(column.filled, column.vectors, profile)
    return Amounts(column.filled, column.filled_amounts, profile)


def moves_on(column: FeatureColumn) -> bool:
    """Whether later rows are bound to hold other values, as of a date or a serial number."""
    kind, words = column.spec.type, names.words(column.name)
    is_calendar = words[-1] in _CALENDAR or words[0] == "year" or words == ["time"]
    if kind == "date" or (
        kind in ("numeric", "category") and is_calendar and not _RATES & {*words}
    ):
        return True
    if kind != "numeric":
        return False
    amounts = column.filled_amounts
    if _is_id(column) or (words[-1] == "time" and amounts.min() > 1e8):  # Seconds since 1970.
        return True
    is_dense = len(amounts) - 1 <= np.ptp(amounts) < 2 * len(amounts) and not (amounts % 1).any()
    return bool(is_dense and len(np.unique(amounts)) == len(amounts))


def _is_id(column: FeatureColumn) -> bool:
    return names.words(column.name)[-1] in names.IDS | names.CODES


def _summary(amounts: np.ndarray) -> str:
    low, median, high = np.quantile(amounts, [0.05, 0.5, 0.95], method="lower")
    return f"a median of {median:,.6g} (nine in ten from {low:,.6g} to {high:,.6g})"
