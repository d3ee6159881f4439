# @package _global_
# GraphSAGE's unsupervised objective on Cora. The probe peaks within the first epochs.
defaults:
  - override /model: graphsage
  - override /data: pyg
  - override /task: unsupervised

data: {name: Cora, normalize: true}
model: {aggr: gcn, hidden_channels: 256}
sampler: {fanouts: -1}
trainer: {epochs: 30, lr: 0.003, patience: 5}
