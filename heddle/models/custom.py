"""`model=custom`: a user's own class, from outside the package."""

import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from heddle.models.layer import Layer, LayerShape
from heddle.models.pyg import PygSettings


@dataclass
class CustomSettings(PygSettings):
    """The class is a `Layer`, or else a module that is built and called as PyG's layers are."""

    def layer_class(self) -> Any:
        """The current folder is searched too, as it is by `python -m`."""
        here = str(Path.cwd())
        sys.path.append(here)
        try:
            kind = pkgutil.resolve_name(str(self.layer))
        except (ImportError, AttributeError, ValueError) as error:
            raise self.error(
                "layer",
                f"this cannot be imported ({error}). Give it as my.module.Layer, from the current "
                "folder or from PYTHONPATH.",
            ) from error
        finally:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(here)]
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise self.error("layer", "expected a subclass of heddle.models.Layer.")
        return kind

    def make_layer(self, shape: LayerShape) -> Layer:
        kind = self.layer_class()
        if not issubclass(kind, Layer):
            return super().make_layer(shape)
        try:
            return kind(
                shape, **({"heads": self.heads} if self.heads > 1 else {}) | self.layer_options
            )
        except TypeError as error:
            raise self.error(
                "layer", f"it is built from a LayerShape and model.layer_options: {error}"
            ) from error
