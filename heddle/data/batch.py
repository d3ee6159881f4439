"""A batch: a sample with its input features fetched, in the form that its model reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from heddle.data.dataset import Features, TokenBags
from heddle.data.placement import Placement
from heddle.data.sampler import Bags, Block, Sample
from heddle.data.transfer import map_tensors, send, staging
from heddle.ops import deduplicate
from heddle.ops.dispatch import kernels_for
from heddle.ops.segments import offsets, segment_ids, select_segments


@dataclass(frozen=True)
class BatchFormat:
    """What a model wants from the sampler and the loader."""

    by_relation: bool  # A segment for each relation, or one for each source type.
    reduce: str | None  # How fixed features may be reduced into bags ahead of the step.
    one_hot_rows: str | None = None  # One-hot input: a table row for each `node` or each `pair`.


@dataclass(frozen=True)
class Lookup:
    """Weighted bags of rows of a learned table, on the table's device.

    The rows are read in the step, not ahead of it.
    """

    ids: Tensor  # [distinct rows], ascending
    ptr: Tensor  # int64 [bags + 1]
    index: Tensor  # int32 [entries], positions in `ids`
    weights: Tensor | None  # float32 [entries]


@dataclass(frozen=True)
class Reduced:
    """A source type whose bags are already reduced."""

    bags: Tensor  # [bags, width]
    roots: Tensor  # [destinations of this type, width]

    @staticmethod
    def of(rows: Tensor, roots: int) -> "Reduced":
        """From rows in the order of `Bags.with_roots`."""
        return Reduced(*rows.split([rows.shape[0] - roots, roots]))


@dataclass(frozen=True)
class Embedded:
    """A source type with only learned embeddings, whose bags the step reduces from the table."""

    lookup: Lookup  # In the order of `Bags.with_roots`.
    roots: int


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


Input = Reduced | Embedded | Rows | OneHot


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


def make_batch(
    sample: Sample, features: Sequence[Features], form: BatchFormat, key: int, on: Placement
) -> Batch:
    inputs, first = fetch_inputs(sample.blocks[0], features, form, on)
    rest = (_sent(block, on.compute) for block in sample.blocks[1:])
    return Batch(inputs, (first, *rest), send(sample.seed_rows, on.compute), key, sample)


def fetch_inputs(
    block: Block, features: Sequence[Features], form: BatchFormat, on: Placement
) -> tuple[tuple[Input, ...], Block]:
    """The inputs of a block whose sources are ids, and the block with no id left in it.

    Ids go to the features and no further. Rows and local structure go to the compute device.
    """
    fetched = [_fetch(*pair, form, on) for pair in zip(block.bags, features, strict=True)]
    inputs, bags = zip(*fetched, strict=True)
    return inputs, _sent(replace(block, bags=bags), on.compute)


def _sent(block: Block, device: torch.device) -> Block:
    if block.degree.device == device:
        return block
    stay = {id(bags.host_ptr) for bags in block.bags}
    return map_tensors(block, lambda part: part if id(part) in stay else send(part, device))


def _fetch(bags: Bags, features: Features, form: BatchFormat, on: Placement) -> tuple[Input, Bags]:
    dense, rows = features.dense, features.embedding_rows
    if form.one_hot_rows and rows is not None:
        return _one_hot(bags, rows, form), _without_sources(bags)
    if form.reduce and features.is_fixed and dense is not None:
        ptr, ids = (send(part, dense.device) for part in bags.with_roots())
        reduced = _read_bags(features, ptr, ids, form.reduce, on.compute)
        return Reduced.of(reduced, bags.roots.shape[0]), _without_sources(bags)
    only_embedded = dense is None and features.tokens is None
    if form.reduce in ("sum", "mean") and rows is not None and only_embedded:
        ptr, ids = (send(part, rows.device) for part in bags.with_roots())
        lookup = _lookup(rows.index_select(0, ids), ptr, _shares(ptr, len(ids), form))
        return Embedded(lookup, len(bags.roots)), _without_sources(bags)
    bags, nodes = bags.deduplicated()
    nodes = send(nodes, on.features if dense is None else dense.device)
    singly = torch.arange(len(nodes) + 1, device=nodes.device)
    return Rows(
        None if dense is None else _read_bags(features, singly, nodes, "sum", on.compute),
        None if features.tokens is None else _token_lookup(features.tokens, nodes),
        None if rows is None else _lookup(rows.index_select(0, nodes)),
    ), bags


def _read_bags(
    features: Features, ptr: Tensor, ids: Tensor, reduce: str, device: torch.device
) -> Tensor:
    """Fixed features, reduced straight into the buffer that goes to `device`."""
    table = features.dense
    assert table is not None
    out = staging((ptr.shape[0] - 1, table.shape[1]), table, device)
    if features.disk and out.numel():
        features.disk.reduce_into(out, ptr, ids, reduce)
    elif out.numel():
        kernels_for(table).reduce_into(out, table, ptr, ids, None, reduce)
    return send(out, device)


def _shares(ptr: Tensor, entries: int, form: BatchFormat) -> Tensor | None:
    """The weights that turn a sum over each bag into what the model wants."""
    if form.reduce != "mean":
        return None
    return (1 / ptr.diff()).repeat_interleave(ptr.diff(), output_size=entries)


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
    index, bag_ptr, roots = (send(t, rows.device) for t in (bags.index, bags.bag_ptr, bags.roots))
    ids = rows.index_select(0, index).long()
    if form.one_hot_rows == "pair":
        relation = segment_ids(bag_ptr[send(bags.host_ptr, rows.device)], len(ids))
        ids = ids * (len(bags.ptr) - 1) + relation
    lookup = _lookup(ids, bag_ptr, _shares(bag_ptr, len(ids), form))
    return OneHot(lookup, _lookup(rows.index_select(0, roots)))
