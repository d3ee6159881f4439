"""What the model must beat: a constant, the best single column, and gradient boosting.

All learn from training rows, and make every choice on validation rows. A model that has trees of
its own is not set beside more of them.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.engine.paths import open_inference
from heddle.engine.pipeline import Pipeline
from heddle.tasks.base import LOWER_IS_BETTER
from heddle.tasks.blend import Blend
from heddle.tasks.labelled import MAX_TARGETS, LabelledTask
from heddle.tasks.outcomes import Measure
from heddle.training.flat_table import FlatTable

MAX_COLUMNS = 192
LEAVES = (15, 3)  # Small trees often do better on noisy labels. With one target, both are tried.
MAX_WIDE = 8
COMMON_TOKENS = 16
FOLDS = 4
BINS = 32
SCREENING_ROWS = 5000
FINALISTS = 8


class Member(ABC):
    """Whatever scores a task's examples, and so can be measured."""

    task: LabelledTask
    threshold: float | None = None  # On its own scores. None is the one that the task's head keeps.

    @abstractmethod
    def scores(self, rows: Tensor) -> np.ndarray:
        """For these rows of the task's examples, as `LabelHead.condense` leaves them."""

    def measure(self, rows: Tensor, scores: np.ndarray | None = None) -> Measure:
        """Its metrics on any part of `rows`. Give their `scores` where they are at hand."""
        scores = self.scores(rows) if scores is None else scores
        return self.task.labels.measure(self.task.values[rows].numpy(), scores, self.threshold)


class Model(Member):
    """The trained model, on the run's own pipeline or an altered one. Every rank must call it."""

    def __init__(self, task: LabelledTask, pipeline: Pipeline) -> None:
        self.task, self.pipeline = copy.copy(task), pipeline
        # An edge's own columns are read by the task. Its times stay those of the whole graph.
        self.task.examples = pipeline.dataset.examples  # type: ignore[assignment]

    def whole_scores(self, rows: Tensor) -> Iterator[Tensor]:
        """The scores of every output, for one span of `rows` after another."""
        return (part for _, part in self.task.score_spans(open_inference(self.pipeline), rows))

    def scores(self, rows: Tensor) -> np.ndarray:
        condense = self.task.labels.condense
        return np.concatenate([condense(part.numpy()) for part in self.whole_scores(rows)])


class Constant(Member):
    """The best guess that ignores every input."""

    threshold = 0.5

    def __init__(self, task: LabelledTask, metric: str) -> None:
        self.task, training = task, task.values[task.examples.rows["train"]].numpy()
        self.name, self.row = task.labels.constant(training, metric, 1)

    def scores(self, rows: Tensor) -> np.ndarray:
        return np.broadcast_to(self.row, (len(rows), *self.row.shape[1:]))


class BaselineData:
    """The examples that the baselines learn from, choose on and are tested on.

    Their flat table has a row for each of `rows`. Where the task has no validation split, `valid`
    repeats training rows.
    """

    def __init__(
        self, task: LabelledTask, metric: str, train: Tensor, valid: Tensor, test: Tensor
    ) -> None:
        self.task, self.head, self.metric = task, task.labels, metric
        self.rows, self.valid_rows = torch.cat([train, valid, test]), valid
        self.train, self.valid = task.values[train].numpy(), task.values[valid].numpy()  # Labels.
        self.nodes = task.examples.nodes[0, train].numpy()
        self.validates = "valid" in task.splits
        self.is_small = len(self.head.classes) <= MAX_TARGETS
        self.training_targets = self.targets(self.train)
        self.prior = np.asarray(self.training_targets.mean(0)).ravel()

    def targets(self, labels: np.ndarray) -> Any:
        """`[rows, targets]` of numbers, which is sparse where there are many."""
        matrix = self.head.targets(labels)
        return matrix.toarray() if self.is_small and not self.head.one_score else matrix

    def positions(self, rows: Tensor) -> np.ndarray:
        """Where some validation or test examples are in the flat table."""
        later, order = self.rows[len(self.train) :].sort()
        return (len(self.train) + order[torch.searchsorted(later, rows)]).numpy()


