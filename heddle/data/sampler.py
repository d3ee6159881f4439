"""Neighbour sampling: from seed nodes to one block of bags for each layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from heddle.data.blocks import Bags, Block, ByLength, Sample, SampledEdges
from heddle.data.graph import Graph
from heddle.data.transfer import send
from heddle.ops import deduplicate
from heddle.ops import sampling as plain
from heddle.ops.checks import check_index, require, require_integers
from heddle.ops.cpu import sampling as kernels
from heddle.ops.dispatch import gpu_sampler
from heddle.ops.keys import stream_key
from heddle.ops.sampling_types import STRATEGIES, Numbering, Rules, SampledBags, TypeBags
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import Group, setting


class NeighborSampler:
    """Draws in-edges without replacement, as a function of (seed, step, hop, node) alone.

    It works on the graph's device, where its samples stay.

    Args:
        fanouts: One for each layer, from the seeds outward; -1 takes every neighbour.
        scope: `total` shares a fanout among all relations; `relation` gives it to each.
        strategy: `uniform`, the most `recent` edges, or `weighted` by the edges' weights.
        by_relation: Whether each relation is a segment, or each source type is.
        oldest_first: For a model that reads each bag in order: puts that in order of time, and
            fills in `Bags.by_length`.
        with_edges: Fills in `Bags.edges`.
        fixed: For inference. A node's draw then follows its id, so that it stays the same in any
            graph that gives the node the same edges up to the seed's time.
    """

    def __init__(
        self,
        graph: Graph,
        fanouts: Sequence[int],
        *,
        scope: str = "total",
        strategy: str = "uniform",
        by_relation: bool = True,
        oldest_first: bool = False,
        with_edges: bool = False,
        fixed: bool = False,
        seed: int = 0,
    ) -> None:
        require(scope in ("total", "relation"), f"scope must be total or relation, not {scope!r}")
        require(len(fanouts) > 0 and min(fanouts) >= -1, "fanouts must be numbers from -1 up")
        require(len(graph.run_ptr) == graph.num_nodes + 1, "the graph must hold its own edges")
        self.graph, self.fanouts, self.scope, self.seed = graph, tuple(fanouts), scope, seed
        for name, values, key in (
            ("recent", graph.time, "time"),
            ("weighted", graph.weight_sums, "weight"),
        ):
            if strategy == name and values is None:
                raise HeddleError(
                    f"sampler.strategy={name} needs edges with a `{key}` column in graph.yaml."
                )
        self.strategy, self.oldest_first = strategy, oldest_first
        self.with_edges, self.fixed = with_edges, fixed
        counts = graph.relation_counts
        self._segments = _Segments(counts if by_relation else [min(count, 1) for count in counts])
        self._numbering = self._segments.numbering(graph)
        self._code: Any = kernels if graph.source.is_cpu else plain
        # Triton's kernels, which take the place of `_code` where they can.
        self._gpu: Any = None if strategy == "weighted" else gpu_sampler(graph.device)
        if self._gpu and not all(self._gpu.can_draw(graph.csc, fanout) for fanout in fanouts):
            self._gpu = None

    def sample(
        self,
        seeds: Tensor,
        step: int,
        seed_time: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> Sample:
        """Sample around `seeds`, which are global ids in any order and may repeat.

        Args:
            seed_time: float64 `[seeds]`. At every hop, a seed sees only edges up to and including
                its time. A row of a block is then a (node, time) pair.
            exclude: `[3, edges]` as in `Graph.edge_list`. No copy of these is drawn at any hop.
        """
        require_integers("seeds", seeds)
        check_index("seeds", seeds, self.graph.num_nodes)
        excluded = None if exclude is None else self._positions(exclude)
        # A row is `node * period + slot`, where the slot numbers its time among the batch's.
        rows, period, times, device = seeds.cpu().long(), 1, None, self.graph.device
        if seed_time is not None and self.graph.time is not None:
            require(seed_time.shape == seeds.shape, "seed_time must have one value for each seed")
            times, slots = seed_time.cpu().double().unique(return_inverse=True)
            require(not times.isnan().any(), "seed_time must not hold NaN")
            rows, period, times = rows * len(times) + slots, max(1, len(times)), send(times, device)
        rows, seed_rows = (send(part, device) for part in deduplicate(rows))
        blocks: list[Block] = []
        for hop, fanout in enumerate(self.fanouts):
            if blocks:
                blocks[0], rows = self._expand(blocks[0], rows, period)
            nodes, row_time = (
                (rows, None) if times is None else (rows // period, times[rows % period])
            )
            key = stream_key("sample", self.seed, step, hop)
            blocks.insert(0, self.hop(nodes, fanout, key, row_time, excluded))
        return Sample(tuple(blocks), seed_rows, self.graph.type_starts, seeds, seed_time)

    def may_be_random(self, sample: Sample) -> bool:
        """Whether another step could give these seeds other edges. The sample needs `Bags.edges`.

        The `recent` strategy draws at random only from a relation that has no times.
        """
        for block, fanout in zip(sample.blocks, reversed(self.fanouts), strict=True):
            for bags in block.bags:
                assert bags.edges is not None and bags.edges.time is not None
                ends = bags.bag_ptr[1:][bags.bag_ptr.diff() == fanout]
                if bags.edges.time[ends - 1].isneginf().any():
                    return True
        return self.strategy != "recent"

    def _positions(self, edges: Tensor) -> Any:
        """Where the graph holds `edges`, in the form that the code for its device reads."""
        require(edges.dim() == 2 and len(edges) == 3, "exclude must have the shape [3, edges]")
        check_index("exclude", edges[2], self.graph.num_nodes)
        code = self._gpu or self._code
        return code.locate(self.graph.csc, edges.long(), self.graph.time is None)

    def _rules(
        self, nodes: Tensor, draws: bool, row_time: Tensor | None, excluded: Tensor | None
    ) -> Rules | None:
        keys = self.graph.node_key if self.fixed and draws else None
        if self.strategy == "uniform" and row_time is None and excluded is None and keys is None:
            return None
        none = self._numbering.segment_of[:0]
        edge_time, row_times, weight_sums = (
            none.double() if values is None else values
            for values in (self.graph.time, row_time, self.graph.weight_sums)
        )
        positions = none if excluded is None else excluded
        row_keys = none if keys is None else keys.index_select(0, nodes)
        strategy = STRATEGIES.index(self.strategy)
        return Rules(strategy, edge_time, row_times, positions, weight_sums, row_keys)

    def _bags(
        self, nodes: Tensor, fanout: int, key: int, row_time: Tensor | None, excluded: Any
    ) -> tuple[SampledBags, Sequence[Tensor]]:
        """The bags, and `nodes` as ids within types."""
        graph, wanted = self.graph, (self._numbering, self.with_edges or self.oldest_first)
        each, recent = self.scope == "relation", self.strategy == "recent"
        if self._gpu and self._gpu.can_draw(graph.csc, fanout):
            keys = graph.node_key if self.fixed else None
            limits = graph.time, row_time, keys, excluded
            draw = self._gpu.DrawRules(fanout, each, recent, key, *limits)
            return self._gpu.sample_bags(graph.csc, nodes, draw, *wanted)
        rules = self._rules(nodes, fanout > 0, row_time, excluded)
        fanout = len(graph.source) if fanout < 0 else min(fanout, len(graph.source))
        edges = self._code.draw_edges(graph.csc, nodes, fanout, each, key, rules)
        drawn = self._code.group_into_bags(graph.csc, nodes, edges, *wanted)
        return drawn, graph.split_by_type(nodes.to(graph.source.dtype))

    def hop(
        self,
        nodes: Tensor,
        fanout: int,
        key: int = 0,
        row_time: Tensor | None = None,
        excluded: Any = None,
    ) -> Block:
        """The block that reaches ascending global `nodes`, with sources as ids within types.

        `excluded` comes from `_positions`.
        """
        graph = self.graph
        drawn, roots = self._bags(nodes.long(), fanout, key, row_time, excluded)
        if self.oldest_first and graph.time is not None:
            drawn = _oldest_first(drawn, graph.time)
        host, (bag_counts, edge_counts) = self._segments.by_type(drawn.segment_ptr)
        sizes = self._segments.ptr_sizes
        index = drawn.source.split_with_sizes(edge_counts)
        dst = drawn.bag_dst.split_with_sizes(bag_counts)
        bag_ptr = drawn.bag_ptr.split_with_sizes([count + 1 for count in bag_counts])
        ptr, host_ptr, host_edge_ptr = (
            part.split_with_sizes(sizes) for part in (send(host[0], graph.device), *host)
        )
        edges = _edges(graph, drawn, row_time, index, bag_counts) if self.with_edges else None
        bags = tuple(
            Bags(
                index=index[number],
                bag_ptr=bag_ptr[number],
                ptr=ptr[number],
                host_ptr=host_ptr[number],
                dst=dst[number],
                roots=roots[number],
                by_length=ByLength.of(bag_ptr[number]) if self.oldest_first else None,
                host_edge_ptr=host_edge_ptr[number],
                edges=edges[number] if edges else None,
            )
            for number in range(len(sizes))
        )
        return Block(bags, drawn.dst_ptr, drawn.dst_bags, drawn.degree)

    def _expand(self, block: Block, rows: Tensor, period: int) -> tuple[Block, Tensor]:
        """Make a block's sources local. They are the next hop's rows.

        Triton's kernels leave spare rows at the end, which the next hop leaves out.
        """
        by_type = zip(self.graph.type_starts, block.bags, strict=False)
        sources = [TypeBags(start, b.index, b.bag_ptr, b.dst) for start, b in by_type]
        rows, places = (self._gpu or self._code).next_rows(
            rows[: block.degree.shape[0]], period, sources, self._numbering.type_starts
        )
        parts = places.split_with_sizes(
            [*block.dst_counts, *(b.index.shape[0] for b in block.bags)]
        )
        bags = tuple(
            replace(b, roots=roots, index=index)
            for b, roots, index in zip(block.bags, parts, parts[len(sources) :], strict=False)
        )
        return replace(block, bags=bags), rows


class _Segments:
    """Which segments each source type has."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts, self.ptr_sizes = counts, [count + 1 for count in counts]
        self._starts = np.array([0, *accumulate(counts)])
        # For each entry of the types' own `ptr`s: its place in a `ptr` of all, and its type's.
        types = np.arange(len(counts)).repeat(self.ptr_sizes)
        self._places, self._firsts = np.arange(len(types)) - types, self._starts[types]

    def numbering(self, graph: Graph) -> Numbering:
        segment_of = np.arange(len(graph.relations))
        if self._starts[-1] < len(segment_of):  # A type's relations share one segment.
            segment_of = self._starts[:-1].repeat(graph.relation_counts)
        parts = segment_of, np.arange(len(self.counts)).repeat(self.counts), graph.type_starts
        return Numbering(*(torch.tensor(p, dtype=torch.int64).to(graph.device) for p in parts))

    def by_type(self, ptrs: Tensor) -> tuple[list[Tensor], list[list[int]]]:
        """For each `ptr` over all segments: the types' own, end to end, and each type's total."""
        at = ptrs.numpy()
        local = at.take(self._places, 1) - at.take(self._firsts, 1)
        ends = at.take(self._starts, 1)
        return list(map(torch.from_numpy, local)), (ends[:, 1:] - ends[:, :-1]).tolist()


