"""`model=custom`: a user's own class, from outside the package."""

import importlib
import inspect
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from heddle.models.layer import Layer, LayerShape
from heddle.models.pyg import PygSettings


def layer_name(layer: Any) -> Any:
    """A class as `model.layer` spells it. Anything else stays as it is."""
    return f"{layer.__module__}.{layer.__qualname__}" if isinstance(layer, type) else layer


@dataclass
class CustomSettings(PygSettings):
    """The class is a `Layer`, or else a module that is built and called as PyG's layers are."""

    def layer_class(self) -> Any:
        """The current folder is searched too, as it is by `python -m`."""
        if "<locals>" in str(self.layer):
            raise self.error("layer", "define the class outside any function, so it has a name.")
        here = str(Path.cwd())
        sys.path.append(here)
        importlib.invalidate_caches()  # A notebook may have written the file just now.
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
        arguments = self.arguments(kind)
        try:
            inspect.signature(kind).bind(shape, **arguments)
        except TypeError as error:
            raise self.error(
                "layer", f"it is built from a LayerShape and model.layer_options: {error}."
            ) from error
        layer = kind(shape, **arguments)
        self.check_built(layer)
        return layer

    def check_built(self, module: nn.Module) -> None:
        """A batch norm is the author's choice. Sizes must be known, to plan memory and to load."""
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise self.error(
                "layer", "it has lazy weights, as a width of -1 makes. Give each its input's width."
            )
