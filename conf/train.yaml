# Every key and its default is in docs/configuration.md, and in `python train.py --help`.
defaults:
  - train_schema
  - _self_
  - recipe: null
  - model: rgcn
  - data: wordnet
  - task: auto
  - devices: auto
  - tracking: wandb
  - experiment: null
  - sweep: null
  - quiet_hydra

hydra:
  help:
    template: |
      Train R-GCN or GraphSAGE on a heterogeneous graph.

        heddle-train model=rgcn
        heddle-train model=graphsage data=tables data.path=shop/graph.yaml run_dir=runs/shop
        heddle-train --config-dir my_conf experiment=mine trainer.lr=0.003

      Groups (group=option); --config-dir adds your own options:

      $APP_CONFIG_GROUPS
      Keys (key=value) with their defaults; `--cfg job` shows what a command sets them to:

      ${heddle_keys:}
