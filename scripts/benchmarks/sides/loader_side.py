"""One PyG script, with either PyG's imports or Heddle's.

python loader_side.py FOLDER LIBRARY time BATCH_SIZE
python loader_side.py FOLDER LIBRARY check
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch_geometric
from common import DROPOUT, FANOUTS, HIDDEN, LR, Job, report, time_steps
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import trim_to_layer

if sys.argv[2] == "heddle":
    from heddle.loader import LinkNeighborLoader, NeighborLoader
    from heddle.models import RGCNConv
else:
    from torch_geometric.loader import LinkNeighborLoader, NeighborLoader  # type: ignore[no-redef]
    from torch_geometric.nn import RGCNConv  # type: ignore[no-redef]

torch_geometric.backend.use_segment_matmul = False  # With it, PyG computes another function.
GRAPHS, DRAWS = 60, 3000


def time_script(job: Job, batch_size: int) -> dict[str, Any]:
    ptr, (seeds, classes) = job.array("ptr"), job.array("items")
    data = Data(
        x=job.array("x"),
        y=torch.zeros(len(ptr) - 1, dtype=torch.int64).index_copy_(0, seeds, classes),
        edge_index=torch.stack([job.array("source").long(), torch.repeat_interleave(ptr.diff())]),
        edge_type=job.array("relation").long(),
    )
    loader = NeighborLoader(
        data, FANOUTS, seeds, batch_size=batch_size, shuffle=True, drop_last=True, is_sorted=True
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    widths = data.x.shape[1], HIDDEN, job.meta["outputs"]
    convs = [RGCNConv(k, m, job.meta["relations"]) for k, m in itertools.pairwise(widths)]
    optimizer = torch.optim.Adam(torch.nn.ModuleList(convs).parameters(), LR)

    def step(trims: bool) -> int:
        batch = next(batches)
        x, edge_index, edge_type = batch.x, batch.edge_index, batch.edge_type
        for layer, conv in enumerate(convs):
            if trims:
                counts = batch.num_sampled_nodes, batch.num_sampled_edges
                x, edge_index, edge_type = trim_to_layer(layer, *counts, x, edge_index, edge_type)
            x = conv(functional.dropout(x.relu(), DROPOUT) if layer else x, edge_index, edge_type)
        optimizer.zero_grad()
        functional.cross_entropy(x[: batch.batch_size], batch.y[: batch.batch_size]).backward()
        optimizer.step()
        return int(batch.num_edges)

    measures: dict[str, Callable[[], int]] = {
        "a batch with features": lambda: next(batches).num_edges,
        "a step, with trim_to_layer": lambda: step(True),
        "a step, without": lambda: step(False),
    }
    return {name: time_steps(measure, warm_up=2, fewest=3) for name, measure in measures.items()}


def random_graph(hetero: bool, timed: str | None) -> Any:
    """With repeated edges, loops, and nodes without edges. No two times are the same."""
    sizes = {"a": 30, "b": 20} if hetero else {"a": 30}
    data = HeteroData() if hetero else Data()
    for name, size in sizes.items():
        store = data[name] if hetero else data
        store.x = torch.randn(size, 3)
        store.time = torch.randperm(200)[:size] if timed == "node" else None
    for (src, sources), (dst, destinations) in itertools.product(sizes.items(), repeat=2):
        store, count = data[src, "to", dst] if hetero else data, int(torch.randint(40, 90, ()))
        store.edge_index = torch.stack(
            [torch.randint(n, (count,)) for n in (sources, destinations)]
        )
        if timed is None:  # PyG's own sort is not stable, and would number the nodes otherwise.
            store.edge_index[1] = store.edge_index[1].sort().values
        store.edge_attr, store.edge_weight = torch.randn(count, 2), torch.rand(count) + 0.1
        store.time = torch.randperm(200)[:count] if timed == "edge" else store.get("time")
    return data


def exact_batches(seed: int) -> Iterator[Any]:
    """From all neighbours, or from the latest, so that nothing is left to chance."""
    torch.manual_seed(seed)
    hetero, timed, links = seed % 2 == 1, (None, "node", "edge")[seed % 3], seed % 5 < 2
    data, times = random_graph(hetero, timed), torch.randint(200, (12,)) if timed else None
    latest = bool(timed) and seed % 4 < 2
    options: dict[str, Any] = {
        "num_neighbors": [2, 3] if latest else [-1] * (1 + seed % 4),
        "temporal_strategy": "last" if latest else "uniform",
        "time_attr": timed and "time",
        "disjoint": seed % 7 < 2,
        "is_sorted": not timed,
        "batch_size": 5,
    }
    if not links:
        nodes = torch.randperm(30)[:12]
        seeds = ("a", nodes) if hetero else nodes
        yield from NeighborLoader(data, input_nodes=seeds, input_time=times, **options)
        return
    pairs = torch.randint(20, (2, 12))
    edges = (("a", "to", "b"), pairs) if hetero else pairs
    yield from LinkNeighborLoader(data, edge_label_index=edges, edge_label_time=times, **options)


def how_often(**options: Any) -> Tensor:
    """For each edge, the mean number of its copies in a batch."""
    torch.manual_seed(0)
    data = random_graph(False, "edge" if "time_attr" in options else None)
    times = torch.full((4,), 150) if "time_attr" in options else None
    seeds = torch.arange(4)
    loader = NeighborLoader(data, [2, 2], seeds, times, batch_size=4, **options)
    drawn = torch.cat([loader(seeds).e_id for _ in range(DRAWS)])
    return drawn.bincount(minlength=data.num_edges) / DRAWS


if sys.argv[3] == "time":
    report(measures=time_script(Job(), int(sys.argv[4])))
else:
    draws: dict[str, dict[str, Any]] = {
        "uniform": {},
        "with replacement": {"replace": True},
        "weighted": {"weight_attr": "edge_weight"},
        "weighted, with replacement": {"weight_attr": "edge_weight", "replace": True},
        "disjoint": {"disjoint": True},
        "timed": {"time_attr": "time"},
    }
    found = {
        "batches": [batch.to_dict() for seed in range(GRAPHS) for batch in exact_batches(seed)],
        "draws": {name: how_often(**options) for name, options in draws.items()},
    }
    torch.save(found, Path(sys.argv[1], f"{sys.argv[2]}.pt"))
