"""Which columns of history a run reads: all that the schema offers are ranked on training rows.

A few boosted trees rank them, because trees give no credit to a column that repeats another.
A column from beyond a node's own edges must also beat chance, since it costs more to compute.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import Dataset
from heddle.engine.checkpoint import Description
from heddle.features.events import Windows
from heddle.features.history import HistoryLayout
from heddle.features.joins import Joins
from heddle.features.provider import ColumnRecord, Provider
from heddle.models.base import LayerSettings
from heddle.models.readout import FIRST_AGE
from heddle.models.trees import fit_trees
from heddle.runtime.boosting import Rows
from heddle.tasks.base import Task
from heddle.tasks.labelled import LabelledTask

log = logging.getLogger(__name__)

MAX_OFFERED = 3000  # Columns that are ranked for one node type. The nearest come first.
MAX_PROVIDERS = 16  # For one node type, since each costs time at every prediction.
RANKED_ROWS = 12_000
FEW_COLUMNS, COLUMNS_PER_ROOT = 32, 0.5  # Of the number of training rows.
MAX_TARGETS = 4  # Of many classes or tags, the commonest.
ROUNDS = 120
SHUFFLED = 40
DISCOUNT = 0.8  # Of a column's gain for each step. Far columns are many, so some fit by chance.
CLOCK_LIKE = (
    0.9  # A column that follows the examples' time this closely says nothing of later ones.
)


def fit_history(
    model: LayerSettings, dataset: Dataset, task: Task, unit: float, old: Description | None = None
) -> HistoryLayout:
    """A task without labels has nothing to rank by, and reads only its nodes' own edges.
    A warm start keeps the columns of the `old` model, and adds those of new relations."""
    if model.history_width is None:
        joins = Joins(dataset, unit, windows=Windows())
        return HistoryLayout.fit(joins, task.seed_types, model.history)
    examples, until = dataset.examples, np.inf
    if examples and examples.time is not None and len(examples.rows["train"]):
        until = float(examples.time[examples.rows["train"]].max())
    ranks = model.history and isinstance(task, LabelledTask)
    joins = Joins(dataset, unit, until, follows=ranks)
    offered = HistoryLayout.fit(joins, task.seed_types, model.history)
    sample = _Sample.of(dataset, task) if ranks else None
    by_type = []
    for name, providers in zip(dataset.graph.node_types, offered.providers, strict=True):
        kept, candidates = _inherited(old, dataset, name) if providers else [], list(providers)
        known = {column for provider in kept for column in provider.columns}
        if old and kept:
            ranked = set(old.schema.relations if old.settings.model.history_width else ())
            unseen = (p for p in providers if not p.relations or set(p.relations) - ranked)
            fresh = (_only(p, [column not in known for column in p.columns]) for p in unseen)
            candidates = list(filter(None, fresh))
        if sample and candidates:
            width = min(model.history_width, sample.most_columns)
            room = max(width - len(known), width // 4)
            candidates = _best(dataset, name, candidates, sample, room, task.head.reads_rates)
        by_type.append((*kept, *candidates))
    return HistoryLayout(unit, tuple(by_type))


def _inherited(old: Description | None, dataset: Dataset, node_type: str) -> list[Provider]:
    """The old run's providers for a type, since its weights are for their columns."""
    present = set(dataset.graph.relations)
    return [
        provider
        for providers in (old.history.providers if old and old.history else ())
        for provider in providers
        if provider.relations and set(provider.relations) <= present
        if provider.columns[0].path[-1].dst == node_type
    ]


def _only(provider: Provider, flags: Sequence[bool] | np.ndarray) -> Provider | None:
    positions = np.flatnonzero(flags).tolist()
    if len(positions) == len(flags):
        return provider
    return provider.only(positions) if positions else None


@dataclass(frozen=True)
class _Sample:
    """Some training examples, as training sees them."""

    seeds: np.ndarray  # [ends, rows], global ids
    time: np.ndarray  # [rows]
    targets: np.ndarray  # [rows, targets], standardised
    most_columns: int  # Few rows cannot tell many columns apart from noise.

    @staticmethod
    def of(dataset: Dataset, task: Task) -> "_Sample":
        """Rare classes get a larger share of it."""
        random = np.random.default_rng(0)
        items = random.permutation(task.num_items)[: 32 * RANKED_ROWS]
        request = task.request(torch.from_numpy(items), -1)
        labels = request.targets[0].numpy()
        if labels.dtype.kind == "f":
            targets, rows = _ranks(labels)[:, None], np.arange(len(labels))
        else:
            if labels.ndim == 1:
                common = np.argsort(-np.bincount(labels), kind="stable")
                labels = labels[:, None] == common[len(common) == 2 : MAX_TARGETS]
            targets = labels[:, np.argsort(-labels.sum(0), kind="stable")[:MAX_TARGETS]]
            _, group, sizes = np.unique(
                np.packbits(targets, axis=1), return_inverse=True, return_counts=True
            )
            rows = np.argsort(random.random(len(targets)) * sizes[group.ravel()], kind="stable")
        rows, seeds = rows[:RANKED_ROWS], request.seeds.numpy().reshape(-1, len(targets))
        targets = targets[rows][:, targets[rows].std(0) > 0]
        if request.time is None:
            time = np.full(len(rows), dataset.last_time or 0.0)
        else:
            time = request.time.numpy()[rows]
        targets = (targets - targets.mean(0)) / targets.std(0)
        most = max(FEW_COLUMNS, int(COLUMNS_PER_ROOT * len(task.examples.rows["train"]) ** 0.5))
        return _Sample(seeds[:, rows].astype(np.int64), time, targets, most)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share their mean rank."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - sizes / 2)[group]


