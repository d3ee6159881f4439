"""All settings of the two commands. Each model, task and reader brings its own keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from heddle.data.placement import DeviceSettings
from heddle.data.sampler import SamplerSettings
from heddle.dataset.readers.registry import DataSettings
from heddle.ingest.databases.address import FILE_ENDINGS, is_url
from heddle.models.registry import ModelSettings
from heddle.runtime.errors import HeddleError, suggest
from heddle.runtime.options import Group, setting
from heddle.tasks.registry import TaskSettings

# The checks of newer data, each with its remedy.
CHECKS = {
    "history": "The model would take the missing rows for inactivity, so give it all of them.",
    "stale": "The model would take the gap for inactivity, so update the table or ask earlier.",
    "scale": "Restore the column as it was, or train a new model.",
    "ids": "Spell the ids as training did, or train a new model.",
}
_FILES = (".parquet", ".csv", ".html")  # Of outputs. The last is only for explanations.
UNKNOWN = ("error", "skip", "cold")


def accepting() -> Any:
    return setting([], f"Checks of newer data to skip: {', '.join(CHECKS)}.")


def accepted(names: str | Sequence[str]) -> frozenset[str]:
    found = frozenset([names] if isinstance(names, str) else names)
    for name in found - CHECKS.keys():
        raise HeddleError(f"accept: there is no check '{name}'. {suggest(name, list(CHECKS))}")
    return found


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
    budget_minutes: float | None = setting(
        None,
        "Only for model=auto: the time for the whole run, with its report; null for 5. Other "
        "models refuse it, and stop by `epochs`, `max_steps` and `patience`.",
        above=0,
    )
    optimizer: str = setting(
        "adam",
        "The rule for all weights. adamw decouples the weight decay, and sgd has no momentum.",
        choices=("adam", "adamw", "sgd"),
    )
    lr: float = setting(0.01, "The learning rate.", above=0)
    warmup_steps: int = setting(0, "Raise all learning rates from zero over these steps.", least=0)
    grad_clip: float | None = setting(None, "The largest joint norm of all gradients.", above=0)
    accumulate: int = setting(1, "Batches whose gradients make up one step.", least=1, most=4096)
    lr_decay: bool = setting(False, "Lower all learning rates in a line, to zero at the last step.")
    decay_steps: int | None = setting(
        None, "With lr_decay: reach zero at this step instead of the last.", least=1
    )
    weight_decay: float = setting(0.0, "L2 penalty on the layers.", least=0)
    embedding_lr: float | None = setting(
        None, "Learning rate of the learned tables; null for `lr`.", above=0
    )
    embedding_weight_decay: float = setting(0.0, "L2 penalty on the rows in use.", least=0)
    average: float = setting(
        0.0,
        "Validate and keep a running average of the layers' weights, with this decay a step.",
        least=0,
        below=1,
    )
    patience: int | None = setting(
        10, "Stop after this many validations without a better metric; null never does.", least=1
    )
    metric: str | None = setting(None, "Picks the best checkpoint; null for the task's own.")
    refit: str = setting(
        "auto",
        "After choosing, fit again with the valid rows too, or with all. With auto only the trees "
        "are, and only for examples after the validation period.",
        choices=("auto", "none", "valid", "all"),
    )
    backtest: int = setting(0, "Also fit afresh and test at so many earlier origins.", least=0)
    precision: str = setting(
        "fp32", "The type of the layers' arithmetic in training.", choices=("fp32", "bf16")
    )
    evaluate: bool = setting(True, "false skips validation, test, predictions and the report.")
    eval_every: int = setting(1, "Epochs between validations.", least=1)
    log_every: int = setting(50, "The most steps between two logged losses.", least=1)
    checkpoint_minutes: float = setting(10.0, "Save the state to resume from this often.", above=0)
    checkpoint_steps: int | None = setting(None, "And after every so many steps.", least=1)
    inference_memory_gb: float = setting(
        2.0,
        "In inference, a layer's output beyond this size goes to disk, unless it fits on the GPU.",
        least=0,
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
    by: list[str] = setting([], "Also measure each value of these columns of the examples' table.")
    max_ablations: int = setting(
        12, "The most validation passes for weighing relations. Columns get twice as many.", least=1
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
    init_from: str | None = setting(None, "Start from the weights and encoders of this run.")
    accept: list[str] = accepting()

    def check(self) -> None:
        if accepted(self.accept) and not self.init_from:
            raise self.error("accept", "in training, this goes only with init_from.")
        if self.resume and not self.run_dir:
            raise self.error("resume", "name the run with run_dir=FOLDER")
        if self.model.kind == "auto":
            if self.init_from:
                raise self.error("init_from", "model=auto tries other models. Name that run's.")
            if not self.trainer.evaluate:
                raise self.trainer.error("evaluate", "model=auto needs validation to choose.")
        elif self.trainer.budget_minutes:
            raise self.trainer.error(
                "budget_minutes",
                f"this is for model=auto. Limit model={self.model.kind} with trainer.epochs or "
                "trainer.max_steps.",
            )
        if (rule := self.task.threshold).key and not self.trainer.evaluate:
            raise rule.error(rule.key, "validation chooses it, so set trainer.evaluate=true.")
        if self.trainer.backtest and not self.trainer.evaluate:
            raise self.trainer.error("backtest", "this measures, so set trainer.evaluate=true.")
        if self.model.trees not in ("auto", True, False):
            raise self.model.error("trees", "expected auto, true or false.")
        if not (self.model.trees or self.model.has_network):
            raise self.model.error("trees", "model=trees has nothing else. Name another model.")
        self.sampler.for_layers(self.model.num_layers)
        if self.task.decoder == "complex" and self.model.hidden_channels % 2:
            raise self.task.error("decoder", "this needs an even model.hidden_channels.")


@dataclass
class NewData(Group):
    prefix: ClassVar[str] = "data."
    path: str | None = setting(
        None,
        "A newer graph to score, or the folder or database of its tables; null for the one trained "
        "on.",
    )
    drop_relations: list[str] = setting([], "Relations to leave out, such as new ones.")


@dataclass
class OwnLayer(Group):
    prefix: ClassVar[str] = "model."
    layer: str | None = setting(None, "For a run of model=custom: its class, named again.")


@dataclass
class PredictSettings(Group):
    """The settings of `predict.py`."""

    run_dir: str | None = setting(None, "The folder of a training run.")
    data: NewData = field(default_factory=NewData)
    model: OwnLayer = field(default_factory=OwnLayer)
    devices: DeviceSettings = field(default_factory=DeviceSettings)
    accept: list[str] = accepting()
    output: str | None = setting(
        None,
        "A .parquet or .csv file, with explain an .html page, or with table a SQLite or DuckDB file"
        " or a PostgreSQL URL; null for a new Parquet file in the run folder.",
    )
    table: str | None = setting(None, "The table to write, where `output` is a database.")
    mode: str = setting(
        "create", "How `table` is written.", choices=("create", "append", "replace")
    )
    overwrite: bool = setting(False, "Replace an `output` that is not this run's unchanged output.")
    embeddings: str | None = setting(None, "Export this node type's embeddings instead.")
    top_k: int | None = setting(None, "Links: new targets for each source; null for 10.", least=1)
    relation: str | None = setting(None, "Links: only this relation, for all of its type's nodes.")
    pairs: str | None = setting(None, "Links and edge labels: a table of pairs to score.")
    candidates: str | None = setting(None, "Links and similar: a table of the ids to rank.")
    exclude: str | None = setting(None, "Links and similar: a table of ids or pairs to leave out.")
    similar: list[str] | None = setting(
        None, "Give the top_k nearest nodes to each of these; `embeddings` may name their type."
    )
    ids: list[str] | None = setting(None, "Only these nodes, or for links these sources.")
    at: str | None = setting(None, "As of this time; for a forecast, null is the data's last.")
    examples: str | None = setting(None, "A table of ids, and of the times to score them at.")
    threshold: float | None = setting(
        None,
        "Predict a class or tag above this probability; null for the stored one.",
        least=0,
        most=1,
    )
    unknown: str = setting(
        "error",
        "For an id that the graph lacks: refuse, leave it out, or score it without edges.",
        choices=UNKNOWN,
    )
    evaluate: bool = setting(False, "Print the valid and test metrics on the data's labels.")
    explain: list[str] | None = setting(None, "Give the reasons for these ids' predictions.")
    top: int | None = setting(None, "With explain: the reasons for each; null for 10.", least=1)

    def check(self) -> None:
        accepted(self.accept)
        if not self.run_dir:
            raise HeddleError("Name the trained run with run_dir=FOLDER")
        lists = "candidates", "exclude"
        for key in ("top_k", "relation", "pairs", *lists) if self.similar is None else ():
            if self.embeddings and getattr(self, key):
                raise self.error("embeddings", f"this goes without {key}.")
        explains = self.explain is not None
        for key in ("embeddings", "examples", "ids", "top_k", "evaluate", "similar", *lists):
            if explains and getattr(self, key):
                raise self.error(key, "explain names the ids to explain, and goes without this.")
        if self.threshold is not None and (explains or self.embeddings or self.similar):
            raise self.error("threshold", "this goes without explain, embeddings and similar.")
        if self.top and not explains:
            raise self.error("top", "this limits the reasons of explain=[...]; links take top_k.")
        if self.unknown != "error" and (explains or self.evaluate):
            raise self.error("unknown", "this goes without explain and evaluate.")
        asked = ("output", "embeddings", "top_k", "relation", "pairs", "ids", "at", "examples")
        for key in (*asked, *lists, "similar") if self.evaluate else ():
            if getattr(self, key) is not None:
                raise self.error(key, "evaluate=true only prints metrics, and goes without this.")
        self._check_output()

    def _check_output(self) -> None:
        output = (self.output or "").lower()
        if self.table is not None:
            if not output or (output.endswith(_FILES) and not is_url(output)):
                raise self.error("table", "name its database with output=FILE or output=URL.")
            if not self.table.strip() or not self.table.isprintable():
                raise self.error("table", "expected a name on one line.")
            if self.overwrite:
                raise self.error("overwrite", "this is for files. A table takes mode=replace.")
        elif is_url(output) or output.endswith(tuple(FILE_ENDINGS)):
            raise self.error("output", "this is a database. Name the table with table=NAME.")
        elif self.mode != "create":
            raise self.error("mode", "this goes with table=NAME. A file takes overwrite=true.")
        elif output and not output.endswith(endings := _FILES[: 2 + (self.explain is not None)]):
            raise self.error("output", f"must end in {' or '.join(endings)}.")
