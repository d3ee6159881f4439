"""A relational GNN conditioned on the query, after NBFNet (Zhu et al. 2021).

Nothing is learned for a node. All that it knows of one, apart from paths, is its *profile*: its
features, and how many edges of each relation reach it.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.batch import Needs
from heddle.data.dataset import Dataset, Features
from heddle.data.frontier import Frontier, PathBatch
from heddle.models.base import LayerSettings, ModelShape
from heddle.models.inputs import InputEncoder
from heddle.models.messages import linear
from heddle.ops import segment_matmul, segment_reduce
from heddle.ops.dropout import dropout
from heddle.ops.keys import stream_key
from heddle.ops.paths import path_sums
from heddle.ops.segments import segment_ids
from heddle.runtime.options import setting


@dataclass
class PathSettings(LayerSettings):
    frontier: int = setting(
        2048, "Paths: the most nodes that one hop adds to a query's reach.", least=1, most=10**9
    )

    def check(self) -> None:
        for key in ("history", "ages", "label_input", "output_dropout"):
            if getattr(self, key):
                raise self.error(key, "model=paths goes without this.")

    def model_inputs(self, dataset: Dataset) -> Dataset:
        """Without ids, and without degrees, which would count the edges that a step hides."""
        graph, features = dataset.graph, []
        for name, given in zip(graph.node_types, dataset.features, strict=True):
            dense = given.dense
            if given.has_degrees and dense is not None:
                kept = dense.shape[1] - sum(relation.dst == name for relation in graph.relations)
                dense = dense[:, :kept].contiguous() if kept else None
            features.append(Features(dense, given.tokens))
        return replace(dataset, features=tuple(features))

    def build(self, shape: ModelShape, backend: str) -> Any:
        return PathModel(shape, self, backend)


class _Linear(nn.Linear):
    """On Heddle's own product, which is faster for many narrow rows."""

    def __init__(self, inputs: int, outputs: int, backend: str) -> None:
        super().__init__(inputs, outputs)
        self.backend = backend

    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight.T, self.bias, self.backend)


