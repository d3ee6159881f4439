"""A batch: a sample with its input features fetched, in the form that its model reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from heddle.data.blocks import Bags, Block, Sample
from heddle.data.dataset import TokenBags
from heddle.data.feature_tables import MemoryTable, PlacedFeatures
from heddle.data.known_labels import LabelledBlock
from heddle.data.transfer import map_tensors, send
from heddle.ops import deduplicate
from heddle.ops.segments import offsets, segment_ids, select_segments


@dataclass(frozen=True)
class Needs:
    """What a layer wants from the sampler and the loader. By default, a plain row for each source.

    Args:
        by_relation: A segment for each relation. Otherwise there is one for each source type.
        reduce: `sum`, `mean` or `max`, if the layer starts by reducing each bag so. The loader may
            then do that straight from the feature table, and hand over `Reduced` bags.
        each_edge: The layer reads edge features and ages itself, from `Bags.edge_attr`. Otherwise
            the model adds a linear function of them to the layer's output.
        ordered: Each bag comes oldest first, with `Bags.by_length`. Inference then keeps the
            fanouts of training.
        uses_edges: False for a layer that reads only each node's own row.
        one_hot_rows: For one-hot input: a table row for each `node`, or for each `pair` of a node
            and a relation.
        gathers: The layer reads only the rows that its bags and roots name. It may then get a
            whole table of features that is on its device, with no row copied.
    """

    by_relation: bool = True
    reduce: str | None = None
    each_edge: bool = False
    ordered: bool = False
    uses_edges: bool = True
    one_hot_rows: str | None = None
    gathers: bool = False

    @property
    def averages_edges(self) -> bool:
        """Whether a bag's edge inputs come as their mean. Otherwise they come as their sum."""
        return self.by_relation and self.reduce != "sum" and not self.each_edge


@dataclass(frozen=True)
class Lookup:
    """Weighted bags of rows of a learned table, on the table's device.

    The rows are read in the step, not ahead of it.
    """

    ids: Tensor  # [distinct rows], ascending
    ptr: Tensor  # int64 [bags + 1]
    index: Tensor  # int32 [entries], positions in `ids`
    weights: Tensor | None  # float32 [entries]

    @staticmethod
    def of(ptr: Tensor, ids: Tensor, reduce: str | None, weights: Tensor | None = None) -> "Lookup":
        """For a mean, or a sum with any `weights`. An id below zero counts as a row of zeros."""
        if reduce == "mean":
            weights = (1 / ptr.diff()).repeat_interleave(ptr.diff(), output_size=len(ids))
        present = ids >= 0
        if not present.all():
            ids, ptr = ids[present], offsets(present)[ptr]
            weights = None if weights is None else weights[present]
        distinct, index = deduplicate(ids)
        return Lookup(distinct, ptr, index, weights)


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
class Fetched:
    """Rows of input, in parts: fixed features, and lookups into the two learned tables."""

    fixed: Tensor | None
    tokens: Lookup | None = None
    embedding: Lookup | None = None
    # Set where the rows are reduced bags followed by this many roots, and not distinct nodes.
    roots: int | None = None


@dataclass(frozen=True)
class OneHot:
    """A source type under one-hot input, where the first layer is itself a table."""

    bags: Lookup
    roots: Lookup


@dataclass(frozen=True)
class SeedHistory:
    """What `History` knows of each seed."""

    by_type: tuple[Tensor, ...]  # float32 [seeds of the type, columns]
    rows: Tensor  # int64 [seeds], each seed's row when the types are laid end to end


# The inputs of the edges that leave one node type, with a row for each bag or for each edge: runs
# of fixed columns, and between them the tokens of each table that has some.
EdgeRows = tuple[Tensor | Lookup, ...]
EdgeInputs = tuple[EdgeRows, ...]  # One for each source type.


@dataclass(frozen=True)
class Batch:
    """All that a model reads. Global ids stay in `sample`."""

    inputs: tuple[Fetched | OneHot, ...]  # One for each node type.
    blocks: tuple[Block, ...]
    edge_inputs: tuple[EdgeInputs | None, ...]  # One for each block.
    history: SeedHistory | None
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


def fetch_inputs(
    block: Block, features: Sequence[PlacedFeatures], needs: Needs, device: torch.device
) -> tuple[tuple[Fetched | OneHot, ...], Block]:
    """The inputs of a block whose sources are ids, and the block with no id left in it.

    Ids go to the features and no further. Rows and local structure go to `device`. Only beside a
    whole table, which is on `device` already, do the sources stay ids.
    """
    fetched = [_fetch(*pair, needs, device) for pair in zip(block.bags, features, strict=True)]
    inputs, bags = zip(*fetched, strict=True)
    if labels := next((placed.labels for placed in features if placed.labels), None):
        block = LabelledBlock(**vars(block), labels=labels.sums(block))
    return inputs, send_block(replace(block, bags=bags), device)


