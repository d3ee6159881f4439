"""`model=pyg`: a bipartite layer of PyG for each relation, on Heddle's sampler and loader."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from heddle.data.batch import Needs
from heddle.data.blocks import Block
from heddle.errors import HeddleError, suggest
from heddle.models.base import LayerSettings
from heddle.models.layer import Layer, LayerShape
from heddle.models.messages import TypedLinear, root_rows
from heddle.options import setting


class BipartiteLayer(Layer):
    """`h'_i = W_0 h_i + b + sum_r conv_r((h_sources, h_destinations), edges of r)_i`.

    Many of PyG's layers take one width for both ends, so inputs of several widths are first
    projected to `width`. `make` builds a convolution from its input, output and edge widths.
    """

    def __init__(
        self,
        shape: LayerShape,
        width: int,
        make: Callable[[int, int, int], nn.Module],
        takes_edges: bool,
    ) -> None:
        super().__init__(shape)
        self.needs, widths = Needs(each_edge=takes_edges), shape.in_channels
        alike = len(set(widths)) == 1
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
        rows = [project(own) for project, own in zip(self.project, sources, strict=True)]
        roots, relation = list(map(root_rows, rows, block.bags)), 0
        for source_type, bags in enumerate(block.bags):
            start = 0
            for src, dst in block.edge_index(source_type):
                dst_type = self.shape.relations[relation][1]
                edge_index = torch.stack([src, dst - sum(block.dst_counts[:dst_type])])
                extra = {}
                if bags.edge_attr is not None:
                    extra["edge_attr"] = bags.edge_attr[start : start + len(src)]
                if len(roots[dst_type]):
                    ends = rows[source_type], roots[dst_type]
                    out[dst_type] = out[dst_type] + self.convs[relation](ends, edge_index, **extra)
                relation, start = relation + 1, start + len(src)
        return torch.cat(out)


@dataclass
class PygSettings(LayerSettings):
    foreign: ClassVar[bool] = True
    layer: str | None = setting(
        None, "pyg: a layer's name, such as GATv2Conv. custom: a class, as my.module.Layer."
    )
    heads: int = setting(1, "Attention heads, which are averaged.", least=1, most=1024)
    layer_options: dict[str, Any] = setting(
        {}, "More arguments for `layer`, as `+model.layer_options.aggr=max`."
    )

    def check(self) -> None:
        if not self.layer:
            raise HeddleError(f"model={self.kind} needs model.layer=...")

    def layer_class(self) -> Any:
        from torch_geometric.nn import conv

        names = [name for name in conv.__all__ if name != "MessagePassing"]
        if self.layer not in names:
            raise self.error("layer", f"PyG has no such layer. {suggest(self.layer, names)}")
        return getattr(conv, str(self.layer))

    def make_layer(self, shape: LayerShape) -> Layer:
        kind = self.layer_class()
        takes = inspect.signature(kind).parameters
        if self.heads > 1 and "heads" not in takes:
            raise self.error("heads", f"{self.layer} has no heads.")

        def make(width: int, out: int, edge_width: int) -> nn.Module:
            # No self-loops: between two node types they would join unrelated nodes.
            given: dict[str, Any] = {"in_channels": width, "out_channels": out, "heads": self.heads}
            given |= {"concat": False, "add_self_loops": False, "edge_dim": edge_width or None}
            if "nn" in takes:
                hidden = self.hidden_channels
                first = nn.Linear(width * (2 if self.layer == "EdgeConv" else 1), hidden)
                given["nn"] = nn.Sequential(first, nn.ReLU(), nn.Linear(hidden, out))
            return kind(**{k: v for k, v in given.items() if k in takes} | self.layer_options)

        takes_edges = "edge_dim" in takes
        self._try(make, max(shape.edge_channels) * takes_edges)
        return BipartiteLayer(shape, self.hidden_channels, make, takes_edges)

    def _try(self, make: Callable[[int, int, int], nn.Module], edge_width: int) -> None:
        """On a graph of three sources and two destinations, so that a misfit is refused at once."""
        with torch.device("cpu"), torch.random.fork_rng([]):
            ends, edges = (torch.randn(3, 8), torch.randn(2, 8)), torch.tensor([[0, 2], [1, 1]])
            extra = {"edge_attr": torch.randn(2, edge_width)} if edge_width else {}
            try:
                found = tuple(make(8, 4, edge_width)(ends, edges, **extra).shape)
            except Exception as error:  # Each layer fails in its own way.
                found = (f"{type(error).__name__}: {error}",)
        if found != (2, 4):
            why = found[0] if len(found) == 1 else f"it gives the shape {found} in place of (2, 4)"
            raise self.error(
                "layer",
                f"this does not work as a bipartite layer ({why}). Check model.layer_options, or "
                "choose one such as GraphConv, GATv2Conv, TransformerConv or GINConv.",
            )
