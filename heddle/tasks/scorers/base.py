"""What a task on pairs asks of a model, whether that embeds nodes or follows paths."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor

from heddle.data.dataset import Dataset
from heddle.tasks.base import Head, Job, Request
from heddle.tasks.negatives import LinkBatches
from heddle.tasks.pair_history import PairHead


@dataclass(frozen=True)
class Grid:
    """Each of some sources is scored against each of some candidates, as of one date."""

    sources: Tensor
    candidates: Tensor
    date: Tensor


class LinkSteps(Protocol):
    """The training steps of link prediction. The names are those of `Task`."""

    shuffle_window: int | None
    notes: tuple[str, ...]  # For the task's summary.

    def seeds_per_step(self, batch_size: int) -> int: ...

    def request(self, items: Tensor, step: int, part: slice) -> Request: ...


class Ranker(Protocol):
    """A model as of one time. It keeps what it works out for candidates, for later queries."""

    def for_anchors(
        self, anchors: Tensor, candidates: Tensor | None = None
    ) -> Callable[..., Tensor]:
        """A `ScoreQueries` for queries from these anchors, which passes any further argument to
        the head. Naming all `candidates` here lets them share one pass with the anchors."""


class PairScorer(ABC):
    """`embed` is what `open_inference` gives for the model, and each scorer knows its own kind."""

    forecast_head: ClassVar[type[PairHead]]
    # Whether each node has a vector of its own. Otherwise every query costs a pass of the model.
    embeds_nodes: ClassVar[bool]

    def __init__(self, dataset: Dataset, job: Job) -> None:
        self.dataset, self.job = dataset, job

    @abstractmethod
    def link_head(self, stored: dict[str, Any] | None) -> Head:
        """A new one, or the one that `Head.describe` gave these arguments for."""

    @abstractmethod
    def link_steps(self, batches: LinkBatches, valid: Tensor) -> LinkSteps:
        """`valid` are the `[3, edges]` of validation, which training steps should resemble."""

    @abstractmethod
    def request_pairs(
        self, edges: Tensor, time: Tensor | None, exclude: Tensor, targets: tuple[Any, ...]
    ) -> Request:
        """A step on `[3, edges]`. Its outputs are rows for the sources and then for the
        destinations, or one row for each pair."""

    @abstractmethod
    def request_grids(self, relation: int, grids: list[Grid], targets: tuple[Any, ...]) -> Request:
        """A step whose outputs `forecast_head` turns into the scores of each grid."""

    @abstractmethod
    def ends(
        self, embed: Any, edges: Tensor, time: Tensor | None, width: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Spans of `[3, edges]`, with the rows that a head takes for their two ends.

        `time` is `[edges]` or `[2, edges]`: up to when each end may see. The spans are short
        enough for `width` outputs of each pair.
        """

    @abstractmethod
    def ranker(self, embed: Any, head: Any, time: Tensor | None) -> Ranker:
        """Nodes see up to `time`: a scalar, or for a timed model one for each global id."""