def send_block(block: Block, device: torch.device) -> Block:
    """A block with local sources, for the step."""
    if block.bags and block.bags[0].edges is not None:
        block = replace(block, bags=tuple(replace(bags, edges=None) for bags in block.bags))
    if block.degree.device == device:
        return block
    stay = {id(part) for bags in block.bags for part in (bags.host_ptr, bags.host_edge_ptr)}
    return map_tensors(block, lambda part: part if id(part) in stay else send(part, device))


def fetch_bags(
    features: PlacedFeatures, ptr: Tensor | None, ids: Tensor, reduce: str, device: torch.device
) -> Fetched:
    """Every part of the features, over the same bags of rows. Without `ptr`, each row is a bag."""
    ids, fixed, rows = send(ids, features.device), features.fixed, features.embedding_rows
    ptr = torch.arange(len(ids) + 1, device=ids.device) if ptr is None else send(ptr, ids.device)
    if fixed is None and features.tokens is None and rows is None:  # Each node is a constant 1.
        counts = ptr.diff().float()[:, None]
        return Fetched(send(counts if reduce == "sum" else counts.sign(), device))
    return Fetched(
        fixed.read_bags(ptr, ids, reduce, device) if fixed else None,
        _token_lookup(features.tokens, ptr, ids) if features.tokens else None,
        None if rows is None else Lookup.of(ptr, rows.index_select(0, ids), reduce),
    )


def _fetch(
    bags: Bags, features: PlacedFeatures, needs: Needs, device: torch.device
) -> tuple[Fetched | OneHot, Bags]:
    learned = features.embedding_rows
    if needs.one_hot_rows and learned is not None:
        return _one_hot(bags, learned, needs), _without_sources(bags)
    if needs.gathers and (table := _whole_table(features, bags, device)) is not None:
        return Fetched(table), bags
    # Token vectors and mixed inputs cost less when they are put together once for each node.
    is_plain = learned is None or (features.fixed is None and needs.reduce != "max")
    if needs.reduce and features.tokens is None and is_plain:
        fetched = fetch_bags(features, *bags.with_roots(), needs.reduce, device)
        return replace(fetched, roots=bags.roots.shape[0]), _without_sources(bags)
    bags, nodes = bags.deduplicated()
    return fetch_bags(features, None, nodes, "sum", device), bags


def _whole_table(features: PlacedFeatures, bags: Bags, device: torch.device) -> Tensor | None:
    """A type's only input, if it is plain float32, and it and the bags are where the step is."""
    fixed, is_all = features.fixed, features.tokens is None and features.embedding_rows is None
    if not is_all or type(fixed) is not MemoryTable:  # Its subclasses read rows their own way.
        return None
    table = fixed.table
    is_plain = table.dtype == torch.float32 and table.is_contiguous()
    return table if is_plain and table.device == bags.index.device == device else None


def _without_sources(bags: Bags) -> Bags:
    roots = torch.arange(len(bags.roots), dtype=torch.int32, device=bags.roots.device)
    return replace(bags, index=roots.new_empty(0), bag_ptr=bags.bag_ptr.new_empty(0), roots=roots)


def _token_lookup(bags: TokenBags, ptr: Tensor, rows: Tensor) -> Lookup:
    entries, ends = select_segments(bags.ptr, rows)
    tokens, weights = (part.index_select(0, entries) for part in (bags.tokens, bags.weights))
    return Lookup.of(ends.index_select(0, ptr), tokens, "sum", weights)


def _one_hot(bags: Bags, rows: Tensor, needs: Needs) -> OneHot:
    index, bag_ptr, roots = (send(t, rows.device) for t in (bags.index, bags.bag_ptr, bags.roots))
    ids = rows.index_select(0, index).long()
    if needs.one_hot_rows == "pair":
        relation = segment_ids(bag_ptr[send(bags.host_ptr, rows.device)], len(ids))
        ids = ids * (len(bags.ptr) - 1) + relation
    singly = torch.arange(len(roots) + 1, device=rows.device)
    return OneHot(
        Lookup.of(bag_ptr, ids, needs.reduce),
        Lookup.of(singly, rows.index_select(0, roots), "sum"),
    )
