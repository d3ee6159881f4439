# @package _global_
# OGB's sampled R-GCN. `data=synthetic data.name=mag_embed` runs it on a graph of the same shape.
defaults:
  - override /model: rgcn
  - override /data: ogbn_mag

data: {symmetric: [cites]}
model: {hidden_channels: 64, embedding_channels: 128, dropout: 0.5}
sampler: {fanouts: [25, 20], batch_size: 1024}
trainer: {epochs: 3, lr: 0.01}
