# @package _global_
# data.path is the folder of triples. The graph is small, so every entity is a negative.
defaults:
  - override /model: rgcn
  - override /data: triples
  - override /task: link_prediction

model: {num_layers: 1, hidden_channels: 64, num_bases: 4, input_dropout: 0.5}
task: {decoder: complex, reciprocal: true, negatives: all}
sampler: {fanouts: -1, batch_size: 512}
trainer: {epochs: 200, lr: 0.005, eval_every: 5, patience: 6}
