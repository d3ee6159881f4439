"""Timings on a GPU, for scripts/check_gpu.sh: `python scripts/benchmarks/gpu.py [SCALE]`."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from peers import SIDES, table
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import RGCNConv

from heddle.data.blocks import Sample
from heddle.ops import segment_matmul
from heddle.ops.segments import segment_ids
from heddle.training.trainer import Trainer

sys.path.insert(0, str(SIDES))
from heddle_side import trainer_for
from matmul_side import case, milliseconds, with_gradients

# Without a GPU it runs on the host, which shows only that the script works.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [(4, 10_000), (64, 100), (512, 16), (1024, 100)]
PLACEMENTS = [
    (DEVICE, DEVICE, DEVICE),
    ("cpu", DEVICE, DEVICE),
    (DEVICE, "cpu", DEVICE),
    ("cpu", "cpu", DEVICE),
    ("cpu", "pinned" if DEVICE == "cuda" else "cpu", DEVICE),
    ("cpu", "disk", DEVICE),
    ("cpu", "cpu", "cpu"),
]
STEPS = 8


def timed(make: Callable[[], Callable[[], Any]], repeats: int = 1) -> str:
    """Milliseconds until the device has finished, or the error that this set-up gives."""
    try:
        call = make()

        def finished() -> None:
            for _ in range(repeats):
                call()
            torch.get_device_module(DEVICE).synchronize()

        return f"{milliseconds({'': finished}, 0.1)[''] / repeats:.2f}"
    except (RuntimeError, ValueError, AttributeError) as error:
        return f"fails: {str(error).splitlines()[0][:60]}"


def grouped_mm(inputs: Tensor, ptr: Tensor, other: Tensor) -> Tensor:
    return functional.grouped_mm(inputs, other, offs=ptr[1:].int())


def products() -> str:
    rows, last = [], []
    for dtype, shape, skewed in product((torch.float32, torch.bfloat16), SHAPES, (False, True)):
        inputs, ptr, other = case(*shape, skewed, device=DEVICE, dtype=dtype)
        rows.append([f"{shape[0]} x {shape[1]}{', skewed' * skewed}", dtype])
        for backend, at in (("grouped", ptr.to(DEVICE)), ("nested", ptr), ("loop", ptr)):
            way = partial(segment_matmul, backend=backend)
            rows[-1].append(timed(partial(with_gradients, way, inputs, at, other)))
        last.append(partial(with_gradients, grouped_mm, inputs, ptr.to(DEVICE), other))
    # It may refuse a segment's length by an assertion on the device, after which nothing runs.
    for row, make in zip(rows, last, strict=True):
        row.append(timed(make))
    return table("forward and backward, ms|dtype|grouped|nested|loop|grouped_mm", rows)


def heddle_step(trainer: Trainer) -> Callable[[], Any]:
    batches = trainer.loader.batches(range(10**6))
    return lambda: trainer.train_step(next(batches))


def as_edges(sample: Sample, trainer: Trainer) -> tuple[Tensor, list[Any]]:
    """The distinct nodes' features, and each layer's edges, types and roots as PyG takes them."""
    features = trainer.pipeline.dataset.features
    bags, nodes = zip(*(own.deduplicated() for own in sample.blocks[0].bags), strict=True)
    x = torch.cat(
        [f.dense[ids] for f, ids in zip(features, nodes, strict=True) if f.dense is not None]
    )
    layers, counts = [], list(map(len, nodes))
    for block, by_type in zip(sample.blocks, [bags, sample.blocks[1].bags], strict=True):
        edges, roots, start, relation = [], [], 0, 0
        for own, count in zip(by_type, counts, strict=True):
            bag = segment_ids(own.bag_ptr, len(own.index))
            kind = segment_ids(own.ptr, len(own.dst))[bag] + relation
            edges.append(torch.stack([own.index + start, own.dst[bag], kind]))
            roots.append(own.roots + start)
            start, relation = start + count, relation + len(own.ptr) - 1
        layers.append((torch.cat(edges, 1).to(DEVICE), torch.cat(roots).to(DEVICE)))
        counts = block.dst_counts
    return x.to(DEVICE), layers


def pyg_step(trainer: Trainer) -> Callable[[], Any]:
    """On a batch that is already on the device, since PyG's samplers need compiled packages."""
    step, relations = (
        next(trainer.loader.batches([0])),
        len(trainer.pipeline.dataset.graph.relations),
    )
    x, layers = as_edges(step.batch.sample, trainer)
    widths = (128, 64), (64, trainer.task.head.in_channels)
    convs = torch.nn.ModuleList(RGCNConv(k, m, relations) for k, m in widths).to(DEVICE)
    optimizer, labels = torch.optim.Adam(convs.parameters(), fused=True), step.targets[0].to(DEVICE)

    def call() -> None:
        h = x
        for number, (conv, (edges, roots)) in enumerate(zip(convs, layers, strict=True)):
            h = conv((h, h.index_select(0, roots)), edges[:2], edges[2])
            h = h if number else functional.dropout(h.relu())
        functional.cross_entropy(h, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return call


def steps(folder: Path, scale: float) -> str:
    def trainer(placement: tuple[str, ...], precision: str = "fp32") -> Trainer:
        devices = dict(zip(("graph", "features", "compute"), placement, strict=True))
        overrides: Any = {"devices": devices, "trainer.precision": precision}
        return trainer_for(
            folder, {"name": "mag", "scale": scale, "task": "auto"}, "rgcn", **overrides
        )

    def time_of(*choice: Any) -> str:
        return timed(lambda: heddle_step(trainer(*choice)), STEPS)

    rows = [["/".join(p), time_of(p), time_of(p, "bf16")] for p in PLACEMENTS]
    theirs = timed(lambda: pyg_step(trainer(PLACEMENTS[-1])), STEPS)
    rows.append(["PyG's layers, without sampling or loading", theirs, ""])
    return table("MAG R-GCN step, graph/features/compute|fp32, ms|bf16, ms", rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(steps(Path(scratch), float(sys.argv[1]) if sys.argv[1:] else 1.0), flush=True)
    print(products())
