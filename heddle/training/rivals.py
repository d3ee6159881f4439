"""What the model must beat: a constant, the best single column, and gradient boosting.

All learn from training rows, and make every choice on validation rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from heddle.tasks.base import LOWER_IS_BETTER
from heddle.tasks.metrics import best_threshold
from heddle.training.flat_table import FlatTable
from heddle.training.resampling import label_measure

MAX_TARGETS = 32  # Boosting grows a tree for each class or tag in every round.
MAX_COLUMNS = 192
MAX_TREES = 900
MAX_ROUNDS = 300
LEAVES = (15, 3)  # Small trees often do better on noisy labels. With one target, both are tried.
MAX_WIDE = 8
COMMON_TOKENS = 16
FOLDS = 4
BINS = 32
SCREENING_ROWS = 5000
FINALISTS = 8
THREADED_CELLS = 200_000  # On a smaller table, threads cost more than they save.


@dataclass(frozen=True)
class Guess:
    """Scores as `label_measure` takes them."""

    scores: np.ndarray
    threshold: float = 0.5


@dataclass(frozen=True)
class Problem:
    """A flat table has the training rows, then those to choose on, then those to test on."""

    kind: str
    metric: str
    classes: int
    train: np.ndarray  # Labels.
    valid: np.ndarray
    nodes: np.ndarray  # Of the training rows.
    validates: bool  # Otherwise `valid` repeats training rows.

    @property
    def is_small(self) -> bool:
        return self.classes <= MAX_TARGETS

    def targets(self, labels: np.ndarray) -> Any:
        """`[rows, targets]` of numbers, which is sparse where there are many."""
        from scipy import sparse

        if self.kind == "multiclass":
            parts = np.ones(len(labels)), labels, np.arange(len(labels) + 1)
            matrix = sparse.csr_array(parts, shape=(len(labels), self.classes))
            return matrix.toarray() if self.is_small else matrix
        labels = labels.reshape(len(labels), -1)
        return labels.astype(float) if self.is_small else sparse.csr_array(labels).astype(float)

    @cached_property
    def training_targets(self) -> Any:
        return self.targets(self.train)

    @cached_property
    def prior(self) -> np.ndarray:
        return np.asarray(self.training_targets.mean(0)).ravel()

    def scores(self, expected: np.ndarray) -> np.ndarray:
        return expected.argmax(1) if self.kind == "multiclass" else expected

    def judge(self, scores: np.ndarray) -> tuple[float, Guess]:
        """How good scores of the rows after training are on validation, and their test part.

        The threshold is chosen as the model's is.
        """
        own, threshold = scores[: len(self.valid)], 0.5
        if self.kind in ("binary", "multilabel") and self.valid.any():
            threshold = best_threshold(self.valid.reshape(own.shape), own)
        value = label_measure(self.kind, self.valid, own, threshold)(np.arange(len(own)))
        merit = value[self.metric] * (-1 if self.metric in LOWER_IS_BETTER else 1)
        return -math.inf if math.isnan(merit) else merit, Guess(scores[len(own) :], threshold)


def constant(kind: str, metric: str, training: torch.Tensor, count: int) -> tuple[str, Guess]:
    if kind == "multiclass":
        return "Majority", Guess(np.full(count, int(training.bincount().argmax())))
    name, value = "Majority", training.view(len(training), -1).numpy().mean(0)
    if kind == "regression":
        name = "Training median" if metric == "mae" else "Training mean"
        value = np.median(training.numpy())[None] if metric == "mae" else value
    return name, Guess(np.broadcast_to(value, (count, len(value))))


def train_rivals(problem: Problem, table: FlatTable) -> tuple[dict[str, Guess], list[str]]:
    """Each rival's guesses for the test rows, by name, and what the reader must know of them."""
    import sklearn.ensemble  # noqa: F401  The limit reaches only libraries that are loaded.
    from threadpoolctl import threadpool_limits

    cells = len(problem.train) * (len(table.own) + len(table.history) + BINS * len(table.wide))
    with threadpool_limits(torch.get_num_threads() if cells > THREADED_CELLS else 1):
        return _train_rivals(problem, table)


