"""The splits. They stand apart from `dataset.py`, so that `heddle-init` need not import torch."""

# A row's split is stored as its position here.
SPLITS = ("unused", "train", "valid", "test")
UNUSED, TRAIN, VALID, TEST = range(4)
