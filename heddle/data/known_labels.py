"""Training labels as a model's input: which are known, and which of them a block's edges reach.

docs/models.md gives the rules.
"""

from dataclasses import dataclass, replace

import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.blocks import Block
from heddle.data.dataset import Dataset, Labels, TokenBags
from heddle.data.transfer import map_tensors, send
from heddle.ops.segments import offsets, ranges, segment_ids, select_segments

MOST_LABELS = 8  # Of one node, the latest. This bounds the work for an edge.
MOST_DEVIATIONS = 5
ENTRY_BYTES = 64  # The indices that `LabelTable.sums` makes for one column of one edge's label.
FOLDS = 8  # A training node is predicted without the labels of its fold, its own among them.


@dataclass(frozen=True)
class KnownLabels:
    """A row for each training item, in order. Nodes go by id, so this serves newer data too."""

    node_type: int
    ids: pa.Array
    tokens: TokenBags  # Each label, as weighted columns.
    known_at: Tensor | None  # float64 [items], the first time at which each label may be read
    # Whether a node has a label for each time. Otherwise its labels all answer one question.
    is_forecast: bool

    @staticmethod
    def of(dataset: Dataset) -> "KnownLabels":
        examples = dataset.examples
        assert examples and examples.labels and examples.node_type
        rows = examples.rows["train"]
        known_at = None if examples.known_at is None else examples.known_at[rows]
        return KnownLabels(
            dataset.graph.node_types.index(examples.node_type),
            dataset.all_ids.take(examples.nodes[0, rows].numpy()),
            _as_tokens(replace(examples.labels, values=examples.labels.values[rows])),
            known_at,
            examples.listed and known_at is not None,
        )

    def edge_bytes(self, nodes: int) -> float:
        """About what reading labels adds to each edge of a block, where the type has `nodes`."""
        per_node = min(MOST_LABELS, len(self.ids) / max(1, nodes))
        return ENTRY_BYTES * per_node * len(self.tokens.tokens) / len(self.ids)


def _as_tokens(labels: Labels) -> TokenBags:
    """A column for each class. Tags and amounts have one more, which says that there is a label."""
    values, count = labels.values, len(labels.values)
    if not labels.classes:
        standard = (values - values.mean()) / (float(values.std(correction=0)) or 1.0)
        amounts = standard.clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS).float()
        weights = torch.stack([amounts, torch.ones(count)], dim=1).flatten()
        return TokenBags(
            2 * torch.arange(count + 1), torch.arange(2).int().repeat(count), weights, 2
        )
    if labels.has_tags:
        rows, tags = torch.cat([values, values.new_ones(count, 1)], dim=1).nonzero().T
        ptr = offsets(rows.bincount(minlength=count))
        return TokenBags(ptr, tags.int(), torch.ones(len(tags)), len(labels.classes) + 1)
    return TokenBags(torch.arange(count + 1), values.int(), torch.ones(count), len(labels.classes))


@dataclass(frozen=True)
class HiddenLabels:
    """The training items whose labels a step must not read: its own, on all ranks."""

    items: Tensor


@dataclass(frozen=True)
class LabelSums:
    """For each destination, the labels of its sources: weighted rows of a `LabelTerm`'s weight."""

    ptr: Tensor  # int64 [destinations + 1]
    index: Tensor  # int32 [entries], `segment * columns + column`
    weights: Tensor  # float32 [entries]


@dataclass(frozen=True)
class LabelledBlock(Block):
    """The first block of a model that reads labels."""

    labels: LabelSums


