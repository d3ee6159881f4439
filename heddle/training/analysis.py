"""What the report says of a trained model, as plain records."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.inference.layerwise import Inference
from heddle.inference.pipeline import Pipeline
from heddle.tasks.base import LOWER_IS_BETTER
from heddle.tasks.outcomes import Metrics, Outcomes
from heddle.training.trainer import Trainer

Record = dict[str, Any]


def analyse(trainer: Trainer) -> Record:
    """Results are on the test split where there is one. Relations are weighed on validation."""
    task, pipeline = trainer.task, trainer.pipeline
    record: Record = {"schema": _schema(pipeline.dataset)}
    if not task.splits:
        return record
    split = task.splits[-1]
    metric = task.metric_names[0] if trainer.metric == "loss" else trainer.metric
    full = task.outcomes(Inference(pipeline), split)
    relations = [r for r in pipeline.dataset.graph.relations if not r.reverse]
    uses_edges = pipeline.model.needs.uses_edges
    bare = task.outcomes(_without(pipeline, relations), split) if uses_edges else None
    record |= {
        "split": split,
        "unit": full.unit,
        "count": len(full.degree),
        "metric": metric,
        "lower_is_better": metric in LOWER_IS_BETTER,
        "model": full.overall(),
        "baseline_name": full.baseline_name,
        "baseline": full.baseline(),
        "no_edges": bare and bare.overall(),
        "breakdown_name": full.breakdown_name,
        "breakdown": sorted(full.breakdown(), key=lambda row: -row[1]),
        "by_degree": _by_degree(full, bare, metric),
        **_bootstrap(full, bare, metric),
    }
    if uses_edges and "valid" in task.splits:
        record["ablations"] = _ablations(trainer, relations, metric)
    return record | _distributions(full)


def _distributions(outcomes: Outcomes) -> Record:
    if outcomes.confusion:
        classes, counts = outcomes.confusion
        return {"confusion": {"classes": classes, "counts": counts.tolist()}}
    if outcomes.ranks is not None:
        bins = _octaves(outcomes.ranks.astype(np.int64))
        return {"rank_histogram": [(name, len(rows)) for name, rows in bins]}
    return {}


def _without(pipeline: Pipeline, relations: list[Relation]) -> Inference:
    """The same model, on the graph without these relations and their reverses."""
    dataset, gone = pipeline.dataset, {*relations, *(r.flipped() for r in relations)}
    graph = dataset.graph.only(torch.tensor([r not in gone for r in dataset.graph.relations]))
    return Inference(pipeline.on(replace(dataset, graph=graph)))


def _bootstrap(full: Outcomes, bare: Outcomes | None, metric: str) -> Record:
    """95% intervals. The gain from the edges is resampled in pairs, on the same items."""
    count, random = len(full.degree), np.random.default_rng(0)
    resamples = int(np.clip(2e7 / (full.cost * (count + 20_000)), 40, 200))
    draws: list[Metrics] = []
    for _ in range(resamples):
        rows = random.integers(count, size=count)
        draws.append(full.measure(rows))
        draws[-1]["gain"] = draws[-1][metric] - bare.measure(rows)[metric] if bare else np.nan
    intervals = {}
    for name in draws[0]:
        if defined := [draw[name] for draw in draws if not np.isnan(draw[name])]:
            intervals[name] = np.quantile(defined, [0.025, 0.975]).tolist()
    return {"intervals": intervals, "resamples": resamples}


def _octaves(values: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """The positions of the values in 0, 1, 2-3, 4-7, ..."""
    bits = np.frexp(values)[1]
    return [
        (f"{2 ** (b - 1):,}\u2013{2**b - 1:,}" if b > 1 else str(b), np.flatnonzero(bits == b))
        for b in np.unique(bits).tolist()
    ]


def _by_degree(
    full: Outcomes, bare: Outcomes | None, metric: str
) -> list[tuple[str, int, Metrics]]:
    models = {metric: full} | ({"without edges": bare} if bare else {})
    return [
        (name, len(rows), {label: model.measure(rows)[metric] for label, model in models.items()})
        for name, rows in _octaves(full.degree)
    ]


def _ablations(
    trainer: Trainer, relations: list[Relation], metric: str
) -> list[tuple[str, int, float]]:
    """The change in the validation metric without each of the largest relations, and the rest."""
    pipeline, limit = trainer.pipeline, trainer.pipeline.settings.report.max_ablations
    sizes = dict(
        zip(pipeline.dataset.graph.relations, pipeline.dataset.graph.edge_counts, strict=True)
    )
    ordered = sorted(relations, key=lambda relation: -sizes[relation])
    alone = ordered if len(ordered) <= limit else ordered[: limit - 1]
    groups = [(str(relation), [relation]) for relation in alone]
    if rest := ordered[len(alone) :]:
        groups.append((f"the {len(rest):,} other relations together", rest))

    def value(embed: Inference) -> float:
        return trainer.task.outcomes(embed, "valid").overall()[metric]

    whole = value(Inference(pipeline))
    changes = [
        (name, sum(sizes[r] for r in group), value(_without(pipeline, group)) - whole)
        for name, group in groups
    ]
    return sorted(changes, key=lambda row: row[2], reverse=metric in LOWER_IS_BETTER)


def _schema(dataset: Dataset) -> Record:
    graph = dataset.graph
    own = [(r, n) for r, n in zip(graph.relations, graph.edge_counts, strict=True) if not r.reverse]
    return {
        "types": dict(zip(graph.node_types, graph.node_counts, strict=True)),
        "relations": [(r.src, r.name, r.dst, count) for r, count in own],
    }
