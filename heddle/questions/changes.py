"""Whether a newer graph.yaml still asks the question that a model was trained on."""

import json
from contextlib import suppress
from typing import Any

from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.expressions import parse
from heddle.ingest.cells.origin import fold
from heddle.ingest.spec.computed import with_inputs
from heddle.ingest.spec.spec import AFTER, AT_ONCE, Condition, GraphSpec, PredictSpec
from heddle.runtime.errors import HeddleError

_COMPUTED = "compute."


def describe_predict(spec: GraphSpec, task: str) -> dict[str, Any]:
    """The keys of `predict` that decide what an answer means, as JSON. Those that only find,
    space or split the examples are left out, and so is what the task ignores."""
    predict, links_only = spec.predict, task == "link_prediction"
    if predict is None or task == "unsupervised" or (links_only and predict.node):
        return {}
    keys: dict[str, Any] = {"node": predict.node, "edge": sorted(predict.edges)}
    if predict.column and not links_only:
        keys |= {"column": fold(predict.column), "type": predict.type, "positive": predict.positive}
        keys["known"] = (
            None if predict.known in (None, AFTER, AT_ONCE) else fold(str(predict.known))
        )
    if forecast := predict.forecast:
        amount = forecast.model_dump(mode="json") | {
            "column": forecast.column and fold(forecast.column),
            "where": _conditions(forecast.where),
        }
        keys |= {f"forecast.{key}": value for key, value in amount.items()}
        keys |= {"type": predict.type, "positive": predict.positive}
    keys |= {"horizon": predict.horizon, "repeats": predict.repeats or None}
    keys |= {"gap": predict.gap, "for": _conditions(predict.asked_for)}
    if not links_only:
        keys["weight"] = predict.weight and fold(predict.weight)
        keys["quantiles"] = list(predict.quantiles)
        keys |= _computed(spec, predict)
    return {"keys": _given(keys), "all_edges": set(predict.edges) == spec.edges.keys()}


def _computed(spec: GraphSpec, predict: PredictSpec) -> dict[str, str]:
    """The SQL of each column that the question names, and of those that it is computed from."""
    named = [(key, predict.column) for key in predict.entries]
    named += [(predict.weighted_entry, predict.weight)]
    named += [(predict.asked_entry, column) for column in predict.asked_for]
    if forecast := predict.forecast:
        for name, _, end in spec.steps(forecast, str(predict.node)):
            columns = forecast.column, *forecast.where
            named += [(key, c) for key in (f"nodes.{end}", f"edges.{name}") for c in columns]
    found = {}
    for key, column in named:
        compute = spec.entries.get(key, predict).compute
        for name in sorted(with_inputs(column, compute) & compute.keys()) if column else ():
            found[f"{_COMPUTED}{name}"] = compute[name]
    return found


def changes_to_predict(readings: dict[str, Any], now: dict[str, Any] | None) -> str:
    """In words, how the description `now` differs from the question of the model that stored these
    `readings`. It is empty if they agree, or if either has no question."""
    before = readings.get("question", {}).get("predict")
    if not (before and now):
        return ""
    old, new = dict(before["keys"]), dict(now["keys"])
    if label := readings.get("label"):  # What training inferred may be declared, or left out.
        classes = label["classes"]
        old |= {"type": label["type"], "positive": classes[1] if len(classes) == 2 else None}
        new = {"type": old["type"], "positive": old["positive"]} | new
    same = {key for key in old.keys() & new.keys() if _agree(key, old[key], new[key], readings)}
    if before["all_edges"] and now["all_edges"] and {*old.get("edge", ())} & {*new.get("edge", ())}:
        same.add("edge")  # `edge: all` is the same question when a table comes or goes.
    if "column" in old and "horizon" not in old:  # Labels from a table are what they were.
        same.add("horizon")
    if "forecast.of" in old and not label:  # An amount, whether or not it is declared as one.
        same |= {"type"} if new.get("type") in (None, "numeric") else set()
    # A column may be computed in one graph.yaml, and be in the table of the other.
    same |= {key for key in old.keys() ^ new.keys() if key.startswith(_COMPUTED)}
    return "; ".join(
        f"{'' if key.startswith(_COMPUTED) else 'predict.'}{key} "
        f"was {_shown(old.get(key))} and is now {_shown(new.get(key))}"
        for key in old | new
        if key not in same and old.get(key) != new.get(key)
    )


def _agree(key: str, old: Any, new: Any, readings: dict[str, Any]) -> bool:
    """Whether two spellings mean the same, as `2w` and `14d` do."""
    if key.startswith(_COMPUTED):
        return parse(old).tree == parse(new).tree
    if key in ("horizon", "known", "gap"):
        clock = Clock(dict(readings.get("clock", {})))
        with suppress(HeddleError):
            return clock.duration(old) == clock.duration(new)
    return key == "positive" and str(old).lower() == str(new).lower()


def _conditions(where: dict[str, Condition]) -> dict[str, Any]:
    return {fold(column): _condition(rule) for column, rule in where.items()}


def _condition(rule: Condition) -> dict[str, Any]:
    flags = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
    among = sorted({flags.get(value or "", value) for value in rule.among}, key=repr)
    unlike = rule.unlike and _condition(rule.unlike)
    return _given({"is": among, "above": rule.above, "below": rule.below, "not": unlike})


def _given(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value not in (None, [], {})}


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
