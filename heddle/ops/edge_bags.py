"""`group_edges`: from a list of edges to bags, as one operator that `torch.export` can record."""

import torch
from torch import Tensor

from heddle.ops.checks import check_index
from heddle.ops.library import operator
from heddle.ops.segments import offsets


@operator("_group_edges")
def group_edges(
    src: Tensor, dst: Tensor, relation: Tensor, sources: int, destinations: int, relations: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A bag is the edges of one relation into one node. Gives the sources by bag, each bag's part
    of them, each relation's bags, and each bag's destination."""
    check_index("edge_index", src, sources)
    check_index("edge_index", dst, destinations)
    check_index("edge_type", relation, relations)
    keys, order = (relation.long() * destinations + dst).sort(stable=True)
    keys, lengths = keys.unique_consecutive(return_counts=True)
    ptr = torch.searchsorted(keys, torch.arange(relations + 1, device=keys.device) * destinations)
    return src.index_select(0, order), offsets(lengths), ptr, keys % max(1, destinations)


@group_edges.register_fake
def _(
    src: Tensor, dst: Tensor, relation: Tensor, sources: int, destinations: int, relations: int
) -> tuple[Tensor, ...]:
    bags = torch.library.get_ctx().new_dynamic_size()
    sizes = bags + 1, relations + 1, bags
    return src.new_empty(src.shape), *(src.new_empty(size, dtype=torch.int64) for size in sizes)
