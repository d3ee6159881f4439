# @package _global_
# data.path is the folder of triples. Larger fanouts and more bases did worse on validation.
defaults:
  - override /model: rgcn
  - override /data: triples
  - override /task: link_prediction

model: {num_layers: 1, hidden_channels: 256, num_bases: 1}
task: {decoder: complex, reciprocal: true, negatives: all, penalty: 0.03}
sampler: {fanouts: 2, batch_size: 1024}
trainer: {epochs: 110, lr: 0.003, embedding_lr: 0.006, lr_decay: true, eval_every: 5}
