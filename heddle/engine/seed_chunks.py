"""How many timed seeds inference takes at once."""

from collections.abc import Sequence

from heddle.data.sampler import NeighborSampler
from heddle.engine.footprint import BlockSize, LayerCost

SEED_CHUNK_BYTES = 1 << 25
SEED_CHUNK_SIZE = 4096  # Enough that the fixed costs of a chunk no longer count.


def seeds_at_once(sampler: NeighborSampler, costs: Sequence[LayerCost], batch_size: int) -> int:
    """A batch of training, or more if their neighbourhoods are sure to be small."""
    if not costs or min(sampler.fanouts) < 0:
        return batch_size
    draws = len(sampler.graph.relations) if sampler.scope == "relation" else 1
    rows, total = 1, 0.0
    for fanout, cost in zip(sampler.fanouts, reversed(costs), strict=False):
        edges = rows * fanout * draws
        total += cost.of(BlockSize(rows, edges, edges, rows + edges))
        rows += edges
    return max(batch_size, min(SEED_CHUNK_SIZE, int(SEED_CHUNK_BYTES / total)))
