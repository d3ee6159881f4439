"""The least work that a step needs, and the rates at which this machine can do it."""

import timeit

import torch
from common import report

from heddle.cli import tune_process
from heddle.data.batch import Fetched
from heddle.ops import segment_matmul
from heddle.training.trainer import Step


def work(step: Step, widths: list[int]) -> dict[str, float]:
    """The layers' products, the rows that they gather, and Adam's passes over learned rows.

    `widths` are the input's and each layer's. Sampling and all else count as free.
    """
    flops = moved = 0
    for layer, (block, k, m) in enumerate(
        zip(step.batch.sample.blocks, widths, widths[1:], strict=False)
    ):
        for bags, inputs in zip(block.bags, step.batch.inputs, strict=True):
            learned = inputs.embedding if isinstance(inputs, Fetched) else None
            has_gradient = layer > 0 or learned is not None
            flops += 2 * (len(bags.dst) + len(bags.roots)) * k * m * (2 + has_gradient)
            moved += 4 * (len(bags.index) + len(bags.roots)) * k * (1 + has_gradient)
            if layer == 0 and learned:  # A row and two moments, in and out.
                moved += 4 * len(learned.ids) * k * 6
    return {"flops": flops, "bytes": moved}


def main() -> None:
    """The better of torch's and Heddle's dense products, and a copy far larger than the caches."""
    tune_process()
    x, weight, ptr = torch.randn(8192, 256), torch.randn(256, 256), torch.tensor([0, 8192])
    source, target = torch.ones(2, 1 << 27)
    product = min(
        min(timeit.repeat(call, number=1, repeat=30))
        for call in (lambda: x @ weight, lambda: segment_matmul(x, ptr, weight[None]))
    )
    copy = min(timeit.repeat(lambda: target.copy_(source), number=1, repeat=5))
    report(flops=2 * x.numel() * 256 / product, bytes=2 * source.nbytes / copy)


if __name__ == "__main__":
    main()
