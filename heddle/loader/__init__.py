"""Drop-ins for PyG's neighbour loaders, on Heddle's kernels. They need no pyg-lib."""

from heddle.loader.loaders import LinkNeighborLoader, NeighborLoader

__all__ = ["LinkNeighborLoader", "NeighborLoader"]
