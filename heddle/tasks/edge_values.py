"""Classification and regression on edges, such as ratings."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from heddle.data.dataset import SPLITS, TRAIN, Dataset, EdgeTarget, Labels, rows_of
from heddle.settings import Settings
from heddle.tasks import metrics
from heddle.tasks.base import ROWS_PER_TABLE, Embed, Head, Metrics, Request, Task, split_names
from heddle.tasks.edges import (
    audit,
    edge_columns,
    embedded_pairs,
    just_before,
    reverse_numbers,
    with_reverses,
)
from heddle.tasks.label_outcomes import label_outcomes
from heddle.tasks.labels import LabelHead, describe_labels
from heddle.tasks.outcomes import Outcomes


class EdgeHead(Head):
    """A small network on the two ends and their product. It is never told the edge's relation."""

    def __init__(self, kind: str, classes: list[str], channels: int) -> None:
        super().__init__()
        self.labels, self.in_channels = LabelHead(kind, classes), channels
        self.hidden = nn.Linear(3 * channels, channels)
        self.out = nn.Linear(channels, self.labels.in_channels)

    def describe(self) -> dict[str, Any]:
        return self.labels.describe() | {"channels": self.in_channels}

    def forward(self, src: Tensor, dst: Tensor) -> Tensor:
        src, dst = src.to(self.device), dst.to(self.device)
        return self.out(self.hidden(torch.cat([src, dst, src * dst], dim=1)).relu())

    def loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        return self.labels.loss(self(*outputs.chunk(2)), *targets)


class EdgeValueTask(Task):
    head: EdgeHead

    def __init__(
        self, dataset: Dataset, target: EdgeTarget, labels: Labels, settings: Settings
    ) -> None:
        self.dataset, self.target, self.labels = dataset, target, labels
        self.name = "edge_regression" if labels.kind == "regression" else "edge_classification"
        self.rows = {split: rows_of(target.split, split) for split in SPLITS[1:]}
        self.num_items = len(self.rows["train"])
        self.seeds_per_step = 2 * min(settings.sampler.batch_size, self.num_items)
        self.splits = tuple(split for split in SPLITS[2:] if len(self.rows[split]))
        self.metric_names, self.protocol = (*metrics.NAMES[labels.kind], "loss"), target.protocol
        self.head = EdgeHead(labels.kind, list(labels.classes), settings.model.hidden_channels)
        self.head.labels.fit(labels.values[self.rows["train"]], settings.task.class_weights)
        self._reverses = reverse_numbers(dataset)
        self._relations = target.edges[1].unique()

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        rows = self.rows["train"].index_select(0, items)
        edges, rows = self.target.edges.index_select(1, rows), rows[part]
        time = None if self.target.time is None else just_before(self.target.time[rows]).repeat(2)
        # The relation may be the label, so the pair is left out under all of the table's relations.
        ends = torch.broadcast_tensors(edges[0], self._relations[:, None], edges[2])
        exclude = with_reverses(torch.stack(ends).flatten(1), self._reverses)
        return Request(edges[::2, part].flatten(), (self.labels.values[rows],), time, exclude)

    @torch.no_grad()
    def _outputs(self, embed: Embed, rows: Tensor) -> Tensor:
        pairs = embedded_pairs(self.target.edges[:, rows], embed, None)
        return torch.cat([self.head(*ends) for _, *ends in pairs])

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        rows, values, head = self.rows[split], self.labels.values, self.head.labels
        scores = head.scores(self._outputs(embed, rows)).numpy()
        degree = self.dataset.graph.in_degree(self.target.edges[0, rows])
        return label_outcomes(
            head, scores, values[rows], values[self.rows["train"]], degree, "edges"
        )

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        rows = self.rows[split]
        outputs, values = self._outputs(embed, rows), self.labels.values[rows]
        if split == "valid":
            self.head.labels.choose_threshold(outputs, values)
        return self.head.labels.metrics(outputs, values)

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        """Held-out and unlabelled edges. A training edge is in the graph, and would see itself."""
        rest = self.target.split != TRAIN
        tables = pair_values(self.dataset, self.target.edges[:, rest], self.head, embed)
        for table, split in zip(tables, self.target.split[rest].split(ROWS_PER_TABLE), strict=True):
            yield table.add_column(3, "split", split_names(split))

    def summary(self) -> list[str]:
        labels = describe_labels(self.labels, self.rows["train"])
        return [f"Label of the edges: {labels}", *audit(self.dataset, self.target, self.protocol)]


@torch.no_grad()
def pair_values(
    dataset: Dataset, edges: Tensor, head: EdgeHead, embed: Embed, time: Tensor | None = None
) -> Iterator[pa.Table]:
    for chunk, src, dst in embedded_pairs(edges, embed, time):
        ends = edge_columns(dataset, chunk, with_relation=False)
        yield pa.table(ends | head.labels.columns(head(src, dst)))
