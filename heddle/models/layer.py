"""What a layer is."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from heddle.data.batch import Needs
from heddle.data.blocks import Block


@dataclass(frozen=True)
class LayerShape:
    """The sizes of one layer. Node types and relations are numbered by their sorted names.

    Args:
        in_channels: The width of each node type's input.
        out_channels: The width of the output, which all types share.
        relations: The source type and destination type of each relation, reverses included. Those
            of one source type are neighbours, in the order of that type's segments.
        edge_channels: For each source type, the width of `Bags.edge_attr`; 0 where it has none.
        backend: To pass to `heddle.ops.segment_matmul`.
    """

    in_channels: tuple[int, ...]
    out_channels: int
    relations: tuple[tuple[int, int], ...]
    edge_channels: tuple[int, ...]
    backend: str = "auto"

    def segments(self, by_relation: bool = True) -> tuple[int, ...]:
        """How many segments each source type has."""
        sources = [source for source, _ in self.relations]
        counts = [sources.count(number) for number in range(len(self.in_channels))]
        return tuple(counts if by_relation else [min(count, 1) for count in counts])


class Layer(nn.Module):
    """One hop of message passing. The model adds the activation, dropout, norm and residual."""

    needs = Needs()

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, sources: list[Any], block: Block) -> Tensor:
        """`[destinations, out_channels]`, with the destinations of each type in turn.

        `sources` has a `[rows, in_channels]` tensor for each node type. If the layer's `needs` name
        a `reduce`, any of them may be `Reduced` bags instead.
        """
        raise NotImplementedError
