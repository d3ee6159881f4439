"""Inference may multiply a table by a relation's weight once, and then sum the products.

That pays where a relation has few sources for its bags, or where the layer's output is much
narrower than its input. The result differs from that of the usual order only by rounding.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from heddle.data.blocks import Block
from heddle.data.feature_tables import PlacedFeatures
from heddle.data.mapped import RowWriter
from heddle.engine.memory import output_budget
from heddle.engine.pipeline import Pipeline
from heddle.models.messages import Source, SumLayer, linear

LEAST_EDGES = 1 << 19  # Of a relation. With fewer there is little to gain.
ROWS_AT_ONCE = 1 << 14
READ_COST = 12  # Reading a value of a scattered row takes as long as so many multiplications.
MOST_SHARE = 0.6  # Of the usual order's cost. That order hides some reading behind multiplying.


class Projections:
    """The products for one layer, each made when the first chunk needs it.

    Args:
        nodes: The ascending nodes of all chunks, which take every neighbour.
    """

    def __init__(self, pipeline: Pipeline, layer: int, nodes: Tensor) -> None:
        self.layer, graph = pipeline.model.layers[layer], pipeline.sampler.graph
        self.room = output_budget(pipeline.settings) // 2
        self.made: dict[int, tuple[Tensor | None, ...]] = {}
        # For each source type and segment, about how many edges and bags this rank will meet.
        self.edges, self.bags = (defaultdict[tuple[int, int], float](float) for _ in range(2))
        asked = [len(ids) / pipeline.ranks.size for ids in graph.split_by_type(nodes)]
        segments = [0] * len(asked)
        for (src, dst), count in zip(pipeline.shape.relations, graph.edge_counts, strict=True):
            edges = count * asked[dst] / max(1, graph.node_counts[dst])
            self.edges[src, segments[src]] += edges
            self.bags[src, segments[src]] += min(edges, asked[dst])
            segments[src] += self.layer.needs.by_relation

    @staticmethod
    def of(pipeline: Pipeline, layer: int, nodes: Tensor) -> "Projections | None":
        """None unless the layer is a plain sum of products, on the CPU, and the graph is large."""
        model, own = pipeline.model, pipeline.model.layers[layer]
        is_linear = isinstance(own, SumLayer) and own.needs.reduce != "max" and not model.foreign
        is_large = len(pipeline.sampler.graph.source) >= LEAST_EDGES
        is_plain = model.edges is None and pipeline.placement.gpu is None
        return Projections(pipeline, layer, nodes) if is_linear and is_large and is_plain else None

    def add_to(
        self, block: Block, sources: Sequence[Source], features: Sequence[PlacedFeatures]
    ) -> Block:
        """The block, with `Bags.products` for the types whose source is their whole table."""
        by_type = list(block.bags)
        for number, (source, placed) in enumerate(zip(sources, features, strict=True)):
            if placed.fixed is not None and source is placed.fixed.table:
                if number not in self.made:
                    self.made[number] = self._products(number, placed.fixed.table)
                by_type[number] = replace(by_type[number], products=self.made[number])
        return replace(block, bags=tuple(by_type))

    def _products(self, number: int, table: Tensor) -> tuple[Tensor | None, ...]:
        weights = self.layer.weights()[number]
        if weights.dim() != 3:  # Diagonal blocks.
            return ()
        (segments, k, m), rows = weights.shape, len(table)
        products: list[Tensor | None] = [None] * segments
        for segment in sorted(range(segments), key=lambda own: -self.edges[number, own]):
            edges, bags = self.edges[number, segment], self.bags[number, segment]
            usual = bags * k * m + READ_COST * edges * k
            cost = rows * k * m + READ_COST * (rows * (k + 2 * m) + edges * m)
            size = rows * m * table.itemsize
            if edges >= LEAST_EDGES and cost < MOST_SHARE * usual and size <= self.room:
                self.room -= size
                products[segment] = self._product(table, weights[segment])
        return tuple(products) if any(own is not None for own in products) else ()

    def _product(self, table: Tensor, weight: Tensor) -> Tensor:
        writer = RowWriter(len(table))  # It has huge pages.
        for rows in table.split(ROWS_AT_ONCE):
            writer.append(linear(rows, weight, None, self.layer.shape.backend))
        return writer.finish()
