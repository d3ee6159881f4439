"""A label column as `Labels`: classes, tags or amounts."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heddle.data.dataset import Labels
from heddle.ingest.cells import values
from heddle.ingest.cells.numbers import numbers, parse_numbers
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.spec.spec import PredictSpec
from heddle.ingest.tables.data_warnings import doubtful_classes
from heddle.ingest.tables.entries import Entries
from heddle.runtime.errors import suggest
from heddle.runtime.host import memory_limit

_POSITIVE_NAMES = ("1", "1.0", "true", "t", "yes", "y", "positive")
_NEGATIVE_NAMES = ("0", "false", "f", "no", "n", "negative")
MAX_CLASSES = 100_000
_MATRIX_COPIES = 3  # Of a matrix of tags, while its rows are split.


def read_labels(entries: Entries, table: Table, spec: PredictSpec) -> tuple[Labels, np.ndarray]:
    """The labels, and which rows have one. A trained model's type and classes are kept."""
    assert spec.column is not None
    column, stored = spec.column, entries.readings.get("label", {})
    if fold(stored.get("column", "")) != fold(column):
        stored = {}
    if stored and not entries.trained:  # A run that starts from another may ask another question.
        positive = spec.positive and [spec.positive.lower()]
        is_other = positive and positive != [name.lower() for name in stored["classes"][1:]]
        stored = {} if is_other or spec.type not in (None, stored["type"]) else stored
    implied = entries.options.implied_label_type
    kind = stored.get("type") or spec.type or _infer_type(table, column, spec, implied)
    known = stored.get("classes", [])
    if kind == "numeric":
        cells, _ = numbers(table, column)
        labelled = np.isfinite(cells)
        labels = Labels("regression", (), torch.from_numpy(np.nan_to_num(cells)))
    elif kind == "tags":
        labels, labelled = _multilabel(table, column, spec.separator, known)
    else:
        split = spec.split_column(table.source) if known or _chooses_classes(entries) else None
        labels, labelled = _classes(table, column, spec.positive, known, split, entries.trained)
    if not labelled.any():
        raise table.column_error(column, "no row has a label.")
    # A refresh that has none of the stored classes is refused later, with both spellings.
    if not spec.literal_classes and (entries.trained or not _all_new(labels, labelled, len(known))):
        _check_spellings(entries, table, column, labels.classes, known)
    if spec.positive is not None and labels.kind != "binary":
        raise table.column_error(column, "`positive` goes with a label of two classes.")
    if stored and entries.trained:
        return labels, labelled
    entries.readings["label"] = {"column": column, "type": kind, "classes": list(labels.classes)}
    notes = entries.notes
    if spec.type is None:
        notes.append(f"The label '{column}' is taken as {kind}; predict.type changes that.")
    if labels.kind == "binary" and spec.positive is None:
        notes.append(f"The positive class is '{labels.classes[1]}'; predict.positive changes that.")
    return labels, labelled


def _chooses_classes(entries: Entries) -> bool:
    """False for a trained model, and for a resumed run of a release that stored no classes."""
    return not entries.trained and (entries.options.readings is None or "label" in entries.readings)


def _all_new(labels: Labels, labelled: np.ndarray, known: int) -> bool:
    """Whether there are `known` classes, and no row has one of them."""
    if not known:
        return False
    cells = labels.values.numpy()[labelled]
    return not (cells[:, :known] if labels.has_tags else cells < known).any()


def doubtful_labels(classes: Sequence[str]) -> Iterator[tuple[list[str], str]]:
    """As `doubtful_classes`, and those that spell one flag or whole number in two ways."""
    yield from doubtful_classes(classes)
    meanings = [re.sub(r"^(-?\d+)\.0*$", r"\1", name.casefold()) for name in classes]
    if set(meanings) <= {*_POSITIVE_NAMES, *_NEGATIVE_NAMES}:
        meanings = [str(meaning in _POSITIVE_NAMES) for meaning in meanings]
    first: dict[str, str] = {}
    for name, meaning in zip(classes, meanings, strict=True):
        if (other := first.setdefault(meaning, name)).casefold() != name.casefold():
            problem = f"the classes '{other}' and '{name}' seem to mean the same."
            yield [other, name], f"{problem} If they are one class, spell them alike."


def _check_spellings(
    entries: Entries, table: Table, column: str, classes: tuple[str, ...], known: list[str]
) -> None:
    """Refuse to learn a doubtful class. One that a stored run has already only gets a warning."""
    doubts, learned = list(doubtful_labels(classes)), set(known)
    for names, problem in doubts:
        if _chooses_classes(entries) and not learned.issuperset(names):
            fix = "If every class is meant as written, set `literal_classes: true` under predict."
            raise table.column_error(column, f"{problem} {fix}")
    entries.warnings += [f"{table.source.file}, '{column}': {problem}" for _, problem in doubts[:3]]


