"""Timings on a GPU, each printed as it comes. scripts/check_gpu.sh runs them.

python scripts/benchmarks/gpu.py [steps|kernels|tiles] [--scale SHARE]

Without a GPU it runs on the host, which shows only that the script works. There, `tiles` needs
TRITON_INTERPRET=1.
"""

import argparse
import itertools
import math
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peers import SIDES
from torch import Tensor
from torch.nn import functional
from torch.utils.benchmark import Timer

from heddle.engine.layerwise import Inference
from heddle.ops import segment_matmul, segment_reduce
from heddle.ops.segments import offsets
from heddle.training.trainer import Trainer

sys.path.insert(0, str(SIDES))
from heddle_side import trainer_for
from matmul_side import case, with_gradients
from pyg_on_gpu import pyg_step

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [(4, 10_000), (64, 100), (512, 16), (1024, 100)]
# Graph, features and compute. The second is the choice of `auto`.
ALL_THERE, AUTO, ON_HOST = (DEVICE,) * 3, ("cpu", DEVICE, DEVICE), ("cpu",) * 3
PINNED = "pinned" if DEVICE == "cuda" else "cpu"
OTHERS = [("cpu", PINNED, DEVICE), (DEVICE, PINNED, DEVICE), ("cpu", "cpu", DEVICE), ON_HOST]
Call = Callable[[], Any]


class Timings:
    """`scale` is the share of the full sizes. One timing that fails does not stop the others."""

    def __init__(self, scale: float) -> None:
        self.scale, self.failures = scale, 0

    def scaled(self, count: int) -> int:
        return math.ceil(count * self.scale)

    def time(self, name: str, make: Callable[[], Call], calls: int = 30) -> float:
        """Milliseconds a call, until the device has finished: the median of three rounds."""
        try:
            timer = Timer("call()", globals={"call": make()}, num_threads=torch.get_num_threads())
            rounds = [timer.timeit(self.scaled(calls)).mean for _ in range(min(3, self.scaled(9)))]
        except Exception:
            self.failures += 1
            print(f"{name}: failed\n{traceback.format_exc()}", flush=True)
            return math.nan
        found = 1000 * statistics.median(rounds)
        print(f"{name}: {found:.3f} ms", flush=True)
        return found


def whole_step(trainer: Trainer) -> Call:
    batches = trainer.loader.batches(itertools.count())
    return lambda: trainer.train_step(next(batches))


def step_alone(trainer: Trainer) -> Call:
    return partial(trainer.train_step, next(trainer.loader.batches([0])))


def sampling(trainer: Trainer) -> Call:
    numbers, seeds = itertools.count(), trainer.task.request(trainer.loader.items(0), 0).seeds
    return lambda: trainer.pipeline.sample(seeds, next(numbers))


def inference(trainer: Trainer) -> Call:
    return partial(Inference(trainer.pipeline), trainer.pipeline.dataset.graph.nodes_of("paper"))


def steps(timings: Timings) -> None:
    """On the MAG-shaped graph, with the figures that have targets first."""
    folder, graph = tempfile.TemporaryDirectory(), {"name": "mag", "scale": timings.scale}

    def time(
        name: str,
        work: Callable[[Trainer], Call],
        placement: tuple[str, ...],
        model: str = "rgcn",
        precision: str = "fp32",
        calls: int = 30,
    ) -> float:
        devices = dict(zip(("graph", "features", "compute"), placement, strict=True))
        overrides: Any = {"devices": devices, "trainer.precision": precision}
        job = Path(folder.name), graph | {"task": "auto"}, model
        name = f"{name} ({model}, {precision}, {'/'.join(placement)})"
        return timings.time(name, lambda: work(trainer_for(*job, **overrides)), calls)

    print("MAG. A placement is graph/features/compute.", flush=True)
    with folder:
        whole = min(time("step", whole_step, placement) for placement in (ALL_THERE, AUTO))
        alone = time("step on a ready batch", step_alone, ALL_THERE)
        pyg = time(
            f"PyG's on {DEVICE}, on a ready batch", partial(pyg_step, device=DEVICE), ON_HOST
        )
        print(f"PyG's is {pyg / alone:.1f} times ours, and {pyg / whole:.1f} times our whole step.")
        for placement in (ALL_THERE, AUTO):
            time("sample", sampling, placement)
        for placement in (ALL_THERE, AUTO):
            time("step", whole_step, placement, precision="bf16")
            time("step", whole_step, placement, "graphsage")
            time("exact inference", inference, placement, calls=1)
        for placement in OTHERS:
            time("step", whole_step, placement)
        time("step", whole_step, ("cpu", "disk", DEVICE), calls=5)


