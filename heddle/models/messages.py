"""The steps that all layers share: reduce and transform bags, then add them into destinations."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.batch import Reduced
from heddle.data.blocks import Bags, Block
from heddle.models.layer import Layer, LayerShape
from heddle.models.weights import RelationWeights, glorot, listed, relation_matmul
from heddle.ops import segment_matmul, segment_reduce
from heddle.ops.segments import segment_ids
from heddle.ops.sum_products import sum_products
from heddle.ops.term_types import Term

# One node type's input to a layer: a row for each source, or bags that the loader has reduced.
Source = Tensor | Reduced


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
    source: Tensor, bags: Bags, weight: Tensor, reduce: str, backend: str
) -> tuple[Tensor, Tensor | None]:
    """A reduced row for each bag, and `weight` if that is still to be applied to the rows."""
    if _is_linear(weight, reduce) and _has_few_sources(source, bags, weight):
        return _transform_first(source, bags, weight, reduce, backend), None
    return segment_reduce(source, bags.bag_ptr, bags.index, reduce=reduce), weight


def _is_linear(weight: Tensor, reduce: str) -> bool:
    return reduce != "max" and weight.dim() == 3


def _has_few_sources(source: Tensor, bags: Bags, weight: Tensor) -> bool:
    if torch.compiler.is_compiling():  # The number of bags is not known yet.
        return False
    return 0 < source.shape[0] * weight.shape[0] < bags.bag_ptr.shape[0] - 1


def _transform_first(
    source: Tensor, bags: Bags, weight: Tensor, reduce: str, backend: str
) -> Tensor:
    """Every source for every segment: fewer products where sources are fewer than bags."""
    table = linear(source, weight.transpose(0, 1).flatten(1), None, backend)
    edge_ptr = bags.bag_ptr.index_select(0, bags.ptr)
    index = bags.index.long() * len(weight) + segment_ids(edge_ptr, len(bags.index))
    return segment_reduce(table.view(-1, weight.shape[2]), bags.bag_ptr, index, reduce=reduce)


def segment_ptr(bags: Bags, backend: str) -> Tensor:
    return bags.ptr if backend == "grouped" else bags.host_ptr


def message_term(rows: Tensor, weight: Tensor | None, bags: Bags, backend: str) -> Term:
    """From a row for each bag. `sum_products` takes no diagonal blocks, so those apply here."""
    ptr = segment_ptr(bags, backend)
    if weight is not None and weight.dim() != 3:
        rows, weight = relation_matmul(rows, ptr, weight, backend), None
    return Term(rows, weight, ptr=ptr, dst=bags.dst)


def root_terms(sources: Sequence[Source], block: Block, weights: Iterable[Tensor]) -> list[Term]:
    return [
        Term(source.roots, weight) if isinstance(source, Reduced) else Term(source, weight, b.roots)
        for source, b, weight in zip(sources, block.bags, weights, strict=True)
    ]


def bag_terms(
    sources: Sequence[Source], block: Block, weights: list[Tensor], reduce: str, backend: str
) -> list[Term]:
    """`aggregate` for each source type. Where it can, `sum_products` reduces the bags itself."""
    terms = []
    for source, bags, weight in zip(sources, block.bags, weights, strict=True):
        if isinstance(source, Reduced):
            terms.append(message_term(source.bags, weight, bags, backend))
        elif bags.products:
            terms += _segment_terms(source, bags, weight, reduce == "mean")
        elif not _is_linear(weight, reduce) or (
            source.requires_grad and _has_few_sources(source, bags, weight)
        ):
            messages = aggregate(source, bags, weight, reduce, backend)
            terms.append(message_term(*messages, bags, backend))
        else:
            entries = bags.index, bags.bag_ptr, reduce == "mean"
            terms.append(Term(source, weight, *entries, segment_ptr(bags, backend), bags.dst))
    return terms


def _segment_terms(source: Tensor, bags: Bags, weight: Tensor, mean: bool) -> Iterator[Term]:
    """A term for each segment that has bags, from its product where there is one."""
    for segment, (first, last) in enumerate(pairwise(bags.host_ptr.tolist())):
        if first < last:
            product, ends = bags.products[segment], bags.bag_ptr[first : last + 1]
            rows, own = (source, weight[segment, None]) if product is None else (product, None)
            index, ptr = bags.index[ends[0] : ends[-1]], torch.tensor([0, last - first])
            yield Term(rows, own, index, ends - ends[0], mean, ptr, bags.dst[first:last])


def bias_rows(bias: Tensor, block: Block) -> Tensor:
    """Each destination's type's row of `bias`, in a fresh tensor."""
    return torch.cat([row.expand(n, -1) for row, n in zip(bias, block.dst_counts, strict=True)])


class TypedLinear(Layer):
    """A weight and a bias for each node type."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        widths, out_channels = shape.in_channels, shape.out_channels
        self.weight = nn.ParameterList(glorot(width, out_channels) for width in widths)
        self.bias = nn.Parameter(torch.zeros(len(widths), out_channels))

    def forward(
        self, sources: list[Source], block: Block, messages: Sequence[Term] = (), **options: Any
    ) -> Tensor:
        """Transform the destinations' own rows, and add any `messages`. The `options` are those of
        `sum_products`."""
        return self._sum(root_terms(sources, block, listed(self.weight)), messages, block, options)

    def of_roots(self, roots: Sequence[Tensor], block: Block) -> Tensor:
        return self._sum(list(map(Term, roots, self.weight)), (), block, {})

    def _sum(
        self, roots: list[Term], messages: Sequence[Term], block: Block, options: dict[str, Any]
    ) -> Tensor:
        width, backend = self.shape.out_channels, self.shape.backend
        return sum_products(roots, messages, block, width, self.bias, backend=backend, **options)


class SumLayer(Layer):
    """A root transform and messages, in one call of `sum_products`.

    The model hands it the terms of the edges' inputs, and the residual, to add in the same call.
    """

    root: TypedLinear
    weights: RelationWeights

    def forward(
        self,
        sources: list[Source],
        block: Block,
        edges: Sequence[Term] = (),
        residual: bool = False,
    ) -> Tensor:
        needs = self.needs
        assert needs.reduce
        messages = bag_terms(sources, block, self.weights(), needs.reduce, self.shape.backend)
        options = {"edges": edges, "residual": residual, "by_degree": not needs.by_relation}
        return self.root.forward(sources, block, messages, **options)
