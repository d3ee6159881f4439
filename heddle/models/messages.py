"""The steps that all layers share: reduce and transform bags, then add them into destinations."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from heddle.data.batch import Reduced
from heddle.data.blocks import Bags, Block
from heddle.models.layer import Layer, LayerShape
from heddle.models.weights import glorot, relation_matmul
from heddle.ops import segment_matmul, segment_reduce
from heddle.ops.add_products import add_products, can_fuse
from heddle.ops.segments import segment_ids

# One node type's input to a layer: a row for each source, or bags that the loader has reduced.
Source = Tensor | Reduced


class Messages(NamedTuple):
    """A row for each bag, and the weights that are still to be applied to it, if any."""

    rows: Tensor
    weight: Tensor | None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """`inputs @ weight + bias`. On the CPU the chosen backend serves as the dense product too."""
    if not inputs.is_cpu:
        return nn.functional.linear(inputs, weight.T, bias)
    ptr = torch.tensor([0, inputs.shape[0]])
    bias = None if bias is None else bias[None]
    return segment_matmul(inputs, ptr, weight[None], bias, backend=backend)


def root_rows(source: Source, bags: Bags) -> Tensor:
    """The destinations' own inputs."""
    if isinstance(source, Reduced):
        return source.roots
    ptr = torch.arange(len(bags.roots) + 1, device=source.device)
    return segment_reduce(source, ptr, bags.roots)


def aggregate(
    source: Source, bags: Bags, weight: Tensor, reduce: str, backend: str
) -> tuple[Messages, Tensor]:
    """`reduce(rows of the bag) @ weight[segment of the bag]` for each bag, and `root_rows`."""
    if isinstance(source, Tensor):
        segments, num_bags = weight.shape[0], bags.bag_ptr.shape[0] - 1
        if reduce != "max" and weight.dim() == 3 and 0 < source.shape[0] * segments < num_bags:
            rows = _transform_first(source, bags, weight, reduce, backend)
            return Messages(rows, None), root_rows(source, bags)
        # Bags and roots together, so that the backward pass makes one gradient and not two.
        rows = segment_reduce(source, *bags.with_roots(), reduce=reduce)
        source = Reduced.of(rows, bags.roots.shape[0])
    return Messages(source.bags, weight), source.roots


def aggregate_types(
    sources: list[Source], block: Block, weights: list[Tensor], reduce: str, backend: str
) -> tuple[list[Messages], list[Tensor]]:
    by_type = zip(sources, block.bags, weights, strict=True)
    parts = [aggregate(*own, reduce, backend) for own in by_type]
    return [messages for messages, _ in parts], [roots for _, roots in parts]


def _transform_first(
    source: Tensor, bags: Bags, weight: Tensor, reduce: str, backend: str
) -> Tensor:
    """Every source for every segment: fewer products where sources are fewer than bags."""
    table = linear(source, weight.transpose(0, 1).flatten(1), None, backend)
    edge_ptr = bags.bag_ptr.index_select(0, bags.ptr)
    index = bags.index.long() * len(weight) + segment_ids(edge_ptr, len(bags.index))
    return segment_reduce(table.view(-1, weight.shape[2]), bags.bag_ptr, index, reduce=reduce)


def transformed(messages: Messages, bags: Bags, backend: str) -> Tensor:
    if messages.weight is None:
        return messages.rows
    ptr = bags.ptr if backend == "grouped" else bags.host_ptr
    return relation_matmul(messages.rows, ptr, messages.weight, backend)


def add_messages(out: Tensor, messages: list[Messages], block: Block, backend: str) -> Tensor:
    """`out` plus the sum of each destination's bags. `out` may be changed in place."""
    by_type = list(zip(messages, block.bags, strict=True))
    if not can_fuse(out, backend):
        rows = torch.cat([transformed(own, bags, backend) for own, bags in by_type])
        return out + segment_reduce(rows, block.dst_ptr, block.dst_bags)
    for own, bags in by_type:
        if own.weight is not None and own.weight.dim() == 3:
            out = add_products(out, bags.dst, own.rows, bags.ptr, own.weight)
        else:
            out = out.index_add_(0, bags.dst.long(), transformed(own, bags, backend))
    return out


def add_roots(out: Tensor, roots: list[Tensor], weights: nn.ParameterList, backend: str) -> Tensor:
    """`out` plus each type's own rows times its weight. `out` may be changed in place."""
    by_type = zip(roots, weights, strict=True)
    if not can_fuse(out, backend):
        return out + torch.cat([linear(rows, weight, None, backend) for rows, weight in by_type])
    numbers = torch.arange(out.shape[0], dtype=torch.int32).split([r.shape[0] for r in roots])
    for (rows, weight), own in zip(by_type, numbers, strict=True):
        out = add_products(out, own, rows, torch.tensor([0, rows.shape[0]]), weight[None])
    return out


def bias_rows(bias: Tensor, block: Block) -> Tensor:
    """Each destination's type's row of `bias`, in a fresh tensor."""
    return torch.cat([row.expand(n, -1) for row, n in zip(bias, block.dst_counts, strict=True)])


def zero_rows(like: Tensor, block: Block) -> Tensor:
    return like.new_zeros(block.degree.shape[0], like.shape[-1])


class TypedLinear(Layer):
    """A weight and a bias for each node type."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        widths, out_channels = shape.in_channels, shape.out_channels
        self.weight = nn.ParameterList(glorot(width, out_channels) for width in widths)
        self.bias = nn.Parameter(torch.zeros(len(widths), out_channels))

    def forward(self, sources: list[Source], block: Block) -> Tensor:
        """Transform the destinations' own rows."""
        return self.of_roots(list(map(root_rows, sources, block.bags)), block)

    def of_roots(self, roots: list[Tensor], block: Block) -> Tensor:
        return add_roots(bias_rows(self.bias, block), roots, self.weight, self.shape.backend)