def _train_rivals(problem: Problem, table: FlatTable) -> tuple[dict[str, Guess], list[str]]:
    rivals, notes, start = {}, list(table.notes), len(problem.train)
    own, history = (
        {name: values for name, values in part.items() if _varies(values[:start])}
        for part in (table.own, table.history)
    )
    columns, wide = history | own, list(table.wide)[: MAX_WIDE * problem.is_small]
    if unread := list(table.wide)[len(wide) :]:
        notes.append(f"To save time, no rival reads {', '.join(unread)}.")
    fitted = {name: _linear_scores(problem, table.wide[name]) for name in wide}
    gains = _screen(problem, columns)
    ranked = sorted(columns, key=lambda name: -gains[name])
    singles = [(name, problem.scores(scores[start:])) for name, scores in fitted.items()]
    for name in ranked[: FINALISTS if problem.is_small else 1]:
        singles += [(name, scores) for scores in _from_one_column(problem, columns[name])]
    if singles:
        judged = ((name, *problem.judge(scores)) for name, scores in singles)
        name, _, guess = max(judged, key=lambda entry: entry[1])
        rivals[f"The best single column, \u201c{name}\u201d"] = guess
    if not problem.is_small:
        what = "tags" if problem.kind == "multilabel" else "classes"
        why = f"it grows trees for each of the {problem.classes:,} {what}"
        return rivals, [*notes, f"Gradient boosting is left out: {why}, and takes {MAX_TARGETS}."]

    extra = [
        column for name in wide for column in (*fitted[name].T, *_common_tokens(table.wide[name]))
    ]
    sizes = LEAVES if problem.validates and len(problem.prior) == 1 else LEAVES[:1]
    past = "history" if table.timed else "edge counts"
    mine = [name for name in ranked if name in own][:MAX_COLUMNS]
    both = mine[: MAX_COLUMNS // 2]
    both += [name for name in ranked if name not in both][: MAX_COLUMNS - len(both)]
    for name, chosen, exists, lack in (
        ("Gradient boosting on own columns", mine, own or extra, "no column that varies"),
        (f"Gradient boosting with {past}", both, history, "no edge count that varies"),
    ):
        if exists:
            matrix = np.column_stack([*(columns[key] for key in chosen), *extra])
            tries = (problem.judge(problem.scores(_boost(problem, matrix, n))) for n in sizes)
            rivals[name] = max(tries, key=lambda entry: entry[0])[1]
        else:
            notes.append(f"{name} is left out: the training rows have {lack}.")
    if len(columns) > MAX_COLUMNS:
        notes.append(
            f"Gradient boosting reads the {MAX_COLUMNS} most telling of {len(columns):,} columns."
        )
    return rivals, notes


def _varies(values: np.ndarray) -> bool:
    missing = np.isnan(values)
    return not missing.all() if missing.any() else bool(values.min() < values.max())


def _common_tokens(matrix: Any) -> np.ndarray:
    """Trees can combine these, which a linear score cannot."""
    if isinstance(matrix, np.ndarray):
        return np.empty((0, len(matrix)))
    common = np.argsort(-np.bincount(matrix.indices), kind="stable")[:COMMON_TOKENS]
    return matrix[:, common].toarray().T != 0


def _linear_scores(problem: Problem, matrix: Any) -> np.ndarray:
    """A wide column as a ridge regression's score for each target, since trees are slow and weak
    on thousands of words. A training row is scored by a fit that has no row of its node."""
    from sklearn.linear_model import Ridge

    start, targets = len(problem.train), problem.training_targets
    scores = np.tile(problem.prior, (matrix.shape[0], 1))
    folds = np.unique(problem.nodes, return_inverse=True)[1] % FOLDS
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


def _screen(problem: Problem, columns: dict[str, np.ndarray]) -> dict[str, float]:
    """How much squared error each column's training means take away on validation."""
    start, labels = len(problem.train), [problem.train, problem.valid]
    if problem.metric == "mae":  # Ranks, so that a few large amounts do not decide.
        labels = [np.searchsorted(np.sort(problem.train), part) for part in labels]
    train, valid = (problem.targets(part[:SCREENING_ROWS]) for part in labels)
    if problem.is_small:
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


def _from_one_column(problem: Problem, values: np.ndarray) -> Iterator[np.ndarray]:
    """Ways to score the rows after training: by the labels of each bin, and by the value itself."""
    start, labels, values = len(problem.train), problem.train, values.astype(np.float64)
    bins = _bins(values, values[:start])
    sums, counts = _by_bin(bins[:start], problem.training_targets)
    means = ((sums if problem.is_small else sums.toarray()) + problem.prior / 100) / (counts + 0.01)
    if problem.metric == "mae":
        for number in np.flatnonzero(counts):
            means[number] = np.median(labels[bins[:start] == number])
    yield problem.scores(means)[bins[start:]]
    known, later = ~np.isnan(values[:start]), values[start:, None]
    x, y = values[:start][known], labels[known]
    if problem.kind not in ("binary", "regression") or x.min() == x.max():
        return
    slope = ((x - x.mean()) * y).mean() / x.var()
    if problem.kind == "regression":
        yield np.where(np.isnan(later), means[0], later)
    yield np.where(np.isnan(later), means[0], y.mean() + slope * (later - x.mean()))


def _boost(problem: Problem, matrix: np.ndarray, leaves: int) -> np.ndarray:
    """The expected targets of the rows after training."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    train, later = np.split(matrix, [len(problem.train)])
    expected, valid = np.tile(problem.prior, (len(later), 1)), later[: len(problem.valid)]
    rounds = min(
        MAX_ROUNDS if problem.validates else MAX_ROUNDS // 3, MAX_TREES // expected.shape[1]
    )
    settings = {
        "max_iter": rounds,
        "learning_rate": max(0.1 if problem.metric == "mae" else 0.07, 8 / rounds),
        "max_leaf_nodes": leaves,
        "min_samples_leaf": int(np.clip(len(train) // 200, 3, 50)),
        "max_features": 0.3 if matrix.shape[1] > 20 else 1.0,
        "l2_regularization": 1.0,
        "n_iter_no_change": max(3, rounds // 20),
        "tol": 1e-4,
        "random_state": 0,
    }

    def fit(model: Any, labels: np.ndarray, held: np.ndarray, usable: np.ndarray) -> Any:
        stops = problem.validates and bool(usable.any())
        checks = {"X_val": valid[usable], "y_val": held[usable]} if stops else {}
        return model.set_params(early_stopping=stops, **settings).fit(train, labels, **checks)

    if problem.kind == "regression":
        loss = "absolute_error" if problem.metric == "mae" else "squared_error"
        scale = float(np.abs(problem.train - problem.prior).mean()) or 1.0  # `tol` has no unit.
        # The absolute error's gradient is a sign, which stalls where many labels are equal.
        jitter = np.random.default_rng(0).normal(0, 1e-6 * (loss == "absolute_error"), len(train))
        amounts = problem.train / scale + jitter, problem.valid / scale
        model = fit(HistGradientBoostingRegressor(loss), *amounts, np.ones(len(valid), bool))
        return model.predict(later)[:, None] * scale
    by_target = (part.reshape(len(part), -1).T for part in (problem.train, problem.valid))
    for target, (labels, held) in enumerate(zip(*by_target, strict=True)):
        if labels.min() < labels.max():
            model = fit(HistGradientBoostingClassifier(), labels, held, np.isin(held, labels))
            if problem.kind == "multiclass":
                expected[:, model.classes_] = model.predict_proba(later)
            else:
                expected[:, target] = model.predict_proba(later)[:, 1]
    return expected
