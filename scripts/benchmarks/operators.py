"""Time `segment_matmul`'s backends, forward and backward, beside one dense `mm`.

python scripts/benchmarks/operators.py
"""

import statistics
import timeit
from collections.abc import Callable
from functools import partial

import torch

from heddle.cli import tune_process
from heddle.ops import segment_matmul
from heddle.ops.segments import offsets

BACKENDS = ("grouped", "nested", "loop")
# Segments, mean rows, K and M.
SHAPES = [
    (4, 10_000, 128, 64),
    (64, 100, 128, 64),
    (512, 16, 128, 64),
    (1024, 100, 128, 64),
    (4, 2000, 512, 512),
]


def milliseconds(product: Callable[..., torch.Tensor], *arguments: torch.Tensor) -> float:
    grad = torch.randn_like(product(*arguments))
    wanted = [argument for argument in arguments if argument.requires_grad]
    times = timeit.repeat(
        lambda: torch.autograd.grad(product(*arguments), wanted, grad), number=1, repeat=12
    )
    return 1000 * statistics.median(times[3:])


def main() -> None:
    tune_process()
    torch.manual_seed(0)
    print(f"| segments x mean rows | K -> M | {' | '.join(BACKENDS)} | one dense `mm` |")
    print("|---" * 6 + "|")
    for segments, rows, k, m in SHAPES:
        for skewed in (False, True):
            shares = 1 / torch.arange(1, segments + 1) if skewed else torch.ones(segments)
            ptr = offsets((shares / shares.mean() * rows).round().long())
            inputs = torch.randn(int(ptr[-1]), k, requires_grad=True)
            other = torch.randn(segments, k, m, requires_grad=True)
            times = [
                milliseconds(partial(segment_matmul, backend=b), inputs, ptr, other)
                for b in BACKENDS
            ]
            times.append(milliseconds(torch.mm, inputs, other[0].detach().requires_grad_()))
            shape = f"{segments:,} x {rows:,}{', skewed' * skewed} | {k} -> {m}"
            print(f"| {shape} | {' | '.join(f'{time:.1f}' for time in times)} |")


if __name__ == "__main__":
    main()
