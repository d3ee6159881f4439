"""`candidates` and `exclude` are read once, and before the graph is loaded."""

from dataclasses import replace
from typing import Any

from heddle.dataset.prediction_inputs import read_list
from heddle.engine.checkpoint import Description
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import PredictionRequest


def checked_lists(asked: PredictionRequest, run: Description) -> PredictionRequest:
    """Refuses all that it can without the graph."""
    is_similar = asked.similar is not None
    if is_similar:
        why = "similar goes only with at, top_k, candidates and exclude."
        asked.allow_only(("similar", "node_type", "at", "top_k", "candidates", "exclude"), why)
        if run.settings.model.kind in ("paths", "trees"):
            kind = run.settings.model.kind
            raise HeddleError(f"similar: model={kind} has no embeddings. Train model=rgcn.")
    elif asked.node_type is not None:
        raise HeddleError("node_type: this names the type of the ids of `similar`.")
    ranks = is_similar or (run.task.name.startswith("link_") and asked.pairs is None)
    columns = (None,) * 4 if is_similar else run.task.target.get("columns", ())
    read: dict[str, Any] = {}
    for key in ("candidates", "exclude"):
        if (given := getattr(asked, key)) is None:
            continue
        if not ranks:
            raise HeddleError(f"{key}: this limits a ranking: the best links, or `similar` nodes.")
        try:
            listed = read_list(given, key, columns, run.schema.readings)
        except HeddleError as error:
            raise HeddleError(f"{key}: {str(error).removeprefix(f'{key}: ')}") from None
        if key == "candidates" and listed.pairs is not None:
            raise HeddleError("candidates: give ids, in the column `id`. Pairs go in `pairs`.")
        read[key] = listed
    return replace(asked, **read) if read else asked
