"""The edges to predict, with their labels and the rule that will split them."""

import numpy as np

from heddle.data.dataset import TRAIN, EdgeTarget, Labels, SplitRule
from heddle.data.graph import Relation
from heddle.ingest.spec.check_predict import copies_of, second_copy
from heddle.ingest.spec.fields import explain
from heddle.ingest.spec.spec import PredictSpec
from heddle.ingest.tables.joined import Joined
from heddle.questions.labels import read_labels
from heddle.questions.link_forecast import link_forecast_rule
from heddle.questions.population import only_asked_labels
from heddle.questions.splits import split_by_column
from heddle.questions.timing import label_horizon, split_rule, step


def row_labels(joined: Joined, predict: PredictSpec, name: str) -> tuple[Labels | None, np.ndarray]:
    """The label and split of each row of an edge table. All train, until a rule splits them."""
    entries, table = joined.entries, joined.edge_tables[name]
    for other in copies_of(joined.spec, name):
        kept = [joined.edge_tables[entry].positions for entry in (name, other)]
        if kept[0] is None or kept[1] is None or np.isin(kept[0], kept[1]).any():
            raise explain(joined.spec.origin, second_copy(name, other))
    labels, usable = None, np.ones(len(table), bool)
    if predict.column and entries.options.task != "link_prediction":
        table = only_asked_labels(joined, f"edges.{name}", table, predict.column)
        labels, usable = read_labels(entries, table, predict)
    if column := predict.split_column(table.source):
        return labels, split_by_column(entries, table, column, usable)
    return labels, usable * np.int8(TRAIN)


def edge_target(
    joined: Joined, predict: PredictSpec, relations: tuple[Relation, ...], labels: Labels | None
) -> EdgeTarget:
    entries = joined.entries
    specs = [spec for name, spec in joined.spec.edges.items() if name in predict.edges]
    last = specs[-1]
    columns = last.src.columns[0], last.dst.columns[0], last.relation, last.time_column
    if horizon := label_horizon(entries, predict):
        rule, every = link_forecast_rule(joined, predict, horizon), step(entries, horizon)
        return EdgeTarget(relations, rule, labels, columns, horizon, every, predict.repeats)
    rule = SplitRule("random") if predict.split == "random" else split_rule(entries)
    given = [predict.split_column(spec.source) is not None for spec in specs]
    if any(given) and not all(given):
        problem = "only some of the tables to predict have a file for each split."
        raise entries.error("predict.split", f"{problem} Give all of them one, or set this.")
    rule = SplitRule("given") if any(given) else rule
    return EdgeTarget(relations, rule, labels, columns, repeats=predict.repeats)
