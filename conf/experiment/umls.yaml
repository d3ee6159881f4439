# @package _global_
# data.path is the folder of triples. The graph is small, so every entity is a negative.
defaults:
  - override /model: rgcn
  - override /data: triples
  - override /task: link_prediction

model: {num_layers: 1, hidden_channels: 64, num_bases: 4, input_dropout: 0.6, output_dropout: 0.1}
task: {decoder: complex, negatives: all}
sampler: {fanouts: -1, batch_size: 512}
trainer: {epochs: 120, lr: 0.005, lr_decay: true, eval_every: 5, patience: null}
