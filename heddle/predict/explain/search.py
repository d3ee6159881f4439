"""Finding what moves a score most, without trying everything that the prediction sees.

The search starts with the seeds' own columns, history and edges. Behind the edges that matter
most, it then tries their columns, and the columns and edges of the neighbours that they lead to.
Many edges are tried in groups, and a group that matters is split. Each round is one model pass.
"""

from dataclasses import dataclass, replace

import numpy as np

from heddle.predict.explain.changes import Change, Cut, EdgeCell, NodeCell, PairCell, Statistics
from heddle.predict.explain.effects import Effects
from heddle.predict.explain.inputs import Inputs

SEED_GROUPS = 64  # A seed's edges are tried in at most so many groups, and any others in `GROUPS`.
GROUPS = 16
TRIALS = 96  # About so many in a round.
ROUND_EDGES = 1 << 16  # Each trial reads the seeds' edges again, so a hub gets fewer trials.
EXTRA_ROUNDS = 3  # Beyond one for each hop. They follow only what could still be a main reason.


@dataclass
class Trial:
    change: Change
    route: tuple[int, ...] = ()  # The edges from a seed to where the change is.
    node: int = 0  # The node at which that route ends.
    effect: float = 0.0
    followed: bool = False  # Of a cut, whether what lies behind it has been tried.
    leading: int = 0  # Of a group of statistics, the position of the one that matters most alone.

    @property
    def size(self) -> int:
        return len(self.change.edges) if isinstance(self.change, Cut) else 1

    @property
    def edge(self) -> int:
        assert isinstance(self.change, Cut)
        return int(self.change.edges[0])


def strongest(effects: Effects, inputs: Inputs, top: int) -> list[Trial]:
    """Single edges, cells and groups of statistics, by the size of their effect."""
    view, search = effects.view, _Search(effects, inputs)
    waiting = [Trial(PairCell(column)) for column in inputs.of_pair()]
    waiting += map(Trial, inputs.statistics())
    for seed in view.seeds.tolist():
        waiting += search.around(seed, (), SEED_GROUPS)
    # A pass costs much the same for a few trials as for many, so a few edges need not wait.
    drawn, hops = view.numbers[-2], len(view.layers)
    if len(drawn) <= GROUPS:
        cuts = [trial for trial in waiting if isinstance(trial.change, Cut) and trial.size == 1]
        near = [trial for trial in cuts if trial.edge in drawn]
        waiting, hops = waiting + [one for trial in near for one in search.behind(trial)], hops - 1
    search.measure(waiting)
    groups = [trial for trial in search.found[:top] if isinstance(trial.change, Statistics)]
    singles = [_singles(trial) for trial in groups]
    waiting = [one for of_group in singles for one in of_group]
    seed_edges = sum(np.isin(edges.dst, view.seeds).sum() for edges in view.lists)
    width = int(np.clip(ROUND_EDGES // (1 + seed_edges), GROUPS, TRIALS))
    for number in range(hops + EXTRA_ROUNDS):
        main = search.found[min(top, 3) - 1 :][:1] if number >= hops else []
        trials = search.further(width, abs(main[0].effect) if main else 0.0)
        if not (trials or waiting):
            break
        search.measure(trials, waiting)
        waiting = []
    for group, of_group in zip(groups, singles, strict=True):
        defined = [one for one in of_group if one.effect] or of_group
        group.leading = max(defined, key=lambda one: one.effect * group.effect).leading
    return search.found[:top]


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

    def measure(self, trials: list[Trial], aside: list[Trial] | None = None) -> None:
        """Those `aside` get their effects, and are not kept."""
        both = trials + (aside or [])
        effects = self.effects([[trial.change] for trial in both])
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
        assert isinstance(lead.change, Cut)
        lead.followed = True
        if lead.size > 1:
            return _cuts(lead.change.edges, GROUPS, lead.route, lead.node)
        edge, edges, columns = lead.edge, self.view.edges, self.inputs.of_edge(lead.edge)
        cells = [Trial(EdgeCell(edge, column), lead.route, lead.node) for column in columns]
        other = int(edges.src[edge] + edges.dst[edge]) - lead.node
        return cells + self.around(other, (*lead.route, edge), GROUPS)

    def around(self, node: int, route: tuple[int, ...], groups: int) -> list[Trial]:
        """A node's columns, the edges that bring it messages, and those that only history sees."""
        if node in self._visited:
            return []
        self._visited.add(node)
        columns = self.inputs.of_node(node)
        trials = [Trial(NodeCell(node, column), route, node) for column in columns]
        *drawn, events = (
            numbers[slice(*edges.dst.searchsorted([node, node + 1]))]
            for edges, numbers in zip(self.view.lists, self.view.numbers, strict=True)
        )
        for parts, count in ((drawn, groups), ([events], GROUPS)):
            edges = np.unique(np.concatenate(parts))
            trials += _cuts(edges[self._untried[edges]], count, route, node)
            self._untried[edges] = False
        return trials


def _cuts(edges: np.ndarray, groups: int, route: tuple[int, ...], node: int) -> list[Trial]:
    parts = np.array_split(edges, min(groups, len(edges))) if len(edges) else []
    return [Trial(Cut(part), route, node) for part in parts]
