"""Which implementation serves a tensor. The CPU's kernels trust their arguments."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from heddle.ops import cpu, reference

log = logging.getLogger(__name__)

GPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def kernels_for(tensor: Tensor) -> Any:
    """A module with the functions of `reference`: Numba's, Triton's, or else those themselves."""
    if tensor.is_cpu:
        return cpu
    return gpu_kernels(tensor.device, tensor.dtype) or reference


@functools.cache
def gpu_kernels(device: torch.device, dtype: torch.dtype) -> Any:
    """Triton's kernels, if at their first use they compile and agree with the reference."""
    if device.type != "cuda" or dtype not in GPU_DTYPES:
        return None
    return checked_kernels(device, dtype)


@functools.cache
def gpu_sampler(device: torch.device) -> Any:
    """`cuda.sampling`, if at its first use it compiles and draws the edges of the reference."""
    kernels = checked_kernels(device, torch.int64) if device.type == "cuda" else None
    return kernels and kernels.sampling


def checked_kernels(device: torch.device, dtype: torch.dtype) -> Any:
    try:
        from heddle.ops import cuda
        from heddle.ops.cuda.check import compare_with_reference

        compare_with_reference(cuda, device, dtype)
    except Exception as error:  # Triton may be missing, lack a C compiler, or fail in any way.
        log.warning(
            "Warning: the GPU kernels cannot be used for %s on %s, so plain torch operations take "
            "their place. %s: %s",
            *(dtype, device, type(error).__name__, error),
        )
        return None
    return cuda
