"""What `sum_products` and `attend` take."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

Optionals = Sequence[Tensor | None]


class Term(NamedTuple):
    """Bags of rows, each of which is summed, multiplied and added to one row of the output.

    For a *root* term, each bag is one row, there is one weight, and the destinations follow those
    of the root term before it.
    """

    rows: Tensor  # [rows, k]; a row for each bag, unless there is an `index`
    weight: Tensor | None  # [segments, k, m], or for roots [k, m]; None if `rows` are messages
    index: Tensor | None = None  # type: ignore[assignment]  # [entries], of `rows`
    bag_ptr: Tensor | None = None  # int64 [bags + 1], each bag's entries; None for one each
    mean: bool = False
    ptr: Tensor | None = None  # int64 [segments + 1], each segment's bags
    dst: Tensor | None = None  # int32 [bags], ascending within a segment

    @property
    def bags(self) -> int:
        if self.dst is not None:
            return self.dst.shape[0]
        return (self.rows if self.index is None else self.index).shape[0]


class Terms(NamedTuple):
    """All that one call adds up."""

    roots: Sequence[Term]  # They cover the output, or there are none.
    messages: Sequence[Term]
    edges: Sequence[Term]  # A second term for the bags of each of `messages`, or none.
    bias: Tensor | None  # [roots, m]
    residual: bool  # Each root's row is also added as it is.
    to: "Destinations"
    by_degree: bool  # The messages are divided by their destination's degree.
    backend: str
    low: bool  # The products may round their factors to bfloat16.

    @property
    def each(self) -> tuple[Term, ...]:
        return *self.roots, *self.messages, *self.edges


class Gradients(NamedTuple):
    """The lists have an entry for each of `Terms.each`."""

    weights: Optionals
    bags: Optionals  # [bags, k], of each bag's sum; None where it was not wanted
    bias: Tensor | None


class Destinations(Protocol):
    """As in `Block`. The bags are those of all messages, end to end."""

    @property
    def dst_ptr(self) -> Tensor: ...
    @property
    def dst_bags(self) -> Tensor: ...
    @property
    def degree(self) -> Tensor: ...


class Attending(NamedTuple):
    """What one source type gives `attend`. `width` is that of a row and an `edge_attr` together."""

    rows: Tensor  # [rows, k]
    edge_attr: Tensor | None  # [entries, width - k]
    key: Tensor  # [heads, segments, channels, width], or without channels if no query scales it
    value: Tensor  # [heads, segments, width, channels]
    value_bias: Tensor | None  # [heads, segments, channels]
    query_shift: Tensor  # [heads, segments, channels]
    shift: Tensor | None  # [heads, segments]
    # As in `Term`.
    index: Tensor  # type: ignore[assignment]
    bag_ptr: Tensor
    ptr: Tensor
    dst: Tensor


DIFFERENTIABLE = Attending._fields.index("index")  # The fields before this one.
