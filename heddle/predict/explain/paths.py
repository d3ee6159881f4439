"""The strongest paths of a `model=paths`. Gradients shortlist them, and each is then measured by
hiding its edges."""

import heapq
import math
from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any, cast

import torch

from heddle.data.frontier import Frontier
from heddle.engine.paths import PathInference
from heddle.ops.reference import path_edges
from heddle.predict.explain.naming import link_named, node_named
from heddle.predict.explain.reasons import Reason
from heddle.tasks.base import Case
from heddle.tasks.pairs import PairTask

SPARE_PATHS = 10  # Measured beyond those that are shown.

Edge = tuple[int, int, int]  # As in `Graph.edge_list`.
Path = tuple[Edge, ...]


def strongest_paths(case: Case, top: int) -> tuple[list[Reason], float, str | None]:
    """The reasons, the score, and the class that it is about."""
    task, model = cast(PairTask, case.task), cast(PathInference, case.embed)
    source, target = case.seeds.tolist()
    asked, time = task.query_edges(case.edge), case.times(1)
    frontier = model.paths.to_pairs(asked, time)
    paths = _heaviest(_saliences(model, frontier), frontier, source, target, top + SPARE_PATHS)
    hiding = (model.without(torch.tensor(path).T) for path in paths)
    rows = torch.cat(
        [model(frontier), *(each(each.paths.to_pairs(asked, time)) for each in hiding)]
    )
    outputs = task.variant_outputs(case, (rows, rows)).cpu()
    no_trees: Any = None
    scores, label = task.explained(task.variant_scores(lambda: outputs, no_trees))
    dataset, effects = case.task.dataset, (scores[0] - scores[1:]).tolist()
    start = node_named(dataset, source)
    reasons = [
        Reason.of_path(start, [link_named(dataset, *edge) for edge in path], effect)
        for effect, path in zip(effects, paths, strict=True)
    ]
    reasons.sort(key=lambda reason: -abs(reason.effect))
    return reasons[:top], float(scores[0]), label


def _saliences(model: PathInference, frontier: Frontier) -> Counter[Edge]:
    """For each edge, the size of its messages times their gradients, over all layers."""
    network, batch = model.pipeline.model, model.pipeline.fetch(frontier, 0)
    inputs: list[tuple[Any, ...]] = []
    with ExitStack() as hooks, torch.enable_grad():
        for part in (each for layer in network.layers for each in (layer, layer.messages)):
            hooks.enter_context(part.register_forward_pre_hook(lambda _, args: inputs.append(args)))
        grads = torch.autograd.grad(network(batch).sum(), [sums for (sums,) in inputs[1::2]])
    found, there = Counter[Edge](), batch.frontier
    for number, (layer, grad) in enumerate(zip(network.layers, grads, strict=True)):
        (states, query, *_), (before, level) = inputs[2 * number], there.levels[number:][:2]
        _, relation, source, target = path_edges(there.edges, before.rows, level.rows)
        messages = states[source] * layer.relation_vectors(query, there)[0, relation]
        ends = before.rows.nodes[source], relation, level.rows.nodes[target]
        sizes = (messages * grad[target]).sum(1).abs().tolist()
        for *edge, size in zip(*(end.tolist() for end in ends), sizes, strict=True):
            found[edge[0], edge[1], edge[2]] += size
    return found


def _heaviest(
    saliences: Counter[Edge], frontier: Frontier, source: int, target: int, count: int
) -> list[Path]:
    """A beam search back from the target. A step weighs its share of all that enters its node."""
    into: dict[int, list[Edge]] = defaultdict(list)
    for edge in +saliences:
        into[edge[2]].append(edge)
    beam: list[tuple[float, Path]] = [(0.0, ())]
    found = []
    for level in reversed(frontier.levels[:-1]):
        near, longer = {source, *level.rows.nodes.tolist()}, []
        for weight, path in beam:
            edges = into[path[0][0] if path else target]
            total, met = sum(map(saliences.__getitem__, edges)), {target, *(e[0] for e in path)}
            longer += [
                (weight + math.log(saliences[edge] / total), (edge, *path))
                for edge in edges
                if edge[0] == source or (edge[0] in near and edge[0] not in met)
            ]
        found += [entry for entry in longer if entry[1][0][0] == source]
        beam = heapq.nlargest(4 * count, (entry for entry in longer if entry[1][0][0] != source))
    return [path for _, path in heapq.nlargest(count, found)]
