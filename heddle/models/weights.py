"""The three forms of R-GCN's relation weights: full, basis and block-diagonal."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from heddle.ops import segment_matmul


def glorot_(weight: Tensor) -> Tensor:
    """Glorot's uniform initialisation over the last two axes, as PyG does it."""
    bound = math.sqrt(6 / max(1, weight.shape[-2] + weight.shape[-1]))
    return nn.init.uniform_(weight, -bound, bound)


def glorot(*shape: int) -> nn.Parameter:
    return nn.Parameter(glorot_(torch.empty(shape)))


def listed(weights: nn.ParameterList) -> list[Any]:
    """`list(weights)`, which takes several times as long."""
    return list(weights._parameters.values())


def combine_bases(comp: Tensor, bases: Tensor) -> Tensor:
    """`W_r = sum_b comp[r, b] * bases[b]`, from `[R, B]` and `[B, K, M]`."""
    return (comp @ bases.flatten(1)).view(len(comp), *bases.shape[1:])


def relation_matmul(inputs: Tensor, ptr: Tensor, weight: Tensor, backend: str) -> Tensor:
    """`segment_matmul` with `[R, K, M]` weights, or with `[R, blocks, k, m]` diagonal blocks."""
    if weight.dim() == 3:
        return segment_matmul(inputs, ptr, weight, backend=backend)
    # Each (block, relation) pair is a segment, so the zeros off the diagonal never exist.
    rows, (_, blocks, k, m) = inputs.shape[0], weight.shape
    starts = ptr[:-1] + rows * torch.arange(blocks, device=ptr.device)[:, None]
    out = segment_matmul(
        inputs.reshape(rows, blocks, k).transpose(0, 1).reshape(-1, k),
        torch.cat([starts.flatten(), ptr[-1:] * blocks]),
        weight.transpose(0, 1).reshape(-1, k, m),
        backend=backend,
    )
    return out.view(blocks, rows, m).transpose(0, 1).reshape(rows, blocks * m)


class RelationWeights(nn.Module):
    """Each source type's weights, one for each of its relations.

    Source types of equal width share their bases. Diagonal blocks are used where both widths
    divide into them, and full weights elsewhere.
    """

    def __init__(
        self,
        in_channels: tuple[int, ...],
        out_channels: int,
        relation_counts: tuple[int, ...],
        num_bases: int | None = None,
        num_blocks: int | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.has_bases = in_channels, bool(num_bases)
        self.bases = nn.ParameterDict()
        self.by_type = nn.ParameterList()
        for width, count in zip(in_channels, relation_counts, strict=True):
            if num_bases:
                if str(width) not in self.bases:
                    self.bases[str(width)] = glorot(num_bases, width, out_channels)
                # Scaled so that a combination has the variance of one basis.
                self.by_type.append(torch.randn(count, num_bases) / math.sqrt(num_bases))
            elif num_blocks and width % num_blocks == out_channels % num_blocks == 0:
                block = width // num_blocks, out_channels // num_blocks
                self.by_type.append(glorot(count, num_blocks, *block))
            else:
                self.by_type.append(glorot(count, width, out_channels))

    def forward(self) -> list[Tensor]:
        if not self.has_bases:
            return listed(self.by_type)
        by_type = zip(self.by_type, self.in_channels, strict=True)
        return [combine_bases(comp, self.bases[str(width)]) for comp, width in by_type]
