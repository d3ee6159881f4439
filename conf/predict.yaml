defaults:
  - predict_schema
  - _self_
  - devices: auto
  - quiet_hydra

hydra:
  help:
    template: |
      Write predictions or embeddings from a trained run, under your own ids.

        heddle-predict run_dir=runs/shop data.path=newer/graph.yaml output=scores.csv
        heddle-predict run_dir=runs/shop embeddings=customer

      Keys (key=value) with their defaults:

      ${heddle_keys:}
