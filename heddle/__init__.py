"""Heddle trains R-GCN and GraphSAGE on heterogeneous graphs."""

from typing import TYPE_CHECKING, Any

from heddle.runtime.errors import HeddleError
from heddle.runtime.threads import shorten_spinning

if TYPE_CHECKING:
    from heddle.api import Run, load_graph, prepare, train

__all__ = ["HeddleError", "Run", "load_graph", "prepare", "train"]

shorten_spinning()


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `import heddle` does not wait for torch.
    if name in __all__:
        from heddle import api

        return getattr(api, name)
    raise AttributeError(f"module 'heddle' has no attribute {name!r}")
