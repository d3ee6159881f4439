"""What becomes of an id that the graph lacks: the key `unknown`."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice

import pyarrow as pa

from heddle.dataset.cold_nodes import ColdIds
from heddle.dataset.prediction_inputs import UnknownIds
from heddle.runtime.errors import HeddleError, suggest
from heddle.settings import UNKNOWN
from heddle.tasks.base import PredictionRequest

log = logging.getLogger(__name__)


def despite_unknown_ids(
    asked: PredictionRequest,
    unknown: str,
    answer: Callable[[PredictionRequest, ColdIds], Iterator[pa.Table]],
) -> Iterator[pa.Table]:
    """Only the task knows the type of each id. So it is asked, and asked again without the ids
    that it refuses, or with nodes for them. It reads all ids before it runs the model."""
    if unknown not in UNKNOWN:
        raise HeddleError(f"unknown={unknown}: not allowed. {suggest(unknown, UNKNOWN)}")
    cold: dict[str, list[str]] = {}
    while True:
        try:
            tables = iter(answer(asked, cold))
            return chain(list(islice(tables, 1)), tables)
        except UnknownIds as error:
            if unknown == "error":
                also = "" if error.key == "exclude" else " or unknown=cold"
                raise HeddleError(f"{error} Or set unknown=skip{also}.") from None
            if unknown == "skip" or error.key == "exclude":
                asked = replace(asked, **{error.key: error.rest})
                log.info("%s: left out the ids that the graph lacks.", error.key)
                continue
            more = {t: sorted({*cold.get(t, ()), *ids}) for t, ids in error.ids.items()}
            if cold | more == cold:
                raise HeddleError(
                    f"unknown=cold: {error.key} names nodes by a column that is not their id, so "
                    "none can be made up. Give the ids, or set unknown=skip."
                ) from error
            cold |= more
