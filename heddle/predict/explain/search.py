"""Finding what moves a score most, without trying everything that the prediction sees.

The search starts with the seeds' own columns, history and edges. Behind the edges that matter
most, it then tries their columns, and the columns and edges of the neighbours that they lead to.
Many edges are tried in groups, and a group that matters is split. Each round is one model pass.

That a post has an author says nothing, since every post has one. So such an edge is never cut. Its
neighbour is compared with a typical one, and what lies behind it is always tried.
"""

from dataclasses import dataclass, replace

import numpy as np

from heddle.predict.explain.changes import (
    IDENTITY,
    PAIR,
    Change,
    Cut,
    EdgeCell,
    NodeCell,
    PairCell,
    Statistics,
    Swap,
    Variant,
)
from heddle.predict.explain.effects import Effects
from heddle.predict.explain.inputs import Inputs
from heddle.predict.explain.typical import Typical

SEED_GROUPS = 64  # A seed's edges are tried in at most so many groups, and any others in `GROUPS`.
GROUPS = 16
TRIALS = 96  # About so many in a round.
ROUND_EDGES = 1 << 16  # Each trial reads the seeds' edges again, so a hub gets fewer trials.
EXTRA_ROUNDS = 3  # Beyond one for each hop. They follow only what could still be a main reason.
RESTATED = 1 / 3  # A usual edge gives way to a reason behind it with this share of its effect.


@dataclass
class Trial:
    change: Change | Swap
    route: tuple[int, ...] = ()  # The edges from a seed to where the change is.
    node: int = 0  # The node at which that route ends.
    effect: float = 0.0
    followed: bool = False  # Of a cut, whether what lies behind it has been tried.
    leading: int = 0  # Of a group of statistics, the position of the one that matters most alone.
    is_usual: bool = False  # Of an edge, whether nearly all nodes of its kind have such a one.
    words: tuple[str, ...] = ()  # Of a text, those that matter.

    @property
    def size(self) -> int:
        return len(self.change.edges) if isinstance(self.change, Cut) else 1

    @property
    def edge(self) -> int:
        if isinstance(self.change, Cut):
            return int(self.change.edges[0])
        assert isinstance(self.change, Swap)
        return self.change.edge

    @property
    def variant(self) -> Variant:
        return self.change.changes if isinstance(self.change, Swap) else [self.change]

    def restates(self, other: "Trial") -> bool:
        """Whether this edge owes much of its effect to `other`, which says more."""
        change = other.change
        is_part = isinstance(self.change, Swap) and change in self.change.changes
        is_behind = self.edge in other.route or (
            isinstance(change, EdgeCell) and change.edge == self.edge
        )
        return (is_part or is_behind) and other.effect / self.effect >= RESTATED


