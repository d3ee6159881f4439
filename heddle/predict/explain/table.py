"""The reasons for predictions, as records and as a table."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa

from heddle.predict.explain.cells import Cells
from heddle.predict.explain.effects import Effects
from heddle.predict.explain.inputs import Inputs
from heddle.predict.explain.naming import Namer, node_named, time_named
from heddle.predict.explain.paths import strongest_paths
from heddle.predict.explain.reasons import Explanation, Reason
from heddle.predict.explain.search import Trial, strongest
from heddle.predict.explain.words import name_words
from heddle.predict.predictor import Predictor
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import Case, Embed, PredictionRequest, Task

R = TypeVar("R", Reason, Trial)
DEFAULT_TOP = 10
NEGLIGIBLE = 0.01  # Of the largest effect.
SCHEMA = pa.schema(
    dict.fromkeys(["id", "kind", "src", "relation", "dst", "column", "value"], pa.string())
    | {"effect": pa.float64()}
    | dict.fromkeys(["src_type", "dst_type", "target", "label"], pa.string())
    | dict.fromkeys(["score", "score_without"], pa.float64())
    | dict.fromkeys(["words", "note"], pa.string())
)


def explanations(predictor: Predictor, asked: PredictionRequest, top: int) -> Iterator[Explanation]:
    """Each id or pair is worked on only when it is asked for, so a caller can pause or stop."""
    if not isinstance(top, int) or top < 1:
        raise HeddleError(f"top={top}: must be a whole number, at least 1.")
    task, embed, _ = predictor._edited(asked, None, {})
    return (_explain(case, predictor.cells, top) for case in cases_of(task, embed, asked))


def cases_of(task: Task, embed: Embed, asked: PredictionRequest) -> Iterator[Case]:
    cases = task.cases(asked, embed)
    if asked.ids is None and asked.pairs is None:
        raise HeddleError("explain: name the ids, or the pairs, whose predictions to explain.")
    for case in cases:
        is_timed = case.time is None and case.embed.pipeline.history
        yield replace(case, time=task.dataset.last_time or 0.0) if is_timed else case


def _explain(case: Case, cells: Cells, top: int) -> Explanation:
    dataset = case.task.dataset
    if not case.task.embeds_nodes:
        reasons, score, label = strongest_paths(case, top)
        reasons = _that_matter(reasons)
    else:
        effects = Effects(case)
        inputs = Inputs(case, effects.view)
        trials = _that_matter(strongest(effects, inputs, top))
        name_words(trials, effects, inputs)
        reasons = list(map(Namer(inputs, cells), trials))
        score, label = effects.score, effects.label
    node, *target = (node_named(dataset, seed) for seed in case.seeds.tolist())
    relation = None
    if case.relation is not None and case.task.predicts_links:
        relation = dataset.graph.relations[case.relation].name
    return Explanation(
        node,
        target[0] if target else None,
        relation,
        dataset.readings.get("question", {}).get("label"),
        label,
        score,
        time_named(dataset, case.time),
        reasons,
    )


def _that_matter(strongest_first: list[R]) -> list[R]:
    return [
        r for r in strongest_first if abs(r.effect) > NEGLIGIBLE * abs(strongest_first[0].effect)
    ]


def as_table(found: Iterable[Explanation]) -> pa.Table:
    rows = [
        {
            "id": explanation.node.id,
            "kind": reason.kind,
            "src": reason.src.id,
            "relation": reason.relation,
            "dst": reason.dst and reason.dst.id,
            "column": reason.column,
            "value": reason.value,
            "effect": reason.effect,
            "src_type": reason.src.type,
            "dst_type": reason.dst and reason.dst.type,
            "target": explanation.target and explanation.target.id,
            "label": explanation.relation or explanation.label,
            "score": explanation.score,
            "score_without": explanation.score_without(reason),
            "words": ", ".join(reason.words) or None,
            "note": reason.note,
        }
        for explanation in found
        for reason in explanation.reasons
    ]
    return pa.Table.from_pylist(rows, SCHEMA)
