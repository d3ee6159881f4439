"""A refresh is measured only on rows that no run before it trained on."""

from dataclasses import replace

from heddle.data.dataset import SPLITS, Dataset
from heddle.engine.trained_rows import without_trained_rows
from heddle.runtime.errors import HeddleError
from heddle.training.warm_start.old_run import OldRun

ADVICE = "Keep the old split, or hold out only rows that are newer than that run's data."


def with_fresh_held_out_rows(dataset: Dataset, old_run: OldRun) -> Dataset:
    old, before = old_run.description.task, dataset.examples
    if not (old.target and before) or "loose_split" in dataset.readings:
        return dataset
    if old.labels is None and not {"node_type", "trained_until"} & old.target.keys():
        warning = (
            f"init_from={old_run.name} does not record which edges it trained on. If the test "
            f"edges are among them, the test scores are too good. {ADVICE}"
        )
        return replace(dataset, warnings=(*dataset.warnings, warning))
    dataset = without_trained_rows(dataset, old_run.description)
    assert dataset.examples is not None
    for split in SPLITS[2:]:
        if len(before.rows[split]) and not len(dataset.examples.rows[split]):
            raise HeddleError(
                f"init_from={old_run.name}, or a run before it, has learned the outcomes of all "
                f"{len(before.rows[split]):,} {split} rows. {ADVICE} Or train without init_from."
            )
    return dataset