def _best(
    dataset: Dataset,
    node_type: str,
    providers: list[Provider],
    sample: _Sample,
    width: int,
    rates: bool,
) -> list[Provider]:
    """The providers again, with at most `width` columns in all, besides the nodes' own dates.
    For a model that reads `rates`, they also keep the age that their counts are divided by."""
    free = [provider for provider in providers if not provider.relations]
    nearest = sorted((p for p in providers if p.relations), key=lambda p: _steps(p.columns[0]))
    sizes = np.array([len(provider.columns) for provider in nearest], np.int64)
    nearest = nearest[: np.searchsorted(sizes.cumsum() - sizes, MAX_OFFERED)]
    owner = np.repeat(np.arange(len(nearest)), sizes[: len(nearest)])
    graph = dataset.graph
    ends = [
        seeds - graph.start_of(node_type)
        for seeds in sample.seeds
        if graph.node_types[graph.type_of(int(seeds[0]))] == node_type
    ]
    if not (nearest and ends):
        return providers
    nodes, time = np.concatenate(ends), np.tile(sample.time, len(ends))
    values = np.empty((len(owner), len(nodes)), np.float32)
    for at, provider in enumerate(nearest):
        values[owner == at] = provider.read_once(dataset, nodes, time).T
    values[np.isinf(values)] = np.nan
    chosen = _informative(values, time)
    steps = np.array([_steps(provider.columns[0]) for provider in nearest])[owner[chosen]]
    is_own = np.array([p.is_local for p in nearest])[owner[chosen]] & (steps == 1)
    if len(chosen) > width or not is_own.all():
        gains, by_chance = _gains(values[chosen], sample.targets, DISCOUNT**steps)
        order = np.argsort(-gains, kind="stable")
        order = order[(is_own | (gains > by_chance))[order]]
        by_provider = np.bincount(owner[chosen[order]], gains[order] + 1e-9)
        best = np.argsort(-by_provider, kind="stable")[:MAX_PROVIDERS]
        chosen = chosen[order][np.isin(owner[chosen[order]], best)][:width]
    log.info("History of %s: %d of %s columns", node_type, len(chosen), f"{len(owner):,}")
    flags = np.isin(np.arange(len(owner)), chosen)
    if rates:
        is_age = [column.statistic == FIRST_AGE for p in nearest for column in p.columns]
        flags |= np.isin(owner, owner[chosen]) & is_age
    found = (_only(provider, flags[owner == at]) for at, provider in enumerate(nearest))
    return [*filter(None, found), *free]


def _steps(column: ColumnRecord) -> int:
    """How far from the node it reaches. The latest of many edges is a longer step than a key."""
    return len(column.path) + sum(column.parents) + bool(column.of)


def _informative(values: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The columns that vary, repeat no earlier one, and are not a clock in disguise.

    A hub's count of all time grows with the date, so later examples would all lie beyond training.
    """
    found: dict[bytes, int] = {}
    time = np.where(np.isfinite(time), time, time.max(initial=0))
    for at, column in enumerate(values):
        is_known = column == column
        if is_known.any() and (column != column[0]).any():
            known, then = column[is_known].astype(np.float64), time[is_known]
            known, then = known - known.mean(), then - then.mean()
            spread = np.sqrt(np.square(known).sum() * np.square(then).sum())
            if not abs((known * then).sum()) > CLOCK_LIKE * spread:
                found.setdefault(np.where(is_known, column, np.inf).tobytes(), at)
    return np.array(list(found.values()), np.int64)


def _gains(values: np.ndarray, targets: np.ndarray, priors: np.ndarray) -> tuple[np.ndarray, float]:
    """That of each row of `values`, which holds a column for each end of the examples in turn.
    And the gain that chance gives, as some shuffled columns show."""
    random, count = np.random.default_rng(0), len(values)
    values = np.vstack([values, random.permuted(random.choice(values, SHUFFLED), axis=1)])
    priors = np.pad(priors, (0, SHUFFLED), constant_values=DISCOUNT**2)
    matrix, gains = values.reshape(-1, len(targets)).T, np.zeros(len(values))
    settings: dict[str, Any] = {
        # Each tree sees few of the columns, so that the credit spreads beyond the very best.
        "feature_fraction": min(0.3, 150 / matrix.shape[1]),
        "feature_contri": priors.repeat(matrix.shape[1] // len(values)).tolist(),
        "max_bin": 15,
        "bin_construct_sample_cnt": 1000,
        "enable_bundle": False,
    }
    for target in targets.T:
        trees = fit_trees("l2", Rows(matrix, target), None, ROUNDS // targets.shape[1], **settings)
        gains += trees.gains.reshape(len(values), -1).sum(1)
    return gains[:count], float(np.quantile(gains[count:], 0.95))
