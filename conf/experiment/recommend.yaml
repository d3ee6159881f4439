# @package _global_
# Recommendation from each source's latest edges. docs/links-and-time.md has a graph.yaml for it.
defaults:
  - override /model: rgcn
  - override /data: tables
  - override /task: link_prediction

model: {num_layers: 1}
task: {decoder: dot, num_negatives: 1024}
sampler: {strategy: recent, fanouts: 10}
trainer: {epochs: 14, lr: 0.003, eval_every: 2}
