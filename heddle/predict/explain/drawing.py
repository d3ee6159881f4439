"""Where the page draws the few nodes and edges that an explanation's main reasons lie on.

The node is on the left, with a column for each hop. A pair's destination is on the right.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from heddle.predict.explain.reasons import Explanation, NamedEdge, Node, Reason

MAX_NODES = 9
MAX_CELLS = 4  # In one node's box.
WIDTH, GAP, LINE, PADDING, SPACE = 250, 140, 18, 14, 16  # Of boxes, in pixels.


@dataclass
class Box:
    node: Node
    hops: int
    parent: "Box | None" = None
    of_target: bool = False  # Whether it was reached from a pair's destination.
    cells: list[Reason] = field(default_factory=list)
    x: float = 0
    y: float = 0

    @property
    def height(self) -> int:
        return PADDING + LINE * (1 + len(self.cells))

    @property
    def middle(self) -> float:
        return self.y + self.height / 2

    def port(self, other: "Box") -> float:
        """Where an arrow meets it: a little towards the other end, so that heads stay apart."""
        room = self.height / 2 - 5
        return self.middle + room * math.tanh((other.middle - self.middle) / (5 * room))


@dataclass(frozen=True)
class Arrow:
    curve: str  # As an SVG path.
    x: float  # Of its label.
    y: float
    relation: str
    effect: float  # Of the strongest reason on it, or 0 if it only leads to one.


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    boxes: list[Box]
    arrows: list[Arrow]


def drawing_of(explanation: Explanation) -> Drawing:
    boxes = {explanation.node: Box(explanation.node, 0)}
    if explanation.target:
        boxes.setdefault(explanation.target, Box(explanation.target, 0, of_target=True))
    links: dict[NamedEdge, float] = {}
    for reason in explanation.reasons:
        ends = {node for link in reason.route for node in (link.src, link.dst)}
        if len(ends | boxes.keys()) > MAX_NODES:
            continue
        for link in reason.route:
            near, far = (link.src, link.dst) if link.src in boxes else (link.dst, link.src)
            boxes.setdefault(
                far, Box(far, boxes[near].hops + 1, boxes[near], boxes[near].of_target)
            )
            is_cause = reason.kind == "path" or (reason.dst and link is reason.route[-1])
            links[link] = links.get(link) or (reason.effect if is_cause else 0.0)
        on_node = reason.kind == "feature" and not (reason.dst and reason.route)
        if on_node and len(boxes[reason.src].cells) < MAX_CELLS:
            boxes[reason.src].cells.append(reason)
    placed = list(boxes.values())
    _place(placed)
    # Between two nodes, only the strongest edge has room.
    by_ends = {
        frozenset((link.src, link.dst)): (link, effect)
        for link, effect in sorted(links.items(), key=lambda entry: abs(entry[1]))
    }
    arrows = [_arrow(boxes[k.src], boxes[k.dst], k.relation, e) for k, e in by_ends.values()]
    width = max([box.x + WIDTH for box in placed] + [arrow.x + GAP / 2 for arrow in arrows])
    return Drawing(width, max(box.y + box.height for box in placed), placed, arrows)


def _place(boxes: list[Box]) -> None:
    """Each box is level with its parent, or else as little below as there is room for."""
    last, is_pair = max(box.hops for box in boxes) + 1, any(box.of_target for box in boxes)
    seeds = [box for box in boxes if box.parent is None]
    # The top row of a pair stays free for the edges between its two ends.
    top = max(box.height for box in seeds) / 2 + 2 * SPACE if is_pair else 0
    free: dict[float, float] = defaultdict(lambda: top)
    for hops in range(last):
        column = [box for box in boxes if box.hops == hops]
        for box in sorted(column, key=lambda box: box.parent.y if box.parent else 0):
            box.x = (last - hops if box.of_target else hops) * (WIDTH + GAP)
            if box.parent:
                box.y = max(free[box.x], box.parent.middle - box.height / 2 if hops > 1 else 0)
                free[box.x] = box.y + box.height + SPACE
    if not is_pair and last > 1:
        seeds[0].y = max(0, (free[WIDTH + GAP] - SPACE - seeds[0].height) / 2)


def _arrow(src: Box, dst: Box, relation: str, effect: float) -> Arrow:
    y, end_y = src.port(dst), dst.port(src)
    if src.x == dst.x:
        x = end_x = src.x + WIDTH
        bend = x + GAP / 1.5
        y, end_y = (y - LINE / 2, y + LINE / 2) if src is dst else (y, end_y)
    else:
        x, end_x = src.x + WIDTH * (src.x < dst.x), dst.x + WIDTH * (dst.x < src.x)
        bend = (x + end_x) / 2
    curve = f"M{x:g} {y:g} C{bend:g} {y:g} {bend:g} {end_y:g} {end_x:g} {end_y:g}"
    return Arrow(curve, (x + end_x + 6 * bend) / 8, (y + end_y) / 2, relation, effect)
