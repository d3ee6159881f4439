"""PyG's part of one_prediction.py: its temporal `NeighborLoader`, and Heddle's model and weights.

The loader is made once. History comes from prefix sums in NumPy. No id is looked up, and no table
is made of the answer. Each type here has one relation, so R-GCN and GraphSAGE are the same code.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyg_lib
import torch
import torch_geometric
from common import take_turns
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear
from torch_geometric.data import HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import HeteroConv, MessagePassing

TYPES, FANOUTS = ("customer", "product"), [4, 4]
RELATIONS = ("customer", "bought", "product"), ("product", "sold_to", "customer")
AGE_SCALES, WINDOWS, LATEST = [0.25, 1, 4, 16, 64, 256], [0.25, 1, 3, 12], [1, 3, 10, 30]
FEW = 8
arrays = dict(np.load(Path(sys.argv[1], "rgcn.npz")))
NOW, UNIT = arrays["time"].max(), float(arrays["unit"])


def named(weights: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


class Conv(MessagePassing):
    def __init__(self, weights: dict[str, Tensor], layer: int, source: int) -> None:
        super().__init__(aggr="mean")
        parts = (f"{of}.{layer}.weights.by_type.{source}" for of in ("layers", "edge_terms"))
        self.weight = torch.cat([weights[name][0] for name in parts])
        self.root = weights[f"layers.{layer}.root.weight.{1 - source}"]
        self.bias = weights[f"layers.{layer}.root.bias"][1 - source]

    def forward(self, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        means = self.propagate(edge_index, x=x, edge_attr=edge_attr)
        return torch.addmm(self.bias, x[1], self.root).addmm_(means, self.weight)

    def message(self, x_j: Tensor, edge_attr: Tensor) -> Tensor:
        return torch.cat([x_j, edge_attr], dim=1)


class History:
    def __init__(self) -> None:
        self.time, self.ptr = arrays["time"], np.append(0, np.bincount(arrays["customer"]).cumsum())
        is_new = (np.diff(self.time, prepend=0) != 0) | (
            np.diff(arrays["customer"], prepend=-1) > 0
        )
        columns = np.column_stack([np.ones(len(is_new)), is_new, arrays["history_columns"]])
        self.sums = np.vstack([np.zeros(columns.shape[1]), columns.cumsum(0)])
        self.spans, self.latest = np.array([np.inf, *WINDOWS]) * UNIT, np.array([*LATEST, 1 << 40])
        self.keys = arrays["customer"] * 2.0**32 + self.time  # They ascend.

    def __call__(self, customers: np.ndarray) -> Tensor:
        first, now = self.ptr[customers, None], customers[:, None] * 2.0**32 + NOW
        end = self.keys.searchsorted(now, "right")
        starts = np.maximum(first, self.keys.searchsorted(now - self.spans, "right"))
        windows = self.sums[end] - self.sums[starts]
        latest = self.sums[end] - self.sums[np.maximum(first, end - self.latest)]
        since = (NOW - self.time[np.hstack([first, end - 1])]) / UNIT
        means = latest[:, :, 2:] / latest[:, :, :1]
        parts = [windows[:, :, 0], windows[:, :, 1], since, windows[:, :, 2:], means]
        rows = [part.reshape(len(customers), -1) for part in parts]
        return torch.from_numpy(np.concatenate(rows, axis=1, dtype=np.float32))


class Model(nn.Module):
    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.weights = weights
        # The last layer computes only the customers.
        first = HeteroConv(
            {relation: Conv(weights, 0, at) for at, relation in enumerate(RELATIONS)}
        )
        self.convs = nn.ModuleList([first, Conv(weights, 1, 1)])
        self.scales, self.history = torch.tensor(AGE_SCALES) * UNIT, History()

    def forward(self, batch: Any, customers: list[int]) -> Tensor:
        """The last hidden layer."""
        edges, attributes = batch.edge_index_dict, {}
        for relation in RELATIONS:
            age = (int(NOW) - batch[relation].time).float()[:, None]
            attributes[relation] = torch.cat(
                [age / (age + self.scales), batch[relation].edge_attr], 1
            )
        x = self.convs[0](batch.x_dict, edges, edge_attr_dict=attributes)
        x = {name: self._activated(rows, "norms.0") for name, rows in x.items()}
        ends, last = (x["product"], x["customer"]), RELATIONS[1]
        out = (self.convs[1](ends, edges[last], attributes[last]) + x["customer"])[: len(customers)]
        centre, scale, mean, gain = self.weights["readout.scalers.0.numbers"]
        past = (((self.history(np.array(customers)) - centre) / scale).asinh() - mean) * gain
        past = past.nan_to_num(0).clamp(-5, 5) @ self.weights["readout.weight.0"]
        out = past + linear(
            self._activated(out, "norms.1"), *named(self.weights, "readout.messages")
        )
        out = linear(
            self._activated(out, "readout.norms.0"), *named(self.weights, "readout.hidden")
        )
        return self._activated(out, "readout.norms.1")

    def _activated(self, rows: Tensor, norm: str) -> Tensor:
        return layer_norm(rows, rows.shape[1:], *named(self.weights, norm)).relu()


def make_loader() -> NeighborLoader:
    data, ends = HeteroData(), torch.from_numpy(np.stack([arrays[name] for name in TYPES]))
    for name, count in zip(TYPES, arrays["counts"], strict=True):
        data[name].x = torch.ones(count, 1)
    for relation, edge_index in zip(RELATIONS, (ends, ends.flip(0)), strict=True):
        data[relation].edge_index, data[relation].time = (
            edge_index,
            torch.from_numpy(arrays["time"]).long(),
        )
        data[relation].edge_attr = torch.from_numpy(arrays["features"])
    now = torch.full((data["customer"].num_nodes,), int(NOW))
    return NeighborLoader(
        data, FANOUTS, "customer", input_time=now, time_attr="time", temporal_strategy="last"
    )


def calls_to(loader: NeighborLoader, name: str) -> tuple[dict[str, Any], float]:
    """Also the largest error."""
    saved = dict(np.load(Path(sys.argv[1], f"{name}.npz")))
    weights = {k[6:]: torch.from_numpy(v) for k, v in saved.items() if k.startswith("model.")}
    model, asked, expected = Model(weights), saved["asked"].tolist(), saved["expected"]

    def ask(count: int, at: int) -> list[float]:
        hidden = model(loader(customers := asked[at : at + count]), customers)
        return linear(hidden, *named(weights, "readout.out")).sigmoid().tolist()

    asks = {f"{name}, one id": partial(ask, 1), f"{name}, {FEW} ids": partial(ask, FEW)}
    error = np.abs(model(loader(asked), asked).numpy() - expected).max()
    return asks, float(error / np.abs(expected).max())


@torch.inference_mode()
def main() -> None:
    loader = make_loader()
    (rgcn, sage), errors = zip(*(calls_to(loader, n) for n in ("rgcn", "graphsage")), strict=True)
    version = f"PyG {torch_geometric.__version__}, pyg-lib {pyg_lib.__version__}"
    take_turns(rgcn | sage, error=max(errors), version=version)


if __name__ == "__main__":
    main()