def _oldest_first(drawn: SampledBags, time: Tensor) -> SampledBags:
    lengths = drawn.bag_ptr.diff().clamp(min=0)  # Between two types, the offsets start again.
    bag = torch.repeat_interleave(lengths, output_size=len(drawn.source))
    order = time[drawn.position].argsort(stable=True)
    order = order[bag[order].argsort(stable=True)]
    return drawn._replace(source=drawn.source[order], position=drawn.position[order])


def _edges(
    graph: Graph,
    drawn: SampledBags,
    row_time: Tensor | None,
    sources: Sequence[Tensor],
    bag_counts: list[int],
) -> list[SampledEdges]:
    """One for each source type."""

    def parts(values: Tensor | None, at: Tensor, counts: list[int]) -> Sequence[Tensor | None]:
        if values is None:
            return [None] * len(counts)
        return values.index_select(0, at).split_with_sizes(counts)

    at, counts = drawn.position, [part.shape[0] for part in sources]
    ids = torch.full_like(at, -1) if graph.edge_id is None else graph.edge_id.index_select(0, at)
    time, now = parts(graph.time, at, counts), parts(row_time, drawn.bag_dst, bag_counts)
    return list(map(SampledEdges, ids.split_with_sizes(counts), sources, time, now))


@dataclass
class SamplerSettings(Group):
    prefix: ClassVar[str] = "sampler."
    fanouts: Any = setting(
        [25, 20],
        "Neighbours for each layer from the seeds outward, or one number for all; -1 takes all. "
        "At most 1,000,000,000.",
    )
    fanout_scope: str = setting(
        "total", "A fanout covers all relations together, or each.", choices=("total", "relation")
    )
    batch_size: int = setting(1024, "Seeds for each rank and step.", least=1, most=10**9)
    strategy: str = setting("uniform", "How neighbours are drawn.", choices=STRATEGIES)
    epoch_size: int | None = setting(
        None,
        "Labels: an epoch draws at most so many rows, favouring later ones and the rarer of two "
        "classes, and is validated on about half as many. null takes all.",
        least=4,
    )
    prefetch: int | None = setting(
        None,
        "Batches that a thread prepares ahead; null for 2 with a GPU, and else 0.",
        least=0,
        most=100,
    )

    def check(self) -> None:
        given = self.fanouts if isinstance(self.fanouts, list) else [self.fanouts]
        if not given or any(type(n) is not int or not -1 <= n <= 10**9 for n in given):
            raise self.error(
                "fanouts", "expected whole numbers from -1 up to 10^9, such as [25,20] or 10."
            )

    def for_layers(self, layers: int) -> list[int]:
        given = self.fanouts if isinstance(self.fanouts, list) else [self.fanouts]
        if given == SamplerSettings().fanouts:  # The default serves any depth.
            return (given + given[-1:] * layers)[:layers]
        if len(given) not in (1, layers):
            raise self.error(
                "fanouts", f"give one for each of the {layers} layers, or one for all."
            )
        return given * (layers // len(given))
