"""The set-ups that `model=auto` tries for each kind of data, and their settings."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from heddle.models.registry import MODELS
from heddle.overrides import as_words, defaults_for, flattened, with_values
from heddle.settings import Settings
from heddle.tasks.base import Task
from heddle.tasks.outcomes import Metrics

Keys = dict[str, Any]
Status = Literal["waiting", "paused", "finished", "dropped", "failed", "skipped"]

MANY_RELATIONS = 64  # With reverses. Beyond this, a weight for each has too few edges to learn.
FEW_LABELS = 2048
FEW_NODES = 20_000  # Up to this many, every node can be a negative of every link.

_NORM = {"model.norm": True}
_HISTORY = _NORM | {"model.history": True, "model.ages": True, "model.dropout": 0.2}
_HISTORY |= {"sampler.batch_size": 256, "trainer.lr": 0.003, "trainer.average": 0.99}


@dataclass
class Candidate:
    """A set-up, and what the search has learned of it."""

    model: str
    keys: Keys  # On top of the defaults of the data's recipe and of the model.
    share: float = 1.0  # Of the time, relative to the others.
    status: Status = "waiting"
    note: str = ""  # Why it has that status.
    limits: dict[str, int] = field(default_factory=dict)  # The keys that fit it into its time.
    valid: Metrics = field(default_factory=dict)
    curve: list[tuple[int, float]] = field(default_factory=list)  # Steps, and the best merit yet.
    steps: int = 0
    seconds: float = 0.0
    build_seconds: float = 0.0
    validation_seconds: float = 0.0
    deaths: int = 0  # How often the process ended in it with nothing saved, this time included.

    @property
    def label(self) -> str:
        return " ".join([f"model={self.model}", *as_words(self.keys)])


def candidates_for(task: Task, recipe: str | None) -> list[Candidate]:
    """Plain R-GCN, and then the likeliest to beat it."""
    if recipe and task.name != "link_prediction":
        others = _link_forecasts() if recipe == "link_forecast" else _forecasts(task)
    elif task.name == "link_prediction":
        others = _knowledge_graphs(task) if task.metric_names[0] == "mrr" else _recommending(task)
    else:
        others = _edge_labels(task) if task.name.startswith("edge") else _nodes(task)
    return [Candidate("rgcn", {}), *others]


def _nodes(task: Task) -> Iterator[Candidate]:
    graph, labelled = task.dataset.graph, task.name != "unsupervised"
    # With few labels an epoch is a single step, and patience would run out before any learning.
    few = task.num_items < FEW_LABELS
    pace: Keys = {"trainer.eval_every": 3, "trainer.epochs": 150} if few else {}
    pace |= {"trainer.patience": 5, "trainer.average": 0.9 if few else 0.95}
    bases = {"model.num_bases": 16} if len(graph.relations) > MANY_RELATIONS else {}
    damped = {"model.input_dropout": 0.5, "trainer.weight_decay": 5e-4, "trainer.lr": 0.005}
    if labelled and graph.time is not None:
        yield Candidate("rgcn", _HISTORY)
    if labelled:
        deep: Keys = _NORM | {
            "model.residual": True,
            "model.num_layers": 3,
            "model.label_input": True,
        }
        deep |= {"model.id_embeddings": False, "model.dropout": 0.3} | bases | pace
        # Token vectors soon memorise the training rows, so they learn slowly.
        slow = {"trainer.embedding_lr": 0.001, "trainer.weight_decay": 5e-4}
        yield Candidate("rgcn", deep | slow, share=2)
        if not few:
            deeper = {"model.num_layers": 4, "trainer.embedding_lr": 0.0003}
            yield Candidate("rgcn", deep | deeper, share=2)
    yield Candidate("rgcn", damped | bases | pace)
    if few:  # Weights for each relation need more labels than this.
        smooth = {"model.aggr": "gcn", "model.id_embeddings": False}
        yield Candidate("graphsage", smooth | damped | pace)
    yield Candidate("hgt", _NORM | pace)


def _forecasts(task: Task) -> Iterator[Candidate]:
    yield Candidate("rgcn", {"model.num_layers": 1, "model.dropout": 0.4})
    if task.gives_labels:
        yield Candidate("rgcn", {"model.label_input": True})
    yield Candidate("rgat", {"model.num_layers": 1, "sampler.fanouts": 16})


def _link_forecasts() -> Iterator[Candidate]:
    yield Candidate("rgcn", {"model.hidden_channels": 128, "sampler.fanouts": 32})
    yield Candidate("rgat", {"model.num_layers": 2, "sampler.fanouts": 4})


def _edge_labels(task: Task) -> Iterator[Candidate]:
    shallow = {"model.num_layers": 1, "sampler.fanouts": 50, "trainer.lr": 0.003}
    yield Candidate("rgcn", shallow)
    if task.dataset.graph.time is not None:
        yield Candidate("rgcn", shallow | _HISTORY | {"sampler.fanouts": 10})
    yield Candidate("rgat", _NORM | {"sampler.fanouts": 10, "trainer.lr": 0.003})


def _recommending(task: Task) -> Iterator[Candidate]:
    keys: Keys = {"model.num_layers": 1, "sampler.fanouts": 10, "trainer.lr": 0.003}
    keys |= {"task.decoder": "dot", "task.num_negatives": 1024}
    if task.dataset.graph.time is not None:
        keys |= {"sampler.strategy": "recent"}
        yield Candidate("rgcn", keys | _HISTORY)
    yield Candidate("rgcn", keys, share=2)


def _knowledge_graphs(task: Task) -> Iterator[Candidate]:
    yield Candidate("paths", {}, share=6)
    keys: Keys = {"model.num_layers": 1, "model.hidden_channels": 128, "model.num_bases": 2}
    keys |= {"task.decoder": "complex", "task.reciprocal": True, "task.penalty": 0.01}
    keys |= {"sampler.fanouts": 4, "trainer.lr": 0.005, "trainer.lr_decay": True}
    if task.dataset.graph.num_nodes <= FEW_NODES:
        keys |= {"task.negatives": "all"}
    else:
        keys |= {"task.num_negatives": 1024}
    yield Candidate("rgcn", keys | {"trainer.eval_every": 3})


def users_keys(settings: Settings, recipe: str | None, named: Collection[str]) -> Keys:
    """What holds for every candidate: the `named` keys, and all that differ from the defaults."""
    defaults, fanouts = defaults_for("auto", recipe), settings.sampler.fanouts
    if isinstance(fanouts, list) and len(fanouts) > 1 and fanouts != defaults["sampler.fanouts"]:
        named = {*named, "model.num_layers"}  # A fanout for each layer settles their number.
    return {
        key: value
        for key, value in flattened(settings).items()
        if (key in named or value != defaults[key])
        and key not in ("model.kind", "trainer.budget_minutes")
    }


def settings_of(model: str, keys: Keys, recipe: str | None) -> Settings:
    """`keys` on top of the defaults, apart from those that are for other models."""
    of_model = {f"model.{entry.name}" for entry in fields(MODELS[model])}
    kept = {
        key: value for key, value in keys.items() if key in of_model or not key.startswith("model.")
    }
    return with_values(Settings(), defaults_for(model, recipe) | kept)
