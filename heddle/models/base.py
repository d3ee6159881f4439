"""The settings that all models share, and how they become a model."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import nn

from heddle.data.dataset import Dataset, InputShape
from heddle.data.edge_inputs import EdgeLayout
from heddle.features.history import HistoryLayout
from heddle.models.edge_terms import EdgeEncoder
from heddle.models.gnn import Gnn
from heddle.models.inputs import InputEncoder
from heddle.models.label_term import LabelShape
from heddle.models.layer import Layer, LayerShape
from heddle.models.readout import Readout
from heddle.runtime.options import Choice, setting

MAX_WIDTH = 1 << 30
MAX_LAYERS = 64


@dataclass(frozen=True)
class ModelShape:
    """All that a model takes from its data."""

    inputs: tuple[InputShape, ...]  # For each node type.
    relations: tuple[tuple[int, int], ...]
    out_channels: int
    edges: EdgeLayout | None = None
    history: HistoryLayout | None = None
    labels: LabelShape | None = None
    rates: bool = False  # Whether it reads history as `Rates`.

    @staticmethod
    def of(
        dataset: Dataset,
        out_channels: int,
        edges: EdgeLayout | None = None,
        history: HistoryLayout | None = None,
        rates: bool = False,
    ) -> "ModelShape":
        number = {name: at for at, name in enumerate(dataset.graph.node_types)}
        relations = tuple((number[r.src], number[r.dst]) for r in dataset.graph.relations)
        inputs = tuple(map(InputShape.of, dataset.features))
        return ModelShape(inputs, relations, out_channels, edges, history, rates=rates)


@dataclass
class LayerSettings(Choice):
    """A model is a subclass with its own keys and a `make_layer`."""

    prefix: ClassVar[str] = "model."
    # Whether its layers are another's code, which may draw from torch's generator or skip weights.
    foreign: ClassVar[bool] = False

    hidden_channels: int = setting(64, "Width of the hidden layers.", least=1, most=MAX_WIDTH)
    num_layers: int = setting(2, "Layers, and so hops.", least=1, most=MAX_LAYERS)
    dropout: float = setting(0.5, "Dropout after each hidden layer.", least=0, below=1)
    input_dropout: float = setting(0.0, "Dropout on each node's input.", least=0, below=1)
    output_dropout: float = setting(
        0.0, "Dropout on the last layer, where it gives embeddings.", least=0, below=1
    )
    embedding_channels: int | None = setting(
        None,
        "Width of learned embeddings and token vectors; null for the hidden width.",
        least=1,
        most=MAX_WIDTH,
    )
    residual: bool = setting(
        False, "Add each hidden layer's input to its output, from the second on."
    )
    norm: bool = setting(False, "Normalise each node's row after each hidden layer.")
    label_input: bool = setting(False, "For labels on nodes: read neighbours' training labels.")
    id_embeddings: bool = setting(
        True, "false does without the learned embedding of each id, whatever the data asks for."
    )
    history: bool = setting(
        False, "Give each seed exact counts, sums and means of its timed edges, as of its time."
    )
    history_width: int | None = setting(
        128,
        "The most columns of history for a node type, chosen over its joins on training rows; "
        "null takes all of its own relations' and no others, in windows of 1/4 to 12 horizons.",
        least=1,
    )
    ages: bool = setting(False, "Tell each message its age, and count dates from the seed's time.")
    pair_features: bool = setting(
        True, "Score links with times on the history of each pair, and rank only candidates."
    )
    trees: Any = setting(
        "auto",
        "Whether boosted trees join the GNN: true, false, or auto for examples with times and for "
        "recommendation.",
    )

    @property
    def has_network(self) -> bool:
        return self.kind != "trees"

    @property
    def is_timed(self) -> bool:
        """Whether a node's output depends on when it is asked for, even with no edge between."""
        return self.history or self.ages

    @property
    def reads_labels(self) -> bool:
        """The MLP has no neighbours. It takes the key, as it takes those of any model's rival."""
        return self.label_input and self.kind not in ("mlp", "trees")

    def idle_options(self) -> list[str]:
        """Why an option that is set changes nothing."""
        reasons = []
        if self.label_input and not self.reads_labels:
            reasons.append(
                f"model.label_input changes nothing in model={self.kind}, which has no edges."
            )
        if self.residual and self.num_layers < 3 and not self.is_timed and self.kind != "paths":
            reasons.append(
                "model.residual changes nothing below model.num_layers=3, since it goes around "
                "the layers between the first and the last."
            )
        return reasons

    @property
    def table_width(self) -> int:
        return self.embedding_channels or self.hidden_channels

    def make_layer(self, shape: LayerShape) -> Layer:
        raise NotImplementedError

    def model_inputs(self, dataset: Dataset) -> Dataset:
        """The training data as the model sees it."""
        if self.id_embeddings:
            return dataset
        features = (replace(f, embedding_rows=None, num_embeddings=0) for f in dataset.features)
        return replace(dataset, features=tuple(features))

    def make_encoders(self, shape: ModelShape) -> list[nn.Module]:
        """One for each node type. Each has `out_channels`."""
        return [InputEncoder(part, self.table_width, self.input_dropout) for part in shape.inputs]

    def make_layers(self, shapes: list[LayerShape]) -> list[Layer]:
        return list(map(self.make_layer, shapes))

    def build(self, shape: ModelShape, backend: str) -> Gnn:
        encoders, types = self.make_encoders(shape), len(shape.inputs)
        edges = EdgeEncoder(shape.edges, self.table_width) if shape.edges else None
        outputs = [self.hidden_channels] * self.num_layers
        if not shape.history:
            outputs[-1] = shape.out_channels
        first = tuple(int(encoder.out_channels) for encoder in encoders)  # type: ignore[arg-type]
        inputs = [first, *((width,) * types for width in outputs)]
        edge_channels = edges.out_channels if edges else (0,) * types
        layers = self.make_layers(
            [
                LayerShape(*widths, shape.relations, edge_channels, backend)
                for widths in zip(inputs, outputs, strict=False)
            ]
        )
        readout = None
        if shape.history:
            sizes = self.hidden_channels, shape.out_channels
            readout = Readout(shape.history, *sizes, self.dropout, shape.rates)
        return Gnn(
            encoders,
            layers,
            dropout=(self.dropout, self.output_dropout),
            input_dropout=self.input_dropout,
            residual=self.residual,
            norm=self.norm,
            edges=edges if layers[0].needs.uses_edges else None,
            labels=shape.labels,
            readout=readout,
            foreign=self.foreign,
        )


@dataclass
class AggregatorSettings(LayerSettings):
    aggregators: ClassVar[tuple[str, ...]] = ()
    aggr: str = setting(
        "mean",
        "R-GCN takes mean, sum or max; GraphSAGE mean, max (max-pool), gcn or lstm.",
        choices=("mean", "sum", "max", "gcn", "lstm"),
    )

    def check(self) -> None:
        if self.aggr not in self.aggregators:
            raise self.error("aggr", f"model={self.kind} takes {', '.join(self.aggregators)}.")
