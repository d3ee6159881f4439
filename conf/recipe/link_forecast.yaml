# @package _global_
# The defaults for links with a horizon. Any key of yours goes on top.
model: {history: true, ages: true, residual: true, norm: true, num_layers: 1, dropout: 0.1}
sampler: {strategy: recent, fanout_scope: relation, fanouts: 8, batch_size: 256}
trainer: {lr: 0.003, average: 0.98, epochs: 20, patience: 3}
