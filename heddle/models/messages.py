"""The steps that all layers share: reduce and transform bags, then add them into destinations."""

import torch
from torch import Tensor, nn

from heddle.data.batch import Reduced
from heddle.data.sampler import Bags, Block
from heddle.models.weights import glorot, relation_matmul
from heddle.ops import segment_matmul, segment_reduce
from heddle.ops.segments import concatenate, segment_ids

# One node type's input to a layer: a row for each source, or bags that the loader has reduced.
Source = Tensor | Reduced


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """`inputs @ weight + bias` on the chosen backend."""
    ptr = torch.tensor([0, len(inputs)])
    bias = None if bias is None else bias[None]
    return segment_matmul(inputs, ptr, weight[None], bias, backend=backend)


def root_rows(source: Source, bags: Bags) -> Tensor:
    """The destinations' own inputs."""
    if isinstance(source, Reduced):
        return source.roots
    ptr = torch.arange(len(bags.roots) + 1, device=source.device)
    return segment_reduce(source, ptr, bags.roots)


def bag_messages(source: Source, bags: Bags, weight: Tensor, reduce: str, backend: str) -> Tensor:
    """`reduce(rows of the bag) @ weight[segment of the bag]`, one row for each bag."""
    if isinstance(source, Reduced):
        return relation_matmul(source.bags, bags.ptr, weight, backend)
    segments, num_bags = len(weight), len(bags.bag_ptr) - 1
    if reduce != "max" and weight.dim() == 3 and 0 < len(source) * segments < num_bags:
        # Fewer products if every source is transformed for every segment first.
        table = linear(source, weight.transpose(0, 1).flatten(1), None, backend)
        edge_ptr = bags.bag_ptr.index_select(0, bags.ptr.to(source.device, non_blocking=True))
        index = bags.index.long() * segments + segment_ids(edge_ptr, len(bags.index))
        return segment_reduce(table.view(-1, weight.shape[2]), bags.bag_ptr, index, reduce=reduce)
    reduced = segment_reduce(source, bags.bag_ptr, bags.index, reduce=reduce)
    return relation_matmul(reduced, bags.ptr, weight, backend)


def add_into_destinations(messages: list[Tensor], block: Block) -> Tensor:
    """The sum of each destination's bags, from each source type's messages."""
    return segment_reduce(concatenate(messages), block.dst_ptr, block.dst_bags)


class TypedLinear(nn.Module):
    """A weight and a bias for each node type."""

    def __init__(self, in_channels: list[int], out_channels: int, backend: str) -> None:
        super().__init__()
        self.weight = nn.ParameterList(glorot(width, out_channels) for width in in_channels)
        self.bias = nn.Parameter(torch.zeros(len(in_channels), out_channels))
        self.backend = backend

    def forward(self, sources: list[Source], block: Block) -> Tensor:
        """Transform the destinations' own rows."""
        types = zip(sources, block.bags, self.weight, self.bias, strict=True)
        return concatenate(
            [linear(root_rows(x, bags), w, b, self.backend) for x, bags, w, b in types]
        )
