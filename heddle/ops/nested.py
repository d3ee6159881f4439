"""Segment products as `torch.bmm` on nested tensors that are views of the flat buffers.

This file holds all of Heddle's calls to private parts of torch.
"""

import warnings

import numpy as np
import torch
from torch import Tensor

from heddle.ops.segments import segment_ids

warnings.filterwarnings("ignore", "The PyTorch API of nested tensors", module=__name__)


def _view(buffer: Tensor, starts: np.ndarray, rows: np.ndarray, transposed: bool = False) -> Tensor:
    """The matrices `buffer[start : start + rows]` of a 2-D buffer, or their transposes."""
    buffer = buffer.detach().contiguous()
    width = buffer.shape[1]
    if not hasattr(torch, "_nested_view_from_buffer"):
        spans = zip(starts.tolist(), rows.tolist(), strict=True)
        nested = torch.nested.as_nested_tensor([buffer[at : at + n] for at, n in spans])
        return nested.transpose(1, 2) if transposed else nested
    sizes, strides = np.full((2, len(rows), 2), width)
    sizes[:, int(transposed)], strides[:, int(not transposed)] = rows, 1
    # The private call ignores the buffer's own offset into its storage.
    offsets = starts * width + buffer.storage_offset()
    return torch._nested_view_from_buffer(
        buffer.view(-1), *map(torch.from_numpy, (sizes, strides, offsets))
    )


def _filled(ptr: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The numbers, starts and lengths of the segments that have rows."""
    bounds = ptr.numpy()
    lengths = bounds[1:] - bounds[:-1]
    (segments,) = lengths.nonzero()
    return segments, bounds[segments], lengths[segments]


def product(inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None) -> Tensor:
    m = other.shape[2]
    if inputs.numel() and m:
        segments, starts, rows = _filled(ptr)
        transposed = not other.is_contiguous() and other.mT.is_contiguous()
        stored = other.mT if transposed else other
        height = np.full_like(segments, stored.shape[1])
        weights = _view(stored.flatten(0, 1), segments * height, height, transposed)
        out = torch.bmm(_view(inputs, starts, rows), weights).values().view(-1, m).detach()
    else:
        out = inputs.new_zeros(len(inputs), m)
    if bias is not None:
        out += bias.index_select(
            0, segment_ids(ptr.to(bias.device, non_blocking=True), len(inputs))
        )
    return out


def outer(left: Tensor, right: Tensor, ptr: Tensor) -> Tensor:
    shape = len(ptr) - 1, left.shape[1], right.shape[1]
    if not (left.numel() and right.numel()):
        return left.new_zeros(shape)
    segments, starts, rows = _filled(ptr)
    products = torch.bmm(_view(left, starts, rows, transposed=True), _view(right, starts, rows))
    filled = products.values().view(-1, *shape[1:]).detach()
    if len(segments) == shape[0]:
        return filled
    numbers = torch.from_numpy(segments).to(left.device, non_blocking=True)
    return left.new_zeros(shape).index_copy_(0, numbers, filled)
