"""An estimate of a job's peak memory, made before anything large is allocated.

scripts/benchmarks/memory.py sets it beside the measured peak. The factors here come from that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from heddle.data.dataset import Dataset, Examples
from heddle.data.sampler import NeighborSampler
from heddle.data.transfer import map_tensors, pinned_bytes
from heddle.engine.footprint import BlockSize, LayerCost, block_sizes, most_drawn, seeds_at_once
from heddle.models.base import ModelShape
from heddle.models.embedding import dense_parameters, learned_tables
from heddle.models.gnn import Gnn
from heddle.runtime import pieces
from heddle.runtime.host import memory_limit, size
from heddle.settings import Settings
from heddle.tasks.base import ROWS_PER_TABLE, VALUES_PER_TABLE

PROCESS_BYTES = 550_000_000  # Python, the libraries and the compiled kernels.
CHUNK_BYTES = 1 << 27  # Of one chunk of inference.
MOST_SEEDS = 1 << 16  # In a trial. A larger batch is judged from so many of its seeds.


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, for one rank."""

    process: int
    graph: int
    features: int
    examples: int  # With their labels, and the events that history sums.
    tables: int  # Learned tables, in training with Adam's two moments.
    layers: int  # In training with their gradients and moments.
    spilled: int  # The layers' outputs in inference, where they are mapped from files.
    batch: int  # The most that the model computes at once: a step, or all edges of a hub.
    evaluation: int  # The other outputs of inference, and the scores that metrics need.

    @property
    def total(self) -> int:
        """Steps and evaluation take turns."""
        return sum(vars(self).values()) - min(self.batch, self.evaluation)

    def __str__(self) -> str:
        shown = {name: f"{name} {size(n)}" for name, n in vars(self).items() if n >= 10**6}
        turns = " or ".join(shown.pop(name) for name in ("batch", "evaluation") if name in shown)
        return f"{size(self.total)} ({', '.join(filter(None, [*shown.values(), turns]))})"


def resting_memory(
    settings: Settings, dataset: Dataset, model: nn.Module, trains: bool, head: int = 0
) -> MemoryEstimate:
    """What the data and the weights take while nothing is computed."""
    weights = sum(p.nbytes for p in dense_parameters(model)) + head
    features = *dataset.features, *(table.features for table in dataset.edge_tables)
    pinned = [part.dense for part in features if settings.devices.features == "pinned"]
    return MemoryEstimate(
        process=PROCESS_BYTES,
        graph=_bytes(dataset.graph),
        features=_bytes(features) + _bytes(pinned, pinned_bytes) - _bytes(pinned),
        examples=_bytes(dataset.examples),
        tables=(3 if trains else 1) * sum(table.nbytes for table in learned_tables(model)),
        layers=(4 + bool(settings.trainer.average) if trains else 1) * weights,
        spilled=0,
        batch=0,
        evaluation=0,
    )


def _bytes(record: object, rounded: Callable[[int], int] = int) -> int:
    tensors: dict[int, int] = {}
    map_tensors(record, lambda tensor: tensors.update({id(tensor): tensor.nbytes}) or tensor)
    return sum(map(rounded, tensors.values()))


