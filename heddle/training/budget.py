"""The time that a run may take. Only a search has a limit."""

import time

import torch

from heddle.runtime.ranks import Ranks

DEFAULT_MINUTES = 5.0
clock = time.perf_counter


class Budget:
    """Every rank calls its methods and gets the same seconds, so that all decide alike."""

    def __init__(self, minutes: float | None, started: float, ranks: Ranks) -> None:
        self.seconds, self.started, self.ranks = 60 * (minutes or DEFAULT_MINUTES), started, ranks

    def spent(self) -> float:
        return float(self.ranks.max_(torch.tensor(clock() - self.started, dtype=torch.float64)))
