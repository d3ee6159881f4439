"""Classification and regression on edges, such as ratings."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from heddle.data.batch import Fetched, fetch_bags
from heddle.data.dataset import TRAIN, Dataset, Examples, Features, InputShape
from heddle.data.placement import HOST, Placement
from heddle.data.transfer import map_tensors
from heddle.models.inputs import InputEncoder
from heddle.runtime.errors import HeddleError
from heddle.tasks import edges as on_pairs
from heddle.tasks.base import Embed, Head, Job, Question, Request, TaskState, split_names
from heddle.tasks.label_kinds import label_head
from heddle.tasks.labelled import LabelledTask
from heddle.tasks.labels import LabelHead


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

    def forward(self, src: Tensor, dst: Tensor, own: Fetched | None = None) -> Tensor:
        src, dst, own = map_tensors((src, dst, own), lambda part: part.to(self.device))
        parts = [src, dst, src * dst, *([self.own(own, 0, self.device)] if self.own else [])]
        return self.out(self.hidden(torch.cat(parts, dim=1)).relu())

    def loss(self, outputs: Tensor, *targets: Any) -> Tensor:
        values, own = targets
        return self.labels.loss(self(*outputs.chunk(2), own), values)


class EdgeValueTask(LabelledTask):
    head: EdgeHead
    unit = "edges"

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        super().__init__(name, dataset, job, state)
        if state:
            self.head = EdgeHead.restored(**state.head)
        else:
            inputs = InputShape.of(self.examples.inputs) if self.examples.inputs else None
            self.head = EdgeHead(self.fitted_labels(), job.channels, inputs)
        self.labels = self.head.labels

    @staticmethod
    def fits(name: str, examples: Examples) -> bool:
        if not (examples.relations and examples.labels):
            return False
        return bool(examples.labels.classes) == (name == "edge_classification")

    @cached_property
    def examples(self) -> Examples:
        return on_pairs.without_trained(self, super().examples)

    @cached_property
    def _items(self) -> Tensor:
        """An edge without a time has always existed, so its label would be in its own history."""
        rows, time = self.examples.rows["train"], self.examples.time
        return rows[time[rows].isfinite()] if self.job.timed_model and time is not None else rows

    @property
    def num_items(self) -> int:
        return len(self._items)

    @property
    def seeds_per_step(self) -> int:
        return 2 * min(self.job.batch_size, self.num_items)

    @cached_property
    def _relations(self) -> Tensor:
        return self.examples.edges[1].unique()

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        examples, rows = self.examples, self._items.index_select(0, items)
        edges, rows = examples.edges.index_select(1, rows), rows[part]
        time = (
            None if examples.time is None else on_pairs.just_before(examples.time[rows]).repeat(2)
        )
        # The relation may be the label, so the pair is left out under all of the table's relations.
        exclude = self.dataset.graph.with_reverses(on_pairs.under_all(edges, self._relations))
        own = self.own_inputs(
            examples.inputs, rows if examples.input_rows is None else examples.input_rows[rows]
        )
        return Request(edges[::2, part].flatten(), (self.values[rows], own), time, exclude)

    def own_inputs(self, features: Features | None, rows: Tensor) -> Fetched | None:
        if self.head.inputs is None:
            return None
        if features is None or InputShape.of(features) != self.head.inputs:
            raise HeddleError(
                "The model reads each edge's own features, and these edges lack them."
            )
        return fetch_bags(Placement().place_features(features), None, rows, "sum", HOST)

    @torch.no_grad()
    def _outputs(
        self, embed: Embed, edges: Tensor, time: Tensor | None, own: Features | None, rows: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        for span, src, dst in on_pairs.embedded_pairs(edges, embed, time, self.labels.in_channels):
            yield span, self.head(src, dst, self.own_inputs(own, rows[span]))

    def output_spans(self, embed: Embed, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        examples, frozen = self.examples, on_pairs.frozen_times(self)
        time = None if frozen is None else frozen[examples.nodes[:, rows]]
        own_rows = rows if examples.input_rows is None else examples.input_rows[rows]
        return self._outputs(embed, examples.edges[:, rows], time, examples.inputs, own_rows)

    def state(self) -> TaskState:
        return on_pairs.pair_state(self)

    def summary(self) -> list[str]:
        audit = on_pairs.audit(self.dataset, self.examples, self.protocol)
        return [f"Label of the edges: {self.describe_labels()}", *audit]

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        """Held-out and unlabelled edges. A training edge is in the graph, and would see itself."""
        rows = (self.examples.split != TRAIN).nonzero().squeeze(1)
        for span, outputs in self.output_spans(embed, rows):
            table = self._table(self.examples.edges[:, rows[span]], outputs)
            yield table.add_column(3, "split", split_names(self.examples.split[rows[span]]))

    def answer(self, question: Question, embed: Embed) -> Iterator[pa.Table]:
        if question.pairs is None:
            raise HeddleError(f"A run of {self.name} scores the pairs of a table. Add pairs=FILE")
        pairs = on_pairs.asked_pairs(self, question, by_relation=False)
        embed, time = on_pairs.hidden_from_themselves(self, pairs, question.at, embed)
        rows = torch.arange(pairs.edges.shape[1])
        for span, outputs in self._outputs(embed, pairs.edges, time, pairs.own, rows):
            yield self._table(pairs.edges[:, span], outputs)

    def _table(self, edges: Tensor, outputs: Tensor) -> pa.Table:
        ends = on_pairs.edge_columns(self.dataset, edges, with_relation=False)
        return pa.table(ends | self.labels.columns(self.labels.scores(outputs)))
