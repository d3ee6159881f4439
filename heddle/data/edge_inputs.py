"""What a message carries beside its source's row: its edge's features, and how old things are.

The loader reduces these over each bag, as it does fixed node features, so no row is kept for each
edge unless a layer asks for that.
"""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from heddle.data.batch import EdgeInputs, EdgeRows, Lookup, Needs, fetch_bags
from heddle.data.blocks import Bags, Block
from heddle.data.dataset import Columns, Dataset, EdgeTable, Features, InputShape, TokenBags
from heddle.data.feature_tables import PlacedFeatures
from heddle.data.placement import Placement
from heddle.data.transfer import send
from heddle.ops.dispatch import kernels_for
from heddle.ops.segments import concatenate, offsets, segment_ids
from heddle.runtime.errors import HeddleError

# In units of time. An age is encoded once for each, and that input is 1/2 at this age.
AGE_SCALES = (0.25, 1.0, 4.0, 16.0, 64.0, 256.0)


@dataclass(frozen=True)
class TableLayout:
    name: str
    inputs: InputShape
    dates: int


@dataclass(frozen=True)
class EdgeLayout:
    """The inputs of the edges that leave each node type. It is stored with the model.

    They come in parts: the age of the edge and of its source's dates, if there is a `unit`; then
    for each table its features, and the ages of its dates.
    """

    unit: float | None
    source_dates: tuple[int, ...]
    tables: tuple[tuple[TableLayout, ...], ...]

    @staticmethod
    def of(dataset: Dataset, unit: float | None) -> "EdgeLayout | None":
        """None where edges have nothing to carry."""
        graph = dataset.graph
        tables = tuple(
            tuple(
                layout
                for table in dataset.edge_tables
                if any(name in (r.src, r.dst) for r in set(table.relations) & set(graph.relations))
                and (layout := _table_layout(table, unit))
            )
            for name in graph.node_types
        )
        dates = tuple(_width(features.dates) for features in dataset.features)
        return EdgeLayout(unit, dates, tables) if unit or any(tables) else None

    def parts(self, source_type: int) -> dict[tuple[str, ...], InputShape]:
        """In order, each under a name that is the same in another run."""

        def ages(columns: int) -> InputShape:
            return InputShape(
                columns * len(AGE_SCALES) if self.unit and columns else None, None, None
            )

        parts: dict[tuple[str, ...], InputShape] = {
            ("age",): ages(1),
            ("source's dates",): ages(self.source_dates[source_type]),
        }
        for table in self.tables[source_type]:
            parts |= {
                (table.name, "features"): table.inputs,
                (table.name, "dates"): ages(table.dates),
            }
        return {name: shape for name, shape in parts.items() if _has_inputs(shape)}


def _width(columns: Columns | None) -> int:
    return len(columns.names) if columns else 0


def _has_inputs(shape: InputShape) -> bool:
    return shape.dense is not None or shape.vocabulary is not None


def _table_layout(table: EdgeTable, unit: float | None) -> TableLayout | None:
    shape, dates = InputShape.of(table.features), _width(table.features.dates) * bool(unit)
    return TableLayout(table.name, shape, dates) if _has_inputs(shape) or dates else None


