# @package _global_
# A number on each edge. docs/links-and-time.md has a graph.yaml for it.
defaults:
  - override /model: rgcn
  - override /data: tables
  - override /task: edge_regression

model: {num_layers: 1}
sampler: {fanouts: 50}
trainer: {epochs: 4, lr: 0.003}
