"""Pair features for events between two nodes: what the two ends have had to do with each other."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from heddle.data.dataset import Dataset, Examples
from heddle.data.overlay import Overlay
from heddle.features.pairs.provider import PairFeatures, PairReader
from heddle.ops.cpu.pairs import CHANNELS, ITEMS, SHARES
from heddle.tasks.timed_links.queries import UNITS_IN_TRAINING

FANOUT = 12  # Every event is a query, so its walks are narrow.
MOST_EDGES = 2000  # A query reads all edges of its source. Beyond this mean, that costs too much.


def provider_for(dataset: Dataset, examples: Examples) -> PairFeatures | None:
    """None where events have no common clock, or have several relations, which may be labels."""
    if not examples.rolling or examples.time is None or len(examples.relations) > 1:
        return None
    rows = examples.rows["train"]
    rows = rows[examples.time[rows].isfinite()]
    if not len(rows) or examples.nodes[0, rows].bincount().square().sum() > MOST_EDGES * len(rows):
        return None
    unit = float(np.ptp(examples.time[rows].numpy())) / UNITS_IN_TRAINING or 1.0
    return replace(PairFeatures.fit(dataset, examples.relations, unit), fanout=FANOUT)


def about_the_pair(columns: np.ndarray) -> np.ndarray:
    """Each end's history says more of that end than the columns that this leaves out."""
    return np.concatenate([columns[:, SHARES:ITEMS], columns[:, CHANNELS:]], axis=1)


class EventPairs:
    """A provider on one data set. It opens when it is first read."""

    def __init__(
        self, provider: PairFeatures, dataset: Dataset, old: "EventPairs | None" = None
    ) -> None:
        self.provider, self.dataset, self.old = provider, dataset, old

    @cached_property
    def reader(self) -> PairReader:
        if self.old and isinstance(self.dataset, Overlay):
            return self.old.reader.with_new_rows(self.dataset)
        return self.provider.open(self.dataset)

    def reader_on(self, dataset: Dataset) -> PairReader:
        """For a data set that may lack relations, as the report's do."""
        counts, own = dataset.graph.edge_counts, self.dataset.graph.edge_counts
        if isinstance(dataset, Overlay) or all(
            n or not m for n, m in zip(counts, own, strict=True)
        ):
            return self.reader
        return self.provider.open(dataset)
