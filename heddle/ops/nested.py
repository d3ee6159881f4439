"""Segment products as `torch.bmm` on nested tensors that are views of the flat buffers.

This file holds all of Heddle's calls to private parts of torch.
"""

import warnings

import torch
from torch import Tensor

from heddle.ops.segments import segment_ids

warnings.filterwarnings("ignore", "The PyTorch API of nested tensors", module=__name__)


def _view(buffer: Tensor, starts: Tensor, rows: Tensor, transposed: bool = False) -> Tensor:
    """The matrices `buffer[start : start + rows]` of a 2-D buffer, or their transposes."""
    buffer = buffer.contiguous()
    width = buffer.shape[1]
    if hasattr(torch, "_nested_view_from_buffer"):
        sizes = torch.stack([rows, torch.full_like(rows, width)], dim=1)
        strides = torch.tensor([width, 1]).repeat(len(rows), 1)
        # The private call ignores the buffer's own offset into its storage.
        offsets = starts * width + int(buffer.storage_offset())
        nested = torch._nested_view_from_buffer(buffer.view(-1), sizes, strides, offsets)
    else:
        spans = zip(starts.tolist(), rows.tolist(), strict=True)
        nested = torch.nested.as_nested_tensor([buffer[at : at + n] for at, n in spans])
    return nested.transpose(1, 2) if transposed else nested


def _filled(ptr: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The numbers, starts and lengths of the segments that have rows."""
    segments = ptr.diff().nonzero().squeeze(1)
    return segments, ptr[segments], ptr.diff()[segments]


def product(inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None) -> Tensor:
    m = other.shape[2]
    if inputs.numel() and m:
        segments, starts, rows = _filled(ptr)
        transposed = not other.is_contiguous() and other.mT.is_contiguous()
        stored = other.mT if transposed else other
        height = torch.full_like(segments, stored.shape[1])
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
    return left.new_zeros(shape).index_copy_(0, segments.to(left.device, non_blocking=True), filled)
