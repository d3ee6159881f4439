"""GraphSAGE's unsupervised objective: a node's neighbours against negatives."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import SPLITS, Dataset, Features, Labels, NodeTarget, rows_of
from heddle.errors import HeddleError
from heddle.settings import Settings
from heddle.tasks.base import Embed, Metrics, Request, Task
from heddle.tasks.label_outcomes import label_outcomes
from heddle.tasks.labels import LabelHead
from heddle.tasks.link import link_head
from heddle.tasks.negatives import LinkBatches
from heddle.tasks.node import embed_rows, node_embeddings
from heddle.tasks.outcomes import Outcomes

_PROBE_METRICS = {"regression": "rmse", "multilabel": "micro_f1"}


class UnsupervisedTask(Task):
    """Labels never reach the loss. Where there are any, a linear probe measures the embeddings."""

    name, output = "unsupervised", "embeddings.parquet"

    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self.dataset, graph = dataset, dataset.graph
        edges = graph.edge_list()
        own = torch.tensor([not r.reverse for r in graph.relations], dtype=torch.bool)[edges[1]]
        if not own.any():
            raise HeddleError("task=unsupervised learns from edges, and this graph has none.")
        time = None
        if graph.time is not None:  # An edge without a time is seen with no timed history.
            time = graph.time[own].clamp(min=torch.finfo(torch.float64).min / 2)
        self.batches = LinkBatches(dataset, edges[:, own], time, settings)
        self.num_items, self.shuffle_window = int(own.sum()), self.batches.shuffle_window
        self.seeds_per_step = self.batches.seeds_per_step(settings.sampler.batch_size)
        self.head = link_head(dataset, settings)
        self.target = dataset.target if isinstance(dataset.target, NodeTarget) else None
        self.rows = {s: rows_of(self.target.split, s) for s in SPLITS[1:] if self.target}
        self.splits = tuple(s for s in SPLITS[2:] if len(self.rows.get(s, ())))
        self.measure = _PROBE_METRICS.get(
            self.target.labels.kind if self.target else "", "accuracy"
        )
        self.metric_names = (f"probe_{self.measure}",)
        self.baselines: dict[str, Metrics] = {split: {} for split in self.splits}

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        return self.batches.request(items, step, part)

    def summary(self) -> list[str]:
        probe = f"a linear probe on {self.target.node_type} labels" if self.target else "no labels"
        return [f"Unsupervised: {self.num_items:,} positive pairs; {probe} to measure them"]

    def measure_untrained(self, embed: Embed) -> None:
        for split, metrics in self.baselines.items():
            assert self.target is not None
            name, types = self.metric_names[0], self.dataset.graph.node_types
            metrics[f"untrained_{name}"] = self.outcomes(embed, split).overall()[name]
            features = self.dataset.features[types.index(self.target.node_type)]
            if (raw := _raw_inputs(features, self._rows(split))) is not None:
                metrics[f"raw_features_{name}"] = self._probe(raw, split).overall()[name]

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        return self.outcomes(embed, split).overall() | self.baselines[split]

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        assert self.target is not None
        inputs = embed_rows(self.dataset, self.target.node_type, self._rows(split), embed)
        return self._probe(inputs.numpy(), split)

    def _rows(self, split: str) -> Tensor:
        return torch.cat([self.rows["train"], self.rows[split]])

    def _probe(self, inputs: Any, split: str) -> Outcomes:
        assert self.target is not None
        labels, rows, graph = self.target.labels, self.rows[split], self.dataset.graph
        training, head = (
            labels.values[self.rows["train"]],
            LabelHead(labels.kind, [*labels.classes]),
        )
        degree = graph.in_degree(rows + graph.start_of(self.target.node_type))
        scores = probe(inputs, labels, training.numpy())
        found = label_outcomes(head, scores, labels.values[rows], training, degree, "nodes")

        def renamed(metrics: Metrics) -> Metrics:
            return {self.metric_names[0]: metrics[self.measure]}

        return replace(
            found,
            measure=lambda rows: renamed(found.measure(rows)),
            baseline=lambda: renamed(found.baseline()),
        )

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        for name in self.dataset.graph.node_types:
            for table in node_embeddings(self.dataset, name, embed, hidden=False):
                yield table.add_column(0, "type", pa.repeat(name, len(table)))


def probe(inputs: Any, labels: Labels, training: np.ndarray) -> np.ndarray:
    """Fit a linear model to the first rows, at unit length. Returns the scores of the rest."""
    from sklearn import linear_model, preprocessing

    inputs = preprocessing.normalize(inputs)
    seen, rest = inputs[: len(training)], inputs[len(training) :]
    if labels.kind in _PROBE_METRICS:
        values = (
            linear_model.Ridge(0.1).fit(seen, training).predict(rest).reshape(rest.shape[0], -1)
        )
        return values - 0.5 * (labels.kind == "multilabel")
    model = linear_model.LogisticRegression(C=10, max_iter=1000).fit(seen, training)
    scores = np.zeros((rest.shape[0], len(labels.classes)))
    scores[:, model.classes_] = model.predict_proba(rest)
    return scores[:, 1:] - 0.5 if labels.kind == "binary" else scores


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
