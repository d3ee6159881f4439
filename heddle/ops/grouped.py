"""`grouped_matmul`: a matrix product for each of several pairs, which may differ in shape."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from heddle.ops.checks import require
from heddle.ops.matmul import segment_matmul


def grouped_matmul(
    inputs: Sequence[Tensor], others: Sequence[Tensor], biases: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """`out[i] = inputs[i] @ others[i] + biases[i]`, as in pyg-lib.

    Pairs whose `others` have the same shape share one `segment_matmul`.

    Args:
        inputs: Each `[N_i, K_i]`.
        others: Each `[K_i, M_i]`.
        biases: Each `[M_i]`.

    Returns:
        Each `[N_i, M_i]`.
    """
    require(len(others) == len(inputs), "others must have one matrix for each of inputs")
    require(biases is None or len(biases) == len(inputs), "biases must have one for each of inputs")
    alike = defaultdict(list)
    for i, (rows, other) in enumerate(zip(inputs, others, strict=True)):
        if rows.dim() != 2 or other.dim() != 2 or rows.shape[1] != other.shape[0]:
            raise ValueError(
                f"expected inputs[{i}] [N, K] and others[{i}] [K, M], "
                f"not {list(rows.shape)} and {list(other.shape)}"
            )
        if biases is not None and biases[i].shape != other.shape[1:]:
            raise ValueError(f"biases[{i}] must have the shape [{other.shape[1]}]")
        alike[tuple(other.shape), rows.dtype, other.dtype, rows.device].append(i)

    out: dict[int, Tensor] = {}
    for group in alike.values():
        lengths = [inputs[i].shape[0] for i in group]
        products = segment_matmul(
            torch.cat([inputs[i] for i in group]),
            torch.tensor([0, *accumulate(lengths)]),
            torch.stack([others[i] for i in group]),
            None if biases is None else torch.stack([biases[i] for i in group]),
        )
        # Copies, because autograd forbids changing the views that `split` returns in place.
        parts = torch.ops.aten.split_with_sizes_copy(products, lengths)
        out.update(zip(group, parts, strict=True))
    return [out[i] for i in range(len(inputs))]
