"""The base of the tasks on pairs: link prediction, link forecasts and labels on edges."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import TRAIN, Dataset, Features
from heddle.data.graph import Relation
from heddle.data.overlay import Overlay
from heddle.data.stacked import rows_of
from heddle.dataset.prediction_inputs import read_pairs, show_times
from heddle.dataset.readers.pyg_pairs import asking_for_edge_attr, own_edge_attr
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import (
    Case,
    Embed,
    Job,
    PredictionRequest,
    Task,
    TaskState,
    split_names,
    table_spans,
)
from heddle.tasks.edges import audit, edge_columns, edge_hashes, just_before
from heddle.tasks.lookup import find_in_types, moment_of
from heddle.tasks.own_edges import OwnEdges
from heddle.tasks.pair_history import Past
from heddle.tasks.scorers.base import PairScorer, Ranker
from heddle.tasks.scorers.embeddings import EmbeddingScorer
from heddle.tasks.scorers.paths import PathScorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pairs:
    """Some pairs to score."""

    edges: Tensor  # [3, pairs]
    time: Tensor | None  # [pairs] or [2, pairs]: up to when each end may see
    inputs: Features | None  # The pairs' own features,
    rows: Tensor  # and each pair's row of them.
    at: Tensor | None = None  # [pairs]: the time that each is asked at, for the answer to show
    past: Any = None  # In place of their history in the graph, for an explanation.

    def __getitem__(self, chosen: slice | Tensor) -> "Pairs":
        time, at = (None if t is None else t[..., chosen] for t in (self.time, self.at))
        return Pairs(self.edges[:, chosen], time, self.inputs, self.rows[chosen], at)


class PairTask(Task):
    """It reaches the model only through its `scorer`."""

    predicts_links = True
    names_relations = False  # Whether a table of pairs must say which relation each is about.

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        super().__init__(name, dataset, job, state)
        self.scorer: PairScorer = (PathScorer if job.paths else EmbeddingScorer)(dataset, job)
        self.embeds_nodes = self.scorer.embeds_nodes
        self.target = state.target if state else self._target()
        self.relations = tuple(Relation(*parts) for parts in self.target["relations"])
        self._ranker: tuple[float | None, Ranker] | None = None

    def _target(self) -> dict[str, Any]:
        examples = self.examples
        return {
            "relations": list(map(astuple, examples.relations)),
            "columns": examples.columns,
            "timed": examples.time is not None,
        }

    def state(self) -> TaskState:
        """Its `labels` are a hash of each training edge, where the nodes have keys."""
        graph, examples, hashes = self.dataset.graph, self.examples, None
        if graph.node_key is not None:
            trained = edge_hashes(graph, examples, examples.split == TRAIN, self.target["timed"])
            hashes = torch.from_numpy(np.unique(trained.numpy()))
        return TaskState(self.name, self.head.describe(), self.target, labels=hashes)

    def summary(self) -> list[str]:
        return list(audit(self.dataset, self.examples, self.protocol))

    # Scoring given pairs

    def query_edges(self, edges: Tensor) -> Tensor:
        """`[3, edges]` as the model is asked about them."""
        return edges

    @property
    def num_outputs(self) -> int:
        """For each pair."""
        return 1

    @abstractmethod
    def through_head(self, src: Tensor, dst: Tensor, pairs: Pairs) -> Tensor:
        """`[pairs, num_outputs]`, from the rows that the scorer gives for their ends."""

    @torch.no_grad()
    def pair_outputs(self, embed: Embed, pairs: Pairs) -> Iterator[tuple[slice, Tensor]]:
        edges = self.query_edges(pairs.edges)
        for span, src, dst in self.scorer.ends(embed, edges, pairs.time, self.num_outputs):
            yield span, self.through_head(src, dst, pairs[span])

    def example_pairs(self, rows: Tensor) -> Pairs:
        """Some of the examples, as evaluation sees them."""
        examples, time = self.examples, None
        at = None if examples.time is None else examples.time[rows]
        if examples.rolling and at is not None:
            time = just_before(at)
        elif (frozen := self.frozen_times()) is not None:
            time = frozen[examples.nodes[:, rows]]
        inputs = examples.inputs, examples.input_rows_of(rows)
        return Pairs(examples.edges[:, rows], time, *inputs, at)

    def frozen_times(self) -> Tensor | None:
        """When a timed model sees each node where history is frozen: a source just before its
        first held-out edge, as in training, and any other node at the end of that history."""
        examples, graph = self.examples, self.dataset.graph
        if not self.job.timed_model or examples.time is None or graph.time is None:
            return None
        held, times = examples.split > TRAIN, graph.time.max().repeat(graph.num_nodes)
        return times.scatter_reduce_(
            0, examples.nodes[0, held], just_before(examples.time[held]), "amin"
        )

    def asked_pairs(self, asked: PredictionRequest) -> tuple[Pairs, OwnEdges]:
        """The pairs of a question, and what each must not see."""
        asked.allow_only(("pairs", "at"), "this goes without pairs.")
        dataset, relations, columns = self.dataset, self.relations, self.target["columns"]
        readings = asking_for_edge_attr(dataset)
        table = read_pairs(
            asked.pairs, relations, columns, self.names_relations, dataset.find, readings
        )
        edges = dataset.graph.number_edges(relations, table.relation, table.src, table.dst)
        if table.time is not None and asked.at is not None:
            raise HeddleError("at: these pairs have times of their own. Give one or the other.")
        inputs = own_edge_attr(dataset, table.pair_features)
        hidden, time = self.view_of(edges, table.time, asked.at)
        own = OwnEdges(dataset, hidden, self.predicts_links)
        at = table.time
        if at is None and self.target["timed"] and dataset.last_time is not None:
            at = moment_of(dataset, asked.at).expand(edges.shape[1])
        return Pairs(edges, time, inputs, torch.arange(edges.shape[1]), at), own

    def view_of(
        self, edges: Tensor, time: Tensor | None, at: Any
    ) -> tuple[Sequence[Relation], Tensor | None]:
        """The relations under which each pair's own edge is hidden, and up to when each may see.

        A pair must not see itself. With a `time` of its own it sees only what came before, and
        without one its edge is hidden from it under all of the task's relations, as in training.
        """
        until = None if time is None else just_before(time)
        if at is not None:
            until = moment_of(self.dataset, at).expand(edges.shape[1])
        if time is not None and self.target["timed"]:
            return (), until
        return self.relations, until

    # Answering

    def pair_table(self, pairs: Pairs, outputs: Tensor) -> pa.Table:
        ends = edge_columns(self.dataset, pairs.edges)
        return pa.table(ends | {"score": outputs[:, 0].cpu().numpy()})

    def _dated_table(self, pairs: Pairs, outputs: Tensor) -> pa.Table:
        table = self.pair_table(pairs, outputs)
        if pairs.at is None or "time" in table.column_names:
            return table
        return table.append_column("time", show_times(pairs.at.numpy(), self.dataset.readings))

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        """Held-out and unlabelled edges. A training edge is in the graph, and would see itself."""
        rows = (self.examples.split != TRAIN).nonzero().squeeze(1)
        pairs = self.example_pairs(rows)
        for span, outputs in self.pair_outputs(embed, pairs):
            table = self._dated_table(pairs[span], outputs)
            after = table.column_names.index("dst") + 2  # The score or the prediction comes first.
            yield table.add_column(after, "split", split_names(self.examples.split[rows[span]]))

    def answer(self, asked: PredictionRequest, embed: Embed) -> Iterator[pa.Table]:
        if asked.pairs is None:
            return self.best_targets(asked, embed)
        pairs, own = self.asked_pairs(asked)
        outputs = self._outputs_in_views(embed, pairs, own)
        return (self._dated_table(pairs[span], part) for span, part in outputs)

    def _outputs_in_views(
        self, embed: Embed, pairs: Pairs, own: OwnEdges
    ) -> Iterator[tuple[slice, Tensor]]:
        """As `pair_outputs`, with each pair on the graph that it may see."""
        found = [
            (rows[span], part)
            for rows, view in own.views(embed, pairs.edges)
            for span, part in self.pair_outputs(view, pairs[rows])
        ]
        rows, outputs = (torch.cat(parts) for parts in zip(*found, strict=True))
        order = rows.argsort()
        return ((span, outputs[order[span]]) for span in table_spans(len(rows), self.num_outputs))

    def best_targets(self, asked: PredictionRequest, embed: Embed) -> Iterator[pa.Table]:
        """The answer to a question that lists no pairs."""
        raise HeddleError(f"A run of {self.name} scores the pairs of a table. Add pairs=FILE")

    def ranker_at(self, embed: Embed, moment: Tensor | None) -> Ranker:
        """For a trained model. It is kept, so a later question works only on its own sources."""
        key = None if moment is None else float(moment)
        if self._ranker is None or self._ranker[0] != key:
            self._ranker = key, self.scorer.ranker(embed, self.head, moment)
        return self._ranker[1]

    def on(self, overlay: Overlay) -> Self:
        other = super().on(overlay)
        other._ranker = None
        return other

    # Explaining

    def cases(self, asked: PredictionRequest, embed: Embed) -> Iterator[Case]:
        """The pairs of the question, or of only its `ids`. Without pairs, each id's best target."""
        if asked.pairs is None:
            yield from self._best_cases(asked, embed)
            return
        pairs, own = self.asked_pairs(replace(asked, ids=None))
        if asked.ids is not None:
            sources = self._sources(asked)
            pairs = pairs[torch.isin(pairs.edges[0], sources)]
            if len(sources) and not len(pairs.rows):
                raise HeddleError("explain: none of the pairs has one of these ids as its source.")
        for at, edge in enumerate(pairs.edges.T):
            time = None if pairs.time is None else float(pairs.time[at])
            inputs = pairs.inputs and rows_of(pairs.inputs, pairs.rows[at : at + 1])
            ((_, view),) = own.views(embed, edge[:, None])
            yield Case(self, view, edge[::2], time, int(edge[1]), inputs)

    def _sources(self, asked: PredictionRequest) -> Tensor:
        types = sorted({relation.src for relation in self.relations})
        return torch.cat(list(find_in_types(self.dataset, types, asked.ids).values()))

    def moment(self, at: Any) -> Tensor | None:
        """Up to when a question about the best targets sees."""
        return None if at is None else moment_of(self.dataset, at)

    def _best_cases(self, asked: PredictionRequest, embed: Embed) -> Iterator[Case]:
        """Of several relations, the one with the best score."""
        dataset, graph, best = self.dataset, self.dataset.graph, {}
        tables = self.best_targets(replace(asked, top_k=1), embed)
        time = None if (moment := self.moment(asked.at)) is None else float(moment)
        for row in sorted((r for t in tables for r in t.to_pylist()), key=lambda r: r["score"]):
            for relation in (r for r in self.relations if r.name == row["relation"]):
                ends = (relation.src, row["src"]), (relation.dst, row["dst"])
                found = torch.tensor([dataset.find(name, pa.array([id_]))[0] for name, id_ in ends])
                if found.min() >= 0:
                    seeds = found + torch.tensor([graph.start_of(name) for name, _ in ends])
                    number = graph.relations.index(relation)
                    best[int(seeds[0])] = Case(self, embed, seeds, time, number)
        return (best[node] for node in self._sources(asked).tolist() if node in best)

    @torch.no_grad()
    def variant_outputs(
        self,
        case: Case,
        ends: Sequence[Tensor],
        inputs: Features | None = None,
        past: Past | np.ndarray | None = None,
    ) -> Tensor:
        count = len(ends[0])
        rows = torch.arange(count) if inputs else torch.zeros(count, dtype=torch.int64)
        edges = case.edge.repeat(1, count)
        pairs = Pairs(edges, case.times(count), inputs or case.inputs, rows, past=past)
        return self.through_head(ends[0], ends[1], pairs)
