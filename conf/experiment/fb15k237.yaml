# @package _global_
# data.path is the folder of triples.
defaults:
  - override /model: rgcn
  - override /data: triples
  - override /task: link_prediction

model: {num_layers: 1, hidden_channels: 128, num_blocks: 16, output_dropout: 0.2}
task: {decoder: distmult, reciprocal: true, negatives: shared, num_negatives: 1024, penalty: 0.003}
sampler: {fanouts: 10, batch_size: 1024}
trainer: {epochs: 8, lr: 0.005, eval_every: 2}
report: {max_ablations: 6}
