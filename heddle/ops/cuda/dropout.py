"""Dropout fused with ReLU, with the hash of the CPU's kernel, and so its masks."""

import triton
import triton.language as tl
from torch import Tensor

from heddle.ops.cuda.launch import block_of, launch

BLOCK = 1024


@triton.jit(do_not_specialize=["count", "low_key", "high_key", "threshold"])
def mask_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    low_key: tl.tensor,
    high_key: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = block_of(tl.program_id(0), BLOCK)
    z = at.to(tl.uint32) * 0x9E3779B9 + low_key.to(tl.uint32)
    z = (z ^ (z >> 16)) * 0x85EBCA6B
    z = (z ^ (z >> 13) ^ high_key.to(tl.uint32)) * 0xC2B2AE35
    dropped = (z ^ (z >> 16)) < threshold.to(tl.uint32)
    if GATED:
        dropped |= tl.load(gate + at, at < count, 0.0).to(tl.float32) <= 0
    values = tl.load(x + at, at < count, 0.0).to(tl.float32) * scale
    tl.store(out + at, tl.where(dropped, 0.0, values).to(out.dtype.element_ty), at < count)


def mask(inputs: Tensor, gate: Tensor | None, p: float, key: int) -> Tensor:
    out, count = inputs.new_empty(inputs.shape), inputs.numel()
    tensors = inputs.contiguous(), out if gate is None else gate.contiguous(), out
    # As signed 32-bit numbers, since Triton picks an argument's type by its value.
    words = [(word + 2**31) % 2**32 - 2**31 for word in (key, key >> 32, int(p * 2**32))]
    numbers = count, *words, 1 / (1 - p)
    grid = (triton.cdiv(count, BLOCK),)
    launch(mask_kernel, grid, *tensors, *numbers, GATED=gate is not None, BLOCK=BLOCK)
    return out
