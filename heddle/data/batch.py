"""A batch: a sample with its input features fetched, in the form that its model reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from heddle.data.dataset import Features, TokenBags
from heddle.data.sampler import Bags, Block, Sample
from heddle.ops import deduplicate, segment_reduce
from heddle.ops.segments import offsets, segment_ids, select_segments


@dataclass(frozen=True)
class BatchFormat:
    """What a model wants from the sampler and the loader."""

    by_relation: bool  # A segment for each relation, or one for each source type.
    reduce: str | None  # How fixed features may be reduced into bags ahead of the step.
    one_hot_rows: str | None = None  # One-hot input: a table row for each `node` or each `pair`.


@dataclass(frozen=True)
class Lookup:
    """Weighted bags of rows of a learned table. The rows are read in the step, not ahead of it."""

    ids: Tensor  # [distinct rows], ascending; these stay with the table
    ptr: Tensor  # int64 [bags + 1]
    index: Tensor  # int32 [entries], positions in `ids`
    weights: Tensor | None  # float32 [entries]


@dataclass(frozen=True)
class Reduced:
    """A source type whose bags are already reduced."""

    bags: Tensor  # [bags, width]
    roots: Tensor  # [destinations of this type, width]


@dataclass(frozen=True)
class Rows:
    """A source type as one row for each distinct node."""

    dense: Tensor | None
    tokens: Lookup | None
    embedding: Lookup | None


@dataclass(frozen=True)
class OneHot:
    """A source type under one-hot input, where the first layer is itself a table."""

    bags: Lookup
    roots: Lookup


Input = Reduced | Rows | OneHot


@dataclass(frozen=True)
class Batch:
    """Models read `inputs`, `blocks`, `seed_rows` and `key`. Global ids stay in `sample`."""

    inputs: tuple[Input, ...]  # One for each node type.
    blocks: tuple[Block, ...]
    seed_rows: Tensor
    key: int  # Names the step's dropout masks.
    sample: Sample

    @property
    def unique_nids(self) -> Tensor:
        """The global ids of all nodes in the batch, ascending."""
        return self.sample.nodes.unique_nids

    def global_to_local(self, ids: Tensor) -> Tensor:
        """Each global id's position in `unique_nids`. Raises `KeyError` for one it lacks."""
        return self.sample.nodes.global_to_local(ids)


def make_batch(sample: Sample, features: Sequence[Features], form: BatchFormat, key: int) -> Batch:
    inputs, first = fetch_inputs(sample.blocks[0], features, form)
    return Batch(inputs, (first, *sample.blocks[1:]), sample.seed_rows, key, sample)


def fetch_inputs(
    block: Block, features: Sequence[Features], form: BatchFormat
) -> tuple[tuple[Input, ...], Block]:
    """The inputs of a block whose sources are ids, and the block with no id left in it."""
    fetched = [_fetch(*pair, form) for pair in zip(block.bags, features, strict=True)]
    inputs, bags = zip(*fetched, strict=True)
    return inputs, replace(block, bags=bags)


def _fetch(bags: Bags, features: Features, form: BatchFormat) -> tuple[Input, Bags]:
    dense, rows = features.dense, features.embedding_rows
    if form.one_hot_rows and rows is not None:
        return _one_hot(bags, rows, form), _without_sources(bags)
    if form.reduce and features.is_fixed and dense is not None:
        reduced = segment_reduce(dense, bags.bag_ptr, bags.index, reduce=form.reduce)
        return Reduced(reduced, _gather(dense, bags.roots)), _without_sources(bags)
    bags, nodes = bags.deduplicated()
    return Rows(
        None if dense is None else _gather(dense, nodes),
        None if features.tokens is None else _token_lookup(features.tokens, nodes),
        None if rows is None else _lookup(rows.index_select(0, nodes)),
    ), bags


def _gather(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]` through the kernel, which prefetches."""
    return segment_reduce(table, torch.arange(len(rows) + 1, device=rows.device), rows)


def _without_sources(bags: Bags) -> Bags:
    roots = torch.arange(len(bags.roots), dtype=torch.int32, device=bags.roots.device)
    return replace(bags, index=roots.new_empty(0), bag_ptr=bags.bag_ptr.new_empty(0), roots=roots)


def _lookup(ids: Tensor, ptr: Tensor | None = None, weights: Tensor | None = None) -> Lookup:
    """Bags of table rows, by default one row each. An id below zero has no row and adds nothing."""
    present = ids >= 0
    if not present.all():
        kept = offsets(present)
        ids, ptr = ids[present], kept if ptr is None else kept[ptr]
        weights = None if weights is None else weights[present]
    elif ptr is None:
        ptr = torch.arange(len(ids) + 1, device=ids.device)
    distinct, index = deduplicate(ids)
    return Lookup(distinct, ptr, index, weights)


def _token_lookup(bags: TokenBags, nodes: Tensor) -> Lookup:
    entries, ptr = select_segments(bags.ptr, nodes)
    return _lookup(bags.tokens.index_select(0, entries), ptr, bags.weights.index_select(0, entries))


def _one_hot(bags: Bags, rows: Tensor, form: BatchFormat) -> OneHot:
    ids = rows.index_select(0, bags.index).long()
    bag_of = segment_ids(bags.bag_ptr, len(ids))
    if form.one_hot_rows == "pair":
        relation = segment_ids(bags.ptr.to(ids.device), len(bags.bag_ptr) - 1)[bag_of]
        ids = ids * (len(bags.ptr) - 1) + relation
    weights = (1 / bags.bag_ptr.diff())[bag_of] if form.reduce == "mean" else None
    return OneHot(_lookup(ids, bags.bag_ptr, weights), _lookup(rows.index_select(0, bags.roots)))
