# @package _global_
# The defaults for the labels of events. Any key of yours goes on top.
model:
  history: true
  ages: true
  residual: true
  norm: true
  hidden_channels: 128
  embedding_channels: 32
  dropout: 0.2
sampler: {strategy: recent, fanout_scope: relation, fanouts: 4, batch_size: 256, epoch_size: 16384}
trainer: {lr: 0.002, embedding_lr: 0.0003, average: 0.99, epochs: 40, patience: 4}
