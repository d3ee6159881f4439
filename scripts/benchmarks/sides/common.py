"""What each library's side of the comparison shares. It imports only NumPy and torch.

A side is run as `python SIDE.py FOLDER MODEL MODE`, and prints one line of JSON. FOLDER holds the
graph as plain arrays. Mode `check` gives the largest error against Heddle's output with Heddle's
weights and every neighbour; `step` and `sample` give timings.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

BATCH_SIZE, FANOUTS, HIDDEN, DROPOUT, LR = 1024, [25, 20], 64, 0.5, 0.01
WARM_UP, STEPS = 5, 20


class Job:
    def __init__(self) -> None:
        folder, self.model, self.mode, *self.options = sys.argv[1:]
        self.folder = Path(folder)
        self.meta = json.loads((self.folder / "meta.json").read_text())

    def array(self, name: str) -> torch.Tensor:
        return torch.from_numpy(np.load(self.folder / f"{name}.npy"))

    def weights(self, layer: int) -> list[torch.Tensor]:
        """`[relations, in, out]`, the root weight `[in, out]` and the bias."""
        return [self.array(f"{self.model}.{layer}.{name}") for name in ("weight", "root", "bias")]

    def report_error(self, out: torch.Tensor) -> None:
        expected = self.array(f"{self.model}.expected")
        report(error=float((out - expected).abs().max() / expected.abs().max()))


def time_steps(step: Callable[[], int], steps: int = STEPS, warm_up: int = WARM_UP) -> None:
    """`step` does one step and returns how many edges it sampled."""
    times, edges = [], []
    for _ in range(warm_up + steps):
        started = time.perf_counter()
        edges.append(step())
        times.append(1000 * (time.perf_counter() - started))
    low, median, high = np.quantile(times[warm_up:], [0.25, 0.5, 0.75])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    report(ms=median, low=low, high=high, edges=float(np.mean(edges)), peak_gb=peak / 1e9)


def report(**values: Any) -> None:
    print(json.dumps(values | {"torch": torch.__version__}))
