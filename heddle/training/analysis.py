"""What the report says of a trained model, as plain records."""

from typing import Any

import numpy as np

from heddle.data.dataset import Dataset
from heddle.engine.paths import open_inference
from heddle.engine.pipeline import Pipeline
from heddle.tasks.base import LOWER_IS_BETTER
from heddle.tasks.labelled import LabelledTask
from heddle.tasks.outcomes import Measure, Outcomes
from heddle.training import breakdowns, importance
from heddle.training.budget import Budget
from heddle.training.label_analysis import LabelAnalysis
from heddle.training.resampling import bootstrap, interval
from heddle.training.trainer import Trainer

Record = dict[str, Any]


def analyse(trainer: Trainer, budget: Budget, chosen: Trainer | None = None) -> Record:
    """Results are on the test split where there is one. Relations and columns are weighed on
    validation, as far as `budget` allows. Every rank calls this, and gets the same record.

    For a refit, `chosen` is the fit that has not seen the validation rows, and so is weighed.
    """
    task, pipeline, chosen = trainer.task, trainer.pipeline, chosen or trainer
    record: Record = {"schema": _schema(pipeline.dataset)}
    if not task.splits:
        return record
    split = task.splits[-1]
    metric = trainer.item_metric
    labels = (
        LabelAnalysis(task, pipeline, split, metric) if isinstance(task, LabelledTask) else None
    )
    full = labels.outcomes() if labels else task.outcomes(open_inference(pipeline), split)
    bare = None
    if importance.relations_in_reach(pipeline):
        edgeless = importance.without(pipeline, pipeline.dataset.graph.relations)
        bare = (
            labels.measure(edgeless)
            if labels
            else task.outcomes(open_inference(edgeless), split).measure
        )
    record |= {
        "split": split,
        "unit": full.unit,
        "count": len(full.degree),
        "metric": metric,
        "lower_is_better": metric in LOWER_IS_BETTER,
        "splits": breakdowns.split_dates(pipeline.dataset, task.examples),
        "no_edges": bare(np.arange(len(full.degree))) if bare else None,
        "breakdown_name": full.breakdown_name,
        "breakdown": sorted(full.breakdown(), key=lambda row: -row[1]),
        **_distributions(full),
    }
    record |= trainer.ranks.lead(lambda: _comparison(full, bare, labels, metric))
    record["refitted"] = "trees" if task.blend and task.blend.refitted else chosen.settings.refit
    if "valid" not in chosen.task.splits:
        return record
    if chosen is not trainer and isinstance(chosen.task, LabelledTask):
        labels = LabelAnalysis(chosen.task, chosen.pipeline, "valid", metric)
    return record | _importance(chosen, labels, metric, budget)


def _comparison(
    full: Outcomes, bare: Measure | None, labels: LabelAnalysis | None, metric: str
) -> Record:
    """The model beside its baselines. This runs no model, so one rank can do it alone."""
    members, notes = labels.baselines() if labels else ({}, [])
    measures = {name: labels.measure_of(member) for name, member in members.items() if labels}
    measures |= full.more_baselines
    items, model = np.arange(len(full.degree)), full.overall()
    simplest = full.baseline(items)
    measures[full.baseline_name] = full.baseline if full.paired else lambda rows: simplest
    groups = labels.groups() if labels else items
    draws = bootstrap(measures | {"": full.measure}, groups, full.cost)
    baselines = [
        {
            "name": name,
            "is_simplest": name == full.baseline_name,
            "metrics": measure(items),
            "interval": interval(draws[""][metric] - draws[name][metric]),
        }
        for name, measure in measures.items()
    ]
    sign = -1 if metric in LOWER_IS_BETTER else 1
    baselines.sort(key=lambda baseline: _threat(baseline, metric, sign), reverse=True)
    first = str(baselines[0]["name"])
    compared = {"model": full.measure}
    if full.paired:
        compared["strongest baseline"] = measures[first]
    by_degree = compared | ({"edges removed": bare} if bare else {})
    return {
        "model": model,
        "intervals": {key: interval(values) for key, values in draws[""].items()},
        "resamples": len(draws[""][metric]),
        "paired": full.paired,
        "grouped": bool(groups.max() + 1 < len(groups)),
        "baselines": baselines,
        "baseline_notes": notes,
        "by_degree": breakdowns.by_group(breakdowns.octaves(full.degree), by_degree, metric),
        **(labels.sections(compared, members.get(first)) if labels else {}),
    }


def _threat(baseline: Record, metric: str, sign: int) -> tuple[bool, bool, float]:
    """Baselines that clearly beat the model rank highest, and then those that it does not clearly
    beat. So the model wins against the first only if it wins against all."""
    low, high = sorted(sign * end for end in baseline["interval"] or (0, 0))
    return high < 0, low <= 0, sign * baseline["metrics"][metric]


def _importance(
    trainer: Trainer, labels: LabelAnalysis | None, metric: str, budget: Budget
) -> Record:
    if (started := budget.spent()) >= budget.seconds:
        return {"out_of_time": True}
    pipeline, sign = trainer.pipeline, -1 if metric in LOWER_IS_BETTER else 1
    task, weighed_rows = trainer.task.for_weighing()

    def value(of: Pipeline) -> float:
        if labels:
            return labels.valid_value(of)
        return task.outcomes(open_inference(of), "valid").overall()[metric]

    def change(altered: Pipeline) -> float:
        """The first rank's, so that no rounding makes ranks choose different passes."""
        return trainer.ranks.gather(value(altered) - whole)[0]

    whole, record = value(pipeline), dict[str, Any](hops=len(pipeline.model.layers))
    if weighed_rows:
        record["weighed_rows"] = weighed_rows
    limit = pipeline.settings.report.max_ablations
    # Columns get twice the passes of relations, and altering the graph takes time too.
    now = budget.spent()
    each, left = (now - started) * (4 if labels else 2), budget.seconds - now
    if each * limit >= left and not (limit := int(max(left, 0) / each)):
        return {"out_of_time": True}
    if importance.relations_in_reach(pipeline):
        record["ablations"] = importance.weigh_relations(pipeline, change, sign, limit)
    if labels:
        record["columns"], record["unweighed"] = importance.weigh_columns(
            pipeline, change, sign, 2 * limit
        )
        if len(labels.weighing_rows) < len(task.examples.rows["valid"]):
            record["weighed_rows"] = len(labels.weighing_rows)
    return record


def _distributions(outcomes: Outcomes) -> Record:
    if outcomes.confusion:
        classes, counts = outcomes.confusion
        return {"confusion": {"classes": classes, "counts": counts.tolist()}}
    if outcomes.ranks is not None:
        bins = breakdowns.octaves(outcomes.ranks.astype(np.int64))
        return {"rank_histogram": [(name, len(rows)) for name, rows in bins]}
    return {}


def _schema(dataset: Dataset) -> Record:
    graph = dataset.graph
    sizes = zip(graph.relations, graph.edge_counts, strict=True)
    return {
        "types": dict(zip(graph.node_types, graph.node_counts, strict=True)),
        "relations": [(r.src, r.name, r.dst, count) for r, count in sizes if not r.reverse],
    }
