"""Two default runs at once beside one alone, as whole processes.

python scripts/benchmarks/sharing.py [--turns 3]

`notebook` imports torch before Heddle. Leave OMP_WAIT_POLICY and GOMP_SPINCOUNT unset to measure
the default.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers import machine, table

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = {
    "command": [str(ROOT / "train.py"), "model=rgcn"],
    "notebook": ["-c", "import torch, heddle; heddle.train(model='rgcn')"],
}


def seconds(arguments: list[str], count: int) -> float:
    """Until all of `count` processes have ended."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        jobs = [
            subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
            for _ in range(count)
        ]
        statuses = [job.wait() for job in jobs]
        if any(statuses):
            log.seek(0)
            sys.exit(log.read())
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns = parser.parse_args().turns
    seconds(PROGRAMS["command"], 1)  # It fills the caches of the graph and the kernels.
    rows = []
    for name, arguments in PROGRAMS.items():
        times = [[seconds(arguments, count) for count in (1, 2)] for _ in range(turns)]
        one, two = map(statistics.median, zip(*times, strict=True))
        rows.append([name, f"{one:.1f}", f"{two:.1f}", f"{two / one:.2f}"])
    print(machine(), table("started as|one, s|two at once, s|ratio", rows), sep="\n\n")


if __name__ == "__main__":
    main()