@dataclass(frozen=True)
class _PlacedTable:
    start: int
    stop: int
    features: PlacedFeatures | None
    dates: Tensor | None

    def select(self, ids: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of those edge `ids` that are this table's, and their bags."""
        if ids.is_cpu and ids.shape[0]:
            values = ids.numpy()
            if self.start <= values.min() and values.max() < self.stop:
                return ids - self.start if self.start else ids, ptr
        inside = (ids >= self.start) & (ids < self.stop)
        return ids[inside] - self.start, offsets(inside).index_select(0, ptr)


class EdgeFetcher:
    """Fetches the parts of an `EdgeLayout`, with a row for each bag or edge, as `needs` say."""

    def __init__(
        self, dataset: Dataset, layout: EdgeLayout, placement: Placement, needs: Needs
    ) -> None:
        self.layout, self.on, self.needs = layout, placement, needs
        scales = torch.tensor(AGE_SCALES, dtype=torch.float64) * (layout.unit or 1)
        self._scales = {d: scales.to(d) for d in (placement.graph, placement.features)}
        by_type = zip(dataset.features, dataset.graph.node_counts, layout.source_dates, strict=True)
        self._dates = [self._dates_of(features.dates, *sizes) for features, *sizes in by_type]
        found = {table.name: table for table in dataset.edge_tables}
        wanted = {table.name: table for of_type in layout.tables for table in of_type}
        self._tables = {name: self._place(table, found.get(name)) for name, table in wanted.items()}
        self._empty: dict[int, EdgeRows] = {}

    def _dates_of(self, dates: Columns | None, count: int, width: int) -> Tensor | None:
        if not (width and self.layout.unit):
            return None
        unknown = torch.full((count, width), torch.nan, dtype=torch.float64)
        return (dates.values if dates else unknown).to(self.on.features)

    def _place(self, wanted: TableLayout, table: EdgeTable | None) -> _PlacedTable:
        """A table that newer data lacks is empty."""
        shape = wanted.inputs
        if table is None:
            none = torch.empty(0, dtype=torch.int32)
            tokens = TokenBags(torch.zeros(1).long(), none, none.float(), shape.vocabulary or 0)
            dense = None if shape.dense is None else torch.empty(0, shape.dense)
            features = Features(dense, None if shape.vocabulary is None else tokens)
            table = EdgeTable(wanted.name, (), 0, 0, features)
        if InputShape.of(table.features) != shape:
            raise HeddleError(
                f"The features of the edges '{table.name}' are not those that the model was "
                "trained on. Give them the same `features`."
            )
        return _PlacedTable(
            table.start,
            table.start + table.count,
            self.on.place_features(table.features) if _has_inputs(shape) else None,
            self._dates_of(table.features.dates, table.count, wanted.dates),
        )

    def __call__(self, block: Block) -> EdgeInputs:
        return tuple(
            self._parts(number, bags) if bags.dst.shape[0] else self._no_parts(number, bags)
            for number, bags in enumerate(block.bags)
        )

    def _no_parts(self, source_type: int, bags: Bags) -> EdgeRows:
        """Most types send nothing to the seeds, and fetching no rows costs what a few rows do."""
        if source_type not in self._empty:
            self._empty[source_type] = self._parts(source_type, bags)
        return self._empty[source_type]

    def _parts(self, source_type: int, bags: Bags) -> EdgeRows:
        edges, ptr, there = bags.edges, bags.bag_ptr, self.on.features
        assert edges is not None, "the sampler must be told `with_edges`"
        now, parts = edges.now, list[Tensor | Lookup]()
        if self.needs.each_edge:
            now = None if now is None else now.index_select(0, segment_ids(ptr, len(edges.ids)))
            ptr = torch.arange(len(edges.ids) + 1, device=ptr.device)
        counts = ptr.diff()
        if self.layout.unit:
            assert edges.time is not None
            parts.append(self._ages(edges.time[:, None], ptr, now))
        dates, tables = self._dates[source_type], self.layout.tables[source_type]
        if dates is not None:
            parts.append(self._ages(dates.index_select(0, send(edges.sources, there)), ptr, now))
        ids, ptr = (send(part, there) for part in (edges.ids, ptr)) if tables else (edges.ids, ptr)
        for table in (self._tables[wanted.name] for wanted in tables):
            rows, own_ptr = table.select(ids, ptr)
            if table.features:
                found = fetch_bags(table.features, own_ptr, rows, "sum", self.on.compute)
                parts += (part for part in (found.fixed, found.tokens) if part is not None)
            if table.dates is not None:
                parts.append(self._ages(table.dates.index_select(0, rows), own_ptr, now))
        if not parts:
            return (
                torch.zeros(len(counts), int(not self.needs.each_edge), device=self.on.compute),
            )
        joined: list[Any] = []
        for is_fixed, run in groupby(parts, lambda part: isinstance(part, Tensor)):
            of_kind: list[Any] = list(run)
            joined += [concatenate(of_kind, dim=1)] if is_fixed else of_kind
        return tuple(_mean(part, counts) if self.needs.averages_edges else part for part in joined)

    def _ages(self, times: Tensor, ptr: Tensor, now: Tensor | None) -> Tensor:
        assert now is not None
        ptr, now = send(ptr, times.device), send(now, times.device)
        sums = kernels_for(times).age_sums(times, ptr, now, self._scales[times.device])
        return send(sums, self.on.compute)


def _mean(sums: Tensor | Lookup, counts: Tensor) -> Tensor | Lookup:
    if isinstance(sums, Tensor):
        return sums / send(counts, sums.device)[:, None]
    assert sums.weights is not None
    bags = segment_ids(sums.ptr, len(sums.index))
    return replace(sums, weights=sums.weights / send(counts, bags.device).index_select(0, bags))
