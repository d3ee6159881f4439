"""What the two samplers take and give: the CPU's kernels, and the torch code for any device.

The fields are tensors, and inside a kernel their NumPy views.
"""

from typing import Any, NamedTuple

STRATEGIES = ("uniform", "recent", "weighted")
UNIFORM, RECENT, WEIGHTED = range(3)


class Csc(NamedTuple):
    run_ptr: Any  # int64 [nodes + 1], each node's runs
    run_relation: Any  # int32 [runs]
    edge_ptr: Any  # int64 [runs + 1], each run's edges
    source: Any  # int32 or int64 [edges], global ids


class Rules(NamedTuple):
    """An array that does not apply is empty."""

    strategy: int
    edge_time: Any  # float64 [edges], ascending within each run
    row_time: Any  # float64 [frontier], the latest time that each row may see
    excluded: Any  # int64, ascending edge positions
    weight_sums: Any  # float64 [edges + 1], prefix sums of the weights
    # int64 [frontier]. With these, a row's draw follows its key, and neither its node's number nor
    # any edge that it cannot see.
    row_key: Any


class SampledBags(NamedTuple):
    source: Any  # [edges], global ids
    bag_ptr: Any  # int64 [bags + 1], each bag's sources
    bag_dst: Any  # int32 [bags], each bag's row of the frontier
    segment_ptr: Any  # int64 [segments + 1], each segment's bags
    dst_bags: Any  # int32 [bags], bag numbers in frontier order
    dst_ptr: Any  # int64 [frontier + 1], each frontier node's part of `dst_bags`
    degree: Any  # int64 [frontier], edges drawn
    position: Any  # int64 [edges], each edge's place in the CSC; empty unless asked for
