"""Models and their layers."""

from heddle.models.rgcn_conv import RGCNConv

__all__ = ["RGCNConv"]
