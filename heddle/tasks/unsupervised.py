"""GraphSAGE's unsupervised objective: a node's neighbours against negatives."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import Dataset, Examples, Features
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import Embed, Job, PredictionRequest, Request, Task, TaskState
from heddle.tasks.decoders import LinkHead
from heddle.tasks.label_kinds import LABEL_KINDS, label_head
from heddle.tasks.labels import LabelHead
from heddle.tasks.negatives import LinkBatches, NegativeOptions
from heddle.tasks.outcomes import Metrics, Outcomes


class UnsupervisedTask(Task):
    """Labels never reach the loss. Where there are any, a linear probe measures the embeddings."""

    Options = NegativeOptions
    output = "embeddings.parquet"

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        super().__init__(name, dataset, job, state)
        self.head = (
            LinkHead(**state.head) if state else job.options.make_head(dataset, job.channels)
        )
        self.labels = dataset.examples.labels if dataset.examples else None
        self.measure = (LABEL_KINDS[self.labels.kind] if self.labels else LabelHead).probe_metric
        self.metric_names = (f"probe_{self.measure}",)
        self.baselines: dict[str, Metrics] = {split: {} for split in self.splits}

    @staticmethod
    def fits(name: str, examples: Examples) -> bool:
        return False

    @cached_property
    def batches(self) -> LinkBatches:
        graph = self.dataset.graph
        edges = graph.edge_list()
        forward = torch.tensor([not r.reverse for r in graph.relations], dtype=torch.bool)[edges[1]]
        if not forward.any():
            raise HeddleError("task=unsupervised learns from edges, and this graph has none.")
        time = None
        if graph.time is not None:  # An edge without a time is seen with no timed history.
            time = graph.time[forward].clamp(min=torch.finfo(torch.float64).min / 2)
        return LinkBatches(self.dataset, edges[:, forward], time, self.job)

    @property
    def num_items(self) -> int:
        return self.batches.edges.shape[1]

    @property
    def shuffle_window(self) -> int | None:  # type: ignore[override]
        return self.batches.shuffle_window

    @property
    def seeds_per_step(self) -> int:
        return self.batches.seeds_per_step(self.job.batch_size)

    @property
    def seed_types(self) -> set[str]:
        return set(self.dataset.graph.node_types)

    @property
    def splits(self) -> tuple[str, ...]:
        return super().splits if self.labels else ()

    @property
    def protocol(self) -> str:
        return ""

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        return self.batches.request(items, step, part)

    def summary(self) -> list[str]:
        probe = (
            f"a linear probe on {self.examples.node_type} labels" if self.labels else "no labels"
        )
        lines = [f"Unsupervised: {self.num_items:,} positive pairs; {probe} to measure them"]
        if self.labels and self.examples.time is not None:
            lines.append(
                "Note: the weights learn from edges of all times, so the probe is no forecast."
            )
        return lines

    def measure_untrained(self, embed: Embed) -> None:
        for split, metrics in self.baselines.items():
            name, graph = self.metric_names[0], self.dataset.graph
            metrics[f"untrained_{name}"] = self.outcomes(embed, split).overall()[name]
            number = graph.node_types.index(str(self.examples.node_type))
            nodes = self.examples.nodes[0, self._rows(split)] - graph.type_starts[number]
            if (raw := _raw_inputs(self.dataset.features[number], nodes)) is not None:
                metrics[f"raw_features_{name}"] = self._probe(raw, split).overall()[name]

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        return self.outcomes(embed, split).overall() | self.baselines[split]

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        rows, time = self._rows(split), self.examples.time
        inputs = embed(self.examples.nodes[0, rows], time=None if time is None else time[rows])
        return self._probe(inputs.numpy(), split)

    def _rows(self, split: str) -> Tensor:
        return torch.cat([self.examples.rows["train"], self.examples.rows[split]])

    def _probe(self, inputs: Any, split: str) -> Outcomes:
        labels, rows = self.labels, self.examples.rows[split]
        assert labels is not None
        training = labels.values[self.examples.rows["train"]]
        degree = self.dataset.graph.in_degree(self.examples.nodes[0, rows])
        head = label_head(labels.kind, [*labels.classes])
        head.threshold.fill_(0.5)  # The probe gives probabilities.
        scores = probe(inputs, head, training.numpy())
        found = head.outcomes(scores, labels.values[rows], training, degree, "nodes")

        def renamed(metrics: Metrics) -> Metrics:
            return {self.metric_names[0]: metrics[self.measure]}

        return replace(
            found,
            measure=lambda rows: renamed(found.measure(rows)),
            baseline=lambda rows: renamed(found.baseline(rows)),
            paired=False,
        )

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        for name in self.dataset.graph.node_types:
            for table in self.embeddings(name, PredictionRequest(), embed):
                yield table.add_column(0, "type", pa.repeat(name, len(table)))

    def answer(self, asked: PredictionRequest, embed: Embed) -> Iterator[pa.Table]:
        raise HeddleError("An unsupervised run has only embeddings. Add embeddings=NODE_TYPE")


def probe(inputs: Any, head: LabelHead, training: np.ndarray) -> np.ndarray:
    """Fit a linear model to the first rows, at unit length. Returns what it expects of the rest."""
    from sklearn import linear_model, preprocessing

    inputs = preprocessing.normalize(inputs)
    seen, rest = inputs[: len(training)], inputs[len(training) :]
    if head.has_tags or not head.classes:
        return linear_model.Ridge(0.1).fit(seen, training).predict(rest).reshape(rest.shape[0], -1)
    model = linear_model.LogisticRegression(C=10, max_iter=1000).fit(seen, training)
    probabilities = np.zeros((rest.shape[0], len(head.classes)))
    probabilities[:, model.classes_] = model.predict_proba(rest)
    return probabilities[:, -head.in_channels :]


def _raw_inputs(features: Features, rows: Tensor) -> Any:
    from scipy import sparse

    parts = (
        [] if features.dense is None else [sparse.csr_array(features.dense[rows].float().numpy())]
    )
    if bags := features.tokens:
        arrays = bags.weights.numpy(), bags.tokens.numpy(), bags.ptr.int().numpy()
        parts.append(
            sparse.csr_array(arrays, (len(bags.ptr) - 1, bags.vocabulary_size))[rows.numpy()]
        )
    return sparse.hstack(parts, format="csr") if parts else None