def _take(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, with a faster gradient."""
    return segment_reduce(table, torch.arange(len(rows) + 1, device=rows.device), rows)


class PathLayer(nn.Module):
    """`h'_v = h_v + relu(norm(W sum(h_u * vector(r, q) for u -r-> v) + U h_v + P profile_v))`"""

    def __init__(self, relations: int, settings: PathSettings, backend: str) -> None:
        super().__init__()
        width, self.residual = settings.hidden_channels, settings.residual
        self.vectors = nn.Parameter(torch.randn(relations, width) * 0.5)
        self.scales = nn.Parameter(torch.randn(relations, width) * 0.3)
        self.matching = nn.Parameter(torch.randn(2, width))
        self.from_query, self.messages, self.own, self.profile = (
            _Linear(width, width, backend) for _ in range(4)
        )
        self.norm = nn.LayerNorm(width) if settings.norm else nn.Identity()

    def relation_vectors(self, query: Tensor, frontier: Frontier) -> Tensor:
        """`[queries, relations, width]`. All queries share what it means that an edge has their own
        relation, or its reverse, and so rare relations learn from common ones."""
        vectors = torch.addcmul(self.vectors, self.scales, self.from_query(query)[:, None])
        asked = torch.stack([frontier.relation, frontier.reverse], dim=1)
        matches = asked[:, None] == torch.arange(len(self.vectors), device=query.device)[:, None]
        return vectors + matches.to(query.dtype) @ self.matching

    def forward(
        self,
        states: Tensor,
        query: Tensor,
        profiles: Tensor,
        frontier: Frontier,
        number: int,
        masks: tuple[float, int],
    ) -> Tensor:
        before, level = frontier.levels[number : number + 2]
        vectors = self.relation_vectors(query, frontier)
        sums = path_sums(states, vectors, frontier.edges, before.rows, level.rows)
        carried, rows = states.index_select(0, level.carried[0]), level.carried[1]
        mixed = self.messages(sums).add_(_take(self.profile(profiles), level.profile))
        out = dropout(self.norm(mixed.index_add_(0, rows, self.own(carried))), *masks, relu=True)
        return out.index_add(0, rows, carried) if self.residual else out


class PathModel(nn.Module):
    """Gives a row for each target of a frontier."""

    # What the trainer and the report ask of any model.
    needs, foreign, edges, label_term = Needs(), False, None, None

    def __init__(self, shape: ModelShape, settings: PathSettings, backend: str) -> None:
        super().__init__()
        width, relations = settings.hidden_channels, len(shape.relations)
        self.dropout, self.backend = settings.dropout, backend
        self.queries = nn.Parameter(torch.randn(relations, width))
        self.counted = nn.Parameter(torch.randn(relations, width) * 0.2)
        encoders = [
            InputEncoder(part, settings.table_width, settings.input_dropout)
            for part in shape.inputs
        ]
        self.encoders = nn.ModuleList(encoders)
        self.has_features = [bool(part.dense or part.vocabulary) for part in shape.inputs]
        self.features = nn.ModuleList(
            _Linear(part.out_channels, width, backend) if has else nn.Identity()
            for part, has in zip(encoders, self.has_features, strict=True)
        )
        self.profile_norm, self.start = nn.LayerNorm(width), _Linear(width, width, backend)
        self.layers: Any = nn.ModuleList(
            PathLayer(relations, settings, backend) for _ in range(settings.num_layers)
        )
        self.hidden = nn.Parameter((torch.rand(width, 2 * width) * 2 - 1) * width**-0.5)
        self.target, self.shift = (_Linear(width, 2 * width, backend) for _ in range(2))
        self.answered = nn.Parameter(torch.randn(2 * width) * 0.1)
        self.weigh = _Linear(width, (2 * width + 1) * shape.out_channels, backend)
        nn.init.normal_(self.weigh.weight, std=0.01)

    def forward(self, batch: PathBatch) -> Tensor:
        """Always in float32: the norms magnify bfloat16's rounding, and the products are small."""
        with torch.autocast(batch.frontier.relation.device.type, enabled=False):
            return self._outputs(batch)

    def _outputs(self, batch: PathBatch) -> Tensor:
        frontier, profiles = batch.frontier, self._profiles(batch)
        query, first = self.queries.index_select(0, frontier.relation), frontier.levels[0]
        # Where no query has an anchor, the model gives what it does for nodes out of reach.
        states = query[: len(first.rows)] + self.start(_take(profiles, first.profile))
        for number, layer in enumerate(self.layers):
            masks = self.dropout * self.training, stream_key("hidden", batch.key, number)
            states = layer(states, query, profiles, frontier, number, masks)
        return self._read_out(states, query, profiles, frontier)

    def _profiles(self, batch: PathBatch) -> Tensor:
        bags, width = batch.frontier.profiles, self.counted.shape[1]
        counts = bags.log_counts.to(self.counted.dtype)
        profiles = segment_reduce(self.counted, bags.ptr, bags.relations, counts)
        if any(batch.inputs):
            by_type = enumerate(zip(batch.inputs, batch.counts, strict=True))
            parts = [
                self.features[t](self.encoders[t](rows, stream_key(batch.key, t), profiles.device))
                if rows
                else profiles.new_zeros(count, width)
                for t, (rows, count) in by_type
            ]
            profiles = profiles + torch.cat(parts)
        return self.profile_norm(profiles).relu()

    def _read_out(
        self, states: Tensor, query: Tensor, profiles: Tensor, frontier: Frontier
    ) -> Tensor:
        """An MLP whose bias and last weights depend on the query."""
        last, answered = frontier.levels[-1], frontier.answered
        ptr, each = last.rows.ptr, self.hidden.expand(len(query), -1, -1)
        hidden = segment_matmul(states, ptr, each, self.shift(query), backend=self.backend)
        hidden = hidden.add_(_take(self.target(profiles), last.profile))
        hidden = hidden.addcmul_(answered[:, None], self.answered).relu_()
        weights = self.weigh(query).view(len(query), hidden.shape[1] + 1, -1)
        out = segment_matmul(hidden, ptr, weights[:, 1:], backend=self.backend)
        return out.addcmul_(answered[:, None], _take(weights[:, 0], segment_ids(ptr, len(out))))
