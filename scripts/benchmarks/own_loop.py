"""Compare a plain loop on `heddle.prepare` with the trainer: the time of a step, and the accuracy.

python scripts/benchmarks/own_loop.py [--turns 3]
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
# The settings, and the steps of a turn. The first turn of each side only warms up.
WORKLOADS: dict[str, tuple[dict[str, Any], int]] = {
    "the bundled graph": ({}, 60),
    "MAG, a tenth": ({"data": "synthetic", "data.scale": 0.1}, 30),
}


def trainer_ms(settings: dict[str, Any], steps: int) -> float:
    limits = {"trainer.max_steps": steps, "trainer.evaluate": False, "trainer.log_every": steps}
    with tempfile.TemporaryDirectory() as folder:
        run = heddle.train(run_dir=folder, **QUIET | settings | limits)
        records = list(map(json.loads, (run.run_dir / "metrics.jsonl").read_text().splitlines()))
    # A record covers the steps since the one before it.
    seconds, before = 0.0, 0
    for record in records:
        parts = (ms for key, ms in record.items() if key.startswith("time/"))
        seconds, before = seconds + sum(parts) * (record["step"] - before), record["step"]
    return seconds / steps


def own_loop(settings: dict[str, Any], steps: int) -> tuple[Any, float]:
    job = heddle.prepare(**QUIET | settings)
    optimizer, started = job.optimizer(), time.perf_counter()
    for batch in islice(chain.from_iterable(repeat(job.loader("train"))), steps):
        optimizer.zero_grad()
        job.loss(batch).backward()
        optimizer.step()
    return job, 1000 * (time.perf_counter() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns, rows = parser.parse_args().turns, []
    for name, workload in WORKLOADS.items():
        times = [(trainer_ms(*workload), own_loop(*workload)[1]) for _ in range(1 + turns)]
        theirs, ours = map(statistics.median, zip(*times[1:], strict=True))
        rows.append([name, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"])
    print(machine(), table("a step, ms|the trainer|own loop|ratio", rows), sep="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        trained = heddle.train(run_dir=folder, **QUIET).summary
    epoch = len(heddle.prepare(**QUIET).loader("train"))
    job, _ = own_loop({}, round(trained["best_epoch"] * epoch))
    ours, theirs = job.evaluate("test")["accuracy"], trained["test"]["accuracy"]
    print(f"Test accuracy on the bundled graph: the trainer {theirs:.4f}, own loop {ours:.4f}")


if __name__ == "__main__":
    main()
