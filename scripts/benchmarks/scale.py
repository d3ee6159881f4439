"""How a step and a run behave on larger and harder graphs. docs/performance.md has the results.

    python scripts/benchmarks/scale.py [steps] [disk] [start]

It needs about 20 GB of memory and 30 GB of disk.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peers import machine, run_side, spread, table

from heddle.runtime.files import cache_root

TRAIN = [sys.executable, str(Path(__file__).parents[2] / "train.py")]
# The harder graph's name and scale, and those of the graph that it is set beside.
PAIRS = {
    "MAG, ten times as large": (("mag", 10), ("mag", 1)),
    "MAG-embed, ten times as large (4 against 0.4)": (("mag_embed", 4), ("mag_embed", 0.4)),
    "KG with a hub of a million neighbours": (("kg_hub", 1), ("kg", 1)),
    "KG with 2,000 relations": (("kg_2000", 1), ("kg", 1)),
}
MEMORY_LIMIT = 4 * 10**9


def step_time(root: Path, name: str, scale: float) -> Any:
    (root / "meta.json").write_text(json.dumps({"name": name, "scale": scale, "task": "auto"}))
    return run_side("heddle", "heddle_side.py", root, "rgcn", "step")


def steps(root: Path) -> str:
    """The two graphs take turns three times, and the median run of each counts."""
    rows = []
    for name, pair in PAIRS.items():
        step_time(root, *pair[0])  # This builds the graph, which disturbs the steps after it.
        turns = [[step_time(root, *graph) for graph in pair] for _ in range(3)]
        hard, plain = (sorted(runs, key=lambda r: r["ms"])[1] for runs in zip(*turns, strict=True))
        edges = f"{hard['edges'] / plain['edges']:.2f}"
        rows.append([name, spread(hard), spread(plain), f"{hard['ms'] / plain['ms']:.2f}", edges])
    return table("R-GCN step|ms|on the plain graph|ratio|ratio of sampled edges", rows)


def train(root: Path, *overrides: str, limit: int = resource.RLIM_INFINITY) -> Path:
    folder = Path(tempfile.mkdtemp(dir=root))
    data = "data=synthetic", "data.name=mag", f"data.cache_dir={root / 'cache'}"
    subprocess.run(
        [*TRAIN, *data, "devices=cpu", f"run_dir={folder}", *overrides],
        check=True,
        stdout=sys.stderr,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
    )
    return folder


def disk(root: Path) -> str:
    """A whole run on 211 million edges, with 9.9 GB of features and `ulimit -d` at 4 GB."""
    large = "data.scale=10", "tracking=none", "report.enabled=false"
    train(root, *large, "trainer.max_steps=1", "trainer.evaluate=false")  # Builds the graph.
    folder = train(
        root, *large, "devices.features=disk", "trainer.max_steps=50", limit=MEMORY_LIMIT
    )
    seconds = json.loads((folder / "summary.json").read_text())["time"]
    return table(
        "|".join(f"{part}, s" for part in seconds), [[f"{s:.1f}" for s in seconds.values()]]
    )


def start(root: Path) -> str:
    """From starting a command on the cached MAG graph to the line that logs its first step."""

    def first_step(*overrides: str) -> float:
        folder = train(root, "trainer.max_steps=1", "trainer.evaluate=false", *overrides)
        return (folder / "metrics.jsonl").stat().st_mtime

    def torch_imported() -> float:
        return float(
            subprocess.check_output(
                [sys.executable, "-c", "import torch, time; print(time.time())"]
            )
        )

    def seconds(moment: Callable[..., float], *overrides: str) -> str:
        times = [-time.time() + moment(*overrides) for _ in range(4)]
        return f"{statistics.median(times[1:]):.1f}"

    times = [seconds(torch_imported)]
    times += [seconds(first_step, key) for key in ("tracking=none", "tracking.mode=offline")]
    return table("`import torch`, s|first step, s|with wandb offline, s", [times])


def main() -> None:
    parts = {"steps": steps, "disk": disk, "start": start}
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory(dir=cache_root()) as root:
        for name in sys.argv[1:] or parts:
            print(parts[name](Path(root)), flush=True)


if __name__ == "__main__":
    main()
