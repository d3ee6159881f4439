"""How the data is to be read: for a new training, or as a trained model read its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ReadOptions:
    """
    Args:
        encoders, readings: What a trained model stored of its `RawGraph`. With them, cells are
            read and features encoded as in its training, and nothing is inferred again.
        with_labels: False where a trained model only predicts, so that the data needs no labels.
        node_split: A `NodeTarget.split`, in place of the random one that would be drawn.
        history: Choose the columns that history sums. A trained model gets those that it had.
        relative_dates: Date features become `dates`, and stay out of `dense`. A trained model
            gets them as it had them.
        trains: The stored encoders and readings start a new training. What they lack is fitted,
            and the data is checked as for any training.
        fits_late_nodes: Fit encoders also on nodes that come after the last training example.
            That leaks, so it serves only to repeat the fit of a stored run.
        accepts_suspect: Raise no `SuspectDataError`, so that a stored run can resume.
    """

    split_seed: int = 0
    task: str = "auto"
    encoders: dict[str, Any] | None = None
    readings: dict[str, Any] | None = None
    with_labels: bool = True
    node_split: np.ndarray | None = None
    history: bool = False
    relative_dates: bool = False
    trains: bool = False
    fits_late_nodes: bool = False
    accepts_suspect: bool = False

    @property
    def implied_label_type(self) -> str | None:
        return {"regression": "numeric", "classification": "category"}.get(self.task.split("_")[-1])
