"""What each library's side of the comparison shares. It imports only NumPy and torch.

A side is run as `python SIDE.py FOLDER MODEL MODE [OPTION]`, and prints one line of JSON. FOLDER
holds the graph as plain arrays. The modes `step`, `sample` and `infer` give timings. Mode `check`
gives the largest error against Heddle's output, with Heddle's weights and every neighbour.
"""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

BATCH_SIZE, FANOUTS, HIDDEN, DROPOUT, LR, NEGATIVES = 1024, [25, 20], 64, 0.5, 0.01, 256
HEADS = 4
# A slow side stops after this long, if it has taken the fewest steps.
MOST_STEPS, FEWEST_STEPS, SECONDS = 40, 5, 6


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

    def error(self, out: torch.Tensor) -> float:
        expected = self.array(f"{self.model}.expected")
        return float((out.detach() - expected).abs().max() / expected.abs().max())


def time_steps(
    step: Callable[[], int], warm_up: int = 3, fewest: int = FEWEST_STEPS
) -> dict[str, float]:
    """`step` does one step and returns how many edges it sampled."""
    times: list[float] = []
    edges = [step() for _ in range(warm_up)]
    while len(times) < fewest or (len(times) < MOST_STEPS and sum(times) < 1000 * SECONDS):
        started = time.perf_counter()
        edges.append(step())
        times.append(1000 * (time.perf_counter() - started))
    low, median, high = map(float, np.quantile(times, [0.25, 0.5, 0.75]))
    result = {"ms": median, "mean": statistics.fmean(times), "low": low, "high": high}
    return result | {"edges": statistics.fmean(edges), "peak_gb": peak_memory() / 1e9}


def time_calls(ask: Callable[[Any], Any], items: Iterable[Any]) -> list[float]:
    """Milliseconds of one call for each item."""
    times = []
    for item in items:
        started = time.perf_counter()
        ask(item)
        times.append(1000 * (time.perf_counter() - started))
    return times


def take_turns(asks: dict[str, Callable[[int], Any]], **about: Any) -> None:
    """For `peers.started_side`. A line of input names a call and a range of its arguments."""
    report(calls=list(asks), **about)
    for line in sys.stdin:
        what, start, stop = json.loads(line)
        report(ms=time_calls(asks[what], range(start, stop)))


def peak_memory() -> int:
    """Resident, with mapped pages. Unlike `getrusage`, it leaves out the parent process."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def report(**values: Any) -> None:
    print(json.dumps(values | {"torch": torch.__version__}), flush=True)
