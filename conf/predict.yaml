defaults:
  - predict_schema
  - _self_
  - devices: auto
  - quiet_hydra

hydra:
  help:
    template: |
      Write predictions, their reasons, or embeddings from a trained run, under your own ids.

        heddle-predict run_dir=runs/shop data.path=newer/graph.yaml output=scores.csv
        heddle-predict run_dir=runs/shop output=shop.sqlite table=scores mode=append
        heddle-predict run_dir=runs/shop 'ids=[007,Ann Lee]' at=2024-06-30
        heddle-predict run_dir=runs/shop examples=ids_and_times.csv
        heddle-predict run_dir=runs/shop 'explain=[007]' output=why.html
        heddle-predict run_dir=runs/shop embeddings=customer
        heddle-predict run_dir=runs/shop data.path=newer/graph.yaml evaluate=true

      It prints the name of the file that it wrote, or with evaluate=true the metrics as JSON.
      Without overwrite=true, `output` replaces only an unchanged earlier output of this run.

      Keys (key=value) with their defaults:

      ${heddle_keys:}
