"""The check that the sampling kernels pass before they are first used."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from heddle.ops import sampling as reference
from heddle.ops.sampling_types import RECENT, UNIFORM, Csc, Numbering, Rules, TypeBags
from heddle.ops.segments import offsets, segment_ids

NODES, PERIOD, KEY = 20, 3, 0x7A3F_9C21_E5B8_4D17
# The fanout, whether each relation has its own, the latest edges, times, and the nodes' keys.
CASES = [
    (5, False, False, False, False),
    (3, True, False, True, True),
    (4, False, True, True, False),
    (2, True, True, True, False),
    (-1, False, False, True, False),
]


def _graph() -> tuple[Csc, Tensor, Tensor]:
    """With a hub, repeated edges and nodes that nothing reaches. Also its edges, and their times,
    which tie and are missing in one relation. Both times and sources ascend within a run."""
    generator = torch.Generator().manual_seed(0)  # The user's random state stays as it is.
    lengths = torch.randint(-5, 9, (NODES, 3), generator=generator).clamp(min=0)
    lengths[1, 1], lengths[2], lengths[3] = 600, 0, torch.tensor([9, 0, 0])
    node, relation = lengths.nonzero().unbind(1)
    edge_ptr = offsets(lengths[node, relation])
    run = segment_ids(edge_ptr, int(edge_ptr[-1]))
    source, time = (
        (run * 10 + torch.randint(10, run.shape, generator=generator)).sort().values % 10
        for _ in range(2)
    )
    source += relation[run] // 2 * 10
    csc = Csc(offsets((lengths > 0).sum(1)), relation.int(), edge_ptr, source.int())
    edges = torch.stack([source, relation[run], node[run]])
    return csc, edges, time.double().masked_fill(relation[run] == 0, -torch.inf)


def results(kernels: Any, device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The name of each output, with what the kernels give and what the reference gives."""
    (csc, edges, time), none = _graph(), torch.empty(0)
    numbering = Numbering(torch.tensor([0, 0, 1]), torch.arange(2), torch.tensor([0, 10, NODES]))
    rows, keys, hidden = torch.arange(0, NODES * PERIOD, 2), torch.arange(NODES) - 7, edges[:, ::11]
    nodes, now = rows // PERIOD, (rows % PERIOD * 4).double()

    def there(*tensors: Any) -> list[Any]:
        return [t.to(device) if isinstance(t, Tensor) else t for t in tensors]

    graph, numbers = Csc(*there(*csc)), Numbering(*there(*numbering))
    for fanout, each, recent, timed, keyed in CASES:
        given = there(time, now if timed else None, keys if keyed else None)
        draw = kernels.DrawRules(
            fanout, each, recent, KEY, *given, kernels.locate(graph, hidden, not timed)
        )
        found, roots = kernels.sample_bags(graph, nodes.to(device), draw, numbers, True)
        excluded = reference.locate(csc, hidden, not timed)
        strategy, row_key = RECENT if recent else UNIFORM, keys[nodes] if keyed else none
        rules = Rules(strategy, time, now if timed else none, excluded, none, row_key)
        drawn = reference.draw_edges(
            csc, nodes, fanout if fanout >= 0 else len(time), each, KEY, rules
        )
        expected = reference.group_into_bags(csc, nodes, drawn, numbering, True)
        yield from zip(expected._fields, found, expected, strict=True)
        yield "roots", torch.cat(roots), nodes.int() % 10

    bags, edges_of = (part.diff().tolist() for part in expected.segment_ptr)
    ptrs = expected.bag_ptr.split([count + 1 for count in bags])
    parts = expected.source.split(edges_of), ptrs, expected.bag_dst.split(bags)
    by_type = list(map(TypeBags, (0, 10), *parts))
    distinct, places = reference.next_rows(rows, PERIOD, by_type, numbering.type_starts)
    by_type = [TypeBags(*there(*part)) for part in by_type]
    found = kernels.next_rows(rows.to(device), PERIOD, by_type, numbers.type_starts)
    padding = distinct.new_full((len(places) - len(distinct),), NODES * PERIOD)
    yield from zip(("rows", "places"), found, (torch.cat([distinct, padding]), places), strict=True)


def compare_samples(kernels: Any, device: torch.device) -> None:
    with torch.device("cpu"):
        for name, found, expected in results(kernels, device):
            if not torch.equal(found.cpu(), expected):
                raise ArithmeticError(f"the `{name}` of a sample differs from the reference's")
