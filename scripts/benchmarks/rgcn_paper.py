"""The R-GCN paper's MUTAG model in plain torch, with a switch for each way that Heddle's differs.

python scripts/benchmarks/rgcn_paper.py DATA/mutag --seeds 20 heddle paper penalty+all_rows
"""

import argparse
import statistics
from typing import Any

import torch
from torch import Tensor

from heddle.config import compose
from heddle.data.dataset import Dataset
from heddle.dataset.readers.registry import open_reader
from heddle.ops import segment_reduce
from heddle.ops.segments import offsets
from heddle.training.setup import training_data

CHOICES = {
    "penalty": "5e-4 times the sum of squares, which is a weight decay of 1e-3, and not of 5e-4",
    "all_rows": "it also acts on the rows that training never reads",
    "coefficients": "it also acts on the first layer's coefficients",
    "self_loop": "a node's own row is one more relation of the bases, and there is no bias",
    "glorot": "Glorot's uniform initialisation throughout",
}
HIDDEN, BASES, EPOCHS, RATE = 16, 30, 50, 0.01


class Problem:
    """The edges that the labelled nodes need, with a self-loop as the last relation."""

    def __init__(self, dataset: Dataset) -> None:
        assert dataset.examples and dataset.examples.labels
        graph, self.rows = dataset.graph, dataset.examples.rows
        self.labels, self.count = dataset.examples.labels.values, graph.num_nodes
        self.relations, nodes = len(graph.relations) + 1, torch.arange(self.count)
        loops = torch.stack([nodes, torch.full_like(nodes, self.relations - 1), nodes])
        edges = torch.cat([graph.edge_list(), loops], dim=1)
        self.edges = edges[:, edges[2].argsort(stable=True)]
        self.second = self.into(torch.cat([self.rows["train"], self.rows["test"]]))
        self.first = self.into(self.second[0])
        self.is_read = torch.isin(nodes, self.into(self.into(self.rows["train"])[0])[0])
        # Nodes that send along the same relations form a group, whose messages are one product.
        sends = torch.zeros(self.count, self.relations, dtype=torch.bool)
        sends[self.first[0], self.first[1]] = True
        kinds, kind = sends.unique(dim=0, return_inverse=True)
        self.groups = [(nodes[kind == k], own.nonzero()[:, 0]) for k, own in enumerate(kinds)]
        keys = torch.cat([(r[:, None] * self.count + n).flatten() for n, r in self.groups])
        keys, order = keys.sort()
        self.messages = order[torch.searchsorted(keys, self.first[1] * self.count + self.first[0])]
        self.means = self.means_of(self.first), self.means_of(self.second)

    def into(self, nodes: Tensor) -> Tensor:
        return self.edges[:, torch.isin(self.edges[2], nodes)]

    def means_of(self, edges: Tensor) -> tuple[Tensor, Tensor]:
        """Each destination's edges, and each edge's share of its bag."""
        bag = edges[2] * self.relations + edges[1]
        return offsets(edges[2].bincount(minlength=self.count)), 1 / bag.bincount()[bag]


def accuracy(problem: Problem, paper: set[str]) -> float:
    def drawn(shape: tuple[int, ...], fans: int, std: float | None = None) -> Tensor:
        weight, bound = torch.empty(shape), (6 / fans) ** 0.5
        is_normal = std and "glorot" not in paper
        return weight.normal_(std=std or 0) if is_normal else weight.uniform_(-bound, bound)

    # Without `self_loop`, one more basis serves the self-loop alone, and so is the root's weight.
    relations, own = problem.relations, int("self_loop" not in paper)
    fans, bases = problem.count + HIDDEN, BASES + own
    tables = [drawn((bases, len(nodes), HIDDEN), fans, 0.01) for nodes, _ in problem.groups]
    mixes = [drawn((relations - own, BASES), relations + BASES, BASES**-0.5) for _ in range(2)]
    second, biases = drawn((bases, HIDDEN, 2), HIDDEN + 2), [torch.zeros(HIDDEN), torch.zeros(2)]
    decay = 1e-3 if "penalty" in paper else 5e-4
    groups: list[dict[str, Any]] = [
        {"params": tables, "weight_decay": decay},
        {"params": mixes[:1], "weight_decay": decay * ("coefficients" in paper)},
        {"params": [mixes[1], second, *biases[: 2 * own]]},
    ]
    initial = [table.clone() for table in tables]
    for weight in (*tables, *mixes, second, *biases):
        weight.requires_grad_()
    optimizer = torch.optim.Adam(groups, RATE, fused=True)

    def logits() -> Tensor:
        mix, last = (torch.block_diag(part, torch.eye(own)) for part in mixes)
        pairs = zip(problem.groups, tables, strict=True)
        rows = torch.cat([(mix[r] @ table.flatten(1)).view(-1, HIDDEN) for (_, r), table in pairs])
        (ptr, shares), (last_ptr, last_shares) = problem.means
        hidden = (segment_reduce(rows, ptr, problem.messages, shares) + biases[0]).relu()
        rows = (hidden @ torch.einsum("rb,bkm->krm", last, second).flatten(1)).view(-1, 2)
        index = problem.second[0] * relations + problem.second[1]
        return segment_reduce(rows, last_ptr, index, last_shares) + biases[1]

    train, test = problem.rows["train"], problem.rows["test"]
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits()[train], problem.labels[train]).backward()
        optimizer.step()
    with torch.no_grad():
        for (nodes, _), table, start in zip(problem.groups, tables, initial, strict=True):
            if "all_rows" not in paper:
                table.copy_(torch.where(problem.is_read[nodes, None], table, start))
        return float((logits()[test].argmax(1) == problem.labels[test]).float().mean())


def main() -> None:
    about = "; ".join(f"{name}: {meaning}" for name, meaning in CHOICES.items())
    parser = argparse.ArgumentParser(description=f"The paper's choices are these. {about}.")
    parser.add_argument("path")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("variants", nargs="+", help="heddle, paper, or choices joined by +")
    arguments = parser.parse_args()
    settings = compose({"experiment": "mutag", "data.path": arguments.path}, None)
    problem = Problem(training_data(settings, open_reader(settings.data)))
    for variant in arguments.variants:
        paper = {"heddle": set(), "paper": set(CHOICES)}.get(variant, set(variant.split("+")))
        if not paper <= set(CHOICES):
            parser.error(f"{variant}: the choices are {', '.join(CHOICES)}")
        found = []
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            found.append(accuracy(problem, paper))
        error = statistics.stdev(found) / len(found) ** 0.5
        print(f"{variant}: {statistics.mean(found):.3f} ± {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
