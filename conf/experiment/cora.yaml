# @package _global_
# GraphSAGE's GCN aggregator on Planetoid's public split. data.path is PyG's root folder.
defaults:
  - override /model: graphsage
  - override /data: pyg

data: {name: Cora, normalize: true}
model: {aggr: gcn, hidden_channels: 64}
sampler: {fanouts: -1}
trainer: {epochs: 200, lr: 0.01, weight_decay: 5.0e-4, patience: 50}
