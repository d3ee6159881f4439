"""The edges that inference draws for some nodes, as a plain list, from a graph or an overlay."""

import numpy as np

from heddle.data.dataset import Dataset
from heddle.data.merged_runs import Draw, Drawn, arrays_of
from heddle.data.overlay import Overlay
from heddle.ops.cpu.merged import list_edges
from heddle.ops.cpu.sampling import count_positions, draw_positions
from heddle.ops.sampling_types import Csc, Rules

_NO_IDS, _NO_TIMES = np.empty(0, np.int64), np.empty(0)


class Drawer:
    """It draws as the sampler does with `fixed`, on the host."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        if not isinstance(dataset, Overlay):
            self.graph, keys = arrays_of(dataset.graph), dataset.graph.node_key
            self.csc, self.keys = Csc(*self.graph[:4]), None if keys is None else keys.numpy()

    def __call__(
        self, nodes: np.ndarray, now: np.ndarray | None, draw: Draw, most: float = np.inf
    ) -> Drawn | None:
        """None if there are more than `most`. It then reads no more of a hub than a fanout."""
        if isinstance(overlay := self.dataset, Overlay):
            return overlay.runs.draw(nodes, overlay.keys_at(nodes), now, draw, most)
        graph, csc = self.graph, self.csc
        keys = _NO_IDS if self.keys is None else self.keys[nodes]
        now = _NO_TIMES if now is None or not len(graph.time) else now
        rules = Rules(draw.strategy, graph.time, now, _NO_IDS, graph.weight_sums, keys)
        fanout = len(csc.source) if draw.fanout < 0 else min(draw.fanout, len(csc.source))
        if fanout > most and count_positions(csc, nodes, fanout, draw.each, rules).sum() > most:
            return None
        ptr, positions = draw_positions(csc, nodes, fanout, draw.each, draw.key, rules)
        if len(positions) > most:
            return None
        found, time = np.empty((4, len(positions)), np.int64), np.empty(len(positions))
        list_edges(graph, nodes, ptr, positions, found, time)
        return Drawn(found[0], found[1], found[2], found[3], time)