def _infer_type(table: Table, column: str, spec: PredictSpec, implied: str | None) -> str:
    if spec.separator or values.is_list(table.columns[column].type):
        return "tags"
    if implied == "numeric":
        return implied
    cells = values.text(table, column)
    if values.holds_json_arrays(cells):
        return "tags"
    if pc.any(pc.match_substring(cells, "|")).as_py():
        problem = "some cells hold '|', so a row could have several labels"
    elif implied or spec.positive or len(values.distinct(cells)) <= 2:
        return "category"
    else:
        cells = values.without_missing_marks(cells)
        parsed = parse_numbers(table, column, cells)[as_mask(cells.is_valid())]
        seen = np.unique(parsed[np.isfinite(parsed)])
        if np.isnan(parsed).mean() > 0.5 if len(parsed) else True:
            return "category"
        if (seen % 1).any():
            return "numeric"
        if np.isfinite(parsed).all() and len(seen) <= 50 and (seen == np.arange(len(seen))).all():
            return "category"
        problem = "whole numbers could be classes or amounts"
    raise table.column_error(
        column, f"{problem}. Say which with `type: category`, `tags` or `numeric` under predict."
    )


def _class_names(table: Table, column: str, cells: values.Cells, known: list[str]) -> list[str]:
    """A trained model's classes keep their numbers, and new ones come after them."""
    names = list(dict.fromkeys(known + values.distinct(cells).to_pylist()))
    if len(names) > MAX_CLASSES:
        raise table.column_error(
            column, f"{len(names):,} classes are more than the limit of {MAX_CLASSES:,}."
        )
    return names


def _classes(
    table: Table,
    column: str,
    positive: str | None,
    known: list[str],
    split: str | None,
    trained: bool,
) -> tuple[Labels, np.ndarray]:
    """A value is no class if all of its rows have an empty cell in the column `split`."""
    cells = values.text(table, column)
    if known:  # A newer export may spell true as `True` or `1`, and 2 as `2.0`.
        cells = values.spelt_as(cells, known)
    used = cells.filter(values.text(table, split).is_valid()) if split else cells
    # If no label is in a split, the check of the splits names the cause.
    names = _class_names(table, column, used if used.null_count < len(used) else cells, known)
    if len(names) == 1:
        raise table.column_error(
            column, f"every label is '{names[0]}'. An empty cell is unlabelled, not negative."
        )
    if len(names) == 2 and not known:
        positive = _positive(table, column, positive, names, cells)
        names.sort(key=lambda name: name == positive)
    classes = values.codes(cells, pa.array(names, values.TEXT)).astype(np.int64)
    if trained and len(known) == 2 < len(names):
        row = int((classes > 1).argmax())
        problem = f"{values.shown(cells[row])} is neither of the model's two classes"
        raise table.error(row, column, f"{problem}, '{known[0]}' and '{known[1]}'. Correct it.")
    kind = "binary" if len(names) == 2 else "multiclass"
    return Labels(kind, tuple(names), torch.from_numpy(classes.clip(min=0))), classes >= 0


def _positive(
    table: Table, column: str, positive: str | None, names: list[str], cells: values.Cells
) -> str:
    if positive in names:
        return str(positive)
    wanted = _POSITIVE_NAMES if positive is None else (positive.lower(),)
    matches = [name for name in names if name.lower() in wanted]
    if len(matches) == 1:
        return matches[0]
    if positive is not None:
        hint = suggest(positive, names)
        raise table.column_error(column, f"predict.positive is not a class. {hint}")
    return min(names, key=lambda name: (pc.sum(pc.equal(cells, name)).as_py(), name))


def _multilabel(
    table: Table, column: str, separator: str | None, known: list[str]
) -> tuple[Labels, np.ndarray]:
    rows, items = values.lists(table, column, separator)
    names = _class_names(table, column, items, known)
    if not names:
        raise table.column_error(column, "no row has a label.")
    if _MATRIX_COPIES * len(table) * len(names) > memory_limit():
        raise table.column_error(
            column,
            f"{len(names):,} tags on {len(table):,} rows do not fit in memory, since each row "
            "holds a flag for each tag. Keep only the commoner tags.",
        )
    matrix = np.zeros((len(table), len(names)), bool)
    matrix[rows, values.codes(items, pa.array(names, values.TEXT))] = True
    # An empty list says that no label applies. An empty cell says nothing.
    cells = table.columns[column]
    cells = cells if values.is_list(cells.type) else values.text(table, column)
    return Labels("multilabel", tuple(names), torch.from_numpy(matrix)), as_mask(cells.is_valid())
