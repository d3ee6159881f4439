"""Models, and what a layer of your own is written against. See docs/extending.md."""

from heddle.data.batch import Needs, Reduced
from heddle.data.blocks import Bags, Block
from heddle.models.layer import Layer, LayerShape, RelationEdges
from heddle.models.messages import root_rows
from heddle.models.rgcn_conv import RGCNConv

__all__ = [
    "Bags",
    "Block",
    "Layer",
    "LayerShape",
    "Needs",
    "RGCNConv",
    "Reduced",
    "RelationEdges",
    "root_rows",
]
