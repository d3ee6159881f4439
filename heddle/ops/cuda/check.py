"""The check that a GPU's kernels pass before they are first used."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from heddle.ops import reference
from heddle.ops.cuda.check_sampling import compare_samples
from heddle.ops.path_types import Adjacency, QueryRows, SeenEdges
from heddle.ops.segments import offsets


def _calls(dtype: torch.dtype) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Awkward widths, empty segments, and one segment long enough to be summed in parts.

    The values are small whole numbers, which TF32 holds exactly.
    """
    generator = torch.Generator().manual_seed(0)  # The user's random state stays as it is.

    def values(*shape: int) -> Tensor:
        return torch.randint(-3, 4, shape, generator=generator).to(dtype)

    ptr = offsets(torch.tensor([0, 5, 600, 0, 70, 0]))
    x, y, weights = values(675, 70), values(675, 67), values(6, 70, 67)
    index = torch.randint(40, (675,), generator=generator, dtype=torch.int32)
    yield "product", (x, ptr, weights, values(6, 67))
    yield "product", (y, ptr, weights.mT, None)
    yield "outer", (x, y, ptr)
    for reduce in ("sum", "mean", "max"):
        yield "reduce_bags", (x[:40], ptr, index, None, reduce)
    yield "spread", (x[:6], ptr, index, values(675), True, 41)
    yield "spread", (x[:6], ptr, (index - 36).clamp(min=0), None, False, 4)  # From a hub.
    yield "mask", (x[:40], x[40:80], 0.3, 0x7A3F_9C21_E5B8_4D17)
    yield "softmax", (x[:75, :5], offsets(torch.tensor([0, 5, 70, 0])))
    if dtype == torch.float32:  # Attention and paths run in no other.
        bags = offsets(torch.tensor([1, 11, 3])), index[:15]
        given = values(40, 127), values(15, 3), *bags
        vectors, by_bag, by_entry = values(2, 3, 130) / 16, values(3, 2), values(15, 2)
        yield "attend", (*given, vectors, by_bag, 0.25)
        yield "attend_gradients", (*given, by_entry, values(15, 2), vectors, by_bag, 0.25)
        yield "spread_heads", (values(40, 5), values(2, 3, 5), *bags, by_entry)
        states, by_relation, walk = values(38, 35), values(2, 40, 35), _walk(index)
        yield "path_sums", (states, by_relation, *walk)
        yield "path_gradients", (values(3, 35), states, by_relation, *walk)


def _walk(index: Tensor) -> tuple[SeenEdges, QueryRows, QueryRows]:
    """Two queries on 40 nodes, with a hub, hidden edges and times."""
    ptr, time = offsets(torch.tensor([0, 70, 5] + [0] * 37)), torch.arange(75.0).double() % 7
    side = Adjacency(ptr, index[:75], index[75:150], time, torch.tensor([3, 40, 71, 75]))
    sources = QueryRows(torch.tensor([0, 20, 38]), torch.arange(38).int() % 20 * 2)
    targets = QueryRows(torch.tensor([0, 2, 3]), torch.tensor([1, 2, 1]).int())
    return SeenEdges(side, side, torch.tensor([6.0, 3.0]).double()), sources, targets


def _copied(value: Any, device: torch.device) -> Any:
    if is_dataclass(value):
        return type(value)(*(_copied(part, device) for part in vars(value).values()))  # type: ignore[misc]
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def compare_with_reference(kernels: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Raises where a kernel on `device` differs from the reference on the host.

    The kernels for int64 are those of sampling.
    """
    if dtype == torch.int64:
        return compare_samples(kernels.sampling, device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False), torch.device("cpu"):
        for name, args in _calls(dtype):
            there = [_copied(a, device) for a in args]
            wide = [a.double() if getattr(a, "dtype", None) == dtype else a for a in args]
            results = getattr(kernels, name)(*there), getattr(reference, name)(*wide)
            parts = (result if isinstance(result, tuple) else (result,) for result in results)
            for found, expected in zip(*parts, strict=True):
                error = float((found.cpu() - expected).abs().max() / expected.abs().max())
                if not error <= max(1e-5, 2 * torch.finfo(dtype).eps):
                    raise ArithmeticError(f"`{name}` is off by {error:.2g} of its largest value")
