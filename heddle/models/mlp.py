"""The model that ignores the graph, to compare the others with."""

from dataclasses import dataclass

from heddle.data.batch import Needs
from heddle.models.base import LayerSettings
from heddle.models.layer import Layer, LayerShape
from heddle.models.messages import TypedLinear


class MlpLayer(TypedLinear):
    """`h'_i = W h_i + b`, with `W` and `b` for each node type."""

    needs = Needs(by_relation=False, uses_edges=False)


@dataclass
class MlpSettings(LayerSettings):
    def make_layer(self, shape: LayerShape) -> Layer:
        return MlpLayer(shape)
