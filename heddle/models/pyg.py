"""`model=pyg`: a bipartite layer of PyG for each relation, on Heddle's sampler and loader."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from heddle.models.attention import HeadSettings
from heddle.models.bipartite import BipartiteLayer, Convolution, misfit, takes_edges
from heddle.models.layer import Layer, LayerShape
from heddle.runtime.errors import HeddleError, suggest
from heddle.runtime.options import setting

EXAMPLES = "Choose one such as GraphConv, GATv2Conv, TransformerConv or GINConv."


@dataclass
class PygSettings(HeadSettings):
    foreign: ClassVar[bool] = True
    layer: str | None = setting(
        None, "pyg: a layer's name, such as GATv2Conv. custom: a class, as my.module.Layer."
    )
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
            alike = [name for name in names if name.lower() == str(self.layer).lower()]
            custom = "For a class of your own, use model=custom."
            hint = custom if "." in str(self.layer) else suggest(self.layer, alike or names)
            raise self.error("layer", f"PyG has no such layer. {hint}")
        kind = getattr(conv, str(self.layer))
        if why := _why_not_bipartite(kind):
            raise self.error("layer", f"{why}. {EXAMPLES}")
        return kind

    def arguments(self, kind: type) -> dict[str, Any]:
        """What these settings add to the constructor's call."""
        if self.heads in (None, 1):
            return self.layer_options
        if "heads" not in inspect.signature(kind).parameters:
            raise self.error("heads", f"{self.layer} has no heads.")
        return {"heads": self.heads} | self.layer_options

    def make_layer(self, shape: LayerShape) -> Layer:
        kind = self.layer_class()
        options, each_edge = self.arguments(kind), takes_edges(kind)

        def make(width: int, out: int, edge_width: int) -> Convolution:
            widths = width, self.hidden_channels, out
            return Convolution(kind, widths, edge_width * each_edge, options)

        for edge_width in {2 * (each_edge and width > 0) for width in shape.edge_channels}:
            self._try(kind, edge_width)
        return BipartiteLayer(shape, self.hidden_channels, make, each_edge)

    def check_built(self, module: nn.Module) -> None:
        """Refuse what only the built module shows."""
        if any("BatchNorm" in type(part).__name__ for part in module.modules()):
            raise self.error(
                "layer_options",
                "with a batch norm, a node's result depends on the rest of its batch. Leave it "
                "out, and use model.norm=true.",
            )

    def _try(self, kind: type[nn.Module], edge_width: int) -> None:
        """On a tiny block, so that a misfit is refused before any training."""
        width, out = 24, 48  # Many numbers divide these, as a layer's heads or blocks may have to.
        with torch.device("cpu"), torch.random.fork_rng([]):
            try:
                conv = Convolution(kind, (width, width, out), edge_width, self.arguments(kind))
                self.check_built(conv)
                why = misfit(conv, width, out, edge_width)
            except HeddleError:
                raise
            except Exception as error:  # Each layer fails in its own way.
                raise self._unfit(f"{type(error).__name__}: {error}") from error
        if why:
            raise self._unfit(why)

    def _unfit(self, why: str) -> HeddleError:
        advice = "Check model.layer_options." if self.layer_options else EXAMPLES
        return self.error("layer", f"this does not work as a bipartite layer ({why}). {advice}")


def _why_not_bipartite(kind: type[nn.Module]) -> str | None:
    """By PyG's own annotations, where a pair of tensors for `x` marks a bipartite layer."""
    call = inspect.signature(kind.forward).parameters
    if "x" not in call:
        return "it spans all relations, and Heddle needs a layer for one"
    if "tuple[" not in str(call["x"].annotation).lower():
        return "it takes one set of nodes, and a sampled block has sources and destinations"
    if "edge_index" not in call:
        return "it takes no edge_index"
    if "pos" in call:
        return "it needs positions in space"
    if kind.__name__ == "SplineConv":
        return "it needs edge features between 0 and 1"
    return None
