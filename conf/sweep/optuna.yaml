# @package _global_
# python train.py -m sweep=optuna; needs the `optuna` extra. A job's value is its validation
# metric, negated where lower is better.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    sampler: {seed: 0}
    params:
      trainer.lr: tag(log, interval(0.001, 0.03))
      model.dropout: interval(0.0, 0.7)
      model.input_dropout: interval(0.0, 0.6)
      model.hidden_channels: choice(32, 64, 128)
