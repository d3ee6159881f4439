"""The schema of all settings: plain dataclasses that refuse an impossible value when made.

`--help` and docs/configuration.md are generated from the descriptions here.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from heddle.data.readers.registry import DataSettings
from heddle.errors import HeddleError
from heddle.options import Group, setting


@dataclass
class ModelSettings(Group):
    prefix: ClassVar[str] = "model."
    kind: str = setting("rgcn", "Set by `model=`.", choices=("rgcn", "graphsage", "mlp"))
    hidden_channels: int = setting(64, "Width of the hidden layers.", least=1)
    num_layers: int = setting(2, "Layers, and so hops.", least=1)
    dropout: float = setting(0.5, "Dropout after each hidden layer.", least=0, below=1)
    input_dropout: float = setting(0.0, "Dropout on each node's input.", least=0, below=1)
    output_dropout: float = setting(
        0.0, "Dropout on the last layer, where it gives embeddings.", least=0, below=1
    )
    embedding_channels: int | None = setting(
        None, "Width of learned embeddings and token vectors; null for the hidden width.", least=1
    )
    aggr: str = setting(
        "mean",
        "R-GCN takes mean, sum or max; GraphSAGE mean, max (max-pool), gcn or lstm.",
        choices=("mean", "sum", "max", "gcn", "lstm"),
    )
    num_bases: int | None = setting(None, "R-GCN: share weights through this many bases.", least=1)
    num_blocks: int | None = setting(
        None, "R-GCN: block-diagonal weights, in the layers whose widths it divides.", least=1
    )
    input: str = setting(
        "features",
        "one_hot is the R-GCN paper's first-layer table per relation, in place of all features.",
        choices=("features", "one_hot"),
    )

    @property
    def dropouts(self) -> tuple[float, float]:
        return self.dropout, self.output_dropout

    def check(self) -> None:
        allowed = {"rgcn": ("mean", "sum", "max"), "graphsage": ("mean", "max", "gcn", "lstm")}
        options = allowed.get(self.kind, ("mean",))
        if self.aggr not in options:
            raise self.error("aggr", f"model={self.kind} takes {', '.join(options)}.")
        for key, default in (("num_bases", None), ("num_blocks", None), ("input", "features")):
            if self.kind != "rgcn" and getattr(self, key) != default:
                raise self.error(key, "this goes with model=rgcn only.")
        if self.num_bases and self.num_blocks:
            raise self.error("num_blocks", "choose this or model.num_bases, not both.")
        if self.num_blocks and self.hidden_channels % self.num_blocks:
            raise self.error("num_blocks", f"must divide the hidden width, {self.hidden_channels}.")
        if self.input == "one_hot" and (self.aggr == "max" or self.input_dropout):
            raise self.error("input", "this takes neither aggr=max nor input_dropout.")


@dataclass
class TaskSettings(Group):
    prefix: ClassVar[str] = "task."
    kind: str = setting(
        "auto",
        "Set by `task=`; auto follows the data's `predict` entry.",
        choices=(
            "auto",
            "node_classification",
            "node_regression",
            "link_prediction",
            "edge_classification",
            "edge_regression",
            "unsupervised",
        ),
    )
    class_weights: Any = setting(
        None, "`balanced`, or a weight for some classes, as `'{fraud: 20}'`."
    )

    decoder: str = setting(
        "distmult", "Links: scores a pair.", choices=("dot", "distmult", "complex")
    )
    reciprocal: bool = setting(False, "Links: each direction of a relation has its own vector.")
    negatives: str = setting(
        "shared",
        "Links: drawn for each edge or once for the batch, the batch's other ends, or all nodes.",
        choices=("uniform", "shared", "in_batch", "all"),
    )
    num_negatives: int | None = setting(
        None, "Links: how many draws; null for 4 if `uniform` and 256 if `shared`.", least=1
    )
    loss: str = setting("softmax", "Links: the loss.", choices=("softmax", "binary", "bpr"))
    penalty: float = setting(0.0, "Links: the weight of the N3 regulariser.", least=0)
    k: int = setting(20, "Links: the k of recall@k and ndcg@k.", least=1)
    eval_negatives: int | None = setting(
        None,
        "Links: rank against this many sampled nodes, not all. It flatters the metrics.",
        least=1,
    )

    def refuse_unused_keys(self, task: str) -> None:
        training = ("decoder", "reciprocal", "negatives", "num_negatives", "loss", "penalty")
        used = {"link_prediction": (*training, "k", "eval_negatives"), "unsupervised": training}
        for entry in fields(self):
            if (
                entry.name not in ("kind", *used.get(task, ["class_weights"]))
                and getattr(self, entry.name) != entry.default
            ):
                raise self.error(entry.name, f"{task} does not use this.")

    def check(self) -> None:
        weights = self.class_weights
        given = isinstance(weights, dict) and all(
            isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights.values()
        )
        if weights not in (None, "balanced") and not given:
            raise self.error("class_weights", "expected balanced, or {class: positive number}.")


@dataclass
class SamplerSettings(Group):
    prefix: ClassVar[str] = "sampler."
    fanouts: Any = setting(
        [25, 20],
        "Neighbours for each layer from the seeds outward, or one number for all; -1 takes all.",
    )
    fanout_scope: str = setting(
        "total", "A fanout covers all relations together, or each.", choices=("total", "relation")
    )
    batch_size: int = setting(1024, "Seeds for each rank and step.", least=1)
    strategy: str = setting(
        "uniform", "How neighbours are drawn.", choices=("uniform", "recent", "weighted")
    )
    prefetch: int | None = setting(
        None, "Batches that a thread prepares ahead; null for 2 with a GPU, and else 0.", least=0
    )

    def check(self) -> None:
        given = self.fanouts if isinstance(self.fanouts, list) else [self.fanouts]
        if not given or any(type(n) is not int or n < -1 for n in given):
            raise self.error("fanouts", "expected whole numbers from -1 up, such as [25,20] or 10.")

    def for_layers(self, layers: int) -> list[int]:
        given = self.fanouts if isinstance(self.fanouts, list) else [self.fanouts]
        if given == SamplerSettings().fanouts:  # The default serves any depth.
            return (given + given[-1:] * layers)[:layers]
        if len(given) not in (1, layers):
            raise self.error(
                "fanouts", f"give one for each of the {layers} layers, or one for all."
            )
        return given * (layers // len(given))


@dataclass
class DeviceSettings(Group):
    prefix: ClassVar[str] = "devices."
    graph: str = setting("auto", "Where the graph is sampled.", choices=("auto", "cpu", "cuda"))
    features: str = setting(
        "auto",
        "Where features and learned tables live.",
        choices=("auto", "cpu", "cuda", "pinned", "disk"),
    )
    compute: str = setting("auto", "Where the model runs.", choices=("auto", "cpu", "cuda"))


@dataclass
class OpsSettings(Group):
    prefix: ClassVar[str] = "ops."
    segment_matmul: str = setting(
        "auto",
        "The backend of the layers' products.",
        choices=("auto", "grouped", "nested", "loop"),
    )


@dataclass
class TrainerSettings(Group):
    prefix: ClassVar[str] = "trainer."
    epochs: int = setting(100, "The most passes over the training rows.", least=1)
    max_steps: int | None = setting(None, "Stop after this many steps.", least=1)
    lr: float = setting(0.01, "Adam's learning rate.", above=0)
    lr_decay: bool = setting(False, "Lower all learning rates in a line, to zero at the last step.")
    weight_decay: float = setting(0.0, "L2 penalty on the layers.", least=0)
    embedding_lr: float | None = setting(
        None, "Learning rate of the learned tables; null for `lr`.", above=0
    )
    embedding_weight_decay: float = setting(0.0, "L2 penalty on the rows in use.", least=0)
    patience: int | None = setting(
        10, "Stop after this many validations without a better metric; null never does.", least=1
    )
    metric: str | None = setting(None, "Picks the best checkpoint; null for the task's own.")
    precision: str = setting(
        "fp32", "The type of the layers' arithmetic in training.", choices=("fp32", "bf16")
    )
    evaluate: bool = setting(True, "false skips validation, test, predictions and the report.")
    eval_every: int = setting(1, "Epochs between validations.", least=1)
    log_every: int = setting(50, "The most steps between two logged losses.", least=1)
    checkpoint_minutes: float = setting(10.0, "Save the state to resume from this often.", above=0)
    checkpoint_steps: int | None = setting(None, "And after every so many steps.", least=1)
    inference_memory_gb: float = setting(
        2.0, "A layer's output beyond this size goes to disk during inference.", least=0
    )


@dataclass
class TrackingSettings(Group):
    prefix: ClassVar[str] = "tracking."
    wandb: bool = setting(False, "Set by `tracking=`.")
    tensorboard: bool = setting(False, "Set by `tracking=`.")
    mode: str | None = setting(
        None, "null for WANDB_MODE, or else offline.", choices=("offline", "online", "disabled")
    )
    project: str | None = setting(None, "null for WANDB_PROJECT, or else heddle.")
    entity: str | None = setting(None, "null for WANDB_ENTITY.")
    group: str | None = setting(None, "null for WANDB_RUN_GROUP, or else a sweep's folder name.")
    tags: list[str] = setting([], "Empty for WANDB_TAGS.")
    log_checkpoint: bool = setting(False, "Log the best checkpoint as a wandb artifact.")


@dataclass
class ReportSettings(Group):
    prefix: ClassVar[str] = "report."
    enabled: bool = setting(True, "Write report.html.")
    mlp: bool = setting(False, "Also train an MLP without the graph, to compare with.")
    max_ablations: int = setting(
        12, "The most validation passes spent on weighing relations.", least=1
    )


@dataclass
class Settings(Group):
    """The settings of `train.py`."""

    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    task: TaskSettings = field(default_factory=TaskSettings)
    sampler: SamplerSettings = field(default_factory=SamplerSettings)
    devices: DeviceSettings = field(default_factory=DeviceSettings)
    ops: OpsSettings = field(default_factory=OpsSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)
    report: ReportSettings = field(default_factory=ReportSettings)
    seed: int = setting(0, "Seeds the weights, sampling and dropout.", least=0, below=2**63)
    run_dir: str | None = setting(None, "A new or empty folder; null for one under runs/.")
    resume: bool = setting(False, "Continue the run in `run_dir`, or start it if there is none.")

    def check(self) -> None:
        if self.resume and not self.run_dir:
            raise self.error("resume", "name the run with run_dir=FOLDER")
        self.sampler.for_layers(self.model.num_layers)
        if self.task.decoder == "complex" and self.model.hidden_channels % 2:
            raise self.task.error("decoder", "this needs an even model.hidden_channels.")


@dataclass
class NewData(Group):
    prefix: ClassVar[str] = "data."
    path: str | None = setting(None, "A newer graph to score; null for the one trained on.")
    drop_relations: list[str] = setting([], "Relations to leave out, such as new ones.")


@dataclass
class PredictSettings(Group):
    """The settings of `predict.py`."""

    run_dir: str | None = setting(None, "The folder of a training run.")
    data: NewData = field(default_factory=NewData)
    devices: DeviceSettings = field(default_factory=DeviceSettings)
    output: str | None = setting(
        None, "A .parquet or .csv file; null for a new Parquet file in the run folder."
    )
    embeddings: str | None = setting(None, "Export this node type's embeddings instead.")
    top_k: int | None = setting(None, "Links: new targets for each source; null for 10.", least=1)
    relation: str | None = setting(None, "Links: only this relation, for all of its type's nodes.")
    pairs: str | None = setting(None, "Links and edge labels: a table of pairs to score.")

    def check(self) -> None:
        if not self.run_dir:
            raise HeddleError("Name the trained run with run_dir=FOLDER")
        if self.embeddings and (self.top_k or self.relation or self.pairs):
            raise self.error("embeddings", "this goes without top_k, relation and pairs.")
        if self.output and not self.output.lower().endswith((".parquet", ".csv")):
            raise self.error("output", "must end in .parquet or .csv.")
