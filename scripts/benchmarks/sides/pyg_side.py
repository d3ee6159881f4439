"""PyG with pyg-lib: one homogeneous `NeighborLoader`, and layers trimmed to the rows needed."""

from itertools import accumulate
from typing import Any

import torch
import torch_geometric
from common import BATCH_SIZE, DROPOUT, FANOUTS, HIDDEN, LR, Job, time_steps
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import RGCNConv, SAGEConv

# With pyg-lib's segment_matmul, RGCNConv takes one mean over all relations: another function.
torch_geometric.backend.use_segment_matmul = False


class Model(torch.nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.relational = job.model == "rgcn"
        self.x, self.first = job.array("x"), job.meta["first_with_features"]
        width, relations = self.x.shape[1], job.meta["relations"]
        self.embedding = torch.nn.Embedding(self.first, width, sparse=True) if self.first else None
        self.convs: Any = torch.nn.ModuleList(
            RGCNConv(k, m, relations) if self.relational else SAGEConv(k, m)
            for k, m in ((width, HIDDEN), (HIDDEN, job.meta["classes"]))
        )

    def inputs(self, ids: torch.Tensor) -> torch.Tensor:
        if self.embedding is None:
            return self.x.index_select(0, ids)
        learned = (ids < self.first).nonzero().squeeze(1)
        x = self.x.index_select(0, (ids - self.first).clamp(min=0))
        return x.index_copy_(0, learned, self.embedding(ids[learned]))

    def forward(self, batch: Any) -> torch.Tensor:
        nodes, edges = (
            list(accumulate(n)) for n in (batch.num_sampled_nodes, batch.num_sampled_edges)
        )
        x = self.inputs(batch.n_id)
        for hop, conv in zip((1, 0), self.convs, strict=True):
            types = [batch.edge_type[: edges[hop]]] if self.relational else []
            x = conv((x, x[: nodes[hop]]), batch.edge_index[:, : edges[hop]], *types)
            x = functional.dropout(x.relu(), DROPOUT, self.training) if hop else x
        return x

    def load(self, job: Job) -> None:
        for layer, conv in enumerate(self.convs):
            weight, root, bias = job.weights(layer)
            sage = {"lin_l.weight": weight[0].T, "lin_l.bias": bias, "lin_r.weight": root.T}
            rgcn = {"weight": weight, "root": root, "bias": bias}
            conv.load_state_dict(rgcn if self.relational else sage)
        if self.embedding is not None:
            self.embedding.load_state_dict({"weight": job.array(f"{job.model}.embedding")})


def main() -> None:
    job = Job()
    data = Data(edge_index=job.array("edge_index").long(), num_nodes=job.meta["nodes"])
    if job.model == "rgcn":
        data.edge_type = job.array("edge_type")
    seeds, labels, model = job.array("seeds"), job.array("labels"), Model(job)
    if job.mode == "check":
        model.load(job)
        batch = next(
            iter(NeighborLoader(data, [-1, -1], seeds, batch_size=len(seeds), is_sorted=True))
        )
        job.report_error(model.eval()(batch).detach())
        return
    workers = int(job.options[0])
    loader = NeighborLoader(
        data,
        FANOUTS,
        seeds,
        batch_size=BATCH_SIZE,
        shuffle=True,
        is_sorted=True,
        num_workers=workers,
    )
    batches = iter(loader)
    optimizers: list[Any] = [torch.optim.Adam(model.convs.parameters(), LR, fused=True)]
    if model.embedding is not None:
        optimizers.append(torch.optim.SparseAdam(model.embedding.parameters(), LR))

    def step() -> int:
        batch = next(batches)
        if job.mode == "step":
            functional.cross_entropy(model(batch), labels[batch.input_id]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return batch.num_edges

    time_steps(step)


main()
