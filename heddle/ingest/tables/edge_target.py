"""The edges to predict, with their labels and the rule that will split them."""

from dataclasses import replace

import numpy as np

from heddle.data.dataset import TRAIN, EdgeChoice, Labels, SplitRule
from heddle.data.graph import Relation
from heddle.ingest.spec.check_predict import copies_of, second_copy
from heddle.ingest.spec.fields import explain
from heddle.ingest.spec.spec import PredictSpec
from heddle.ingest.tables.joined import Joined
from heddle.ingest.tables.labels import read_labels, split_by_column
from heddle.ingest.tables.timing import duration, last_window, show, split_rule


def edge_labels(
    joined: Joined, predict: PredictSpec, name: str
) -> tuple[dict[str, np.ndarray], Labels | None]:
    """Each row's label and split, and the kind of the labels."""
    entries, table = joined.entries, joined.edge_tables[name]
    for other in copies_of(joined.spec, name):
        kept = [joined.edge_tables[entry].positions for entry in (name, other)]
        if kept[0] is None or kept[1] is None or np.isin(kept[0], kept[1]).any():
            raise explain(joined.spec.origin, second_copy(name, other))
    by_row, labels, usable = {}, None, np.ones(len(table), bool)
    if predict.column and entries.options.task != "link_prediction":
        labels, usable = read_labels(entries, table, predict)
        by_row["label"] = labels.values.numpy()
    by_row["split"] = usable * np.int8(TRAIN)  # Until a rule splits the usable rows.
    if column := predict.split_column(table.source):
        by_row["split"] = split_by_column(entries, table, column, usable)
    return by_row, labels


def edge_choice(
    joined: Joined, predict: PredictSpec, relations: tuple[Relation, ...], labels: Labels | None
) -> EdgeChoice:
    entries = joined.entries
    specs = [spec for name, spec in joined.spec.edges.items() if name in predict.edges]
    rule = SplitRule("random") if predict.split == "random" else split_rule(entries)
    given = [predict.split_column(spec.source) is not None for spec in specs]
    if any(given):
        if not all(given):
            problem = "only some of the tables to predict have a file for each split."
            raise entries.error("predict.split", f"{problem} Give all of them one, or set this.")
        rule = SplitRule("given")
    last = specs[-1]
    columns = last.src.columns[0], last.dst.columns[0], last.relation, last.time_column
    choice = EdgeChoice(relations, rule, labels, columns)
    if (horizon := duration(entries, "horizon")) is None:
        return choice
    rule = _forecast_rule(joined, predict, rule, horizon)
    every = duration(entries, "every") or horizon
    return replace(choice, rule=rule, horizon=horizon, every=every, repeats=predict.repeats)


def _forecast_rule(
    joined: Joined, predict: PredictSpec, rule: SplitRule, horizon: float
) -> SplitRule:
    """Both dates of a link forecast. By default they begin the data's last two whole windows."""
    entries = joined.entries
    times = [time for name in predict.edges if (time := joined.edge_times(name)) is not None]
    last = max(time.max(initial=-np.inf) for time in times)
    if not np.isfinite(last):
        raise entries.error("predict.edge", "there is no edge with a time to forecast.")
    test = rule.test
    if test is None:
        test = last_window(entries, last, horizon)
        test = test if rule.valid is None else max(test, rule.valid + horizon)
    valid = test - horizon if rule.valid is None else rule.valid
    if valid + horizon > test + 1e-9 * horizon:
        raise entries.error("predict.split", "`test` must be at least one `horizon` after `valid`.")
    if test + horizon > last + 1e-9 * horizon:
        entries.warnings.append(
            f"predict.split: the test's window ends after the data does, at {show(entries, last)}, "
            "so it lacks some of its links."
        )
    return SplitRule("time", False, valid, test)