@dataclass(frozen=True)
class LabelTable:
    """`KnownLabels` on one graph's nodes. Its rows are sorted by node, and then by `known_at`."""

    node_type: int
    start: int  # The type's first global id.
    ptr: Tensor  # int64 [nodes of the type + 1], each node's rows
    items: Tensor  # int64 [rows]
    times: Tensor | None  # float64, the distinct values of `known_at`, ascending
    keys: Tensor  # int64 [rows], `node * len(times) + position in times`
    tokens: TokenBags  # By item.
    # int64 [items]. Labels that answer the same question share a group, and are hidden together.
    groups: Tensor
    is_forecast: bool
    hidden: Tensor  # bool [items], by group

    @staticmethod
    def of(known: KnownLabels, dataset: Dataset) -> "LabelTable":
        graph, number = dataset.graph, known.node_type
        nodes = torch.from_numpy(dataset.find(graph.node_types[number], known.ids)).long()
        times, keys = None, nodes
        if known.known_at is not None:
            times, slots = known.known_at.unique(return_inverse=True)
            keys = nodes * len(times) + slots
        items = keys.argsort(stable=True)[int((nodes < 0).sum()) :]
        groups = torch.arange(len(nodes))
        if not known.is_forecast:
            groups = torch.tensor(known.ids.dictionary_encode().indices.to_numpy()).long()
        return LabelTable(
            number,
            graph.type_starts[number],
            offsets(nodes[items].bincount(minlength=graph.node_counts[number])),
            items,
            times,
            keys[items],
            known.tokens,
            groups,
            known.is_forecast,
            torch.zeros(len(nodes), dtype=torch.bool),
        )

    def to(self, device: torch.device) -> "LabelTable":
        return map_tensors(self, lambda part: part.to(device))

    def without_items(self, items: Tensor) -> "LabelTable":
        groups = self.groups.index_select(0, send(items, self.groups.device))
        return replace(self, hidden=self.hidden.index_fill(0, groups, True))

    def without_folds(self, folds: list[int]) -> "LabelTable":
        hidden = self.hidden.clone()
        for fold in folds:
            hidden[fold::FOLDS] = True
        return replace(self, hidden=hidden)

    def folds_of(self, nodes: Tensor, time: Tensor | None) -> Tensor:
        """For global ids: the fold of each one's own label, or -1 where it could read none.

        A forecast's own label is not yet known at its time, and its earlier ones are fair inputs.
        """
        local = nodes.long() - self.start
        folds = torch.full_like(local, -1)
        if not self.is_forecast:
            of_type = ((local >= 0) & (local < len(self.ptr) - 1)).nonzero().squeeze(1)
            first, stop = self._known_rows(local[of_type], None if time is None else time[of_type])
            found = stop > first
            folds[of_type[found]] = self.groups[self.items[first[found]]] % FOLDS
        return folds

    def _known_rows(self, nodes: Tensor, now: Tensor | None) -> tuple[Tensor, Tensor]:
        """The range of each node's latest labels, as of its time."""
        if self.times is None or now is None:
            stop = self.ptr[1:].index_select(0, nodes)
        else:
            slots = torch.searchsorted(self.times, now, right=True)
            stop = torch.searchsorted(self.keys, nodes.long() * len(self.times) + slots)
        return self.ptr.index_select(0, nodes).maximum(stop - MOST_LABELS), stop

    def sums(self, block: Block) -> LabelSums:
        """Each bag's labels, over one more than their number: a mean that is shrunk towards zero
        where it rests on few. The block's sources are ids within their types."""
        bags = block.bags[self.node_type]
        bag, now = (
            segment_ids(bags.bag_ptr, len(bags.index)),
            bags.edges.now if bags.edges else None,
        )
        first, stop = self._known_rows(bags.index, None if now is None else now[bag])
        rows, ptr = ranges(first, stop - first)
        items, bag = self.items[rows], bag[segment_ids(ptr, len(rows))]
        shown = (~self.hidden[self.groups[items]]).nonzero().squeeze(1)
        items, bag = items[shown], bag[shown]
        counts = torch.ones_like(bags.dst).index_add_(0, bag, torch.ones_like(bag).int())
        dst, order = bags.dst[bag].sort(stable=True)
        items, bag = items[order], bag[order]
        entries, ptr = select_segments(self.tokens.ptr, items)
        bag = bag[segment_ids(ptr, len(entries))]
        segment = segment_ids(bags.ptr, len(bags.dst))[bag]
        destinations = torch.arange(len(block.degree) + 1, dtype=dst.dtype, device=dst.device)
        return LabelSums(
            ptr[torch.searchsorted(dst, destinations)],
            (segment * self.tokens.vocabulary_size + self.tokens.tokens[entries]).int(),
            self.tokens.weights[entries] / counts[bag],
        )
