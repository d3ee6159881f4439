"""Heddle's forecasting model on online-retail, written with PyG.

Customers and products share one `Data`, whose loader is quicker than that of a `HeteroData`. A
sample then lists its nodes and edges by hop: customers, their products, and those products' buyers.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import MessagePassing

# The values of conf/recipe/forecast.yaml, and the horizon in seconds.
BATCH_SIZE, FANOUTS, WIDTH, DROPOUT, LR, AVERAGE, UNIT = 256, [4, 4], 128, 0.2, 0.002, 0.99, 2592000
AGE_SCALES = torch.tensor([0.25, 1, 4, 16, 64, 256]) * UNIT
WINDOWS, LATEST = [0.25, 1, 3, 12], [1, 3, 10, 30]
# Of the sales, in order of customer and time: `customer`, `product`, `time`, the scaled `features`
# and the raw `history_columns`. Of the examples: `seeds`, `seed_time` and `labels`.
Arrays = Mapping[str, Any]


def history(arrays: Arrays) -> Tensor:
    """Of every example, from prefix sums. It is computed once, outside the steps."""
    time, history_columns, period = arrays["time"], arrays["history_columns"], 2.0**32
    keys, base = arrays["customer"] * period + time, arrays["seeds"][:, None] * period
    now = arrays["seed_time"][:, None]
    columns = np.column_stack([np.ones(len(keys)), np.diff(keys, prepend=0) > 0, history_columns])
    sums = np.vstack([np.zeros(columns.shape[1]), columns.cumsum(0)])
    first, end = keys.searchsorted(base), keys.searchsorted(base + now, "right")
    starts = keys.searchsorted(base + now - np.array(WINDOWS) * UNIT, "right")
    windows = sums[end] - sums[np.hstack([first, starts])]
    latest = sums[end] - sums[np.hstack([np.maximum(first, end - LATEST), first])]
    since = (now - time[np.hstack([first, end - 1])]) / UNIT
    parts = [windows[..., :2].mT, since, windows[..., 2:], latest[..., 2:] / latest[..., :1]]
    return torch.from_numpy(np.hstack([part.reshape(len(now), -1) for part in parts])).float()


def graph(arrays: Arrays) -> Data:
    customer, product = (torch.from_numpy(arrays[name]).long() for name in ("customer", "product"))
    ends = torch.stack([customer, product + customer.max() + 1])
    return Data(
        x=torch.ones(int(ends.max()) + 1, 1),
        edge_index=torch.cat([ends, ends.flip(0)], dim=1),
        edge_attr=torch.from_numpy(arrays["features"]).float().repeat(2, 1),
        time=torch.from_numpy(arrays["time"]).long().repeat(2),
    )


def loader(data: Data, arrays: Arrays, rows: Any, **options: Any) -> NeighborLoader:
    seeds, time = (torch.from_numpy(arrays[name][rows]).long() for name in ("seeds", "seed_time"))
    timed = {"input_time": time, "time_attr": "time", "temporal_strategy": "last"}
    return NeighborLoader(data, FANOUTS, seeds, **timed, **{"batch_size": BATCH_SIZE} | options)


class Conv(MessagePassing):
    def __init__(self, width: int, edge_width: int) -> None:
        super().__init__(aggr="mean")
        self.root, self.lin = nn.Linear(width, WIDTH), nn.Linear(width + edge_width, WIDTH, False)

    def forward(self, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        return self.root(x[1]) + self.lin(self.propagate(edge_index, x=x, edge_attr=edge_attr))

    def message(self, x_j: Tensor, edge_attr: Tensor) -> Tensor:
        return torch.cat([x_j, edge_attr], dim=1)


class Model(nn.Module):
    """Each layer computes only the rows that the next one reads."""

    def __init__(self, edge_width: int, history_width: int) -> None:
        super().__init__()
        # Into the seeds and into their products, and then into the seeds again.
        edge_width += len(AGE_SCALES)
        self.convs: Any = nn.ModuleList(Conv(width, edge_width) for width in (1, 1, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(4))
        self.past, self.out = nn.Linear(history_width, WIDTH, False), nn.Linear(WIDTH, 1)
        self.messages, self.hidden = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        nn.init.zeros_(self.messages.weight)

    def forward(self, batch: Any, history: Tensor) -> Tensor:
        """`history` is scaled already, and has a row for each of the loader's examples."""
        (seeds, products, _), near = batch.num_sampled_nodes, batch.num_sampled_edges[0]
        x, edges = batch.x, batch.edge_index
        age = (batch.seed_time[batch.batch[edges[1]]] - batch.time).float()[:, None]
        attr = torch.cat([age / (age + AGE_SCALES), batch.edge_attr], dim=1)
        first = edges[:, :near], attr[:near]
        second = edges[:, near:] - torch.tensor([[0], [seeds]]), attr[near:]
        of_seeds = self.convs[0]((x, x[:seeds]), *first)
        of_products = self.convs[1]((x, x[seeds : seeds + products]), *second)
        x = self._activated(0, torch.cat([of_seeds, of_products]))
        x = self._activated(1, self.convs[2]((x, own := x[:seeds]), *first) + own)
        x = self._activated(2, self.past(history[batch.input_id]) + self.messages(x))
        return self.out(self._activated(3, self.hidden(x)))

    def _activated(self, norm: int, rows: Tensor) -> Tensor:
        return functional.dropout(self.norms[norm](rows).relu(), DROPOUT, self.training)

    def load(self, heddles: Mapping[str, Tensor]) -> None:
        state = {"past.weight": heddles["readout.weight.0"].T}
        for at, (layer, source) in enumerate([(0, 1), (0, 0), (1, 1)]):
            parts = (f"{of}.{layer}.weights.by_type.{source}" for of in ("layers", "edge_terms"))
            state[f"convs.{at}.lin.weight"] = torch.cat([heddles[name][0] for name in parts]).T
            state[f"convs.{at}.root.weight"] = heddles[f"layers.{layer}.root.weight.{1 - source}"].T
            state[f"convs.{at}.root.bias"] = heddles[f"layers.{layer}.root.bias"][1 - source]
        names = {name: f"readout.{name}" for name in ("messages", "hidden", "out")}
        names |= {f"norms.{at}": f"{'readout.' * (at // 2)}norms.{at % 2}" for at in range(4)}
        for part in ("weight", "bias"):
            state |= {f"{own}.{part}": heddles[f"{name}.{part}"] for own, name in names.items()}
        self.load_state_dict(state)


class Training:
    """Adam, and a running average of the weights."""

    def __init__(self, model: Model, history: Tensor, labels: Tensor) -> None:
        self.model, self.history, self.labels, self.steps = model, history, labels.float(), 0
        self.weights: list[Tensor] = list(model.parameters())
        self.optimizer = torch.optim.Adam(self.weights, LR, fused=True)
        self.averages = [weight.detach().clone() for weight in self.weights]

    def step(self, batch: Any) -> int:
        out, labels = self.model(batch, self.history)[:, 0], self.labels[batch.input_id]
        functional.binary_cross_entropy_with_logits(out, labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        with torch.no_grad():
            decay = min(AVERAGE, self.steps / (self.steps + 4))
            torch._foreach_lerp_(self.averages, self.weights, 1 - decay)
        return batch.edge_index.shape[1]