def strongest(effects: Effects, inputs: Inputs, top: int) -> list[Trial]:
    """Single edges, cells and groups of statistics, by the size of their effect."""
    view, search = effects.view, _Search(effects, inputs)
    waiting = [Trial(PairCell(column)) for column in inputs.of_pair()]
    for seed in view.seeds.tolist():
        waiting += search.around(seed, (), SEED_GROUPS)
    waiting += map(Trial, search.statistics)
    # A pass costs much the same for a few trials as for many, so a few edges need not wait.
    drawn, hops = view.numbers[-2], len(view.layers)
    if len(drawn) <= GROUPS:
        cuts = [trial for trial in waiting if isinstance(trial.change, Cut) and trial.size == 1]
        near = [trial for trial in cuts if trial.edge in drawn]
        waiting, hops = waiting + [one for trial in near for one in search.behind(trial)], hops - 1
    search.measure(waiting)
    sure = [trial for trial in search.found if not trial.is_usual]
    groups = [trial for trial in sure[:top] if isinstance(trial.change, Statistics)]
    singles = [_singles(trial) for trial in groups]
    waiting = [one for of_group in singles for one in of_group]
    seed_edges = sum(np.isin(edges.dst, view.seeds).sum() for edges in view.lists)
    width = int(np.clip(ROUND_EDGES // (1 + seed_edges), GROUPS, TRIALS))
    for number in range(hops + EXTRA_ROUNDS):
        main = search.reasons()[min(top, 3) - 1 :][:1] if number >= hops else []
        trials = search.further(width, abs(main[0].effect) if main else 0.0)
        if not (trials or waiting):
            break
        search.measure(trials, waiting)
        waiting = []
    for group, of_group in zip(groups, singles, strict=True):
        defined = [one for one in of_group if one.effect] or of_group
        group.leading = max(defined, key=lambda one: one.effect * group.effect).leading
    return search.reasons()[:top]


def _singles(group: Trial) -> list[Trial]:
    change = group.change
    assert isinstance(change, Statistics)
    return [Trial(replace(change, positions=(at,)), leading=at) for at in change.positions]


class _Search:
    def __init__(self, effects: Effects, inputs: Inputs) -> None:
        self.effects, self.inputs, self.view = effects, inputs, effects.view
        self.found: list[Trial] = []  # The strongest first.
        self._leads: list[Trial] = []  # Cuts that nothing has looked behind yet.
        self._visited: set[int] = set()
        self._untried = np.ones(len(self.view.edges.src), bool)
        self.typical, seeds = Typical(inputs.case), inputs.case.seeds.tolist()
        usual = {
            of: self.typical.history(seeds[of], row.values)
            for of, row in inputs.histories.items()
            if of != PAIR
        }
        self.statistics = [replace(s, typical=usual.get(s.of)) for s in inputs.statistics()]

    def reasons(self) -> list[Trial]:
        found = self.found
        return [t for t in found if not (t.is_usual and any(map(t.restates, found)))]

    def measure(self, trials: list[Trial], aside: list[Trial] | None = None) -> None:
        """Those `aside` get their effects, and are not kept."""
        both = trials + (aside or [])
        effects = self.effects([trial.variant for trial in both])
        for trial, effect in zip(both, effects, strict=True):
            trial.effect = float(effect)
        self.found += [trial for trial in trials if trial.size == 1 and trial.effect]
        self.found.sort(key=lambda trial: -abs(trial.effect))
        self._leads += [t for t in trials if isinstance(t.change, Cut) and not t.followed]
        # Many small effects add up too, so a large group must show more.
        self._leads.sort(key=lambda trial: abs(trial.effect) / trial.size**0.5)

    def further(self, width: int, least: float) -> list[Trial]:
        """About `width` trials behind the best leads whose effect is at least `least`."""
        self._leads = [trial for trial in self._leads if abs(trial.effect) >= least]
        trials: list[Trial] = []
        while self._leads and len(trials) < width:
            trials += self.behind(self._leads.pop())
        return trials

    def behind(self, lead: Trial) -> list[Trial]:
        """The parts of a group. For one edge, its cells and what is around its other end."""
        lead.followed = True
        if isinstance(lead.change, Cut) and lead.size > 1:
            return _cuts(lead.change.edges, GROUPS, lead.route, lead.node)
        edge, columns = lead.edge, self.inputs.of_edge(lead.edge)
        cells = [Trial(EdgeCell(edge, column), lead.route, lead.node) for column in columns]
        return cells + self.around(self._other_end(edge, lead.node), (*lead.route, edge), GROUPS)

    def _other_end(self, edge: int, node: int) -> int:
        return int(self.view.edges.src[edge] + self.view.edges.dst[edge]) - node

    def _cells(self, node: int) -> list[NodeCell]:
        named = int(self.view.nodes[node])
        return [NodeCell(node, self.typical.column(named, c)) for c in self.inputs.of_node(node)]

    def _edges_into(self, node: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Their numbers and their relations, for each of the view's lists."""
        lists, numbers = self.view.lists, self.view.numbers
        spans = [slice(*edges.dst.searchsorted([node, node + 1])) for edges in lists]
        relations = [edges.relation[span] for edges, span in zip(lists, spans, strict=True)]
        return [own[span] for own, span in zip(numbers, spans, strict=True)], relations

    def around(self, node: int, route: tuple[int, ...], groups: int) -> list[Trial]:
        """A node's columns, the edges that bring it messages, and those that only history sees."""
        if node in self._visited:
            return []
        self._visited.add(node)
        trials = [Trial(cell, route, node) for cell in self._cells(node)]
        (*drawn, events), relations = self._edges_into(node)
        usual = self._usual(
            node, route, np.concatenate([*drawn, events]), np.concatenate(relations)
        )
        for parts, count in ((drawn, groups), ([events], GROUPS)):
            edges = np.unique(np.concatenate(parts))
            trials += _cuts(edges[self._untried[edges]], count, route, node)
            self._untried[edges] = False
        swaps = [trial for trial in usual if isinstance(trial.change, Swap)]
        return trials + usual + [trial for swap in swaps for trial in self.behind(swap)]

    def _usual(
        self, node: int, route: tuple[int, ...], edges: np.ndarray, relations: np.ndarray
    ) -> list[Trial]:
        """The trials of those of a node's edges that nearly all of its kind have. Of several, one
        can be cut, since the node is then left with the others."""
        trials = []
        for relation in np.unique(relations).tolist():
            own = np.unique(edges[relations == relation])
            untried = own[self._untried[own]]
            if not len(untried) or len(own) > GROUPS:
                continue
            if self.typical.needs(int(self.view.nodes[node]), relation, len(own)):
                self._untried[own] = False
                for at, edge in enumerate(untried.tolist()):
                    one = (
                        Cut(untried[at : at + 1])
                        if len(own) > 1
                        else self._swap(edge, node, relation)
                    )
                    trials.append(Trial(one, route, node, is_usual=True))
        return trials

    def _swap(self, edge: int, node: int, relation: int) -> Swap:
        """The neighbour gets typical cells and a typical history. In a model without history its
        other edges say who it is, so it loses those."""
        other, step = self._other_end(edge, node), self.inputs.dataset.graph.relations[relation]
        changes: list[Change] = []
        if other != node:  # A loop carries a node's own late columns, and has no neighbour.
            changes += [*self._cells(other), NodeCell(other, IDENTITY)]
            others = np.setdiff1d(np.concatenate(self._edges_into(other)[0]), [edge])
            if len(others) and not self.inputs.histories:
                changes.append(Cut(others))
        for group in list(self.statistics):
            column = self.inputs.histories[group.of].columns[group.positions[0]]
            if group.of == PAIR or self.view.seeds[group.of] != node or column.path[-1:] != (step,):
                continue
            if column.sources and len(column.reach) == 1 and column.group != "running effects":
                self.statistics.remove(group)  # It only repeats a cell of the edge or neighbour.
            elif len(column.reach) > 1:
                changes.append(group)
        return Swap(edge, changes)


def _cuts(edges: np.ndarray, groups: int, route: tuple[int, ...], node: int) -> list[Trial]:
    parts = np.array_split(edges, min(groups, len(edges))) if len(edges) else []
    return [Trial(Cut(part), route, node) for part in parts]
