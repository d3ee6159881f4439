"""Run `train.py` over several seeds, and print the mean of each metric.

python scripts/benchmarks/accuracy.py --seeds 5 experiment=aifb data.path=DATA/aifb
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = Path(__file__).parents[2] / "train.py"


def main() -> None:
    parser = argparse.ArgumentParser(description="Mean metrics over seeds 0, 1, ...")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    results, seconds = [], []
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            overrides = [*arguments.overrides, f"seed={seed}", f"run_dir={folder}"]
            job = subprocess.run(
                [sys.executable, TRAIN, *overrides], capture_output=True, text=True
            )
            seconds.append(time.perf_counter() - started)
        if job.returncode:
            sys.exit(job.stderr)
        results.append(json.loads(job.stdout))
    print(f"{' '.join(arguments.overrides)}: median {statistics.median(seconds):.0f} s a run")
    for split in ("valid", "test"):
        for name in results[0][split]:
            values = [result[split][name] for result in results]
            if None not in values:
                each = ", ".join(f"{value:.3f}" for value in values)
                print(f"  {split} {name}: {statistics.mean(values):.4f} ({each})")


if __name__ == "__main__":
    main()
