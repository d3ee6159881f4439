# wandb sweep scripts/wandb_sweep.yaml, then wandb agent SWEEP_ID. Add your data's keys to `command`.
method: bayes
metric: {name: valid/accuracy, goal: maximize}
parameters:
  trainer.lr: {distribution: log_uniform_values, min: 0.001, max: 0.03}
  model.input_dropout: {min: 0.0, max: 0.6}
  model.hidden_channels: {values: [32, 64, 128]}
  model.num_bases: {values: [null, 4]}
command: ["${env}", heddle-train, model=rgcn, tracking.mode=online, "${args_no_hyphens}"]
