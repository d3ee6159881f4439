"""What a task is: it owns its examples, its steps, its loss, its answers and its stored state."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import pyarrow as pa
import torch
from torch import Tensor, nn

from heddle.data.dataset import SPLITS, Dataset, Examples, Features
from heddle.data.frontier import Frontier, PathLimits
from heddle.data.ids import FEW_ROWS, take
from heddle.data.known_labels import HiddenLabels, KnownLabels
from heddle.data.overlay import Overlay
from heddle.data.placement import HOST
from heddle.runtime.errors import HeddleError, suggest
from heddle.runtime.options import Choice
from heddle.runtime.ranks import ALONE, Ranks
from heddle.tasks.blend import Blend, MemberScores
from heddle.tasks.lookup import existing, find_nodes, moment_of, require_existing
from heddle.tasks.outcomes import Metrics, Outcomes
from heddle.tasks.tree_inputs import TreeInputs

if TYPE_CHECKING:
    import numpy as np

    from heddle.features.pairs.provider import PairReader
    from heddle.tasks.pair_history import PairHistory, Past

LOWER_IS_BETTER = ("loss", "rmse", "mae", "deviance", "probe_rmse")
# Outputs are produced in tables of so many rows, or of fewer where the rows are wide.
ROWS_PER_TABLE = 65_536
VALUES_PER_TABLE = 1 << 23


@dataclass
class TaskOptions(Choice):
    """A task's keys are those of a subclass."""

    prefix: ClassVar[str] = "task."


@dataclass(frozen=True)
class Job:
    """What a task takes from the rest of the settings."""

    options: Any  # An instance of the task's `Options`.
    channels: int  # The model's hidden width.
    batch_size: int
    seed: int = 0
    split_seed: int = 0
    metric: str | None = None
    timed_model: bool = False  # As `LayerSettings.is_timed`.
    ranks: Ranks = ALONE
    label_input: bool = False  # As `LayerSettings.reads_labels`.
    paths: PathLimits | None = None  # For `model=paths`.
    pair_provider: dict[str, Any] | None = None  # The one that an earlier part or run stored.
    has_network: bool = True  # False for `model=trees`.
    pair_features: bool = True
    epoch_size: int | None = None


@dataclass(frozen=True)
class TaskState:
    """What a checkpoint holds of a task, apart from its head's weights."""

    name: str
    head: dict[str, Any]  # The arguments that make the head again.
    target: dict[str, Any] = field(default_factory=dict)  # Names what is predicted.
    # The labelled nodes by id, each with its split. Listed examples also keep time and label.
    ids: pa.Array = field(default_factory=lambda: pa.array([], pa.large_string()))
    split: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int8))
    time: Tensor | None = None
    labels: Tensor | None = None  # A task on pairs keeps a hash of each training edge here.
    known: KnownLabels | None = None  # For a model that reads training labels.
    blend: Blend | None = None


@dataclass(frozen=True)
class PredictionRequest:
    """What a user asks of a trained model, under the names of `heddle-predict`'s keys."""

    ids: Any = None
    at: Any = None
    examples: Any = None
    pairs: Any = None
    top_k: int | None = None
    relation: str | None = None
    candidates: Any = None
    exclude: Any = None
    similar: Any = None
    node_type: str | None = None  # Of the ids of `similar`.

    def allow_only(self, keys: tuple[str, ...], why: str) -> None:
        for key, value in vars(self).items():
            if value is not None and key not in keys:
                raise HeddleError(f"{key}: {why}")


@dataclass(frozen=True)
class Request:
    """One step: the nodes to run the model on, and what the loss compares its outputs with."""

    seeds: Tensor  # Global ids.
    targets: tuple[Any, ...]  # Tensors, or records of them. No ids: they go to the compute device.
    time: Tensor | None = None  # As `NeighborSampler.sample` takes them.
    exclude: Tensor | HiddenLabels | None = None  # The edges or labels that it must not see.
    frontier: Frontier | None = None  # For `model=paths`, whose seeds are the anchors.


