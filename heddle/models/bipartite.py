"""Convolutions in the style of PyG: how one is built, called and tried, and a layer of them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.batch import Needs
from heddle.data.blocks import Block
from heddle.models.layer import Layer, LayerShape
from heddle.models.messages import TypedLinear, root_rows

# What PyG's constructors call the width of `edge_attr`.
EDGE_WIDTHS = ("edge_dim", "in_edge_channels", "dim")
# These fail without `edge_attr`, so an edge that has no features gets a single 1.
NEED_EDGE_ATTR = ("GINEConv", "GMMConv", "NNConv")


class Convolution(nn.Module):
    """`kind`, with the arguments that its constructor names filled in, for one relation.

    One that is not told its output's width keeps that of its input, and a linear map follows it.
    """

    def __init__(
        self,
        kind: type[nn.Module],
        widths: tuple[int, int, int],
        edge_width: int,
        options: Mapping[str, Any],
    ) -> None:
        """`widths` are those of the input, of an inner MLP, and of the output."""
        super().__init__()
        takes, (width, _, out) = inspect.signature(kind).parameters, widths
        self.gets_ones = not edge_width and any(_is(kind, name) for name in NEED_EDGE_ATTR)
        self.gets_type = "edge_type" in inspect.signature(kind.forward).parameters
        edge_width = edge_width or int(self.gets_ones)
        given: dict[str, Any] = {"in_channels": width, "channels": width, "out_channels": out}
        # Between two node types, a self-loop would join unrelated nodes.
        given |= {"concat": False, "add_self_loops": False, "num_relations": 1}
        if edge_width and takes_edges(kind):
            given |= dict.fromkeys(EDGE_WIDTHS, edge_width)
        given |= _special_arguments(kind, widths, edge_width)
        self.conv = kind(**{k: v for k, v in given.items() if k in takes} | dict(options))
        sets_width = "out_channels" in takes or "nn" in takes
        self.after = nn.Identity() if sets_width else nn.Linear(width, out)

    def forward(
        self, ends: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor | None
    ) -> Tensor:
        if not edge_index.shape[1]:
            return self._without_edges(ends[1], edge_index, edge_attr)
        if self.gets_ones:
            edge_attr = ends[0].new_ones(edge_index.shape[1], 1)
        extra = {} if edge_attr is None else {"edge_attr": edge_attr}
        if self.gets_type:
            extra["edge_type"] = torch.zeros_like(edge_index[0])
        return self.after(self.conv(ends, edge_index, **extra))

    def _without_edges(self, roots: Tensor, edge_index: Tensor, edge_attr: Tensor | None) -> Tensor:
        """Some layers fail on no edges at all, so one joins two made-up nodes."""
        blank, edge = roots.new_zeros(1, roots.shape[1]), edge_index.new_zeros(2, 1)
        edge_attr = None if edge_attr is None else edge_attr.new_zeros(1, edge_attr.shape[1])
        return self((blank, torch.cat([blank, roots])), edge, edge_attr)[1:]


def takes_edges(kind: type[nn.Module]) -> bool:
    has_width = any(name in inspect.signature(kind).parameters for name in EDGE_WIDTHS)
    is_called_so = "edge_attr" in inspect.signature(kind.forward).parameters
    return is_called_so and (has_width or _is(kind, "NNConv"))


def _is(kind: type, name: str) -> bool:
    return any(base.__name__ == name for base in kind.__mro__)


def _special_arguments(kind: type, widths: tuple[int, int, int], edge_width: int) -> dict[str, Any]:
    """Those that mean something else to each of PyG's layers, or have no default."""
    width, hidden, out = widths
    if _is(kind, "GENConv"):
        return {"norm": "layer"}  # Its default is a batch norm.
    if _is(kind, "GMMConv"):
        return {"kernel_size": 3}
    if _is(kind, "NNConv"):
        return {"nn": nn.Linear(edge_width, width * out)}
    wanted = inspect.signature(kind).parameters.get("nn")
    if wanted is None or wanted.default is not wanted.empty:
        return {}
    first = nn.Linear(2 * width if _is(kind, "EdgeConv") else width, hidden)
    return {"nn": nn.Sequential(first, nn.ReLU(), nn.Linear(hidden, out))}


@torch.no_grad()
def misfit(conv: Convolution, width: int, out: int, edge_width: int) -> str | None:
    """Why a convolution would be wrong on sampled blocks, if a small one shows that.

    A node must get the same result in a block with others as in one of its own, where its sources
    have other numbers and no other edges.
    """
    sources, roots = torch.randn(5, width), torch.randn(3, width)
    edges = torch.tensor([[0, 1, 3, 4, 3, 4], [0, 0, 0, 0, 1, 1]])
    attr = torch.randn(6, edge_width) if edge_width else None
    together = conv.eval()((sources, roots), edges, attr)
    if list(together.shape) != [3, out]:
        return f"for 3 destinations it gives the shape {list(together.shape)}, not {[3, out]}"
    its_edges = torch.tensor([[0, 1], [0, 0]])
    alone = conv((sources[3:], roots[1:2]), its_edges, None if attr is None else attr[4:])
    if not torch.allclose(alone, together[1:2], rtol=1e-3, atol=1e-5):
        return "a node's result depends on the other nodes of its batch, or on their numbering"
    return None


class BipartiteLayer(Layer):
    """`h'_i = W_0 h_i + b + sum_r conv_r((h_sources, h_destinations), edges of r)_i`.

    Many of PyG's layers take one width for both ends, so inputs of several widths are first
    projected to `width`. `make` builds a convolution from its input, output and edge widths.
    """

    def __init__(
        self,
        shape: LayerShape,
        width: int,
        make: Callable[[int, int, int], Convolution],
        each_edge: bool,
    ) -> None:
        super().__init__(shape)
        self.needs, widths = Needs(each_edge=each_edge), shape.in_channels
        alike = len(set(widths)) == 1 and widths[0] > 0
        self.root = TypedLinear(shape)
        self.project = nn.ModuleList(
            nn.Identity() if alike else nn.Linear(k, width) for k in widths
        )
        self.convs = nn.ModuleList(
            make(widths[0] if alike else width, shape.out_channels, shape.edge_channels[source])
            for source, _ in shape.relations
        )

    def forward(self, sources: list[Any], block: Block) -> Tensor:
        out = list(self.root(sources, block).split(block.dst_counts))
        rows = [project(source) for project, source in zip(self.project, sources, strict=True)]
        roots = list(map(root_rows, rows, block.bags))
        for conv, (src, dst, *edges) in zip(self.convs, self.relation_edges(block), strict=True):
            if len(roots[dst]):
                out[dst] = out[dst] + conv((rows[src], roots[dst]), *edges)
        return torch.cat(out)