class JobMemory:
    """Each public method but `estimate` gives the bytes of one part. `model` may be on the meta
    device."""

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        shape: ModelShape,
        model: Gnn,
        costs: Sequence[LayerCost],
        sampler: NeighborSampler,
    ) -> None:
        self.settings, self.shape, self.model = settings, shape, model
        self.dataset, self.costs, self.sampler = dataset, costs, sampler
        self.graph, self.examples = sampler.graph, dataset.examples
        self.unsupervised = settings.task.kind == "unsupervised"
        self.labels = self.examples.labels if self.examples else None
        self.on_pairs = self.unsupervised or bool(self.examples and self.examples.relations)
        self.ranks_links = self.unsupervised or (self.on_pairs and not self.labels)
        self.classes = len(self.labels.classes) if self.labels else 0
        self.last_time = dataset.last_time or 0.0
        timed_nodes = any(time is not None for time in dataset.times)
        if self.examples:
            timed_nodes = self.examples.time is not None and not self.examples.relations
        self.infers_by_seed = self.graph.time is not None and bool(shape.history or timed_nodes)

    def estimate(self, seeds: int | None) -> MemoryEstimate:
        """`seeds` is the most that one step has, or None where the model only predicts."""
        trains, evaluates = seeds is not None, seeds is None or self.settings.trainer.evaluate
        resting = resting_memory(self.settings, self.dataset, self.model, trains, self.edge_head())
        outputs, spilled = self.layer_outputs() if evaluates else (0, 0)
        batch = max(self.step(seeds) if seeds else 0, self.largest_piece() if evaluates else 0)
        return replace(
            resting,
            examples=resting.examples + self.events(),
            spilled=spilled,
            batch=int(batch),
            evaluation=int(outputs + self.chunks() + self.metrics()) if evaluates else 0,
        )

    def edge_head(self) -> int:
        width = self.shape.out_channels
        return 4 * width * (3 * width + self.classes) * (self.on_pairs and not self.ranks_links)

    def events(self) -> int:
        edges = dict(zip(self.graph.relations, self.graph.edge_counts, strict=True))
        read = self.shape.history.relations if self.shape.history else ()
        # Of a long list, only the sums of its blocks are held. The rest is mapped.
        return sum(min(40 * n, 40 * pieces.ROWS + 6 * n) for n in map(edges.get, read) if n)

    def step(self, seeds: int) -> float:
        """The forward pass, as much again for the gradients, and the loss."""
        outputs = 4 * seeds * self.shape.out_channels
        loss = 3 * outputs
        if self.ranks_links:
            loss += 13 * self._link_scores(seeds)  # Three matrices and a mask.
        elif self.on_pairs:
            loss += 2 * outputs + 8 * seeds * self.classes
        return 2 * sum(self._forward(seeds, *self._some_seeds(seeds))) + loss

    def largest_piece(self) -> float:
        """Inference cuts neither a batch of timed seeds nor a hub."""
        if self.infers_by_seed:
            seeds = seeds_at_once(self.sampler, self.costs, self.settings.sampler.batch_size)
            seeds = min(seeds, ROWS_PER_TABLE)
            nodes, time = self._some_seeds(seeds)
            return 2 * max(self._forward(seeds, nodes, time if self.examples else None))
        fanouts = inference_fanouts(self.sampler, self.model)
        return max(map(self._hub, self.costs, fanouts))

    def layer_outputs(self) -> tuple[int, int]:
        """In memory, and in files. Inference holds two layers' at once, and then the embeddings of
        a task on pairs, with copies to rank against."""
        one = 4 * self.graph.num_nodes * self.settings.model.hidden_channels
        held = min(2, len(self.costs) - 1 + self.on_pairs)
        layers = self.on_pairs if self.infers_by_seed else held
        copies = 2 * one * (self.ranks_links and not self.unsupervised)
        spills = one > output_budget(self.settings)
        return (copies, layers * one) if spills else (copies + layers * one, 0)

    def chunks(self) -> float:
        """A chunk of a layer, and a span of results on their way to a table."""
        graph = self.graph
        whole = BlockSize(graph.num_nodes, len(graph.run_relation), len(graph.source), 0)
        chunk = min(CHUNK_BYTES, max(cost.of(whole) for cost in self.costs))
        values = min(graph.num_nodes, ROWS_PER_TABLE) * self.shape.out_channels
        return 1.5 * chunk + 20 * min(VALUES_PER_TABLE, values)

    def metrics(self) -> float:
        if not self.examples:
            return 0
        rows = {name: len(part) for name, part in self.examples.rows.items()}
        held, labels = max(rows["valid"], rows["test"]), self.labels
        if labels is None:  # Every known answer of a link, in both directions, being sorted.
            return 150 * len(self.examples.split)
        if self.unsupervised:  # The probe, in float64.
            return 24 * (rows["train"] + held) * (self.shape.out_channels + self.classes)
        # Tags keep their scores in float64: the model's, those without edges, and a resample.
        cells = 28 * held * self.classes + rows["train"] * self.classes
        return cells * labels.has_tags + 12 * held * self.classes * self.on_pairs

    def _link_scores(self, seeds: int) -> int:
        """The cells of a step's matrix of queries and the candidates that they share."""
        graph, how = self.graph, self.settings.task.negatives
        examples = None if self.unsupervised else self.examples
        links = len(examples.rows["train"]) if examples else len(graph.source) // 2
        items = min(self.settings.sampler.batch_size, links, seeds)
        if examples and examples.horizon:
            return items * min(seeds // 2, len(graph.nodes_of(examples.relations[0].dst)))
        is_timed = (examples or graph).time is not None
        queries = items if is_timed else 2 * items
        candidates = {"uniform": 0, "in_batch": queries}.get(how, max(0, seeds - 2 * items))
        return queries * min(candidates, graph.num_nodes)

    def _hub(self, cost: LayerCost, fanout: int) -> float:
        graph = self.graph
        hub = graph.edge_ptr[graph.run_ptr].diff().topk(min(1, graph.num_nodes)).indices
        return float(cost.of(most_drawn(graph, hub, fanout, self.sampler.scope)).sum())

    def _forward(self, seeds: int, nodes: Tensor, time: Tensor | None) -> list[float]:
        """For each layer, and for the history. A hop that takes all neighbours may meet the hub."""
        if not len(nodes):
            return [0]
        if time is None and self.shape.history:
            time = torch.full((len(nodes),), self.last_time, dtype=torch.float64)
        time = None if self.graph.time is None else time
        sizes = block_sizes(self.sampler, nodes, time, seeds / len(nodes))
        by_hop = zip(reversed(self.costs), sizes, self.sampler.fanouts, strict=True)
        parts = [max(cost.of(hop), self._hub(cost, -1) if n < 0 else 0) for cost, hop, n in by_hop]
        if history := self.shape.history:
            columns = max(map(len, history.columns))
            parts.append(seeds * 24 * (columns + self.settings.model.hidden_channels))
        return parts

    def _some_seeds(self, seeds: int) -> tuple[Tensor, Tensor | None]:
        """Seeds like those of a step, with their times."""
        random, count = np.random.default_rng(0), min(seeds, MOST_SEEDS)
        examples = self._some_edges() if self.unsupervised else self.examples
        if examples is None or not len(train := examples.rows["train"]):
            count = min(count, self.graph.num_nodes)
            return torch.from_numpy(random.choice(self.graph.num_nodes, count, False)), None
        items = max(1, self.settings.sampler.batch_size * count // seeds)
        items = min(items, len(train), max(1, count // len(examples.nodes)))
        rows = train[random.choice(len(train), items, replace=False)]
        if self.ranks_links and examples.time is not None:  # The latest links see the most.
            rows = train[examples.time[train].topk(items).indices]
        nodes = examples.nodes[:, rows].flatten()
        time = None if examples.time is None else examples.time[rows].repeat(len(examples.nodes))
        if not self.ranks_links:
            return nodes, time
        # Negatives have the types of the ends. With times, only sources have their own.
        like = random.choice(nodes if time is None else nodes[items:], max(0, count - len(nodes)))
        starts = np.array(self.graph.type_starts)
        types = starts.searchsorted(like, side="right") - 1
        negatives = torch.from_numpy(random.integers(starts[types], starts[types + 1]))
        if time is not None:
            time = torch.cat([time[:items], time.min().expand(items + len(negatives))])
        return torch.cat([nodes, negatives]), time

    def _some_edges(self) -> Examples:
        """What the unsupervised task learns from."""
        graph = self.graph
        at = torch.linspace(0, len(graph.source) - 1, MOST_SEEDS, dtype=torch.float64).long()
        runs = torch.searchsorted(graph.edge_ptr, at, right=True) - 1
        dst = torch.searchsorted(graph.run_ptr, runs, right=True) - 1
        edges = torch.stack([graph.source[at].long(), graph.run_relation[runs].long(), dst])
        time = None if graph.time is None else graph.time[at]
        return Examples(edges, torch.ones(len(at), dtype=torch.int8), time)


def output_budget(settings: Settings) -> int:
    """The bytes past which a layer's output in inference goes to a file."""
    return int(min(settings.trainer.inference_memory_gb * 2**30, memory_limit() // 8))


def inference_fanouts(sampler: NeighborSampler, model: Gnn) -> list[int]:
    """By layer. All neighbours, unless the choice of neighbours is part of the model."""
    takes_all = sampler.strategy == "uniform" and model.needs.uses_edges and not model.needs.ordered
    return [-1 if takes_all else n for n in reversed(sampler.fanouts)]
