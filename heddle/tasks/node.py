"""Classification and regression on the nodes of one type, forecasts included."""

import copy
import logging
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import UNUSED, Dataset, Examples
from heddle.data.ids import IdIndex
from heddle.data.known_labels import HiddenLabels, KnownLabels
from heddle.data.overlay import Overlay
from heddle.dataset.prediction_inputs import read_examples, show_times
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import (
    Case,
    Embed,
    Job,
    PredictionRequest,
    Request,
    TaskState,
    ids_column,
    split_names,
)
from heddle.tasks.label_kinds import label_head
from heddle.tasks.labelled import LabelledTask, ScoreSpans
from heddle.tasks.lookup import find_nodes, moment_of, require_existing
from heddle.tasks.own_labels import WithoutOwnLabels
from heddle.tasks.tree_inputs import Subjects

log = logging.getLogger(__name__)


class NodeTask(LabelledTask):
    embeds_hidden = gives_labels = True
    _active_at: Callable[[float], pa.Array] | None = None

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        super().__init__(name, dataset, job, state)
        self.head = self.labels = label_head(**state.head) if state else self.fitted_labels()
        target = state.target if state else self._target()
        self.node_type, self.listed = target["node_type"], target["listed"]
        self.timed = target["timed"]  # Whether listed examples have times.
        self.unit = "examples" if self.listed else "nodes"

    @staticmethod
    def fits(name: str, examples: Examples) -> bool:
        is_amount = examples.labels is not None and not examples.labels.classes
        return examples.node_type is not None and is_amount == (name == "node_regression")

    def _target(self) -> dict[str, Any]:
        examples = self.examples
        return {
            "node_type": examples.node_type,
            "listed": examples.listed,
            "timed": self.is_forecast,
        }

    @property
    def seeds_per_step(self) -> int:
        return min(self.job.batch_size, self.num_items)

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        hidden, most = None, max(1, self.num_items // 2)
        if self.job.label_input:
            # A step that hid all of the labels would never learn to read them. So it takes at most
            # half of the items, and repeats those to keep its size.
            hidden, items = HiddenLabels(items[:most]), items[torch.arange(len(items)) % most]
        rows, time = self.rows_of_step(items[part], step), self.examples.time
        return Request(
            self.examples.nodes[0].index_select(0, rows),
            (self.values.index_select(0, rows), *self.weights_of(rows)),
            None if time is None else time.index_select(0, rows),
            hidden,
        )

    def _blind(self, embed: Embed) -> Embed:
        return WithoutOwnLabels(embed) if self.job.label_input else embed

    def output_spans(self, embed: Embed, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        nodes, time = self.examples.nodes[0, rows], self.examples.time
        return self._blind(embed).in_spans(nodes, time=None if time is None else time[rows])

    def subjects(self, rows: Tensor) -> Subjects:
        time = self.examples.time
        return Subjects(self.examples.nodes[:, rows], None if time is None else time[rows])

    def state(self) -> TaskState:
        examples, rows = self.examples, self.examples.split > UNUSED
        return TaskState(
            self.name,
            self.head.describe(),
            self._target(),
            self.dataset.all_ids.take(examples.nodes[0, rows].numpy()),
            examples.split[rows],
            examples.time[rows] if self.timed and examples.time is not None else None,
            self.values[rows] if self.listed else None,
            KnownLabels.of(self.dataset) if self.job.label_input else None,
        )

    def summary(self) -> list[str]:
        examples, lines = self.examples, []
        if examples.time is None and self.dataset.graph.time is not None:
            lines.append(
                f"Note: {self.node_type} has no `time`, so it sees the edges of all times."
            )
        unused = int((examples.split == UNUSED).sum())
        sizes = [f"{len(rows):,} {split}" for split, rows in examples.rows.items()]
        return [
            *lines,
            f"Label of {self.node_type}: {self.describe_labels()}",
            f"Split: {', '.join(sizes)}, {unused:,} unlabelled or unused",
            *[f"Protocol: {self.protocol}"] * bool(self.protocol),
        ]

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        """Every example of a forecast, and otherwise every node."""
        if self.timed:
            used = self.examples.split > UNUSED
            stored = torch.where(used, used.cumsum(0) - 1, -1).numpy()
            nodes, scores = self.examples.nodes[0], self.score_spans(embed, torch.arange(len(used)))
            return self._tables(embed, nodes, self.examples.time, stored=stored, spans=scores)
        return self.answer(PredictionRequest(), embed)

    def answer(self, asked: PredictionRequest, embed: Embed) -> Iterator[pa.Table]:
        dataset, why = self.dataset, f"a run of {self.name} scores nodes, by ids or examples."
        asked.allow_only(("ids", "at", "examples"), why)
        time = None
        if asked.examples is None:
            nodes = find_nodes(dataset, self.node_type, asked.ids)
        else:
            asked.allow_only(("examples", "at"), "give the ids here or in `examples`, not both.")
            found, times = read_examples(
                asked.examples, self.node_type, dataset.find, dataset.readings
            )
            nodes = torch.from_numpy(found).long() + dataset.graph.start_of(self.node_type)
            time = None if times is None else torch.from_numpy(times)
        nodes = self._only_asked(nodes, asked)
        born = dataset.time_of(self.node_type, nodes)
        if time is not None and asked.at is not None:
            raise HeddleError("at: these examples have times of their own. Give one or the other.")
        if time is None and (self.timed or asked.at is not None):
            moment = moment_of(dataset, asked.at)
            if born is not None and asked.ids is None and asked.examples is None:
                nodes = nodes[born <= moment]
            if self._active_at:
                nodes = self._only_active(nodes, self._active_at(float(moment)))
            time = torch.from_numpy(moment.numpy().repeat(nodes.shape[0]))
        if time is not None:
            require_existing(dataset, self.node_type, nodes, time)
        return self._tables(embed, nodes, time, born)

    def among(self, active_at: Callable[[float], pa.Array]) -> Self:
        """A copy that leaves out all but the ids which are active at the time asked."""
        _ = self._memory  # So that each copy need not make it again.
        other = copy.copy(self)
        other._active_at = active_at
        return other

    def _only_active(self, nodes: Tensor, ids: pa.Array) -> Tensor:
        kept = _part(nodes, IdIndex(ids).find(self.dataset.ids_at(nodes)) >= 0)
        if left_out := len(nodes) - len(kept):
            log.warning(
                "Note: `active_within` leaves out %s of %s %s nodes. To score one, name its id.",
                *(f"{left_out:,}", f"{len(nodes):,}", self.node_type),
            )
        return kept

    def _only_asked(self, nodes: Tensor, asked: PredictionRequest) -> Tensor:
        """Those that meet `predict.for`. One that was named and does not is refused."""
        if not self.dataset.keys or (kept := self.dataset.is_asked(nodes)).all():
            return nodes
        if asked.ids is None and asked.examples is None:
            return nodes[kept]
        raise HeddleError(
            f"The {self.node_type} {self.dataset.ids_at(nodes[~kept])[0].as_py()!r} does not meet "
            f"predict.for ({(~kept).sum():,} such ids), so the model has learned from none like "
            "it. Remove it, or train without `for`."
        )

    def cases(self, asked: PredictionRequest, embed: Embed) -> Iterator[Case]:
        asked.allow_only(("ids", "at"), f"a run of {self.name} explains nodes, by their ids.")
        nodes = self._only_asked(find_nodes(self.dataset, self.node_type, asked.ids), asked)
        time = self.dataset.time_of(self.node_type, nodes)
        if self.timed or asked.at is not None:
            time = moment_of(self.dataset, asked.at).expand(len(nodes))
            require_existing(self.dataset, self.node_type, nodes, time)
        for row, node in enumerate(nodes):
            yield Case(self, embed, node[None], None if time is None else float(time[row]))

    def embeddings(
        self, node_type: str, asked: PredictionRequest, embed: Embed
    ) -> Iterator[pa.Table]:
        return super().embeddings(node_type, asked, self._blind(embed))

    def _tables(
        self,
        embed: Embed,
        nodes: Tensor,
        time: Tensor | None,
        born: Tensor | None = None,
        stored: np.ndarray | None = None,
        spans: ScoreSpans | None = None,
    ) -> Iterator[pa.Table]:
        """`split` and `label` are those that an example had in training, and otherwise null.

        `stored` is each one's row among the stored examples, where that need not be looked up.
        `spans` are their scores, where those are at hand.
        """
        state, seen_at = self._state, born if time is None else time
        outputs = partial(self._blind(embed).in_spans, nodes, time=seen_at)
        subjects = Subjects(_part(nodes, None), seen_at)
        for rows, scores in spans or self.blended(embed, subjects, outputs):
            some, times = _part(nodes, rows), None if seen_at is None else _part(seen_at, rows)
            known = self._remembered(some, times) if stored is None else stored[rows]
            columns = self.labels.columns(scores)
            table = {"id": ids_column(self.dataset, some)}
            if times is not None:
                table["time"] = show_times(times.numpy(), self.dataset.readings)
            split = split_names(_at(state.split, known))
            if state.labels is not None:
                table |= {"split": split, "label": self._stored_labels(state.labels, known)}
            table |= {"prediction": columns.pop("prediction"), "split": split}
            if self.labels.positive is not None and (self.listed or seen_at is not None):
                table["probability"] = columns[f"probability_{self.labels.positive}"]
            yield pa.table(table | columns)

    def _stored_labels(self, labels: Tensor, rows: np.ndarray) -> pa.Array:
        """Null where the row is -1."""
        shown = self.labels.shown(torch.from_numpy(labels.numpy()[np.maximum(rows, 0)]))
        if (absent := rows < 0).all():
            return pa.nulls(len(rows), shown.type)
        return shown.take(pa.array(np.arange(len(rows)), mask=absent))

    @cached_property
    def _state(self) -> TaskState:
        return self.stored or self.state()

    @cached_property
    def _memory(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys of the stored examples in ascending order, and the row of each."""
        state = self._state
        nodes = self.dataset.find(self.node_type, state.ids)
        keys = _keys(nodes, None if state.time is None else state.time.numpy())
        order = keys.argsort(kind="stable")
        return keys[order], order

    @cached_property
    def _stored_ids(self) -> IdIndex:
        return IdIndex(self._state.ids)

    def on(self, overlay: Overlay) -> Self:
        """Old nodes keep their numbers, so `_memory` holds unless a new one was an example."""
        _ = self._memory
        other = super().on(overlay)
        if overlay.adds_any(self.node_type, self._stored_ids):
            del other._memory
        return other

    def with_threshold(self, probability: float) -> Self:
        _ = self._memory  # So that each copy need not make it again.
        return super().with_threshold(probability)

    def _remembered(self, nodes: Tensor, time: Tensor | None) -> np.ndarray:
        """Each example's row among the stored ones, or -1."""
        keys, rows = self._memory
        local = nodes.numpy() - self.dataset.graph.start_of(self.node_type)
        wanted = _keys(local, time.numpy() if self.timed and time is not None else None)
        at = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
        return np.where(keys[at] == wanted, rows[at], -1)


def _part(values: Tensor, index: Any) -> Tensor:
    """`values[index]`, in a fraction of the time that torch takes on a few rows."""
    return torch.from_numpy(values.numpy()[index])


def _keys(nodes: np.ndarray, time: np.ndarray | None) -> np.ndarray:
    """NumPy orders complex numbers as pairs."""
    return nodes if time is None else nodes + 1j * time


def _at(split: Tensor, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(np.where(rows < 0, UNUSED, split.numpy()[rows]).astype(np.int8))
