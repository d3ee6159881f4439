# Heddle keeps its own run folder and log, so Hydra writes none.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${heddle_sweep_dir:${run_dir},${now:%Y-%m-%d_%H-%M-%S}}
    subdir: .