class Embed(Protocol):
    def __call__(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Tensor:
        """The model's output for global ids, or with `hidden` that of its last hidden layer.

        With `time`, each node sees only the edges up to its own.
        """

    def on_device(self, nodes: Tensor, time: Tensor | None = None) -> Tensor:
        """The model's output, which need not come to the host."""

    def in_spans(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """The same rows for one of `table_spans` after another, so that they need not all fit in
        memory. The spans share the work of the lower layers."""

    def without(self, edges: Tensor) -> "Embed":
        """The same model, on the graph without `[3, edges]` and their reverses."""


@dataclass(frozen=True)
class Case:
    """One prediction to explain."""

    task: "Task"
    embed: Any  # The model on the graph that it sees, which lacks a pair's own edge.
    seeds: Tensor  # A node, or a pair's source and destination.
    time: float | None  # Up to when it sees.
    relation: int | None = None  # Of a pair.
    inputs: Features | None = None  # One row: a pair's own features.

    @property
    def dataset(self) -> Dataset:
        """The one that it sees. Hiding a pair's edge changes degrees and history."""
        return self.embed.pipeline.dataset

    @property
    def edge(self) -> Tensor:
        """A pair as `[3, 1]`."""
        source, target = self.seeds.tolist()
        return torch.tensor([[source], [self.relation], [target]])

    def times(self, count: int) -> Tensor | None:
        return None if self.time is None else torch.full((count,), self.time, dtype=torch.float64)


class Head(nn.Module):
    """The part of a task that has weights: it turns the model's outputs into answers."""

    in_channels: int
    reads_rates = False  # Whether the model should read history as `models.readout.Rates`.
    fitted_afresh: tuple[str, ...] = ()  # The tensors that a warm start does not take over.

    @property
    def device(self) -> torch.device:
        """The host, for a head without weights."""
        return next((tensor.device for tensor in chain(self.parameters(), self.buffers())), HOST)

    def describe(self) -> dict[str, Any]:
        """The arguments that make it again, as plain JSON values."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, *targets: Any) -> Tensor:
        """Summed over the step's items."""
        raise NotImplementedError


class Task(ABC):
    """With a `state`, the task is that of a trained model. It then fits nothing, and its data set
    needs examples only to be evaluated."""

    Options: ClassVar[type[TaskOptions]] = TaskOptions
    head: Head
    metric_names: tuple[str, ...]  # The first is the report's headline.
    shuffle_window: int | None = None  # As `Loader` takes it.
    output = "predictions.parquet"
    embeds_nodes = True  # Under `model=paths` only a pair has a row, and no node does.
    embeds_hidden = False  # Whether a node's embedding is the last hidden layer, not the output.
    gives_labels = False  # Whether its training labels can be a model's input.
    predicts_links = False  # Whether an answer is about a link under a named relation.
    pair_history: "PairHistory | None" = None  # For a head that reads a pair's earlier links.
    pair_reader: "PairReader | None" = None  # For one that reads pair features.

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        if job.label_input and not self.gives_labels:
            raise HeddleError(
                f"model.label_input=true: task={name} does not learn from labels on nodes, so "
                "there are none to read. Set model.label_input=false."
            )
        self.name, self.dataset, self.job, self.stored = name, dataset, job, state
        self.blend = state.blend if state else None  # Every measure and answer goes through it.

    @staticmethod
    @abstractmethod
    def fits(name: str, examples: Examples) -> bool:
        """Whether `task=auto` should choose this name."""

    # Training

    @cached_property
    def examples(self) -> Examples:
        if self.dataset.examples is None:
            raise HeddleError("This data has no labels. Give it the `predict` entry of training.")
        return self.dataset.examples

    @property
    def num_items(self) -> int:
        """Training items, numbered from 0."""
        return len(self.examples.rows["train"])

    @property
    @abstractmethod
    def seeds_per_step(self) -> int:
        """At most."""

    @property
    def seed_types(self) -> set[str]:
        return set(self.examples.node_types)

    @abstractmethod
    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        """For one rank's `part` of the step's items. How they are parted must change no loss."""

    def state(self) -> TaskState:
        return TaskState(self.name, self.head.describe())

    @abstractmethod
    def summary(self) -> list[str]:
        """Lines on the labels and splits, for the user to read before training."""

    # Trees

    @property
    def has_trees(self) -> bool:
        """Whether it can fit trees."""
        return False

    @property
    def wants_trees(self) -> bool:
        """Whether `model.trees=auto` gives it any."""
        return False

    def fit_trees(
        self, embed: Any, splits: tuple[str, ...] = ("train",), like: Blend | None = None
    ) -> Blend:
        """Trees alone. One rank calls this, so it may read `embed.pipeline` but never run the GNN.

        Without `like`, validation ends the boosting. With it, the trees keep its columns and size.
        """
        raise NotImplementedError

    def with_blend(self, blend: Blend | None) -> Self:
        other = copy.copy(self)
        other.blend = blend
        return other

    def member_scores(self, embed: Embed, blend: Blend, split: str) -> MemberScores:
        """For trying other weights of `blend`. A member that has none in it is not asked for."""
        return MemberScores(self, embed, split)

    # Measuring

    @property
    def splits(self) -> tuple[str, ...]:
        """Which of valid and test have anything in them."""
        return tuple(split for split in SPLITS[2:] if len(self.examples.rows[split]))

    @property
    def default_metric(self) -> str:
        """The one that picks the best checkpoint, unless `trainer.metric` is set."""
        return self.metric_names[0]

    @property
    def protocol(self) -> str:
        """How the metrics come about, where there is a choice."""
        return self.examples.protocol

    @property
    def threshold(self) -> float | None:
        """The probability above which a label is predicted, where there is one."""
        return None

    @abstractmethod
    def evaluate(self, embed: Embed, split: str) -> Metrics: ...

    def validate(self, embed: Embed) -> Metrics:
        """Between epochs. If it `validates_on_sample`, this is quicker than `evaluate`."""
        return self.evaluate(embed, "valid")

    @property
    def validates_on_sample(self) -> bool:
        return False

    def keep_outputs(self, pipeline: Any) -> None:  # noqa: B027
        """Called once the weights are final, for a task that can then save itself passes."""

    @abstractmethod
    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        """The same results item by item. Unlike `evaluate`, this never tunes the head."""

    def for_weighing(self) -> tuple["Task", int | None]:
        """For the report's many validation passes: the task, and its rows if it leaves some out."""
        return self, None

    def measure_untrained(self, embed: Embed) -> None:  # noqa: B027
        """Called before the first step, for a task that reports such a baseline."""

    # Answering

    @abstractmethod
    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        """What training writes."""

    @abstractmethod
    def answer(self, asked: PredictionRequest, embed: Embed) -> Iterator[pa.Table]:
        """What a trained model gives."""

    def on(self, overlay: Overlay) -> Self:
        """A trained model's task, to answer one question on its graph with new rows."""
        other = copy.copy(self)
        other.dataset = overlay
        return other

    def embeddings(
        self, node_type: str, asked: PredictionRequest, embed: Embed
    ) -> Iterator[pa.Table]:
        dataset, types = self.dataset, self.dataset.graph.node_types
        if not self.embeds_nodes:
            raise HeddleError(
                f"embeddings={node_type}: under model=paths a node's state depends on the query, "
                "so it has no embedding. Train model=rgcn for those."
            )
        if not self.job.has_network:
            raise HeddleError(f"embeddings={node_type}: model=trees has none. Train model=rgcn.")
        if node_type not in types:
            raise HeddleError(
                f"embeddings={node_type}: there is no such node type. {suggest(node_type, types)}"
            )
        asked.allow_only(("ids", "at"), "embeddings go only with ids and at.")
        nodes = find_nodes(dataset, node_type, asked.ids)
        time = dataset.time_of(node_type, nodes)
        if asked.at is not None:
            moment = moment_of(dataset, asked.at)
            nodes = existing(dataset, node_type, nodes, moment) if asked.ids is None else nodes
            require_existing(dataset, node_type, nodes, time := moment.expand(len(nodes)))
        for rows, outputs in embed.in_spans(nodes, hidden=self.embeds_hidden, time=time):
            vectors = pa.FixedSizeListArray.from_arrays(outputs.numpy().ravel(), outputs.shape[1])
            yield pa.table({"id": ids_column(dataset, nodes[rows]), "embedding": vectors})

    # Explaining

    def cases(self, asked: PredictionRequest, embed: Embed) -> Iterator[Case]:
        """One at a time, with the times and the graph that `answer` gives the same question."""
        raise HeddleError(f"explain: a run of task={self.name} has no prediction to explain.")

    def variant_outputs(
        self,
        case: Case,
        ends: Sequence[Tensor],
        inputs: Features | None = None,
        past: "Past | np.ndarray | None" = None,
    ) -> Tensor:
        """`[variants, outputs]`, from the model's rows for each seed under some variants of a case.
        `inputs` and `past` are a pair's own features and history, where those vary too."""
        return ends[0]

    def variant_scores(
        self, outputs: Callable[[], Tensor], inputs: Callable[[], TreeInputs]
    ) -> Tensor:
        """The whole model's, from what gives the `variant_outputs` and the variants' columns."""
        return outputs()

    def explained(self, scores: Tensor) -> tuple[Tensor, str | None]:
        """The number of each row that an explanation follows, and any class that it is about."""
        return scores[:, 0].double(), None


def table_spans(count: int, width: int = 1) -> Iterator[slice]:
    """At least one, so that an empty answer still has its columns."""
    size = max(1, min(ROWS_PER_TABLE, VALUES_PER_TABLE // width))
    return (slice(at, at + size) for at in range(0, max(1, count), size))


def ids_column(dataset: Dataset, nodes: Tensor) -> pa.Array:
    ids = dataset.ids_at(nodes)
    return pa.array(ids.to_pylist(), pa.string()) if len(ids) <= FEW_ROWS else ids.cast(pa.string())


@cache
def _split_names() -> pa.Array:
    return pa.array([None, *SPLITS[1:]], pa.string())


def split_names(split: Tensor) -> pa.Array:
    """Null for a row outside the three splits."""
    return take(_split_names(), split.numpy())
