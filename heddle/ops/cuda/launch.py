"""What the Triton kernels share."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """On the device of the first argument, which need not be the current one."""
    if all(grid):
        with torch.cuda.device(args[0].device) if args[0].is_cuda else nullcontext():
            kernel[grid](*args, **constants)


@triton.jit
def block_of(number: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The positions in a block, in 64 bits."""
    return number.to(tl.int64) * SIZE + tl.arange(0, SIZE).to(tl.int64)


@triton.jit
def bounds(ptr: tl.tensor, segment: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A segment's start and stop, forced to lie in order within [0, total]."""
    start = tl.minimum(tl.maximum(tl.load(ptr + segment), 0), total)
    return start, tl.minimum(tl.maximum(tl.load(ptr + segment + 1), start), total)
