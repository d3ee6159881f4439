# @package _global_
# The defaults for labels that have times. Any key of yours goes on top.
model: {history: true, ages: true, residual: true, norm: true, hidden_channels: 128, dropout: 0.2}
sampler: {strategy: recent, fanout_scope: relation, fanouts: 8, batch_size: 256}
trainer: {lr: 0.002, average: 0.99, epochs: 30}
