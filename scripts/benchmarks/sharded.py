"""What each of four CPU ranks holds of MAG-embed's tables. docs/performance.md has the results.

    python scripts/benchmarks/sharded.py [OVERRIDES]

It makes a whole run of ten steps, with validation, checkpoints, the test and predictions, once with
replicas and once with slices. It needs Linux and about 12 GB of memory. `data.scale=0.1` is quick.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from peers import machine, table

RANKS = 4
RUN = "data=synthetic data.name=mag_embed devices=cpu tracking=none report.enabled=false"
RUN += " trainer.max_steps=10 sampler.batch_size=256"
COLUMNS = {
    "tensors": "tables and moments",
    "added": "resident memory that building the model adds",
    "training": "peak while training",
    "peak": "peak of the whole run",
}


def own_memory() -> int:
    """Resident, without the mapped files that the ranks share."""
    found = psutil.Process().memory_info()
    return found.rss - found.shared


def rank(results: Path) -> None:
    from heddle import cli
    from heddle.training import plan
    from heddle.training.trainer import Trainer

    found, build, measure = {"peak": 0}, plan.build_trainer, Trainer.measure

    def watch() -> None:
        while True:
            found["peak"] = max(found["peak"], own_memory())
            time.sleep(0.01)

    def measured_build(*arguments: object) -> Trainer:
        before = own_memory()
        trainer = build(*arguments)  # type: ignore[arg-type]
        found["added"] = own_memory() - before
        found["tensors"] = sum(t.weight.nbytes + t.moments.nbytes for t in trainer.optimizer.tables)
        return trainer

    def first_validation(trainer: Trainer) -> dict[str, float]:
        found.setdefault("training", found["peak"])
        return measure(trainer)

    plan.build_trainer, Trainer.measure = measured_build, first_validation  # type: ignore[assignment]
    threading.Thread(target=watch, daemon=True).start()
    cli.train()
    (results / f"{os.environ['RANK']}.json").write_text(json.dumps(found))


def row(root: Path, tables: str) -> list[str]:
    (folder := root / tables).mkdir()
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    keys = *RUN.split(), f"devices.tables={tables}", f"run_dir={folder / 'run'}", *sys.argv[1:]
    subprocess.run(
        [sys.executable, *launch, f"--nproc-per-node={RANKS}", __file__, *keys],
        env=os.environ | {"RESULTS": str(folder), "GLOO_SOCKET_IFNAME": "lo"},
        stdout=sys.stderr,
        check=True,
    )
    ranks = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    return [tables, *(f"{max(own[key] for own in ranks) / 1e6:,.0f}" for key in COLUMNS)]


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        alone = [*RUN.split(), "trainer.max_steps=1", "trainer.evaluate=false", *sys.argv[1:]]
        subprocess.run(  # It builds the cache, which would count towards one rank's peak.
            [sys.executable, "-m", "heddle", *alone, f"run_dir={root}/first"],
            stdout=sys.stderr,
            check=True,
        )
        rows = [row(Path(root), tables) for tables in ("replicated", "sharded")]
    print(machine())
    print(table("|".join(["MB on the rank with the most", *COLUMNS.values()]), rows))


if __name__ == "__main__":
    rank(Path(os.environ["RESULTS"])) if "RANK" in os.environ else main()
