"""Putting the old run's weights into a new model, and saying what was kept."""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from heddle.dataset.schema import GraphSchema
from heddle.engine.assembly import job_of
from heddle.engine.checkpoint import Description
from heddle.engine.pipeline import Pipeline
from heddle.engine.stored_tables import StoredTable, pieces_of
from heddle.models.embedding import named_tables, whole_shapes
from heddle.tasks.base import Head, Task
from heddle.tasks.labels import LabelHead
from heddle.tasks.registry import build_task
from heddle.training.warm_start.axes import Arguments, Axes
from heddle.training.warm_start.names import Match
from heddle.training.warm_start.old_run import OldRun

log = logging.getLogger(__name__)


def take_weights(old_run: OldRun, pipeline: Pipeline, task: Task) -> None:
    """What the old run lacks keeps the value that it has."""
    old, state = old_run.description, task.state()
    settings, shape = pipeline.settings, pipeline.shape
    schema = GraphSchema.of(pipeline.dataset, [])
    new = Description(settings, schema, state, shape.edges, shape.history)

    def make_head(arguments: Arguments) -> Head:
        if arguments == state.head:
            return task.head
        return build_task(task.dataset, job_of(settings), replace(state, head=arguments)).head

    axes = Axes(old, new, shape, make_head)
    module = nn.ModuleDict({"model": pipeline.model, "head": task.head})
    fresh = _of_new_labels(module, is_same_label=_label(old) in (None, _label(new)), axes=axes)
    fresh |= {f"head.{name}" for name in task.head.fitted_afresh}
    copied, unfit, shapes, tables = {}, [], whole_shapes(module), named_tables(module)
    for name, tensor in module.state_dict().items():
        if name not in fresh and all(shapes[name]) and (found := axes.locate(name)):
            if (values := old_run.weights.get(found[0])) is None:
                continue
            if name.endswith("tokens.weight"):  # New columns' come last.
                found[1][0] = Match.of(range(values.shape[0]), range(shapes[name][0]))
            if list(values.shape) != [axis.old_count for axis in found[1]]:
                unfit += [name] * all(values.shape)
            elif name in tables:
                copied[name] = _copy_rows(values, tensor, tables[name].part, *found[1])
            else:
                copied[name] = _copy(values, tensor, found[1])
    sizes = {name: math.prod(shapes[name]) for name, _ in module.named_parameters()}
    kept = sum(copied.get(name, 0) for name in sizes)
    log.info("From %s: %s of %s parameters", old_run.name, f"{kept:,}", f"{sum(sizes.values()):,}")
    for line in _counts(old, new, axes):
        log.info("  %s", line)
    if unfit:
        log.warning("Warning: these weights have another shape, and start fresh: %s", unfit)


def _label(model: Description) -> str | None:
    return model.schema.readings.get("label", {}).get("column")


def _of_new_labels(module: nn.Module, is_same_label: bool, axes: Axes) -> set[str]:
    """Class weights are a setting of this run. The scale of another label would be wrong."""
    keys = ["class_weights"]
    if not (is_same_label and axes.outputs.match.kept):
        keys += ["offset", "scale", "threshold"]
    heads = [name for name, part in module.named_modules() if isinstance(part, LabelHead)]
    return {f"{head}.{key}" for head in heads for key in keys}


def _copy(old: Tensor, new: Tensor, axes: list[Match]) -> int:
    """Returns how many values were copied."""
    if all(axis.is_same for axis in axes):
        return new.copy_(old).numel()
    if not new.is_floating_point():  # Such a buffer numbers the relations or types themselves.
        return 0
    places = [(axis.positions >= 0).nonzero()[:, 0] for axis in axes]
    sources = [axis.positions[at] for axis, at in zip(axes, places, strict=True)]
    values = old[torch.meshgrid(*sources, indexing="ij")].to(new)
    new[torch.meshgrid(*(at.to(new.device) for at in places), indexing="ij")] = values
    return values.numel()


def _copy_rows(
    old: StoredTable | Tensor, table: Tensor, part: slice, rows: Match, columns: Match
) -> int:
    """Into this rank's `part` of a table, piece by piece. Counts the values of all ranks."""
    sources, places = rows.positions[part].sort()
    for start, piece in pieces_of(old):
        span = slice(*torch.searchsorted(sources, torch.tensor([start, start + len(piece)])))
        there = places[span].to(table.device)
        values = table.index_select(0, there)
        _copy(piece, values, [Match(sources[span] - start, len(piece)), columns])
        table.index_copy_(0, there, values)
    return rows.kept * columns.kept


def _counts(old: Description, new: Description, axes: Axes) -> list[str]:
    """Reverses are not counted."""
    before, now = ([r for r in model.schema.relations if not r.reverse] for model in (old, new))
    matches = {"node types": axes.types.match, "relations": Match.of(before, now)}
    for name, index in zip(new.schema.types, axes.ids, strict=True):
        matches[f"{name} embeddings"] = index.match
    matches["classes"] = Match.of(*(model.task.head.get("classes", []) for model in (old, new)))
    return [
        f"{what}: {m.kept:,} kept, {len(m) - m.kept:,} new, {m.old_count - m.kept:,} gone"
        for what, m in matches.items()
        if len(m) or m.old_count
    ]
