"""The Heterogeneous Graph Transformer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from heddle.data.blocks import Block
from heddle.models.attention import HEADS, AttentionLayer, HeadSettings
from heddle.models.layer import Layer, LayerShape
from heddle.models.messages import TypedLinear, linear, root_rows
from heddle.models.weights import glorot


class SourceMap(nn.Module):
    """The keys or values of one source type: `(h_j W + b) A_r + e_ij U_r` for each head."""

    def __init__(self, width: int, edge_width: int, relations: int, heads: int, out: int) -> None:
        super().__init__()
        self.weight, self.bias = glorot(width, heads * out), nn.Parameter(torch.zeros(heads * out))
        self.relation = nn.Parameter(torch.eye(out).repeat(heads, relations, 1, 1))
        self.edge = glorot(heads, relations, edge_width, out)

    def forward(self) -> tuple[Tensor, Tensor]:
        """As one weight `[heads, relations, width + edge_width, out]`, and one bias."""
        affine = torch.cat([self.weight, self.bias[None]]).unflatten(1, (len(self.relation), -1))
        joined = torch.einsum("khd,hrde->hrke", affine, self.relation)
        return torch.cat([joined[:, :, :-1], self.edge], dim=2), joined[:, :, -1]


class HGTLayer(AttentionLayer):
    """For each head of width `d`, with queries `q_i` and the keys and values of `SourceMap`:

        u_i = sum_j softmax_j(p_r q_i . k_ij / sqrt(d)) v_ij
        h'_i = g (W gelu(u_i) + b) + (1 - g) h_i

    The softmax spans all of a node's in-edges. `W`, `b` and the gate `g` belong to the node's type.
    Where `h_i` has another width than the output, PyG's `HGTConv` drops it with the gate. Here a
    linear map of it is added, so that a node's own features count.

    Hu et al., "Heterogeneous Graph Transformer", 2020.
    """

    def __init__(self, shape: LayerShape, heads: int, channels: int) -> None:
        super().__init__(shape, heads, channels)
        widths, counts, out = shape.in_channels, shape.segments(), shape.out_channels
        sizes = list(zip(widths, shape.edge_channels, counts, strict=True))
        self.query = TypedLinear(replace(shape, out_channels=self.channels))
        self.keys, self.values = (
            nn.ModuleList(SourceMap(*size, heads, self.head_channels) for size in sizes)
            for _ in range(2)
        )
        self.priors = nn.ParameterList(torch.ones(heads, count) for count in counts)
        self.out = TypedLinear(replace(shape, in_channels=(self.channels,) * len(widths)))
        # For each type, the logit of its gate, or else its linear map.
        self.skips = nn.ParameterList(torch.ones(1) if k == out else glorot(k, out) for k in widths)

    def forward(self, sources: list[Tensor], block: Block) -> Tensor:
        roots, counts = list(map(root_rows, sources, block.bags)), block.dst_counts
        found = self.attended(sources, block, self.query.of_roots(roots, block))
        out = self.out.of_roots(list(nn.functional.gelu(found).split(counts)), block)
        return torch.cat(list(map(self._with_skip, out.split(counts), roots, self.skips)))

    def _with_skip(self, out: Tensor, roots: Tensor, skip: Tensor) -> Tensor:
        if skip.dim() == 1:
            return roots.to(out.dtype).lerp(out, skip.sigmoid().to(out.dtype))
        return out + linear(roots, skip, None, self.shape.backend)

    def projections(self, src_type: int) -> tuple[Tensor | None, ...]:
        scale = self.priors[src_type][:, :, None] * self.head_channels**-0.5
        key, key_bias = self.keys[src_type]()
        return key.mT * scale[..., None], *self.values[src_type](), key_bias * scale, None


@dataclass
class HgtSettings(HeadSettings):
    def make_layer(self, shape: LayerShape) -> Layer:
        return HGTLayer(shape, self.heads or HEADS, self.hidden_channels)
