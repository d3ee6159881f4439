"""Queries a second of `model=paths`, and of the same model on PyG's `MessagePassing`.

python scripts/benchmarks/paths.py experiment=fb15k237_paths data.path=DATA/fb15k-237

Both sides share their weights, queries and candidates, and take turns. The cap is lifted, since
PyG has a state for every node.
"""

import argparse
import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch_geometric.nn import MessagePassing

from heddle.cli import tune_process
from heddle.config import compose
from heddle.dataset.readers.registry import open_reader
from heddle.engine.paths import open_inference
from heddle.tasks.ranking import Queries
from heddle.tasks.scorers.path_steps import arrival
from heddle.tasks.scorers.paths import PathRanker
from heddle.training.setup import build_trainer, training_data

PYG_QUERIES = 2  # At once. More are slower, as each has a tensor of edges x width.


class Messages(MessagePassing):
    def __init__(self) -> None:
        super().__init__(aggr="sum", node_dim=0)

    def forward(self, x: Tensor, edges: Tensor, vectors: Tensor) -> Tensor:
        return self.propagate(edges[::2], x=x, along=vectors.index_select(0, edges[1]))

    def message(self, x_j: Tensor, along: Tensor) -> Tensor:
        return x_j * along


def dense(layer: Any, rows: Tensor) -> Tensor:
    return linear(rows, layer.weight, layer.bias)


def pyg_scores(
    model: Any, conv: Messages, edges: Tensor, counts: Tensor, anchor: Tensor, asked: Any
) -> Tensor:
    """`[queries, nodes]`. `asked` has the queries' `relation` and `reverse`."""
    profiles = model.profile_norm(counts @ model.counted).relu()
    query, reached = model.queries[asked.relation], torch.arange(len(counts))[:, None] == anchor
    states = (query + dense(model.start, profiles[anchor])) * reached[..., None]
    for layer in model.layers:
        sums = conv(states, edges, layer.relation_vectors(query, asked).transpose(0, 1))
        mixed = dense(layer.messages, sums) + dense(layer.profile, profiles)[:, None]
        update = layer.norm(mixed + dense(layer.own, states) * reached[..., None]).relu()
        if layer is not model.layers[-1]:
            reached = reached.float().index_add(0, edges[2], reached[edges[0]].float()) > 0
            update = update * reached[..., None]
        states = states + update
    answered = counts[:, asked.relation, None]
    hidden = states @ model.hidden + dense(model.shift, query) + answered * model.answered
    hidden = (hidden + dense(model.target, profiles)[:, None]).relu()
    return (torch.cat([answered, hidden], dim=2) * dense(model.weigh, query)).sum(2).T


class Peer:
    def __init__(self, model: Any, graph: Any) -> None:
        self.model, self.graph, self.conv, self.edges = model, graph, Messages(), graph.edge_list()

    def parts(self, anchors: Tensor, relation: Tensor, hidden: Tensor | None = None) -> Any:
        edges = self.edges
        if hidden is not None:
            edges = edges[:, torch.ones(edges.shape[1] + 1).index_fill_(0, hidden, 0)[:-1] > 0]
        counts = torch.zeros(self.graph.num_nodes, len(self.graph.relations))
        counts.index_put_((edges[2], edges[1]), torch.ones(1), accumulate=True).log1p_()
        for anchor, own in zip(
            anchors.split(PYG_QUERIES), relation.split(PYG_QUERIES), strict=True
        ):
            asked = argparse.Namespace(relation=own, reverse=self.graph.reverses[own])
            yield pyg_scores(self.model, self.conv, edges, counts, anchor, asked)

    def backward(self, request: Any) -> float:
        """The loss of a step, whose gradients it leaves on the weights."""
        frontier, (cells, raised, answers, _) = request.frontier, request.targets
        nodes, total = frontier.levels[-1].rows.nodes, 0.0
        parts = self.parts(request.seeds, frontier.relation, frontier.edges.incoming.hidden)
        for start, scores in zip(range(0, len(answers), PYG_QUERIES), parts, strict=True):
            loss = scores.new_zeros(())
            for query, row in enumerate(scores, start):
                own = cells[0] == query
                loss = (
                    loss + (row[nodes[own]] + raised[own]).logsumexp(0) - row[nodes[answers[query]]]
                )
            (loss / 2).backward()
            total += float(loss.detach()) / 2
        return total


def main() -> None:
    parser = argparse.ArgumentParser(description="model=paths against PyG")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("overrides", nargs="+")
    arguments = parser.parse_args()
    tune_process()
    given = dict(override.split("=", 1) for override in arguments.overrides)
    settings = compose(given | {"model.frontier": 10**9})
    trainer = build_trainer(settings, training_data(settings, open_reader(settings.data)))
    for step in trainer.loader.batches(range(5)):
        trainer.train_step(step)
    pipeline: Any = trainer.pipeline
    task: Any = trainer.task
    graph, model = pipeline.dataset.graph, pipeline.model
    peer, nodes, count = Peer(model, graph), torch.arange(graph.num_nodes), task.seeds_per_step
    held = Queries.of(task.ranked_edges("valid"))
    held = held[held.keys.argsort()]
    held = held[torch.cat([torch.tensor([True]), held.keys.diff() > 0])]  # Each query once.
    seconds = Counter[str]()

    def timed(name: str, function: Any, *args: Any) -> Any:
        started = time.perf_counter()
        result = function(*args)
        seconds[name] += time.perf_counter() - started  # type: ignore[assignment]
        return result

    def own_step(items: Tensor, step: int) -> float:
        request = task.request(items, step)
        loss = task.head.loss(model(pipeline.fetch(request.frontier, step)), *request.targets)
        loss.backward()
        return float(loss.detach())

    @torch.no_grad()
    def peer_ranks(queries: Queries) -> Tensor:
        return torch.cat(list(peer.parts(queries.anchor, arrival(queries, graph.reverses))))

    PathRanker(open_inference(pipeline), task.head)(
        held[torch.arange(2)], nodes
    )  # Loads the kernels.
    for number in range(arguments.rounds):
        queries = held[torch.arange(count) + (2 * number + 1) * len(held) // (2 * arguments.rounds)]
        ours = timed(
            "ranking, Heddle", PathRanker(open_inference(pipeline), task.head), queries, nodes
        )
        theirs = timed("ranking, PyG", peer_ranks, queries)
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)
        items, results = trainer.loader.items(5 + number), []
        request = task.request(items, number)
        for name, *call in (("Heddle", own_step, items, number), ("PyG", peer.backward, request)):
            model.zero_grad()
            results.append((timed(f"training, {name}", *call), model.queries.grad))
        torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)
    for job in ("training", "ranking"):
        ours, theirs = (
            count * arguments.rounds / seconds[f"{job}, {s}"] for s in ("Heddle", "PyG")
        )
        print(f"{job}: {ours:.1f} queries a second, PyG {theirs:.1f}: {ours / theirs:.1f} times")


if __name__ == "__main__":
    main()
