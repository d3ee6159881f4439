# @package _global_
# The defaults for links with times and without a horizon. Any key of yours goes on top.
model: {num_layers: 1, dropout: 0.1}
sampler: {strategy: recent, fanouts: 8, batch_size: 256}
trainer: {lr: 0.003, epochs: 12, patience: 2}
