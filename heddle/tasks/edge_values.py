"""Classification and regression on edges, such as ratings."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from heddle.data.batch import Fetched, fetch_bags
from heddle.data.dataset import Dataset, Examples, Features, InputShape
from heddle.data.overlay import Overlay
from heddle.data.placement import HOST, Placement
from heddle.data.transfer import map_tensors
from heddle.features.pairs.provider import PairFeatures, PairReader, Ragged
from heddle.models.inputs import InputEncoder
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import Embed, Head, Job, Request, TaskState
from heddle.tasks.edges import edge_columns, just_before, under_all
from heddle.tasks.event_pairs import EventPairs, provider_for
from heddle.tasks.label_kinds import label_head
from heddle.tasks.labelled import LabelledTask
from heddle.tasks.labels import LabelHead
from heddle.tasks.pairs import Pairs, PairTask
from heddle.tasks.tree_inputs import Subjects


class EdgeHead(Head):
    """A small network on the two ends, their product and the edge's own features.

    It is never told the edge's relation or weight, since either may be the label.
    """

    def __init__(self, labels: LabelHead, channels: int, inputs: InputShape | None) -> None:
        super().__init__()
        self.labels, self.in_channels, self.inputs = labels, channels, inputs
        self.own = InputEncoder(inputs, channels, 0.0) if inputs else None
        self.hidden = nn.Linear(3 * channels + (self.own.out_channels if self.own else 0), channels)
        self.out = nn.Linear(channels, self.labels.in_channels)

    @staticmethod
    def restored(channels: int, inputs: dict[str, Any] | None = None, **labels: Any) -> "EdgeHead":
        return EdgeHead(label_head(**labels), channels, InputShape(**inputs) if inputs else None)

    def describe(self) -> dict[str, Any]:
        inputs = self.inputs and asdict(self.inputs)
        return self.labels.describe() | {"channels": self.in_channels, "inputs": inputs}

    def forward(self, src: Tensor, dst: Tensor, inputs: Fetched | None = None) -> Tensor:
        src, dst, inputs = map_tensors((src, dst, inputs), lambda part: part.to(self.device))
        parts = [src, dst, src * dst, *([self.own(inputs, 0, self.device)] if self.own else [])]
        return self.out(self.hidden(torch.cat(parts, dim=1)).relu())

    def loss(self, outputs: Tensor, *targets: Any) -> Tensor:
        values, inputs, *weights = targets
        if len(outputs) == len(values):  # A pair's one row stands for both of its ends.
            outputs = outputs.repeat(2, 1)
        return self.labels.loss(self(*outputs.chunk(2), inputs), values, *weights)


class EdgeValueTask(PairTask, LabelledTask):
    head: EdgeHead
    unit = "edges"
    predicts_links = False

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        super().__init__(name, dataset, job, state)
        if state:
            self.head = EdgeHead.restored(**state.head)
        else:
            inputs = InputShape.of(self.examples.inputs) if self.examples.inputs else None
            self.head = EdgeHead(self.fitted_labels(), job.channels, inputs)
        self.labels = self.head.labels
        if not state and job.pair_features and job.timed_model and not job.paths:
            provider = provider_for(dataset, self.examples)
            self.target["pair_features"] = provider and provider.describe()
        stored = self.target.get("pair_features")
        self._pairs = EventPairs(PairFeatures.restore(stored), dataset) if stored else None

    def on(self, overlay: Overlay) -> Self:
        other = super().on(overlay)
        other._pairs = self._pairs and EventPairs(self._pairs.provider, overlay, self._pairs)
        return other

    @property
    def pair_reader(self) -> PairReader | None:  # type: ignore[override]
        """Only the trees read pair features."""
        return self._pairs.reader if self._pairs and self.blend and self.blend.weight else None

    def pair_columns(self, edges: np.ndarray, time: np.ndarray, cut: Ragged) -> np.ndarray:
        assert self._pairs
        return self._pairs.reader(edges, time, cut)

    def _pair_features(self, dataset: Dataset, ends: Tensor, time: np.ndarray) -> np.ndarray:
        assert self._pairs
        edges = self.query_edges(ends[[0, 0, 1]])
        return self._pairs.reader_on(dataset)(edges.numpy(), time)

    @staticmethod
    def fits(name: str, examples: Examples) -> bool:
        if not (examples.relations and examples.labels):
            return False
        return bool(examples.labels.classes) == (name == "edge_classification")

    @cached_property
    def training_rows(self) -> Tensor:
        """An edge without a time has always existed, so its label would be in its own history."""
        rows, time = self.examples.rows["train"], self.examples.time
        return rows[time[rows].isfinite()] if self.job.timed_model and time is not None else rows

    @property
    def seeds_per_step(self) -> int:
        return min(self.job.batch_size, self.num_items) * (2 if self.embeds_nodes else 1)

    @cached_property
    def _relations(self) -> Tensor:
        return self.examples.edges[1].unique()

    @cached_property
    def _are_timed(self) -> bool:
        time = self.examples.time
        return time is not None and bool(time[self.training_rows].isfinite().all())

    def query_edges(self, edges: Tensor) -> Tensor:
        """Always under the same relation, since an edge's own may be its label."""
        first = self.dataset.graph.relations.index(self.relations[0])
        return edges.index_fill(0, torch.tensor(1), first)

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        examples, rows = self.examples, self.rows_of_step(items, step)
        edges, rows = examples.edges.index_select(1, rows), rows[part]
        time = None if examples.time is None else just_before(examples.time[rows])
        # The relation may be the label, so the pair is left out under all of the table's relations.
        # An event is hidden by its time alone, so that it sees the pair's earlier events.
        hidden = edges[:, :0] if examples.rolling and self._are_timed else edges
        exclude = self.dataset.graph.with_reverses(under_all(hidden, self._relations))
        inputs = self.fetch_pair_inputs(examples.inputs, examples.input_rows_of(rows))
        targets = self.values[rows], inputs, *self.weights_of(rows)
        return self.scorer.request_pairs(self.query_edges(edges[:, part]), time, exclude, targets)

    def _own_features(self, features: Features | None) -> Features | None:
        if self.head.inputs is None:
            return None
        if features is None or InputShape.of(features) != self.head.inputs:
            raise HeddleError(
                "The model reads each edge's own features, and these edges lack them."
            )
        return features

    def fetch_pair_inputs(self, features: Features | None, rows: Tensor) -> Fetched | None:
        if (features := self._own_features(features)) is None:
            return None
        return fetch_bags(Placement().place_features(features), None, rows, "sum", HOST)

    @property
    def num_outputs(self) -> int:
        return self.labels.in_channels

    def through_head(self, src: Tensor, dst: Tensor, pairs: Pairs) -> Tensor:
        return self.head(src, dst, self.fetch_pair_inputs(pairs.inputs, pairs.rows))

    def output_spans(self, embed: Embed, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        return super().pair_outputs(embed, self.example_pairs(rows))

    def subjects(self, rows: Tensor) -> Subjects:
        return self._subjects(self.example_pairs(rows))

    def _subjects(self, pairs: Pairs) -> Subjects:
        own = self._own_features(pairs.inputs)
        of_pairs = self._pair_features if self._pairs else None
        return Subjects(pairs.edges[::2], pairs.time, own, pairs.rows, of_pairs)

    def pair_outputs(self, embed: Embed, pairs: Pairs) -> Iterator[tuple[slice, Tensor]]:
        """As scores."""
        outputs = partial(super().pair_outputs, embed, pairs)
        return self.blended(embed, self._subjects(pairs), outputs)

    def summary(self) -> list[str]:
        return [f"Label of the edges: {self.describe_labels()}", *super().summary()]

    def pair_table(self, pairs: Pairs, outputs: Tensor) -> pa.Table:
        ends = edge_columns(self.dataset, pairs.edges, with_relation=False)
        columns = self.labels.columns(outputs)
        if self.labels.positive is not None and self.target["timed"]:
            columns["probability"] = columns[f"probability_{self.labels.positive}"]
        return pa.table(ends | columns)
