"""Classification and regression on the nodes of one type."""

from collections.abc import Iterator

import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import SPLITS, Dataset, NodeTarget, rows_of
from heddle.settings import Settings
from heddle.tasks import metrics
from heddle.tasks.base import ROWS_PER_TABLE, Embed, Metrics, Request, Task, split_names
from heddle.tasks.label_outcomes import label_outcomes
from heddle.tasks.labels import LabelHead, describe_labels
from heddle.tasks.outcomes import Outcomes


class NodeTask(Task):
    head: LabelHead

    def __init__(self, dataset: Dataset, target: NodeTarget, settings: Settings) -> None:
        self.dataset, self.target = dataset, target
        labels = target.labels
        self.name = "node_regression" if labels.kind == "regression" else "node_classification"
        self.start = dataset.graph.start_of(target.node_type)
        self.rows = {split: rows_of(target.split, split) for split in SPLITS[1:]}
        self.num_items = len(self.rows["train"])
        self.seeds_per_step = min(settings.sampler.batch_size, self.num_items)
        self.time = dataset.times[dataset.graph.node_types.index(target.node_type)]
        self.splits = tuple(split for split in SPLITS[2:] if len(self.rows[split]))
        self.metric_names = (*metrics.NAMES[labels.kind], "loss")
        self.head = LabelHead(labels.kind, list(labels.classes))
        self.head.fit(labels.values[self.rows["train"]], settings.task.class_weights)

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        rows = self.rows["train"].index_select(0, items[part])
        values = self.target.labels.values.index_select(0, rows)
        return Request(rows + self.start, (values,), None if self.time is None else self.time[rows])

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        rows = self.rows[split]
        outputs = embed_rows(self.dataset, self.target.node_type, rows, embed)
        values = self.target.labels.values[rows]
        if split == "valid":
            self.head.choose_threshold(outputs, values)
        return self.head.metrics(outputs, values)

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        rows, values = self.rows[split], self.target.labels.values
        scores = self.head.scores(embed_rows(self.dataset, self.target.node_type, rows, embed))
        degree = self.dataset.graph.in_degree(rows + self.start)
        training = values[self.rows["train"]]
        return label_outcomes(self.head, scores.numpy(), values[rows], training, degree, "nodes")

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        target = self.target
        return node_predictions(self.dataset, target.node_type, target.split, self.head, embed)

    def summary(self) -> list[str]:
        sizes = [f"{len(rows):,} {split}" for split, rows in self.rows.items()]
        unused = len(self.target.split) - sum(map(len, self.rows.values()))
        labels = describe_labels(self.target.labels, self.rows["train"])
        timeless = self.time is None and self.dataset.graph.time is not None
        return [
            *[f"Note: {self.target.node_type} has no `time`, so it sees the edges of all times."]
            * timeless,
            f"Label of {self.target.node_type}: {labels}",
            f"Split: {', '.join(sizes)}, {unused:,} unlabelled or unused",
        ]


def embed_rows(
    dataset: Dataset, node_type: str, rows: Tensor, embed: Embed, hidden: bool = False
) -> Tensor:
    """Nodes of one type, each at its own time if the type has times."""
    time = dataset.times[dataset.graph.node_types.index(node_type)]
    nodes = rows + dataset.graph.start_of(node_type)
    return embed(nodes, hidden=hidden, time=None if time is None else time[rows])


def node_predictions(
    dataset: Dataset, node_type: str, split: Tensor, head: LabelHead, embed: Embed
) -> Iterator[pa.Table]:
    """One row for each node of the type. `split` is null for a node outside the three splits."""
    ids = dataset.ids_of(node_type)
    outputs = embed_rows(dataset, node_type, torch.arange(len(ids)), embed)
    for start in range(0, max(1, len(ids)), ROWS_PER_TABLE):
        rows = slice(start, start + ROWS_PER_TABLE)
        columns = head.columns(outputs[rows])
        first = {"id": ids[rows].cast(pa.string()), "prediction": columns.pop("prediction")}
        yield pa.table(first | {"split": split_names(split[rows])} | columns)


def node_embeddings(
    dataset: Dataset, node_type: str, embed: Embed, hidden: bool
) -> Iterator[pa.Table]:
    ids = dataset.ids_of(node_type)
    outputs = embed_rows(dataset, node_type, torch.arange(len(ids)), embed, hidden)
    for start in range(0, max(1, len(ids)), ROWS_PER_TABLE):
        rows = slice(start, start + ROWS_PER_TABLE)
        vectors = pa.FixedSizeListArray.from_arrays(outputs[rows].numpy().ravel(), outputs.shape[1])
        yield pa.table({"id": ids[rows].cast(pa.string()), "embedding": vectors})
