"""A drop-in for `torch_geometric.nn.RGCNConv`."""

import torch
from torch import Tensor, nn

from heddle.data.blocks import Bags
from heddle.models.messages import aggregate, linear, segment_ptr
from heddle.models.weights import combine_bases, glorot_, relation_matmul
from heddle.ops import segment_reduce
from heddle.ops.checks import check_index, require
from heddle.ops.edge_bags import group_edges
from heddle.ops.segments import segment_ids


class RGCNConv(nn.Module):
    """`x'_i = x_i @ root + bias + sum_r aggr_{j in N_r(i)} x_j @ weight[r]`.

    The arguments, the call and the `state_dict` are those of PyG's `RGCNConv`. The mean is always
    taken within each relation. `is_sorted` is accepted, and edges may come in any order whatever
    it says. `backend` is that of `segment_matmul`.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        num_relations: int,
        num_bases: int | None = None,
        num_blocks: int | None = None,
        aggr: str = "mean",
        root_weight: bool = True,
        is_sorted: bool = False,
        bias: bool = True,
        *,
        flow: str = "source_to_target",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        require(num_bases is None or num_blocks is None, "choose num_bases or num_blocks, not both")
        require(aggr in ("mean", "add", "sum", "max"), "aggr must be mean, add, sum or max")
        require(flow in ("source_to_target", "target_to_source"), f"there is no flow {flow!r}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.num_relations, self.num_bases, self.num_blocks = num_relations, num_bases, num_blocks
        self.aggr, self.is_sorted, self.flow, self.backend = aggr, is_sorted, flow, backend

        k, k_root = (in_channels, in_channels) if isinstance(in_channels, int) else in_channels
        self.in_channels_l = k
        shape: tuple[int, ...] = (num_bases or num_relations, k, out_channels)
        if num_blocks is not None:
            divides = k % num_blocks == out_channels % num_blocks == 0
            require(divides, "num_blocks must divide in_channels and out_channels")
            shape = (num_relations, num_blocks, k // num_blocks, out_channels // num_blocks)
        self.weight = nn.Parameter(torch.empty(shape))
        self.comp = nn.Parameter(torch.empty(num_relations, num_bases)) if num_bases else None
        self.root = nn.Parameter(torch.empty(k_root, out_channels)) if root_weight else None
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.weight, self.comp, self.root):
            if weight is not None:
                glorot_(weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor | tuple[Tensor | None, Tensor] | None,
        edge_index: Tensor,
        edge_type: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            x: `[N, in_channels]` features, `[N]` node indices for one-hot input, None for
                `arange(in_channels)`, or a (source, destination) pair of those.
            edge_index: `[2, E]`.
            edge_type: `[E]`.

        Returns:
            `[destinations, out_channels]`.
        """
        x_src = x[0] if isinstance(x, tuple) else x
        if x_src is None:
            x_src = torch.arange(self.in_channels_l, device=self.weight.device)
        x_dst = x[1] if isinstance(x, tuple) else x_src
        if not isinstance(edge_index, Tensor) or edge_index.is_sparse or edge_type is None:
            raise ValueError("RGCNConv takes edge_index [2, E] and edge_type [E] as dense tensors")
        require(edge_index.shape == (2, *edge_type.shape), "edge_index must have the shape [2, E]")
        src, dst = edge_index if self.flow == "source_to_target" else edge_index.flip(0)
        sizes = x_src.shape[0], x_dst.shape[0], self.num_relations
        index, bag_ptr, ptr, bag_dst = group_edges(src, dst, edge_type, *sizes)
        messages = self._messages(x_src, Bags(index, bag_ptr, ptr, ptr.cpu(), bag_dst, dst[:0]))
        # Most nodes of a sampled batch have no in-edge, so the messages are added in place.
        out = self._roots(x_dst).to(self.weight.dtype)
        return out.index_add_(0, bag_dst, messages.to(out.dtype))

    def _roots(self, x: Tensor) -> Tensor:
        """The destinations' own term and the bias, in a fresh tensor."""
        if self.root is not None and x.is_floating_point():
            return linear(x, self.root, self.bias, self.backend)
        if self.root is None:
            out = self.weight.new_zeros(x.shape[0], self.out_channels)
        else:
            out = self.root.index_select(0, x)
        return out if self.bias is None else out + self.bias

    def _messages(self, x: Tensor, bags: Bags) -> Tensor:
        weight = self.weight if self.comp is None else combine_bases(self.comp, self.weight)
        reduce = "sum" if self.aggr == "add" else self.aggr
        if x.is_floating_point():
            rows, pending = aggregate(x, bags, weight, reduce, self.backend)
            ptr = segment_ptr(bags, self.backend)
            return rows if pending is None else relation_matmul(rows, ptr, pending, self.backend)
        require(self.num_blocks is None, "block-diagonal weights need floating-point features")
        if not torch.compiler.is_compiling():
            check_index("x", x, self.in_channels_l)
        edge_type = segment_ids(bags.bag_ptr.index_select(0, bags.ptr), bags.index.shape[0])
        rows = edge_type * self.in_channels_l + x.index_select(0, bags.index)
        return segment_reduce(weight.flatten(0, 1), bags.bag_ptr, rows, reduce=reduce)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, num_relations={self.num_relations}"