class TableMember(Member):
    """A fitted function of the flat table, with a threshold that is chosen as the GNN's is.

    Args:
        inputs: What the function reads, with a row for each row of the table.
        predict: From some rows of `inputs` to their expected targets, or their log-odds.
    """

    def __init__(
        self, data: BaselineData, inputs: np.ndarray, predict: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.task, self.data, self.inputs, self.predict = data.task, data, inputs, predict
        scores = self.scores(data.valid_rows)
        best = data.head.best_threshold(data.valid, scores)
        self.threshold = 0.5 if best is None else best
        value = self.measure(data.valid_rows, scores)(np.arange(len(scores)))[data.metric]
        sign = -1 if data.metric in LOWER_IS_BETTER else 1
        self.merit = -math.inf if math.isnan(value) else sign * value  # On validation.

    def scores(self, rows: Tensor) -> np.ndarray:
        return self.task.labels.condense(self.predict(self.inputs[self.data.positions(rows)]))


def fit_baselines(data: BaselineData, table: FlatTable) -> tuple[dict[str, Member], list[str]]:
    """The baselines that read the table, by name, and what the reader must know of them."""
    baselines: dict[str, Member] = {}
    notes, start = list(table.notes), len(data.train)
    plain, history = (
        {name: values for name, values in part.items() if _varies(values[:start])}
        for part in (table.plain, table.history)
    )
    columns, wide = history | plain, list(table.wide)[: MAX_WIDE * data.is_small]
    if unread := list(table.wide)[len(wide) :]:
        notes.append(f"To save time, no baseline reads {', '.join(unread)}.")
    fitted = {name: _linear_scores(data, table.wide[name]) for name in wide}
    gains = _screen(data, columns)
    ranked = sorted(columns, key=lambda name: -gains[name])
    singles = [(name, TableMember(data, scores, np.asarray)) for name, scores in fitted.items()]
    for name in ranked[: FINALISTS if data.is_small else 1]:
        singles += [(name, member) for member in _from_one_column(data, columns[name])]
    if singles:
        name, best = max(singles, key=lambda entry: entry[1].merit)
        baselines[f"The best single column, \u201c{name}\u201d"] = best
    if data.task.blend:
        return baselines, notes
    if not find_spec("lightgbm"):
        return baselines, [*notes, "Gradient boosting is left out: LightGBM is not installed."]
    if not data.is_small:
        why = f"it grows trees for each of the {len(data.head.classes):,} {data.head.noun}"
        notes.append(f"Gradient boosting is left out: {why}, and takes {MAX_TARGETS}.")
        return baselines, notes

    extra = [
        column for name in wide for column in (*fitted[name].T, *_common_tokens(table.wide[name]))
    ]
    sizes = LEAVES if data.validates and len(data.prior) == 1 else LEAVES[:1]
    past = "history" if table.timed else "edge counts"
    mine = [name for name in ranked if name in plain][:MAX_COLUMNS]
    both = mine[: MAX_COLUMNS // 2]
    both += [name for name in ranked if name not in both][: MAX_COLUMNS - len(both)]
    for name, chosen, exists, lack in (
        ("Gradient boosting on own columns", mine, plain or extra, "no column that varies"),
        (f"Gradient boosting with {past}", both, history, "no edge count that varies"),
    ):
        if exists:
            matrix = np.column_stack([*(columns[key] for key in chosen), *extra])
            tries = (_boosted(data, matrix, leaves) for leaves in sizes)
            baselines[name] = max(tries, key=lambda member: member.merit)
        else:
            notes.append(f"{name} is left out: the training rows have {lack}.")
    if len(columns) > MAX_COLUMNS:
        notes.append(
            f"Gradient boosting reads the {MAX_COLUMNS} most telling of {len(columns):,} columns."
        )
    return baselines, notes


def _varies(values: np.ndarray) -> bool:
    missing = np.isnan(values)
    return not missing.all() if missing.any() else bool(values.min() < values.max())


def _common_tokens(matrix: Any) -> np.ndarray:
    """Trees can combine these, which a linear score cannot."""
    if isinstance(matrix, np.ndarray):
        return np.empty((0, len(matrix)))
    common = np.argsort(-np.bincount(matrix.indices), kind="stable")[:COMMON_TOKENS]
    return matrix[:, common].toarray().T != 0


def _linear_scores(data: BaselineData, matrix: Any) -> np.ndarray:
    """A wide column as a ridge regression's score for each target, since trees are slow and weak
    on thousands of words. A training row is scored by a fit that has no row of its node."""
    from sklearn.linear_model import Ridge

    start, targets = len(data.train), data.training_targets
    scores = np.tile(data.prior, (matrix.shape[0], 1))
    folds = np.unique(data.nodes, return_inverse=True)[1] % FOLDS
    size = float((matrix[:start] ** 2).sum()) / start  # The penalty follows the rows' scale.
    if folds.max() == 0 or size == 0:
        return scores

    def fit(rows: np.ndarray, asked: np.ndarray) -> None:
        ridge = Ridge(2 * size, max_iter=20, tol=1e-2).fit(matrix[rows], targets[rows])
        scores[asked] = ridge.predict(matrix[asked]).reshape(len(asked), -1)

    for fold in np.unique(folds):
        fit(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold))
    fit(np.arange(start), np.arange(start, len(scores)))
    return scores


def _bins(values: np.ndarray, training: np.ndarray) -> np.ndarray:
    """One for each of a few distinct values, or else quantiles. Bin 0 holds the missing."""
    known = np.sort(training[~np.isnan(training)])
    cuts = np.unique(known)
    if len(cuts) > BINS:
        count = min(BINS, len(known) // 10)
        cuts = np.unique(known[np.arange(1, count + 1) * len(known) // count - 1])
    return np.where(np.isnan(values), 0, 1 + np.searchsorted(cuts[:-1], values))


def _by_bin(bins: np.ndarray, targets: Any) -> tuple[Any, np.ndarray]:
    """The sums of the targets, and the number of rows."""
    from scipy import sparse

    parts = np.ones(len(bins)), bins, np.arange(len(bins) + 1)
    sums = sparse.csc_array(parts, shape=(BINS + 1, len(bins))) @ targets
    return sums, np.bincount(bins, minlength=BINS + 1)[:, None]


def _screen(data: BaselineData, columns: dict[str, np.ndarray]) -> dict[str, float]:
    """How much squared error each column's training means take away on validation."""
    start, labels = len(data.train), [data.train, data.valid]
    if data.metric == "mae":  # Ranks, so that a few large amounts do not decide.
        labels = [np.searchsorted(np.sort(data.train), part) for part in labels]
    train, valid = (data.targets(part[:SCREENING_ROWS]) for part in labels)
    if data.is_small:
        train, valid = train - train.mean(0), valid - valid.mean(0)
    gains = {}
    for name, values in columns.items():
        seen, unseen = values[: train.shape[0]], values[start : start + valid.shape[0]]
        bins = _bins(np.concatenate([seen, unseen]), seen)
        (sums, counts), (found, sizes) = (
            _by_bin(bins[: len(seen)], train),
            _by_bin(bins[len(seen) :], valid),
        )
        means = sums * (1 / (counts + 2))
        gains[name] = float(2 * (means * found).sum() - (means * means * sizes).sum())
    return gains


def _from_one_column(data: BaselineData, values: np.ndarray) -> Iterator[TableMember]:
    """Ways to score by one column: by the labels of each of its bins, and by the value itself."""
    start, labels, values = len(data.train), data.train, values.astype(np.float64)
    bins = _bins(values, values[:start])
    sums, counts = _by_bin(bins[:start], data.training_targets)
    means = ((sums if data.is_small else sums.toarray()) + data.prior / 100) / (counts + 0.01)
    if data.metric == "mae":
        for number in np.flatnonzero(counts):
            means[number] = np.median(labels[bins[:start] == number])
    by_bin = data.head.condense(means)  # First, since there may be thousands of classes.
    yield TableMember(data, bins, lambda numbers: by_bin[numbers])
    known = ~np.isnan(values[:start])
    x, y = values[:start][known], labels[known]
    if not data.head.one_score or x.min() == x.max():
        return
    slope, column = ((x - x.mean()) * y).mean() / x.var(), values[:, None]

    def or_missing(scores: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(scores), means[0], scores)

    if not data.head.classes:  # The column may hold the amount itself.
        yield TableMember(data, column, or_missing)
    yield TableMember(data, y.mean() + slope * (column - x.mean()), or_missing)


def _boosted(data: BaselineData, matrix: np.ndarray, leaves: int) -> TableMember:
    head, start = data.head, len(data.train)
    valid = (matrix[start : start + len(data.valid)], data.valid) if data.validates else None
    tuning: Any = {"num_leaves": leaves, "learning_rate": 0.1, "most_rounds": 300, "patience": 15}
    trees = Blend(
        head.fit_trees(matrix[:start], data.train, None, valid, data.metric, **tuning), {}
    )
    return TableMember(data, matrix, lambda rows: head.tree_scores(trees.raw_scores(rows)).numpy())
