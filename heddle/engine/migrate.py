"""Turns what an earlier release stored into today's form, as it is loaded.

No other code asks how old a run is. Where an earlier release behaved otherwise, the migration
writes the ordinary keys that ask for that behaviour. The files on disk stay as they are.

| format | written by | it added |
|---|---|---|
| 1 | c01e6f3 | |
| 2 | 50f2915 | a digest, the readings of columns, and nodes in the order of their ids |
| 3 | 50f2915 | sharded tables beside the checkpoint |
| 4 | today | |
"""

import json
from copy import deepcopy
from functools import reduce
from typing import Any

FORMAT = 4
Stored = dict[str, Any]

# Each setting that the first release lacked, with the value under which a run that does not store
# it behaves as it did. These values never change, even if the setting's default does.
ADDED_SETTINGS: dict[str, Any] = {
    "model.residual": False,
    "model.norm": False,
    "model.label_input": False,
    "model.id_embeddings": True,
    "model.history": False,
    "model.ages": False,
    "model.frontier": 2048,
    "model.heads": None,
    "model.layer": None,
    "model.layer_options": {},
    "data.order": "auto",
    "data.ignore": [],
    "devices.tables": "auto",
    "trainer.budget_minutes": None,
    "trainer.decay_steps": None,
    "trainer.average": 0.0,
    "init_from": None,
}


def settings(stored: Stored) -> Stored:
    """The settings of a checkpoint, config.yaml or search.json, with those added since."""
    complete = deepcopy(stored)
    for key, value in ADDED_SETTINGS.items():
        *groups, name = key.split(".")
        group = reduce(lambda outer, inner: outer.setdefault(inner, {}), groups, complete)
        group.setdefault(name, deepcopy(value))
    return complete


def needs_digest(version: int) -> bool:
    """Format 1 has only the checksums of its archive."""
    return version > 1


def upgraded(stored: Stored) -> Stored:
    """The contents of a checkpoint file, which holds a model or the state to resume from."""
    version = stored["format_version"]
    if version == FORMAT:
        return stored
    if "optimizer" in stored:
        steps = {1: _state_from_format_1, 3: _state_from_format_3}
    elif "embedding_ids" in stored:
        steps = {1: _model_from_format_1, 3: _model_from_format_3}
    else:
        return stored
    meta = json.loads(stored["meta"])
    for last_format, step in steps.items():
        if version <= last_format:
            step(stored, meta)
    return stored | {"format_version": FORMAT, "meta": json.dumps(meta)}


# Each step changes the file's contents, and the JSON in its `meta`, in place.


def _model_from_format_1(stored: Stored, meta: Stored) -> None:
    _add_missing(stored, step=None, split_time=None, split_labels=None, known_labels={})
    _add_missing(meta, readings={}, by_id=False, edges=None, history=None)
    if "node_type" in (target := meta["target"]):
        _add_missing(target, listed=False, timed=False)
    elif "columns" in target:
        _add_missing(target, timed=target["columns"][3] is not None)


def _model_from_format_3(stored: Stored, meta: Stored) -> None:
    """Format 2 has the same contents."""
    _add_providers(meta)


def _add_providers(meta: Stored) -> None:
    """History was a list of relations and dates, and its windows were constants."""
    windows = {"lengths": [0.25, 1.0, 3.0, 12.0], "latest": [1, 3, 10, 30]}
    events = {"kind": "event_statistics", "windows": windows}
    if history := meta["history"]:
        unit, providers = history["unit"], []
        by_type = zip(meta["types"], history["relations"], history["dates"], strict=True)
        for name, summed, dates in by_type:
            providers.append([events | {"unit": unit} | relation for relation in summed])
            if dates:
                providers[-1].append(
                    {"kind": "own_dates", "unit": unit, "node_type": name, "dates": dates}
                )
        meta["history"] = {"unit": unit, "providers": providers}
    if "horizon" in (head := meta["head"]):  # Of a link forecast, which reads each pair's history.
        (relation,) = meta["target"]["relations"]
        reverse = [*relation[2::-1], True]
        relation = reverse if reverse in meta["relations"] else relation
        head["provider"] = events | {
            "unit": head.pop("horizon"),
            "relation": dict(zip(("src", "name", "dst", "reverse"), relation, strict=True)),
            "of_edge": head.pop("columns"),
            "of_source": [],
        }


def _state_from_format_1(stored: Stored, meta: Stored) -> None:
    _add_missing(stored["optimizer"], averages=[])
    _add_missing(meta, by_id=False, ranks=1, loss_sums=[])


def _state_from_format_3(stored: Stored, meta: Stored) -> None:
    """Format 2 has the same contents."""


def _add_missing(stored: Stored, **values: Any) -> None:
    for key, value in values.items():
        stored.setdefault(key, value)
