"""Compare a plain loop on `heddle.prepare` with the trainer: the time of a step, and the accuracy.

python scripts/benchmarks/own_loop.py [--turns 7]
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import chain, islice, repeat
from typing import Any

from peers import machine, table

import heddle

QUIET = {"tracking": "none", "report.enabled": False}
# The settings, and the steps of a turn.
WORKLOADS: dict[str, tuple[dict[str, Any], int]] = {
    "the bundled graph": ({}, 60),
    "MAG, a tenth": ({"data": "synthetic", "data.scale": 0.1}, 30),
}


def trainer_ms(settings: dict[str, Any], items: list[int]) -> float:
    """`items` are those of each step, which turn the logged rates into times."""
    limits = {"trainer.max_steps": len(items), "trainer.evaluate": False}
    with tempfile.TemporaryDirectory() as folder:
        run = heddle.train(run_dir=folder, **QUIET | settings | limits)
        records = list(map(json.loads, (run.run_dir / "metrics.jsonl").read_text().splitlines()))
    seconds, before = 0.0, 0
    for record in records:  # Each covers the steps since the one before it.
        seconds += sum(items[before : record["step"]]) / record["speed/seeds_per_second"]
        before = record["step"]
    return 1000 * seconds / len(items)


def own_loop(settings: dict[str, Any], steps: int) -> tuple[Any, list[int], float]:
    """The job, each step's items, and the ms of a step."""
    job, items = heddle.prepare(**QUIET | settings), []
    optimizer, started = job.optimizer(), time.perf_counter()
    for batch in islice(chain.from_iterable(repeat(job.loader("train"))), steps):
        optimizer.zero_grad()
        job.loss(batch).backward()
        optimizer.step()
        items.append(batch.items)
    return job, items, 1000 * (time.perf_counter() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    turns, rows = parser.parse_args().turns, []
    for name, (settings, steps) in WORKLOADS.items():
        items = own_loop(settings, steps)[1]
        times = [(trainer_ms(settings, items), own_loop(settings, steps)[2]) for _ in range(turns)]
        theirs, ours = map(statistics.median, zip(*times, strict=True))
        rows.append([name, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"])
    print(machine(), table("a step, ms|the trainer|own loop|ratio", rows), sep="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        trained = heddle.train(run_dir=folder, **QUIET).summary
    epoch = len(heddle.prepare(**QUIET).loader("train"))
    job, *_ = own_loop({}, round(trained["best_epoch"] * epoch))
    ours, theirs = job.evaluate("test")["accuracy"], trained["test"]["accuracy"]
    print(f"Test accuracy on the bundled graph: the trainer {theirs:.4f}, own loop {ours:.4f}")


if __name__ == "__main__":
    main()
