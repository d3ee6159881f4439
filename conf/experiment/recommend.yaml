# @package _global_
# Recommendation from each source's latest edges. docs/links-and-time.md has a graph.yaml for it.
defaults:
  - override /model: rgcn
  - override /data: tables
  - override /task: link_prediction

model: {num_layers: 1}
task: {decoder: dot}
sampler: {strategy: recent, fanouts: 20}
trainer: {epochs: 8, lr: 0.003}
