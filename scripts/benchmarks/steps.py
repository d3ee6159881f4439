"""Time Heddle and PyG in turn on the synthetic workloads. docs/performance.md has the method.

    python scripts/benchmarks/steps.py [--peer PYTHON] [--only "MAG R-GCN"]

PyG with pyg-lib runs in an environment of its own, which micromamba builds if --peer is not given.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from heddle.files import cache_root

SIDES = Path(__file__).parent / "sides"
WORKLOADS = {
    "MAG R-GCN": ("mag", "rgcn", "step"),
    "MAG GraphSAGE": ("mag", "graphsage", "step"),
    "MAG sampling alone": ("mag", "rgcn", "sample"),
    "KG R-GCN": ("kg", "rgcn", "step"),
    "MAG-embed R-GCN": ("mag_embed", "rgcn", "step"),
}
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
CHECK_SCALE = "0.002"


def run(python: str, side: str, *arguments: Any, env: dict[str, str] | None = None) -> Any:
    command = [python, str(SIDES / f"{side}_side.py"), *map(str, arguments)]
    job = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{job.stderr}")
    return json.loads(job.stdout.splitlines()[-1]) if job.stdout else None


def install_peer() -> str:
    folder = cache_root() / "peers" / "pyg"
    python = str(folder / "bin" / "python")
    if not (folder / "ready").exists():
        packages = ["python=3.11", "pyg-lib", "pytorch=*=cpu*", "pip"]
        create = ["micromamba", "create", "-y", "-p", str(folder), "-c", "conda-forge", *packages]
        subprocess.run(create, check=True)
        subprocess.run([python, "-m", "pip", "install", "torch-geometric==2.8.1"], check=True)
        (folder / "ready").touch()
    return python


def exported(root: Path, graph: str, scale: str) -> Path:
    folder = root / f"{graph}-{scale}"
    if not folder.exists():
        folder.mkdir()
        run(sys.executable, "heddle", "export", folder, graph, scale)
    return folder


def compare(peer: str, root: Path, name: str) -> str:
    graph, model, mode = WORKLOADS[name]
    error = run(peer, "pyg", exported(root, graph, CHECK_SCALE), model, "check")["error"]
    if not error < 1e-5:
        sys.exit(f"{name}: PyG computes another function (relative error {error}).")
    folder = exported(root, graph, "1")
    ours = run(sys.executable, "heddle", folder, model, mode)
    cells = [name, spread(ours)]
    for env in (None, KEEP_FREED_MEMORY):
        # With workers, timing `next` alone would measure a queue that was filled beforehand.
        counts = (0, 1) if mode == "step" else (0,)
        tries = [run(peer, "pyg", folder, model, mode, workers, env=env) for workers in counts]
        theirs = min(tries, key=lambda result: result["ms"])
        if not 0.9 < ours["edges"] / theirs["edges"] < 1.1:
            sys.exit(f"{name}: {ours['edges']:,.0f} edges a step against {theirs['edges']:,.0f}.")
        cells += [spread(theirs), f"{theirs['ms'] / ours['ms']:.1f}"]
    cells.append(f"{ours['edges']:,.0f} / {theirs['edges']:,.0f}")
    return f"| {' | '.join(cells)} |"


def spread(result: dict[str, float]) -> str:
    return f"{result['ms']:.0f} ({result['low']:.0f}-{result['high']:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description="Median ms a step, with quartiles.")
    parser.add_argument("--peer", help="a Python that has PyG and pyg-lib")
    parser.add_argument("--only", action="append", choices=WORKLOADS)
    arguments = parser.parse_args()
    peer = arguments.peer or install_peer()
    print("| workload | Heddle | PyG | ratio | PyG, allocator tuned | ratio | edges, ours / PyG |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory(dir=cache_root()) as root:
        for name in arguments.only or WORKLOADS:
            print(compare(peer, Path(root), name), flush=True)


if __name__ == "__main__":
    main()
