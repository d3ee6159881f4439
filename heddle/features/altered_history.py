"""History on a copy of the data that lacks some relations, or has some columns shuffled.

The report makes dozens of such copies, and asks each about a few thousand examples. Opening every
provider on each would walk all joins of the whole graph again.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from heddle.data.dataset import Dataset
from heddle.features.history import History
from heddle.features.provider import ColumnRecord, Provider, Read

MEMO_ROWS, MEMO_BYTES = 1 << 17, 1 << 26


def altered(history: History, dataset: Dataset, is_changed: Callable[[Provider], bool]) -> History:
    """As `History.open(dataset, history.layout)`, to be asked once about all rows that matter.

    The columns of the providers that have not changed come from `history`.
    """
    reads: list[list[Read]] = []
    for number, providers in enumerate(history.layout.providers):
        ends = np.cumsum([0, *(len(provider.columns) for provider in providers)])
        changed = [
            (slice(ends[at], ends[at + 1]), _OnDemand(provider, dataset))
            for at, provider in enumerate(providers)
            if is_changed(provider)
        ]
        reads.append([partial(_overwritten, partial(history.of_type, number), changed)])
    return replace(history, reads=reads).remembering(MEMO_ROWS, MEMO_BYTES)


def reads_any(provider: Provider, names: Collection[str]) -> bool:
    """Whether it may read one of these history columns or dates, in any table."""

    def reads(column: ColumnRecord | None) -> bool:
        if column is None:
            return False
        return any(source.endswith(tuple(names)) for source in column.sources) or reads(column.of)

    return any(map(reads, provider.columns))


def _overwritten(
    read: Read, changed: list[tuple[slice, "_OnDemand"]], nodes: np.ndarray, time: np.ndarray
) -> np.ndarray:
    rows = read(nodes, time)
    for columns, again in changed:
        rows[:, columns] = again(nodes, time)
    return rows


class _OnDemand:
    """It prepares only what its first question needs. A second one opens the provider."""

    def __init__(self, provider: Provider, dataset: Dataset) -> None:
        self._provider, self._dataset, self._was_asked = provider, dataset, False

    @cached_property
    def _read(self) -> Read:
        return self._provider.open(self._dataset)

    def __call__(self, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        if self._was_asked:
            return self._read(nodes, time)
        self._was_asked = True
        return self._provider.read_once(self._dataset, nodes, time)
