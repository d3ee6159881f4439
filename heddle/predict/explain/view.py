"""All that one prediction sees: the edges that its layers draw, and those that its history reads.

Reasons are chosen from these alone, so none can name an edge that the prediction could not see.
"""

from dataclasses import dataclass

import numpy as np

from heddle.data.dataset import Dataset
from heddle.engine.neighbourhood import EdgeList, Neighbourhood
from heddle.predict.explain.history import CaseHistory
from heddle.tasks.base import Case


@dataclass(frozen=True)
class View(Neighbourhood):
    """A neighbourhood that knows which of its edges are one and the same edge of the user's."""

    edges: EdgeList  # The distinct ones, in the user's direction.
    numbers: list[np.ndarray]  # For each of `lists`, each edge's position in `edges`.
    history: CaseHistory

    @staticmethod
    def of(case: Case) -> "View":
        embed = case.embed
        time = None if embed.graph.time is None else case.times(len(case.seeds))
        draws = embed.draws(len(embed.fanouts), timed=time is not None)
        history = CaseHistory(case)
        around = Neighbourhood.extract(case.dataset, case.seeds, time, draws, history.events())
        lists = [*around.layers, around.events]
        edges, numbers = _users_edges(case.dataset, EdgeList.joined(lists))
        stops = np.cumsum([len(layer.src) for layer in around.layers])
        return View(**vars(around), edges=edges, numbers=np.split(numbers, stops), history=history)

    @property
    def lists(self) -> list[EdgeList]:
        return [*self.layers, self.events]


def _users_edges(dataset: Dataset, seen: EdgeList) -> tuple[EdgeList, np.ndarray]:
    """The distinct edges, and the number of each of `seen` among them."""
    relations = dataset.graph.relations
    is_reverse = np.array([r.reverse for r in relations], bool)[seen.relation]
    symmetric = np.array([r in dataset.symmetric for r in relations], bool)[seen.relation]
    turned = is_reverse | symmetric & (seen.src > seen.dst)
    edges = seen._replace(
        src=np.where(turned, seen.dst, seen.src),
        relation=np.where(turned, dataset.graph.reverses.numpy()[seen.relation], seen.relation),
        dst=np.where(turned, seen.src, seen.dst),
    )
    # The two directions of a symmetric edge may come from two rows.
    keys = edges.row * ~symmetric, edges.dst, edges.src, edges.time, edges.relation
    order, is_new = np.lexsort(keys), np.ones(len(turned), bool)
    is_new[1:] = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    numbers = np.empty_like(order)
    numbers[order] = is_new.cumsum() - 1
    return edges.take(order[is_new]), numbers