def bags(lengths: Tensor, rows: int, width: int = 128) -> tuple[Tensor, Tensor, Tensor]:
    """A table, `ptr` and `index`. A tenth of the entries read one hub of a row."""
    ptr = offsets(lengths)
    index = torch.randint(rows, (int(ptr[-1]),), dtype=torch.int32)
    index[::10] = 0
    return torch.randn(rows, width, device=DEVICE), ptr.to(DEVICE), index.to(DEVICE)


def bag_cases(timings: Timings) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
    count, rows = timings.scaled(100_000), timings.scaled(500_000)
    return {
        f"{count:,} bags of 8": bags(torch.full((count,), 8), rows),
        f"one bag of {8 * count:,}": bags(torch.tensor([8 * count]), rows),
    }


def reduction(x: Tensor, ptr: Tensor, index: Tensor) -> Call:
    x, grad = x.detach().requires_grad_(), x.new_ones(len(ptr) - 1, x.shape[1])
    return lambda: torch.autograd.grad(segment_reduce(x, ptr, index, reduce="mean"), x, grad)


def grouped_mm(inputs: Tensor, ends: Tensor, other: Tensor) -> Tensor:
    return functional.grouped_mm(inputs, other, offs=ends)


def kernels(timings: Timings) -> None:
    print("Forward and backward.", flush=True)
    for name, given in bag_cases(timings).items():
        timings.time(f"segment_reduce, {name}", partial(reduction, *given))
    products = []
    dtypes = torch.bfloat16, torch.float32
    for dtype, (count, rows), skewed in itertools.product(dtypes, SHAPES, (False, True)):
        name = f"{count} x {timings.scaled(rows)}{', skewed' * skewed}, {dtype}"
        x, ptr, other = case(count, timings.scaled(rows), skewed, device=DEVICE, dtype=dtype)
        found = {}
        for backend, at in (("grouped", ptr.to(DEVICE)), ("nested", ptr), ("loop", ptr)):
            make = partial(with_gradients, partial(segment_matmul, backend=backend), x, at, other)
            calls = 30 if backend == "grouped" else 3
            found[backend] = timings.time(f"segment_matmul, {backend}, {name}", make, calls)
        products.append((name, found["grouped"], (x, ptr[1:].int().to(DEVICE), other)))
    # It may refuse a segment's length by an assertion on the device, after which nothing runs.
    own_failures = timings.failures
    for name, ours, given in sorted(products, key=lambda product: "skewed" in product[0]):
        theirs = timings.time(
            f"grouped_mm, {name}", partial(with_gradients, grouped_mm, *given), 10
        )
        print(f"    {theirs / ours:.2f} times the grouped segment_matmul's", flush=True)
    timings.failures = own_failures


def tiles(timings: Timings) -> None:
    """Each kernel alone, under other values of the constants at the top of its file."""
    from heddle.ops.cuda import matmul, parts, reduce

    def sweep(module: Any, calls: dict[str, Call], **choices: tuple[int, ...]) -> None:
        now = {name: getattr(module, name) for name in choices}
        print(f"{module.__name__} has {now}.", flush=True)
        for values in itertools.product(*choices.values()):
            constants: dict[str, Any] = dict(zip(choices, values, strict=True))
            with mock.patch.multiple(module, **constants):
                for name, call in calls.items():
                    timings.time(f"{name}, {constants}", partial(partial, call))

    products: dict[str, Call] = {}
    outers: dict[str, Call] = {}
    for dtype in (torch.float32, torch.bfloat16):
        x, ptr, other = case(8, timings.scaled(50_000), True, device=DEVICE, dtype=dtype)
        ptr, grad = ptr.to(DEVICE), x.new_ones(len(x), other.shape[2])
        products[f"product, {dtype}"] = partial(matmul.product, x, ptr, other, None)
        outers[f"outer, {dtype}"] = partial(matmul.outer, x, grad, ptr)
    sweep(matmul, products | outers, TILE=(32, 64, 128), DEPTH=(16, 32, 64))
    sweep(matmul, outers, PROGRAMS=(128, 256, 512, 1024, 2048))
    reductions: dict[str, Call] = {}
    for name, (x, ptr, index) in bag_cases(timings).items():
        grad = x[: len(ptr) - 1]
        reductions[f"reduce, {name}"] = partial(reduce.reduce_bags, x, ptr, index, None, "mean")
        reductions[f"spread, {name}"] = partial(reduce.spread, grad, ptr, index, None, True, len(x))
    sweep(reduce, reductions, ENTRIES=(4, 8, 16, 32), COLUMNS=(64, 128))
    sweep(parts, reductions, LONG=(128, 512, 2048))


def main() -> None:
    sections = {section.__name__: section for section in (steps, kernels, tiles)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", default="steps", choices=sections)
    parser.add_argument("--scale", type=float, default=1.0)
    args = parser.parse_args()
    timings = Timings(args.scale)
    sections[args.section](timings)
    sys.exit(f"{timings.failures} timings failed." if timings.failures else 0)


if __name__ == "__main__":
    main()
