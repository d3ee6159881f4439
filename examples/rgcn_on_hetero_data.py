"""R-GCN on a `HeteroData`: a PyG script in which only two imports have changed."""

import torch
from torch.nn import functional
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

from heddle.loader import NeighborLoader  # In place of torch_geometric.loader.
from heddle.models import RGCNConv  # In place of torch_geometric.nn.

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

# A made-up graph, in which a paper's field shows only in the features of its three authors.
field = torch.arange(4000) % 4
papers = torch.arange(4000).repeat(3)
authors = torch.randint(250, papers.shape) * 4 + field[papers]
data = HeteroData()
data["paper"].x, data["paper"].y = torch.randn(4000, 16), field
data["author"].x = torch.randn(1000, 16) + 2 * torch.eye(16)[field[:1000]]
data["author", "writes", "paper"].edge_index = torch.stack([authors, papers])
data = ToUndirected()(data)
is_train = torch.rand(4000) < 0.8

convs = torch.nn.ModuleList([RGCNConv(16, 32, 2), RGCNConv(32, 4, 2)]).to(device)
optimizer = torch.optim.Adam(convs.parameters(), lr=0.01)


def scores_and_labels(batch: HeteroData) -> tuple[torch.Tensor, torch.Tensor]:
    graph = batch.to(device).to_homogeneous(node_attrs=["x"], edge_attrs=[])
    x = convs[0](graph.x, graph.edge_index, graph.edge_type).relu()
    seeds = batch["paper"].batch_size  # Papers come first, and the seeds are the first of those.
    return convs[1](x, graph.edge_index, graph.edge_type)[:seeds], batch["paper"].y[:seeds]


loader = NeighborLoader(data, [10, 10], ("paper", is_train), batch_size=256, shuffle=True)
for _ in range(3):
    for batch in loader:
        optimizer.zero_grad()
        functional.cross_entropy(*scores_and_labels(batch)).backward()
        optimizer.step()

with torch.no_grad():
    (batch,) = NeighborLoader(data, [-1, -1], ("paper", ~is_train), batch_size=4000)
    scores, labels = scores_and_labels(batch)
accuracy = (scores.argmax(1) == labels).float().mean()
print(f"test accuracy: {accuracy:.3f}")
