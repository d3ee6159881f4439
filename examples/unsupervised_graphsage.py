"""GraphSAGE learns embeddings without labels, by telling edges from random pairs of nodes."""

import torch
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import stochastic_blockmodel_graph

from heddle.loader import LinkNeighborLoader

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

# A made-up graph of four communities. A node's own features say little about its community.
community = torch.arange(1000) // 250
data = Data(
    x=torch.randn(1000, 16) + torch.eye(16)[community],
    edge_index=stochastic_blockmodel_graph([250] * 4, 0.002 + 0.04 * torch.eye(4)),
)

model = GraphSAGE(16, 32, num_layers=2).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = LinkNeighborLoader(
    data, [10, 5], neg_sampling="binary", batch_size=512, shuffle=True, device=device
)
for _ in range(2):
    for batch in loader:  # Each batch arrives on the device.
        src, dst = model(batch.x, batch.edge_index)[batch.edge_label_index]
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits((src * dst).sum(1), batch.edge_label).backward()
        optimizer.step()

with torch.no_grad():
    embeddings = model(data.x.to(device), data.edge_index.to(device)).cpu()
nearest = torch.cdist(embeddings, embeddings).fill_diagonal_(torch.inf).argmin(1)
accuracy = (community[nearest] == community).float().mean()
print(f"nodes whose nearest embedding is from their own community: {accuracy:.3f}")
