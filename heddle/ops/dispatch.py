"""Which implementation serves a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)


def run(kernel: Callable[..., Tensor], plain: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call the CPU `kernel`, or `plain` torch code where the first argument is elsewhere."""
    first = args[0]
    if not first.is_cpu:
        return plain(*args)
    if first.dtype in HALF:  # Numba has no half types, and sums are better kept in float32.
        wide = [a.float() if isinstance(a, Tensor) and a.dtype in HALF else a for a in args]
        return kernel(*wide).to(first.dtype)
    return kernel(*args)
